-- box.schema.index, and the methods that change an index's definition.
local catalog = require('internal.box.catalog')
local changes = require('internal.box.changes')
local check = require('internal.box.check')
local sequences = require('internal.box.sequences')
local formats = require('internal.types').formats

local spaces, index_mt, exclusive = catalog.space, catalog.index_mt, changes.exclusive
local schema = {}

-- These go into the row as they are.
local STORED_OPTIONS = {
    unique = 'boolean', hint = 'boolean', dimension = 'number', distance = 'string',
    run_count_per_level = 'number', run_size_ratio = 'number', range_size = 'number',
    page_size = 'number', bloom_fpr = 'number',
}
local ALTER_OPTIONS = {
    id = 'number', name = 'string', type = 'string', parts = 'table', func = 'number or string',
    sequence = 'boolean or number or string or table',
}
for name, kinds in pairs(STORED_OPTIONS) do ALTER_OPTIONS[name] = kinds end
local CREATE_OPTIONS = table.copy(ALTER_OPTIONS)
CREATE_OPTIONS.if_not_exists = 'boolean'

local OLD_TYPE_NAMES = {num = 'unsigned', uint = 'unsigned', str = 'string', int = 'integer'}

local function illegal(template, ...)
    check.fail('ILLEGAL_PARAMS', 'Illegal parameters, ' .. template, ...)
end

-- Returns the number, from 0, of a field given by name or from 1, and any path into it.
local function locate(space, field)
    check.kind(field, "a part's field", 'number or string')
    local names, number, path = formats[space.id] or {}, field, nil
    if type(field) == 'string' then
        local head, rest = field:match('^([^.[]+)(.*)')
        local position, tail = field:match('^%[(%d+)%](.*)')
        number = names[field]
        if not number then number, path = tonumber(position) or names[head], tail or rest end
        if not number then illegal("space '%s' has no field '%s'", space.name, field) end
    end
    if number < 1 then illegal('fields are numbered from 1') end
    return number - 1, path ~= '' and path or nil
end

-- Returns a list of tables from any spelling of the parts, and whether that was the flat one.
local function listed(parts)
    if parts.field or parts.type or parts.is_nullable ~= nil or parts.collation then
        return {parts}
    end
    if #parts == 0 then illegal('an index needs at least one part') end
    local list, is_flat = {}, type(parts[1]) == 'number' and type(parts[2]) == 'string'
    for at = 1, #parts, is_flat and 2 or 1 do
        local part = parts[at]
        if is_flat then
            local kind = check.kind(parts[at + 1], "a part's type", 'string')
            part = {check.kind(part, "a part's field", 'number'), kind}
        end
        table.insert(list, type(part) == 'table' and part or {part})
    end
    return list, is_flat
end

local function part_row(space, format, given)
    local part = table.copy(given)
    local field, path = locate(space, part.field or part[1] or part.fieldno)
    local declared = format[field + 1] or {}
    local kind = check.kind(part.type or part[2] or declared.type or 'scalar', 'a type', 'string')
    if part.is_nullable == nil then part.is_nullable = declared.is_nullable or nil end
    check.kind(part.is_nullable or false, 'is_nullable', 'boolean')
    part[1], part[2], part.fieldno, part.field, part.path = nil, nil, nil, field, path or part.path
    part.type = OLD_TYPE_NAMES[kind:lower()] or kind:lower()
    part.collation = changes.collation_id(part.collation)
    return part
end

-- Parts that say no more than a field and a type are stored as pairs, which old clients need.
local function parts_row(space, parts)
    local list, is_flat = listed(parts)
    -- Flat parts take nothing from the format.
    local format, maps, as_pairs, plain = is_flat and {} or space:format(), {}, {}, true
    for at, given in ipairs(list) do
        local part = part_row(space, format, given)
        maps[at], as_pairs[at] = part, {part.field, part.type}
        for key in pairs(part) do plain = plain and (key == 'field' or key == 'type') end
    end
    return plain and as_pairs or maps
end

