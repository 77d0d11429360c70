//! The `[memcached]` and `[legacy]` tables.

use serde::{Deserialize, Deserializer, de};

use super::{Addresses, MIB, Size, positive_size};
use crate::memcached::item::SPACES_MAX;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [memcached] table")]
pub struct Memcached {
    pub listen: Option<Addresses>,
    #[serde(deserialize_with = "space_count")]
    pub spaces: Option<u32>,
    pub evict: bool,
    #[serde(deserialize_with = "positive_size")]
    pub max_item_size: Size,
}

impl Default for Memcached {
    fn default() -> Self {
        Self { listen: None, spaces: None, evict: false, max_item_size: Size(MIB) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [legacy] table")]
pub struct Legacy {
    pub listen: Option<Addresses>,
    pub user: String,
}

impl Default for Legacy {
    fn default() -> Self {
        Self { listen: None, user: "guest".into() }
    }
}

/// The spaces that memcached's items need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ItemSpaces {
    /// It must agree with the number that they were made with.
    pub count: Option<u32>,
    /// How many to make if `count` does not say.
    pub usual_count: u32,
    pub evict: bool,
}

fn space_count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    match toml::Value::deserialize(input)?.as_integer() {
        Some(count) if (1..=SPACES_MAX.into()).contains(&count) => Ok(Some(count as u32)),
        _ => {
            Err(de::Error::custom(format!("spaces must be a whole number from 1 to {SPACES_MAX}")))
        }
    }
}
