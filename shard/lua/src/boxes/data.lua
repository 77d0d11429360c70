-- The methods of spaces and indexes that read and write tuples. Reads must stay compilable.
local native = ...
local ffi = require('ffi')
local fun = require('fun')
local catalog = require('internal.box.catalog')
local check = require('internal.box.check')
local tuples = require('internal.tuple')
local formats = require('internal.types').formats

local key_start = ffi.cast('void (*)(int)', native.key_start)
local key_number = ffi.cast('void (*)(double)', native.key_number)
local key_string = ffi.cast('void (*)(const char *, int)', native.key_string)
local key_packed = ffi.cast('void (*)(const void *, int)', native.key_packed)
local get_compiled = ffi.cast('int (*)(int, int)', native.get_compiled)
local select_compiled =
    ffi.cast('int (*)(int, int, int, double, double, const void *, int)', native.select_compiled)
local next_size = ffi.cast('int (*)(void)', native.next_size)
local take = ffi.cast('void (*)(void *, int)', native.take)

local blank, is_tuple, id_of = tuples.blank, tuples.is, check.id
local new_table, type, next = require('table.new'), type, next
local space_mt, index_mt = catalog.space_mt, catalog.index_mt

local ITERATORS = {
    EQ = 0, REQ = 1, ALL = 2, LT = 3, LE = 4, GE = 5, GT = 6, BITS_ALL_SET = 7, BITS_ANY_SET = 8,
    BITS_ALL_NOT_SET = 9, OVERLAPS = 10, NEIGHBOR = 11,
}
local EQ, REQ, ALL, NO_LIMIT = ITERATORS.EQ, ITERATORS.REQ, ITERATORS.ALL, 2 ^ 32 - 1

-- Compiled reads share their buffers, and a finalizer may start one in the middle of another. The
-- outer one then finds this count changed, and is made again through a native function.
local reads = 0

local function start_read()
    reads = reads + 1
    return reads
end

