-- Errors and argument checks that the box API shares.
local check = {}

-- Raises the box.error with the code of that name.
function check.fail(code, template, ...)
    box.error({code = box.error[code], reason = template:format(...)})
end

local function kind_of(value)
    local is_integer = type(value) == 'cdata' and tonumber64(value) ~= nil
    return is_integer and 'number' or type(value)
end

-- `kinds` names Lua types, such as 'string or number'.
function check.kind(value, what, kinds)
    if not kinds:find(kind_of(value), 1, true) then
        check.fail('ILLEGAL_PARAMS', 'Illegal parameters, %s must be a %s', what, kinds)
    end
    return value
end

-- Returns a copy of `options`. `known` holds the kinds of each option that there is.
function check.options(options, known)
    local copy = {}
    if options == nil then return copy end
    for name, value in pairs(check.kind(options, 'options', 'table')) do
        if not known[name] then
            check.fail('ILLEGAL_PARAMS', "Illegal parameters, there is no option '%s'", name)
        end
        copy[name] = check.kind(value, ("option '%s'"):format(name), known[name])
    end
    return copy
end

-- Returns the id of the object that a method was called on.
function check.id(object)
    return type(object) == 'table' and object.id
        or error('this is a method: call it with a colon, as in space:get(key)', 3)
end

-- Returns whether a create has nothing to do, and fails if that is not allowed.
function check.is_taken(existing, options, code, kind, name)
    if existing and not options.if_not_exists then
        check.fail(code, "%s '%s' already exists", kind, name)
    end
    return existing ~= nil
end

function check.exists(existing, code, kind, name)
    return existing or check.fail(code, "%s '%s' does not exist", kind, name)
end

-- As `exists`, but returns nil if the options of a drop allow that.
function check.droppable(existing, options, ...)
    if check.options(options, {if_exists = 'boolean'}).if_exists then return existing end
    return check.exists(existing, ...)
end

return check
