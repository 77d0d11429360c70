local native = ...
local ffi = require('ffi')

local pointer_t = ffi.typeof('const char *')
-- The size that is assumed for memory whose end the caller does not give.
local UNCHECKED_SIZE = 2 ^ 31

return require('internal.serializer')(function(msgpack, options)
    local function read(reader, input, position_or_size)
        if type(input) == 'string' then
            local position = position_or_size or 1
            local value, used = reader(options(), input, position)
            return value, position + used
        end
        local size = tonumber(position_or_size)
        if type(input) ~= 'cdata' or input == nil or not size or size < 0 then
            error('a string is needed, or a pointer and a size', 2)
        end
        local value, used = reader(options(), ffi.cast(pointer_t, input), size)
        return value, input + used
    end

    function msgpack.encode(value, buffer)
        local bytes = native.encode(options(), value)
        if buffer == nil then return bytes end
        ffi.copy(buffer:alloc(#bytes), bytes, #bytes)
        return #bytes
    end

    function msgpack.decode(...) return read(native.decode, ...) end
    function msgpack.decode_array_header(...) return read(native.array_header, ...) end
    function msgpack.decode_map_header(...) return read(native.map_header, ...) end

    function msgpack.decode_unchecked(input, position)
        return read(native.decode, input, type(input) == 'cdata' and UNCHECKED_SIZE or position)
    end
end)
