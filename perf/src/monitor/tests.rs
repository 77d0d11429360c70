use serde_json::{Value, json};

use super::Query::{Level, Quantile, Rate};
use super::*;
use crate::distribution::Distribution;
use crate::report::Unit;

const SENT: Family = Family::counter("sent_total", &["name"], "Sent.");
const HOME: Family = Family::attribute("home", &["name"], "Home.");
const WAITS: Family = Family::times("wait_seconds", &[], "Waits.");

const LAYOUT: Layout = Layout {
    pages: &[&Page {
        title: "All",
        figures: &[Figure::new("p50", Unit::Seconds, Quantile(&WAITS, 0.5))],
        panels: &[Panel::by("Sent", Unit::PerSecond, Rate(&SENT), "name", "")],
        table: Table {
            by: "name",
            columns: &[Figure::new("Sent", Unit::Count, Level(&SENT))],
            when_empty: "",
        },
    }],
    rules: &[],
    resources: &[],
};

fn page(history: &History, range: Range, now: f64) -> Value {
    serde_json::from_str(&history.page_json("all", range, now, Value::Null).unwrap()).unwrap()
}

#[test]
fn the_text_escapes_names_and_sums_buckets() {
    let (mut readings, mut waits) = (Readings::default(), Distribution::default());
    readings.add(&SENT, &["a\"\\\nb"], 2.0);
    readings.add(&SENT, &["a\"\\\nb"], 3.0);
    waits.record(20_000, 2);
    waits.record(60_000_000_000, 1);
    readings.add_all(&WAITS, &[], &waits);
    let text = readings.to_string();
    for line in [
        r#"sent_total{name="a\"\\\nb"} 5"#,
        r#"wait_seconds_bucket{le="0.00001"} 0"#,
        r#"wait_seconds_bucket{le="0.000025"} 2"#,
        r#"wait_seconds_bucket{le="10"} 2"#,
        r#"wait_seconds_bucket{le="+Inf"} 3"#,
        "wait_seconds_sum 60.00004",
        "wait_seconds_count 3",
    ] {
        assert!(text.lines().any(|own| own == line), "{line} in {text}");
    }
}

#[test]
fn a_roster_bounds_names_keeps_the_heaviest_and_never_lowers_a_counter() {
    let (mut random, mut roster) = (fastrand::Rng::with_seed(1), Roster::new("name", &[&SENT], 5));
    let (mut counts, mut last_other) = ([0.0; 40], 0.0);
    for _ in 0..300 {
        counts[random.usize(..40)] += 2f64.powi(random.i32(0..20));
        let mut readings = Readings::default();
        for (name, count) in counts.iter().enumerate() {
            readings.add(&SENT, &[&name.to_string()], *count);
            readings.add(&HOME, &[&name.to_string()], 1.0);
        }
        roster.apply(&mut readings);
        assert_eq!((readings.series(&SENT).count(), readings.series(&HOME).count()), (6, 5));
        let of = |name: String| readings.get(&SENT, &[name]).map(|value| value.number);
        let kept = (0..40).filter_map(|name| of(name.to_string())).fold(f64::MAX, f64::min);
        let outsiders = (0..40).filter(|name| of(name.to_string()).is_none());
        assert!(outsiders.map(|name| counts[name]).all(|count| count <= 2.0 * kept + 1.0));
        let other = of("(other)".into()).unwrap();
        assert!(other >= last_other);
        last_other = other;
    }
}

#[test]
fn history_shows_rates_and_recent_quantiles_and_forgets_the_distant_past() {
    let (mut history, mut waits) = (History::new(&LAYOUT), Distribution::default());
    assert_eq!(page(&history, Range::Hour, 0.0)["figures"][0]["value"], Value::Null);
    for second in 0..=4000 {
        let mut readings = Readings::default();
        readings.add(&SENT, &["busy"], f64::from(second) * 7.0);
        readings.add(&SENT, &["idle"], 1.0);
        waits.record(if second < 3990 { 9_000_000 } else { 100 }, 1);
        readings.add_all(&WAITS, &[], &waits);
        history.record(second.into(), readings.into());
    }
    for (range, points) in [(Range::FiveMinutes, 301), (Range::Hour, 360), (Range::SixHours, 66)] {
        let page = page(&history, range, 4000.0);
        assert_eq!(
            page["panels"][0]["lines"],
            json!([{"name": "busy", "values": vec![7.0; points]}])
        );
        assert_eq!(page["figures"][0]["value"], 1e-7);
        assert_eq!(page["table"]["rows"][1], json!({"name": "idle", "values": [1.0]}));
    }
}
