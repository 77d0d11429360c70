//! The layout's rules as a rule file for Prometheus.

use serde_json::json;

use super::layout::{Layout, Rule, Severity, display_name};
use crate::report::Unit;

const HEAD: &str = "\
# Made by `roundhouse generate alerts`. The scrape job must be named roundhouse.
groups:
  - name: roundhouse
    rules:
";

impl Layout {
    pub fn rules_yaml(&self) -> String {
        let down = entry(
            "RoundhouseDown",
            Severity::Critical,
            r#"up{job="roundhouse"} == 0"#,
            1,
            "Prometheus cannot reach the server.",
            "{{ $labels.instance }} does not answer.",
        );
        HEAD.to_owned() + &down + &String::from_iter(self.rules.iter().map(rule))
    }
}

fn rule(rule: &Rule) -> String {
    let Rule { watches, by, limit, .. } = rule;
    let expr = format!("{} > {limit}", watches.query.promql(*by, "", "5m"));
    let place =
        by.map(|label| format!(", {}", display_name(*by, &format!("{{{{ $labels.{label} }}}}"))));
    let value = match watches.unit {
        Unit::Share => "{{ $value | humanizePercentage }}",
        Unit::Seconds => "{{ $value | humanizeDuration }}",
        Unit::Bytes => "{{ $value | humanize }}B",
        Unit::BytesPerSecond => "{{ $value | humanize }}B/s",
        Unit::PerSecond => "{{ $value | humanize }}/s",
        Unit::Count => "{{ $value }}",
    };
    let (title, place) = (watches.title, place.unwrap_or_default());
    let description = format!("{title} on {{{{ $labels.instance }}}}{place}: {value}.");
    entry(rule.alert, rule.severity, &expr, rule.minutes, rule.summary, &description)
}

fn entry(
    alert: &str,
    severity: Severity,
    expr: &str,
    minutes: u32,
    summary: &str,
    description: &str,
) -> String {
    // A JSON string is a YAML string too.
    let [summary, description] = [summary, description].map(|text| json!(text));
    let (severity, anchor) = (severity.name(), alert.to_lowercase());
    format!(
        "      - alert: {alert}
        expr: {expr}
        for: {minutes}m
        labels:
          severity: {severity}
        annotations:
          summary: {summary}
          description: {description}
          runbook: docs/runbook.md#{anchor}
"
    )
}
