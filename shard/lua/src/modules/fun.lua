-- luafun's API. An iterator is the triple (gen, param, state), where gen(param, state) returns the
-- next state and the values, or nil. No generator changes a state, so an iterator can be replayed.
local fun, methods = {}, {}

local iterator_mt = {
    __index = methods,
    __call = function(self, param, state) return self.gen(param, state) end,
    __tostring = function() return '<generator>' end,
}

local function wrap(gen, param, state)
    return setmetatable({gen = gen, param = param, state = state}, iterator_mt), param, state
end

local function nothing() end
local array_gen = ipairs({})

local function map_gen(map, key)
    local value
    key, value = next(map, key)
    return key, key, value
end

local function string_gen(text, at)
    if at < #text then return at + 1, text:sub(at + 1, at + 1) end
end

local function triple(source, param, state)
    local kind = type(source)
    if kind == 'function' then return source, param, state end
    if kind == 'string' then return string_gen, source, 0 end
    if kind ~= 'table' then error(('a value of type %s is not iterable'):format(kind), 3) end
    local metatable = getmetatable(source)
    if metatable == iterator_mt then return source.gen, source.param, source.state end
    local custom = type(metatable) == 'table' and (metatable.__ipairs or metatable.__pairs)
    if custom then return custom(source) end
    if #source > 0 then return array_gen, source, 0 end
    return map_gen, source, nil
end

fun.wrap = wrap
function fun.iter(...) return wrap(triple(...)) end
function methods:unwrap() return self.gen, self.param, self.state end

-- Publishes body(arguments..., gen, param, state) as a function and a method, under each name.
local function define(names, arguments, body)
    local as_function, as_method
    if arguments == 0 then
        as_function = function(...) return body(triple(...)) end
        as_method = function(it) return body(it.gen, it.param, it.state) end
    elseif arguments == 1 then
        as_function = function(a, ...) return body(a, triple(...)) end
        as_method = function(it, a) return body(a, it.gen, it.param, it.state) end
    else
        as_function = function(a, b, ...) return body(a, b, triple(...)) end
        as_method = function(it, a, b) return body(a, b, it.gen, it.param, it.state) end
    end
    for name in names:gmatch('%S+') do fun[name], methods[name] = as_function, as_method end
    return body
end

-- A state can be a null pointer, which equals nil and ends a loop in luafun too.
local function apply(action, state, ...)
    if state == nil then return nil end
    return state, action(...)
end

local function restate(outer, state, ...)
    if state == nil then return nil end
    return {outer, state}, ...
end

-- Generators

local function range_gen(param, value)
    local stop, step = param[1], param[2]
    value = value + step
    if step > 0 and value <= stop or step < 0 and value >= stop then return value, value end
end

function fun.range(start, stop, step)
    if stop == nil then
        if start == 0 then return wrap(nothing) end
        start, stop = start > 0 and 1 or -1, start
    end
    step = step or (start <= stop and 1 or -1)
    assert(type(start) == 'number' and type(stop) == 'number', 'a range is between numbers')
    assert(type(step) == 'number' and step ~= 0, 'the step must be a number other than zero')
    return wrap(range_gen, {stop, step}, start - step)
end

local function tabulate_gen(make, count) return count + 1, make(count) end
function fun.tabulate(make) return wrap(tabulate_gen, make, 0) end

function fun.duplicate(...)
    local values, count = {...}, select('#', ...)
    return fun.tabulate(function() return unpack(values, 1, count) end)
end
fun.replicate, fun.xrepeat = fun.duplicate, fun.duplicate
function fun.zeros() return fun.duplicate(0) end
function fun.ones() return fun.duplicate(1) end

function fun.rands(low, high)
    if low == nil then return fun.tabulate(function() return math.random() end) end
    if high == nil then low, high = 0, low end
    assert(low < high, 'the interval is empty')
    return fun.tabulate(function() return math.random(low, high - 1) end)
end

-- Slices

local function values_of(state, ...)
    if state == nil then return nil end
    return ...
end

local drop_n = define('drop_n', 1, function(count, gen, param, state)
    assert(count >= 0, 'the count must not be negative')
    for _ = 1, count do
        state = gen(param, state)
        if state == nil then return wrap(nothing) end
    end
    return wrap(gen, param, state)
end)

