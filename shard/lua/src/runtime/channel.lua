-- fiber.cond and fiber.channel, made from the scheduler's functions.
local monotonic = require('clock').monotonic

-- Those who wait form a ring through its head, so that one who gives up leaves in constant time.
local function new_line()
    local head = {}
    head.next, head.previous = head, head
    return head
end

local function is_empty(line) return line.next == line end

local function leave(waiter)
    waiter.previous.next, waiter.next.previous, waiter.next = waiter.next, waiter.previous, nil
end

local function checked_timeout(timeout)
    if timeout == nil then return math.huge end
    timeout = tonumber(timeout)
    if not (timeout and timeout >= 0) then error('a timeout is a number, not below 0', 3) end
    return timeout
end

return function(scheduler)
    local function join(line, value)
        local waiter = {fiber = scheduler.current(), value = value}
        scheduler.check(waiter.fiber)
        waiter.previous, waiter.next = line.previous, line
        line.previous.next, line.previous = waiter, waiter
        return waiter
    end

    local function release_first(line)
        local waiter = line.next
        leave(waiter)
        scheduler.wake(waiter.fiber)
        return waiter
    end

    local function release_all(line)
        while not is_empty(line) do release_first(line) end
    end

    local cond = {}
    local cond_metatable = {__index = cond, __tostring = function() return 'cond' end}
    cond_metatable.__serialize = cond_metatable.__tostring

    function cond:signal()
        if not is_empty(self._line) then release_first(self._line) end
    end

    function cond:broadcast() release_all(self._line) end

    function cond:wait(timeout)
        timeout = checked_timeout(timeout)
        local waiter = join(self._line)
        local was_woken = scheduler.suspend(timeout) or not waiter.next
        if waiter.next then leave(waiter) end
        scheduler.check(waiter.fiber)
        return was_woken
    end

    -- Waits until the other side has served this fiber, the channel closes or the time is up.
    local function await(line, timeout, value)
        local waiter, deadline = join(line, value), monotonic() + timeout
        while waiter.next and timeout > 0 and not waiter.fiber._is_cancelled do
            scheduler.suspend(timeout)
            timeout = deadline - monotonic()
        end
        if waiter.next then leave(waiter) end
        if not waiter.is_served then scheduler.check(waiter.fiber) end
        return waiter
    end

    local function serve_first(line)
        local waiter = release_first(line)
        waiter.is_served = true
        return waiter
    end

    local channel = {}
    local channel_metatable = {__index = channel}

    function channel_metatable:__tostring()
        return 'channel: ' .. (self._is_closed and 'closed' or self._count)
    end
    channel_metatable.__serialize = channel_metatable.__tostring

    local function append(self, value)
        self._items[(self._first + self._count) % self._size + 1] = value
        self._count = self._count + 1
    end

    function channel:put(...)
        if select('#', ...) == 0 then error('put takes a value', 2) end
        local value, timeout = ...
        timeout = checked_timeout(timeout)
        if self._is_closed then return false end
        if self:has_readers() then
            serve_first(self._readers).value = value
        elseif self._count < self._size then
            append(self, value)
        else
            return await(self._writers, timeout, value).is_served == true
        end
        return true
    end

    function channel:get(timeout)
        timeout = checked_timeout(timeout)
        if self._is_closed then return nil end
        if self._count == 0 then
            if self:has_writers() then return serve_first(self._writers).value end
            return await(self._readers, timeout).value
        end
        local at = self._first + 1
        local value = self._items[at]
        self._items[at], self._first, self._count = nil, at % self._size, self._count - 1
        if self:has_writers() then append(self, serve_first(self._writers).value) end
        return value
    end

    function channel:close()
        self._is_closed, self._items, self._count = true, nil, 0
        release_all(self._readers)
        release_all(self._writers)
    end

    function channel:size() return self._size end
    function channel:count() return self._count end
    function channel:is_empty() return self._count == 0 end
    function channel:is_full() return self._count >= self._size end
    function channel:is_closed() return self._is_closed end
    function channel:has_readers() return not is_empty(self._readers) end
    function channel:has_writers() return not is_empty(self._writers) end

    return {
        cond = function() return setmetatable({_line = new_line()}, cond_metatable) end,
        channel = function(size)
            size = tonumber(size or 0)
            if not (size and size >= 0) then error('a size is a number, not below 0', 2) end
            return setmetatable({
                _size = math.floor(size), _items = {}, _first = 0, _count = 0, _is_closed = false,
                _readers = new_line(), _writers = new_line(),
            }, channel_metatable)
        end,
    }
end
