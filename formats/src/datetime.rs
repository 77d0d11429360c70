//! Tarantool's datetime and interval extensions.

use crate::msgpack::{Pack, Reader};

pub const DATETIME_EXTENSION: i8 = 4;
pub const INTERVAL_EXTENSION: i8 = 6;

const DAY_SECONDS: i64 = 86_400;
const SECOND_NANOS: i64 = 1_000_000_000;
/// Tarantool counts days in an `i32` whose day 1 is 0001-01-01.
const UNIX_EPOCH_DAY: i64 = 719_163;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Datetime {
    /// Since 1970 began in UTC.
    pub seconds: i64,
    pub nanos: u32,
    pub offset_minutes: i16,
    pub zone: i16,
}

impl Datetime {
    pub fn decode(payload: &[u8]) -> Option<Self> {
        let (seconds, tail) = payload.split_first_chunk()?;
        let [nanos @ .., a, b, c, d]: [u8; 8] =
            if tail.is_empty() { [0; 8] } else { tail.try_into().ok()? };
        Self {
            seconds: i64::from_le_bytes(*seconds),
            nanos: u32::from_le_bytes(nanos),
            offset_minutes: i16::from_le_bytes([a, b]),
            zone: i16::from_le_bytes([c, d]),
        }
        .validated()
    }

    pub fn validated(self) -> Option<Self> {
        let valid = i32::try_from(self.seconds.div_euclid(DAY_SECONDS) + UNIX_EPOCH_DAY).is_ok()
            && i64::from(self.nanos) < SECOND_NANOS
            && (-12 * 60..=14 * 60).contains(&self.offset_minutes)
            && (0..=1024).contains(&self.zone);
        valid.then_some(self)
    }

    /// Appends the whole extension value.
    pub fn pack(self, out: &mut Vec<u8>) {
        let short = self == Self { seconds: self.seconds, ..Self::default() };
        out.pack_ext(DATETIME_EXTENSION, if short { 8 } else { 16 });
        out.pack_raw(&self.seconds.to_le_bytes());
        if !short {
            out.pack_raw(&self.nanos.to_le_bytes()).pack_raw(&self.offset_minutes.to_le_bytes());
            out.pack_raw(&self.zone.to_le_bytes());
        }
    }

    /// Years, then months, move the date as it reads at this value's offset from UTC.
    pub fn checked_add(self, interval: Interval) -> Option<Self> {
        let [years, months, weeks, days, hours, minutes, seconds, nanos] = interval.amounts;
        let day = (self.seconds + i64::from(self.offset_minutes) * 60).div_euclid(DAY_SECONDS);
        let moved = add_months(day, years * 12, interval.month_end);
        let moved = add_months(moved, months, interval.month_end);
        let nanos = nanos + i64::from(self.nanos);
        let seconds = (moved - day + weeks * 7 + days) * DAY_SECONDS
            + (hours * 60 + minutes) * 60
            + (self.seconds + seconds + nanos.div_euclid(SECOND_NANOS));
        Self { seconds, nanos: nanos.rem_euclid(SECOND_NANOS) as u32, ..self }.validated()
    }
}

/// The first day of a month. Days count from 1970-01-01 and months from March of year 0, which
/// puts each leap day at the end of a year.
fn month_start(month: i64) -> i64 {
    let (year, month) = (month.div_euclid(12), month.rem_euclid(12));
    let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
    year * 365 + leap_days + (month * 153 + 2) / 5 - 719_468
}

fn add_months(day: i64, months: i64, month_end: MonthEnd) -> i64 {
    // 400 years hold 4,800 months and 146,097 days; the estimate is at most a month out.
    let mut month = ((day + 719_468) * 4800).div_euclid(146_097) + 1;
    while month_start(month) > day {
        month -= 1;
    }
    let same_date = month_start(month + months) + day - month_start(month);
    let last_day = month_start(month + months + 1) - 1;
    match month_end {
        MonthEnd::Spill => same_date,
        MonthEnd::Stick if day + 1 == month_start(month + 1) => last_day,
        MonthEnd::Clamp | MonthEnd::Stick => same_date.min(last_day),
    }
}

/// What adding months does near the end of a month: Tarantool's `excess`, `none` and `last`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MonthEnd {
    #[default]
    Spill,
    Clamp,
    Stick,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interval {
    /// Years, months, weeks, days, hours, minutes, seconds and nanoseconds, each within an `i32`.
    pub amounts: [i64; 8],
    pub month_end: MonthEnd,
}

impl Interval {
    /// Reads the extension's payload: a count, then that many pairs of unit and amount.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(payload);
        let mut interval = Self::default();
        for _ in 0..reader.uint().ok()? {
            let unit = reader.uint().ok()? as usize;
            match (unit, i32::try_from(reader.token().ok()?.integer()?).ok()?) {
                (8, 0) => interval.month_end = MonthEnd::Spill,
                (8, 1) => interval.month_end = MonthEnd::Clamp,
                (8, 2) => interval.month_end = MonthEnd::Stick,
                (_, amount) => *interval.amounts.get_mut(unit)? = amount.into(),
            }
        }
        reader.rest().is_empty().then_some(interval)
    }

    /// Appends the whole extension value.
    pub fn pack(self, out: &mut Vec<u8>) {
        let mut payload = vec![0];
        let amounts = self.amounts.into_iter().chain([self.month_end as i64]);
        for (unit, amount) in (0..).zip(amounts).filter(|(_, amount)| *amount != 0) {
            payload.pack_uint(unit).pack_int(amount);
            payload[0] += 1;
        }
        out.pack_ext(INTERVAL_EXTENSION, payload.len() as u32).pack_raw(&payload);
    }

    pub fn negated(self) -> Self {
        Self { amounts: self.amounts.map(|amount| -amount), ..self }
    }

    pub fn checked_add(self, other: Self) -> Option<Self> {
        let amounts: [i64; 8] = std::array::from_fn(|at| self.amounts[at] + other.amounts[at]);
        amounts.iter().all(|sum| i32::try_from(*sum).is_ok()).then_some(Self { amounts, ..self })
    }
}
