local native = ...
local nanoseconds = require('ffi').cast('int64_t (*)(int)', native.nanoseconds)

local clock = {}
for _, name in ipairs({'realtime', 'monotonic', 'proc', 'thread'}) do
    local id = native[name]
    clock[name] = function() return tonumber(nanoseconds(id)) / 1e9 end
    clock[name .. '64'] = function() return nanoseconds(id) end
end
clock.time, clock.time64 = clock.realtime, clock.realtime64

-- The CPU time that a call took, followed by its results.
function clock.bench(action, ...)
    local start = clock.proc()
    local results = {0, action(...)}
    results[1] = clock.proc() - start
    return results
end

return clock
