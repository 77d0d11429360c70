-- Stream sockets whose calls yield. One that fails returns nil and sets errno.
local errno = require('errno')
local fiber = require('fiber')
local log = require('log')
local native = require('internal.socket')

local deadline_after = native.deadline_after

local ACCEPT_RETRY_SECONDS = 0.1

local socket = {SHUT_RD = 0, SHUT_WR = 1, SHUT_RDWR = 2}
local methods = {}
local socket_mt = {__index = methods}

local function wrap(number)
    local guard = newproxy(true)
    getmetatable(guard).__gc = function() native.close(number) end
    return setmetatable({_number = number, _guard = guard, _errno = 0}, socket_mt)
end

local function checked(self, result, code, text)
    self._errno = code or 0
    if code then errno(code) end
    return result, text
end

local function wait(self, way, deadline)
    repeat
        local is_ready = native.wait(self._number, way, deadline - fiber.clock())
        fiber.testcancel()
        if not self._number then return checked(self, false, errno.EBADF) end
        if is_ready then return true end
    until fiber.clock() >= deadline
    return checked(self, false, errno.ETIMEDOUT)
end

function methods:readable(timeout)
    return native.buffered(self._number) > 0 or (wait(self, 'r', deadline_after(timeout)))
end

function methods:writable(timeout)
    return (wait(self, 'w', deadline_after(timeout)))
end

local function read_options(what)
    local limit, delimiters = what, nil
    if type(what) == 'string' then limit, delimiters = nil, what end
    if type(what) == 'table' then
        limit, delimiters = what.chunk or what.size, what.delimiter or what.line
    end
    if not delimiters and not (type(limit) == 'number' and limit >= 0) then
        error('read takes a size, a delimiter, or {chunk = size, delimiter = delimiter}', 3)
    end
    return limit or math.huge, type(delimiters) == 'table' and delimiters or {delimiters}
end

-- At the end of the stream it returns what is left, and from then on ''.
function methods:read(what, timeout)
    local limit, delimiters = read_options(what)
    local number, deadline, searched = self._number, deadline_after(timeout), 0
    while true do
        local size = limit
        for _, delimiter in ipairs(delimiters) do
            size = math.min(size, native.find(number, delimiter, searched) or size)
        end
        searched = native.buffered(number)
        if size <= searched then return native.take(number, size) end
        -- Waiting first, even if input is there, keeps a fast peer from holding the core.
        if not wait(self, 'r', deadline) then return nil end
        local count = checked(self, native.fill(number))
        if count == 0 then return native.take(number, searched) end
        if count == nil then return nil end
    end
end

function methods:write(data, timeout)
    data = type(data) == 'number' and tostring(data) or data
    local deadline, sent = deadline_after(timeout), 0
    repeat
        local count = checked(self, native.send(self._number, data, sent))
        if count == nil or not (count or wait(self, 'w', deadline)) then return nil end
        sent = sent + (count or 0)
    until sent == #data
    return sent
end

function methods:shutdown(how)
    how = ({R = 0, READ = 0, W = 1, WRITE = 1, RW = 2, READ_WRITE = 2})[how] or how or 2
    return checked(self, native.shutdown(self._number, how)) ~= nil
end

function methods:close()
    native.close(self._number or error('the socket is closed', 2))
    self._number = nil
    if self._path then os.remove(self._path) end
    return true
end

function methods:fd() return native.fd(self._number) end
function methods:name() return (checked(self, native.name(self._number))) end
function methods:peer() return (checked(self, native.peer(self._number))) end
function methods:errno() return self._errno end
function methods:error() return self._errno ~= 0 and errno.strerror(self._errno) or nil end

function socket_mt:__serialize()
    return self._number and {fd = self:fd(), name = self:name(), peer = self:peer()} or {}
end

function socket_mt:__tostring()
    return self._number and 'fd ' .. self:fd() or 'closed socket'
end

local function open(how, host, port, timeout)
    host = host or '127.0.0.1'
    local address = (host:find(':') and '[%s]:%s' or '%s:%s'):format(host, port)
    local number, code, text = how(address, timeout, fiber.testcancel)
    if number then return wrap(number) end
    errno(code or errno.EAGAIN)
    return nil, text or errno.strerror()
end

function socket.tcp_connect(host, port, timeout)
    return open(native.connect, host, port, timeout)
end

local function serve(options, client)
    fiber.name(options.name or 'server', {truncate = true})
    local succeeded, failure = pcall(options.handler, client, client:peer())
    if client._number then client:close() end
    if not succeeded then error(failure, 0) end
end

local function accept_all(listener, options)
    while listener._number and wait(listener, 'r', math.huge) do
        local number, _, failure = native.accept(listener._number)
        if number then
            local started, cause = pcall(fiber.new, serve, options, wrap(number))
            if not started then
                native.close(number)
                failure = cause
            end
        end
        if failure then
            log.warn('cannot accept a connection: %s', failure)
            fiber.sleep(ACCEPT_RETRY_SECONDS)
        end
    end
end

function socket.tcp_server(host, port, options)
    if type(options) == 'function' then options = {handler = options} end
    if type(options) ~= 'table' or type(options.handler) ~= 'function' then
        error('tcp_server takes a host, a port, and a function or {handler = function}', 2)
    end
    if options.prepare then error("tcp_server does not support the option 'prepare'", 2) end
    local listener, failure = open(native.listen, host, port)
    if not listener then return nil, failure end
    listener._path = host == 'unix/' and port or nil
    fiber.new(accept_all, listener, options):name('listener')
    return listener, listener:name()
end

return socket
