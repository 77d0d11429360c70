-- Makes two spaces, and a function that does all the work on them with its owner's rights.
local name, commits_kept, commits_per_page, rows_per_page = ...

for suffix, key in pairs { _rows = 'string', _journal = 'unsigned' } do
    local space = box.schema.space.create(name .. suffix, { core = 0, if_not_exists = true })
    space:create_index('key', { parts = { 1, key }, if_not_exists = true })
end

local body = [[
function(number, tag, new_tag, record, puts, deletions)
    -- A replica may be behind.
    if box.info.ro then box.error(box.error.READONLY) end
    local rows, journal = box.space['%s_rows'], box.space['%s_journal']
    if type(number) == 'string' then
        return rows:select({ number }, { iterator = 'GT', limit = %d })
    end
    local newest = journal.index[0]:max() or { 0, '' }
    if not record or newest[1] ~= number or newest[2] ~= tag then
        return newest[1], newest[2], journal:select({ number }, { iterator = 'GT', limit = %d })
    end
    box.atomic(function()
        for _, key in ipairs(deletions) do rows:delete { key } end
        for _, row in ipairs(puts) do rows:replace(row) end
        if number >= %d then journal:delete { number + 1 - %d } end
        journal:insert { number + 1, new_tag, record }
    end)
end]]
body = body:format(name, name, rows_per_page, commits_per_page, commits_kept, commits_kept)
box.schema.func.create(name, { body = body, setuid = true, if_not_exists = true })
