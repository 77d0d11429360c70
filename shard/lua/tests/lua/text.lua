package.setsearchroot()
require('support')(function(is, raises)
    local digest, uri = require('digest'), require('uri')
    is({(' a  b '):split(), ('a,b,,c'):split(',', 2), (' a b c '):split(nil, 1), (''):split(',')},
       {{'a', 'b'}, {'a', 'b', ',c'}, {'a', 'b c '}, {''}})
    is({(' a '):strip(), ('xax'):lstrip('x'), ('xax'):rstrip('x'), (' '):strip()}, {'a', 'ax', 'xa', ''})
    is({('a'):center(4, '*'), ('a'):ljust(2), ('a'):rjust(2, '0'), ('ab'):ljust(1)}, {'*a**', 'a ', '0a', 'ab'})
    is({('abc'):startswith('ab'), ('abc'):startswith('b', 2), ('abc'):endswith('b'), ('a'):endswith('')},
       {true, true, false, true})
    is({('a\255'):hex(), ('61fF'):fromhex()}, {'61ff', 'a\255'})
    raises(string.fromhex, '6')
    is({tonumber64('0x10'), tonumber64('0b11'), tonumber64('z', 36), tonumber64(' 1ULL '), tonumber64('1.5')},
       {16, 3, 35, 1})
    is(tostring(tonumber64('-9223372036854775808')), '-9223372036854775808LL')
    is(tonumber64('18446744073709551616'), nil)
    is(dostring('return ... + 1', 1), 2)

    is({utf8.len('aéb'), utf8.sub('aéb', 2, -2), utf8.upper('éß'), utf8.char(233)}, {3, 'é', 'ÉSS', 'é'})
    is({{utf8.len('a\255')}, {utf8.next('aéb', 2)}}, {{nil, 2}, {4, 233}})
    is({utf8.cmp('a', 'B'), utf8.cmp('a', 'A'), utf8.casecmp('É', 'é'), utf8.isupper('É')}, {-1, -1, 0, true})

    local original = {inner = {1}}
    original.self = original
    local shallow, deep = table.copy(original), table.deepcopy(original)
    is({shallow.inner == original.inner, deep.inner == original.inner, deep.self == deep}, {true, false, true})

    is(digest.md5_hex('abc'), '900150983cd24fb0d6963f7d28e17f72')
    is(digest.sha1('abc'):hex(), 'a9993e364706816aba3e25717850c26c9cd0d89d')
    is({digest.sha256_hex('abc'):sub(1, 8), digest.sha512_hex('abc'):sub(1, 8)}, {'ba7816bf', 'ddaf35a1'})
    is({digest.crc32('abc'), digest.crc32_update(0, 'abc'), digest.murmur('abc')},
       {3384066120, 1445960909, 3408160902})
    is({digest.guava(12345, 100), digest.guava(-1LL, 1000), #digest.urandom(5)}, {29, 313, 5})
    is(digest.pbkdf2('a', 'b', 2, 8):hex(), 'a14585f5814048d3')
    is(digest.base64_encode(('a'):rep(57)), ('YWFh'):rep(18) .. '\nYWFh')
    is({digest.base64_encode('\255\254', {urlsafe = true}), digest.base64_decode('Y Q\n')}, {'__4', 'a'})
    local key, vector = ('k'):rep(32), ('i'):rep(16)
    local secret = digest.aes256cbc.encrypt('a', key, vector)
    is({secret:hex(), digest.aes256cbc.decrypt(secret, key, vector)}, {'1c567afce981bb8f080298dd0d0fd45b', 'a'})

    is(uri.parse('u:p@h:1'), {login = 'u', password = 'p', host = 'h', service = '1'})
    is({uri.parse('3301'), uri.parse(''), uri.parse('a b')}, {{service = '3301'}})
    is(uri.parse('/a.sock'), {host = 'unix/', service = '/a.sock', unix = '/a.sock'})
    is(uri.parse('u@unix/:./a'), {login = 'u', host = 'unix/', service = './a', unix = './a'})
    is(uri.parse('http://[::1]:80/a?b=1#c'),
       {scheme = 'http', host = '::1', ipv6 = '::1', service = '80', path = '/a', query = 'b=1', fragment = 'c'})
    is({uri.format(uri.parse('x://u:p@h:1/a?b#c')), uri.format(uri.parse('u:p@h:1'), true)},
       {'x://u@h:1/a?b#c', 'u:p@h:1'})
end)
