//! What one page of the live dashboard shows at the moment, as the JSON that its script draws.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::history::{History, Point, Range};
use super::layout::{Figure, Panel, Table, display_name};
use super::query::{Query, Window};
use super::readings::Readings;

impl History {
    /// Nothing if no page has this title, in any case. `server` is passed on as it is.
    pub fn page_json(&self, title: &str, range: Range, now: f64, server: Value) -> Option<String> {
        let pages = self.layout.pages;
        let number = pages.iter().position(|page| page.title.eq_ignore_ascii_case(title))?;
        let (page, nothing) = (pages[number], &Readings::default());
        let empty = Window { before: nothing, now: nothing, seconds: 0.0 };
        let [recent, minute] =
            [Range::FiveMinutes, Range::Hour].map(|range| self.window(range).unwrap_or(empty));

        let points = self.tier(range).points.iter();
        let points = Vec::from_iter(points.filter(|point| now - point.at <= range.seconds()));
        let first_panel: usize = pages[..number].iter().map(|page| page.panels.len()).sum();
        let panels = (first_panel..).zip(page.panels).map(|(at, panel)| chart(panel, at, &points));
        let figures = page.figures.iter().map(|Figure { title, unit, query }| {
            json!({"title": title, "unit": unit, "value": highest(*query, None, recent).1})
        });
        let checks = self.layout.rules.iter().map(|rule| {
            let Figure { title, unit, query } = rule.watches;
            let (place, value) = highest(query, rule.by, minute);
            json!({
                "alert": rule.alert, "severity": rule.severity.name(), "summary": rule.summary,
                "title": title, "unit": unit, "place": place, "value": value, "limit": rule.limit,
            })
        });
        let resources = self.layout.resources.iter().map(|resource| {
            let (place, value) = highest(resource.used, resource.by, recent);
            json!({
                "title": resource.title, "advice": resource.advice,
                "place": place, "value": value, "limit": resource.limit,
            })
        });
        let view = json!({
            "server": server,
            "pages": Vec::from_iter(pages.iter().map(|page| page.title)),
            "title": page.title,
            "range_seconds": range.seconds(),
            "ages": Vec::from_iter(points.iter().map(|point| rounded(now - point.at))),
            "checks": Value::from_iter(checks),
            "resources": Value::from_iter(resources),
            "figures": Value::from_iter(figures),
            "panels": Value::from_iter(panels),
            "table": table(&page.table, recent),
        });
        Some(view.to_string())
    }
}

/// The group with the highest value, and that value.
fn highest(query: Query, by: Option<&str>, window: Window<'_>) -> (String, Option<f64>) {
    let found = query.answer(by, window).into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
    found.map(|(group, value)| (display_name(by, &group), Some(value))).unwrap_or_default()
}

/// Five digits are plenty for a chart, and keep its JSON short.
fn rounded(value: f64) -> f64 {
    format!("{value:.4e}").parse().expect("a number reads back")
}

fn chart(panel: &Panel, number: usize, points: &[&Point]) -> Value {
    /// More lines than this cannot be told apart.
    const SHOWN_MAX: usize = 8;
    // A rate or a size matters by its total, and a time by how often there was one.
    let is_typical = matches!(panel.each, Some(Query::Quantile(..) | Query::Mean(_)));
    let mut weights = BTreeMap::<&str, f32>::new();
    for (name, value) in points.iter().flat_map(|point| &point.panels[number]) {
        *weights.entry(name).or_default() += if is_typical { 1.0 } else { *value };
    }
    let mut names = Vec::from_iter(panel.lines.iter().map(|(name, _)| *name));
    let mut shown = names.len();
    if panel.by.is_some() {
        names.extend(weights.keys().filter(|name| weights[*name] > 0.0));
        names.sort_by(|a, b| weights[b].total_cmp(&weights[a]));
        let least_share = if is_typical { 0.1 } else { 0.001 };
        let matters = |name: &&&str| weights[**name] >= weights[names[0]] * least_share;
        shown = names.iter().take(SHOWN_MAX).filter(matters).count();
    }
    let line = |name: &&str| {
        let value = |point: &&Point| {
            let found = point.panels[number].iter().find(|(own, _)| **own == **name);
            found.map(|(_, value)| rounded((*value).into()))
        };
        json!({"name": name, "values": Vec::from_iter(points.iter().map(value))})
    };
    json!({
        "title": panel.title, "help": panel.help, "unit": panel.unit, "by": panel.by,
        "lines": Value::from_iter(names[..shown].iter().map(line)),
        "hidden": names.len() - shown,
    })
}

fn table(table: &Table, window: Window<'_>) -> Value {
    let answer = |column: &Figure| column.query.answer(Some(table.by), window);
    let answers = Vec::from_iter(table.columns.iter().map(answer));
    let groups = BTreeSet::from_iter(answers.iter().flat_map(|answer| answer.keys()));
    let row = |group: &String| {
        let values = Vec::from_iter(answers.iter().map(|answer| answer.get(group)));
        json!({"name": display_name(Some(table.by), group), "values": values})
    };
    let columns =
        table.columns.iter().map(|column| json!({"title": column.title, "unit": column.unit}));
    json!({
        "by": table.by, "when_empty": table.when_empty,
        "columns": Value::from_iter(columns), "rows": Value::from_iter(groups.into_iter().map(row)),
    })
}
