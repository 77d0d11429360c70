//! Values that read the same in a flag, a variable and the file.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

/// The most shards, and one more than the highest CPU number.
const CORES_MAX: usize = 1024;

/// The CPU of each shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CoreList(pub Vec<usize>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addresses(pub Vec<Address>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// `HOST:PORT`.
    Tcp(String),
    Unix(PathBuf),
}

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time(pub Duration);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WalMode {
    #[default]
    Fsync,
    Write,
    None,
}

/// How the server writes its own log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(format!("`{text}` is not a log format; use text or json")),
        }
    }
}

impl FromStr for CoreList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cpu = |number: &str| number.trim().parse::<usize>().ok().filter(|&cpu| cpu < CORES_MAX);
        let mut cpus = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let (first, last) = cpu(first)
                .zip(cpu(last))
                .filter(|(first, last)| first <= last)
                .ok_or_else(|| {
                    format!("`{text}` is not a list of CPUs below {CORES_MAX}, such as 0,1 or 0-3")
                })?;
            cpus.extend(first..=last);
            if cpus.len() > CORES_MAX {
                return Err(format!("at most {CORES_MAX} cores can be listed"));
            }
        }
        Ok(Self(cpus))
    }
}

impl FromStr for Addresses {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("off") {
            return Ok(Self(Vec::new()));
        }
        text.split(',').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let path = text.strip_prefix("unix/:").or(text.starts_with('/').then_some(text));
        let (host, port) = text.rsplit_once(':').unwrap_or(("127.0.0.1", text));
        let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let is_host = !host.is_empty() && is_name || host.starts_with('[') && host.ends_with(']');
        match (path, port.parse::<u16>()) {
            (Some(path), _) if !path.is_empty() => Ok(Self::Unix(path.into())),
            (None, Ok(port)) if is_host => Ok(Self::Tcp(format!("{host}:{port}"))),
            _ => Err(format!("`{text}` is not an address: write PORT, HOST:PORT or unix/:PATH")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => out.write_str(address),
            Self::Unix(path) => write!(out, "unix/:{}", path.display()),
        }
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().parse() {
            // The library saturates where it overflows.
            Ok(bytesize::ByteSize(bytes)) if bytes < u64::MAX => Ok(Self(bytes)),
            _ => Err(format!("`{text}` is not a size, such as 512MiB or 2GB")),
        }
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let time = match text.trim().parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(text.trim()).ok(),
        };
        // The bound keeps a deadline computed from it in range.
        time.filter(|time| time.as_secs() <= u32::MAX.into())
            .map(Self)
            .ok_or_else(|| format!("`{text}` is not a time, such as 10ms, 30s or 1h"))
    }
}

impl FromStr for WalMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "fsync" => Ok(Self::Fsync),
            "write" => Ok(Self::Write),
            "none" => Ok(Self::None),
            _ => Err(format!("`{text}` is not a WAL mode: write fsync, write or none")),
        }
    }
}

/// A TOML value as it would be typed after a flag.
fn as_flag(value: toml::Value) -> String {
    match value {
        toml::Value::String(text) => text,
        toml::Value::Array(items) if !items.is_empty() => {
            items.into_iter().map(as_flag).collect::<Vec<_>>().join(",")
        }
        other => other.to_string(),
    }
}

macro_rules! deserialize_as_flag {
    ($($name:ty),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                as_flag(toml::Value::deserialize(input)?).parse().map_err(de::Error::custom)
            }
        }
    )*};
}

deserialize_as_flag!(Addresses, LogFormat, super::Networks, Size, Time, WalMode);

impl<'de> Deserialize<'de> for CoreList {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(input)? {
            toml::Value::Integer(number) => Err(format!(
                "cores = {number} could be a count or a CPU: list the CPUs, as in \"0-3\" or [{number}]"
            )),
            list => as_flag(list).parse(),
        }
        .map_err(de::Error::custom)
    }
}
