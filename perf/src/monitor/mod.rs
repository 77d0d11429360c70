//! Watching a running server. A service declares its metrics, pages and rules once, as constants;
//! the live dashboard, the Prometheus text, the Grafana dashboard and the alert rules all follow.

mod dashboard;
mod exposition;
mod grafana;
mod history;
mod layout;
mod query;
mod readings;
mod roster;
mod rules;

pub use history::{History, Range};
pub use layout::{Figure, Layout, Page, Panel, Resource, Rule, Severity, Table};
pub use query::Query;
pub use readings::{Family, Readings};
pub use roster::{OTHER, Roster};

#[cfg(test)]
mod tests;