define('nth', 1, function(position, gen, param, state)
    assert(position > 0, 'positions start at 1')
    gen, param, state = drop_n(position - 1, gen, param, state)
    return values_of(gen(param, state))
end)

local function values_or_raise(state, ...)
    if state == nil then error('the iterator is empty', 2) end
    return ...
end
define('head car', 0, function(gen, param, state) return values_or_raise(gen(param, state)) end)
define('tail cdr', 0, function(...) return drop_n(1, ...) end)

local function take_n_gen(param, state)
    if state[1] > 0 then return restate(state[1] - 1, param[1](param[2], state[2])) end
end
local take_n = define('take_n', 1, function(count, gen, param, state)
    assert(count >= 0, 'the count must not be negative')
    return wrap(take_n_gen, {gen, param}, {count, state})
end)

local function if_passes(test, state, ...)
    if state ~= nil and test(...) then return state, ... end
end
local function take_while_gen(param, state)
    return if_passes(param[3], param[1](param[2], state))
end
local take_while = define('take_while', 1, function(test, gen, param, state)
    return wrap(take_while_gen, {gen, param, test}, state)
end)

local drop_while = define('drop_while', 1, function(test, gen, param, state)
    while true do
        local following, passes = apply(test, gen(param, state))
        if following == nil then return wrap(nothing) end
        if not passes then return wrap(gen, param, state) end
        state = following
    end
end)

local take = define('take', 1, function(limit, ...)
    return (type(limit) == 'number' and take_n or take_while)(limit, ...)
end)
local drop = define('drop', 1, function(limit, ...)
    return (type(limit) == 'number' and drop_n or drop_while)(limit, ...)
end)
define('split split_at span', 1, function(limit, ...) return take(limit, ...), drop(limit, ...) end)

-- Filters and transformations

local function first_passing(param, state, ...)
    if state == nil then return nil end
    if param[3](...) then return state, ... end
    return first_passing(param, param[1](param[2], state))
end
local function filter_gen(param, state) return first_passing(param, param[1](param[2], state)) end
local filter = define('filter remove_if', 1, function(test, gen, param, state)
    return wrap(filter_gen, {gen, param, test}, state)
end)

define('grep', 1, function(test, ...)
    if type(test) ~= 'string' then return filter(test, ...) end
    return filter(function(text) return string.find(text, test) end, ...)
end)

define('partition', 1, function(test, ...)
    return filter(test, ...), filter(function(...) return not test(...) end, ...)
end)

local function transform_gen(param, state) return apply(param[3], param[1](param[2], state)) end
define('map', 1, function(transform, gen, param, state)
    return wrap(transform_gen, {gen, param, transform}, state)
end)

local function numbered(number, state, ...) return restate(number + 1, state, number, ...) end
local function enumerate_gen(param, state)
    return numbered(state[1], param[1](param[2], state[2]))
end
local enumerate = define('enumerate', 0, function(gen, param, state)
    return wrap(enumerate_gen, {gen, param}, {1, state})
end)

local function intersperse_gen(param, state)
    if state[1] then return {false, state[2]}, param[3] end
    return restate(true, param[1](param[2], state[2]))
end
define('intersperse', 1, function(separator, gen, param, state)
    return wrap(intersperse_gen, {gen, param, separator}, {false, state})
end)

local indexes = define('indexes indices elem_indexes elem_indices', 1, function(wanted, ...)
    local found = enumerate(...):filter(function(_, value) return value == wanted end)
    return found:map(function(position) return position end)
end)
define('index index_of elem_index', 1, function(...) return indexes(...):nth(1) end)

-- Reductions

local each = define('each for_each foreach', 1, function(action, gen, param, state)
    repeat state = apply(action, gen(param, state)) until state == nil
end)

local function fold_step(combine, total, state, ...)
    if state == nil then return nil, total end
    return state, combine(total, ...)
end
local foldl = define('foldl reduce', 2, function(combine, total, gen, param, state)
    repeat state, total = fold_step(combine, total, gen(param, state)) until state == nil
    return total
end)

