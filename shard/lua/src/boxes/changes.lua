-- What the functions of box.schema share: finding rows, and changing several as one.
local changes = ...
local catalog = require('internal.box.catalog')
local check = require('internal.box.check')

local apply, spaces = changes.apply, catalog.space

-- Takes lists of steps.
function changes.apply(...)
    local steps = {}
    for _, list in ipairs({...}) do table.move(list, 1, #list, #steps + 1, steps) end
    apply(steps)
    catalog.refresh()
end

-- A list of one step.
function changes.step(space, old, new)
    return {{space = spaces[space].id, old = old, new = new}}
end

function changes.map(fields)
    return setmetatable(fields, {__serialize = 'map'})
end

-- The row that has a name or an id.
function changes.find(view, name)
    if name == nil then return nil end
    check.kind(name, 'a name', 'string or number')
    return (spaces[view].index[type(name) == 'string' and 'name' or 0]:get(name))
end

function changes.next_id(space)
    local last = spaces[space].index[0]:max()
    return last and last[1] + 1 or 1
end

function changes.user_id(name)
    if name == nil then return changes.user() end
    return check.exists(changes.find('_vuser', name), 'NO_SUCH_USER', 'User', name).id
end

function changes.collation_id(name)
    if name == nil then return nil end
    local row = changes.find('_vcollation', type(name) == 'string' and name:lower() or name)
    return row and row.id or check.fail(
        'UNSUPPORTED', "Roundhouse does not support the collation '%s'", name)
end

local holder, released

local function leave(succeeded, ...)
    holder = nil
    if released then released:broadcast() end
    if not succeeded then error((...), 0) end
    return ...
end

-- A change reads the schema and then yields to write it, so one fiber at a time makes them.
function changes.exclusive(change)
    return function(...)
        local fiber = require('fiber')
        if holder == fiber.id() then return change(...) end
        while holder do
            released = released or fiber.cond()
            released:wait()
        end
        holder = fiber.id()
        return leave(pcall(change, ...))
    end
end

return changes
