//! What every load reports.

use roundhouse_perf::latency::Latencies;
use roundhouse_perf::report::{Metric, Section, Unit};

use crate::generator::Outcome;
use crate::server::Measurement;

pub const RATE: Metric = Metric::result("rate", Unit::PerSecond);
const QUANTILES: [(Metric, f64); 4] = [
    (Metric::result("p50", Unit::Seconds), 0.5),
    (Metric::result("p99", Unit::Seconds), 0.99),
    (Metric::result("p99.9", Unit::Seconds), 0.999),
    (Metric::result("max", Unit::Seconds), 1.0),
];
/// CPU time per request.
pub const SERVER_CPU: Metric = Metric::result("server_cpu", Unit::Seconds);
const LOAD_CPU: Metric = Metric::context("load_cpu", Unit::Seconds);
const LOAD_BUSY: Metric = Metric::context("load_busy", Unit::Share);
const STEAL: Metric = Metric::context("steal", Unit::Share);

/// A generator this busy makes the server wait for it.
const LOAD_BUSY_LIMIT: f64 = 0.9;

pub fn record_quantiles(section: &mut Section, subject: &str, waits: &Latencies) {
    for (metric, share) in QUANTILES {
        section.record(subject, metric, waits.quantile(share).as_secs_f64());
    }
}

pub fn record_waits(section: &mut Section, subject: &str, measurement: &Measurement) {
    record_quantiles(section, subject, &measurement.outcome.latencies);
    section.record(subject, STEAL, measurement.steal_share);
    let Outcome { elapsed, latencies, timeline, .. } = &measurement.outcome;
    section.trace(subject).add_run(*elapsed, latencies, timeline);
}

pub fn record_load(section: &mut Section, subject: &str, measurement: &Measurement) {
    let outcome = &measurement.outcome;
    let requests = outcome.latencies.count() as f64;
    section.record(subject, RATE, outcome.rate());
    record_waits(section, subject, measurement);
    if let Some(cpu) = measurement.server_cpu {
        section.record(subject, SERVER_CPU, cpu.as_secs_f64() / requests);
    }
    section.record(subject, LOAD_CPU, outcome.busy.as_secs_f64() / requests);
    section.record(subject, LOAD_BUSY, outcome.busy_share);
}

pub fn note_generator_limit(section: &mut Section) {
    if let Some(limited) = subjects_whose(section, LOAD_BUSY, |busy| busy >= LOAD_BUSY_LIMIT) {
        section.notes.push(format!(
            "The generator was the limit for {limited}: compare server CPU, or add --threads."
        ));
    }
}

pub fn note_missed_rate(section: &mut Section, asked: f64) {
    if let Some(behind) = subjects_whose(section, RATE, |rate| rate < 0.95 * asked) {
        section.notes.push(format!("The fixed rate was not reached by {behind}."));
    }
}

fn subjects_whose(section: &Section, metric: Metric, is: impl Fn(f64) -> bool) -> Option<String> {
    let names = section.subjects.iter().map(|(subject, _)| subject);
    let names: Vec<_> =
        names.filter(|name| section.median(name, metric).is_some_and(&is)).collect();
    (!names.is_empty()).then(|| names.join(" and "))
}
