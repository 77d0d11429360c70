-- box.info, box.stat, box.slab, box.ctl, box.snapshot and os.exit
local native = ...
local events, fiber = require('internal.events'), require('fiber')

local VERSION = '2.11.0-0-roundhouse'

local info = {version = VERSION}
local status, is_read_only, addresses, pid_file = 'unconfigured', true, {}, nil
local started, status_changed = fiber.clock(), fiber.cond()

local function election()
    return {term = 1, role = 'follower', state = 'follower', is_ro = is_read_only, leader = 0}
end

function info.set_status(new_status, read_only)
    status, is_read_only = new_status, read_only
    events.publish('box.status', {is_ro = read_only, is_ro_cfg = read_only, status = status})
    events.publish('box.election', election())
    local uuid = native.describe().instance
    if uuid then
        events.publish('box.id', {id = 1, instance_uuid = uuid, replicaset_uuid = uuid})
    end
    status_changed:broadcast()
end

function info.set_addresses(list) addresses = list end
function info.remove_at_exit(path) pid_file = path end

-- A table whose fields are worked out when they are read. Calling it gives them all.
local function view(fields, others)
    local function all()
        local result = {}
        for name, field in pairs(fields) do result[name] = field() end
        return result
    end
    return setmetatable(others or {}, {
        __index = function(_, name) return fields[name] and fields[name]() end,
        __call = all,
        __serialize = all,
    })
end

local function lua_bytes() return collectgarbage('count') * 1024 end
local function instance() return native.describe().instance end

local box_info = view({
    version = function() return VERSION end,
    package = function() return 'Tarantool' end,
    id = function() return 1 end,
    pid = function() return native.pid end,
    uuid = instance,
    cluster = function() return {uuid = instance()} end,
    replication = function() return {{id = 1, uuid = instance()}} end,
    status = function() return status end,
    ro = function() return is_read_only end,
    ro_reason = function() return is_read_only and 'config' or nil end,
    uptime = function() return math.floor(fiber.clock() - started) end,
    listen = function() return #addresses > 1 and {unpack(addresses)} or addresses[1] end,
    schema_version = function() return status == 'running' and native.schema_version() or 0 end,
    election = election,
}, {memory = function() return {data = (native.memory()), lua = lua_bytes()} end})

-- `rps` covers the time since an earlier reading, at least a second ago.
local function counter(name)
    local total_then, time_then, rps = 0, started, 0
    return function()
        local total, now = native.describe().requests[name], fiber.clock()
        if now - time_then >= 1 then
            rps = math.floor((total - total_then) / (now - time_then))
            total_then, time_then = total, now
        end
        return {total = total, rps = rps}
    end
end

local counters = {}
for name in pairs(native.describe().requests) do counters[name] = counter(name) end
local net = view({CONNECTIONS = function() return native.describe().connections end})

local function slab_info()
    local used, limit = native.memory()
    local result = {}
    for _, name in ipairs({'quota', 'arena', 'items'}) do
        result[name .. '_size'], result[name .. '_used'] = limit, used
        result[name .. '_used_ratio'] = ('%.2f%%'):format(100 * used / limit)
    end
    return result
end

local function waiter(read_only)
    return function(timeout)
        local deadline = fiber.clock() + (timeout or math.huge)
        while is_read_only ~= read_only do
            local left = deadline - fiber.clock()
            if left <= 0 then
                local fields = {code = 0, base_type = 'TimedOut', message = 'timed out'}
                box.error(require('internal.error').wrap(fields))
            end
            status_changed:wait(left)
        end
    end
end

local on_shutdown, run_shutdown_triggers = require('internal.trigger_list')()

function info.shut_down()
    if pid_file then os.remove(pid_file) end
    run_shutdown_triggers()
end

function info.install()
    box.info, box.stat, box.snapshot = box_info, view(counters, {net = net}), native.snapshot
    box.slab = {info = slab_info}
    box.runtime = {info = function() return {lua = lua_bytes()} end}
    box.ctl = {wait_rw = waiter(false), wait_ro = waiter(true), on_shutdown = on_shutdown}
    function os.exit(code)
        native.exit(code == false and 1 or tonumber(code) or 0)
    end
    for _, key in ipairs({'box.status', 'box.id', 'box.election', 'box.schema'}) do
        events.publish(key, setmetatable({}, {__serialize = 'map'}))
    end
end

return info
