//! Two reports of the same benchmark, and which of their differences are more than noise.

use std::fmt;

use serde::Serialize;

use crate::report::{Better, Report, Section, Series, Unit, median};
use crate::text::write_table;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Better,
    Worse,
    Same,
}

#[derive(Debug, Serialize)]
pub struct Change {
    metric: String,
    unit: Unit,
    before: f64,
    after: f64,
    /// Both are shares of `before`. The noise is unknown where either side has a single run.
    change: f64,
    noise: Option<f64>,
    verdict: Verdict,
}

#[derive(Debug, Serialize)]
struct SectionChanges {
    section: String,
    changes: Vec<Change>,
    notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    sections: Vec<SectionChanges>,
    notes: Vec<String>,
    pub regressions: usize,
    improvements: usize,
}

impl Comparison {
    /// Judges the results of each section's first subject. A change counts if it exceeds both its
    /// noise and `threshold`, a share of the earlier value.
    pub fn new(before: &Report, after: &Report, threshold: f64) -> Result<Self, &'static str> {
        let (mut sections, mut notes) = (Vec::new(), Vec::new());
        if let (Some(old), Some(new)) =
            (before.setting.get("machine"), after.setting.get("machine"))
            && old != new
        {
            notes.push(format!("The machines differ: {old}, and then {new}."));
        }
        let mut unmatched = Vec::from_iter(&after.sections);
        for old in &before.sections {
            match unmatched.iter().position(|new| is_same_work(old, new)) {
                Some(at) => {
                    sections.push(SectionChanges::new(old, unmatched.remove(at), threshold))
                }
                None => notes.push(format!("Only in the first report: {}", old.title())),
            }
        }
        notes.extend(
            unmatched.iter().map(|new| format!("Only in the second report: {}", new.title())),
        );
        let changes = || sections.iter().flat_map(|section| &section.changes);
        if changes().next().is_none() {
            return Err(
                "the reports have no workload with the same parameters, so nothing can be compared",
            );
        }
        if changes().any(|change| change.noise.is_none()) {
            notes.push(
                "One run tells no noise, so only the threshold judged it. Use --runs 5.".into(),
            );
        }
        let count = |verdict| changes().filter(|change| change.verdict == verdict).count();
        let (regressions, improvements) = (count(Verdict::Worse), count(Verdict::Better));
        Ok(Self { sections, notes, regressions, improvements })
    }
}

fn is_same_work(a: &Section, b: &Section) -> bool {
    let covers = |a: &Section, b: &Section| {
        a.parameters
            .iter()
            .all(|(name, value)| name == "runs" || b.parameters.get(name) == Some(value))
    };
    a.workload == b.workload && covers(a, b) && covers(b, a)
}

impl SectionChanges {
    fn new(before: &Section, after: &Section, threshold: f64) -> Self {
        let (mut changes, mut notes) = (Vec::new(), Vec::new());
        let first = before.subjects.iter().zip(after.subjects.iter()).next();
        if let Some(((old_name, old), (new_name, new))) = first {
            if old_name != new_name {
                notes.push(format!("This compares {old_name} with {new_name}."));
            }
            let change = |(metric, old)| Change::new(metric, old, new.get(metric)?, threshold);
            changes.extend(old.iter().filter_map(change));
        }
        // A peer is the same program both times, so its change is the machine's.
        for (peer, old) in before.subjects.iter().skip(1) {
            let drift = old.iter().find_map(|(metric, old)| {
                Change::new(metric, old, after.subjects.get(peer)?.get(metric)?, threshold)
            });
            if let Some(Change { metric, change, .. }) =
                drift.filter(|drift| drift.verdict != Verdict::Same)
            {
                let percent = change * 100.0;
                notes.push(format!(
                    "The {metric} of {peer} changed by {percent:+.1}%, which points at the machine."
                ));
            }
        }
        Self { section: after.title(), changes, notes }
    }
}

impl Change {
    fn new(metric: &str, old: &Series, new: &Series, threshold: f64) -> Option<Self> {
        let better = new.better.filter(|_| !old.samples.is_empty() && !new.samples.is_empty())?;
        let (before, after) = (median(&old.samples), median(&new.samples));
        let (difference, noise) = (after - before, noise(&old.samples, &new.samples));
        let verdict = if difference.abs() <= noise.unwrap_or(0.0).max(threshold * before.abs()) {
            Verdict::Same
        } else if (difference > 0.0) == (better == Better::Higher) {
            Verdict::Better
        } else {
            Verdict::Worse
        };
        let share = |value: f64| if value == 0.0 { 0.0 } else { value / before.abs() };
        let (metric, unit, change, noise) =
            (metric.into(), new.unit, share(difference), noise.map(share));
        Some(Self { metric, unit, before, after, change, noise, verdict })
    }
}

