//! The tables for the life of stored logs: `[logs.tiers]`, `[[logs.policy]]`, `[logs.prices]` and
//! `[[logs.search]]`.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use super::{BucketUrl, Logs, MIB, Mistake, Size, Time, Words};
use crate::search::{Conditions, Filter, fits};

const MERGE_SIZE_MAX: u64 = 1024 * MIB;
const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [logs.tiers] table")]
pub struct Tiers {
    pub warm_path: Option<PathBuf>,
    pub bucket: Option<BucketUrl>,
    pub instance_credentials: bool,
    pub cache_size: Size,
    #[serde(deserialize_with = "merge_size")]
    pub merge_size: Size,
    #[serde(deserialize_with = "level")]
    pub level: i32,
    pub window: Option<Window>,
    /// Bytes a second. Zero is no limit.
    pub bandwidth: Size,
}

impl Default for Tiers {
    fn default() -> Self {
        Self {
            warm_path: None,
            bucket: None,
            instance_credentials: false,
            cache_size: Size(10 << 30),
            merge_size: Size(128 * MIB),
            level: 6,
            window: None,
            bandwidth: Size(0),
        }
    }
}

fn merge_size<'de, D: Deserializer<'de>>(input: D) -> Result<Size, D::Error> {
    let size = Some(super::positive_size(input)?).filter(|size| size.0 <= MERGE_SIZE_MAX);
    size.ok_or_else(|| de::Error::custom("merge_size can be at most 1 GiB"))
}

fn level<'de, D: Deserializer<'de>>(input: D) -> Result<i32, D::Error> {
    match toml::Value::deserialize(input)?.as_integer() {
        Some(level @ 1..=19) => Ok(level as i32),
        _ => Err(de::Error::custom("level must be a whole number from 1 to 19")),
    }
}

/// Minutes of the local day. It may span midnight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Window(u32, u32);

impl Window {
    pub fn holds(self, minute: u32) -> bool {
        let (is_begun, is_over) = (minute >= self.0, minute >= self.1);
        if self.0 < self.1 { is_begun && !is_over } else { is_begun || !is_over }
    }
}

impl TryFrom<String> for Window {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let minute = |time: &str| {
            let (hour, minute) = time.trim().split_once(':')?;
            let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok()?);
            Some(u32::from(hour) * 60 + u32::from(minute))
                .filter(|&it| minute < 60 && it <= 24 * 60)
        };
        let ends =
            text.split_once(['-', '–']).and_then(|(start, end)| minute(start).zip(minute(end)));
        (ends.filter(|(start, end)| start != end).map(|(start, end)| Self(start, end)))
            .ok_or_else(|| format!("`{text}` is not a window, such as 01:00-05:30"))
    }
}

/// Ages count from the arrival of a segment's newest message.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[logs.policy]] table")]
pub struct Policy {
    pub category: Words,
    pub rollover_size: Option<Size>,
    pub rollover_count: Option<u64>,
    rollover_age: Option<Time>,
    pub warm_after: Option<Time>,
    pub cold_after: Option<Time>,
    pub delete_after: Option<Time>,
}

impl Policy {
    fn ages(&self) -> impl Iterator<Item = Duration> {
        [self.warm_after, self.cold_after, self.delete_after].into_iter().flatten().map(|it| it.0)
    }

    /// A segment that stayed open for longer would hold up the first move of its older messages.
    pub fn rollover_age(&self) -> Duration {
        let first_move = self.ages().find(|age| !age.is_zero()).unwrap_or(DAY).min(DAY);
        self.rollover_age.map_or(first_move, |age| age.0)
    }

    fn check(&self, tiers: &Tiers) -> Result<(), &'static str> {
        let rollovers = [self.rollover_size.map(|it| it.0), self.rollover_count];
        if self.category.0.is_empty() {
            Err("a policy needs a category")
        } else if self.cold_after.is_some() && tiers.bucket.is_none() {
            Err("cold_after needs a bucket in [logs.tiers]")
        } else if !self.ages().is_sorted() {
            Err(
                "warm_after, cold_after and delete_after all count from arrival, and must not decrease",
            )
        } else if self.delete_after.is_some_and(|age| age.0.is_zero()) {
            Err("delete_after must be above 0; leave it out to keep messages for ever")
        } else if rollovers.contains(&Some(0)) || self.rollover_age().is_zero() {
            Err("a rollover's size, count and age must be above 0")
        } else {
            Ok(())
        }
    }
}

/// In millionths of the currency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Price(u64);

impl Price {
    pub fn times(self, amount: f64) -> f64 {
        self.0 as f64 * amount / 1e6
    }
}

impl<'de> Deserialize<'de> for Price {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let price = f64::deserialize(input).ok().filter(|price| (0.0..1e9).contains(price));
        let price = price.ok_or_else(|| de::Error::custom("a price is a number, such as 0.12"))?;
        Ok(Self((price * 1e6).round() as u64))
    }
}

/// Storage is priced by the GB and month, and requests by the 10,000.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [logs.prices] table")]
pub struct Prices {
    pub currency: String,
    pub ssd: Price,
    pub hdd: Price,
    pub bucket: Price,
    pub put: Price,
    pub get: Price,
}

impl Default for Prices {
    fn default() -> Self {
        let [ssd, hdd, bucket, put, get] = [80, 35, 12, 1, 1].map(|cents| Price(cents * 10_000));
        Self { currency: "yuan".into(), ssd, hdd, bucket, put, get }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [[logs.search]] table")]
pub struct SavedSearch {
    pub name: String,
    pub category: Words,
    words: Words,
    regex: Words,
    field: Words,
    /// How far back it looks.
    pub period: Time,
    pub every: Time,
    /// It alerts with more matches than this.
    pub above: u64,
}

impl Default for SavedSearch {
    fn default() -> Self {
        let (name, category, words, regex, field) = Default::default();
        let [period, every] = [300, 60].map(|seconds| Time(Duration::from_secs(seconds)));
        Self { name, category, words, regex, field, period, every, above: 0 }
    }
}

impl SavedSearch {
    pub fn conditions(&self) -> Conditions {
        let [words, regexes, fields] =
            [&self.words, &self.regex, &self.field].map(|it| it.0.clone());
        Conditions { words, regexes, fields }
    }

    fn check(&self) -> Result<(), String> {
        if self.name.is_empty() || self.category.0.is_empty() {
            Err("a saved search needs a name and a category".into())
        } else if self.every.0 < Duration::from_secs(1) || self.every.0 > self.period.0 {
            Err("`every` must be from 1s to the search's `period`, so that no message is missed"
                .into())
        } else {
            Filter::new(&self.conditions()).map(drop)
        }
    }
}

impl Logs {
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.policy.iter().map(toml::Spanned::get_ref)
    }

    /// The first that fits.
    pub fn policy_of(&self, category: &[u8]) -> Option<&Policy> {
        self.policies().find(|it| it.category.0.iter().any(|it| fits(it.as_bytes(), category)))
    }

    pub fn searches(&self) -> impl Iterator<Item = &SavedSearch> {
        self.search.iter().map(toml::Spanned::get_ref)
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        for policy in &self.policy {
            policy.get_ref().check(&self.tiers).map_err(|cause| (policy.span(), cause.into()))?;
        }
        for (at, search) in self.search.iter().enumerate() {
            let name = &search.get_ref().name;
            if self.searches().take(at).any(|earlier| earlier.name == *name) {
                return Err((search.span(), format!("two saved searches are named `{name}`")));
            }
            search.get_ref().check().map_err(|cause| (search.span(), cause))?;
        }
        Ok(())
    }
}
