-- Writes to the server's log.
local native = ...

local LEVELS =
    {fatal = 0, syserror = 1, error = 2, crit = 3, warn = 4, info = 5, verbose = 6, debug = 7}
local cfg = {level = LEVELS.info, format = 'plain'}

local function render(message, ...)
    if select('#', ...) > 0 then return tostring(message):format(...) end
    if type(message) ~= 'table' then return tostring(message) end
    return require('json').encode(message, {encode_use_tostring = true})
end

local function logger(prefix)
    local functions = {}
    for _, name in ipairs({'error', 'warn', 'info', 'verbose', 'debug'}) do
        functions[name] = function(...)
            if LEVELS[name] > (LEVELS[cfg.level] or cfg.level) then return end
            -- A mistake in a log line must not fail the request that writes it.
            native.write(LEVELS[name], prefix .. tostring((select(2, pcall(render, ...)))))
        end
    end
    return functions
end

local log = logger('')

function log.new(name) return logger(name .. ': ') end
function log.pid() return native.pid end

function log.level(level)
    if type(level) ~= 'number' and not LEVELS[level] then
        error(("there is no log level '%s'"):format(level), 2)
    end
    cfg.level = level
end

function log.log_format(format)
    if format ~= 'plain' then error("the only log format is 'plain'", 2) end
end

local setters = {level = log.level, format = log.log_format}
log.cfg = setmetatable(cfg, {__call = function(_, options)
    for name, value in pairs(options or {}) do
        if not setters[name] then
            error(("the log option '%s' is not supported"):format(name), 2)
        end
        setters[name](value)
    end
end})

return log
