-- box.schema.user and box.schema.role.
local digest = require('digest')
local catalog = require('internal.box.catalog')
local changes = require('internal.box.changes')
local check = require('internal.box.check')

local spaces, exclusive, step = catalog.space, changes.exclusive, changes.step
local ADMIN, PUBLIC, FIRST_USER = 1, 2, 32

-- In the order of their bits.
local RIGHTS = ('read write execute session usage create drop alter reference trigger insert '
    .. 'update delete'):split()

local function bits_of(words)
    if type(words) ~= 'string' then return tonumber(words) or 0 end
    local bits = 0
    for at, right in ipairs(RIGHTS) do
        if words:lower():find(right) then bits = bits + 2 ^ (at - 1) end
    end
    return bits
end

local function words_of(bits)
    local words = {}
    for at, right in ipairs(RIGHTS) do
        if bit.band(bits, 2 ^ (at - 1)) ~= 0 then table.insert(words, right) end
    end
    return table.concat(words, ',')
end

local function kind(view, missing, title, rights)
    return {view = view, missing = missing, title = title, rights = rights}
end

local KINDS = {
    universe = {rights = -1},
    space = kind('_vspace', 'NO_SUCH_SPACE', 'Space', bit.bnot(bits_of('session'))),
    sequence = kind('_vsequence', 'NO_SUCH_SEQUENCE', 'Sequence',
        bits_of('read write usage create alter drop')),
    ['function'] = kind('_vfunc', 'NO_SUCH_FUNCTION', 'Function',
        bits_of('execute usage create drop')),
    role = kind('_vuser', 'NO_SUCH_ROLE', 'Role', bits_of('execute usage create drop')),
    user = kind('_vuser', 'NO_SUCH_USER', 'User', bits_of('create alter drop')),
}

local function find(kind_name, name)
    local view = KINDS[kind_name].view
    local row = changes.find(view, name)
    return row and (view ~= '_vuser' or row.type == kind_name) and row or nil
end

local function existing(kind_name, name)
    local known = KINDS[kind_name]
    return check.exists(find(kind_name, name), known.missing, known.title, name)
end

-- Returns the key of the row of _priv that a grant or a revoke concerns, and the rights.
local function target(grantee, rights, kind_name, object)
    if kind_name == nil and object == nil then
        rights, kind_name, object = 'execute', 'role', rights
    end
    local known, bits = KINDS[kind_name], bits_of(rights)
    if not known then
        check.fail('UNKNOWN_SCHEMA_OBJECT', "Rights cannot be granted on a '%s'", kind_name)
    end
    if bits == 0 or bit.band(bits, bit.bnot(known.rights)) ~= 0 then
        check.fail('UNSUPPORTED_PRIV', "A %s has no right '%s'", kind_name, rights)
    end
    if grantee.type == 'role' and bit.band(bits, bits_of('session usage')) ~= 0 then
        check.fail('GRANT', 'Only a user can hold session and usage')
    end
    local id = not known.view and 0 or (object == nil or object == '') and ''
        or existing(kind_name, object).id
    return {grantee.id, kind_name, id}, bits
end

local function refuse_no_change(code, template, grantee, key, bits)
    local is_membership = key[2] == 'role' and key[3] ~= '' and bits == bits_of('execute')
    local what = is_membership and 'that role' or ('%s on that %s'):format(words_of(bits), key[2])
    check.fail((is_membership and 'ROLE_' or 'PRIV_') .. code, template, grantee.name, what)
end

local function grant_step(grantor, key, old, bits)
    -- Lua's bit operations are signed.
    bits = bits % 2 ^ 32
    return step('_priv', old, bits ~= 0 and {grantor, key[1], key[2], key[3], bits} or nil)
end

local function grant(grantee, rights, kind_name, object, options)
    local key, bits = target(grantee, rights, kind_name, object)
    local old = spaces._vpriv:get(key)
    local held = old and old.privilege or 0
    options = options or {}
    if bit.band(bits, bit.bnot(held)) ~= 0 then
        changes.apply(grant_step(changes.user_id(options.grantor), key, old, bit.bor(held, bits)))
    elseif not options.if_not_exists then
        refuse_no_change('GRANTED', "'%s' already has %s", grantee, key, bits)
    end
end

