-- The C types that Rust makes and reads, and the values that it finds in the registry.
local native = ...
local ffi = require('ffi')

-- A member's name would hide a tuple field or method of that name, hence the underscores.
ffi.cdef([[
    struct tuple { uint32_t __size, __format; uint8_t __bytes[?]; };
    struct error { uint8_t __unused; };
    typedef struct { const uint64_t __bits[4]; } decimal_t;
    struct tt_uuid {
        uint32_t time_low;
        uint16_t time_mid, time_hi_and_version;
        uint8_t clock_seq_hi_and_reserved, clock_seq_low, node[6];
    };
    struct datetime { double epoch; int32_t nsec; int16_t tzoffset, tzindex; };
    struct interval { int32_t year, month, week, day, hour, min, sec, nsec, __adjust; };
]])
native.learn_ids(function(name) return tonumber(ffi.typeof(name)) end)

local function hint(shape)
    -- Once a program adds a key, the table may no longer have the shape that it was decoded with.
    local function forget(table, key, value) setmetatable(table, nil)[key] = value end
    return {__serialize = shape, __newindex = forget}
end

local shared = {
    NULL = ffi.cast('void *', nil),
    array_mt = hint('seq'),
    map_mt = hint('map'),
    -- From a format's number to a table from field names to field numbers.
    formats = {},
    -- From an error object to its fields, and from a Lua thread to its last error.
    errors = setmetatable({}, {__mode = 'k'}),
    last_errors = setmetatable({}, {__mode = 'k'}),
    index = function(object, key) return object[key] end,
    tostring = tostring,
}
for name, value in pairs(shared) do
    debug.getregistry()['roundhouse.' .. name] = value
end
return shared
