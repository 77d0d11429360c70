-- net.box: connections, with their triggers, watchers and streams.
local deadline_after = require('internal.socket').deadline_after
local fiber = require('fiber')
local log = require('log')
local make_spaces = require('internal.net.spaces')
local requests = require('internal.net.requests')
local transports = require('internal.net.transport')
local trigger_list = require('internal.trigger_list')

local TRIGGERS = {'on_connect', 'on_disconnect', 'on_schema_reload'}
local CONNECT_OPTIONS = {
    user = true, password = true, wait_connected = true, reconnect_after = true,
    connect_timeout = true, fetch_schema = true, required_protocol_version = true,
    required_protocol_features = true,
}

local methods, stream_methods = table.copy(requests.methods), table.copy(requests.methods)
for name, method in pairs(requests.transactions) do stream_methods[name] = method end

local function run_triggers(remote, event)
    local succeeded, cause = pcall(remote._triggers[event], remote)
    if not succeeded then log.error('net.box: %s failed: %s', event, cause) end
end

for _, event in ipairs(TRIGGERS) do
    methods[event] = function(self, ...) return self._change_triggers[event](...) end
end

-- A watcher never runs beside itself, and may skip values that are already outdated.
local function notify(watched, watcher)
    if watcher._is_running then return end
    watcher._is_running = true
    fiber.new(function()
        while watched.watchers[watcher] and watcher._seen ~= watched.version do
            watcher._seen = watched.version
            local succeeded, cause = pcall(watcher._callback, watched.key, watched.value)
            if not succeeded then log.error('net.box: a watcher failed: %s', cause) end
        end
        watcher._is_running = false
    end)
end

local function post_watch(remote, kind, key)
    if remote._is_connected and remote.peer_protocol_features.watchers then
        remote._transport:post(kind, {event_key = key})
    end
end

function methods:watch(key, callback)
    if type(key) ~= 'string' or type(callback) ~= 'function' then
        error('watch takes a key and a function', 2)
    end
    if self._is_connected and not self.peer_protocol_features.watchers then
        box.error(box.error.UNSUPPORTED, 'The remote server', 'watchers')
    end
    if not self._watched[key] then
        self._watched[key] = {key = key, watchers = {}}
        post_watch(self, 'watch', key)
    end
    local watched, watcher = self._watched[key], {_callback = callback}
    watched.watchers[watcher] = true
    if watched.version then notify(watched, watcher) end
    function watcher.unregister()
        if not watched.watchers[watcher] then error('the watcher is already unregistered', 2) end
        watched.watchers[watcher] = nil
        if next(watched.watchers) then return end
        self._watched[key] = nil
        post_watch(self, 'unwatch', key)
    end
    return watcher
end

-- What the transport tells its connection.
local events = {}

function events:greeted(peer)
    for name, value in pairs(peer) do self[name] = value end
    if peer.peer_protocol_version < (self.opts.required_protocol_version or 0) then
        error(transports.lost("The server's protocol is older than required"))
    end
    for _, feature in ipairs(self.opts.required_protocol_features or {}) do
        if not peer.peer_protocol_features[feature] then
            error(transports.lost('The server lacks the required feature ' .. feature))
        end
    end
end

function events:state(state, cause)
    self.state, self.error = state, cause and cause.message
    if state == 'active' and not self._is_connected then
        self._is_connected = true
        for key in pairs(self._watched) do post_watch(self, 'watch', key) end
        run_triggers(self, 'on_connect')
    elseif cause and self._is_connected then
        self._is_connected = false
        run_triggers(self, 'on_disconnect')
    end
end

function events:schema(views, version)
    self._views, self.space, self.schema_version = views, make_spaces(self, views), version
    run_triggers(self, 'on_schema_reload')
end

function events:event(fields)
    local watched = self._watched[fields.event_key]
    if not watched then return end
    watched.value, watched.version = fields.event_data, (watched.version or 0) + 1
    for watcher in pairs(watched.watchers) do notify(watched, watcher) end
    -- The server sends no further event until this one is acknowledged.
    post_watch(self, 'watch', watched.key)
end

function methods:close()
    self._transport:close()
end

function methods:is_connected()
    return self._transport:is_usable()
end

function methods:wait_state(state, timeout)
    return self._transport:wait_state(state, deadline_after(timeout))
end

function methods:wait_connected(timeout)
    return self:wait_state('active', timeout)
end

function methods:reload_schema()
    self:ping()
    self:wait_connected()
