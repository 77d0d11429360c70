-- The options of box.cfg, and what each may be.

local function words(text) return text:gmatch('%S+') end

local function number_from(least, most)
    return function(value)
        if type(value) ~= 'number' or not (value >= least and value <= (most or math.huge)) then
            return most and ('must be a number from %d to %d'):format(least, most)
                or ('must be a number, not below %g'):format(least)
        end
    end
end

local function of_type(wanted)
    return function(value) return type(value) ~= wanted and 'must be a ' .. wanted or nil end
end

local function one_of(text)
    return function(value)
        for word in words(text) do
            if tostring(value) == word then return nil end
        end
        return 'must be one of: ' .. text
    end
end

-- `check` says what is wrong with a value. One that `is_static` is fixed by the first box.cfg.
local options = {
    listen = {},
    read_only = {check = of_type('boolean'), default = false},
    memtx_memory = {check = number_from(1)},
    memtx_max_tuple_size = {check = number_from(1, 256 * 2 ^ 20), is_static = true},
    memtx_use_mvcc_engine = {check = of_type('boolean'), default = false, is_static = true},
    wal_mode = {check = one_of('fsync write none'), is_static = true},
    checkpoint_interval = {check = number_from(0)},
    txn_timeout = {check = number_from(0.001), default = 60},
    lua_time_limit = {check = number_from(0)},
    lua_memory = {check = number_from(0)},
    log_level = {
        check = one_of('0 1 2 3 4 5 6 7 fatal syserror error crit warn info verbose debug'),
        default = 5,
    },
}

for name in words('work_dir memtx_dir wal_dir log pid_file') do
    options[name] = {check = of_type('string'), is_static = true}
end
options.wal_dir.default = '.'

for name in words([[
    checkpoint_count checkpoint_wal_threshold coredump custom_proc_title election_fencing_mode
    election_timeout feedback_crashinfo feedback_enabled feedback_host feedback_interval
    feedback_metrics_collect_interval feedback_metrics_limit feedback_send_metrics
    io_collect_interval iproto_threads log_nonblock memtx_allocator memtx_min_tuple_size metrics
    net_msg_max readahead replication_connect_quorum replication_connect_timeout
    replication_skip_conflict replication_sync_lag replication_sync_timeout
    replication_synchro_quorum replication_synchro_timeout replication_threads replication_timeout
    rows_per_wal slab_alloc_factor slab_alloc_granularity snap_io_rate_limit sql_cache_size
    strip_core too_long_threshold txn_isolation vinyl_bloom_fpr vinyl_cache vinyl_defer_deletes
    vinyl_dir vinyl_max_tuple_size vinyl_memory vinyl_page_size vinyl_range_size vinyl_read_threads
    vinyl_run_count_per_level vinyl_run_size_ratio vinyl_timeout vinyl_write_threads
    wal_cleanup_delay wal_dir_rescan_delay wal_max_size wal_queue_max_size worker_pool_threads
    bootstrap_strategy
]]) do
    options[name] = {has_no_effect = true}
end

-- These are refused unless they ask for what is so anyway.
local function unsupported(default)
    return {default = default, check = function(value)
        local is_empty = value == '' or type(value) == 'table' and next(value) == nil
        if value ~= default and not is_empty then return 'is not supported' end
    end}
end

for name in words([[
    replication replication_source username instance_uuid replicaset_uuid log_modules
]]) do
    options[name] = unsupported(nil)
end
for name in words('background hot_standby force_recovery replication_anon') do
    options[name] = unsupported(false)
end
options.election_mode, options.log_format = unsupported('off'), unsupported('plain')
options.auth_type = unsupported('chap-sha1')

return options
