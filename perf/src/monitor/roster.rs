//! A bound on the values of a label that clients choose, such as the names of spaces.

use std::collections::{BTreeMap, BTreeSet};

use super::readings::{Family, Kind, Readings, Series};

/// Stands for all names that have no series of their own.
pub const OTHER: &str = "(other)";
/// A member keeps its place until an outsider is this much heavier, so that series seldom change.
const MEMBERS_ADVANTAGE: f64 = 2.0;

pub struct Roster {
    label: &'static str,
    weights: &'static [&'static Family],
    members_max: usize,
    members: BTreeSet<String>,
    /// The last value of each of the others' counters, and what has been added to keep it rising.
    floors: BTreeMap<(&'static str, Vec<String>), (f64, f64)>,
}

impl Roster {
    /// A name weighs the sum of its values in `weights`.
    pub fn new(
        label: &'static str,
        weights: &'static [&'static Family],
        members_max: usize,
    ) -> Self {
        Self { label, weights, members_max, members: BTreeSet::new(), floors: BTreeMap::new() }
    }

    /// Keeps the series of the heaviest names, and sums the rest as `(other)`.
    pub fn apply(&mut self, readings: &mut Readings) {
        self.elect(readings);
        for (family, series) in readings.0.values_mut() {
            let Some(at) = family.label_position(self.label) else { continue };
            let mut others = Series::new();
            let outsiders = series.extract_if(.., |labels, _| !self.members.contains(&labels[at]));
            for (mut labels, value) in outsiders {
                labels[at] = OTHER.into();
                others.entry(labels).or_default().merge(&value);
            }
            if family.kind == Kind::Counter {
                // A name that leaves would lower the sum, which Prometheus takes for a restart.
                for (labels, value) in &mut others {
                    let (last, added) =
                        self.floors.entry((family.name, labels.clone())).or_default();
                    *added = added.max(*last - value.number);
                    value.number += *added;
                    *last = value.number;
                }
            }
            if family.kind != Kind::Attribute {
                series.append(&mut others);
            }
        }
    }

    fn elect(&mut self, readings: &Readings) {
        let mut weights = BTreeMap::<&str, f64>::new();
        for family in self.weights {
            let at = family.label_position(self.label).expect("a weight has the roster's label");
            for (labels, value) in readings.series(family) {
                *weights.entry(&labels[at]).or_default() += value.number;
            }
        }
        weights.remove(OTHER);
        let rank = |(name, weight): (&str, f64)| {
            let advantage = if self.members.contains(name) { MEMBERS_ADVANTAGE } else { 1.0 };
            ((weight + 1.0) * advantage, name.to_owned())
        };
        let mut ranked = Vec::from_iter(weights.into_iter().map(rank));
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.members = ranked.into_iter().take(self.members_max).map(|(_, name)| name).collect();
    }
}
