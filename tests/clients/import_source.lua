-- Fills a Tarantool, and defines a writer that changes its data and its schema.
local fiber = require('fiber')

local function space(name, options, primary)
    local created = box.schema.space.create(name, options)
    created:create_index('primary', primary)
    return created
end

local format = {{'id', 'unsigned'}, {'balance', 'integer'}, {'name', 'string'}}
local accounts = space('accounts', {format = format})
accounts:create_index('name', {type = 'hash', parts = {'name'}})
accounts:create_index('balance', {unique = false, parts = {'balance'}})
box.begin()
for id = 1, 20000 do accounts:insert{id, 100, 'name ' .. id} end
box.commit()
local events = space('events', {}, {sequence = true})
local counters = space('counters', {}, {type = 'hash', parts = {1, 'string'}})
local scratch = space('scratch')
local large = space('large')
for id = 1, 8 do large:insert{id, 0, string.rep('x', 700000)} end
space('doomed', {}, {sequence = true}):insert{box.NULL}
space('cache', {temporary = true})
local tickets = box.schema.sequence.create('tickets', {start = 100, step = 5})
events:insert{50, 'ahead of its sequence'}
box.sequence.events_seq:set(7)
box.sequence.events_seq:reset()
box.sequence.events_seq:set(60)
scratch:truncate()
box.once('bootstrap', function() end)

box.schema.func.create('transfer', {setuid = true})
box.schema.role.create('readers')
box.schema.role.grant('readers', 'read', 'space', 'accounts')
box.schema.user.create('ann', {password = 'old secret'})
box.schema.user.grant('ann', 'readers')
box.schema.user.grant('ann', 'execute', 'function', 'transfer')
box.schema.user.grant('guest', 'read', 'space', 'events')
box.schema.user.revoke('guest', 'execute', 'role', 'public')
box.schema.user.create('copier', {password = 'copier secret'})
box.schema.user.grant('copier', 'replication')

local function change_schema(round)
    local name = 'round' .. round
    local new = space(name, {}, {sequence = true})
    new:insert{box.NULL, name}
    new:format{{'id', 'unsigned'}, {'text', 'string'}}
    new:create_index('text', {parts = {'text'}}):alter{unique = false}
    new:rename(name .. 'b')
    box.schema.user.create(name, {password = 'first'})
    box.schema.user.passwd(name, name)
    box.schema.user.grant(name, 'read', 'space', name .. 'b')
    box.schema.func.create(name)
    scratch:truncate()
    if round % 2 == 0 then
        new:truncate()
        new:drop()
        box.schema.func.drop(name)
        box.schema.user.drop(name)
    end
end

steps = 0
function write()
    steps = steps + 1
    box.begin()
    accounts:update(math.random(20), {{'-', 'balance', 7}})
    scratch:replace{tickets:next(), steps}
    accounts.index.name:update('name ' .. math.random(20), {{'+', 2, 7}})
    box.commit()
    events:insert{steps % 3 == 0 and box.sequence.events_seq:next() or box.NULL, steps}
    counters:upsert({'key ' .. steps % 7, 1}, {{'+', 2, 1}})
    counters:delete('key ' .. math.random(20))
    if steps % 50 == 0 then
        for id = 1, 8 do large:update(id, {{'+', 2, 1}}) end
        change_schema(steps / 50)
    end
end

writing = true
writer = fiber.new(function()
    while writing do
        write()
        fiber.sleep(0.002)
    end
end)
writer:set_joinable(true)
