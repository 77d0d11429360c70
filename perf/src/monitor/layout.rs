//! What a service wants shown and watched.

use super::Query;
use crate::report::Unit;

pub struct Layout {
    /// The first is the overview, which also shows the rules and the resources.
    pub pages: &'static [&'static Page],
    pub rules: &'static [Rule],
    /// The first that is past its limit is the bottleneck.
    pub resources: &'static [Resource],
}

pub struct Page {
    pub title: &'static str,
    pub figures: &'static [Figure],
    pub panels: &'static [Panel],
    pub table: Table,
}

/// One number: a headline, or a column of a table.
pub struct Figure {
    pub title: &'static str,
    pub unit: Unit,
    pub query: Query,
}

impl Figure {
    pub const fn new(title: &'static str, unit: Unit, query: Query) -> Self {
        Self { title, unit, query }
    }
}

/// A chart of recent history.
pub struct Panel {
    pub title: &'static str,
    pub help: &'static str,
    pub unit: Unit,
    pub(super) by: Option<&'static str>,
    pub(super) lines: &'static [(&'static str, Query)],
    pub(super) each: Option<Query>,
}

impl Panel {
    /// With these named lines.
    pub const fn of(
        title: &'static str,
        unit: Unit,
        lines: &'static [(&'static str, Query)],
        help: &'static str,
    ) -> Self {
        Self { title, help, unit, by: None, lines, each: None }
    }

    /// With a line for each value of `label`.
    pub const fn by(
        title: &'static str,
        unit: Unit,
        query: Query,
        label: &'static str,
        help: &'static str,
    ) -> Self {
        Self { title, help, unit, by: Some(label), lines: &[], each: Some(query) }
    }

    pub(super) fn queries(&self) -> impl Iterator<Item = (&'static str, Query)> {
        self.lines.iter().copied().chain(self.each.map(|query| ("", query)))
    }
}

/// A row for each value of a label.
pub struct Table {
    pub by: &'static str,
    pub columns: &'static [Figure],
    /// Shown while there is no row: what would make one, with commands in backticks.
    pub when_empty: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Warning,
    Critical,
}

impl Severity {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Warning { "warning" } else { "critical" }
    }
}

/// An alert for Prometheus, and a health check on the dashboard.
pub struct Rule {
    /// Also the heading of its entry in the runbook.
    pub alert: &'static str,
    pub severity: Severity,
    pub watches: Figure,
    pub by: Option<&'static str>,
    pub limit: f64,
    /// How long the figure must be above its limit before Prometheus fires.
    pub minutes: u32,
    /// What it means that it is.
    pub summary: &'static str,
}

/// Something that can run out.
pub struct Resource {
    pub title: &'static str,
    /// The share in use, from 0 to 1.
    pub used: Query,
    pub by: Option<&'static str>,
    pub limit: f64,
    pub advice: &'static str,
}

/// How a label's value is shown. A bare number would say little.
pub(super) fn display_name(label: Option<&str>, value: &str) -> String {
    if label == Some("core") { format!("core {value}") } else { value.into() }
}
