//! Named time zones, and the numbers that stand for them in a stored datetime.

use std::sync::LazyLock;

use jiff::tz::{Offset, TimeZone};

pub struct Zone {
    pub number: i16,
    pub name: &'static str,
    /// Set for an abbreviation such as MSK. The others follow the zone database.
    fixed_minutes: Option<i32>,
}

/// A zone's own name comes before its aliases.
pub static ZONES: LazyLock<Vec<Zone>> = LazyLock::new(|| {
    const VALID: &str = "the table of zones is well formed";
    let mut zones = Vec::new();
    for entry in include_str!("zones.txt").lines().skip(1).flat_map(str::split_whitespace) {
        let (number, names) = entry.split_once('=').expect(VALID);
        zones.extend(names.split(',').map(|name| {
            let fixed = name.split_once('@');
            Zone {
                number: number.parse().expect(VALID),
                name: fixed.map_or(name, |(name, _)| name),
                fixed_minutes: fixed.map(|(_, minutes)| minutes.parse().expect(VALID)),
            }
        }));
    }
    zones
});

impl Zone {
    pub fn named(name: &str) -> Result<&'static Self, String> {
        let zone = ZONES.iter().find(|zone| zone.name.eq_ignore_ascii_case(name));
        zone.ok_or_else(|| format!("the time zone '{name}' is unknown or ambiguous"))
    }

    pub fn numbered(number: i16) -> Option<&'static Self> {
        let first = ZONES.partition_point(|zone| zone.number < number);
        ZONES.get(first).filter(|zone| zone.number == number)
    }

    pub fn rules(&self) -> Result<TimeZone, jiff::Error> {
        match self.fixed_minutes {
            Some(minutes) => Offset::from_seconds(minutes * 60).map(TimeZone::fixed),
            None => TimeZone::get(self.name),
        }
    }
}
