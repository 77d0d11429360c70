-- One tuple per user: the user's id, then the newest items, newest first.
box.cfg{}

local KEPT = 10

local fifo = box.schema.space.create('fifo', {if_not_exists = true})
fifo:format({{'user', 'unsigned'}})
fifo:create_index('primary', {type = 'hash', if_not_exists = true})

-- Nothing yields between the read and the write, so no push is lost.
function fifo_push(user, item)
    local old = fifo:get(user)
    if old == nil then return fifo:insert({user, item}) end
    return fifo:replace({user, item, old:unpack(2, KEPT)})
end

function fifo_items(user)
    local tuple = fifo:get(user)
    return tuple and {tuple:unpack(2)} or {}
end
