-- Run by EVAL on both servers of the Lua differential test. It defines the functions that it calls.
local reads = {}

function reads.count(index, key, options) return {index:count(key, options)} end
function reads.get(index, key) return index:get(key) end
function reads.min(index, key) return index:min(key) end
function reads.max(index, key) return index:max(key) end

function reads.pairs(index, key, options)
    return unpack(index:pairs(key, options):drop_n(options.offset):take_n(options.limit):totable())
end

function reads.select(index, key, options) return unpack(index:select(key, options)) end

local function index_of(space, id)
    return space.index[id] or box.error({code = box.error.NO_SUCH_INDEX_ID})
end

-- Returns tuples and no nil, as a request would.
local function without_nil(first, ...)
    if first ~= nil then return first, ... end
end

function data(method, space_id, index_id, ...)
    local space = box.space[space_id] or box.error({code = box.error.NO_SUCH_SPACE})
    local target = index_id == nil and space or index_of(space, index_id)
    return without_nil((reads[method] or target[method])(target, ...))
end

-- Each step is the arguments of `data`, or 'savepoint' or 'undo'. Returns what each one gave.
function transaction(steps, commits)
    local outcomes, savepoints = {}, {}
    box.begin()
    for _, step in ipairs(steps) do
        if step == 'savepoint' then
            table.insert(savepoints, box.savepoint())
        elseif step == 'undo' then
            if #savepoints > 0 then box.rollback_to_savepoint(table.remove(savepoints)) end
        else
            local outcome = {pcall(data, unpack(step))}
            table.insert(outcomes, {outcome[1] and 0 or outcome[2].code})
            for at = 2, outcome[1] and #outcome or 0 do table.insert(outcomes, outcome[at]) end
        end
    end
    if commits then box.commit() else box.rollback() end
    return unpack(outcomes)
end

local function describe(index)
    return {index.id, index.name, index.type, index.unique, index.parts}
end

function put_index(space_id, id, name, options)
    local space = box.space[space_id]
    for _, part in ipairs(options.parts) do part.field = part.field + 1 end
    if space.index[id] then
        space.index[id]:alter(options)
    else
        options.id = id
        space:create_index(name, options)
    end
    return describe(space.index[name])
end

function drop_index(space_id, id)
    local index = box.space[space_id].index[id]
    if index then index:drop() end
    return {box.space[space_id].index[id] == nil}
end

function alter_space(space_id, field_count, format)
    local space = box.space[space_id]
    if space.field_count == field_count then
        space:format(format)
    else
        box.space._space:update(space_id, {{'=', 5, field_count}, {'=', 7, format}})
    end
    return {space.field_count, space:format()}
end
