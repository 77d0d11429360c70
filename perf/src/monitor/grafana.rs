//! The layout as a dashboard for Grafana to import.

use serde_json::{Value, json};

use super::layout::{Figure, Layout, Panel, display_name};
use super::query::Query;
use crate::report::Unit;

const COLUMNS: usize = 24;

/// Places panels from left to right, and then downwards.
#[derive(Default)]
struct Grid {
    panels: Vec<Value>,
    x: usize,
    y: usize,
    row_height: usize,
}

impl Grid {
    fn place(&mut self, mut panel: Value, width: usize, height: usize) {
        if self.x + width > COLUMNS || height != self.row_height {
            (self.x, self.y, self.row_height) = (0, self.y + self.row_height, height);
        }
        panel["id"] = json!(self.panels.len() + 1);
        panel["gridPos"] = json!({"x": self.x, "y": self.y, "w": width, "h": height});
        self.x += width;
        self.panels.push(panel);
    }
}

impl Layout {
    pub fn grafana_json(&self) -> String {
        let mut grid = Grid::default();
        for page in self.pages {
            grid.place(json!({"type": "row", "title": page.title, "collapsed": false}), COLUMNS, 1);
            for figure in page.figures {
                grid.place(stat(figure), COLUMNS / page.figures.len(), 4);
            }
            page.panels.iter().for_each(|panel| grid.place(time_series(panel), COLUMNS / 3, 8));
        }
        let dashboard = json!({
            "uid": "roundhouse", "title": "Roundhouse", "tags": ["roundhouse"], "schemaVersion": 39,
            "graphTooltip": 1, "refresh": "30s", "time": {"from": "now-1h", "to": "now"},
            "templating": {"list": [
                {"name": "datasource", "label": "Prometheus", "type": "datasource", "query": "prometheus"},
                {
                    "name": "instance", "label": "Server", "type": "query", "datasource": source(),
                    "query": "label_values(roundhouse_ready, instance)", "refresh": 2, "sort": 1,
                },
            ]},
            "panels": grid.panels,
        });
        serde_json::to_string_pretty(&dashboard).expect("every key is a string") + "\n"
    }
}

fn source() -> Value {
    json!({"type": "prometheus", "uid": "${datasource}"})
}

fn target(number: u8, query: Query, by: Option<&str>, legend: &str) -> Value {
    let expr = query.promql(by, r#"{instance="$instance"}"#, "$__rate_interval");
    json!({"refId": char::from(b'A' + number), "expr": expr, "legendFormat": legend})
}

fn unit_name(unit: Unit) -> &'static str {
    match unit {
        Unit::PerSecond => "cps",
        Unit::BytesPerSecond => "Bps",
        Unit::Seconds => "s",
        Unit::Bytes => "decbytes",
        Unit::Share => "percentunit",
        Unit::Count => "short",
    }
}

fn stat(figure: &Figure) -> Value {
    json!({
        "type": "stat", "title": figure.title, "datasource": source(),
        "targets": [target(0, figure.query, None, figure.title)],
        "fieldConfig": {"defaults": {"unit": unit_name(figure.unit)}},
        "options": {"colorMode": "none", "reduceOptions": {"calcs": ["lastNotNull"]}},
    })
}

fn time_series(panel: &Panel) -> Value {
    let each = panel.by.map(|label| display_name(panel.by, &format!("{{{{{label}}}}}")));
    let targets = (0..).zip(panel.queries()).map(|(number, (name, query))| {
        target(number, query, panel.by, each.as_deref().unwrap_or(name))
    });
    json!({
        "type": "timeseries", "title": panel.title, "description": panel.help,
        "datasource": source(), "targets": Value::from_iter(targets),
        "fieldConfig": {"defaults": {
            "unit": unit_name(panel.unit), "min": 0, "custom": {"fillOpacity": 8, "showPoints": "never"},
        }},
        "options": {"tooltip": {"mode": "multi", "sort": "desc"}},
    })
}