/// The difference that two sets of runs of the same thing exceed once in a hundred, by Welch's test.
fn noise(a: &[f64], b: &[f64]) -> Option<f64> {
    /// Student's t for 99%, by degrees of freedom from 1.
    const T: [f64; 10] = [63.66, 9.92, 5.84, 4.6, 4.03, 3.71, 3.5, 3.36, 3.25, 3.17];
    let variance_of_mean = |samples: &[f64]| {
        let count = samples.len() as f64;
        let mean = samples.iter().sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|sample| (sample - mean).powi(2)).sum();
        (samples.len() > 1).then(|| (squares / (count - 1.0) / count, count - 1.0))
    };
    let ((a, a_freedom), (b, b_freedom)) = (variance_of_mean(a)?, variance_of_mean(b)?);
    let freedom = ((a + b).powi(2) / (a * a / a_freedom + b * b / b_freedom)).round().max(1.0);
    let t = T.get(freedom as usize - 1).copied().unwrap_or(2.58 + 5.7 / freedom);
    Some(t * (a + b).sqrt())
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for SectionChanges { section, changes, notes } in &self.sections {
            let heading = ["", "before", "after", "change", "noise", ""].map(String::from).to_vec();
            let line = |Change { metric, unit, before, after, change, noise, verdict }: &Change| {
                let verdict = match verdict {
                    Verdict::Better => "better",
                    Verdict::Worse => "WORSE",
                    Verdict::Same => "",
                };
                vec![
                    metric.replace('_', " "),
                    unit.show(*before),
                    unit.show(*after),
                    format!("{:+.1}%", change * 100.0),
                    noise.map_or("unknown".into(), |noise| Unit::Share.show(noise)),
                    verdict.into(),
                ]
            };
            let lines = Vec::from_iter([heading].into_iter().chain(changes.iter().map(line)));
            write_table(out, section, &lines, notes)?;
            writeln!(out)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "{note}"))?;
        writeln!(out, "{} worse, {} better.", self.regressions, self.improvements)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Metric;

    fn report(metric: Metric, samples: &[f64]) -> Report {
        let mut section = Section::new("select").with("runs", samples.len());
        samples.iter().for_each(|&sample| section.record("ours", metric, sample));
        Report::from_json(&Report { sections: vec![section], ..Report::default() }.to_json())
            .unwrap()
    }

    fn verdicts(metric: Metric, before: &[f64], after: &[f64]) -> (usize, usize) {
        let found = Comparison::new(&report(metric, before), &report(metric, after), 0.05).unwrap();
        (found.regressions, found.improvements)
    }

    const RATE: Metric = Metric::result("rate", Unit::PerSecond);
    const WAIT: Metric = Metric::result("p99", Unit::Seconds);

    #[test]
    fn a_change_counts_only_past_its_noise_and_the_threshold_and_in_its_own_direction() {
        let (steady, lower) = ([100.0, 101.0, 99.0, 100.0], [80.0, 81.0, 79.0]);
        assert_eq!(verdicts(RATE, &steady, &lower), (1, 0));
        assert_eq!(verdicts(WAIT, &steady, &lower), (0, 1));
        assert_eq!(verdicts(RATE, &steady, &[80.0, 50.0, 120.0]), (0, 0));
        assert_eq!(verdicts(RATE, &[100.0, 100.0], &[97.0, 97.0]), (0, 0));
        assert_eq!(verdicts(RATE, &[100.0], &[50.0]), (1, 0));
        assert_eq!(verdicts(WAIT, &[0.0, 0.0], &[0.0, 0.0]), (0, 0));
    }

    #[test]
    fn noise_alone_is_seldom_taken_for_a_regression_and_a_real_one_is_found() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut runs =
            |mean: f64| [(); 5].map(|()| mean * (0.8 + 0.2 * (random.f64() + random.f64())));
        let mut found =
            |after| (0..500).map(|_| verdicts(RATE, &runs(100.0), &runs(after)).0).sum::<usize>();
        let (false_alarms, halvings) = (found(100.0), found(50.0));
        assert!(false_alarms <= 15 && halvings >= 495, "{false_alarms}, {halvings}");
    }

    #[test]
    fn reports_of_different_work_are_refused() {
        let mut other = report(RATE, &[1.0]);
        other.sections[0].workload = "insert".into();
        assert!(Comparison::new(&report(RATE, &[1.0]), &other, 0.05).is_err());
    }
}
