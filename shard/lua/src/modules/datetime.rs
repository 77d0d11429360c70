//! `datetime`. Arithmetic is that of an UPDATE; calendars, formats and zones are `jiff`'s.

use std::ffi::c_int;

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, civil};
use roundhouse_formats::datetime::{Datetime, Interval};

use super::zones::{ZONES, Zone};
use crate::cdata::Cdata;
use crate::state::Module;
use crate::{Failure, Outcome, Stack};

/// The calendar repeats every 400 years, which brings any year within `jiff`'s range.
const CYCLE_YEARS: i64 = 400;
const CYCLE_SECONDS: i64 = 146_097 * 86_400;
const OUT_OF_RANGE: &str = "the date or interval is out of range";

pub const MODULE: Module = Module {
    name: c"datetime",
    source: include_str!("datetime.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"now", |stack| at(stack, Timestamp::now(), 0, &Place::of(TimeZone::system()))),
            (c"from_fields", from_fields),
            (c"from_timestamp", from_timestamp),
            (c"fields", fields),
            (c"format", format),
            (c"tostring", to_text),
            (c"parse", parse),
            (c"zones", zones),
            (c"shift", shift),
            (c"combine", |stack| {
                give(stack, Interval::argument(stack, 1)?.checked_add(signed_interval(stack)?))
            }),
        ]);
    },
};

impl From<jiff::Error> for Failure {
    fn from(error: jiff::Error) -> Self {
        Self::Text(error.to_string())
    }
}

fn give(stack: Stack, value: Option<impl Cdata>) -> Outcome {
    value.ok_or(OUT_OF_RANGE)?.push(stack);
    Ok(1)
}

/// Argument 2, negated if argument 3 is true.
fn signed_interval(stack: Stack) -> Outcome<Interval> {
    Interval::argument(stack, 2).map(|value| if stack.is_true(3) { value.negated() } else { value })
}

/// The rules for reading a clock, and the number of their zone if it has a name.
struct Place(TimeZone, i16);

impl Place {
    fn of(rules: TimeZone) -> Self {
        Self(rules, 0)
    }

    fn named(name: &str) -> Outcome<Self> {
        let zone = Zone::named(name)?;
        Ok(Self(zone.rules()?, zone.number))
    }

    /// From a zone's name or an offset in minutes.
    fn argument(stack: Stack, at: c_int) -> Outcome<Self> {
        match stack.text(at) {
            Some(name) => Self::named(&name),
            None => {
                let seconds = stack.number_argument(at)? * 60.0;
                Ok(Self::of(Offset::from_seconds(seconds as i32)?.to_time_zone()))
            }
        }
    }
}

/// Whole cycles to take from a year so that it lies within 9,000 years of year 0.
fn cycles_beyond(year: i64) -> i64 {
    (year - year.clamp(-8600, 8600)) / CYCLE_YEARS
}

fn split_instant(seconds: i64, nanos: u32) -> Outcome<(Timestamp, i64)> {
    let cycles = cycles_beyond(seconds / (CYCLE_SECONDS / CYCLE_YEARS) + 1970);
    Ok((Timestamp::new(seconds - cycles * CYCLE_SECONDS, nanos as i32)?, cycles))
}

fn at(stack: Stack, instant: Timestamp, cycles: i64, place: &Place) -> Outcome {
    let nanos = instant.as_nanosecond();
    let value = Datetime {
        seconds: nanos.div_euclid(1_000_000_000) as i64 + cycles * CYCLE_SECONDS,
        nanos: nanos.rem_euclid(1_000_000_000) as u32,
        offset_minutes: (place.0.to_offset(instant).seconds() / 60) as i16,
        zone: place.1,
    };
    give(stack, value.validated())
}

fn at_clock(stack: Stack, clock: civil::DateTime, cycles: i64, place: &Place) -> Outcome {
    // Offsets are stored in whole minutes, which some of the 19th century are not.
    let minutes = place.0.to_zoned(clock)?.offset().seconds() / 60;
    at(stack, Offset::from_seconds(minutes * 60)?.to_timestamp(clock)?, cycles, place)
}

