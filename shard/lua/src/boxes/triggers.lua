-- on_replace, before_replace and run_triggers.
local native = ...
local catalog = require('internal.box.catalog')
local check = require('internal.box.check')
local edit = require('internal.edit_triggers')
local is_tuple = require('internal.tuple').is

local REQUESTS = {[2] = 'INSERT', [3] = 'REPLACE', [4] = 'UPDATE', [5] = 'DELETE', [9] = 'UPSERT'}
local NONE = {}
local triggers = {}

-- By space object, so a dropped space takes its triggers along.
local settings = setmetatable({}, {__mode = 'k'})

local function settings_of(space)
    check.id(space)
    return settings[space] or {on_replace = NONE, before_replace = NONE, enabled = true}
end

local function change(space, name, value)
    local changed = table.copy(settings_of(space))
    changed[name] = value
    local any = #changed.on_replace + #changed.before_replace > 0
    native.set_wanted(space.id, changed.enabled and any)
    settings[space] = changed
end

for _, name in ipairs({'on_replace', 'before_replace'}) do
    catalog.space_mt[name] = function(space, new, old)
        local list = settings_of(space)[name]
        if new == nil and old == nil then return table.copy(list) end
        change(space, name, edit(list, new, old))
        return new
    end
end

function catalog.space_mt:run_triggers(enabled)
    change(self, 'enabled', check.kind(enabled, 'the argument', 'boolean'))
end

-- Returning nothing keeps the new tuple, and returning nil deletes the old one.
local function chosen(new, ...)
    if select('#', ...) == 0 then return new end
    local tuple = ...
    if tuple == nil then return nil end
    return is_tuple(tuple) and tuple or check.fail(
        'BEFORE_REPLACE_RET', 'A before_replace trigger returned a %s, not a tuple', type(tuple))
end

function triggers.before_replace(id, request, old, new)
    local space = catalog.space[id]
    for _, trigger in ipairs(settings[space].before_replace) do
        new = chosen(new, trigger(old, new, space.name, REQUESTS[request]))
    end
    return new
end

function triggers.on_replace(id, request, old, new)
    local space = catalog.space[id]
    for _, trigger in ipairs(settings[space].on_replace) do
        trigger(old, new, space.name, REQUESTS[request])
    end
end

return triggers
