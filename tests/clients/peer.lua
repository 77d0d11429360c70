-- Tarantool as the oracle. It announces itself as `roundhouse serve` does.
box.cfg{listen = arg[1], feedback_enabled = false, log_level = 1}
box.schema.user.passwd('admin', os.getenv('ROUNDHOUSE_ADMIN_PASSWORD'))
if arg[2] then dofile(arg[2]) end
io.stdout:write('listening iproto ', box.info.listen, '\nready\n')
io.stdout:flush()
