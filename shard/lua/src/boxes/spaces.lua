-- box.schema.space, and the methods that change a space's definition.
local catalog = require('internal.box.catalog')
local changes = require('internal.box.changes')
local check = require('internal.box.check')

local spaces, space_mt, exclusive = catalog.space, catalog.space_mt, changes.exclusive
local schema = {}

local ALTER_OPTIONS = {
    name = 'string', field_count = 'number', user = 'string or number', format = 'table',
    temporary = 'boolean', is_sync = 'boolean', core = 'number',
    expires = 'string or boolean', evict = 'boolean',
}
local CREATE_OPTIONS = table.copy(ALTER_OPTIONS)
CREATE_OPTIONS.name, CREATE_OPTIONS.id, CREATE_OPTIONS.engine = nil, 'number', 'string'
CREATE_OPTIONS.if_not_exists, CREATE_OPTIONS.is_local = 'boolean', 'boolean'

-- A field is a name, or a table in which the name and the type may come without their keys.
local function field_row(given, number)
    local field = type(given) == 'table' and table.copy(given) or {name = given}
    local position = 1
    for _, key in ipairs({'name', 'type'}) do
        if field[key] == nil then
            field[key], field[position], position = field[position], nil, position + 1
        end
    end
    check.kind(field.name, ('the name of field %d'):format(number), 'string')
    field.type = check.kind(field.type or 'any', ('the type of field %d'):format(number), 'string')
    field.collation = changes.collation_id(field.collation)
    return field
end

-- Returns a row of _space with the options applied.
local function with_options(row, options)
    local flags, format = changes.map(table.copy(row[6])), options.format and {} or row[7]
    for number, field in ipairs(options.format or {}) do
        format[number] = field_row(field, number)
    end
    for _, flag in ipairs({'temporary', 'is_sync', 'core', 'expires', 'evict'}) do
        if options[flag] ~= nil then flags[flag] = options[flag] or nil end
    end
    if options.is_local then flags.group_id = 1 end
    local owner = options.user and changes.user_id(options.user) or row[2]
    local name, field_count = options.name or row[3], options.field_count or row[5]
    return {row[1], owner, name, options.engine or row[4], field_count, flags, format}
end

local function stored_row(id)
    check.kind(id, "a space's id", 'number')
    return check.exists(spaces._vspace:get(id), 'NO_SUCH_SPACE', 'Space', id)
end

schema.create = exclusive(function(name, options)
    check.kind(name, "a space's name", 'string')
    options = check.options(options, CREATE_OPTIONS)
    if check.is_taken(spaces[name], options, 'SPACE_EXISTS', 'Space', name) then
        return spaces[name], 'not created'
    end
    local row = with_options({0, changes.user(), name, 'memtx', 0, {}, {}}, options)
    row[1] = options.id or changes.claim_space_id()
    spaces._space:insert(row)
    return spaces[name], 'created'
end)

schema.alter = exclusive(function(id, options)
    local row = stored_row(id)
    spaces._space:replace(with_options(row, check.options(options, ALTER_OPTIONS)))
end)

function schema.rename(id, name)
    schema.alter(id, {name = check.kind(name, "a space's name", 'string')})
end

function schema.format(id, format)
    if format == nil then return stored_row(id).format end
    schema.alter(id, {format = format})
end

schema.drop = exclusive(function(id, name, options)
    check.kind(id, "a space's id", 'number')
    if check.droppable(spaces[id], options, 'NO_SUCH_SPACE', 'Space', name or id) then
        changes.apply(changes.drop_space(id))
    end
end)

function space_mt:alter(options) schema.alter(check.id(self), options) end
function space_mt:rename(name) schema.rename(check.id(self), name) end
function space_mt:format(format) return schema.format(check.id(self), format) end
function space_mt:drop() schema.drop(check.id(self), self.name) end
function space_mt:truncate() changes.truncate(check.id(self)) end

return schema
