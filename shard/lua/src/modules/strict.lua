-- While it is on, a global must be assigned by a main chunk before anything else uses it.
local declared = {}

local function caller_kind()
    local caller = debug.getinfo(3, 'S')
    return caller and caller.what or 'C'
end

local guard = {}

function guard.__newindex(globals, name, value)
    if not declared[name] and caller_kind() == 'Lua' then
        error(("assignment to the undeclared variable '%s'"):format(name), 2)
    end
    declared[name] = true
    rawset(globals, name, value)
end

function guard.__index(_, name)
    if not declared[name] and caller_kind() ~= 'C' then
        error(("the variable '%s' is not declared"):format(name), 2)
    end
end

return {
    on = function() setmetatable(_G, guard) end,
    off = function()
        if getmetatable(_G) == guard then setmetatable(_G, nil) end
    end,
}
