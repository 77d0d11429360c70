-- Tarantool's own client, unmodified. Usage: tarantool net_box.lua ADDRESS PASSWORD
local decimal = require('decimal')
local json = require('json')
local net_box = require('net.box')
local uuid = require('uuid')

local address, password = arg[1], arg[2]

local function expect(actual, expected)
    actual, expected = json.encode(actual), json.encode(expected)
    if actual ~= expected then
        error(('got %s, expected %s'):format(actual, expected), 2)
    end
end

local function error_code(...)
    local succeeded, failure = pcall(...)
    return not succeeded and failure.code
end

local function map(pairs)
    return setmetatable(pairs, {__serialize = 'map'})
end

expect(net_box.connect(address, {user = 'admin', password = 'wrong'}).state, 'error')
local admin = net_box.connect(address, {user = 'admin', password = password})
expect({admin.state, admin:ping()}, {'active', true})

local system = admin.space
system._space:insert{512, 1, 'things', 'memtx', 0, map{}, {
    {name = 'id', type = 'unsigned'},
    {name = 'name', type = 'string'},
    {name = 'score', type = 'number'},
}}
system._index:insert{512, 0, 'id', 'tree', {unique = true}, {{0, 'unsigned'}}}
system._index:insert{512, 1, 'name', 'hash', {unique = true}, {{1, 'string'}}}
system._index:insert{512, 2, 'score', 'tree', {unique = false}, {{field = 2, type = 'number'}}}
admin:reload_schema()
local things = admin.space.things
local by_name, by_score = things.index.name, things.index.score
expect({by_name.type, by_name.unique, by_score.unique}, {'HASH', true, false})

local ann, bob, cy = {1, 'ann', 10}, {2, 'bob', 10}, {3, 'cy', -0.5}
expect(things:insert(ann), ann)
expect(things:insert{2, 'old', 0}.name, 'old')
expect(things:replace(bob), bob)
things:upsert({3, 'cy', 0}, {{'-', 3, 0.5}})
things:upsert({3, 'cy', 0}, {{'-', 3, 0.5}})

expect(things:select(), {ann, bob, cy})
expect(things:select({}, {offset = 1, limit = 1}), {bob})
expect({things:get(2), by_name:get('cy'), by_score:min(), by_score:max()}, {bob, cy, cy, bob})
for iterator, rows in pairs{
    EQ = {ann, bob}, REQ = {bob, ann}, ALL = {ann, bob},
    LT = {cy}, LE = {bob, ann, cy}, GE = {ann, bob}, GT = {},
} do
    expect(by_score:select(10, {iterator = iterator}), rows)
end

local id = uuid.fromstr('00000000-0000-4000-8000-000000000007')
for _, case in ipairs{
    {{'+', 3, 5}, {1, 'ann', 15}},
    {{'&', 3, 6}, {1, 'ann', 6}},
    {{'|', 3, 1}, {1, 'ann', 7}},
    {{'^', 3, 2}, {1, 'ann', 5}},
    {{'-', 'score', decimal.new('0.10')}, {1, 'ann', '4.90'}},
    {{':', 2, 2, 1, 'my'}, {1, 'amyn', '4.90'}},
    {{'!', 4, {tags = {}}}, {1, 'amyn', '4.90', {tags = {}}}},
    {{'=', '[4].tags[1]', id}, {1, 'amyn', '4.90', {tags = {id}}}},
    {{'#', -1, 1}, {1, 'amyn', '4.90'}},
} do
    expect(things:update(1, {case[1]}), case[2])
end
expect(by_name:update('bob', {{'=', 3, 11}}), {2, 'bob', 11})
expect(by_name:delete('amyn').id, 1)
expect(things:delete(1), nil)

local futures = {}
for key = 100, 1099 do
    futures[key] = things:insert({key, 'name' .. key, key}, {is_async = true})
end
for key, future in pairs(futures) do
    expect(future:wait_result(30).score, key)
end

expect(error_code(things.insert, things, bob), box.error.TUPLE_FOUND)
expect(error_code(things.insert, things, {9, 9, 9}), box.error.FIELD_TYPE)
expect(error_code(admin.call, admin, 'no_such_function'), box.error.NO_SUCH_PROC)
local guest = net_box.connect(address)
expect({guest.state, guest.space.things == nil}, {'active', true})

system._truncate:upsert({512, 1}, {{'+', 2, 1}})
expect(things:select(), {})
for index = 2, 0, -1 do
    system._index:delete{512, index}
end
system._truncate:delete(512)
system._space:delete(512)
admin:reload_schema()
expect(admin.space.things, nil)

print('done')
os.exit(0)
