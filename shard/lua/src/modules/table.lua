-- Tarantool's additions to `table`.
table.new, table.clear = require('table.new'), require('table.clear')

function table.copy(original)
    if type(original) ~= 'table' then return original end
    local copy = {}
    for key, value in pairs(original) do copy[key] = value end
    return copy
end

local function deepcopy(original, copies)
    if type(original) ~= 'table' then return original end
    if copies[original] then return copies[original] end
    local copy = {}
    copies[original] = copy
    for key, value in pairs(original) do copy[deepcopy(key, copies)] = deepcopy(value, copies) end
    return setmetatable(copy, debug.getmetatable(original))
end

function table.deepcopy(original)
    return deepcopy(original, {})
end

function table.equals(a, b)
    if type(a) ~= 'table' or type(b) ~= 'table' then return type(a) == type(b) and a == b end
    local metatable = getmetatable(a)
    if type(metatable) == 'table' and metatable.__eq then return a == b end
    for key, value in pairs(a) do
        if not table.equals(value, b[key]) then return false end
    end
    for key in pairs(b) do
        if type(a[key]) == 'nil' then return false end
    end
    return true
end
