package.setsearchroot()
require('support')(function(is, raises)
    local ffi, json, msgpack, yaml = require('ffi'), require('json'), require('msgpack'), require('yaml')
    local function hinted(value, hint) return setmetatable(value, {__serialize = hint}) end
    local function hex(value) return msgpack.encode(value):hex() end

    is({hex(1), hex(-1), hex(1.5), hex(2 ^ 63), hex(1ULL)},
       {'01', 'ff', 'cb3ff8000000000000', 'cf8000000000000000', '01'})
    is({hex(ffi.cast('double', 1)), hex(box.NULL), hex(nil)}, {'cb3ff0000000000000', 'c0', 'c0'})
    is({hex({}), hex(hinted({}, 'map')), hex({[3] = 1}), hex({[11] = 1}), hex({[0] = 1})},
       {'90', '80', '93c0c001', '810b01', '810001'})
    is(hex(hinted({}, function() return {box.tuple.new(1)} end)), '919101')
    is(hex(msgpack.decode('\x80')), '80')
    is({msgpack.decode('\1\2', 2)}, {2, 3})
    is(tostring((msgpack.decode(msgpack.encode(-2 ^ 53)))), '-9007199254740992LL')
    is(require('msgpackffi').decode_unchecked('\x91\1'), {1})
    raises(msgpack.decode, '\xdd\xff\xff\xff\xff')
    raises(msgpack.encode, print)
    raises(msgpack.encode, hinted({}, 'other'))
    local buffer = require('buffer').ibuf()
    is(msgpack.encode({1, 2}, buffer), 3)
    is(msgpack.decode(buffer.rpos, buffer:size()), {1, 2})
    local cycle = {}
    cycle[1] = cycle
    raises(msgpack.encode, cycle)
    raises(json.encode, cycle)

    is(json.encode({'a/"\n\1é', 1e100, 1 / 3, 1 / 0, 2 ^ 53, box.NULL, {[-1] = true}}),
       '["a\\/\\"\\n\\u0001é",1e+100,0.33333333333333,inf,9007199254740992,null,{"-1":true}]')
    is(json.encode({box.tuple.new(1, 'a'), box.error.new({reason = 'x'})}), '[[1,"a"],"x"]')
    is(json.decode(' {"a": [1e2, -1, null, "\\ud83d\\ude00\\t"]} '), {a = {100, -1, box.NULL, '😀\t'}})
    is(tostring(json.decode('123456789012345678')), '123456789012345678LL')
    is(json.encode(json.decode('[{},[]]')), '[{},[]]')
    for _, text in ipairs({'', '[1,]', '[1 2]', '{1:2}', '"a', '1 1', '"\\ud83d"', ('['):rep(200)}) do
        raises(json.decode, text)
    end
    raises(json.encode, {[true] = 1})
    raises(json.encode, 1 / 0, {encode_invalid_numbers = false})
    local shallow = json.new()
    shallow.cfg({encode_max_depth = 1, encode_deep_as_nil = true, encode_invalid_as_nil = true})
    is({shallow.encode({{1}, print}), json.encode({{1}})}, {'[null,null]', '[[1]]'})

    is(yaml.encode({1, 'a', '1', 'yes', 'a: b', {}, {k = {1}}, hinted({1, 'a'}, 'seq'), 'x\n\ny'}),
       "---\n- 1\n- a\n- '1'\n- 'yes'\n- 'a: b'\n- []\n- k:\n  - 1\n- [1, 'a']\n- |-\n  x\n\n  y\n...\n")
    is({yaml.encode(nil), yaml.encode(cycle)}, {'--- null\n...\n', '--- &0\n- *0\n...\n'})
    is(yaml.decode('[1.5, 0x10, yes, ~, "1", !!str 1, !!binary YQ==, &a {k: v}, *a]'),
       {1.5, 16, true, box.NULL, '1', '1', 'a', {k = 'v'}, {k = 'v'}})
    is({yaml.decode('--- 1\n--- 2\n')}, {1, 2})
    raises(yaml.decode, '[1')

    math.randomseed(1)
    local function random_value(depth)
        local kind, value = math.random(depth < 4 and 6 or 4), {}
        if kind == 1 then return math.random(-1e6, 1e6) / 4 end
        if kind == 2 then return math.random(2) == 1 end
        if kind == 3 then return string.char(math.random(255), math.random(255), math.random(255)) end
        if kind == 4 then return ({'null', '1e3', '- a', ' a ', 'é\n', '#'})[math.random(6)] end
        for at = 1, math.random(0, 5) do value[kind == 5 and at or 'k' .. at] = random_value(depth + 1) end
        return value
    end
    for _, format in ipairs({msgpack, json, yaml}) do
        local values = {}
        for at = 1, 200 do values[at] = random_value(0) end
        is(format.decode(format.encode(values)), values)
    end
end)
