//! How the cores talk, sleep and wake.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use roundhouse_perf::report::{Metric, Section, Unit};

use super::{Plan, Workload, metrics};
use crate::generator::{Load, Pace};
use crate::interrupt;
use crate::machine::Placement;
use crate::options::{Shape, name_of};
use crate::session::Session;
use crate::table::{Table, TableSpec};

const REQUESTS: Metric = Metric::context("requests", Unit::Count);
pub const CPU_SHARE: Metric = Metric::result("cpu", Unit::Share);

/// A server may still be sealing or preparing its log this long after its last write.
const WIND_DOWN: Duration = Duration::from_secs(1);

pub fn cross_core(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::CrossCore;
    let plan = Plan { placement: &plan.shards(2), ..plan };
    let server = session.subject(plan.placement)?;
    let table = Table::filled(&server, TableSpec { spaces: 1, ..plan.table(workload) })?;
    for &shape in workload.shapes(plan.options) {
        for requests in [Workload::Select, Workload::Update] {
            let section = plan.traffic_section(workload, shape).with("requests", name_of(requests));
            let run = |_: &Session<'_>, section: &mut Section, run| {
                let load = plan.load(requests, &table, shape, run);
                for (subject, shard) in [("other shard", 1), ("same shard", 0)] {
                    let sockets = server.sockets_on_shard(shape.connections, shard)?;
                    let measurement = server.measure_beside(&load, &sockets, || Ok(()))?;
                    metrics::record_load(section, subject, &measurement);
                }
                Ok(())
            };
            let runs = workload.runs(plan.options);
            session.measure(runs, section, run, metrics::note_generator_limit)?;
        }
    }
    Ok(())
}

pub fn bursts(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let (workload, wait_limit) = (Workload::Bursts, plan.options.wait_limit);
    // A second thread would break the first one's silences.
    let one_thread =
        Placement { load: plan.placement.load[..1].to_vec(), ..plan.placement.clone() };
    let servers = session.servers(&one_thread, &["fsync"])?;
    let tables = plan.fill(workload, &servers)?;
    for &shape in workload.shapes(plan.options) {
        let duration = humantime::format_duration(workload.duration(plan.options));
        let section = plan.traffic_section(workload, shape).with("duration", duration);
        let run = |_: &Session<'_>, section: &mut Section, run| {
            for (server, table) in servers.iter().zip(&tables) {
                let load = plan.load(workload, table, shape, run);
                let load = Load { pace: Pace::Bursts, wait_limit, ..load };
                let measurement = server.measure(&load, shape.connections)?;
                let latencies = &measurement.outcome.latencies;
                let longest = latencies.quantile(1.0);
                ensure!(
                    longest <= wait_limit,
                    "{} left a request waiting {longest:?}",
                    server.name
                );
                section.record(&server.name, REQUESTS, latencies.count() as f64);
                metrics::record_waits(section, &server.name, &measurement);
            }
            Ok(())
        };
        session.measure(workload.runs(plan.options), section, run, |section| {
            section.notes.push(format!("No request waited over {wait_limit:?}."));
        })?;
    }
    Ok(())
}

pub fn idle(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::Idle;
    let servers = session.servers(plan.placement, &["write"])?;
    plan.fill(workload, &servers)?;
    let run = |_: &Session<'_>, section: &mut Section, _| {
        for server in &servers {
            let _silent_clients = server.sockets(Shape::OF_2011.connections)?;
            interrupt::sleep(WIND_DOWN)?;
            let (start, cpu_before) = (Instant::now(), server.process().cpu_time()?);
            interrupt::sleep(workload.duration(plan.options))?;
            let used = server.process().cpu_time()? - cpu_before;
            section.record(&server.name, CPU_SHARE, used.div_duration_f64(start.elapsed()));
        }
        Ok(())
    };
    session.measure(workload.runs(plan.options), plan.section(workload), run, |_| ())
}
