-- Runs one statement. Returns true and its results, or false and an error.

local function is_in_transaction()
    return type(box.cfg) == 'table' and box.is_in_txn()
end

local function finish(was_in_transaction, succeeded, ...)
    if not succeeded and not was_in_transaction and is_in_transaction() then box.rollback() end
    return succeeded, ...
end

local function execute(text)
    local result, cause = box.execute(text)
    return result or error(cause, 0)
end

local function compile(text)
    local expression = loadstring('return ' .. text, '=console')
    if expression then return expression end
    return loadstring(text, '=console')
end

local function evaluate(text, language)
    if language == 'sql' then return pcall(execute, text) end
    local chunk, cause = compile(text)
    if not chunk then return false, cause end
    return finish(is_in_transaction(), pcall(chunk))
end

local function is_unfinished(text)
    local chunk, cause = compile(text)
    return not chunk and cause:endswith("'<eof>'")
end

return {evaluate = evaluate, is_unfinished = is_unfinished}
