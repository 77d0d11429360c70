-- box.error
local native = ...
local ffi = require('ffi')
local fields_of = require('internal.types').errors

local error_t = ffi.typeof('struct error')
local box_error = {last = native.last}

local names, next_code = {}, 0
for name in native.codes:match('\n(.*)'):gmatch('%S+') do
    box_error[name], names[next_code], next_code = next_code, name, next_code + 1
end
-- Names from before 2.11.
box_error.PASSWORD_MISMATCH = box_error.CREDS_MISMATCH
box_error.CHECKPOINT_ROLLBACK = box_error.CASCADE_ROLLBACK

-- With any other code, the message is the code's name and then the arguments.
local templates = {
    UNKNOWN = 'Unknown error',
    TIMEOUT = 'Timeout exceeded',
    ILLEGAL_PARAMS = 'Illegal parameters, %s',
    UNSUPPORTED = '%s does not support %s',
    PROC_LUA = '%s',
    PROC_C = '%s',
    PROTOCOL = '%s',
    SYSTEM = '%s',
}

local function message_for(code, ...)
    local name = names[code] or 'UNKNOWN'
    local arguments = {...}
    for at = 1, select('#', ...) do arguments[at] = tostring(arguments[at]) end
    if templates[name] then
        local at = 0
        return (templates[name]:gsub('%%s', function()
            at = at + 1
            return arguments[at] or ''
        end))
    end
    local words = name:sub(1, 1) .. name:sub(2):lower():gsub('_', ' ')
    return #arguments == 0 and words or words .. ': ' .. table.concat(arguments, ', ')
end

-- Makes an error object that has these fields.
local function wrap(fields)
    local object = error_t()
    fields_of[object] = fields
    return object
end

local function create(first, ...)
    local fields
    if type(first) == 'number' then
        fields = {code = first, message = message_for(first, ...)}
    elseif type(first) == 'string' and select('#', ...) > 0 then
        local message = select('#', ...) > 1 and string.format(...) or tostring((...))
        fields = {code = 0, custom_type = first, message = message}
    elseif type(first) == 'table' then
        local reason = tostring(first.reason or '')
        fields = {code = tonumber(first.code) or 0, custom_type = first.type, message = reason}
    else
        error('an error takes a code and arguments, a type and a message, or a table', 3)
    end
    fields.custom_type = fields.custom_type and tostring(fields.custom_type):sub(1, 63)
    fields.base_type = fields.custom_type and 'CustomError' or 'ClientError'
    local caller = debug.getinfo(3, 'Sl')
    if caller then fields.file, fields.line = caller.short_src, caller.currentline end
    return wrap(fields)
end

local function checked_fields(object)
    return fields_of[object] or error('an error object is needed, not ' .. type(object), 3)
end

local methods = {}

function box_error.new(...)
    -- Not a tail call, so that `create` finds the caller at a known level.
    return (create(...))
end

function box_error.set(object)
    checked_fields(object)
    native.set_last(object)
end

function box_error.clear()
    native.set_last(nil)
end

function box_error.raise(...)
    local object = ...
    if select('#', ...) == 0 then
        object = native.last()
        if not object then return end
    elseif not fields_of[object] then
        object = create(...)
    end
    native.set_last(object)
    error(object)
end

function methods:raise()
    checked_fields(self)
    box_error.raise(self)
end

function methods:match(...)
    return checked_fields(self).message:match(...)
end

function methods:unpack()
    local fields = checked_fields(self)
    return {
        code = fields.code, message = fields.message, errno = fields.errno, prev = fields.prev,
        type = self.type, base_type = fields.base_type, custom_type = fields.custom_type,
        trace = self.trace,
    }
end

function methods:set_prev(cause)
    local fields, link = checked_fields(self), cause
    while link ~= nil do
        if rawequal(link, self) then error('an error cannot be among its own causes', 2) end
        link = checked_fields(link).prev
    end
    fields.prev = cause ~= nil and cause or nil
end

function methods:__serialize()
    return self.message
end

ffi.metatype(error_t, {
    __index = function(self, key)
        local fields = fields_of[self]
        if key == 'type' then return fields.custom_type or fields.base_type end
        if key == 'trace' then return {fields.file and {file = fields.file, line = fields.line}} end
        return methods[key] or fields[key] or fields.payload and fields.payload[key]
    end,
    __tostring = methods.__serialize,
    __concat = function(left, right)
        return (fields_of[left] and left.message or left)
            .. (fields_of[right] and right.message or right)
    end,
})

setmetatable(box_error, {__call = function(_, ...) return box_error.raise(...) end})
return {box_error = box_error, wrap = wrap}
