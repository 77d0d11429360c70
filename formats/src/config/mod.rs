//! The TOML configuration file.

mod alerts;
mod database;
mod declarations;
mod fronts;
mod inputs;
mod logs;
mod mount;
mod replication;
mod tail;
mod tiers;
mod values;

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

pub use alerts::{Alerts, SmtpTls};
pub use database::{DatabaseUrl, Engine, Password};
pub use declarations::{
    Declarations, GrantDeclaration, IndexDeclaration, Permission, SpaceDeclaration,
};
pub use fronts::{ItemSpaces, Legacy, Memcached};
pub use inputs::Inputs;
pub use logs::{Logs, Networks};
pub use mount::{BucketUrl, Compression, Mount, VolumeName};
pub use replication::Replication;
pub use tail::{Followed, Tail, Words};
pub use tiers::{Policy, Prices, SavedSearch, Tiers};
pub use values::{Address, Addresses, CoreList, LogFormat, Size, Time, WalMode};

const MIB: u64 = 1 << 20;
const TUPLE_SIZE_MAX: u64 = 256 * MIB;

/// A setting that a flag may override is `None` where the file leaves it out.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub data: Option<PathBuf>,
    pub cores: Option<CoreList>,
    pub listen: Option<Addresses>,
    pub http: Option<Addresses>,
    #[serde(deserialize_with = "host_names")]
    pub http_hosts: Vec<String>,
    pub log_format: Option<LogFormat>,
    pub scribe: Option<Addresses>,
    pub scribe_conf: Option<PathBuf>,
    pub allow: Option<Networks>,
    pub memory: Option<Size>,
    pub wal_mode: Option<WalMode>,
    pub wal_fsync_delay: Option<Time>,
    #[serde(deserialize_with = "tuple_size")]
    pub max_tuple_size: Size,
    #[serde(deserialize_with = "connection_count")]
    pub max_connections: usize,
    pub snapshot: Snapshot,
    pub tls: Tls,
    pub lua: Lua,
    pub logs: Logs,
    pub inputs: Inputs,
    pub memcached: Memcached,
    pub legacy: Legacy,
    pub alerts: Alerts,
    pub replication: Replication,
    #[serde(deserialize_with = "mount::distinct_mounts")]
    pub mount: Vec<Mount>,
    #[serde(skip)]
    pub declarations: Declarations,
    // These two are emptied into `declarations`.
    space: Vec<declarations::SpaceTable>,
    grant: Vec<toml::Spanned<declarations::GrantTable>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [snapshot] table")]
pub struct Snapshot {
    /// A snapshot starts once this much has been logged since the last one.
    #[serde(deserialize_with = "positive_size")]
    pub wal_size: Size,
    /// Zero is never.
    pub interval: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [tls] table")]
pub struct Tls {
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub client_ca: Option<PathBuf>,
    pub listen: Option<Addresses>,
}

/// Zero turns a limit off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [lua] table")]
pub struct Lua {
    /// How long a fiber may run without yielding.
    pub time_limit: Time,
    pub memory: Size,
}

impl Default for Lua {
    fn default() -> Self {
        Self { time_limit: Time(Duration::from_secs(10)), memory: Size(2048 * MIB) }
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            data: None,
            cores: None,
            listen: None,
            http: None,
            http_hosts: Vec::new(),
            log_format: None,
            scribe: None,
            scribe_conf: None,
            allow: None,
            memory: None,
            wal_mode: None,
            wal_fsync_delay: None,
            max_tuple_size: Size(16 * MIB),
            max_connections: 65536,
            snapshot: Snapshot::default(),
            tls: Tls::default(),
            lua: Lua::default(),
            logs: Logs::default(),
            inputs: Inputs::default(),
            memcached: Memcached::default(),
            legacy: Legacy::default(),
            alerts: Alerts::default(),
            replication: Replication::default(),
            mount: Vec::new(),
            declarations: Declarations::default(),
            space: Vec::new(),
            grant: Vec::new(),
        }
    }
}

impl Default for Snapshot {
    fn default() -> Self {
        Self { wal_size: Size(512 * MIB), interval: Time(Duration::from_secs(3600)) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct ConfigError {
    pub line: usize,
    pub message: String,
}

impl ConfigError {
    fn at(text: &str, (span, message): Mistake) -> Self {
        let line_ends = text.bytes().take(span.start).filter(|&byte| byte == b'\n');
        Self::new(1 + line_ends.count(), message)
    }

    pub(crate) fn new(line: usize, message: impl AsRef<str>) -> Self {
        Self { line, message: message.as_ref().replace(char::is_control, " ") }
    }
}

/// What is wrong, and at which bytes of the file.
type Mistake = (Range<usize>, String);

impl Config {
    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let mut config = Self::read(text).map_err(|mistake| ConfigError::at(text, mistake))?;
        config.logs.stores = crate::scribe::Stores::parse_toml(text)?;
        Ok(config)
    }

    fn read(text: &str) -> Result<Self, Mistake> {
        let mut config: Self = read_toml(text)?;
        config.logs.check()?;
        let (spaces, grants) = (config.space.split_off(0), config.grant.split_off(0));
        config.declarations = Declarations::resolve(spaces, grants)?;
        Ok(config)
    }
}

fn read_toml<T: de::DeserializeOwned>(text: &str) -> Result<T, Mistake> {
    toml::from_str(text).map_err(|error| {
        let message = error.message();
        let message = suggest_key(message).unwrap_or_else(|| message.to_owned());
        (error.span().unwrap_or_default(), message)
    })
}

/// Rewords serde's "unknown field `a`, expected one of `b`, `c`".
fn suggest_key(message: &str) -> Option<String> {
    let (unknown, known) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    let nearest = nearest_key(unknown, known.split('`').skip(1).step_by(2))?;
    Some(format!("unknown key `{unknown}`; the nearest known key here is `{nearest}`"))
}

pub(crate) fn nearest_key<'a>(
    unknown: &str,
    known: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    let typed: String = unknown.to_lowercase().chars().take(64).collect();
    let likeness = |key: &str| strsim::jaro_winkler(&typed, key);
    known.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

fn host_names<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<String>::deserialize(input)?;
    let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
    match names.iter().find(|name| name.is_empty() || !name.chars().all(is_allowed)) {
        Some(bad) => Err(de::Error::custom(format!(
            "http_hosts takes bare names, such as db1.example.org, and not `{bad}`"
        ))),
        None => Ok(names),
    }
}

fn positive_size<'de, D: Deserializer<'de>>(input: D) -> Result<Size, D::Error> {
    match Size::deserialize(input)? {
        Size(0) => Err(de::Error::custom("this size must be above 0")),
        size => Ok(size),
    }
}

fn tuple_size<'de, D: Deserializer<'de>>(input: D) -> Result<Size, D::Error> {
    match positive_size(input)? {
        size if size.0 <= TUPLE_SIZE_MAX => Ok(size),
        _ => Err(de::Error::custom("max_tuple_size can be at most 256 MiB")),
    }
}

fn connection_count<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    let count = toml::Value::deserialize(input)?.as_integer().filter(|&count| count > 0);
    count
        .map(|count| count as usize)
        .ok_or_else(|| de::Error::custom("max_connections must be a whole number above 0"))
}
