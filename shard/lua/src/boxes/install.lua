-- Puts the data API into `box`.
local catalog = require('internal.box.catalog')
local check = require('internal.box.check')
local data = require('internal.box.data')
require('internal.box.triggers')

local function once(key, action, ...)
    check.kind(key, "box.once's key", 'string')
    check.kind(action, "box.once's second argument", 'function')
    local marks, mark = catalog.space._schema, {'once' .. key}
    -- A replica waits until its leader has done it, or it leads itself.
    while not marks:get(mark) and box.info.ro_reason == 'election' do require('fiber').sleep(0.05) end
    if marks:get(mark) then return end
    local marked, failure = pcall(marks.insert, marks, mark)
    if marked then return action(...) end
    -- Another fiber may have come first while this one yielded.
    if not marks:get(mark) then error(failure, 0) end
end

local function make_schema()
    local users, spaces = require('internal.box.users'), require('internal.box.spaces')
    local schema = {
        space = spaces, create_space = spaces.create, index = require('internal.box.indexes'),
        sequence = require('internal.box.sequences').schema, user = users.user, role = users.role,
        func = require('internal.box.functions'),
        space_mt = catalog.space_mt, index_mt = catalog.index_mt,
        SYSTEM_ID_MIN = 256, SYSTEM_ID_MAX = 511, SPACE_MAX = 2 ^ 31 - 1, INDEX_MAX = 128,
        NAME_MAX = 65000, GUEST_ID = 0, ADMIN_ID = 1, PUBLIC_ROLE_ID = 2, SUPER_ROLE_ID = 31,
    }
    for id = schema.SYSTEM_ID_MIN, schema.SYSTEM_ID_MAX do
        local space = catalog.space[id]
        if space then schema[space.name:sub(2):upper() .. '_ID'] = id end
    end
    return schema
end

local function install()
    catalog.refresh()
    local api = {
        space = catalog.space, sequence = catalog.sequence, func = catalog.func,
        schema = make_schema(), index = table.copy(data.ITERATORS), once = once,
    }
    local transactions = require('internal.box.transactions').api
    for _, part in ipairs({api, transactions, require('internal.box.sql')}) do
        for name, value in pairs(part) do rawset(box, name, value) end
    end
end

return {install = install, refresh = catalog.refresh}
