-- Sessions that expire. Reads ignore an expired one at once, and a fiber deletes it later.
local clock = require('clock')
local digest = require('digest')
local fiber = require('fiber')
local log = require('log')

box.cfg{}

local SWEEP_SECONDS, SWEEP_BATCH = 1, 1000

local sessions = box.schema.space.create('sessions', {if_not_exists = true})
sessions:format({{'token', 'string'}, {'expires', 'number'}, {'data', 'any'}})
sessions:create_index('primary', {type = 'hash', parts = {'token'}, if_not_exists = true})
sessions:create_index('expires', {parts = {'expires'}, unique = false, if_not_exists = true})

function session_open(data, seconds)
    local token = string.hex(digest.urandom(16))
    sessions:insert({token, clock.time() + seconds, data})
    return token
end

function session_get(token)
    local session = sessions:get(token)
    if session == nil or session.expires <= clock.time() then return nil end
    return session.data
end

function session_close(token)
    return sessions:delete(token) ~= nil
end

local function delete_expired()
    local options = {iterator = 'LE', limit = SWEEP_BATCH}
    local expired = sessions.index.expires:select(clock.time(), options)
    for _, session in ipairs(expired) do sessions:delete(session.token) end
    return #expired
end

-- Requests run while a batch commits. A failure, such as a full disk, must not end the fiber.
fiber.create(function()
    while true do
        local ok, result = pcall(box.atomic, delete_expired)
        if not ok then log.error('cannot delete expired sessions: %s', tostring(result)) end
        if not ok or result < SWEEP_BATCH then fiber.sleep(SWEEP_SECONDS) end
    end
end)
