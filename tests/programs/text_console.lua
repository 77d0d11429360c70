-- The socket module and the text console. Run in an empty folder; it also passes under Tarantool.
local console = require('console')
local errno = require('errno')
local socket = require('socket')
local yaml = require('yaml')

local test = require('tap').test('console')
local function is(got, expected)
    test:is_deeply(got, expected, 'line ' .. debug.getinfo(2, 'l').currentline)
end

local listener = socket.tcp_server('127.0.0.1', 0, function(client)
    client:write(client:read('\n') .. 'a\r\nrest')
end)
local bound = listener:name()
local peer = socket.tcp_connect('127.0.0.1', bound.port)
is({peer:read(1, 0.01) == nil, peer:errno()}, {true, errno.ETIMEDOUT})
is({peer:write('hello\n'), peer:peer().port}, {6, bound.port})
is({peer:read(2), peer:read('\n')}, {'he', 'llo\n'})
is(peer:read({delimiter = {'z', '\r\n'}}), 'a\r\n')
is({peer:read(100), peer:read(1), peer:close()}, {'rest', '', true})
listener:close()
is({socket.tcp_connect('unix/', './absent.sock') == nil, errno()}, {true, errno.ENOENT})

console.listen('unix/:./console.sock')
peer = socket.tcp_connect('unix/', './console.sock')
is(peer:read(128):match('^Tarantool [%d.]+ (%b())'), '(Lua console)')
local function say(text, ending)
    peer:write(text .. '\n')
    return peer:read(ending or '\n...\n', 60)
end
local function values(text) return yaml.decode(say(text)) end

is(say('1 + 1, nil, {a = {true}}'), '---\n- 2\n- null\n- a:\n  - true\n...\n')
is(say('rawset(_G, "kept", 5) do end'), '---\n...\n')
is(values('kept'), {5})
is(values('error("no", 0)'), {{error = 'no'}})
is(type(values('1 +')[1].error), 'string')
is(type(values('\\nonsense')[1].error), 'string')
is(values('print')[1]:match('^function'), 'function')

box.cfg({feedback_enabled = false})
is(values('box.session.type(), box.session.user()'), {'console', 'admin'})
is(say('box.session.push(7)'), '%TAG !push! tag:tarantool.io/push,2018\n--- 7\n...\n')
is(peer:read('\n...\n'), '---\n- true\n...\n')
is(values('box.tuple.new({1, "a"})'), {{1, 'a'}})
is(values('\\set language sql'), {true})
is(values('SELECT 1 + 1')[1].rows, {{2}})
is(values('\\set language lua'), {true})
say('\\set delimiter ;;')
is(values('1 +\n2;;'), {3})
say('\\set delimiter;;')
is(say('\\set output lua', ';'), 'true;')
is(say('{1, "a", {b = 2}}, nil', ';'), '{1, "a", {b = 2}}, nil;')

is(console.eval('1, 2'), '---\n- 1\n- 2\n...\n')
is(console.completion_handler('string.rev', 0, 10)[1], 'string.reverse(')

-- Tarantool differs in these.
if _TARANTOOL:startswith('2.11') then
    local port = console.listen(0):name()
    is(port.host, '127.0.0.1')
    peer = socket.tcp_connect(port.host, port.port)
    peer:read(128)
    is(values('1\r'), {1})
    peer:write(('x'):rep(16 * 2 ^ 20))
    is(yaml.decode(peer:read('\n...\n'))[1].error:match('16 MiB'), '16 MiB')
    is(peer:read(1), '')
end

test:plan(test.total)
os.exit(test:check() and 0 or 1)
