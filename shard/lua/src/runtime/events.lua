-- box.watch and box.broadcast
local native = ...

local events, callbacks = {publish = native.broadcast}, {}

local watcher_metatable = {__index = {}, __tostring = function() return 'box.watcher' end}
watcher_metatable.__serialize = watcher_metatable.__tostring

function watcher_metatable.__index:unregister()
    if not callbacks[self._id] then error('the watcher is unregistered already', 2) end
    callbacks[self._id] = nil
    native.unwatch(self._id)
end

function events.watch(key, callback)
    if type(key) ~= 'string' or type(callback) ~= 'function' then
        error('box.watch takes a key and a function', 2)
    end
    local id = native.watch(key)
    callbacks[id] = function(value) callback(key, value) end
    return setmetatable({_id = id}, watcher_metatable)
end

function events.broadcast(key, value)
    if type(key) ~= 'string' then error('box.broadcast takes a key and a value', 2) end
    if key:startswith('box.') then error("keys that start with 'box.' are the server's own", 2) end
    native.broadcast(key, value)
end

function events.notify(id, value)
    if callbacks[id] then callbacks[id](value) end
end

return events