end

local stream_mt = {__serialize = function(self) return {_stream_id = self._stream_id} end}

function stream_mt:__index(key)
    if key ~= 'space' then return stream_methods[key] end
    local views = self._remote._views
    if self._views ~= views then self._views, self._spaces = views, make_spaces(self, views) end
    return self._spaces
end

function methods:new_stream()
    self._last_stream_id = self._last_stream_id + 1
    return setmetatable({_remote = self, _stream_id = self._last_stream_id}, stream_mt)
end

local remote_mt = {__index = methods}

function remote_mt:__serialize()
    local shown = {}
    for name, value in pairs(self) do
        if name ~= 'space' and name:sub(1, 1) ~= '_' then shown[name] = value end
    end
    return shown
end

local function parse_target(target, port, options)
    if options == nil and (port == nil or type(port) == 'table') then
        port, options = nil, port
    end
    options = table.copy(requests.check_options(options, CONNECT_OPTIONS))
    if port ~= nil then return target, port, options end
    local uri = (type(target) == 'string' or type(target) == 'number')
        and require('uri').parse(target)
    if not (uri and uri.service) then
        box.error(box.error.PROC_LUA, 'connect takes [USER:PASSWORD@][HOST:]PORT or unix/:PATH')
    end
    if uri.query then box.error(box.error.UNSUPPORTED, 'net.box', 'parameters in a URI') end
    if not options.user and not options.password then
        options.user, options.password = uri.login, uri.password
    end
    return uri.host, uri.service, options
end

-- Apart from `connect`, so that these closures cannot keep the connection alive.
local function start_transport(weak, host, port, password, options)
    local transport = transports.start(host, port, password, options, function(event, ...)
        if weak.remote then events[event](weak.remote, ...) end
    end)
    local guard = newproxy(true)
    getmetatable(guard).__gc = function() transport:close() end
    return transport, guard
end

local function connect(...)
    local host, port, options = parse_target(...)
    local password = options.password
    if password and not options.user then
        box.error(box.error.PROC_LUA, 'a password needs a user')
    end
    options.password = nil
    local remote = setmetatable({
        host = host, port = port, opts = options, state = 'initial', _last_stream_id = 0,
        _watched = {}, _triggers = {}, _change_triggers = {},
    }, remote_mt)
    for _, event in ipairs(TRIGGERS) do
        remote._change_triggers[event], remote._triggers[event] = trigger_list()
    end
    remote._remote = remote
    local weak = setmetatable({remote = remote}, {__mode = 'v'})
    remote._transport, remote._guard = start_transport(weak, host, port, password, options)
    if options.wait_connected ~= false then
        remote:wait_connected(tonumber(options.wait_connected))
    end
    return remote
end

-- This server, behind the methods of a connection.
local this_server = setmetatable({state = 'active'}, {
    __index = function(_, key) return key == 'space' and box.space or nil end,
})

for _, name in ipairs({'ping', 'close', 'reload_schema', 'wait_connected', 'is_connected'}) do
    this_server[name] = function() return true end
end

local function finish(succeeded, ...)
    if succeeded then return ... end
    if type(box.cfg) == 'table' then box.rollback() end
    if type((...)) == 'cdata' then error((...)) end
    box.error(box.error.PROC_LUA, (...))
end

local function run_here(list, options, ...)
    requests.check_options(options, {timeout = true})
    local msgpack, bound = require('msgpack'), {...}
    -- The callee gets a copy, as it would over a socket.
    for _, value in ipairs((msgpack.decode(msgpack.encode(requests.arguments(list))))) do
        bound[#bound + 1] = value
    end
    return finish(pcall(unpack(bound)))
end

function this_server:eval(code, list, options)
    local chunk, cause = loadstring(code)
    return run_here(list, options, chunk or box.error(box.error.PROC_LUA, cause))
end

function this_server:call(name, list, options)
    local owner, found = nil, _G
    for part in tostring(name):gmatch('[^.:]+') do
        owner, found = found, type(found) == 'table' and found[part] or nil
    end
    if found == nil or found == _G then box.error(box.error.NO_SUCH_PROC, name) end
    if name:find(':') then return run_here(list, options, found, owner) end
    return run_here(list, options, found)
end

local net_box = {connect = connect, self = this_server}

-- Old programs write `net_box:new(...)`.
function net_box.new(first, ...)
    if first == net_box then return connect(...) end
    return connect(first, ...)
end

return net_box
