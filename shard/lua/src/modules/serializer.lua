-- What json, yaml and msgpack have in common: `cfg`, `new`, `NULL` and the metatables.
local native = ...
local ffi = require('ffi')
local types = require('internal.types')

-- Rust reads this as `Options`.
local DECLARATION = [[struct {
    uint32_t encode_sparse_ratio, encode_sparse_safe, encode_max_depth, decode_max_depth,
        encode_number_precision;
    bool encode_sparse_convert, encode_deep_as_nil, encode_invalid_numbers, decode_invalid_numbers,
        encode_load_metatables, decode_save_metatables, encode_use_tostring, encode_invalid_as_nil,
        encode_error_as_ext;
}]]

local options_t = ffi.typeof(DECLARATION)
local defaults = ffi.cast(ffi.typeof('$ *', options_t), native.defaults)[0]
local kinds = {}
for name in DECLARATION:gmatch('%l+code_[%l_]+') do kinds[name] = type(defaults[name]) end

-- Each level takes room on the C stack.
local DEPTH_MAX = 256

local function changed(options, changes)
    if changes == nil then return options end
    options = options_t(options)
    for name, value in pairs(changes) do
        local wanted = kinds[name]
        if not wanted then error(("there is no option '%s'"):format(name), 3) end
        if type(value) ~= wanted then error(('%s must be a %s'):format(name, wanted), 3) end
        local limit = name:find('depth') and DEPTH_MAX or 2 ^ 31 - 1
        if wanted == 'number' and not (value >= 0 and value <= limit) then
            error(('%s must be from 0 to %d'):format(name, limit), 3)
        end
        options[name] = value
    end
    return options
end

-- `define(module, options)` adds the functions. `options(changes)` gives the current options with
-- those changes, if any.
local function new(define)
    local current = options_t(defaults)
    local module = {NULL = types.NULL, array_mt = types.array_mt, map_mt = types.map_mt, cfg = {}}
    function module.new() return new(define) end
    local function configure(cfg, changes)
        current = changed(current, changes)
        for name in pairs(kinds) do cfg[name] = current[name] end
    end
    configure(setmetatable(module.cfg, {__call = configure}))
    define(module, function(changes) return changed(current, changes) end)
    return module
end

return new
