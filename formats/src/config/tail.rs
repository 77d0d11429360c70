//! The configuration file of `roundhouse tail`.

use std::path::PathBuf;

use serde::{Deserialize, Deserializer, de};

use super::{Addresses, Alerts, ConfigError, Size, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tail {
    pub to: Option<Addresses>,
    pub state: Option<PathBuf>,
    pub flush_after: Option<Time>,
    pub rotate_wait: Option<Time>,
    pub files: Vec<Followed>,
    pub tls: Trust,
    pub alerts: Alerts,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[files]] table")]
pub struct Followed {
    pub paths: Words,
    pub category: String,
    #[serde(default)]
    pub exclude: Words,
    /// Where rotated files go, if not beside the live one.
    pub rotated_in: Option<PathBuf>,
    pub multiline_start: Option<String>,
    pub multiline_continue: Option<String>,
    pub encoding: Option<String>,
    pub max_record: Option<Size>,
}

/// With `ca`, the servers are reached over TLS.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [tls] table")]
pub struct Trust {
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

/// One string, or an array of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Words(pub Vec<String>);

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let items = match toml::Value::deserialize(input)? {
            toml::Value::Array(items) => items,
            one => vec![one],
        };
        let words = items.iter().map(|item| item.as_str().map(str::to_owned));
        let words = words.collect::<Option<_>>().map(Self);
        words.ok_or_else(|| de::Error::custom("expected a string, or an array of strings"))
    }
}

impl Tail {
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        super::read_toml(text).map_err(|mistake| ConfigError::at(text, mistake))
    }
}
