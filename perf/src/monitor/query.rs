//! Questions about metrics, which are answered here from two readings or put to Prometheus.

use std::collections::BTreeMap;

use super::readings::{Family, Kind, Readings, Value};

#[derive(Clone, Copy, Debug)]
pub enum Query {
    /// The latest value.
    Level(&'static Family),
    /// A counter's growth per second, or a histogram's number of values per second.
    Rate(&'static Family),
    Quantile(&'static Family, f64),
    Mean(&'static Family),
    Sum(&'static Query, &'static Query),
    Ratio(&'static Query, &'static Query),
}

/// A stretch of time, by the readings at its ends.
#[derive(Clone, Copy)]
pub(super) struct Window<'a> {
    pub before: &'a Readings,
    pub now: &'a Readings,
    pub seconds: f64,
}

/// By the value of the label that was grouped by, or under "" if there was none.
pub(super) type Answer = BTreeMap<String, f64>;

impl Query {
    /// A group for which there is no answer, such as the mean of nothing, is left out.
    pub(super) fn answer(self, by: Option<&str>, window: Window<'_>) -> Answer {
        let of = |family, is_change, measure: &dyn Fn(&Value) -> Option<f64>| -> Answer {
            let groups = window.groups(family, by, is_change).into_iter();
            groups.filter_map(|(group, value)| Some((group, measure(&value)?))).collect()
        };
        let join = |a: &Self, b: &Self, combine: fn(f64, f64) -> f64| -> Answer {
            let (left, right) = (a.answer(by, window), b.answer(by, window));
            let both = |(group, a)| right.get(&group).map(|&b| (group, combine(a, b)));
            left.into_iter().filter_map(both).collect()
        };
        let mut answer = match self {
            Self::Level(family) => of(family, false, &|value| Some(value.number)),
            Self::Rate(family) => of(family, true, &|value| {
                Some((value.number + value.distribution.count() as f64) / window.seconds)
            }),
            Self::Quantile(family, share) => of(family, true, &|value| {
                Some(value.distribution.quantile(share)? as f64 / family.divisor())
            }),
            Self::Mean(family) => of(family, true, &|Value { distribution, .. }| {
                Some(distribution.sum() / distribution.count() as f64 / family.divisor())
            }),
            Self::Sum(a, b) => join(a, b, |a, b| a + b),
            Self::Ratio(a, b) => join(a, b, |a, b| a / b),
        };
        answer.retain(|_, value| value.is_finite());
        answer
    }

    /// The same question in PromQL, for each instance that `selector` matches.
    pub(super) fn promql(self, by: Option<&str>, selector: &str, window: &str) -> String {
        let groups = by.map_or("instance".into(), |label| format!("instance, {label}"));
        let rate = |family: &Family, suffix, more| {
            format!("sum by ({groups}{more}) (rate({}{suffix}{selector}[{window}]))", family.name)
        };
        let part = |query: &Self| query.promql(by, selector, window);
        match self {
            Self::Level(family) => format!("sum by ({groups}) ({}{selector})", family.name),
            Self::Rate(family) if family.kind == Kind::Counter => rate(family, "", ""),
            Self::Rate(family) => rate(family, "_count", ""),
            Self::Quantile(family, share) => {
                format!("histogram_quantile({share}, {})", rate(family, "_bucket", ", le"))
            }
            Self::Mean(family) => {
                format!("({} / {})", rate(family, "_sum", ""), rate(family, "_count", ""))
            }
            Self::Sum(a, b) => format!("({} + {})", part(a), part(b)),
            Self::Ratio(a, b) => format!("({} / {})", part(a), part(b)),
        }
    }
}

impl Window<'_> {
    /// Sums the family's latest values, or their changes. A new series has no change yet.
    fn groups(self, family: &Family, by: Option<&str>, is_change: bool) -> BTreeMap<String, Value> {
        let at = by.map(|label| family.label_position(label).expect("the family has this label"));
        let mut groups = BTreeMap::<String, Value>::new();
        for (labels, now) in self.now.series(family) {
            let value = match self.before.get(family, labels) {
                _ if !is_change => now,
                None => continue,
                Some(before) => &Value {
                    number: now.number
                        - if before.number <= now.number { before.number } else { 0.0 },
                    distribution: now.distribution.since(&before.distribution),
                },
            };
            groups
                .entry(at.map_or_else(String::new, |at| labels[at].clone()))
                .or_default()
                .merge(value);
        }
        groups
    }
}
