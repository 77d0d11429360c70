-- box.schema.func, and the methods of box.func's objects.
local catalog = require('internal.box.catalog')
local changes = require('internal.box.changes')
local check = require('internal.box.check')

local schema = {}

local OPTIONS = {
    if_not_exists = 'boolean', setuid = 'boolean', language = 'string', body = 'string',
    is_deterministic = 'boolean', is_sandboxed = 'boolean', comment = 'string',
    param_list = 'table', returns = 'string', exports = 'table', opts = 'table',
}

local function find(name) return changes.find('_vfunc', name) end

function schema.exists(name) return find(name) ~= nil end

schema.create = changes.exclusive(function(name, options)
    check.kind(name, "a function's name", 'string')
    options = check.options(options, OPTIONS)
    if check.is_taken(catalog.func[name], options, 'FUNCTION_EXISTS', 'Function', name) then
        return
    end
    local now = os.date('%Y-%m-%d %H:%M:%S')
    catalog.space._func:insert({
        changes.next_id('_func'), changes.user(), name, options.setuid and 1 or 0,
        (options.language or 'lua'):upper(), options.body or '', 'function',
        options.param_list or {}, options.returns or 'any', 'none', 'none',
        options.is_deterministic or false, options.is_sandboxed or false, true,
        options.exports or {'LUA'}, changes.map(table.copy(options.opts or {})),
        options.comment or '', now, now,
    })
end)

schema.drop = changes.exclusive(function(name, options)
    local row = check.droppable(find(name), options, 'NO_SUCH_FUNCTION', 'Function', name)
    if not row then return end
    changes.apply(changes.revoke_all(row.id, 'function'), changes.step('_func', row))
end)

function schema.call(name, ...)
    local func = check.exists(catalog.func[name], 'NO_SUCH_FUNCTION', 'Function', name)
    local procedure, object = changes.find_procedure(func.name)
    local function call(...)
        if object then return procedure(object, ...) end
        return procedure(...)
    end
    if func.setuid then return box.session.su(func.uid, call, ...) end
    return call(...)
end

function catalog.func_mt:drop(options) schema.drop(check.id(self), options) end

function catalog.func_mt:call(arguments)
    arguments = check.kind(arguments or {}, 'the arguments', 'table')
    return schema.call(check.id(self), unpack(arguments, 1, table.maxn(arguments)))
end

return schema
