-- box.cfg: a function until its first call, and then a table that can be called.
local native = ...
local info, options = require('internal.info'), require('internal.cfg_options')

local LOG_LEVELS =
    {fatal = 0, syserror = 1, error = 2, crit = 3, warn = 4, info = 5, verbose = 6, debug = 7}

local cfg, values = {}, {}
-- The options that the command line has set, which box.cfg cannot change.
local fixed
local is_open, lock = false, require('fiber').channel(1)

local function refuse(name, problem, code)
    local reason = ("The box.cfg option '%s' %s"):format(name, problem)
    box.error({code = code or box.error.CFG, reason = reason})
end

local function add_addresses(listen, list)
    if type(listen) == 'table' then
        local transport = listen.params and listen.params.transport
        if transport and transport ~= 'plain' then
            refuse('listen', 'supports only plain transport')
        end
        add_addresses(listen.uri, list)
        for _, item in ipairs(listen) do add_addresses(item, list) end
    elseif type(listen) == 'string' or type(listen) == 'number' then
        -- A login means nothing here, and must not get into a message.
        for address in tostring(listen):gsub('^[^/]*@', ''):gmatch('[^,]+') do
            address = address:strip():gsub('^%a+://[^/]*@', ''):gsub('^tcp://', '')
            address = address:gsub('^%*:', ''):gsub('^%./', 'unix/:./')
            address = address:gsub('%?transport=plain$', '')
            list[#list + 1] = address:match('^%d+$') and '0.0.0.0:' .. address or address
        end
    elseif listen ~= nil then
        refuse('listen', 'must be a port, an address or a table of them')
    end
    return list
end

local function addresses(listen) return add_addresses(listen, {}) end

local function publish_status()
    info.set_status(is_open and 'running' or 'loading', not is_open or values.read_only)
end

local function set_limits() native.set_limits(values.lua_time_limit, values.lua_memory) end

-- Each puts the present value of its option into effect.
local appliers = {
    listen = function() info.set_addresses(native.listen(addresses(values.listen))) end,
    read_only = function()
        native.set_read_only(values.read_only)
        publish_status()
    end,
    memtx_memory = function() native.set_memory(values.memtx_memory) end,
    checkpoint_interval = function() native.set_snapshot_interval(values.checkpoint_interval) end,
    txn_timeout = function() native.set_transaction_timeout(values.txn_timeout) end,
    lua_time_limit = set_limits,
    lua_memory = set_limits,
    log_level = function()
        local level = LOG_LEVELS[values.log_level] or tonumber(values.log_level)
        require('log').level(level)
        native.set_log_level(level)
    end,
}

-- Returns the changes that `given` asks for, with box.NULL for a value that is taken away, and
-- what to say in the log about the rest.
local function check(given)
    if given ~= nil and type(given) ~= 'table' then error('box.cfg takes a table', 0) end
    local changes, notes = {}, {}
    for name, value in pairs(given or {}) do
        local option = options[name] or refuse(name, 'does not exist')
        if type(value) == 'cdata' and value ~= nil then value = tonumber(value) end
        if value == nil or value == '' then value = option.default end
        local problem = option.check and value ~= nil and option.check(value)
        if problem then refuse(name, problem) end
        if name == 'listen' then
            local is_valid, why = pcall(native.check_addresses, addresses(value))
            if not is_valid then refuse(name, 'is wrong: ' .. why) end
        end
        if value == values[name] or value == nil and name ~= 'listen' then
            goto next_option
        elseif fixed[name] then
            notes[#notes + 1] = ("box.cfg: '%s' gives way to the command line"):format(name)
        elseif is_open and option.is_static then
            refuse(name, 'cannot change while the server runs', box.error.RELOAD_CFG)
        elseif is_open and name == 'memtx_memory' and value < values[name] then
            refuse(name, 'cannot be lowered while the server runs')
        else
            changes[name] = value == nil and box.NULL or value
            if option.has_no_effect and value then
                notes[#notes + 1] = ("box.cfg: '%s' has no effect in Roundhouse"):format(name)
            end
        end
        ::next_option::
    end
    return changes, notes
end

local function set(name, value)
    if value == nil then values[name] = nil else values[name] = value end
end

local function log_file(log)
    if log:match('^%s*|') or log:match('^pipe:') or log:match('^syslog:') then
        refuse('log', 'can name only a file')
    end
    return (log:gsub('^file:', ''))
end

local function write_pid_file(path)
    local file, problem = io.open(path, 'w')
    if not file then refuse('pid_file', 'cannot be written: ' .. problem) end
    file:write(box.info.pid, '\n')
    file:close()
    info.remove_at_exit(require('fio').abspath(path))
end

local function open(changes)
    local log = changes.log and log_file(changes.log)
    if changes.work_dir and not require('fio').chdir(changes.work_dir) then
        refuse('work_dir', ("names no folder that can be entered: '%s'"):format(changes.work_dir))
    end
    if log then native.log_to(log) end
    if changes.pid_file then write_pid_file(changes.pid_file) end
    -- Logs and snapshots share one folder.
    if changes.wal_dir and not changes.memtx_dir then changes.memtx_dir = changes.wal_dir end
    for name, value in pairs(changes) do set(name, value) end
    if changes.log_level then appliers.log_level() end
    if changes.wal_dir and changes.wal_dir ~= values.memtx_dir then
        require('log').info("box.cfg: 'wal_dir' has no effect, since logs are kept in 'memtx_dir'")
    end
    set_limits()
    publish_status()
    native.open(values, values.memtx_dir, addresses(values.listen))
    setmetatable(box, nil)
    require('internal.box').install()
    is_open = true
    box.cfg = setmetatable({}, {
        __index = values,
        __newindex = function() error('box.cfg is changed by calling it', 2) end,
        __call = function(_, given) return cfg.configure(given) end,
        __serialize = function() return values end,
        __pairs = function() return pairs(values) end,
    })
    appliers.read_only()
    appliers.checkpoint_interval()
    appliers.txn_timeout()
    appliers.listen()
    native.learn_role()
end

local function change(name, value)
    local before = values[name]
    set(name, value)
    if not appliers[name] then return end
    local applied, problem = pcall(appliers[name])
    if applied then return end
    values[name] = before
    pcall(appliers[name])
    error(problem, 0)
end

local function configure(given)
    local changes, notes = check(given)
    if is_open then
        for name, value in pairs(changes) do change(name, value) end
    else
        open(changes)
    end
    for _, note in ipairs(notes) do require('log').info(note) end
end

function cfg.configure(given)
    lock:put(true)
    local configured, problem = pcall(configure, given)
    lock:get()
    if not configured then error(problem, 0) end
end

function cfg.install(defaults, fixed_names)
    fixed = {}
    for _, name in ipairs(fixed_names) do fixed[name] = true end
    for name, option in pairs(options) do values[name] = option.default end
    for name, value in pairs(defaults) do values[name] = value end
    set_limits()
    box.cfg = cfg.configure
end

return cfg
