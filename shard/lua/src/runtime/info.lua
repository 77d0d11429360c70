-- box.info, box.stat, box.slab, box.ctl, box.snapshot and os.exit
local native = ...
local events, fiber = require('internal.events'), require('fiber')

local VERSION = '2.11.0-0-roundhouse'

local info = {version = VERSION}
local status, is_configured_read_only, addresses, pid_file = 'unconfigured', true, {}, nil
local started, status_changed = fiber.clock(), fiber.cond()

local function is_read_only() return is_configured_read_only or not native.is_leader() end

local function ro_reason()
    if is_configured_read_only then return 'config' end
    return not native.is_leader() and 'election' or nil
end

local function election()
    local set = native.replication()
    local role = (set.role == 'leader' or set.role == 'candidate') and set.role or 'follower'
    local leader = role == 'leader' and 1 or set.role == 'replica' and set.leader and 2 or 0
    return {term = set.term or 1, role = role, state = role, is_ro = is_read_only(), leader = leader}
end

-- Each server calls itself 1, and numbers the others from 2.
local function replication()
    local set = native.replication()
    local members = {{id = 1, uuid = native.describe().instance, lsn = set.position}}
    local function link(peer, of, state)
        return {peer = peer, status = of.connected and 'follow' or 'disconnected', state = state,
                lag = tonumber(of.lag_us) / 1e6, lag_bytes = of.lag_bytes}
    end
    if set.role == 'replica' then
        members[2] = {id = 2, upstream = link(set.leader, set)}
        members[2].upstream.message = set.problem
    end
    for _, replica in ipairs(set.replicas or {}) do
        local id = #members + 1
        members[id] = {id = id, downstream = link(replica.replica, replica, replica.state)}
    end
    return members
end

local function position() return native.replication().position end

function info.publish()
    events.publish('box.status',
        {is_ro = is_read_only(), is_ro_cfg = is_configured_read_only, status = status})
    events.publish('box.election', election())
    status_changed:broadcast()
end

function info.set_status(new_status, read_only)
    status, is_configured_read_only = new_status, read_only
    info.publish()
    local uuid = native.describe().instance
    if uuid then
        events.publish('box.id', {id = 1, instance_uuid = uuid, replicaset_uuid = uuid})
    end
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
    replication = replication,
    lsn = position,
    signature = position,
    vclock = function() return position() and {position()} end,
    status = function() return status end,
    ro = is_read_only,
    ro_reason = ro_reason,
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
        while is_read_only() ~= read_only do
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
