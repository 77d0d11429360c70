-- Returns a function that changes or lists triggers as `on_connect(new, old)` does, and one that
-- runs them, newest first. `on_added` is optional.
return function(on_added)
    local triggers = {}

    local function change(new, old)
        if new == nil and old == nil then return {unpack(triggers)} end
        if new ~= nil and type(new) ~= 'function' then error('a trigger must be a function', 2) end
        -- A new list, since the old one may be running.
        local changed, at = {unpack(triggers)}, 1
        if old ~= nil then
            while changed[at] and changed[at] ~= old do at = at + 1 end
            if not changed[at] then error('there is no such trigger', 2) end
            table.remove(changed, at)
        end
        if new ~= nil then table.insert(changed, at, new) end
        triggers = changed
        if on_added then on_added() end
        return new
    end

    return change, function(...)
        for _, trigger in ipairs(triggers) do trigger(...) end
    end
end
