-- Where `require` looks: in the search root, in `.rocks` there and above, then along package.path.
local ffi = require('ffi')

ffi.cdef('char *roundhouse_getcwd(char *, size_t) asm("getcwd");')

local root

local function working_directory()
    local buffer = ffi.new('char[4096]')
    return ffi.C.roundhouse_getcwd(buffer, 4096) ~= nil and ffi.string(buffer) or '.'
end

function package.searchroot()
    return root or working_directory()
end

-- With no argument the root is the caller's folder. With box.NULL it is the working directory.
function package.setsearchroot(path)
    if type(path) == 'nil' then
        path = debug.getinfo(2, 'S').source:match('^@(.*)/') or '.'
    elseif path == nil then
        root = nil
        return
    elseif type(path) ~= 'string' then
        error('the search root must be a string', 2)
    end
    root = require('fio').abspath(path)
end

local function nearby(patterns, rocks)
    local folder = package.searchroot():gsub('/$', '')
    local templates = {}
    local function add(prefix)
        for _, pattern in ipairs(patterns) do templates[#templates + 1] = prefix .. pattern end
    end
    add(folder .. '/')
    while folder do
        add(folder .. rocks)
        folder = folder:match('^(.*)/')
    end
    return table.concat(templates, ';')
end

local function lua_nearby() return nearby({'?.lua', '?/init.lua'}, '/.rocks/share/tarantool/') end
local function c_nearby() return nearby({'?.so'}, '/.rocks/lib/tarantool/') end

function package.search(name)
    local templates = table.concat({lua_nearby(), c_nearby(), package.path, package.cpath}, ';')
    return name and (package.searchpath(name, templates))
end

local function loader(templates, load)
    return function(name)
        local file, tried = package.searchpath(name, templates())
        if not file then return tried end
        local chunk, problem = load(file, name)
        return chunk or
            error(("cannot load module '%s' from %s: %s"):format(name, file, problem), 0)
    end
end

table.insert(package.loaders, 2, loader(lua_nearby, function(file) return loadfile(file) end))
table.insert(package.loaders, 3, loader(c_nearby, function(file, name)
    return package.loadlib(file, 'luaopen_' .. name:gsub('^.-%-', ''):gsub('%.', '_'))
end))

-- As in Lua, `;;` in the variable stands for the default.
local function search_path(variable, kind, patterns)
    local home, templates = os.getenv('HOME'), {}
    local folders = {'/usr/local/%s/tarantool', '/usr/%s/tarantool', '/usr/local/%s/lua/5.1',
                     '/usr/%s/lua/5.1'}
    if home then table.insert(folders, 1, home:gsub('%%', '%%%%') .. '/.luarocks/%s/lua/5.1') end
    for _, folder in ipairs(folders) do
        for _, pattern in ipairs(patterns) do
            templates[#templates + 1] = folder:format(kind) .. pattern
        end
    end
    local default = ';' .. table.concat(templates, ';') .. ';'
    return ((os.getenv(variable) or ';;'):gsub(';;', function() return default end):gsub('^;', ''))
end

package.path = search_path('LUA_PATH', 'share', {'/?.lua', '/?/init.lua'})
package.cpath = search_path('LUA_CPATH', 'lib', {'/?.so'})
