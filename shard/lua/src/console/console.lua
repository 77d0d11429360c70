-- Consoles on sockets and on the terminal. A console has `read`, `eval` and `print`.
local terminal = ...
local complete = require('internal.console.complete')
local fiber = require('fiber')
local log = require('log')
local outputs = require('internal.console.output')
local sessions = require('internal.session')
local socket = require('socket')
local statements = require('internal.console.evaluate')

local STATEMENT_BYTES_MAX = 16 * 2 ^ 20
local HELP = {
    '\\set language lua|sql', '\\set output yaml|lua|lua,block',
    '\\set delimiter [TEXT]: end statements with TEXT, so that they can span lines', '\\quit',
}

local console = {}
local defaults = {
    delimiter = '', language = 'lua', output = outputs.parse('yaml'), prompt = 'roundhouse',
    completes = true,
}

local function new_console(fields)
    return setmetatable(fields, {__index = defaults})
end

local function current()
    return fiber.self().storage.console or error('this fiber does not run a console', 3)
end

local setters = {}

function setters:language(name)
    if name == nil then return {language = self.language} end
    if name ~= 'lua' and name ~= 'sql' then error('the language must be lua or sql', 0) end
    self.language = name
    return true
end

function setters:output(name)
    self.output = outputs.parse(name)
    return true
end

function setters:delimiter(text)
    if not self.running then error('a delimiter needs a text console', 0) end
    self.delimiter = text or ''
end

local function is_short_for(word, whole)
    return word ~= nil and whole:startswith(word)
end

local function command(self, verb, name, value)
    if verb == nil or is_short_for(verb, 'help') then return HELP end
    for whole, setter in pairs(is_short_for(verb, 'set') and setters or {}) do
        if is_short_for(name, whole) then return setter(self, value) end
    end
    error('there is no such command; try \\help', 0)
end

local function run(self, text)
    if text:strip() == 'help' and rawget(_G, 'help') == nil then text = '\\help' end
    if not text:find('^%s*\\') then return statements.evaluate(text, self.language) end
    return pcall(command, self, unpack(text:lstrip():sub(2):split(nil, 3)))
end

-- The format is looked up last, since the statement may have changed it.
local function answer(self, ...)
    return outputs.format(self.output, ...)
end

function defaults:eval(text)
    if not self.remote then return answer(self, run(self, text)) end
    local succeeded, reply = pcall(self.remote.eval, text)
    if succeeded then return reply end
    if not self.remote.is_connected() then self:disconnect() end
    return answer(self, false, reply)
end

function defaults:disconnect()
    self.remote.close()
    self.remote, self.prompt = nil, nil
    if self.on_client_disconnect then self:on_client_disconnect() end
end

local function converse(self)
    fiber.self().storage.console, self.running = self, true
    if self.on_start then self:on_start() end
    while self.running do
        local text = self:read()
        if text and not is_short_for(text:match('^%s*\\(%a+)%s*$'), 'quit') then
            self:print(self:eval(text))
        elseif self.remote then
            self:disconnect()
        else
            self.running = false
        end
    end
    fiber.self().storage.console = nil
end

