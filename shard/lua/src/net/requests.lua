-- The requests that a connection and a stream share. Each has `_remote`, and a stream `_stream_id`.
local deadline_after = require('internal.socket').deadline_after
local futures = require('internal.net.future')
local transports = require('internal.net.transport')

local NO_FORMAT = 0
local COMMON_OPTIONS = {timeout = true, is_async = true, on_push = true, on_push_ctx = true}
local ISOLATION = {default = 0, ['read-committed'] = 1, ['read-confirmed'] = 2, ['best-effort'] = 3}
local COLUMN_KEYS =
    {[0] = 'name', 'type', 'collation', 'is_nullable', 'is_autoincrement', 'span'}
local NONE = {}

local requests = {}

local function check_options(options, ...)
    if options == nil then return NONE end
    if type(options) ~= 'table' then
        box.error(box.error.ILLEGAL_PARAMS, 'options must be a table')
    end
    for name in pairs(options) do
        local is_known = false
        for at = 1, select('#', ...) do is_known = is_known or select(at, ...)[name] end
        if not is_known then
            box.error(box.error.ILLEGAL_PARAMS, ("the option '%s' is not supported"):format(name))
        end
    end
    return options
end

local function await(future, options, deadline)
    local pushes, told = future._pushes, 0
    repeat
        local is_over = future:is_ready() or not future:_wait(deadline)
        while told < #pushes do
            told = told + 1
            if options.on_push then options.on_push(options.on_push_ctx, pushes[told]) end
            pushes[told] = false
        end
    until is_over
    if not future._reply then box.error.raise(future._error or futures.timed_out()) end
end

-- `request` has `kind`, `shape`, and perhaps `format` and the names of further `options`.
local function perform(sender, request, fields, options)
    options = check_options(options, COMMON_OPTIONS, request.options or NONE)
    local remote = type(sender) == 'table' and sender._remote
        or error('a request is a method: call it with a colon', 3)
    local transport = remote._transport
    local deadline = deadline_after(options.timeout)
    if not options.is_async then
        transport:wait_state('active', deadline)
    elseif options.on_push or options.on_push_ctx then
        error('with is_async, pushes are read through future:pairs()', 3)
    end
    if not transport:is_usable() then box.error.raise(transport.cause or transports.lost()) end
    local future =
        transport:request(request.kind, fields, sender._stream_id, request.format, request.shape)
    -- A connection that nobody refers to is closed.
    future._remote = remote
    if options.is_async then return future end
    local succeeded, cause = pcall(await, future, options, deadline)
    if succeeded then return future:result() end
    future:discard()
    error(cause, 0)
end

local function data(reply) return reply.data end
local function nothing() return nil end

local function columns(list)
    for at, column in ipairs(list or NONE) do
        list[at] = {}
        for key, name in pairs(COLUMN_KEYS) do list[at][name] = column[key] end
    end
    return list
end

local function sql_result(reply)
    if reply.info then return {row_count = reply.info[0], autoincrement_ids = reply.info[1]} end
    return {
        metadata = columns(table.copy(reply.metadata)), params = columns(table.copy(reply.params)),
        rows = reply.data, stmt_id = reply.stmt_id, param_count = reply.param_count,
    }
end

local CALL, EVAL = {kind = 'call', shape = data}, {kind = 'eval', shape = data}
local CALL_16 = {kind = 'call_16', shape = data, format = NO_FORMAT}
local EXECUTE = {kind = 'execute', shape = sql_result, format = NO_FORMAT}

local function arguments(list)
    if list == nil then return NONE end
    if type(list) == 'table' or box.tuple.is(list) then return list end
    error('the arguments go in one table, as in call(name, {1, 2})', 3)
end

local function run(sender, request, fields, options)
    local result = perform(sender, request, fields, options)
    if options and options.is_async or request == CALL_16 then return result end
    return unpack(result)
end

function requests:call(name, list, options)
    return run(self, CALL, {name = tostring(name), tuple = arguments(list)}, options)
end

function requests:call_16(name, ...)
    return run(self, CALL_16, {name = tostring(name), tuple = {...}})
end

function requests:eval(code, list, options)
    return run(self, EVAL, {expression = code, tuple = arguments(list)}, options)
end

local function statement(query, binds, sql_options)
    if sql_options ~= nil and next(sql_options) then
        box.error(box.error.UNSUPPORTED, 'SQL', 'options')
    end
    return {[type(query) == 'number' and 'stmt_id' or 'sql'] = query, binds = binds}
end

function requests:execute(query, binds, sql_options, options)
    return perform(self, EXECUTE, statement(query, binds or NONE, sql_options), options)
end

function requests:prepare(query, _, sql_options, options)
    if type(query) ~= 'string' then box.error(box.error.SQL_PREPARE, 'a string is needed') end
    local request = {kind = 'prepare', shape = sql_result}
    return perform(self, request, statement(query, nil, sql_options), options)
end

function requests:unprepare(id, _, sql_options, options)
    if type(id) ~= 'number' then box.error(box.error.ILLEGAL_PARAMS, 'a statement id is needed') end
    local request = {kind = 'prepare', shape = nothing}
    return perform(self, request, statement(id, nil, sql_options), options)
end

function requests:ping(options)
    if check_options(options, COMMON_OPTIONS).is_async then error('ping cannot be async', 2) end
    return (pcall(perform, self, {kind = 'ping', shape = nothing}, NONE, options))
end

local transactions = {}

function transactions:begin(settings, options)
    settings = check_options(settings, {timeout = true, txn_isolation = true})
    local fields = {isolation = ISOLATION[settings.txn_isolation] or settings.txn_isolation}
    fields.timeout = settings.timeout and require('ffi').new('double', settings.timeout)
    return perform(self, {kind = 'begin', shape = nothing}, fields, options)
end

function transactions:commit(options)
    return perform(self, {kind = 'commit', shape = nothing}, NONE, options)
end

function transactions:rollback(options)
    return perform(self, {kind = 'rollback', shape = nothing}, NONE, options)
end

return {
    methods = requests, transactions = transactions, perform = perform, arguments = arguments,
    check_options = check_options,
}
