-- Lists, sorted, what a word such as `box.space.users:se` may become.

-- A metatable's __index may lead in a circle.
local INHERITANCE_MAX = 20

local function add_members(object, start, methods_only, members)
    for _ = 1, INHERITANCE_MAX do
        for name, value in next, type(object) == 'table' and object or {} do
            local is_function = type(value) == 'function'
            if type(name) == 'string' and name:find('^[%a_][%w_]*$') and name:startswith(start)
                and (is_function or not methods_only) then
                members[name] = members[name] or (is_function and name .. '(' or name)
            end
        end
        local metatable = getmetatable(object)
        if type(metatable) ~= 'table' then return end
        object = rawget(metatable, '__index')
    end
end

local function member(object, name) return object[name] end

return function(word)
    local path, start = word:match('^(.*[.:])(.*)$')
    path, start = path or '', start or word
    local object, members, words = _G, {}, {}
    for name in path:gmatch('[^.:]+') do
        local is_found, value = pcall(member, object, name)
        if not is_found then return words end
        object = value
    end
    add_members(object, start, path:endswith(':'), members)
    for _, completed in pairs(members) do words[#words + 1] = path .. completed end
    table.sort(words)
    return words
end
