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
    pub scribe_tls: Option<Addresses>,
    pub http_tls: Option<Addresses>,
    /// For syslog and plain lines.
    #[serde(deserialize_with = "positive_size")]
    pub max_line_size: Size,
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
            scribe_tls: None,
            http_tls: None,
            max_line_size: Size(MIB),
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
