-- Tests that print the Test Anything Protocol, version 13.
local ffi = require('ffi')

local methods = {}

local function new(name, parent)
    return setmetatable({
        name = name, parent = parent, level = parent and parent.level + 1 or 0,
        total = 0, failed = 0, planned = 0,
        trace = not parent or parent.trace, strict = parent and parent.strict or false,
    }, {__index = methods})
end

local function say(test, line)
    io.write(('    '):rep(test.level), line, '\n')
end

function methods:diag(format, ...)
    say(self, '# ' .. (select('#', ...) > 0 and format:format(...) or tostring(format)))
end

function methods:plan(count)
    self.planned = count
    say(self, '1..' .. count)
end

local function explain(test, details)
    if test.trace then
        details.trace = {}
        for level = 3, math.huge do
            local frame = debug.getinfo(level, 'Sl')
            if not frame then break end
            if frame.what ~= 'C' and not frame.source:find('^@builtin/') then
                table.insert(details.trace, {filename = frame.short_src, line = frame.currentline})
            end
        end
        for key, value in pairs(details.trace[1] or {}) do details[key] = value end
    end
    if next(details) == nil then return end
    local yaml = require('yaml').new()
    yaml.cfg({encode_use_tostring = true})
    for line in yaml.encode(details):gmatch('[^\n]+') do say(test, '  ' .. line) end
end

function methods:ok(condition, message, details)
    self.total = self.total + 1
    say(self, (condition and 'ok - ' or 'not ok - ') .. tostring(message))
    if condition then return true end
    self.failed = self.failed + 1
    explain(self, details or {})
    return false
end

function methods:fail(message, details) return self:ok(false, message, details) end
function methods:skip(message, details) self:ok(true, message .. ' # skip', details) end

local function with(details, additions)
    for key, value in pairs(details or {}) do additions[key] = value end
    return additions
end

-- Unless the test is strict, box.NULL equals nil.
local function same(test, got, expected)
    return got == expected and (not test.strict or type(got) == type(expected))
end

function methods:is(got, expected, message, details)
    details = with(details, {got = got, expected = expected})
    return self:ok(same(self, got, expected), message, details)
end

function methods:isnt(got, unexpected, message, details)
    details = with(details, {got = got, unexpected = unexpected})
    return self:ok(not same(self, got, unexpected), message, details)
end

function methods:like(got, pattern, message, details)
    details = with(details, {got = got, expected = pattern})
    return self:ok(tostring(got):match(pattern) ~= nil, message, details)
end

function methods:unlike(got, pattern, message, details)
    details = with(details, {got = got, unexpected = pattern})
    return self:ok(tostring(got):match(pattern) == nil, message, details)
end

-- The first place where two values differ, if any.
local function difference(test, got, expected, path, compared)
    if type(got) ~= 'table' or type(expected) ~= 'table' then
        if same(test, got, expected) or got ~= got and expected ~= expected then return nil end
        return {path = path, got = got, expected = expected}
    end
    if compared[got] == expected then return nil end
    compared[got] = expected
    for _, side in ipairs({got, expected}) do
        for key in pairs(side) do
            local inner = path .. '/' .. tostring(key)
            local found = difference(test, got[key], expected[key], inner, compared)
            if found then return found end
        end
    end
end

function methods:is_deeply(got, expected, message, details)
    local found = difference(self, got, expected, '', {})
    return self:ok(not found, message, with(details, found or {}))
end

function methods:isnil(value, message, details) return self:is(value, nil, message, details) end

for _, kind in ipairs({'number', 'string', 'table', 'boolean', 'function'}) do
    methods['is' .. kind] = function(self, value, message, details)
        return self:is(type(value), kind, message, details)
    end
end

function methods:isudata(value, name, message, details)
    local matches = type(value) == 'userdata' and getmetatable(value) == debug.getregistry()[name]
    return self:ok(matches, message, with(details, {got = type(value), expected = name}))
end

function methods:iscdata(value, ctype, message, details)
    local matches = type(value) == 'cdata' and ffi.istype(ctype, value)
    return self:ok(matches, message, with(details, {got = type(value), expected = tostring(ctype)}))
end

function methods:check()
    if self.checked then error('the test was checked already', 2) end
    self.checked = true
    local passed = self.planned == self.total and self.failed == 0
    if self.parent then
        self.parent:ok(passed, self.name,
            {planned = self.planned, run = self.total, failed = self.failed})
    elseif self.planned ~= self.total then
        self:diag('bad plan: planned %d run %d', self.planned, self.total)
    elseif not passed then
        self:diag('failed subtest: %d', self.failed)
    end
    return passed
end

local function start(test, body, ...)
    if not body then return test end
    test:diag('%s', test.name)
    body(test, ...)
    test:diag('%s: end', test.name)
    return test:check()
end

function methods:test(name, ...) return start(new(name, self), ...) end

return {
    test = function(name, ...)
        io.write('TAP version 13\n')
        return start(new(name), ...)
    end,
}
