-- A request that has been sent. `_reply` or `_error` is set when it ends.
local deadline_after = require('internal.socket').deadline_after
local fiber = require('fiber')

local methods = {}
local future_mt = {__index = methods, __serialize = function() return {} end}

local function failure(code, reason)
    return box.error.new({code = code, reason = reason})
end

local function timed_out()
    return box.error.new(box.error.TIMEOUT)
end

function methods:_signal()
    if self._changed then self._changed:broadcast() end
end

-- Waits for a push or the end. Returns false if the deadline has passed.
function methods:_wait(deadline)
    local left = deadline - fiber.clock()
    if left <= 0 then return false end
    if self._transport:is_worker() then
        -- A trigger is waiting, and no other fiber reads the socket.
        self._transport:turn_in_trigger(left)
    else
        self._changed = self._changed or fiber.cond()
        self._changed:wait(left)
    end
    return true
end

function methods:is_ready()
    return self._reply ~= nil or self._error ~= nil
end

function methods:result()
    if self._reply then return self._shape(self._reply) end
    return nil, self._error or failure(box.error.PROC_LUA, 'Response is not ready')
end

function methods:wait_result(timeout)
    local deadline = deadline_after(timeout)
    while not self:is_ready() do
        if not self:_wait(deadline) then return nil, timed_out() end
    end
    return self:result()
end

function methods:discard()
    if self:is_ready() then return end
    self._transport.pending[self._sync] = nil
    self._error = failure(box.error.PROC_LUA, 'Response is discarded')
    self:_signal()
end

-- Gives each push and then the result. An error comes last, with box.NULL for its number.
function methods:pairs(timeout)
    return function(_, last)
        if rawequal(last, box.NULL) then return nil end
        local deadline = deadline_after(timeout)
        while last >= #self._pushes and not self:is_ready() do
            if not self:_wait(deadline) then return box.NULL, timed_out() end
        end
        if last < #self._pushes then return last + 1, self._pushes[last + 1] end
        if last > #self._pushes then return nil end
        if self._error then return box.NULL, self._error end
        return last + 1, (self:result())
    end, nil, 0
end

-- `shape` turns the fields of the reply into the result.
local function new(transport, sync, format, shape)
    local future =
        {_transport = transport, _sync = sync, _format = format, _shape = shape, _pushes = {}}
    return setmetatable(future, future_mt)
end

return {new = new, failure = failure, timed_out = timed_out}