/// In a named zone the result keeps its time of day, whatever offset the zone has by then.
fn shift(stack: Stack) -> Outcome {
    let moved = Datetime::argument(stack, 1)?.checked_add(signed_interval(stack)?);
    let moved = moved.ok_or(OUT_OF_RANGE)?;
    if let Some(zone) = Zone::numbered(moved.zone) {
        let (instant, cycles) = split_instant(moved.seconds, moved.nanos)?;
        let offset = Offset::from_seconds(i32::from(moved.offset_minutes) * 60)?;
        let place = Place(zone.rules()?, zone.number);
        if place.0.to_offset(instant) != offset {
            return at_clock(stack, offset.to_datetime(instant), cycles, &place);
        }
    }
    give(stack, Some(moved))
}

/// Takes a place, seconds and nanoseconds. As in Tarantool 2.11, they count from 1970 on that
/// place's clock.
fn from_timestamp(stack: Stack) -> Outcome {
    let (seconds, nanos) = (stack.number_argument(2)?, stack.number_argument(3)?);
    let (instant, cycles) = split_instant(seconds as i64, nanos as u32)?;
    at_clock(stack, Offset::UTC.to_datetime(instant), cycles, &Place::argument(stack, 1)?)
}

/// Takes a place, a year, a month, a day (-1 is the last), and seconds and nanoseconds of that day.
fn from_fields(stack: Stack) -> Outcome {
    let number = |at| stack.number_argument(at).map(|number| number as i64);
    let cycles = cycles_beyond(number(2)?);
    let (year, month) = ((number(2)? - cycles * CYCLE_YEARS) as i16, number(3)? as i8);
    let date = match number(4)? {
        -1 => civil::Date::new(year, month, 1)?.last_of_month(),
        day => civil::Date::new(year, month, day as i8)?,
    };
    let time = jiff::SignedDuration::new(number(5)?, number(6)? as i32);
    let clock = civil::DateTime::from(date).checked_add(time)?;
    at_clock(stack, clock, cycles, &Place::argument(stack, 1)?)
}

/// A datetime as its own clock shows it.
struct Reading {
    value: Datetime,
    instant: Timestamp,
    offset: Offset,
    /// Its year may be whole cycles away from `year`.
    clock: civil::DateTime,
    year: i64,
    zone: Option<&'static Zone>,
}

impl Reading {
    fn argument(stack: Stack) -> Outcome<Self> {
        let value = Datetime::argument(stack, 1)?;
        let (instant, cycles) = split_instant(value.seconds, value.nanos)?;
        let offset = Offset::from_seconds(i32::from(value.offset_minutes) * 60)?;
        let clock = offset.to_datetime(instant);
        let year = i64::from(clock.year()) + cycles * CYCLE_YEARS;
        Ok(Self { value, instant, offset, clock, year, zone: Zone::numbered(value.zone) })
    }

    fn zone_name(&self) -> &'static str {
        self.zone.map_or("", |zone| zone.name)
    }

    /// Milliseconds, microseconds or nanoseconds: the first that loses nothing.
    fn fraction(&self) -> String {
        let digits = format!("{:09}", self.value.nanos);
        digits[..digits.trim_end_matches('0').len().max(1).next_multiple_of(3)].into()
    }

    fn format(&self, pattern: &str) -> Outcome<String> {
        let mut prepared = String::new();
        let mut symbols = pattern.chars();
        while let Some(symbol) = symbols.next() {
            match (symbol, (symbol == '%').then(|| symbols.next()).flatten()) {
                ('%', Some('f')) => prepared += &self.fraction(),
                ('%', Some('Z')) => prepared += self.zone_name(),
                ('%', Some('Y')) => prepared += &format!("{:04}", self.year),
                ('%', Some('F')) => prepared += &format!("{:04}-%m-%d", self.year),
                (_, next) => prepared.extend([symbol].into_iter().chain(next)),
            }
        }
        let mut time = BrokenDownTime::from(self.clock);
        time.set_offset(Some(self.offset));
        Ok(time.to_string_with_config(&Config::new().custom(PosixCustom::new()), prepared)?)
    }
}

