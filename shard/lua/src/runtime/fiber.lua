-- fiber. An object's own fields start with an underscore, which leaves the plain names to methods.
local native = ...
local clock, ffi = require('clock'), require('ffi')

local NAME_BYTES_MAX = 255

local fiber, methods, living = {}, {}, {}

local function alive(object)
    if object._is_dead then error('the fiber is dead', 3) end
    return object
end

local metatable = {
    __index = function(self, key)
        if key ~= 'storage' then return methods[key] end
        alive(self).storage = {}
        return self.storage
    end,
    __tostring = function(self) return 'fiber: ' .. self._id end,
    __serialize = function(self)
        return {id = self._id, name = self._name, status = self:status()}
    end,
}

local function adopt(id, name)
    living[id] = setmetatable({_id = id, _name = name}, metatable)
    return living[id]
end

local function current()
    local id = native.id()
    return living[id] or adopt(id, 'pool')
end

local function is_fiber(value) return getmetatable(value) == metatable end

local function raise_if_cancelled(object)
    if not object._is_cancelled then return end
    local fields = {code = 0, base_type = 'FiberIsCancelled', message = 'fiber is cancelled'}
    box.error(require('internal.error').wrap(fields))
end

local function wake(object)
    if not object._is_dead and object._id ~= native.id() then native.wake(object._id) end
end

local waiting = require('internal.channel')({
    current = current, wake = wake, suspend = native.suspend, check = raise_if_cancelled,
})
fiber.channel, fiber.cond = waiting.channel, waiting.cond

local function pack(...) return {n = select('#', ...), ...} end

local function report(object, problem)
    local is_cancellation =
        ffi.istype('struct error', problem) and problem.type == 'FiberIsCancelled'
    if not is_cancellation then
        require('log').error("fiber %d (%s) failed: %s", object._id, object._name, problem)
    end
end

-- Ends the running fiber's object. `problem` is what stopped its function, if that never returned.
local function bury(problem)
    local object = living[native.id()]
    if not object then return end
    living[object._id], object._is_dead, object.storage = nil, true, nil
    local results = problem and pack(false, problem) or object._results
    object._results = object._is_joinable and results or nil
    if object._ended then object._ended:broadcast() end
    if results and not results[1] and not object._is_joinable then report(object, results[2]) end
end

local function make(action, ...)
    if type(action) ~= 'function' then error('a fiber needs a function to run', 3) end
    local arguments, object = pack(...), nil
    local id = native.new(function()
        object._results = pack(pcall(action, unpack(arguments, 1, arguments.n)))
    end)
    object = adopt(id, 'lua')
    return object
end

function fiber.new(...)
    local object = make(...)
    native.wake(object._id)
    return object
end

function fiber.create(...)
    local object = make(...)
    native.start(object._id)
    return object
end

fiber.self = current
function fiber.find(id) return living[tonumber(id)] end
function fiber.testcancel() raise_if_cancelled(current()) end

function fiber.sleep(seconds)
    seconds = tonumber(seconds) or error('fiber.sleep takes a number of seconds', 2)
    local object = current()
    if not object._is_cancelled then native.suspend(seconds) end
    raise_if_cancelled(object)
end

function fiber.yield()
    native.suspend(0)
    fiber.testcancel()
end

function methods.id(object) return (object or current())._id end

function methods.status(object)
    object = object or current()
    return object._is_dead and 'dead' or object._id == native.id() and 'running' or 'suspended'
end

function methods.name(...)
    local object, name, options = ...
    if not is_fiber(object) then object, name, options = current(), ... end
    if name == nil then return alive(object)._name end
    name = tostring(name)
    if #name > NAME_BYTES_MAX and not (options and options.truncate) then
        error(('the name of a fiber can have at most %d bytes'):format(NAME_BYTES_MAX), 2)
    end
    alive(object)._name = name:sub(1, NAME_BYTES_MAX)
end

local function resolve(object)
    if is_fiber(object) then return object end
    return fiber.find(object) or error('the fiber is dead', 3)
end

function methods.wakeup(object) wake(resolve(object)) end

function methods.cancel(object)
    object = resolve(object)
    object._is_cancelled = true
    wake(object)
    fiber.testcancel()
end

function methods.set_joinable(object, is_joinable) alive(object)._is_joinable = is_joinable end

function methods.join(object, timeout)
    if not object._is_joinable then error('the fiber is not joinable', 2) end
    if object == current() then error('a fiber cannot join itself', 2) end
    local deadline = clock.monotonic() + (timeout or math.huge)
    object._ended = object._ended or fiber.cond()
    while not object._is_dead do
        local left = deadline - clock.monotonic()
        if left <= 0 then return nil, 'timed out' end
        object._ended:wait(left)
    end
    local results = object._results or error('the fiber has been joined already', 2)
    object._results, object._is_joinable = nil, false
    if not results[1] and not ffi.istype('struct error', results[2]) then
        local fields = {code = 32, base_type = 'LuajitError', message = tostring(results[2])}
        return false, require('internal.error').wrap(fields)
    end
    return unpack(results, 1, results.n)
end

for name, method in pairs(methods) do fiber[name] = method end
methods.kill, fiber.kill, methods.testcancel = methods.cancel, methods.cancel, fiber.testcancel

function fiber.info()
    current()
    local all = {}
    for id, object in pairs(living) do all[id] = {fid = id, name = object._name} end
    return all
end

fiber.time, fiber.clock = clock.realtime, clock.monotonic
function fiber.time64() return ffi.cast('uint64_t', clock.realtime64() / 1000) end
function fiber.clock64() return ffi.cast('uint64_t', clock.monotonic64() / 1000) end

return {public = fiber, bury = bury}
