-- The peer, tuned for pipelined load. It announces itself in the words that Roundhouse uses.
local wal_mode, memory_bytes, primary = arg[1], tonumber(arg[2]), arg[3]
local password = os.getenv('ROUNDHOUSE_ADMIN_PASSWORD')
box.cfg{
    replication = primary and 'admin:' .. password .. '@' .. primary,
    read_only = primary ~= nil,
    listen = '127.0.0.1:0',
    work_dir = 'data',
    wal_mode = wal_mode,
    memtx_memory = memory_bytes,
    readahead = 65536,
    net_msg_max = 16384,
    checkpoint_interval = 0,
    log_level = 3,
    feedback_enabled = false,
}
box.once('password', box.schema.user.passwd, 'admin', password)
io.stdout:write('listening iproto ', box.info.listen, '\nready\n')
io.stdout:flush()
