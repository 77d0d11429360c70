-- box.execute, box.prepare and box.unprepare. A statement that fails returns nil and the error.
local native = ...
local refresh = require('internal.box.catalog').refresh

local DATA, METADATA, BIND_METADATA, BIND_COUNT, INFO, ID = 0x30, 0x32, 0x33, 0x34, 0x42, 0x43
local NO_BINDS = {}
local sql = {}

local function columns(entries)
    if not entries then return nil end
    local list = {}
    for at, entry in ipairs(entries) do list[at] = {name = entry[0], type = entry[1]} end
    return list
end

local function attempt(action, statement, binds)
    local done, body = pcall(action, box.session.id(), statement, binds)
    if done then return body end
    return nil, body
end

function sql.execute(statement, binds)
    if type(statement) ~= 'string' and type(statement) ~= 'number' then
        error("box.execute takes a statement's text or id, and a table of parameters", 2)
    end
    if binds ~= nil and type(binds) ~= 'table' then error('parameters must be in a table', 2) end
    local body, failure = attempt(native.execute, statement, binds or NO_BINDS)
    if not body then return nil, failure end
    local info = body[INFO]
    if not info then return {metadata = columns(body[METADATA]), rows = body[DATA]} end
    refresh()
    return {row_count = info[0], autoincrement_ids = info[1]}
end

function sql.unprepare(id)
    if type(id) ~= 'number' then error("box.unprepare takes a statement's id", 2) end
    local _, failure = attempt(native.unprepare, id)
    if failure then return nil, failure end
end

local prepared_mt = {__index = {
    execute = function(self, binds) return sql.execute(self.stmt_id, binds) end,
    unprepare = function(self) return sql.unprepare(self.stmt_id) end,
}}

function sql.prepare(text)
    if type(text) ~= 'string' then error("box.prepare takes a statement's text", 2) end
    local body, failure = attempt(native.prepare, text)
    if not body then return nil, failure end
    return setmetatable({
        stmt_id = body[ID], param_count = body[BIND_COUNT],
        params = columns(body[BIND_METADATA]), metadata = columns(body[METADATA]),
    }, prepared_mt)
end

return sql
