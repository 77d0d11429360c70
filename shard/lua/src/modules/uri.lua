-- Tarantool's URIs, which need no scheme, and may be a bare port or the path of a socket.
local uri = {}

-- Removes from `text` what the pattern's other capture leaves, and gives both.
local function cut_tail(text, pattern)
    local rest, tail = text:match(pattern)
    return rest or text, tail
end

local function cut_head(text, pattern)
    local head, rest = text:match(pattern)
    return rest or text, head
end

local function parse_address(text, parts)
    local socket = text:match('^unix/:(%.?/.*)$') or not parts.scheme and text:match('^/.*')
    if socket then
        parts.host, parts.service, parts.path = 'unix/', cut_tail(socket, '^([^:]*):(/.*)$')
        parts.unix = parts.service
        return parts
    end
    text, parts.path = cut_tail(text, '^([^/]*)(/.*)$')
    text, parts.service = cut_tail(text, '^(.*):(%w+)$')
    parts.ipv6, parts.ipv4 = text:match('^%[([%x:.]+)%]$'), text:match('^%d+%.%d+%.%d+%.%d+$')
    parts.host = parts.ipv6 or text:match("^[%w%-._~%%!$&'()*+,;=]+$")
    return parts.host and parts
end

function uri.parse(text)
    if type(text) == 'number' then text = tostring(text) end
    if type(text) ~= 'string' then error('a URI must be a string', 2) end
    if text:find('^%d+$') then return {service = text} end
    if text:find('[%s%c]') then return nil end
    local parts = {}
    text, parts.fragment = cut_tail(text, '^([^#]*)#(.*)$')
    text, parts.query = cut_tail(text, '^([^?]*)%?(.*)$')
    text, parts.scheme = cut_head(text, '^(%a[%w+.-]*)://(.*)$')
    local rest, user = cut_head(text, '^([^/@]+)@(.*)$')
    if user then parts.login, parts.password = cut_tail(user, '^([^:]*):(.*)$') end
    return parse_address(rest, parts)
end

function uri.format(parts, with_password)
    local function affixed(prefix, part, suffix) return part and prefix .. part .. suffix or '' end
    local password = affixed(':', with_password and parts.password, '')
    local host = parts.host and parts.host:find(':') and '[' .. parts.host .. ']' or parts.host
    return affixed('', parts.scheme, '://') .. affixed('', parts.login, password .. '@')
        .. (host or '') .. affixed(host and ':' or '', parts.service, '')
        .. affixed(parts.unix and ':' or '', parts.path, '')
        .. affixed('?', parts.query, '') .. affixed('#', parts.fragment, '')
end

return uri
