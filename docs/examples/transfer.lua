-- Accounts, and transfers that neither create nor lose money.
box.cfg{}

local accounts = box.schema.space.create('accounts', {if_not_exists = true})
accounts:format({{'name', 'string'}, {'balance', 'unsigned'}})
accounts:create_index('primary', {parts = {'name'}, if_not_exists = true})

local function add(name, amount)
    local account = accounts:get(name)
    if account == nil then error(('there is no account %s'):format(name), 0) end
    if account.balance + amount < 0 then error(('%s has too little'):format(name), 0) end
    return accounts:update(name, {{'+', 2, amount}}).balance
end

function account_open(name, balance)
    return accounts:insert({name, balance})
end

-- Returns both new balances. An error in the credit takes the debit back.
function transfer(from, to, amount)
    if type(amount) ~= 'number' or amount <= 0 or amount % 1 ~= 0 then
        error('the amount must be a whole number above 0', 0)
    end
    if from == to then error('the accounts must differ', 0) end
    return box.atomic(function() return add(from, -amount), add(to, amount) end)
end

-- The loop never yields, so it sees no transfer halfway.
function accounts_total()
    local total = 0
    for _, account in accounts:pairs() do total = total + account.balance end
    return total
end
