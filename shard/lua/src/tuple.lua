-- box.tuple. Making a tuple from bytes and reading a scalar field must stay compilable.
local native = ...
local ffi = require('ffi')
local types = require('internal.types')

local NULL, formats = types.NULL, types.formats
local tuple_t = ffi.typeof('struct tuple')
local peek = ffi.cast('int (*)(const struct tuple *, int, void *)', native.peek)
local count = ffi.cast('int (*)(const struct tuple *)', native.count)
local peeked = ffi.new('struct { double number; int32_t offset, len; }')
local ffi_copy, ffi_string, istype, type = ffi.copy, ffi.string, ffi.istype, type

local function is_tuple(value)
    return type(value) == 'cdata' and istype(tuple_t, value)
end

local function blank(size, format)
    local tuple = tuple_t(size)
    tuple.__size, tuple.__format = size, format
    return tuple
end

local function from_bytes(pointer, size, format)
    local tuple = blank(size, format)
    ffi_copy(tuple.__bytes, pointer, size)
    return tuple
end

local function field(tuple, number)
    local found = peek(tuple, number - 1, peeked)
    -- Read at once, since a branch or an allocation may run a finalizer that peeks too.
    local value, offset, len = peeked.number, peeked.offset, peeked.len
    if found == 0 then return value end
    if found == 1 then return ffi_string(tuple.__bytes + offset, len) end
    if found == 2 then return nil end
    if found == 3 then return NULL end
    if found == 6 then return (native.fields(tuple, number, number)) end
    return found == 5
end

local methods = {
    totable = native.totable,
    unpack = native.fields,
    transform = native.transform,
    update = native.update,
    upsert = native.upsert,
}

function methods:__serialize()
    return native.totable(self)
end

function methods:bsize()
    return self.__size
end

function methods:next(number)
    number = (number or 0) + 1
    if number > count(self) then return nil end
    return number, field(self, number)
end

-- The fields are decoded at once, since reaching each from the start would be quadratic.
function methods:pairs(after)
    local step, fields = ipairs(native.totable(self))
    return require('fun').wrap(step, fields, after or 0)
end
methods.ipairs = methods.pairs

-- Counts from 0 and leaves out `stop`. Negative positions count from the end.
function methods:slice(start, stop)
    local len = count(self)
    stop = stop or len
    start, stop = start < 0 and start + len or start, stop < 0 and stop + len or stop
    if start < 0 or start >= stop or stop > len then error('slice: no such range of fields', 2) end
    return native.fields(self, start + 1, stop)
end

function methods:tomap(options)
    if options ~= nil and type(options) ~= 'table' then error('tomap takes a table', 2) end
    local fields, map = native.totable(self), {}
    for name, number in pairs(formats[self.__format] or map) do map[name] = fields[number] end
    if not (options and options.names_only) then table.move(fields, 1, #fields, 1, map) end
    return setmetatable(map, types.map_mt)
end

function methods:findall(...)
    local skipped, wanted = 0, ...
    if select('#', ...) > 1 then skipped, wanted = ... end
    local fields, numbers = native.totable(self), {}
    for number = skipped + 1, #fields do
        if fields[number] == wanted then numbers[#numbers + 1] = number end
    end
    return numbers
end

function methods:find(...)
    return methods.findall(self, ...)[1]
end

ffi.metatype(tuple_t, {
    __index = function(tuple, key)
        if type(key) == 'number' then return field(tuple, key) end
        local names = formats[tuple.__format]
        local number = names and names[key]
        if number then return field(tuple, number) end
        if methods[key] or type(key) ~= 'string' then return methods[key] end
        return (native.by_path(tuple, key))
    end,
    __len = function(tuple) return count(tuple) end,
    -- Two reads of one row are two copies, which programs expect to be equal.
    __eq = function(a, b)
        return is_tuple(a) and is_tuple(b)
            and ffi_string(a.__bytes, a.__size) == ffi_string(b.__bytes, b.__size)
    end,
    __tostring = native.tostring,
    __pairs = methods.pairs,
    __ipairs = methods.pairs,
})

local box_tuple = {new = native.new, is = is_tuple}
for name, method in pairs(methods) do
    if name ~= '__serialize' then box_tuple[name] = method end
end
return {box_tuple = box_tuple, blank = blank, from_bytes = from_bytes, is = is_tuple}
