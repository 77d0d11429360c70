local checks = dofile(require('fio').dirname(arg[0]) .. '/support/init.lua')
local fiber = require('fiber')

checks(function(is, fails)
    local s = box.schema.space.create('people', {format = {
        {'id', 'unsigned'}, {'name', 'string'}, {name = 'age', type = 'number', is_nullable = true},
    }})
    is({s:len(), s:count(), s:pairs():totable()}, {0, 0, {}})
    fails('NO_SUCH_INDEX_ID', s.get, s, 1)
    s:create_index('primary')
    local by_age = s:create_index('by_age', {parts = {'age', 'name'}, unique = false})
    local by_name = s:create_index('by_name', {type = 'hash', parts = {2, 'STR'}})

    is(s:insert{1, 'ann', 30}, {1, 'ann', 30})
    is(s:put{2, 'bob', 30}.name, 'bob')
    is(s:auto_increment{'cat', 20.5}, {3, 'cat', 20.5})
    is(s:replace(box.tuple.new{4, 'dan'}), {4, 'dan'})
    fails('TUPLE_FOUND', s.insert, s, {1, 'eve'})
    fails('FIELD_TYPE', s.insert, s, {5, 5})
    fails('TUPLE_NOT_ARRAY', s.insert, s, {id = 5})
    fails('PROC_LUA', s.get, 1)

    for _, key in ipairs({1, {1}, 1ULL, {1LL}, box.tuple.new{1}}) do is(s:get(key).name, 'ann') end
    is(select('#', s:get(9)), 0)
    is(by_name:get('bob').id, 2)
    fails('KEY_PART_TYPE', s.get, s, 'one')
    fails('KEY_PART_TYPE', s.get, s, 1.5)
    fails('EXACT_MATCH', s.get, s, {})
    fails('MORE_THAN_ONE_TUPLE', by_age.get, by_age, {30, 'ann'})

    local function ids(tuples)
        return require('fun').iter(tuples):map(function(tuple) return tuple[1] end):totable()
    end
    is(ids(s:select()), {1, 2, 3, 4})
    is(ids(s:select(box.NULL, {offset = 1, limit = 2})), {2, 3})
    is(ids(s:select(3, 'lt')), {2, 1})
    is(ids(s:select({3}, {iterator = box.index.GE})), {3, 4})
    is(ids(by_age:select(30, {iterator = 'REQ'})), {2, 1})
    is(ids(by_age:select{box.NULL}), {4})
    is(ids(by_age:pairs({30, 'b'}, 'LT')), {1, 3, 4})
    is({#by_name:select(), by_name:pairs():length(), by_name:pairs('bob'):length()}, {4, 4, 1})
    fails('ITERATOR_TYPE', s.select, s, 1, {iterator = 'near'})
    fails('KEY_PART_COUNT', s.pairs, s, {1, 2})
    is({by_age:min().id, by_age:max().id, by_age:min(30).id, by_age:max(20.5).id}, {4, 2, 1, 3})
    is(by_age:max(25), nil)
    fails('UNSUPPORTED_INDEX_FEATURE', by_name.min, by_name)
    is({s:count(), s:count(2, 'GT'), by_age:count(30), by_age:len()}, {4, 2, 2, 4})
    is(s:get(by_age:random(7).id) ~= nil and s:get(by_name:random(7).id) ~= nil, true)
    is({s:bsize(), by_age:bsize() > 0}, {35, true})

    is(s:update(1, {{'+', 'age', 1}, {'=', 4, 'x'}}), {1, 'ann', 31, 'x'})
    is(by_name:update('ann', {{'#', 4, 1}}), {1, 'ann', 31})
    is(select('#', s:update(9, {})), 0)
    is(select('#', s:upsert({1, 'ann', 0}, {{'+', 3, 1}})), 0)
    is(by_name:delete('ann'), {1, 'ann', 32})
    is(s:frommap{id = 7, name = 'gus'}.name, 'gus')
    is(s:frommap({id = 7, name = 'gus'}, {table = true}), {7, 'gus'})
    is(s:frommap{colour = 1}, nil)

    s:truncate()
    is(s:len(), 0)
    box.atomic(function() for id = 1, 3000 do s:insert{id, 'n' .. id, id % 7} end end)
    is({#s:select(), by_age:count(0), by_age:count(3, 'GE')}, {3000, 428, 1714})
    is(by_name:pairs():length(), 3000)
    for _, index in ipairs({by_age, by_name}) do
        local drawn = {}
        for seed = 1, 3000 do drawn[index:random(seed).id] = true end
        is(require('fun').length(pairs(drawn)) > 1000, true)
    end

    -- An iterator goes on from its last tuple, whatever has changed.
    local seen = {}
    for _, tuple in s:pairs(2995, 'GE') do
        table.insert(seen, tuple.id)
        s:delete(tuple.id)
        if tuple.id == 2996 then s:delete(2997) s:insert{4000, 'late'} fiber.yield() end
    end
    is(seen, {2995, 2996, 2998, 2999, 3000, 4000})
    local step, param, state = s:pairs()
    is({select(2, step(param, state)).id, select(2, step(param, state)).id}, {1, 2})
end)