local function add_part(part)
    local kind = type(part)
    if kind == 'number' then
        key_number(part)
    elseif kind == 'string' then
        key_string(part, #part)
    else
        return false
    end
    return true
end

-- Hands the key to the compiled reads, if they can take it.
local function set_key(key)
    if type(key) == 'table' then
        local parts = #key
        if parts > 3 or getmetatable(key) or next(key, parts > 0 and parts or nil) then
            return false
        end
        key_start(parts)
        return (parts < 1 or add_part(key[1])) and (parts < 2 or add_part(key[2]))
            and (parts < 3 or add_part(key[3]))
    elseif is_tuple(key) then
        key_packed(key.__bytes, key.__size)
        return true
    elseif key == nil then
        key_start(0)
        return true
    end
    key_start(1)
    return add_part(key)
end

local function take_tuple(size, space)
    local tuple = blank(size, space)
    take(tuple.__bytes, size)
    return tuple
end

local function get(space, index, key)
    local read = start_read()
    local size = set_key(key) and get_compiled(space, index) or -1
    local tuple = size > 0 and take_tuple(size, space)
    if size < 0 or read ~= reads then return native.get(space, index, key) end
    if tuple then return tuple end
end

-- Returns how many tuples there are to take, or -1. `after` is a tuple, a position or nil.
local function find_compiled(space, index, key, iterator, offset, limit, after)
    if type(after) == 'string' or not set_key(key) then return -1 end
    local bytes, size = '', 0
    if after then bytes, size = after.__bytes, after.__size end
    return select_compiled(space, index, iterator, offset, limit, bytes, size)
end

local function first(space, index, key, iterator, after)
    local read = start_read()
    local count = find_compiled(space, index, key, iterator, 0, 1, after)
    local tuple = count > 0 and take_tuple(next_size(), space) or nil
    if count >= 0 and read == reads then return tuple end
    return native.select(space, index, key, iterator, 0, 1, after)[1]
end

-- The commonest count has no loop, which would end its caller's trace.
local function take_all(count, space)
    if count == 1 then return {take_tuple(next_size(), space)} end
    local found = new_table(count, 0)
    for at = 1, count do found[at] = take_tuple(next_size(), space) end
    return found
end

local function is_empty(key)
    return key == nil or (type(key) == 'table' or is_tuple(key)) and #key == 0
end

-- The options of a read may be an iterator alone.
local function iterator_of(options, key)
    local given = options
    if type(options) == 'table' then given = options.iterator end
    if given == nil then return is_empty(key) and ALL or EQ end
    if type(given) == 'number' then return given end
    return type(given) == 'string' and (ITERATORS[given] or ITERATORS[given:upper()])
        or check.fail('ITERATOR_TYPE', "There is no iterator '%s'", given)
end

local function amount(value, name, default)
    if value == nil then return default end
    if type(value) ~= 'number' then value = tonumber(check.kind(value, name, 'number')) end
    return value < 0 and NO_LIMIT or value
end

-- Returns a position or a tuple, or nil for the start.
local function page_start(after)
    if after == nil or after == '' then return nil end
    if type(after) == 'table' then return box.tuple.new(after) end
    if type(after) == 'string' or is_tuple(after) then return after end
    check.fail('ITERATOR_POSITION', "The option 'after' must be a position or a tuple")
end

local function select(space, index, key, options)
    local iterator, offset, limit = iterator_of(options, key), 0, NO_LIMIT
    if type(options) == 'table' then
        offset, limit = amount(options.offset, 'offset', 0), amount(options.limit, 'limit', limit)
        local after, fetch = page_start(options.after), options.fetch_pos
        if after or fetch then
            return native.select(space, index, key, iterator, offset, limit, after, fetch)
        end
    end
    local read = start_read()
    local count = find_compiled(space, index, key, iterator, offset, limit)
    local found = count >= 0 and take_all(count, space)
    if found and read == reads then return found end
    return native.select(space, index, key, iterator, offset, limit)
end

-- Each step looks for the tuple after the last one, so nothing is held between steps.
local function step(_, walk)
    local space = catalog.space[walk.space]
    if walk.over or not (space and space.index[walk.index]) then return nil end
    local tuple = first(walk.space, walk.index, walk.key, walk.iterator, walk.last)
    walk.last, walk.over = tuple, not tuple
    if tuple then return walk, tuple end
    return nil
end

local function walk_over(space, index, key, options)
    local iterator = iterator_of(options, key)
    if type(key) == 'table' then key = box.tuple.new(key) end
    local after = type(options) == 'table' and page_start(options.after) or nil
    -- A bad key is reported here, not at the first step.
    start_read()
    if find_compiled(space, index, key, iterator, 0, 0, after) < 0 then
        native.select(space, index, key, iterator, 0, 0, after)
    end
    local walk =
        {space = space, index = index, key = key, iterator = iterator, last = after, over = false}
    return fun.wrap(step, false, walk)
end

local function count(space, index, key, options)
    local iterator = iterator_of(options, key)
    if iterator ~= ALL then return native.count(space, index, key, iterator) end
    -- As in Tarantool, the key is only checked.
    native.select(space, index, key, iterator, 0, 0)
    return native.len(space)
end

local function ids_of(index)
    local id = id_of(index)
    return index.space_id, id
end

function index_mt:get(key)
    local space, index = ids_of(self)
    return get(space, index, key)
end

function index_mt:select(key, options)
    local space, index = ids_of(self)
    return select(space, index, key, options)
end

function index_mt:pairs(key, options)
    local space, index = ids_of(self)
    return walk_over(space, index, key, options)
end

function index_mt:count(key, options)
    local space, index = ids_of(self)
    return count(space, index, key, options)
end

function index_mt:update(key, operations)
    local space, index = ids_of(self)
    return native.update(space, index, key, operations)
end

function index_mt:delete(key)
    local space, index = ids_of(self)
    return native.delete(space, index, key)
end

local function extreme(self, key, iterator)
    local space, index = ids_of(self)
    if self.type ~= 'TREE' then
        check.fail('UNSUPPORTED_INDEX_FEATURE', "Index '%s' has no order", self.name)
    end
    return first(space, index, key, iterator)
end

function index_mt:min(key) return extreme(self, key, EQ) end
function index_mt:max(key) return extreme(self, key, REQ) end
function index_mt:len() return native.len((ids_of(self))) end
function index_mt:bsize() return native.index_bsize(ids_of(self)) end

function index_mt:random(seed)
    local space, index = ids_of(self)
    return native.sample(space, index, tonumber(seed) or math.random(2 ^ 32))
end

function space_mt:get(key) return get(id_of(self), 0, key) end
function space_mt:select(key, options) return select(id_of(self), 0, key, options) end
function space_mt:insert(tuple) return native.insert(id_of(self), 0, tuple) end
function space_mt:replace(tuple) return native.replace(id_of(self), 0, tuple) end
function space_mt:update(key, operations) return native.update(id_of(self), 0, key, operations) end
function space_mt:upsert(tuple, changes) return native.upsert(id_of(self), 0, tuple, changes) end
function space_mt:delete(key) return native.delete(id_of(self), 0, key) end
function space_mt:len() return native.len(id_of(self)) end
function space_mt:bsize() return native.bsize(id_of(self)) end
space_mt.put = space_mt.replace

function space_mt:count(key, options)
    local id = id_of(self)
    if not self.index[0] then return native.len(id) end
    return count(id, 0, key, options)
end

function space_mt:pairs(key, options)
    local id = id_of(self)
    if not self.index[0] then return fun.iter({}) end
    return walk_over(id, 0, key, options)
end

for _, methods in ipairs({space_mt, index_mt}) do methods.__ipairs = methods.pairs end

function space_mt:auto_increment(fields)
    local id = id_of(self)
    local last = first(id, 0, nil, REQ)
    check.kind(fields, 'the fields', 'table')
    local tuple = table.move(fields, 1, table.maxn(fields), 2, {last and last[1] + 1 or 1})
    return native.insert(id, 0, tuple)
end

function space_mt:frommap(map, options)
    local id, fields = id_of(self), {}
    for name, value in pairs(check.kind(map, 'the map', 'table')) do
        local number = formats[id] and formats[id][name]
        if not number then return nil, ("Unknown field '%s'"):format(name) end
        fields[number] = value
    end
    for number = 1, table.maxn(fields) do
        if fields[number] == nil then fields[number] = box.NULL end
    end
    if check.options(options, {table = 'boolean'}).table then return fields end
    local tuple = box.tuple.new(fields)
    tuple.__format = id
    return tuple
end

return {ITERATORS = ITERATORS}
