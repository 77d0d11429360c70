-- The objects in box.space, box.sequence and box.func. Each stays the same table until it is
-- dropped, and is found by its name and by its id.
local native = ...
local ffi = require('ffi')

local version = ffi.cast('int (*)(void)', native.version)

local function by_name_only(objects)
    local named = {}
    for key, object in pairs(objects) do
        if type(key) == 'string' then named[key] = object end
    end
    return named
end

local catalog = {}
for _, kind in ipairs({'space', 'sequence', 'func'}) do
    catalog[kind] = setmetatable({}, {__serialize = by_name_only})
end
-- Each holds the methods of its objects, and is their metatable.
for _, kind in ipairs({'space_mt', 'index_mt', 'sequence_mt', 'func_mt'}) do
    local methods = {}
    methods.__index, catalog[kind] = methods, methods
end

local function forget(objects, object)
    objects[object.id] = nil
    if objects[object.name] == object then objects[object.name] = nil end
end

local function update(objects, fields, methods)
    local object = objects[fields.id]
    if object then forget(objects, object) else object = setmetatable({}, methods) end
    for name, value in pairs(fields) do object[name] = value end
    objects[object.id], objects[object.name] = object, object
    return object
end

-- Makes `objects` hold what `list` describes, and no more.
local function update_all(objects, list, methods)
    local kept = {}
    for _, fields in ipairs(list) do kept[update(objects, fields, methods)] = true end
    for key, object in pairs(objects) do
        if not kept[object] then objects[key] = nil end
    end
end

local function update_space(fields)
    local indexes = fields.indexes
    fields.indexes, fields.is_local, fields.is_sync = nil, false, false
    local space = update(catalog.space, fields, catalog.space_mt)
    space.index = space.index or {}
    space.expires = fields.expires
    local primary = space.index[0]
    if primary then primary.sequence_id, primary.sequence_fieldno = nil, nil end
    update_all(space.index, indexes, catalog.index_mt)
end

local function sequence_fields(row)
    local id, uid, name, step, min, max, start, cache, cycle = row:unpack()
    return {
        id = id, uid = uid, name = name, step = step, min = min, max = max, start = start,
        cache = cache, cycle = cycle,
    }
end

local function function_fields(row)
    return {
        id = row[1], uid = row[2], name = row[3], setuid = row[4] == 1, language = row[5],
        body = row[6] ~= '' and row[6] or nil,
    }
end

local function describe_each(rows, describe)
    for at, row in ipairs(rows) do rows[at] = describe(row) end
    return rows
end

local known_version

function catalog.refresh()
    local current = version()
    if current == known_version then return end
    local gone, changed, sequences, functions = native.news()
    known_version = current
    for _, id in ipairs(gone) do forget(catalog.space, catalog.space[id]) end
    for _, fields in ipairs(changed) do update_space(fields) end
    update_all(catalog.sequence, describe_each(sequences, sequence_fields), catalog.sequence_mt)
    update_all(catalog.func, describe_each(functions, function_fields), catalog.func_mt)
end

return catalog
