-- box.session
local native = ...
local trigger_list = require('internal.trigger_list')

local session = {id = native.id, uid = native.uid, euid = native.euid, sync = native.sync}
local internal = {public = session}

session.on_connect, internal.connected = trigger_list(native.expect_triggers)
session.on_disconnect, internal.disconnected = trigger_list(native.expect_triggers)
session.on_auth, internal.tried_login = trigger_list(native.expect_triggers)

local function name_of(user)
    return user == 1 and 'admin' or (select(2, native.find_user(user)))
end

function session.user() return name_of(native.uid()) end
function session.effective_user() return name_of(native.euid()) end

function session.exists(id)
    return native.describe(id and (tonumber(id) or error('a session id is a number', 2))) ~= nil
end

function session.type()
    return native.state().type or native.describe() and 'binary' or 'background'
end

function session.peer(id)
    local has_connection, peer = native.describe(tonumber(id))
    if has_connection == nil then error('there is no such session', 2) end
    if id == nil or id == native.id() then return native.state().peer or peer end
    return peer
end

local function restore(user, succeeded, ...)
    native.set_user(user)
    if not succeeded then error((...), 0) end
    return ...
end

function session.su(user, action, ...)
    user = native.find_user(type(user) == 'cdata' and tonumber(user) or user, true)
    if action == nil then return native.set_user(user, true) end
    local before = native.euid()
    native.set_user(user)
    return restore(before, pcall(action, ...))
end

function session.push(...)
    if select('#', ...) == 0 then error('box.session.push takes a value', 2) end
    local value, sync = ...
    local sent, problem = pcall(native.state().push or native.push, value, tonumber(sync))
    if sent then return true end
    return nil, problem
end

-- Makes the running fiber's session a console's, whose values `push` sends.
function internal.become_console(peer, push)
    local state = native.state()
    state.type, state.peer, state.push = 'console', peer, push
end

setmetatable(session, {__index = function(_, key)
    if key ~= 'storage' then return nil end
    local state = native.state()
    state.storage = state.storage or {}
    return state.storage
end})

return internal
