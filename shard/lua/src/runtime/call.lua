-- Functions whose bodies are stored in `_func`.

local SANDBOX = {
    'assert', 'error', 'ipairs', 'math', 'next', 'pairs', 'pcall', 'print', 'select', 'string',
    'table', 'tonumber', 'tostring', 'type', 'unpack', 'xpcall', 'utf8',
}

-- By name. An entry is replaced once the function has another body.
local compiled = {}

local function compile(name, body, is_sandboxed)
    local chunk, problem = load('return ' .. body, '=' .. name, 't')
    if chunk and is_sandboxed then
        local globals = {}
        for _, global in ipairs(SANDBOX) do
            local value = _G[global]
            globals[global] = type(value) == 'table' and table.copy(value) or value
        end
        setfenv(chunk, globals)
    end
    local action = chunk and chunk()
    if type(action) ~= 'function' then
        local reason = ("The body of '%s' is not a function: %s")
            :format(name, problem or type(action))
        box.error({code = box.error.LOAD_FUNCTION, reason = reason})
    end
    return {body = body, is_sandboxed = is_sandboxed, action = action}
end

return {
    stored = function(name, body, is_sandboxed)
        local entry = compiled[name]
        if not entry or entry.body ~= body or entry.is_sandboxed ~= is_sandboxed then
            entry = compile(name, body, is_sandboxed)
            compiled[name] = entry
        end
        return entry.action
    end,
}
