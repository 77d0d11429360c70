local native = ...
local ffi = require('ffi')

local datetime_t, interval_t = ffi.typeof('struct datetime'), ffi.typeof('struct interval')
local UNITS = {'year', 'month', 'week', 'day', 'hour', 'min', 'sec', 'nsec'}
local UNIT_NAMES =
    {'years', 'months', 'weeks', 'days', 'hours', 'minutes', 'seconds', 'nanoseconds'}
local ADJUSTMENTS = {[0] = 'excess', 'none', 'last', excess = 0, none = 1, last = 2}
local INT32_MAX = 2 ^ 31 - 1

local function is_datetime(value)
    return type(value) == 'cdata' and ffi.istype(datetime_t, value)
end
local function is_interval(value)
    return type(value) == 'cdata' and ffi.istype(interval_t, value)
end

local function integer(fields, name, low, high)
    local value = fields[name]
    if value == nil then return nil end
    if type(value) ~= 'number' or value % 1 ~= 0 or value < low or value > high then
        error(('%s must be an integer from %d to %d, not %s'):format(name, low, high, value), 0)
    end
    return value
end

local function nanoseconds(fields, low, high)
    local found
    for name, size in pairs({nsec = 1, usec = 1e3, msec = 1e6}) do
        local value = integer(fields, name, math.ceil(low / size), math.floor(high / size))
        if value and found then error('only one of nsec, usec and msec may be given', 0) end
        found = found or value and value * size
    end
    return found
end

-- A zone's name or an offset in minutes, if the fields give either.
local function place(fields)
    if fields.tz ~= nil and fields.tz ~= '' then return fields.tz end
    if type(fields.tzoffset) ~= 'string' then return integer(fields, 'tzoffset', -720, 840) end
    return native.parse('1970-01-01T00:00' .. fields.tzoffset, 0).tzoffset
end

local EPOCH = {year = 1970, month = 1, day = 1, hour = 0, min = 0, sec = 0, nsec = 0, tzoffset = 0}

-- The datetime that has these fields, and otherwise those of `base`.
local function build(fields, base)
    if type(fields) ~= 'table' then
        error('a table of fields is needed, not ' .. type(fields), 0)
    end
    local where, nsec = place(fields) or place(base), nanoseconds(fields, 0, 1e9)
    local year, month = integer(fields, 'year', -5879610, 5879611), integer(fields, 'month', 1, 12)
    local day, hour = integer(fields, 'day', -1, 31), integer(fields, 'hour', 0, 23)
    local min, sec = integer(fields, 'min', 0, 59), integer(fields, 'sec', 0, 60)
    local timestamp = fields.timestamp
    if timestamp == nil then
        local seconds = (hour or base.hour) * 3600 + (min or base.min) * 60 + (sec or base.sec)
        return native.from_fields(where, year or base.year, month or base.month, day or base.day,
                                  seconds, nsec or base.nsec)
    end
    if year or month or day or hour or min or sec then
        error('a timestamp cannot be given together with a date or a time', 0)
    elseif type(timestamp) ~= 'number' or timestamp % 1 ~= timestamp % 1 then
        error('a timestamp must be a finite number', 0)
    elseif nsec and timestamp % 1 ~= 0 then
        error('a timestamp must be whole when nsec, usec or msec is given', 0)
    end
    return native.from_timestamp(where, math.floor(timestamp), nsec or timestamp % 1 * 1e9)
end

local function to_interval(fields)
    if is_interval(fields) then return fields end
    if type(fields) ~= 'table' then
        error('an interval or a table is needed, not ' .. type(fields), 0)
    end
    local interval = interval_t()
    for _, unit in ipairs(UNITS) do
        interval[unit] = integer(fields, unit, -INT32_MAX - 1, INT32_MAX) or 0
    end
    interval.nsec = nanoseconds(fields, -INT32_MAX, INT32_MAX) or 0
    local adjust = fields.adjust or 'none'
    if type(ADJUSTMENTS[adjust]) ~= 'number' then
        error("adjust must be 'none', 'last' or 'excess'", 0)
    end
    interval.__adjust = ADJUSTMENTS[adjust]
    return interval
