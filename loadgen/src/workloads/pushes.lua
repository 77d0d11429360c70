-- Prepares and audits the spaces of an example program.

-- The program keeps a space and an index that it finds, so they can be chosen here.
function bench_create(name, index_kind, core)
    local space = box.schema.space.create(name, {core = tonumber(core)})
    space:create_index('primary', {type = index_kind})
end

-- Gives each user a full list and nothing unread, so that every push does the same work.
function bench_fill(spaces, first, last, kept, versions)
    local lists, counts = box.space[spaces[1]], spaces[2] and box.space[spaces[2]]
    box.begin()
    for user = first, last do
        local list = {user}
        for version = 1, kept do list[1 + version] = user * versions + version end
        lists:insert(list)
        if counts then counts:insert({user, 0}) end
    end
    box.commit()
end

function bench_sum(counts)
    local sum = 0
    for _, counter in box.space[counts]:pairs() do sum = sum + counter[2] end
    return sum
end