local function revoke(grantee, rights, kind_name, object, options)
    local key, bits = target(grantee, rights, kind_name, object)
    local old = spaces._vpriv:get(key)
    if old and bit.band(old.privilege, bits) ~= 0 then
        changes.apply(grant_step(old.grantor, key, old, bit.band(old.privilege, bit.bnot(bits))))
    elseif not (options and options.if_exists) then
        refuse_no_change('NOT_GRANTED', "'%s' does not have %s", grantee, key, bits)
    end
end

local function info(holder)
    local list = {}
    for _, row in spaces._vpriv:pairs(holder.id) do
        local kind_name, id = row.object_type, row.object_id
        local name = (kind_name == 'universe' or id == '') and '' or existing(kind_name, id).name
        table.insert(list, {words_of(row.privilege), kind_name, name})
    end
    return list
end

local function drop_with_grants(row)
    local held = {}
    for _, given in spaces._priv:pairs(row.id) do
        if given.object_type ~= row.type or given.object_id ~= row.id then
            table.insert(held, step('_priv', given)[1])
        end
    end
    changes.apply(changes.revoke_all(row.id, row.type), held, step('_user', row))
end

local function drop(row)
    if row.id < FIRST_USER or row.id == box.session.uid() or row.id == changes.user() then
        check.fail('DROP_USER', "'%s' is built in, or is this session's user", row.name)
    end
    -- This checks the caller's right, before anything that the user owns is lost.
    local dropped, failure = pcall(changes.apply, step('_user', row))
    if dropped then return end
    if failure.code ~= box.error.DROP_USER then error(failure) end
    for _, owned in ipairs({'space', 'func', 'sequence'}) do
        for _, object in spaces['_v' .. owned].index.owner:pairs(row.id) do
            box.schema[owned].drop(object.id)
        end
    end
    box.session.su(ADMIN, drop_with_grants, row)
end

local function api_for(kind_name)
    local api, known = {}, KINDS[kind_name]
    function api.exists(name) return find(kind_name, name) ~= nil end
    function api.info(name) return info(existing(kind_name, name or changes.user())) end
    api.grant = exclusive(function(name, ...) grant(existing(kind_name, name), ...) end)
    api.revoke = exclusive(function(name, ...) revoke(existing(kind_name, name), ...) end)
    api.drop = exclusive(function(name, options)
        local row = find(kind_name, name)
        if check.droppable(row, options, known.missing, known.title, name) then drop(row) end
    end)
    return api
end

local user, role = api_for('user'), api_for('role')

function user.password(text)
    return digest.base64_encode(digest.sha1(digest.sha1(check.kind(text, 'a password', 'string'))))
end

local function logins(password)
    return changes.map({['chap-sha1'] = password and user.password(password)})
end

-- Returns the step that makes the row, and its id, unless the name is taken.
local function creation(kind_name, name, options, code)
    check.kind(name, 'a name', 'string')
    local taken = find('user', name) or find('role', name)
    if check.is_taken(taken, options, code, KINDS[kind_name].title, name) then return nil end
    local id = changes.next_id('_user')
    local row = {id, changes.user(), name, kind_name, logins(options.password), {}, os.time()}
    return step('_user', nil, row), id
end

user.create = exclusive(function(name, options)
    options = check.options(options, {password = 'string', if_not_exists = 'boolean'})
    local row, id = creation('user', name, options, 'USER_EXISTS')
    if not row then return end
    changes.apply(row,
        grant_step(changes.user(), {id, 'role', PUBLIC}, nil, bits_of('execute')),
        grant_step(changes.user(), {id, 'user', id}, nil, bits_of('alter')))
    box.session.su(ADMIN, user.enable, id)
end)

role.create = exclusive(function(name, options)
    options = check.options(options, {if_not_exists = 'boolean'})
    changes.apply(creation('role', name, options, 'ROLE_EXISTS') or {})
end)

local function set_password(name, password)
    spaces._user:update(existing('user', name).id, {{'=', 5, logins(password)}})
end

-- With one argument, it sets the password of the session's own user.
function user.passwd(name, password)
    if password ~= nil then return set_password(name, password) end
    if name == nil then check.fail('PROC_LUA', 'box.schema.user.passwd needs a password') end
    box.session.su(ADMIN, set_password, box.session.uid(), name)
end

function user.enable(name)
    user.grant(name, 'session,usage', 'universe', nil, {if_not_exists = true})
end

function user.disable(name)
    user.revoke(name, 'session,usage', 'universe', nil, {if_exists = true})
end

return {user = user, role = role}
