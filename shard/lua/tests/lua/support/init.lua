-- Runs a file's checks. `is(got, expected)` compares deeply, and `raises(f, ...)` wants an error.
return function(body)
    local test = require('tap').test('checks')
    test.strict = true
    local function caller() return 'line ' .. debug.getinfo(3, 'l').currentline end
    local function is(got, expected) test:is_deeply(got, expected, caller()) end
    local function raises(...) test:ok(not pcall(...), caller()) end
    body(is, raises)
    test:plan(test.total)
    assert(test.total > 0 and test:check(), 'some checks failed')
end
