-- Each user has a feed of the newest items, newest first, and a count of the unread ones.
box.cfg{}

local KEPT = 10

local feeds = box.schema.space.create('feeds', {if_not_exists = true})
feeds:format({{'user', 'unsigned'}})
feeds:create_index('primary', {type = 'hash', if_not_exists = true})

local unread = box.schema.space.create('unread', {if_not_exists = true})
unread:format({{'user', 'unsigned'}, {'count', 'unsigned'}})
unread:create_index('primary', {type = 'hash', if_not_exists = true})

local function push(user, item)
    local old = feeds:get(user)
    local feed = feeds:replace(old and {user, item, old:unpack(2, KEPT)} or {user, item})
    local counter = unread:update(user, {{'+', 2, 1}}) or unread:insert({user, 1})
    return feed, counter.count
end

-- Returns the feed and the unread count. Either both change or neither does.
function notify_push(user, item)
    return box.atomic(push, user, item)
end

-- Returns the items and how many came since the last read.
function notify_read(user)
    local feed, counter = feeds:get(user), unread:delete(user)
    return feed and {feed:unpack(2)} or {}, counter and counter.count or 0
end
