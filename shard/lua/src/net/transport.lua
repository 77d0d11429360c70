-- One connection's socket, and the fiber that connects, logs in, writes and reads. It refers to its
-- owner only through `tell(event, ...)`, so that a connection that nobody holds can be collected.
local native = ...
local fiber = require('fiber')
local futures = require('internal.net.future')
local log = require('log')
local socket = require('socket')
local sockets = require('internal.socket')

local CONNECT_SECONDS = 10
local GREETING_BYTES = 128
local UNSENT_BYTES_MAX = 256 * 2 ^ 20
local FEATURES = {[0] = 'streams', 'transactions', 'error_extension', 'watchers', 'pagination'}
local VIEWS = {spaces = 281, indexes = 289, collations = 277}

local methods = {}

local function lost(reason)
    return futures.failure(box.error.NO_CONNECTION, reason or 'Connection is not established')
end

function methods:is_worker()
    return fiber.id() == self.worker_id
end

function methods:is_usable()
    return self.state == 'active' or self.state == 'fetch_schema'
end

function methods:is_over()
    return self.state == 'closed' or self.state == 'error'
end

function methods:set_state(state, cause)
    if self.state == 'closed' then return end
    self.state, self.cause = state, cause
    self.changed:broadcast()
    self.tell('state', state, cause)
end

function methods:wait_state(wanted, deadline)
    while not (self.state == wanted or type(wanted) == 'table' and wanted[self.state]) do
        if self:is_over() or self:is_worker() or fiber.clock() >= deadline then return false end
        self.changed:wait(deadline - fiber.clock())
    end
    return true
end