local function read_socket(self)
    local endings = {self.delimiter .. '\n', self.delimiter .. '\r\n'}
    local text = self.client:read({chunk = STATEMENT_BYTES_MAX, delimiter = endings})
    if not text or text == '~.\n' then return nil end
    for at = #endings, 1, -1 do
        if text:endswith(endings[at]) then return text:sub(1, -#endings[at] - 1) end
    end
    if #text == STATEMENT_BYTES_MAX then
        self:print(answer(self, false, 'a statement may be at most 16 MiB long'))
    end
end

local function attend(self, peer)
    sessions.become_console(peer and peer.host .. ':' .. peer.port, function(value)
        self:print(outputs.format_push(self.output, value))
    end)
    sessions.connected()
    local greeting = ('Tarantool %s (Lua console)'):format(_TARANTOOL:match('^[%d.]+'))
    self:print(('%-63s\n%-63s\n'):format(greeting, 'type \\help for the commands'))
    converse(self)
    sessions.disconnected()
end

local function serve(client, peer)
    local self = new_console({client = client, read = read_socket})
    function self.print(_, text) client:write(text) end
    -- A statement that breaks a limit ends its fiber, so another must be left to report that.
    local attendant = fiber.new(attend, self, peer)
    attendant:name('console')
    attendant:set_joinable(true)
    local succeeded, cause = attendant:join()
    if not succeeded then self:print(answer(self, false, cause)) end
end

function console.listen(address)
    local uri = address ~= nil and require('uri').parse(tostring(address))
    if not (uri and uri.service) or uri.login then
        error('console.listen takes PORT, HOST:PORT or unix/:PATH', 2)
    end
    local listener, bound = socket.tcp_server(uri.host, uri.service, {
        handler = serve, name = 'console',
    })
    if not listener then error(('cannot listen on %s: %s'):format(address, bound), 2) end
    if not (uri.unix or bound.host:find('^127%.') or bound.host == '::1') then
        log.warn('the console on %s has no login: whoever reaches it controls this server', address)
    end
    return listener
end

local function read_terminal(self)
    local function completions(word)
        if not self.completes then return nil end
        if not self.remote then return complete(word) end
        local call = ('require("console").completion_handler(%q, 0, %d)'):format(word, #word)
        return {unpack(require('yaml').decode(self.remote.eval(call))[1], 2)}
    end
    local text, prompt = '', self.prompt
    while true do
        local line = terminal.read_line(prompt .. '> ', completions)
        if line == nil then return nil end
        if not line then return read_terminal(self) end
        text, prompt = text .. line, (' '):rep(#self.prompt)
        local is_unfinished = not text:endswith(self.delimiter)
            or self.delimiter == '' and self.language == 'lua' and statements.is_unfinished(text)
        if text:find('^%s*\\') or not is_unfinished then
            terminal.remember(text)
            return text:endswith(self.delimiter) and text:sub(1, #text - #self.delimiter) or text
        end
        text = text .. '\n'
    end
end

local is_started = false

function console.start()
    if is_started then error('the console is already started', 2) end
    is_started = true
    local self = new_console({read = read_terminal})
    function self.print(_, text)
        io.stdout:write(text, '\n')
        io.stdout:flush()
    end
    local succeeded, cause = pcall(converse, self)
    is_started = false
    if not succeeded then error(cause, 0) end
end

local function text_remote(uri, timeout)
    local peer = assert(socket.tcp_connect(uri.host, uri.service, timeout))
    local is_connected = true
    local function exchange(text)
        local reply = peer:write(text) and peer:read('\n...\n')
        while reply and reply:startswith('%TAG') do
            print(reply)
            reply = peer:read('\n...\n')
        end
        is_connected = reply and reply ~= ''
        return is_connected and reply or error('Peer closed', 0)
    end
    peer:read(128, timeout)
    exchange('require("console").delimiter("$EOF$")\n')
    return {
        eval = function(text)
            if text:find('^%s*\\%a+%s+[od]') then
                error('the output and the delimiter of a remote text console are fixed', 0)
            end
            return exchange(text .. '$EOF$\n')
        end,
        is_connected = function() return is_connected end,
        close = function() peer:close() end,
    }
end

local function binary_remote(connection)
    local has_streams = connection.peer_protocol_features.streams
    local sender = has_streams and connection:new_stream() or connection
    return {
        eval = function(text) return sender:eval('return require("console").eval(...)', {text}) end,
        is_connected = function() return connection:is_connected() end,
        close = function() connection:close() end,
    }
end

function console.connect(address, options)
    local self, timeout = current(), options and (options.timeout or options.connect_timeout)
    local connection = require('net.box').connect(address, {connect_timeout = timeout})
    local remote
    if connection.error == 'Unsupported protocol: Lua console' then
        remote = text_remote(require('uri').parse(address), timeout)
    elseif connection:is_connected() then
        remote = binary_remote(connection)
    else
        box.error({code = box.error.NO_CONNECTION, reason = connection.error})
    end
    remote.eval('true')
    self.remote, self.prompt = remote, (connection.host or 'localhost') .. ':' .. connection.port
    return true
end

-- The settings of sessions that have no console, by their storage.
local of_session = setmetatable({}, {__mode = 'k'})

function console.eval(text)
    local storage = box.session.storage
    of_session[storage] = of_session[storage] or new_console({})
    return of_session[storage]:eval(text)
end

-- Returns the longest start that the words share, and then the words.
function console.completion_handler(line, start, stop)
    local words = complete(line:sub(start + 1, stop))
    if #words == 0 then return nil end
    local shared = words[1]
    while not words[#words]:startswith(shared) do shared = shared:sub(1, -2) end
    table.insert(words, 1, shared)
    return words
end

function console.delimiter(text)
    if text == nil then return current().delimiter end
    if type(text) ~= 'string' then error('a delimiter must be a string', 2) end
    current().delimiter = text
end

function console.ac(completes) current().completes = not not completes end
function console.set_default_output(name) defaults.output = outputs.parse(name) end
function console.get_default_output() return table.copy(defaults.output) end
function console.on_start(hook) defaults.on_start = hook end
function console.on_client_disconnect(hook) defaults.on_client_disconnect = hook end

return console
