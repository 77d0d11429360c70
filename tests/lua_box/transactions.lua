local checks = dofile(require('fio').dirname(arg[0]) .. '/support/init.lua')
local fiber = require('fiber')

checks(function(is, fails)
    local a, b = box.schema.space.create('a'), box.schema.space.create('b')
    a:create_index('id')
    b:create_index('id')

    box.begin()
    fails('ACTIVE_TRANSACTION', box.begin)
    a:insert{1}
    local early = box.savepoint()
    b:insert{1}
    local late = box.savepoint()
    fails('TUPLE_FOUND', a.insert, a, {1})
    box.rollback_to_savepoint(early)
    b:insert{2}
    fails('NO_SUCH_SAVEPOINT', box.rollback_to_savepoint, late)
    is(box.is_in_txn(), true)
    box.commit()
    is({a:select(), b:select(), box.is_in_txn()}, {{{1}}, {{2}}, false})
    fails('NO_TRANSACTION', box.savepoint)

    is({box.atomic(function(id) return a:insert{id}, 'done' end, 2)}, {{2}, 'done'})
    fails('TUPLE_FOUND', box.atomic, function() b:delete(2) a:insert{2} end)
    box.begin()
    b:delete(2)
    fiber.yield()
    fails('TRANSACTION_YIELD', box.commit)
    is({b:len(), box.is_in_txn()}, {1, false})

    local heard = {}
    local function listener(event)
        return function(writes)
            for number, old, new, space in writes() do
                table.insert(heard, {event, number, old or false, new or false, space})
            end
        end
    end
    for _, finish in ipairs({box.rollback, box.commit}) do
        box.begin()
        a:replace{1, 'x'}
        b:delete(2)
        box.on_commit(listener('commit'))
        box.on_rollback(function() table.insert(heard, 'rollback') end)
        finish()
    end
    is(heard, {'rollback', {'commit', 1, {1}, {1, 'x'}, a.id}, {'commit', 2, {2}, false, b.id}})

    heard = {}
    local mirror = a:on_replace(function(old, new, name, request)
        table.insert(heard, {old or false, new or false, name, request})
        if new then b:insert(new) end
    end)
    a:insert{5}
    a:delete(5)
    a:delete(5)
    fails('TUPLE_FOUND', a.insert, a, {5})
    is({a:get(5) == nil, b:get(5), #a:on_replace()}, {true, {5}, 1})
    local inserted = {false, {5}, 'a', 'INSERT'}
    is(heard, {inserted, {{5}, false, 'a', 'DELETE'}, inserted})
    a:run_triggers(false)
    is(a:insert{5}, {5})
    a:run_triggers(true)
    a:on_replace(nil, mirror)
    fails('PROC_LUA', a.on_replace, a, nil, mirror)

    local answer
    a:before_replace(function(old, new) return answer(old, new) end)
    function answer(_, new) return new:update{{'=', 2, 'stamped'}} end
    is(a:insert{6}, {6, 'stamped'})
    is(coroutine.wrap(a.replace)(a, {7}), {7, 'stamped'})
    function answer(old) return old end
    a:delete(6)
    a:insert{8}
    is({a:get(6), a:get(8) == nil}, {{6, 'stamped'}, true})
    function answer() end
    is(a:update(6, {{'=', 2, 'kept'}}), {6, 'kept'})
    function answer() return nil end
    a:update(6, {{'=', 2, 'gone'}})
    is(a:get(6), nil)
    function answer() return 5 end
    fails('BEFORE_REPLACE_RET', a.insert, a, {9})
    function answer() return box.tuple.new{100} end
    fails('CANT_UPDATE_PRIMARY_KEY', a.replace, a, {7})
    function answer() box.error{code = 777, reason = 'no'} end
    is(select(2, pcall(a.insert, a, {9})).code, 777)
    function answer(_, new) a:replace(new) end
    fails('SUB_STMT_MAX', a.insert, a, {9})
    is(box.is_in_txn(), false)

    -- Triggers see other clients' writes too.
    box.cfg{listen = 'unix/:./iproto.sock'}
    box.schema.user.grant('guest', 'read,write', 'universe')
    local remote = require('net.box').connect('unix/:./iproto.sock').space.a
    function answer(_, new) b:insert(new) return new:update{{'=', 2, box.session.user()}} end
    is({remote:insert{20}, b:get(20)}, {{20, 'guest'}, {20}})
    fails('TUPLE_FOUND', remote.replace, remote, {20})
    a:drop()

    is(box.execute('CREATE TABLE t (id INT PRIMARY KEY AUTOINCREMENT, name STRING)'),
        {row_count = 1})
    is(box.execute('INSERT INTO t VALUES (NULL, ?)', {'x'}),
        {row_count = 1, autoincrement_ids = {1}})
    is(box.space.T:get(1).NAME, 'x')
    local query = box.prepare('SELECT name FROM t WHERE id = :id')
    is({query.param_count, query.params}, {1, {{name = ':id', type = 'ANY'}}})
    is(query:execute{{[':id'] = 1}},
        {metadata = {{name = 'NAME', type = 'string'}}, rows = {{'x'}}})
    is(box.execute(query.stmt_id, {2}).rows, {})
    query:unprepare()
    is(select(2, box.execute(query.stmt_id)).code, box.error.WRONG_QUERY_ID)
    is(select(2, box.execute('SELECT * FROM nowhere')).code, box.error.NO_SUCH_SPACE)
    box.begin()
    box.execute('DELETE FROM t')
    box.rollback()
    is(box.space.T:len(), 1)
end)
