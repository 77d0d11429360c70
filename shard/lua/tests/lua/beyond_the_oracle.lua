package.setsearchroot()
require('support')(function(is, raises)
    -- What Tarantool 2.6 lacks, or does otherwise.
    local datetime, json, msgpack = require('datetime'), require('json'), require('msgpack')
    local new, interval = datetime.new, datetime.interval.new
    local moment = new({year = 2024, month = 1, day = 31, hour = 3, msec = 120, tzoffset = 180})
    for expected, got in pairs({
        ['1970-01-01T00:00:00Z'] = new(),
        ['2024-01-31T03:00:00.120+0300'] = moment,
        ['2024-02-29T03:00:00.120+0300'] = moment + {month = 1},
        ['2024-03-02T03:00:00.120+0300'] = interval({month = 1, adjust = 'excess'}) + moment,
        ['1969-12-31T23:59:58.500Z'] = new({timestamp = -1.5}),
        ['2023-02-28T00:00:00 MSK'] = new({year = 2023, month = 2, day = -1, tz = 'MSK'}),
        ['100000-03-01T00:00:00Z'] = new({year = 100000, month = 2, day = 29}):add({day = 1}),
        ['2000-01-01T05:00:00Z'] = new({hour = 5}):set({year = 2000}),
        ['2020-05-06T07:08:09-0130'] = datetime.parse('2020-05-06 07:08:09 -01:30'),
        ['2020-05-01T00:00:00Z'] = datetime.parse('05/2020', {format = '%m/%Y'}),
        ['+1 months, -30 days'] = new({month = 2}) - new({day = 31}),
        ['+0 seconds'] = interval({day = 1}) - {day = 1},
    }) do
        is(tostring(got), expected)
    end
    is({moment.epoch, moment.wday, moment.yday, moment.usec, moment.tz}, {1706659200, 4, 31, 120000, ''})
    is(moment:format('%d %b %Y, %H.%f %z %%f'), '31 Jan 2024, 03.120 +0300 %f')
    is({moment > new(), moment == new({timestamp = moment.epoch, msec = 120}), moment == nil}, {true, true, false})
    local summer = datetime.parse('2020-07-01T12:00 Europe/Berlin')
    is({summer.tzoffset, summer.isdst, summer.tz, datetime.TZ['Europe/Moscow']}, {120, true, 'Europe/Berlin', 947})
    is({(summer + {month = 6}).hour, (summer + {month = 6}).tzoffset}, {12, 60})
    is(new({timestamp = 3600, tzoffset = 60}).epoch, 0)
    is(msgpack.encode(new({timestamp = 1})):hex(), 'd7040100000000000000')
    is(tostring(box.tuple.new({moment}):update({{'+', 1, interval({year = 1})}})[1].year), '2025')
    is(json.encode({new(), interval({day = 1})}), '["1970-01-01T00:00:00Z","+1 days"]')
    for _, bad in ipairs({{month = 13}, {month = 2, day = 30}, {day = 0}, {tz = 'Nowhere'}, {timestamp = 1e300},
                          {timestamp = 1, year = 1}, {msec = 1, usec = 1}}) do
        raises(new, bad)
    end
    raises(datetime.parse, 'yesterday')
    raises(function() return moment + {year = 1e7} end)

    is({table.equals({{1}}, {{1}}), table.equals({}, {box.NULL})}, {true, false})
    is(msgpack.decode(msgpack.encode(box.error.new('Mine', 'x'))).type, 'Mine')
    is(json.decode('\239\187\191[1]\r\n'), {1})
    raises(json.cfg, {no_such_option = true})
    is({require('fun').is_prefix_of({1}, {1, 2}), require('fun').is_prefix_of({2}, {1})}, {true, false})

    -- Damaged input is refused or read, and never ends the process.
    math.randomseed(2)
    for _, format in ipairs({json, msgpack, require('yaml')}) do
        local text, refused = format.encode({a = {1.5, 'é\n', moment}, b = box.error.new('Mine', 'x')}), 0
        for _ = 1, 2000 do
            local at = math.random(#text)
            local damaged = text:sub(1, at - 1) .. string.char(math.random(0, 255)) .. text:sub(at + math.random(9))
            if not pcall(format.decode, damaged) then refused = refused + 1 end
        end
        is(refused > 0, true)
    end
end)