-- Queues a request whose reply, if it has one, nobody awaits.
function methods:post(kind, fields, stream)
    self.last_sync = self.last_sync + 1
    local sync = self.last_sync
    local frame = native.encode(kind, fields, sync, stream)
    if not self.socket then error(self.cause or lost()) end
    if self.unsent_bytes > UNSENT_BYTES_MAX then
        error(futures.failure(box.error.MEMORY_ISSUE, '256 MiB of requests are waiting to be sent'))
    end
    self.queue[#self.queue + 1], self.unsent_bytes = frame, self.unsent_bytes + #frame
    if self.is_waiting then self.worker:wakeup() end
    return sync
end

function methods:request(kind, fields, stream, format, shape)
    local sync = self:post(kind, fields, stream)
    self.pending[sync] = futures.new(self, sync, format, shape)
    return self.pending[sync]
end

function methods:flush(number)
    while self.unsent_bytes > 0 do
        if self.sent == #self.sending then
            self.sending, self.sent, self.queue = table.concat(self.queue), 0, {}
        end
        local count, _, reason = sockets.send(number, self.sending, self.sent)
        if reason then error(lost(reason)) end
        if not count then return end
        self.sent, self.unsent_bytes = self.sent + count, self.unsent_bytes - count
    end
    self.sending, self.sent = '', 0
end

function methods:dispatch(frame, kind, sync, schema_version)
    if kind == 'event' then return self.tell('event', native.decode(frame)) end
    local future = self.pending[sync]
    if kind == 'reply' then self.announced_schema = schema_version end
    if not future then return end
    -- A value that Lua cannot hold fails its own request only.
    local decoded, fields, refusal = pcall(native.decode, frame, kind == 'reply' and future._format)
    if not decoded then
        fields, refusal = nil, futures.failure(box.error.INVALID_MSGPACK, tostring(fields))
    end
    if kind == 'push' and fields then
        table.insert(future._pushes, fields.data[1])
    else
        self.pending[sync], future._reply, future._error = nil, fields, refusal
        future._schema = schema_version
    end
    future:_signal()
end

-- Writes, waits, and reads once. Raises if the connection is lost.
function methods:turn(timeout)
    local number = self.socket and self.socket._number or error(lost())
    self:flush(number)
    self.is_waiting = true
    local is_ready = sockets.wait(number, self.unsent_bytes > 0 and 'rw' or 'r', timeout)
    self.is_waiting = false
    fiber.testcancel()
    if not is_ready or not self.socket then return end
    local count, _, reason = sockets.fill(number)
    if reason or count == 0 then error(lost(reason or 'Peer closed')) end
    for frame, kind, sync, schema_version in native.next_frame, number do
        self:dispatch(frame, kind, sync, schema_version)
    end
end

function methods:turn_in_trigger(timeout)
    local succeeded, cause = pcall(self.turn, self, timeout)
    if not succeeded then self:drop(lost(tostring(cause))) end
end

local function as_is(fields) return fields end

function methods:await(future, deadline)
    while not future:is_ready() do
        if fiber.clock() >= deadline then error(futures.timed_out()) end
        self:turn(deadline - fiber.clock())
    end
    return future._reply or error(future._error)
end

function methods:exchange(kind, fields, deadline)
    return self:await(self:request(kind, fields, nil, nil, as_is), deadline)
end

function methods:greet(deadline)
    local greeting = self.socket:read(GREETING_BYTES, deadline - fiber.clock())
    if not greeting or greeting == '' then
        error(lost(self.socket and self.socket:error() or 'Peer closed'))
    end
    local major, minor, patch, protocol, uuid =
        greeting:match('^Tarantool (%d+)%.(%d+)%.(%d+)%S* %(([^)]+)%) ?([%x-]*)')
    if not major then error(lost('Invalid greeting')) end
    if protocol ~= 'Binary' then error(lost('Unsupported protocol: ' .. protocol)) end
    local peer = {
        peer_version_id = major * 2 ^ 16 + minor * 2 ^ 8 + patch, peer_uuid = uuid,
        protocol = protocol, peer_protocol_version = 0, peer_protocol_features = {},
    }
    for _, name in pairs(FEATURES) do peer.peer_protocol_features[name] = false end
    if peer.peer_version_id >= 0x020a00 then
        local answer = self:exchange('id', {version = 4, features = {0, 1, 2, 3, 4}}, deadline)
        peer.peer_protocol_version = answer.version
        for _, feature in ipairs(answer.features or {}) do
            if FEATURES[feature] then peer.peer_protocol_features[FEATURES[feature]] = true end
        end
    end
    self.tell('greeted', peer)
    return greeting
end

function methods:fetch_schema()
    self:set_state('fetch_schema')
    local views, version
    repeat
        views, version = {}, nil
        local requests = {}
        for name, space in pairs(VIEWS) do
            local fields = {space = space, limit = 2 ^ 32 - 1, key = {}}
            requests[name] = self:request('select', fields, nil, nil, as_is)
        end
        for name, request in pairs(requests) do
            views[name] = self:await(request, math.huge).data
        end
        for _, request in pairs(requests) do
            version = (version == nil or version == request._schema) and request._schema
        end
    until version
    self.schema_version, self.announced_schema = version, version
    self.tell('schema', views, version)
end

function methods:connect_and_serve()
    local options = self.options
    local timeout = options.connect_timeout or CONNECT_SECONDS
    local deadline = fiber.clock() + timeout
    local connected, reason = socket.tcp_connect(self.host, self.port, timeout)
    if not connected then error(lost(reason)) end
    if self.state == 'closed' then return connected:close() end
    self.socket = connected
    local greeting = self:greet(deadline)
    if options.user then
        self:set_state('auth')
        local scramble = native.scramble(self.password or '', greeting)
        self:exchange('auth', {user = options.user, tuple = {'chap-sha1', scramble}}, deadline)
    end
    while true do
        if self:is_schema_stale() then self:fetch_schema() end
        if self.state ~= 'active' then self:set_state('active') end
        -- A trigger may have made requests, and so have learnt of a newer schema.
        self:turn(self:is_schema_stale() and 0 or nil)
    end
end

function methods:is_schema_stale()
    return self.options.fetch_schema ~= false
        and (not self.schema_version or self.schema_version ~= self.announced_schema)
end

-- Closes the socket, and fails all that awaits a reply.
function methods:drop(cause)
    if self.socket then self.socket:close() end
    for _, future in pairs(self.pending or {}) do
        future._error = cause
        future:_signal()
    end
    self.socket, self.schema_version, self.pending = nil, nil, {}
    self.queue, self.sending, self.sent, self.unsent_bytes = {}, '', 0, 0
end

function methods:close()
    local cause = lost('Connection closed')
    self:drop(cause)
    self:set_state('closed', cause)
end

local function work(self)
    local pause, last_reason = self.options.reconnect_after or 0, nil
    while not self:is_over() do
        local _, cause = pcall(self.connect_and_serve, self)
        if self.state == 'closed' then return end
        if type(cause) ~= 'cdata' then cause = lost(tostring(cause)) end
        local is_retried = pause > 0 and pcall(fiber.testcancel)
        self:drop(cause)
        self:set_state(is_retried and 'error_reconnect' or 'error', cause)
        if is_retried then
            if cause.message ~= last_reason then
                log.warn('%s:%s: %s', self.host or '', self.port, cause.message)
            end
            last_reason = cause.message
            if not self:is_over() then self.changed:wait(pause) end
        end
    end
end

local function start(host, port, password, options, tell)
    local self = setmetatable({
        host = host, port = port, password = password, options = options, tell = tell,
        state = 'initial', changed = fiber.cond(), last_sync = 0,
    }, {__index = methods})
    self:drop()
    self.worker = fiber.new(work, self)
    self.worker:name(('%s:%s (net.box)'):format(host or '', port), {truncate = true})
    self.worker_id = self.worker:id()
    return self
end

return {start = start, lost = lost}
