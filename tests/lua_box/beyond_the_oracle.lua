-- What Tarantool 2.6 lacks, and where Roundhouse differs from it.
local checks = dofile(require('fio').dirname(arg[0]) .. '/support/init.lua')
local fiber = require('fiber')

checks(function(is, fails)
    local s = box.schema.space.create('pages', {core = 1, format = {{'id', 'unsigned'}}})
    is(box.space._space:get(s.id).flags, {core = 1})
    s:alter{field_count = 2}
    is(s.field_count, 2)
    s:create_index('id')
    local by_group = s:create_index('group', {parts = {field = 2, type = 'string'}, unique = false})
    box.atomic({txn_isolation = 'read-committed'}, function()
        for id = 1, 5 do s:insert{id, 'g'} end
    end)

    local page, position = by_group:select('g', {limit = 2, fetch_pos = true})
    is(page, {{1, 'g'}, {2, 'g'}})
    is(by_group:select('g', {limit = 1, after = position}), {{3, 'g'}})
    is(by_group:select('g', {after = {4, 'g'}}), {{5, 'g'}})
    is(by_group:pairs('g', {after = position}):length(), 3)
    is(by_group:pairs('g', {after = page[1]}):length(), 4)
    is({by_group:select('none', {fetch_pos = true})}, {{}})
    fails('ITERATOR_POSITION', s.select, s, nil, {after = 'nonsense'})
    fails('ILLEGAL_PARAMS', box.begin, {txn_isolation = 'loose'})

    fails('UNSUPPORTED', box.schema.space.create, 'cold', {engine = 'vinyl'})
    fails('UNSUPPORTED', s.create_index, s, 'path', {parts = {'id.inner'}})
    fails('UNSUPPORTED', s.create_index, s, 'text', {parts = {{2, collation = 'unicode'}}})
    fails('UNSUPPORTED', box.space._space.on_replace, box.space._space, print)
    fails('UNSUPPORTED', box.atomic, function() s:delete(1) s:truncate() end)
    is(s:len(), 5)
    box.begin()
    s:truncate()
    box.rollback()
    is(s:len(), 0)

    -- Fibers that change the schema at once take turns.
    local runs, workers = 0, {}
    for at = 1, 4 do
        workers[at] = fiber.new(function()
            box.once('counted', function(amount) runs = runs + amount end, 1)
            local shared = box.schema.space.create('shared', {if_not_exists = true})
            shared:create_index('id', {if_not_exists = true})
            box.schema.sequence.create('own' .. at)
        end)
        workers[at]:set_joinable(true)
    end
    for _, worker in ipairs(workers) do is({worker:join()}, {true}) end
    is({runs, box.space._sequence:len()}, {1, 4})

    -- Hot enough to be compiled, with finalizers that read in the middle of other reads.
    box.atomic(function() for id = 1, 3000 do s:insert{id, 'n' .. id} end end)
    local wrong = 0
    local function read_other() wrong = wrong + (s:get(5)[2] == 'n5' and 0 or 1) end
    for round = 1, 30000 do
        local id = round % 2000 + 1
        require('ffi').gc(require('ffi').new('char[1]'), read_other)
        local found = s:select(id, {iterator = 'GE', limit = 3})
        if s:get(id)[2] ~= 'n' .. id or found[3][2] ~= 'n' .. id + 2 then wrong = wrong + 1 end
    end
    collectgarbage()
    is(wrong, 0)
end)
