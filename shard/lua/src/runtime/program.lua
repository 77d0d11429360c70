-- The main fiber. A program is a table of:
--   defaults, fixed   values of box.cfg's options, and the names of those that it cannot change
--   steps             pairs of a kind, from the table below, and its argument
--   arguments         the command line from the binary's name on
--   script_at         how many arguments come before the script's name
local cfg, info = require('internal.cfg'), require('internal.info')
local events = require('internal.events')

local NEED_THE_STORE = {
    space = true, schema = true, sequence = true, func = true, once = true, execute = true,
    begin = true, commit = true, rollback = true, atomic = true,
}

local function run_chunk(chunk, problem)
    if not chunk then error(problem, 0) end
    chunk(unpack(arg))
end

local steps = {
    eval = function(text) run_chunk(loadstring(text, '=(command line)')) end,
    require = function(name) _G[name] = require(name) end,
    file = function(path) run_chunk(loadfile(path)) end,
    stdin = function() run_chunk(loadfile()) end,
    console = function()
        require('console').start()
        os.exit(0)
    end,
    open = function() cfg.configure() end,
}

local function run(program)
    _TARANTOOL, arg = info.version, {}
    for at, argument in ipairs(program.arguments) do arg[at - 1 - program.script_at] = argument end
    package.loaded.tarantool = {
        version = info.version,
        package = 'Tarantool',
        build = {target = jit.os .. '-' .. jit.arch, mod_format = 'so'},
        pid = function() return box.info.pid end,
        uptime = function() return box.info.uptime end,
    }
    box.session = require('internal.session').public
    box.watch, box.broadcast = events.watch, events.broadcast
    info.install()
    cfg.install(program.defaults, program.fixed)
    setmetatable(box, {__index = function(_, name)
        if NEED_THE_STORE[name] then error('Please call box.cfg{} first', 2) end
    end})
    require('fiber').name('main')
    for _, step in ipairs(program.steps) do steps[step[1]](step[2]) end
end

return {run = run}