end

-- Field by field, so the distance from 31 January to 1 February is a month less 30 days.
local function difference(later, earlier)
    local a, b, amounts = native.fields(later), native.fields(earlier), {}
    for _, unit in ipairs(UNITS) do amounts[unit] = a[unit] and a[unit] - b[unit] end
    amounts.min = amounts.min - a.tzoffset + b.tzoffset
    return to_interval(amounts)
end

local function add(a, b, negate)
    if is_datetime(a) then return native.shift(a, to_interval(b), negate) end
    return native.combine(to_interval(a), to_interval(b), negate)
end

-- Completes the metatable of a type whose values are ordered by these members in turn.
local function define(ctype, is_same_type, members, metatable)
    local function compare(a, b)
        if not (is_same_type(a) and is_same_type(b)) then error('these cannot be compared', 3) end
        for _, member in ipairs(members) do
            if a[member] ~= b[member] then return a[member] - b[member] end
        end
        return 0
    end
    function metatable.__eq(a, b)
        return is_same_type(a) and is_same_type(b) and compare(a, b) == 0
    end
    function metatable.__lt(a, b) return compare(a, b) < 0 end
    function metatable.__le(a, b) return compare(a, b) <= 0 end
    function metatable.__add(a, b)
        if is_datetime(b) then return add(b, a) end
        return add(a, b)
    end
    function metatable.__sub(a, b)
        if is_datetime(a) and is_datetime(b) then return difference(a, b) end
        return add(a, b, true)
    end
    ffi.metatype(ctype, metatable)
end

local function fraction(self, key)
    if key == 'usec' then return math.floor(self.nsec / 1e3) end
    if key == 'msec' then return math.floor(self.nsec / 1e6) end
end

local function become(self, value)
    ffi.copy(self, value, ffi.sizeof(datetime_t))
    return self
end

local methods = {format = native.format, totable = native.fields}
function methods:add(interval) return become(self, add(self, interval)) end
function methods:sub(interval) return become(self, add(self, interval, true)) end
function methods:set(fields) return become(self, build(fields, self)) end

define(datetime_t, is_datetime, {'epoch', 'nsec'}, {
    __tostring = native.tostring,
    __index = function(self, key)
        if key == 'timestamp' then return self.epoch + self.nsec / 1e9 end
        if key == 'tz' then return native.format(self, '%Z') end
        return methods[key] or fraction(self, key) or native.fields(self)[key]
    end,
})

local function interval_totable(self)
    local fields = {adjust = ADJUSTMENTS[self.__adjust]}
    for _, unit in ipairs(UNITS) do fields[unit] = self[unit] end
    return fields
end

define(interval_t, is_interval, UNITS, {
    __tostring = function(self)
        local parts = {}
        for at, unit in ipairs(UNITS) do
            if self[unit] ~= 0 or unit == 'sec' and #parts == 0 then
                parts[#parts + 1] =
                    (#parts == 0 and '%+d %s' or '%d %s'):format(self[unit], UNIT_NAMES[at])
            end
        end
        return table.concat(parts, ', ')
    end,
    __index = function(self, key)
        if key == 'totable' then return interval_totable end
        return key == 'adjust' and self.__adjust or fraction(self, key)
    end,
})

local datetime = {now = native.now, is_datetime = is_datetime}

datetime.interval = {new = function(fields) return interval_t(to_interval(fields or {})) end}

function datetime.new(fields) return build(fields or {}, EPOCH) end

function datetime.parse(text, options)
    options = options or {}
    local format = options.format
    if format == '' or format == 'iso8601' or format == 'rfc3339' then format = nil end
    return native.parse(text, place(options) or 0, format), #text
end

function datetime.parse_date(text)
    return datetime.parse(text:match('^[+-]?[%d-]+') or text)
end

return setmetatable(datetime, {__index = function(_, key)
    if key ~= 'TZ' then return nil end
    datetime.TZ = native.zones()
    return datetime.TZ
end})
