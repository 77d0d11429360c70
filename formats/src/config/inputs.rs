//! The `[inputs]` table: the ways in for logs, other than Scribe's.

use serde::{Deserialize, Deserializer, de};

use super::{Addresses, MIB, Size, positive_size};
use crate::inputs::syslog::CategoryRule;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [inputs] table")]
pub struct Inputs {
    pub syslog: Option<Addresses>,
    pub syslog_tls: Option<Addresses>,
    #[serde(deserialize_with = "category_rule")]
    pub syslog_category: CategoryRule,
    pub lines: Option<Addresses>,
    pub lines_tls: Option<Addresses>,
    #[serde(deserialize_with = "category")]
    pub lines_category: String,
    /// For syslog and plain lines.
    #[serde(deserialize_with = "positive_size")]
    pub max_line_size: Size,
    /// For HTTP, both before and after gzip is undone.
    #[serde(deserialize_with = "positive_size")]
    pub max_body_size: Size,
}

impl Default for Inputs {
    fn default() -> Self {
        Self {
            syslog: None,
            syslog_tls: None,
            syslog_category: CategoryRule::fixed("syslog"),
            lines: None,
            lines_tls: None,
            lines_category: "lines".into(),
            max_line_size: Size(MIB),
            max_body_size: Size(32 * MIB),
        }
    }
}

fn category<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let name = Some(String::deserialize(input)?).filter(|name| !name.is_empty());
    name.ok_or_else(|| de::Error::custom("the category is empty"))
}

fn category_rule<'de, D: Deserializer<'de>>(input: D) -> Result<CategoryRule, D::Error> {
    String::deserialize(input)?.parse().map_err(de::Error::custom)
}
