-- Returns a list of triggers with `new` first, or in place of `old`. It is a copy, since the list
-- may be running.
return function(triggers, new, old)
    if new ~= nil and type(new) ~= 'function' then error('a trigger must be a function', 3) end
    local changed, at = {unpack(triggers)}, 1
    if old ~= nil then
        while changed[at] and changed[at] ~= old do at = at + 1 end
        if not changed[at] then error('there is no such trigger', 3) end
        table.remove(changed, at)
    end
    if new ~= nil then table.insert(changed, at, new) end
    return changed
end
