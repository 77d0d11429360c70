//! What a benchmark found, in a form that knows no workload: a new one only names its metrics.

use std::marker::PhantomData;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::trace::Trace;

/// The version of the JSON form.
const FORMAT: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    PerSecond,
    BytesPerSecond,
    Seconds,
    Bytes,
    /// From 0 to 1.
    Share,
    Count,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Better {
    Higher,
    Lower,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metric {
    pub name: &'static str,
    pub unit: Unit,
    better: Option<Better>,
}

impl Metric {
    /// A result, for which subjects are compared. More is better for a rate, and less for all else.
    pub const fn result(name: &'static str, unit: Unit) -> Self {
        let is_rate = matches!(unit, Unit::PerSecond | Unit::BytesPerSecond);
        Self { name, unit, better: Some(if is_rate { Better::Higher } else { Better::Lower }) }
    }

    /// A result that is no rate, of which more is better.
    pub const fn score(name: &'static str, unit: Unit) -> Self {
        Self { name, unit, better: Some(Better::Higher) }
    }

    /// A circumstance of the run, of which a ratio would mean nothing.
    pub const fn context(name: &'static str, unit: Unit) -> Self {
        Self { name, unit, better: None }
    }
}

/// Values by name, in the order in which they were first given.
#[derive(Clone, Debug, PartialEq)]
pub struct Named<T>(Vec<(String, T)>);

impl<T> Default for Named<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Named<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        self.iter().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &T)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub fn get_or_insert_with(&mut self, name: &str, make: impl FnOnce() -> T) -> &mut T {
        let at = self.0.iter().position(|(known, _)| known == name).unwrap_or(self.0.len());
        if at == self.0.len() {
            self.0.push((name.to_owned(), make()));
        }
        &mut self.0[at].1
    }
}

impl<T: Serialize> Serialize for Named<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Named<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for InOrder<T> {
            type Value = Named<T>;

            fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Named<T>, A::Error> {
                std::iter::from_fn(|| map.next_entry().transpose())
                    .collect::<Result<_, _>>()
                    .map(Named)
            }
        }
        deserializer.deserialize_map(InOrder(PhantomData))
    }
}

/// One metric of one subject, over all runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Series {
    pub unit: Unit,
    pub median: f64,
    pub samples: Vec<f64>,
    /// The first subject's median divided by this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ratio: Option<f64>,
    /// Only a result has this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub better: Option<Better>,
}

/// One workload under one set of parameters. The first subject is compared with each other one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Section {
    pub workload: String,
    pub parameters: Named<String>,
    pub subjects: Named<Named<Series>>,
    pub notes: Vec<String>,
    /// By subject.
    #[serde(skip_deserializing)]
    pub traces: Named<Trace>,
}

impl Section {
    pub fn new(workload: impl ToString) -> Self {
        Self { workload: workload.to_string(), ..Self::default() }
    }

    pub fn with(mut self, parameter: &str, value: impl ToString) -> Self {
        self.parameters.get_or_insert_with(parameter, || value.to_string());
        self
    }

    /// Adds the value that one run gave.
    pub fn record(&mut self, subject: &str, metric: Metric, value: f64) {
        let Metric { name, unit, better } = metric;
        let empty = || Series { unit, median: 0.0, samples: Vec::new(), ratio: None, better };
        let metrics = self.subjects.get_or_insert_with(subject, Named::default);
        let series = metrics.get_or_insert_with(name, empty);
        series.samples.push(value);
        series.median = median(&series.samples);
        self.compare(name);
    }

    pub fn trace(&mut self, subject: &str) -> &mut Trace {
        self.traces.get_or_insert_with(subject, Trace::default)
    }

    pub fn median(&self, subject: &str, metric: Metric) -> Option<f64> {
        Some(self.subjects.get(subject)?.get(metric.name)?.median)
    }

    fn compare(&mut self, metric: &str) {
        let [(_, first), others @ ..] = &mut self.subjects.0[..] else { return };
        let Some(first) = first.get(metric).filter(|series| series.better.is_some()) else {
            return;
        };
        let metrics = others.iter_mut().flat_map(|(_, metrics)| &mut metrics.0);
        for (_, series) in metrics.filter(|(name, _)| name == metric) {
            series.ratio = Some(first.median / series.median).filter(|ratio| ratio.is_finite());
        }
    }
}

/// Of at least one sample.
pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The command, the hardware and the versions that were measured.
    pub setting: Named<String>,
    pub sections: Vec<Section>,
}

impl Report {
    /// Reads all but the traces.
    pub fn from_json(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let text = text.trim_start_matches('\u{feff}');
        let unreadable = |error| format!("this is not a report of `bench --json`: {error}");
        match serde_json::from_str(text).map_err(unreadable)? {
            Version { format: FORMAT } => serde_json::from_str(text).map_err(unreadable),
            Version { format } => {
                Err(format!("the report has format {format}, and this version reads {FORMAT}"))
            }
        }
    }

    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Versioned<'a> {
            format: u32,
            #[serde(flatten)]
            report: &'a Report,
        }
        serde_json::to_string(&Versioned { format: FORMAT, report: self })
            .expect("every key is a string")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATE: Metric = Metric::result("rate", Unit::PerSecond);
    const STEAL: Metric = Metric::context("steal", Unit::Share);

    fn section() -> Section {
        let mut section = Section::new("select").with("shape", "10x10");
        for (ours, theirs) in [(9e6, 4e5), (1.5e6, 6e5), (1e6, 5e5)] {
            section.record("ours", RATE, ours);
            section.record("ours", STEAL, 0.012);
            section.record("theirs", RATE, theirs);
            section.record("theirs", STEAL, 0.5);
        }
        section
    }

    #[test]
    fn json_holds_samples_medians_and_ratios_of_results_only() {
        let report = Report { sections: vec![section()], ..Report::default() };
        let json: serde_json::Value = serde_json::from_str(&report.to_json()).unwrap();
        let theirs = &json["sections"][0]["subjects"]["theirs"];
        let rate = serde_json::json!(
            {"unit": "per_second", "median": 5e5, "samples": [4e5, 6e5, 5e5], "ratio": 3.0, "better": "higher"}
        );
        assert_eq!(theirs["rate"], rate);
        assert_eq!(theirs["steal"].get("ratio"), None);
    }

    #[test]
    fn text_has_a_line_per_subject_and_per_comparison() {
        let lines = [
            "select (shape 10x10)",
            "                    rate  steal",
            "  ours           1.50M/s   1.2%",
            "  theirs          500k/s  50.0%",
            "  ours / theirs    3.00x",
        ];
        assert_eq!(section().to_string().lines().collect::<Vec<_>>(), lines);
    }

    #[test]
    fn the_median_of_an_even_count_lies_between_the_middle_two() {
        assert_eq!(median(&[4.0, 1.0, 2.0, 9.0]), 3.0);
    }
}
