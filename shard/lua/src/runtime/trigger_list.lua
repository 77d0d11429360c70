local edit = require('internal.edit_triggers')

-- Returns a function that changes or lists triggers as `on_connect(new, old)` does, and one that
-- runs them, newest first. `on_added` is optional.
return function(on_added)
    local triggers = {}

    local function change(new, old)
        if new == nil and old == nil then return {unpack(triggers)} end
        triggers = edit(triggers, new, old)
        if on_added then on_added() end
        return new
    end

    return change, function(...)
        for _, trigger in ipairs(triggers) do trigger(...) end
    end
end
