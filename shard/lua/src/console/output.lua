-- The text console's output formats. Each takes what `pcall` returned.
local yaml = require('yaml').new()
yaml.cfg({encode_use_tostring = true})

local DEPTH_MAX = 128
local KEYWORDS = ' and break do else elseif end false for function goto if in local nil not or '
    .. 'repeat return then true until while '

local function as_yaml(...)
    local count, values = select('#', ...), {...}
    if count == 0 then return '---\n...\n' end
    for at = 1, count do
        if values[at] == nil then values[at] = box.NULL end
    end
    return yaml.encode(values)
end

local function serialized(value)
    if box.tuple.is(value) then return value:totable() end
    local metatable = type(value) == 'table' and getmetatable(value)
    local serialize = type(metatable) == 'table' and metatable.__serialize
    if type(serialize) == 'function' then return serialize(value) end
    return value
end

local function literal(value)
    if type(value) == 'cdata' and value == nil then return 'box.NULL' end
    local text = tostring(value)
    local is_bare = value == nil or type(value) == 'number' or type(value) == 'boolean'
        or type(value) == 'cdata' and text:find('^%-?%d+U?LL$')
    return is_bare and text or (('%q'):format(text):gsub('\\\n', '\\n'))
end

-- `indent` is nil for one line. `around` is the set of the tables that hold this value.
local function as_lua(original, indent, around, depth)
    local value = serialized(original)
    if type(value) ~= 'table' then return literal(value) end
    if around[original] then return '"a cycle"' end
    if depth == DEPTH_MAX then error('tables nest too deep', 0) end
    around[original] = true
    local inner, items, named = indent and indent .. '  ', {}, {}
    for at, item in ipairs(value) do items[at] = as_lua(item, inner, around, depth + 1) end
    for key, item in pairs(value) do
        if not items[key] then
            local is_name = type(key) == 'string' and key:find('^[%a_][%w_]*$')
                and not KEYWORDS:find(' ' .. key .. ' ', 1, true)
            local name = is_name and key or '[' .. as_lua(key, nil, around, depth + 1) .. ']'
            named[#named + 1] = name .. ' = ' .. as_lua(item, inner, around, depth + 1)
        end
    end
    around[original] = nil
    table.sort(named)
    table.move(named, 1, #named, #items + 1, items)
    if not indent or #items == 0 then return '{' .. table.concat(items, ', ') .. '}' end
    return '{\n' .. inner .. table.concat(items, ',\n' .. inner) .. '\n' .. indent .. '}'
end

local function render(output, ...)
    if output.fmt == 'yaml' then return as_yaml(...) end
    local values = {...}
    for at = 1, select('#', ...) do
        values[at] = as_lua(values[at], output.opts == 'block' and '' or nil, {}, 0)
    end
    return table.concat(values, ', ') .. ';'
end

local function format(output, succeeded, ...)
    local is_rendered, text
    if succeeded then
        is_rendered, text = pcall(render, output, ...)
    else
        is_rendered, text = pcall(render, output, {error = (...) == nil and box.NULL or (...)})
    end
    if is_rendered then return text end
    return render(output, {error = 'the result cannot be shown: ' .. tostring(text)})
end

local function format_push(output, value)
    if output.fmt == 'lua' then return '-- Push\n' .. render(output, value) end
    return '%TAG !push! tag:tarantool.io/push,2018\n' .. yaml.encode(value)
end

local OUTPUTS = {
    yaml = {fmt = 'yaml'}, lua = {fmt = 'lua'},
    ['lua,line'] = {fmt = 'lua', opts = 'line'}, ['lua,block'] = {fmt = 'lua', opts = 'block'},
}

local function parse(name)
    return OUTPUTS[name] or error('the output must be yaml, lua, lua,line or lua,block', 0)
end

return {format = format, format_push = format_push, parse = parse, as_yaml = as_yaml, yaml = yaml}
