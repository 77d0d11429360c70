//! The `[alerts]` table, which the server and the agent share.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use super::{Time, Words};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [alerts] table")]
pub struct Alerts {
    /// Who is mailed.
    pub email: Words,
    pub from: Option<String>,
    /// `HOST:PORT`.
    pub smtp: Option<String>,
    pub smtp_tls: Option<SmtpTls>,
    pub smtp_user: Option<String>,
    pub smtp_password_file: Option<PathBuf>,
    pub webhook: Words,
    /// Trusted in place of the public authorities.
    pub ca: Option<PathBuf>,
    /// How long a problem lasts before its alert, and is gone before its recovery notice.
    pub delay: Time,
    #[serde(deserialize_with = "percent")]
    pub full_percent: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SmtpTls {
    None,
    Starttls,
    Implicit,
}

impl Default for Alerts {
    fn default() -> Self {
        Self {
            email: Words::default(),
            from: None,
            smtp: None,
            smtp_tls: None,
            smtp_user: None,
            smtp_password_file: None,
            webhook: Words::default(),
            ca: None,
            delay: Time(Duration::from_secs(10)),
            full_percent: 90,
        }
    }
}

fn percent<'de, D: Deserializer<'de>>(input: D) -> Result<u8, D::Error> {
    match toml::Value::deserialize(input)?.as_integer() {
        Some(percent @ 1..=100) => Ok(percent as u8),
        _ => Err(de::Error::custom("full_percent must be a whole number from 1 to 100")),
    }
}
