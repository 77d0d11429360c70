//! A session store in which a quarter of the keys expire, scattered among the others, while those
//! are read and written at half the peak rate.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use roundhouse_perf::report::{Metric, Section, Unit};

use super::steady::{Trial, note_longest_slice};
use super::{Plan, Workload};
use crate::generator::{Lifetime, Load, Operation, Pace, Until};
use crate::interrupt;
use crate::options::Shape;
use crate::server::Server;
use crate::session::Session;
use crate::table::{Table, TableSpec};

/// What the spaces gave back, and what the process gave back to the system, as shares of what each had.
const FREED: Metric = Metric::context("memory_freed", Unit::Share);
const RETURNED: Metric = Metric::context("resident_freed", Unit::Share);
const CONTROL_TIME_MAX: Duration = Duration::from_secs(20);
/// Readying a run takes some seconds, and its load must be going when the first keys expire.
const LEAD_TIME: Duration = Duration::from_secs(5);
/// What a logged delete takes beside its key.
const DELETE_BYTES: usize = 4;

pub fn run(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::Sessions;
    let server = &session.subject(plan.placement)?;
    let all = TableSpec { lifetime: Lifetime::Long, ..plan.table(workload) };
    ensure!(all.keys >= 4, "sessions needs at least 4 keys");
    let (started, _filled) = (Instant::now(), Table::filled(server, all)?);
    // Twice what setting a quarter of the keys should take.
    let notice = started.elapsed() / 2 + LEAD_TIME;
    let keys = all.keys - all.keys.div_ceil(4);
    let lasting = &Table::of_items(TableSpec { keys, lifetime: Lifetime::Lasting, ..all });
    for &shape in workload.shapes(plan.options) {
        let load = plan.load(workload, lasting, shape, 0);
        let peak = Load { until: Until::Elapsed(Duration::from_secs(1)), ..load };
        let rate = (server.measure(&peak, shape.connections)?.outcome.rate() / 2.0).ceil();
        let section = plan.traffic_section(workload, shape).with("fixed_rate", rate);
        let run = |session: &Session<'_>, section: &mut Section, run| {
            let load =
                Load { pace: Pace::Rate(rate), ..plan.load(workload, lasting, shape, run + 1) };
            let doomed = TableSpec { keys: all.keys - keys, ..all };
            let time = workload.duration(plan.options);
            expire(session, section, server, shape, load, doomed, (notice, time))
        };
        session.measure(workload.runs(plan.options), section, run, note_longest_slice)?;
    }
    Ok(())
}

/// Has the `doomed` keys expire over `time`, which starts after `notice`.
fn expire(
    session: &Session<'_>,
    section: &mut Section,
    server: &Server,
    shape: Shape,
    load: Load<'_>,
    doomed: TableSpec,
    (notice, time): (Duration, Duration),
) -> Result<()> {
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let (from, seconds) = ((now() + notice).as_secs(), time.as_secs().max(1));
    let lifetime = Lifetime::Doomed { from: from as u32, seconds: seconds as u32 };
    server.for_each_key(&Table::of_items(TableSpec { lifetime, ..doomed }), Operation::Replace)?;
    let ((_, used), resident) = (server.holdings()?, server.process().resident_bytes()?);
    let start = Duration::from_secs(from);
    ensure!(now() < start, "the keys began to expire before all were set");

    let mut trial = Trial::new(server, shape, section)?;
    let load = Load { until: Until::Stopped, ..load };
    interrupt::sleep(start.saturating_sub(now() + LEAD_TIME))?;
    let through = trial.through(&load, |_| {
        interrupt::sleep((start + Duration::from_secs(seconds)).saturating_sub(now()))
    })?;
    server.wait_until_quiet()?;
    let ((tuples, left), wanted) = (server.holdings()?, load.table.spec.keys);
    ensure!(tuples == u64::from(wanted), "{tuples} items are left, and {wanted} should be");

    let (elapsed, logged) =
        (through.outcome.elapsed, doomed.keys as usize * (doomed.key_bytes + DELETE_BYTES));
    let time = elapsed.min(CONTROL_TIME_MAX);
    trial.control(&load, (logged as f64 * time.div_duration_f64(elapsed)) as u64, time, session)?;
    section.record(&server.name, FREED, 1.0 - left as f64 / used as f64);
    section.record(&server.name, RETURNED, 1.0 - server.process().resident_bytes()? / resident);
    Ok(())
}
