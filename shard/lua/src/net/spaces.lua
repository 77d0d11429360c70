-- Remote spaces and indexes, made from the rows of `_vspace`, `_vindex` and `_vcollation`.
local native = ...
local requests = require('internal.net.requests')

local perform = requests.perform
local ITERATORS = {
    EQ = 0, REQ = 1, ALL = 2, LT = 3, LE = 4, GE = 5, GT = 6, BITS_ALL_SET = 7, BITS_ANY_SET = 8,
    BITS_ALL_NOT_SET = 9, OVERLAPS = 10, NEIGHBOR = 11,
    ['=='] = 0, ['<'] = 3, ['<='] = 4, ['>='] = 5, ['>'] = 6,
}
local SELECT_OPTIONS =
    {iterator = true, limit = true, offset = true, after = true, fetch_pos = true}

local function as_key(key)
    if key == nil then return {} end
    return (type(key) == 'table' or box.tuple.is(key)) and key or {key}
end

local function first(reply) return reply.data[1] end
local function page(reply) return reply.data, reply.position end
local function all(reply) return reply.data end

local function only(reply)
    if reply.data[2] then box.error(box.error.MORE_THAN_ONE_TUPLE) end
    return reply.data[1]
end

local function send(space, kind, shape, fields, options, known_options)
    fields.space = space.id
    local request = {kind = kind, shape = shape, format = space._format_id, options = known_options}
    return perform(space.connection, request, fields, options)
end

local function iterator_of(options, key)
    local given = options.iterator
    if given == nil then return #key == 0 and ITERATORS.ALL or ITERATORS.EQ end
    return type(given) == 'number' and given or ITERATORS[tostring(given):upper()]
        or box.error(box.error.ITERATOR_TYPE, given)
end

local index_methods, space_methods = {}, {}

function index_methods:select(key, options)
    key = as_key(key)
    options = type(options) == 'string' and {iterator = options} or options or {}
    local fields = {
        index = self.id, key = key, iterator = iterator_of(options, key), offset = options.offset,
        limit = options.limit or 2 ^ 32 - 1, fetch_position = options.fetch_pos or nil,
    }
    local after, is_paged = options.after, options.fetch_pos or options.after ~= nil
    if after ~= nil then
        fields[type(after) == 'string' and 'after_position' or 'after_tuple'] = after
    end
    if is_paged and not self.space.connection._remote.peer_protocol_features.pagination then
        box.error(box.error.UNSUPPORTED, 'The remote server', 'pagination')
    end
    local shape = options.fetch_pos and page or all
    return send(self.space, 'select', shape, fields, options, SELECT_OPTIONS)
end

for name, how in pairs({
    get = {ITERATORS.EQ, 2, only}, min = {ITERATORS.GE, 1, first}, max = {ITERATORS.LE, 1, first},
}) do
    index_methods[name] = function(self, key, options)
        local fields = {index = self.id, key = as_key(key), iterator = how[1], limit = how[2]}
        return send(self.space, 'select', how[3], fields, options)
    end
end

function index_methods:count(key, options)
    local name = ('box.space.%s.index.%s:count'):format(self.space.name, self.name)
    local fields = {name = name, tuple = {as_key(key), {iterator = options and options.iterator}}}
    local request = {kind = 'call', shape = first, options = {iterator = true}}
    return perform(self.space.connection, request, fields, options)
end

function index_methods:delete(key, options)
    return send(self.space, 'delete', first, {index = self.id, key = as_key(key)}, options)
end

function index_methods:update(key, ops, options)
    local fields = {index = self.id, key = as_key(key), tuple = ops, index_base = 1}
    return send(self.space, 'update', first, fields, options)
end

for _, name in ipairs({'select', 'get', 'count', 'delete', 'update'}) do
    space_methods[name] = function(self, ...)
        local primary = self.index[0] or box.error(box.error.NO_SUCH_INDEX_ID, 0, self.name)
        return primary[name](primary, ...)
    end
end

for _, name in ipairs({'insert', 'replace'}) do
    space_methods[name] = function(self, tuple, options)
        return send(self, name, first, {tuple = tuple or box.NULL}, options)
    end
end

function space_methods:upsert(tuple, ops, options)
    return send(self, 'upsert', first, {tuple = tuple, ops = ops, index_base = 1}, options)
end

function space_methods:format(format)
    if format ~= nil then box.error(box.error.UNSUPPORTED, 'net.box', 'setting a format') end
    return self._format
end

-- Leaves out the way back to the connection, which would be a cycle.
local function serializer(...)
    local names = {...}
    return function(object)
        local shown = {}
        for _, name in ipairs(names) do shown[name] = object[name] end
        return shown
    end
end

local space_mt = {
    __index = space_methods,
    __serialize = serializer('id', 'name', 'engine', 'field_count', 'temporary', 'index'),
}
local index_mt =
    {__index = index_methods, __serialize = serializer('id', 'name', 'type', 'unique', 'parts')}

local function new_space(connection, row)
    local names = {}
    for at, field in ipairs(row[7]) do names[at] = field.name or '' end
    return setmetatable({
        id = row[1], name = row[3], engine = row[4], field_count = row[5], enabled = true,
        temporary = row[6].temporary or false, is_sync = row[6].is_sync or false, index = {},
        connection = connection, _format = row[7], _format_id = native.format_of(names),
    }, space_mt)
end

local function new_index(space, row, collations)
    local parts = {}
    for at, part in ipairs(row[6]) do
        parts[at] = {
            fieldno = (part.field or part[1]) + 1, type = part.type or part[2], path = part.path,
            is_nullable = part.is_nullable or false, collation = collations[part.collation],
        }
    end
    return setmetatable({
        id = row[2], name = row[3], type = row[4]:upper(), unique = row[5].unique ~= false,
        parts = parts, space = space,
    }, index_mt)
end

-- Returns the spaces by id and by name. Their requests go through `connection`.
return function(connection, views)
    local spaces, collations = {}, {}
    for _, row in ipairs(views.collations) do collations[row[1]] = row[2] end
    for _, row in ipairs(views.spaces) do
        local space = new_space(connection, row)
        spaces[space.id], spaces[space.name] = space, space
    end
    for _, row in ipairs(views.indexes) do
        local space = spaces[row[1]]
        if space then
            local index = new_index(space, row, collations)
            space.index[index.id], space.index[index.name] = index, index
        end
    end
    return spaces
end
