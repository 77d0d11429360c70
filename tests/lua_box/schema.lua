local checks = dofile(require('fio').dirname(arg[0]) .. '/support/init.lua')

checks(function(is, fails)
    local create = box.schema.space.create
    local s, how = create('things')
    is({how, s.id, s.name, s.engine}, {'created', 512, 'things', 'memtx'})
    is({s.temporary, s.enabled}, {false, false})
    is({rawequal(box.space.things, s), rawequal(box.space[512], s)}, {true, true})
    is(select(2, box.schema.create_space('things', {if_not_exists = true})), 'not created')
    fails('SPACE_EXISTS', create, 'things')
    fails('ILLEGAL_PARAMS', create, 'other', {colour = 1})
    fails('ILLEGAL_PARAMS', create, 'other', {temporary = 1})
    fails('ILLEGAL_PARAMS', create, 5)
    fails('ILLEGAL_PARAMS', create, 'other', {format = {{type = 'string'}}})
    fails('NO_SUCH_ENGINE', create, 'other', {engine = 'paper'})
    fails('NO_SUCH_USER', create, 'other', {user = 'nobody'})

    s:format{'a', {'b', 'string', note = 1}, {name = 'c', 'integer', is_nullable = true}}
    is(s:format(), {
        {name = 'a', type = 'any'}, {name = 'b', type = 'string', note = 1},
        {name = 'c', type = 'integer', is_nullable = true},
    })
    local primary = s:create_index('primary', {parts = {1, 'NUM'}})
    is({primary.id, primary.type, primary.unique, primary.space_id}, {0, 'TREE', true, 512})
    is(primary.parts, {{fieldno = 1, type = 'unsigned', is_nullable = false}})
    is(box.space._index:get{512, 0},
        {512, 0, 'primary', 'tree', {unique = true}, {{0, 'unsigned'}}})
    local second = s:create_index('second', {parts = {{field = 'c'}, {2}}, unique = false})
    is(second.parts, {
        {fieldno = 3, type = 'integer', is_nullable = true},
        {fieldno = 2, type = 'string', is_nullable = false},
    })
    is(rawequal(s:create_index('second', {if_not_exists = true}), second), true)
    fails('INDEX_EXISTS', s.create_index, s, 'second')
    for _, parts in ipairs({{}, {'nowhere'}, {0, 'unsigned'}, {1, 'unsigned', 2}, {{1, 5}}}) do
        fails('ILLEGAL_PARAMS', s.create_index, s, 'third', {parts = parts})
    end
    fails('INDEX_TYPE', s.create_index, s, 'third', {type = 'heap'})

    s:insert{1, 'x', 5}
    s:insert{2, 'x', 6}
    fails('TUPLE_FOUND', second.alter, second, {parts = {'b'}, unique = true})
    second:alter{parts = {'b'}}
    second:rename('by_b')
    is({s.index.second, rawequal(s.index.by_b, second), second:count('x')}, {nil, true, 2})
    fails('DROP_PRIMARY_KEY', primary.drop, primary)
    second:drop()
    is({s.index.by_b, s.index[1]}, {})
    s:rename('stuff')
    is({box.space.things, rawequal(box.space.stuff, s)}, {nil, true})
    box.space._space:update(s.id, {{'=', 3, 'direct'}})
    is(s.name, 'direct')
    s:drop()
    is({box.space.direct, box.space[512]}, {})
    fails('NO_SUCH_SPACE', s.insert, s, {1})
    fails('NO_SUCH_SPACE', s.drop, s)

    local numbered = create('numbered')
    fails('MODIFY_INDEX', numbered.create_index, numbered, 'id',
        {sequence = true, parts = {1, 'str'}})
    is(box.sequence.numbered_seq, nil)
    local id = numbered:create_index('id', {sequence = true})
    is({numbered:insert{box.NULL}[1], box.sequence.numbered_seq:next()}, {1, 2})
    is({id.sequence_id, id.sequence_fieldno}, {box.sequence.numbered_seq.id, 1})
    local down = box.schema.sequence.create('down', {step = -2, min = -4})
    fails('SEQUENCE_NOT_STARTED', down.current, down)
    is({down:next(), down:next(), tonumber(down:current())}, {-1, -3, -3})
    fails('SEQUENCE_OVERFLOW', down.next, down)
    down:alter{name = 'up', step = 10, max = 100}
    down:set(20)
    id:alter{sequence = 'up'}
    is({numbered:insert{box.NULL}[1], box.sequence.numbered_seq, box.sequence.down}, {30})
    fails('DROP_SEQUENCE', box.schema.sequence.drop, 'up')
    id:alter{sequence = false}
    is(id.sequence_id, nil)
    box.sequence.up:reset()
    is(box.sequence.up:next(), -1)
    id:alter{sequence = true}
    numbered:drop()
    box.sequence.up:drop()
    is(box.space._sequence:len(), 0)
    box.schema.sequence.drop('up', {if_exists = true})
    fails('NO_SUCH_SEQUENCE', box.schema.sequence.drop, 'up')

    local runs = 0
    for _ = 1, 2 do box.once('counted', function(amount) runs = runs + amount end, 1) end
    is(runs, 1)

    box.atomic(function()
        local inside = create('inside')
        inside:create_index('id')
        inside:insert{1}
    end)
    is(box.space.inside:len(), 1)
end)
