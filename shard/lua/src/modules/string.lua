-- Tarantool's additions to `string`, and `tonumber64` and `dostring`.
local native = ...

string.hex, string.fromhex, tonumber64 = native.hex, native.fromhex, native.tonumber64

function dostring(source, ...)
    return assert(loadstring(source))(...)
end

local function check(value, kind, name, optional)
    if type(value) ~= kind and not (optional and value == nil) then
        error(('%s must be a %s, not %s'):format(name, kind, type(value)), 3)
    end
end

local function split_on_spaces(text, limit)
    local parts, start = {}, text:find('%S')
    while start do
        local stop = #parts < limit and text:find('%s', start) or #text + 1
        parts[#parts + 1] = text:sub(start, stop - 1)
        start = text:find('%S', stop)
    end
    return parts
end

function string.split(text, separator, limit)
    check(text, 'string', 'the text')
    check(separator, 'string', 'the separator', true)
    check(limit, 'number', 'the limit', true)
    limit = limit or math.huge
    if limit < 0 then error('the limit must not be negative', 2) end
    if separator == '' then error('the separator must not be empty', 2) end
    if separator == nil then return split_on_spaces(text, limit) end
    local parts, start = {}, 1
    while #parts < limit do
        local stop = text:find(separator, start, true)
        if not stop then break end
        parts[#parts + 1], start = text:sub(start, stop - 1), stop + #separator
    end
    parts[#parts + 1] = text:sub(start)
    return parts
end

for name, share_before in pairs({ljust = 0, center = 0.5, rjust = 1}) do
    string[name] = function(text, width, filler)
        check(text, 'string', 'the text')
        check(width, 'number', 'the width')
        filler = filler or ' '
        if type(filler) ~= 'string' or #filler ~= 1 then error('the filler must be one byte', 2) end
        local missing = math.max(width - #text, 0)
        local before = math.floor(missing * share_before)
        return filler:rep(before) .. text .. filler:rep(missing - before)
    end
end

function string.startswith(text, prefix, first, last)
    check(text, 'string', 'the text')
    check(prefix, 'string', 'the prefix')
    if first or last then text = text:sub(first or 1, last) end
    return text:sub(1, #prefix) == prefix
end

function string.endswith(text, suffix, first, last)
    check(text, 'string', 'the text')
    check(suffix, 'string', 'the suffix')
    if first or last then text = text:sub(first or 1, last) end
    return suffix == '' or text:sub(-#suffix) == suffix
end

for name, sides in pairs({lstrip = {left = true}, rstrip = {right = true},
                          strip = {left = true, right = true}}) do
    string[name] = function(text, unwanted)
        check(text, 'string', 'the text')
        check(unwanted, 'string', 'the characters', true)
        unwanted = unwanted or ' \t\n\v\f\r'
        local first, last = 1, #text
        while sides.left and first <= last and unwanted:find(text:sub(first, first), 1, true) do
            first = first + 1
        end
        while sides.right and first <= last and unwanted:find(text:sub(last, last), 1, true) do
            last = last - 1
        end
        return text:sub(first, last)
    end
end
