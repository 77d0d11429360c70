local fiber = require('fiber')

require('support')(function(is, raises)
    local order = {}
    local function note(what) order[#order + 1] = what end
    local child = fiber.create(function(what) note(what) fiber.yield() note('again') end, 'child')
    fiber.new(note, 'new')
    note('parent')
    is({order, child:status(), fiber.status()}, {{'child', 'parent'}, 'suspended', 'running'})
    is(fiber.find(child:id()) == child, true)
    local id = child:id()
    fiber.sleep(0.01)
    is({#order, child:status(), fiber.find(id) == nil}, {4, 'dead', true})
    raises(function() return child.storage end)

    fiber.name('first')
    fiber.self().storage.key = 1
    is({fiber.self():name(), fiber.self().storage.key}, {'first', 1})
    is(fiber.info()[fiber.id()].name, 'first')
    raises(fiber.name, ('x'):rep(300))

    local function joinable(action)
        local made = fiber.new(action)
        made:set_joinable(true)
        return made
    end
    is({joinable(function() fiber.yield() return 1, 2 end):join()}, {true, 1, 2})
    local succeeded, problem = joinable(function() error('no', 0) end):join()
    is({succeeded, problem.message}, {false, 'no'})
    local sleeper = joinable(function() fiber.sleep(1000) return 'woken' end)
    fiber.yield()
    sleeper:wakeup()
    is({sleeper:join()}, {true, 'woken'})
    for _, wait in ipairs({
        function() fiber.sleep(1000) end,
        -- In Tarantool 2.6 a cancelled wait only returns.
        function() fiber.cond():wait() fiber.testcancel() end,
        function() fiber.channel():get() end,
        function() fiber.channel():put(1) end,
    }) do
        local returned
        local victim = fiber.create(function() returned = pcall(wait) end)
        victim:cancel()
        fiber.sleep(0.001)
        is({returned, victim:status()}, {false, 'dead'})
    end

    local counter = coroutine.wrap(function()
        for count = 1, 2 do fiber.sleep(0.001) coroutine.yield(count) end
    end)
    is({counter(), counter()}, {1, 2})

    local channel = fiber.channel(2)
    is({channel:put(1), channel:put(2), channel:put(3, 0)}, {true, true, false})
    is(channel:is_full(), true)
    fiber.create(function() channel:put(3) end)
    is({channel:has_writers(), channel:get(), channel:count()}, {true, 1, 2})
    is({channel:get(), channel:get(), channel:get(0.001) == nil}, {2, 3, true})
    local got = {}
    for reader = 1, 2 do fiber.create(function() got[reader] = channel:get() or 'closed' end) end
    channel:put('value')
    fiber.yield()
    channel:close()
    fiber.sleep(0.001)
    is({got, channel:is_closed(), channel:put(1)}, {{'value', 'closed'}, true, false})

    local cond, woken = fiber.cond(), 0
    is(cond:wait(0.001), false)
    for _ = 1, 3 do fiber.create(function() if cond:wait() then woken = woken + 1 end end) end
    cond:signal()
    fiber.sleep(0.001)
    is(woken, 1)
    cond:broadcast()
    fiber.sleep(0.001)
    is(woken, 3)
    is(math.abs(tonumber(fiber.time64()) / 1e6 - os.time()) < 5, true)
end)
