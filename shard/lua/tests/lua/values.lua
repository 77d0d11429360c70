package.setsearchroot()
require('support')(function(is, raises)
    local decimal, uuid, msgpack = require('decimal'), require('uuid'), require('msgpack')
    local new = decimal.new
    for expected, got in pairs({
        ['0.33333333333333333333333333333333333333'] = new(1) / 3,
        ['1.4142135623730950488016887242096980786'] = decimal.sqrt(2),
        ['0.3'] = new(0.1) + '0.2', ['-0.50'] = 1 - new('1.50'), ['1024'] = new(2) ^ 10,
        ['1'] = new(7) % 3, ['2.6'] = decimal.round(new('2.55'), 1), ['1.00'] = decimal.rescale(new(1), 2),
        ['1.5'] = decimal.trim(new('1.500')), ['10000000000'] = new('1e10'), ['2'] = decimal.log10(100),
        ['18446744073709551615'] = new(-1ULL), ['-3.0'] = -new('1.5') * 2, ['4'] = decimal.abs(new(-4)),
    }) do
        is(tostring(got), expected)
    end
    is({decimal.precision(new('0.001')), decimal.precision(new('1e3')), decimal.scale(new('1.50'))}, {3, 4, 2})
    is({new(1) == new('1.0'), new(1) < 2, new(2) <= 1, decimal.is_decimal(1)}, {true, true, false, false})
    is(msgpack.encode(new('-12.34')):hex(), 'd6010201234d')
    is(tostring(box.tuple.new({new('1.5')}):update({{'+', 1, 1}})[1]), '2.5')
    for _, bad in ipairs({'x', 'inf', '1e38', 0 / 0, {}}) do raises(new, bad) end
    raises(function() return new(1) / 0 end)
    raises(function() return new('1e37') * 10 end)

    local text = '00112233-4455-6677-8899-aabbccddeeff'
    local id = uuid.fromstr(text)
    is({id:str(), tostring(id), id.time_low}, {text, text, 0x112233})
    is({id:bin():hex(), id:bin('b'):hex()}, {'33221100554477668899aabbccddeeff', (text:gsub('-', ''))})
    is({uuid.frombin(id:bin()) == id, id == uuid.new(), uuid.fromstr('x')}, {true, false})
    is({uuid.NULL:isnil(), id:isnil(), #uuid.str(), #uuid.bin(), uuid():str():sub(15, 15)},
       {true, false, 36, 16, '4'})
    is(msgpack.encode(id):hex(), 'd802' .. id:bin('b'):hex())
    is(box.tuple.new({id})[1]:str(), text)
end)
