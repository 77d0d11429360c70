-- Expiry as programs see it. A failed assertion ends the process with its line.
local fiber, datetime = require('fiber'), require('datetime')
box.cfg{}

local format = {{'id', 'unsigned'}, {'name', 'string'}, {'until', 'number', is_nullable = true}}
local space = box.schema.space.create('S', {id = 0, format = format})
space:create_index('id')
space:create_index('name', {type = 'hash', parts = {'name'}})
local past, future = fiber.time() - 1, fiber.time() + 3600
for id, deadline in ipairs({past, future, 0, box.NULL, -5}) do space:insert{id, 'n' .. id, deadline} end
assert(space:len() == 5 and space.expires == nil)

for _, wrong in ipairs({'name', 'missing'}) do
    local ok, problem = pcall(space.alter, space, {expires = wrong})
    assert(not ok and tostring(problem):find('number or datetime field'), tostring(problem))
end
space:alter{expires = 'until'}
assert(space.expires == 'until' and space:get(2).name == 'n2' and box.tuple.new{1}.id == nil)
assert(not pcall(space.format, space, {format[1], format[2]}), 'the field must stay')

-- Nothing is removed within a transaction, so these meet tuples that are still stored.
local function with_expired(work)
    box.begin()
    space:replace{1, 'n1', past}
    work()
    box.commit()
end
with_expired(function()
    assert(space:get(1) == nil and space.index.name:get('n1') == nil)
    assert(space:len() == 3 and space:count() == 3 and space:count(2, {iterator = 'le'}) == 1)
    assert(#space:select() == 3 and space:pairs():length() == 3 and space.index.id:min().id == 2)
    assert(space:select({}, {offset = 1, limit = 1})[1].id == 3)
    for seed = 1, 50 do assert(space.index.id:random(seed).id ~= 1) end
    assert(box.execute('SELECT COUNT(*) FROM s').rows[1][1] == 3)
    assert(#box.execute('SELECT * FROM s WHERE "id" < 2').rows == 0)
    assert(space:update(1, {{'=', 3, future}}) == nil and space:delete(1) == nil)
end)
with_expired(function()
    space:upsert({1, 'fresh', 0}, {{'=', 2, 'updated'}})
    assert(space:get(1).name == 'fresh')
end)
with_expired(function()
    local savepoint = box.savepoint()
    space:insert{6, 'n1', 0}
    box.rollback_to_savepoint(savepoint)
    assert(space:len() == 3)
end)

local seen = {}
local function note(old, new) table.insert(seen, {old = old, new = new}) end
space:on_replace(note)
with_expired(function() space:insert{1, 'again', fiber.time() + 0.05} end)
assert(#seen == 2 and seen[2].old == nil and seen[2].new.name == 'again')
space:on_replace(nil, note)

local dated = box.schema.space.create('dated', {
    format = {{'id', 'unsigned'}, {'until', 'datetime'}}, expires = 'until',
})
dated:create_index('id')
dated:insert{1, datetime.now() - datetime.interval.new{sec = 1}}
dated:insert{2, datetime.now() + datetime.interval.new{hour = 1}}
assert(dated:get(1) == nil and dated:get(2) ~= nil)

-- They are removed too, not only hidden.
local deadline = fiber.time() + 60
local function is_clean(which)
    local bytes = which:pairs():map(function(tuple) return tuple:bsize() end):sum()
    return which:get(1) == nil and which:bsize() == bytes
end
while not (is_clean(space) and is_clean(dated)) do
    assert(fiber.time() < deadline, 'expired tuples stay')
    fiber.sleep(0.01)
end
space:alter{expires = false}
assert(space.expires == nil and space:len() == 3)
os.exit(0)
