local native = ...

local digest = {
    aes256cbc = {encrypt = native.encrypt, decrypt = native.decrypt},
    base64_decode = native.base64_decode,
    crc32_update = native.crc32_update,
    guava = native.guava,
    urandom = native.urandom,
}

for name in ('md4 md5 sha1 sha224 sha256 sha384 sha512 pbkdf2'):gmatch('%S+') do
    digest[name] = native[name]
    digest[name .. '_hex'] = function(...) return native[name](...):hex() end
end

local LINE = ('.'):rep(72)

function digest.base64_encode(bytes, options)
    options = options or {}
    local text = native.base64_encode(bytes)
    if options.urlsafe then return (text:gsub('[+/=]', {['+'] = '-', ['/'] = '_', ['='] = ''})) end
    if options.nopad then text = text:gsub('=', '') end
    if options.nowrap then return text end
    return (text:gsub(LINE, '%0\n'):gsub('\n$', ''))
end

-- A module that hashes a string when called. Its `new` makes an object that takes it in parts.
local function incremental(module, methods)
    function methods:copy() return table.deepcopy(self) end
    function module.new(options)
        local object = setmetatable({seed = options and options.seed}, {__index = methods})
        object:clear()
        return object
    end
    return setmetatable(module, {__call = function(_, bytes)
        local object = module.new()
        object:update(bytes)
        return object:result()
    end})
end

digest.crc32 = incremental({crc_begin = 0xffffffff}, {
    clear = function(self) self.value = digest.crc32.crc_begin end,
    update = function(self, bytes) self.value = native.crc32_update(self.value, bytes) end,
    result = function(self) return self.value end,
})

digest.murmur = incremental({default_seed = 13}, {
    clear = function(self) self.parts = {} end,
    update = function(self, bytes) table.insert(self.parts, bytes) end,
    result = function(self)
        return native.murmur(table.concat(self.parts), self.seed or digest.murmur.default_seed)
    end,
})

return digest
