-- net.box against this same process. Run in an empty folder; it also passes under Tarantool.
local fiber = require('fiber')
local net = require('net.box')
local socket = require('socket')

local ADDRESS = 'unix/:./iproto.sock'
box.cfg({listen = ADDRESS, feedback_enabled = false})
box.schema.user.create('ann', {password = 'word'})
box.schema.user.grant('ann', 'super')
local things = box.schema.space.create('things', {
    format = {{'id', 'unsigned'}, {'name', 'string'}},
})
things:create_index('id')
things:create_index('name', {parts = {2, 'string'}, unique = false})
rawset(_G, 'echo', function(...) return ... end)
rawset(_G, 'pushes', function()
    box.session.push(1)
    box.session.push({2})
    return 3
end)

local test = require('tap').test('net.box')
local function is(got, expected)
    local json = require('json')
    test:is(json.encode(got), json.encode(expected), 'line ' .. debug.getinfo(2, 'l').currentline)
end
local function code(...) return select(2, pcall(...)).code end
local function eventually(holds)
    for _ = 1, 6000 do
        if holds() then return true end
        fiber.sleep(0.01)
    end
    return false
end

local remote = net.connect('ann:word@' .. ADDRESS)
is({remote.state, remote:ping(), remote:is_connected()}, {'active', true, true})
is(remote:eval('return box.session.user()'), 'ann')
is({remote:call('echo', {1, 'a', {b = 2}})}, {1, 'a', {b = 2}})
is(#remote:call('echo', {('x'):rep(3e6)}), 3e6)
is(code(remote.call, remote, 'absent'), box.error.NO_SUCH_PROC)
is(code(remote.eval, remote, 'box.error({code = 777, reason = "x"})'), 777)
local SLEEP = 'require("fiber").sleep(...)'
is(code(remote.eval, remote, SLEEP, {0.5}, {timeout = 0.01}), box.error.TIMEOUT)
is(net.connect(ADDRESS, {user = 'ann', password = 'wrong'}).state, 'error')
is(net.connect('unix/:./absent.sock').state, 'error')
is(net.connect(ADDRESS).space.things == nil, true)

local space = remote.space.things
is(space:insert({1, 'a'}).name, 'a')
is(space:replace({2, 'b'}), {2, 'b'})
space:upsert({2, 'c'}, {{'=', 2, 'a'}})
is(space:update(1, {{'=', 3, true}}), {1, 'a', true})
is(space.index.name:select('a', {iterator = 'LE', limit = 1}), {{2, 'a'}})
is({space:get(2), space.index.id:min()[1], space.index.id:max()[1]}, {{2, 'a'}, 1, 2})
is(space.index.name:count('a'), 2)
is(code(space.index.name.get, space.index.name, 'a'), box.error.MORE_THAN_ONE_TUPLE)
is(code(space.insert, space, {1, 'a'}), box.error.TUPLE_FOUND)
is({space:delete(2), space:delete(2) == nil}, {{2, 'a'}, true})
is({space.index.name.unique, space.index.name.parts[1].fieldno}, {false, 2})

local reloads = 0
remote:on_schema_reload(function() reloads = reloads + 1 end)
remote:execute('CREATE TABLE t (id INT PRIMARY KEY, word TEXT)')
remote:reload_schema()
is({eventually(function() return remote.space.T end), reloads > 0}, {true, true})
is(remote:execute('INSERT INTO t VALUES (?, ?)', {1, 'one'}).row_count, 1)
local prepared = remote:prepare('SELECT word FROM t WHERE id = ?')
local found = remote:execute(prepared.stmt_id, {1})
is({prepared.param_count, found.rows, found.metadata[1].name}, {1, {{'one'}}, 'WORD'})
remote:unprepare(prepared.stmt_id)

local futures, sum = {}, 0
for key = 1, 1000 do futures[key] = space:replace({key, 'n'}, {is_async = true}) end
for _, future in ipairs(futures) do sum = sum + future:wait_result(60).id end
is(sum, 500500)
local future = remote:call('echo', {1}, {is_async = true})
is({future:is_ready(), (future:result()) == nil}, {false, true})
future:discard()
is(select(2, future:wait_result(60)).code, box.error.PROC_LUA)

local pushed = {}
is(remote:call('pushes', {}, {on_push = table.insert, on_push_ctx = pushed}), 3)
is(pushed, {1, {2}})
pushed = {}
for _, value in remote:call('pushes', {}, {is_async = true}):pairs(60) do
    table.insert(pushed, value)
end
is(pushed, {1, {2}, {3}})

is({net.self:call('echo', {1, 2})}, {1, 2})
is({net.self:eval('return ...', {5}), net.self.space.things.id}, {5, things.id})

-- A relay whose connections can be cut.
local relayed = {}
local function relay(client)
    local server = socket.tcp_connect('unix/', './iproto.sock')
    relayed[#relayed + 1] = client
    local function copy(from, to)
        for byte in function() return from:read(1) end do
            if byte == '' then break end
            to:write(byte)
        end
    end
    fiber.create(pcall, copy, server, client)
    copy(client, server)
    server:close()
end
local bound = socket.tcp_server('127.0.0.1', 0, relay):name()
local events = {}
local patient = net.connect('localhost', bound.port, {
    user = 'ann', password = 'word', reconnect_after = 0.01, wait_connected = false,
})
patient:on_connect(function() table.insert(events, 'up') end)
patient:on_disconnect(function() table.insert(events, 'down') end)
is({patient:is_connected(), patient:wait_connected(60)}, {false, true})
future = patient:eval(SLEEP, {60}, {is_async = true})
relayed[1]:shutdown(socket.SHUT_RDWR)
is(select(2, future:wait_result(60)).code, box.error.NO_CONNECTION)
is(patient:call('echo', {7}), 7)
patient:close()
is({patient.state, patient:ping(), events}, {'closed', false, {'up', 'down', 'up', 'down'}})
is(code(patient.call, patient, 'echo'), box.error.NO_CONNECTION)

local mute = socket.tcp_server('127.0.0.1', 0, function(client) client:read(1) end):name()
is(net.connect('127.0.0.1', mute.port, {connect_timeout = 0.01}).state, 'error')
local alien = socket.tcp_server('127.0.0.1', 0, function(peer)
    peer:write(('x'):rep(128))
end):name()
is(net.connect('127.0.0.1', alien.port).state, 'error')

local forgotten = net.connect('ann:word@' .. ADDRESS):eval('return box.session.id()')
is(eventually(function()
    collectgarbage()
    return not box.session.exists(forgotten)
end), true)

-- Tarantool 2.6 has none of what follows.
if _TARANTOOL:startswith('2.11') then
    local stream = remote:new_stream()
    stream:begin()
    stream.space.things:replace({5000, 'new'})
    is({stream.space.things:get(5000), space:get(5000) == nil}, {{5000, 'new'}, true})
    stream:commit()
    stream:begin({timeout = 60})
    stream.space.things:delete(5000)
    stream:rollback()
    is(space:get(5000), {5000, 'new'})

    local page, position = space:select({}, {limit = 2, fetch_pos = true})
    is(space:select({}, {limit = 1, after = position})[1].id, 3)
    is(space:select({}, {limit = 1, after = page[1]})[1].id, 2)

    local seen
    local watcher = remote:watch('news', function(_, value) seen = value end)
    for value = 1, 3 do
        box.broadcast('news', value)
        is(eventually(function() return seen == value end), true)
    end
    watcher:unregister()
    is(code(remote.call, remote, 'echo', {}, {buffer = {}}), box.error.ILLEGAL_PARAMS)
end

test:plan(test.total)
os.exit(test:check() and 0 or 1)
