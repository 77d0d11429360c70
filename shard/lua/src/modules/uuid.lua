local native = ...
local ffi = require('ffi')

local uuid_t = ffi.typeof('struct tt_uuid')
local NULL = uuid_t()

local function is_uuid(value)
    return type(value) == 'cdata' and ffi.istype(uuid_t, value)
end

-- Text that sorts as the uuid does. A string stands for the uuid that it spells.
local function sort_key(value)
    if type(value) == 'string' then value = native.fromstr(value) end
    return is_uuid(value) and native.str(value) or nil
end

ffi.metatype(uuid_t, {
    __index = {str = native.str, bin = native.bin, isnil = function(self) return self == NULL end},
    __tostring = native.str,
    __eq = function(a, b) return sort_key(a) == sort_key(b) end,
    __lt = function(a, b) return sort_key(a) < sort_key(b) end,
    __le = function(a, b) return sort_key(a) <= sort_key(b) end,
})

return setmetatable({
    NULL = NULL,
    new = native.new,
    fromstr = native.fromstr,
    frombin = native.frombin,
    is_uuid = is_uuid,
    str = function() return native.str(native.new()) end,
    bin = function(order) return native.bin(native.new(), order) end,
}, {__call = native.new})