fn fields(stack: Stack) -> Outcome {
    let reading = Reading::argument(stack)?;
    let clock = reading.clock;
    stack.push_table(0, 12);
    stack.set_number(c"year", reading.year as f64);
    stack.set_number(c"month", clock.month());
    stack.set_number(c"day", clock.day());
    stack.set_number(c"hour", clock.hour());
    stack.set_number(c"min", clock.minute());
    stack.set_number(c"sec", clock.second());
    stack.set_number(c"nsec", reading.value.nanos);
    stack.set_number(c"wday", clock.weekday().to_sunday_one_offset());
    stack.set_number(c"yday", clock.day_of_year());
    stack.set_number(c"tzoffset", reading.value.offset_minutes);
    let rules = reading.zone.map(Zone::rules).transpose()?;
    stack
        .push_bool(rules.is_some_and(|rules| rules.to_offset_info(reading.instant).dst().is_dst()));
    stack.set_field(-2, c"isdst");
    Ok(1)
}

fn format(stack: Stack) -> Outcome {
    let Some(pattern) = stack.text(2) else { return to_text(stack) };
    stack.return_bytes(Reading::argument(stack)?.format(&pattern)?)
}

fn to_text(stack: Stack) -> Outcome {
    let reading = Reading::argument(stack)?;
    let fraction = if reading.value.nanos == 0 { "" } else { ".%f" };
    let zone = match (reading.zone_name().len(), reading.value.offset_minutes) {
        (0, 0) => "Z",
        (0, _) => "%z",
        (1, _) => "%Z",
        _ => " %Z",
    };
    stack.return_bytes(reading.format(&format!("%FT%T{fraction}{zone}"))?)
}

/// Takes text, the place to assume if the text names none, and a format, or nil for ISO 8601.
fn parse(stack: Stack) -> Outcome {
    let text = String::from_utf8_lossy(stack.bytes_argument(1)?);
    let (clock, place) = match stack.text(3) {
        Some(pattern) => parse_formatted(text.trim(), &pattern)?,
        None => parse_iso(text.trim())?,
    };
    at_clock(stack, clock, 0, &place.map_or_else(|| Place::argument(stack, 2), Ok)?)
}

fn parse_iso(text: &str) -> Outcome<(civil::DateTime, Option<Place>)> {
    let (text, named) = match text.rsplit_once(' ') {
        Some((rest, last)) if last.starts_with(['+', '-']) => (format!("{rest}{last}"), None),
        Some((rest, last)) if last.starts_with(char::is_alphabetic) => {
            (rest.into(), Some(Place::named(last)?))
        }
        _ if text.ends_with(['Z', 'z']) => (text.into(), Some(Place::named("Z")?)),
        _ => (text.into(), None),
    };
    let pieces = Pieces::parse(&text)?;
    let offset = pieces.to_numeric_offset().map(|offset| Place::of(offset.to_time_zone()));
    Ok((pieces.date().to_datetime(pieces.time().unwrap_or_default()), named.or(offset)))
}

fn parse_formatted(text: &str, pattern: &str) -> Outcome<(civil::DateTime, Option<Place>)> {
    let mut time = BrokenDownTime::parse(pattern.replace("%Z", "%Q"), text)?;
    let place = match time.iana_time_zone() {
        Some(name) => Some(Place::named(name)?),
        None => time.offset().map(|offset| Place::of(offset.to_time_zone())),
    };
    if let Some(instant) = time.timestamp() {
        let place = place.unwrap_or(Place::of(TimeZone::UTC));
        return Ok((place.0.to_datetime(instant), Some(place)));
    }
    time.set_year(time.year().or(Some(1970)))?;
    if time.day_of_year().is_none() && time.iso_week().is_none() {
        time.set_month(time.month().or(Some(1)))?;
        time.set_day(time.day().or(Some(1)))?;
    }
    Ok((time.to_datetime()?, place))
}

/// A table from names to numbers and back.
fn zones(stack: Stack) -> Outcome {
    stack.push_table(0, 0);
    for zone in ZONES.iter().rev() {
        stack.push_bytes(zone.name);
        stack.push_copy(-1);
        stack.set_item(-3, zone.number.into());
        stack.push_number(zone.number.into());
        stack.raw_set(-3);
    }
    Ok(1)
}