local operator = {len = function(a) return #a end, truth = function(a) return not not a end}
for name, expression in pairs({
    lt = 'a < b', le = 'a <= b', eq = 'a == b', ne = 'a ~= b', ge = 'a >= b', gt = 'a > b',
    add = 'a + b', sub = 'a - b', mul = 'a * b', div = 'a / b', truediv = 'a / b', mod = 'a % b',
    pow = 'a ^ b', neq = '-a', unm = '-a', concat = 'a .. b', length = '#a',
    land = 'a and b', lor = 'a or b', lnot = 'not a', floordiv = 'math.floor(a / b)',
    intdiv = '(math.modf(a / b))',
}) do
    operator[name] = loadstring('return function(a, b) return ' .. expression .. ' end', '=fun')()
end
fun.operator, fun.op, methods.operator, methods.op = operator, operator, operator, operator

define('length', 0, function(...) return foldl(function(count) return count + 1 end, 0, ...) end)
define('sum', 0, function(...) return foldl(operator.add, 0, ...) end)
define('product', 0, function(...) return foldl(operator.mul, 1, ...) end)
define('is_null', 0, function(gen, param, state) return gen(param, state) == nil end)

local any = define('any some', 1, function(test, gen, param, state)
    return filter_gen({gen, param, test}, state) ~= nil
end)
define('all every', 1, function(test, ...)
    return not any(function(...) return not test(...) end, ...)
end)

function fun.is_prefix_of(prefix, whole)
    local gen, param, state = triple(whole)
    return fun.all(function(wanted)
        local value
        state, value = gen(param, state)
        return state ~= nil and value == wanted
    end, prefix)
end
methods.is_prefix_of = fun.is_prefix_of

local best = define('min_by minimum_by max_by maximum_by', 1, function(choose, gen, param, state)
    local following, first = gen(param, state)
    if following == nil then error('the iterator is empty', 2) end
    return foldl(function(a, b) return choose(a, b) end, first, gen, param, following)
end)
define('min minimum', 0, function(...)
    return best(function(a, b) return b < a and b or a end, ...)
end)
define('max maximum', 0, function(...)
    return best(function(a, b) return b > a and b or a end, ...)
end)

define('totable', 0, function(gen, param, state)
    local array, count = {}, 0
    while true do
        local value
        state, value = gen(param, state)
        if state == nil then return array end
        if type(value) ~= 'nil' then
            count = count + 1
            array[count] = value
        end
    end
end)

define('tomap', 0, function(...)
    local map = {}
    each(function(key, value) map[key] = value end, ...)
    return map
end)

-- Compositions

-- The triples of several iterables. A last iterator may be followed by its own param and state.
local function triples(...)
    local count, all = select('#', ...), {}
    if count >= 3 then
        local last, param, state = select(count - 2, ...)
        if getmetatable(last) == iterator_mt and last.param == param and last.state == state then
            count = count - 2
        end
    end
    for at = 1, count do all[at] = {triple((select(at, ...)))} end
    return all
end

local function zip_gen(sources, states)
    local following, values = {}, {}
    for at, source in ipairs(sources) do
        following[at], values[at] = source[1](source[2], states[at])
        if following[at] == nil then return nil end
    end
    return following, unpack(values, 1, #sources)
end

function fun.zip(...)
    local sources, states = triples(...), {}
    for at, source in ipairs(sources) do states[at] = source[3] end
    return wrap(#sources > 0 and zip_gen or nothing, sources, states)
end

local function chain_step(sources, at, state, ...)
    if state ~= nil then return {at, state}, ... end
    local source = sources[at + 1]
    if source then return chain_step(sources, at + 1, source[1](source[2], source[3])) end
end

local function chain_gen(sources, state)
    local source = sources[state[1]]
    if not source then return chain_step(sources, 0) end
    return chain_step(sources, state[1], source[1](source[2], state[2]))
end

function fun.chain(...) return wrap(chain_gen, triples(...), {0}) end
methods.zip, methods.chain = fun.zip, fun.chain

local function or_restart(param, state, ...)
    if state == nil then return param[1](param[2], param[3]) end
    return state, ...
end
local function cycle_gen(param, state) return or_restart(param, param[1](param[2], state)) end
define('cycle', 0, function(gen, param, state)
    return wrap(cycle_gen, {gen, param, state}, state)
end)

-- Calling the module makes its functions global.
return setmetatable(fun, {__call = function(_, override)
    for name, value in pairs(fun) do
        if override or rawget(_G, name) == nil then rawset(_G, name, value) end
    end
end})