-- Returns the steps that the option `sequence` needs before the index's row and after it.
local function sequence_steps(space, row, wanted)
    if wanted == nil or (row[2] ~= 0 and not wanted) then return {}, {} end
    if row[2] ~= 0 then check.fail('MODIFY_INDEX', 'Only a primary index can have a sequence') end
    local before, old = changes.detach_sequence(space.id), spaces._vspace_sequence:get(space.id)
    if not wanted then return before, {} end
    if type(wanted) ~= 'table' then wanted = {id = wanted ~= true and wanted or nil} end
    local first_part = row[6][1]
    local field = wanted.field and locate(space, wanted.field) or old and old.field
        or first_part.field or first_part[1]
    local id, after = wanted.id and sequences.existing(wanted.id).id, {}
    if old and old.is_generated and (id or old.sequence_id) == old.sequence_id then
        before, id = {before[1]}, old.sequence_id
    elseif not id then
        after = sequences.creation(space.name .. '_seq', {})
        id = after[1].new[1]
    end
    local generated = not wanted.id or old and old.is_generated and old.sequence_id == id or false
    local binding = {space.id, id, generated, field, ''}
    table.insert(after, changes.step('_space_sequence', nil, binding)[1])
    return before, after
end

-- Stores `row` with the options applied, in place of `old`.
local function store(space, old, row, options)
    if options.func then
        check.fail('UNSUPPORTED', 'Roundhouse does not support functional indexes')
    end
    local stored = changes.map(table.copy(row[5]))
    for name in pairs(STORED_OPTIONS) do
        if options[name] ~= nil then stored[name] = options[name] end
    end
    local parts = options.parts and parts_row(space, options.parts) or row[6]
    row = {space.id, row[2], options.name or row[3], options.type or row[4], stored, parts}
    local before, after = sequence_steps(space, row, options.sequence)
    changes.apply(before, changes.step('_index', old, row), after)
end

local function existing_space(id)
    return check.exists(spaces[id], 'NO_SUCH_SPACE', 'Space', id)
end

local function stored_row(space, id)
    local index = check.exists(space.index[id], 'NO_SUCH_INDEX_ID', 'Index', id)
    return check.exists(spaces._vindex:get({space.id, index.id}), 'NO_SUCH_INDEX_ID', 'Index', id)
end

schema.create = exclusive(function(space_id, name, options)
    check.kind(name, "an index's name", 'string')
    options = check.options(options, CREATE_OPTIONS)
    local space = existing_space(space_id)
    if check.is_taken(space.index[name], options, 'INDEX_EXISTS', 'Index', name) then
        return space.index[name], 'not created'
    end
    if not options.parts then
        local declared = space:format()[1]
        options.parts = declared and declared.type ~= 'any' and {1} or {1, 'unsigned'}
    end
    local id = options.id or space.index[0] and table.maxn(space.index) + 1 or 0
    if space.index[id] then check.fail('TUPLE_FOUND', 'There is an index %d already', id) end
    options.name = nil
    store(space, nil, {space.id, id, name, 'tree', {unique = true}}, options)
    return space.index[name]
end)

schema.alter = exclusive(function(space_id, index_id, options)
    local space = existing_space(space_id)
    local old = stored_row(space, index_id)
    options = check.options(options, ALTER_OPTIONS)
    if (options.id or old.iid) ~= old.iid then
        check.fail('CANT_UPDATE_PRIMARY_KEY', "An index's id cannot change")
    end
    store(space, old, old, options)
end)

function schema.rename(space_id, index_id, name)
    schema.alter(space_id, index_id, {name = check.kind(name, "an index's name", 'string')})
end

schema.drop = exclusive(function(space_id, index_id)
    local space = spaces[space_id]
    if not (space and space.index[index_id]) then return end
    local old = stored_row(space, index_id)
    local before = old.iid == 0 and changes.detach_sequence(space.id) or {}
    changes.apply(before, changes.step('_index', old))
end)

function catalog.space_mt:create_index(name, options)
    return schema.create(check.id(self), name, options)
end

for _, method in ipairs({'alter', 'rename', 'drop'}) do
    index_mt[method] = function(index, argument)
        local id = check.id(index)
        schema[method](index.space_id, id, argument)
    end
end

return schema
