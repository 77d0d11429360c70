//! The value of every metric at one moment.

use std::collections::BTreeMap;

use crate::distribution::Distribution;

/// Longer names are cut, which bounds the size of a scrape.
const LABEL_CHARS_MAX: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Counter,
    Gauge,
    Attribute,
    Times,
    Sizes,
}

/// A metric, and the names of the labels that tell its series apart.
#[derive(Debug)]
pub struct Family {
    pub(super) name: &'static str,
    pub(super) labels: Labels,
    pub(super) help: &'static str,
    pub(super) kind: Kind,
}

type Labels = &'static [&'static str];

impl Family {
    pub const fn counter(name: &'static str, labels: Labels, help: &'static str) -> Self {
        Self { name, labels, help, kind: Kind::Counter }
    }

    pub const fn gauge(name: &'static str, labels: Labels, help: &'static str) -> Self {
        Self { name, labels, help, kind: Kind::Gauge }
    }

    /// A gauge whose sum means nothing, such as a core's number.
    pub const fn attribute(name: &'static str, labels: Labels, help: &'static str) -> Self {
        Self { name, labels, help, kind: Kind::Attribute }
    }

    /// A histogram that is recorded in nanoseconds and shown in seconds.
    pub const fn times(name: &'static str, labels: Labels, help: &'static str) -> Self {
        Self { name, labels, help, kind: Kind::Times }
    }

    /// A histogram of bytes.
    pub const fn sizes(name: &'static str, labels: Labels, help: &'static str) -> Self {
        Self { name, labels, help, kind: Kind::Sizes }
    }

    /// How many recorded units make one that is shown.
    pub(super) fn divisor(&self) -> f64 {
        if self.kind == Kind::Times { 1e9 } else { 1.0 }
    }

    pub(super) fn label_position(&self, label: &str) -> Option<usize> {
        self.labels.iter().position(|own| *own == label)
    }
}

/// A histogram's series uses `distribution`, and any other `number`.
#[derive(Clone, Debug, Default)]
pub(super) struct Value {
    pub number: f64,
    pub distribution: Distribution,
}

impl Value {
    pub fn merge(&mut self, other: &Self) {
        self.number += other.number;
        self.distribution.merge(&other.distribution);
    }
}

/// By the values of the family's labels.
pub(super) type Series = BTreeMap<Vec<String>, Value>;

/// What is added twice under the same labels is summed, which is how cores' shares are joined.
#[derive(Clone, Debug, Default)]
pub struct Readings(pub(super) BTreeMap<&'static str, (&'static Family, Series)>);

impl Readings {
    pub fn add(&mut self, family: &'static Family, labels: &[&str], number: f64) {
        self.value(family, labels).number += number;
    }

    pub fn add_all(&mut self, family: &'static Family, labels: &[&str], values: &Distribution) {
        self.value(family, labels).distribution.merge(values);
    }

    fn value(&mut self, family: &'static Family, labels: &[&str]) -> &mut Value {
        assert_eq!(labels.len(), family.labels.len(), "the labels of {}", family.name);
        let cut = |label: &&str| label.chars().take(LABEL_CHARS_MAX).collect();
        let (_, series) = self.0.entry(family.name).or_insert_with(|| (family, Series::new()));
        series.entry(labels.iter().map(cut).collect()).or_default()
    }

    pub(super) fn series(&self, family: &Family) -> impl Iterator<Item = (&Vec<String>, &Value)> {
        self.0.get(family.name).into_iter().flat_map(|(_, series)| series)
    }

    pub(super) fn get(&self, family: &Family, labels: &[String]) -> Option<&Value> {
        self.0.get(family.name)?.1.get(labels)
    }
}
