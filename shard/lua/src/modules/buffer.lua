-- A growing buffer that is written at `wpos` and read at `rpos`.
local ffi = require('ffi')

local READAHEAD = 16320
local bytes_t, pointer_t = ffi.typeof('char[?]'), ffi.typeof('char *')
-- Keeps each buffer's memory alive, and counted as Lua's.
local memory_of = setmetatable({}, {__mode = 'k'})

ffi.cdef('struct ibuf { char *buf, *rpos, *wpos, *epos; size_t start_capacity; };')

local methods = {}

function methods:size() return tonumber(self.wpos - self.rpos) end
function methods:capacity() return tonumber(self.epos - self.buf) end
function methods:pos() return tonumber(self.rpos - self.buf) end
function methods:unused() return tonumber(self.epos - self.wpos) end
function methods:reset() self.rpos, self.wpos = self.buf, self.buf end

function methods:recycle()
    memory_of[self], self.buf, self.rpos, self.wpos, self.epos = nil, nil, nil, nil, nil
end

function methods:reserve(size)
    if size > self:unused() then
        local used = self:size()
        local capacity = math.max(tonumber(self.start_capacity), 2 * (used + tonumber(size)))
        local memory = bytes_t(capacity)
        ffi.copy(memory, self.rpos, used)
        memory_of[self], self.buf = memory, ffi.cast(pointer_t, memory)
        self.rpos, self.wpos, self.epos = self.buf, self.buf + used, self.buf + capacity
    end
    return self.wpos
end

function methods:alloc(size)
    local start = self:reserve(size)
    self.wpos = start + size
    return start
end

function methods:checksize(size)
    if size > self:size() then
        error(('the buffer has %d bytes, not %d'):format(self:size(), tonumber(size)), 2)
    end
end

function methods:read(size)
    self:checksize(size)
    self.rpos = self.rpos + size
    return self.rpos - size
end

local ibuf_t = ffi.metatype('struct ibuf', {__index = methods})

return {
    READAHEAD = READAHEAD,
    ibuf = function(capacity) return ibuf_t({start_capacity = capacity or READAHEAD}) end,
}
