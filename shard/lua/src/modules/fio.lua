local native = ...
local ffi = require('ffi')

local fio = {
    c = {flag = native.flag, mode = native.mode, seek = {SEEK_SET = 0, SEEK_CUR = 1, SEEK_END = 2}},
    path = {},
}

-- A call that has no other result reports failure as false.
local function succeeded(result, failure)
    if result then return true end
    return false, failure
end

-- A number from a number, the name of a constant or a list of names.
local function combined(value, constants, default)
    if type(value) == 'number' or value == nil then return value or default end
    local bits = 0
    for _, name in ipairs(type(value) == 'table' and value or {value}) do
        bits = bit.bor(bits, constants[name] or
            error(("there is no constant '%s'"):format(name), 3))
    end
    return bits
end

for name in ('cwd glob listdir readlink tempdir'):gmatch('%S+') do fio[name] = native[name] end
for name in ('chdir chown link rename rmdir rmtree symlink truncate unlink utime'):gmatch('%S+') do
    fio[name] = function(...) return succeeded(native[name](...)) end
end

function fio.mkdir(path, mode)
    return succeeded(native.mkdir(path, combined(mode, native.mode, 511)))
end
function fio.chmod(path, mode) return succeeded(native.chmod(path, combined(mode, native.mode))) end

function fio.umask(mask)
    local old = native.umask(tonumber(mask) or 63)
    if mask == nil then native.umask(old) end
    return old
end

local stat_mt = {__index = {}}
for name, kind in pairs({fifo = 1, chr = 2, dir = 4, blk = 6, reg = 8, link = 10, sock = 12}) do
    stat_mt.__index['is_' .. name] = function(stat) return bit.rshift(stat.mode, 12) == kind end
end

local function as_stat(stat, failure)
    if stat then return setmetatable(stat, stat_mt) end
    return nil, failure
end

function fio.stat(path) return as_stat(native.stat(path)) end
function fio.lstat(path) return as_stat(native.lstat(path)) end

function fio.path.exists(path) return fio.stat(path) ~= nil end
function fio.path.lexists(path) return fio.lstat(path) ~= nil end
function fio.path.is_file(path) return fio.path.exists(path) and fio.stat(path):is_reg() end
function fio.path.is_dir(path) return fio.path.exists(path) and fio.stat(path):is_dir() end
function fio.path.is_link(path) return fio.path.lexists(path) and fio.lstat(path):is_link() end

-- Paths

function fio.pathjoin(...)
    local parts = {}
    for at = 1, select('#', ...) do
        local part = select(at, ...)
        if type(part) ~= 'string' then
            error(('part %d of the path is not a string'):format(at), 2)
        end
        if part ~= '' then parts[#parts + 1] = part end
    end
    return #parts == 0 and '.' or (table.concat(parts, '/'):gsub('/+', '/'):gsub('(.)/$', '%1'))
end

function fio.basename(path, suffix)
    local name = path:reverse():match('^[^/]*'):reverse()
    return suffix and name:endswith(suffix) and name:sub(1, #name - #suffix) or name
end

function fio.dirname(path)
    local parent = path:rstrip('/'):match('^(.*)/')
    parent = parent and parent:rstrip('/') or ''
    return parent ~= '' and parent or path:startswith('/') and '/' or '.'
end

function fio.abspath(path)
    local parts = {}
    for part in (path:startswith('/') and path or fio.cwd() .. '/' .. path):gmatch('[^/]+') do
        if part == '..' then
            table.remove(parts)
        elseif part ~= '.' then
            table.insert(parts, part)
        end
    end
    return '/' .. table.concat(parts, '/')
end

-- Trees

function fio.mktree(path, mode)
    if fio.path.is_dir(path) then return true end
    local made, failure = fio.mktree(fio.dirname(path), mode)
    if not made then return false, failure end
    return fio.mkdir(path, mode)
end

function fio.copyfile(from, to)
    if fio.path.is_dir(to) then to = fio.pathjoin(to, fio.basename(from)) end
    return succeeded(native.copyfile(from, to))
end

function fio.copytree(from, to)
    local names, failure = fio.listdir(from)
    local copied = names ~= nil
    if copied then copied, failure = fio.mktree(to) end
    for _, name in ipairs(copied and names or {}) do
        local source, target = fio.pathjoin(from, name), fio.pathjoin(to, name)
        if fio.path.is_link(source) then
            copied, failure = fio.symlink(fio.readlink(source), target)
        else
            copied, failure =
                (fio.path.is_dir(source) and fio.copytree or fio.copyfile)(source, target)
        end
        if not copied then break end
    end
    return succeeded(copied, failure)
end

-- Open files

local handle = {}

function handle:close()
    local descriptor = self.fh
    if descriptor < 0 then return true end
    self.fh = -1
    return succeeded(native.close(descriptor))
end

function handle:stat() return as_stat(native.fstat(self.fh)) end
function handle:fsync() return succeeded(native.fsync(self.fh)) end
function handle:fdatasync() return succeeded(native.fdatasync(self.fh)) end
function handle:truncate(size) return succeeded(native.ftruncate(self.fh, size)) end

function handle:seek(offset, whence)
    return native.seek(self.fh, tonumber(offset), combined(whence, fio.c.seek, 0))
end

-- Takes a size and returns a string, or takes memory and a size and returns the count.
function handle:read(target, size)
    if type(target) ~= 'cdata' or size == nil then return native.read(self.fh, tonumber(target)) end
    local bytes, failure = native.read(self.fh, tonumber(size))
    if not bytes then return nil, failure end
    ffi.copy(target, bytes, #bytes)
    return #bytes
end

function handle:pread(target, size, offset)
    if offset == nil and type(target) ~= 'cdata' then size, offset = nil, size end
    local position, failure = self:seek(0, 'SEEK_CUR')
    if not position then return nil, failure end
    local result
    result, failure = self:seek(offset or 0)
    if result then result, failure = self:read(target, size) end
    self:seek(position)
    return result, failure
end

function handle:write(data, size)
    local bytes = type(data) == 'cdata' and size and ffi.string(data, size) or tostring(data)
    return succeeded(native.write(self.fh, bytes))
end

function handle:pwrite(data, size, offset)
    if type(data) == 'cdata' then data = ffi.string(data, size) else offset = size end
    return succeeded(native.pwrite(self.fh, tostring(data), tonumber(offset) or 0))
end

function fio.open(path, flags, mode)
    local descriptor, failure =
        native.open(path, combined(flags, native.flag, 0), combined(mode, native.mode, 438))
    if not descriptor then return nil, failure end
    local file, closer = {fh = descriptor}, newproxy(true)
    getmetatable(closer).__gc = function() file:close() end
    return setmetatable(file, {__index = handle, closer = closer})
end

return fio
