-- box.begin and all that goes with it.
local native = ...
local ffi = require('ffi')
local check = require('internal.box.check')
local edit = require('internal.edit_triggers')

local is_open = ffi.cast('bool (*)(void)', native.is_open)
local try_begin = ffi.cast('bool (*)(void)', native.try_begin)

-- Every transaction is serializable, which keeps the promise of each of these.
local LEVELS = {
    default = 0, ['read-committed'] = 1, ['read-confirmed'] = 2, ['best-effort'] = 3,
    DEFAULT = 0, READ_COMMITTED = 1, READ_CONFIRMED = 2, BEST_EFFORT = 3,
}
local api = {commit = native.commit, rollback = native.rollback, txn_isolation_level = LEVELS}

function api.is_in_txn() return is_open() end

function api.begin(options)
    if options == nil and try_begin() then return end
    options = check.options(options, {timeout = 'number', txn_isolation = 'string or number'})
    local level, timeout = options.txn_isolation or 0, options.timeout
    if not (LEVELS[level] or level == 0 or level == 1 or level == 2 or level == 3) then
        check.fail('ILLEGAL_PARAMS', "Illegal parameters, there is no isolation level '%s'", level)
    end
    if timeout and timeout <= 0 then
        check.fail('ILLEGAL_PARAMS', 'Illegal parameters, a timeout must be above 0')
    end
    native.begin(tonumber(timeout))
end

local function conclude(succeeded, ...)
    if not succeeded then
        native.rollback()
        error((...), 0)
    end
    native.commit()
    return ...
end

function api.atomic(first, ...)
    local metatable = type(first) == 'table' and getmetatable(first)
    if type(first) == 'table' and not (metatable and metatable.__call) then
        api.begin(first)
        return conclude(pcall(...))
    end
    api.begin()
    return conclude(pcall(first, ...))
end

-- Each savepoint leads to the next one, which a rollback to it ends. By transaction id.
local newest = setmetatable({}, {__mode = 'v'})

function api.savepoint()
    local id, writes = native.position()
    local savepoint, previous = {txn_id = id, writes = writes}, newest[id]
    if previous then previous.later = savepoint end
    newest[id] = savepoint
    return savepoint
end

function api.rollback_to_savepoint(savepoint)
    if type(savepoint) ~= 'table' or not savepoint.txn_id then
        error('box.rollback_to_savepoint takes what box.savepoint returned', 2)
    end
    native.rollback_to(savepoint.txn_id, savepoint.writes)
    local ended = savepoint.later
    while ended do ended.writes, ended = math.huge, ended.later end
    savepoint.later, newest[savepoint.txn_id] = nil, savepoint
end

-- By transaction id.
local waiting = {}

for _, event in ipairs({'on_commit', 'on_rollback'}) do
    api[event] = function(new, old)
        local id = native.position()
        if not waiting[id] then
            native.listen(id)
            waiting[id] = {on_commit = {}, on_rollback = {}}
        end
        if new == nil and old == nil then return table.copy(waiting[id][event]) end
        waiting[id][event] = edit(waiting[id][event], new, old)
        return new
    end
end

local function next_write(writes, at)
    local write = writes[at + 1]
    if write then return at + 1, write.old, write.new, write.space end
end

local function finish(id, committed, writes)
    local list = waiting[id][committed and 'on_commit' or 'on_rollback']
    waiting[id] = nil
    local function iterate() return next_write, writes, 0 end
    for _, trigger in ipairs(list) do trigger(iterate) end
end

return {api = api, finish = finish}
