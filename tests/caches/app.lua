-- Spaces as a program of 2011 numbered them, and a procedure for its clients.
box.cfg{}
box.once('schema', function()
    local users = box.schema.space.create('users', {id = 0, format = {
        {'id', 'unsigned'}, {'email', 'string'}, {'visits', 'unsigned'},
        {'quota', 'unsigned', legacy_bytes = 8}, {'balance', 'integer'},
    }})
    users:create_index('id', {type = 'hash'})
    users:create_index('email', {parts = {'email'}})
    users:create_index('visits', {parts = {'visits', 'email'}, unique = false})
    local plain = box.schema.space.create('plain', {id = 1})
    plain:create_index('id', {parts = {1, 'unsigned'}})
    box.schema.space.create('secret', {id = 2}):create_index('id')

    box.schema.user.create('old')
    box.schema.user.grant('old', 'read,write', 'space', 'users')
    box.schema.user.grant('old', 'read,write', 'space', 'plain')
    box.schema.func.create('visit')
    box.schema.user.grant('old', 'execute', 'function', 'visit')
end)

function visit(email, count)
    return box.space.users.index.email:update(email, {{'+', 'visits', tonumber(count)}})
end
