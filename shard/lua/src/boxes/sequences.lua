-- box.schema.sequence, and the methods of box.sequence's objects.
local catalog = require('internal.box.catalog')
local changes = require('internal.box.changes')
local check = require('internal.box.check')

local sequence_mt, exclusive = catalog.sequence_mt, changes.exclusive
local schema = {}

local function options_with(name, kinds)
    return {
        step = 'number', min = 'number', max = 'number', start = 'number', cache = 'number',
        cycle = 'boolean', [name] = kinds,
    }
end

local function find(name) return changes.find('_vsequence', name) end

local function existing(name)
    return check.exists(find(name), 'NO_SUCH_SEQUENCE', 'Sequence', name)
end

local function row_of(defaults, options)
    local row = {defaults.id, defaults.owner}
    for _, name in ipairs({'name', 'step', 'min', 'max', 'start', 'cache', 'cycle'}) do
        if options[name] == nil then options[name] = defaults[name] end
        table.insert(row, options[name])
    end
    return row
end

local function creation(name, options)
    check.is_taken(catalog.sequence[name], {}, 'SEQUENCE_EXISTS', 'Sequence', name)
    local defaults = {
        id = changes.next_id('_sequence'), owner = changes.user(), name = name, step = 1,
        min = 1, max = 0x7fffffffffffffffLL, start = options.min or 1, cache = 0, cycle = false,
    }
    if (options.step or 1) <= 0 then
        defaults.min, defaults.max, defaults.start = -defaults.max - 1, -1, options.max or -1
    end
    return changes.step('_sequence', nil, row_of(defaults, options))
end

schema.create = exclusive(function(name, options)
    check.kind(name, "a sequence's name", 'string')
    options = check.options(options, options_with('if_not_exists', 'boolean'))
    if options.if_not_exists and catalog.sequence[name] then
        return catalog.sequence[name], 'not created'
    end
    changes.apply(creation(name, options))
    return catalog.sequence[name]
end)

schema.alter = exclusive(function(name, options)
    options = check.options(options, options_with('name', 'string'))
    local old = existing(name)
    changes.apply(changes.step('_sequence', old, row_of(old, options)))
end)

schema.drop = exclusive(function(name, options)
    local row = check.droppable(find(name), options, 'NO_SUCH_SEQUENCE', 'Sequence', name)
    if row then changes.apply(changes.drop_sequence(row.id)) end
end)

function sequence_mt:next() return changes.sequence_next(check.id(self)) end
function sequence_mt:set(value) changes.sequence_set(check.id(self), value) end
function sequence_mt:reset() changes.sequence_reset(check.id(self)) end
function sequence_mt:alter(options) schema.alter(check.id(self), options) end
function sequence_mt:drop() schema.drop(check.id(self)) end

function sequence_mt:current()
    return changes.sequence_current(check.id(self))
        or check.fail('SEQUENCE_NOT_STARTED', "Sequence '%s' has given no value yet", self.name)
end

return {schema = schema, creation = creation, existing = existing}
