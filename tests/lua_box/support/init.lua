-- Runs a file's checks on a new database in the current folder, and ends the process. `is(got,
-- expected)` compares deeply, with tuples as tables. `fails(name, f, ...)` wants that error code.
local function plain(value)
    if box.tuple.is(value) then value = value:totable() end
    if type(value) ~= 'table' then return value end
    local copy = {}
    for key, item in pairs(value) do copy[key] = plain(item) end
    return copy
end

return function(body)
    box.cfg{feedback_enabled = false, log_level = 1}
    local test = require('tap').test('checks')
    local function caller() return 'line ' .. debug.getinfo(3, 'l').currentline end
    local function is(got, expected) test:is_deeply({plain(got)}, {expected}, caller()) end
    local function fails(name, ...)
        local succeeded, failure = pcall(...)
        local code = not succeeded and (type(failure) == 'cdata' and failure.code or 32)
        if not test:is(code, box.error[name], caller()) then test:diag(tostring(failure)) end
    end
    body(is, fails)
    test:plan(test.total)
    os.exit(test.total > 0 and test:check() and 0 or 1)
end
