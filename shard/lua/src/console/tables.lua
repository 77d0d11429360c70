-- The server's half of `roundhouse console`. It runs a statement and returns a list in which each
-- result is a text, or a table: a list of rows of texts, the first being the headings.
local evaluate = require('internal.console.evaluate').evaluate
local formats = require('internal.types').formats
local outputs = require('internal.console.output')
local json = require('json').new()
json.cfg({encode_use_tostring = true})

local function cell(value)
    if value == nil then return 'null' end
    if type(value) == 'table' or box.tuple.is(value) then return json.encode(value) end
    if type(value) ~= 'cdata' then return tostring(value) end
    return tostring(value):match('^(%-?%d+)U?LL$') or tostring(value)
end

local function grid(headings, tuples)
    local rows = {headings}
    for at, tuple in ipairs(tuples) do
        rows[at + 1] = {}
        for number, value in tuple:pairs() do
            rows[at + 1][number] = cell(value)
            headings[number] = headings[number] or tostring(number)
        end
    end
    return rows
end

local function are_tuples(list)
    if type(list) ~= 'table' then return false end
    for key, value in pairs(list) do
        if type(key) ~= 'number' or not box.tuple.is(value) then return false end
    end
    return true
end

local function readable(value)
    if box.tuple.is(value) then value = {value} end
    if type(value) ~= 'table' then return cell(value) end
    local headings, columns = {}, rawget(value, 'metadata')
    if type(columns) == 'table' and are_tuples(rawget(value, 'rows')) then
        for at, column in ipairs(columns) do headings[at] = column.name end
        return grid(headings, value.rows)
    end
    if rawget(value, 1) and are_tuples(value) then
        for name, number in pairs(formats[value[1].__format] or {}) do headings[number] = name end
        for number = 1, table.maxn(headings) do
            headings[number] = headings[number] or tostring(number)
        end
        return grid(headings, value)
    end
    return (outputs.yaml.encode(value):gsub('^%-%-%-%s', ''):gsub('\n%.%.%.\n$', ''))
end

local function describe(style, succeeded, ...)
    if not succeeded then error((...), 0) end
    if style == 'yaml' then return {outputs.as_yaml(...):sub(1, -2)} end
    local results = {...}
    for at = 1, select('#', ...) do
        if results[at] == nil then results[at] = box.NULL end
        if style ~= 'json' then results[at] = readable(results[at]) end
    end
    return style == 'json' and {json.encode(results)} or results
end

return function(text, language, style)
    return unpack(describe(style, evaluate(text, language)))
end
