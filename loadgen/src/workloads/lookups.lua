-- Reads of the benchmark's table from Lua, and names for its fields, which SQL needs.
local space = box.space[...]
space:format({{'ID', 'unsigned'}, {'STAMP', 'unsigned'}, {'WORDS', 'string'}})
space:rename('BENCH')

function bench_get(key)
    return space:get(key)
end

function bench_loop(gets, first, last, seed)
    math.randomseed(seed)
    local found, random = 0, math.random
    for _ = 1, gets do
        if space:get(random(first, last)) ~= nil then found = found + 1 end
    end
    return found
end
