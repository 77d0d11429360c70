//! Requests per second and their latency, beside the peer's and the marks of 2011.

use anyhow::Result;
use roundhouse_perf::report::{Section, Unit};

use super::metrics::{self, RATE};
use super::{Plan, Workload};
use crate::options::Shape;
use crate::server::{Measurement, Server};
use crate::session::Session;
use crate::table::Table;

/// What Tarantool served per second in 2011, at [`Shape::OF_2011`].
const READS_OF_2011: f64 = 260_000.0;
const WRITES_OF_2011: f64 = 100_000.0;

/// The fixed rates of a curve, as shares of a server's peak.
const CURVE_SHARES: [f64; 6] = [0.1, 0.3, 0.5, 0.7, 0.85, 1.0];

fn writes(workload: Workload) -> bool {
    !matches!(workload, Workload::Select | Workload::Connections | Workload::Call | Workload::Sql)
}

pub fn run(session: &mut Session<'_>, plan: Plan<'_>, workloads: &[Workload]) -> Result<()> {
    let any_writes = workloads.iter().copied().any(writes);
    let peer_modes: &[_] = if any_writes { &["write", "fsync"] } else { &["write"] };
    let servers = session.servers(plan.placement, peer_modes)?;
    let tables = plan.fill(workloads[0], &servers)?;
    let mut is_full = true;
    for &workload in workloads {
        // Inserts leave a cache's one table with other keys.
        if !std::mem::replace(&mut is_full, workload != Workload::Insert) && plan.is_of_a_cache() {
            plan.fill(workload, &servers)?;
        }
        // The peer's mode makes no difference to reads.
        let taking_part =
            if writes(workload) { &servers } else { &servers[..servers.len().min(2)] };
        compare_shapes(session, plan, workload, taking_part, |plan, at, shape, run| {
            servers[taking_part.len()..].iter().try_for_each(Server::wait_until_quiet)?;
            measure(plan, workload, &servers[at], &tables[at], shape, run)
        })?;
    }
    Ok(())
}

/// Fills a section for each shape. `measure` gets the plan to follow, a server's position and the
/// number of the run.
pub fn compare_shapes(
    session: &mut Session<'_>,
    plan: Plan<'_>,
    workload: Workload,
    servers: &[Server],
    measure: impl Fn(Plan<'_>, usize, Shape, u32) -> Result<Measurement>,
) -> Result<()> {
    for &shape in workload.shapes(plan.options) {
        let mut section = plan.traffic_section(workload, shape);
        if let Some(rate) = plan.options.rate {
            section = section.with("fixed_rate", rate);
        } else if writes(workload) && plan.options.server.is_none() {
            note_disk_ceiling(&mut section, shape, session.sync_seconds);
        }
        let run = |_: &Session<'_>, section: &mut Section, run| {
            for (at, server) in servers.iter().enumerate() {
                servers.iter().try_for_each(Server::wait_until_quiet)?;
                metrics::record_load(section, &server.name, &measure(plan, at, shape, run)?);
            }
            if run + 1 == workload.runs(plan.options) && plan.options.curve && plan.rate.is_none() {
                for share in CURVE_SHARES {
                    for (at, server) in servers.iter().enumerate() {
                        servers.iter().try_for_each(Server::wait_until_quiet)?;
                        let offered = share
                            * section.median(&server.name, RATE).expect("it was just recorded");
                        let outcome =
                            measure(Plan { rate: Some(offered), ..plan }, at, shape, run)?.outcome;
                        section.trace(&server.name).add_load_point(
                            offered,
                            outcome.rate(),
                            &outcome.latencies,
                        );
                    }
                }
            }
            Ok(())
        };
        session.measure(workload.runs(plan.options), section, run, |section| {
            metrics::note_generator_limit(section);
            if let Some(rate) = plan.options.rate {
                metrics::note_missed_rate(section, rate.into());
            } else if shape == Shape::OF_2011 && !plan.is_of_a_cache() {
                record_mark(section, workload);
            }
        })?;
    }
    Ok(())
}

/// One run. Inserts get a table of their own, so that every run finds the same data.
pub fn measure(
    plan: Plan<'_>,
    workload: Workload,
    server: &Server,
    table: &Table,
    shape: Shape,
    run: u32,
) -> Result<Measurement> {
    let measure =
        |table| server.measure(&plan.load(workload, table, shape, run), shape.connections);
    if workload != Workload::Insert {
        return measure(table);
    }
    let empty = Table::empty(server, table.spec)?;
    let measurement = measure(&empty)?;
    if !plan.is_of_a_cache() {
        { empty }.remove(&server.endpoint)?;
    }
    Ok(measurement)
}

fn record_mark(section: &mut Section, workload: Workload) {
    match workload {
        Workload::Select => section.record("2011 mark", RATE, READS_OF_2011),
        Workload::Insert | Workload::Update | Workload::Replace => {
            section.record("2011 mark", RATE, WRITES_OF_2011)
        }
        _ => {}
    }
}

/// Each synced write waits for at least one sync, and only so many wait at once.
fn note_disk_ceiling(section: &mut Section, shape: Shape, sync_seconds: f64) {
    section.notes.push(format!(
        "A sync takes {}, so with {} in flight the disk caps synced writes at {}.",
        Unit::Seconds.show(sync_seconds),
        shape.in_flight(),
        Unit::PerSecond.show(shape.in_flight() as f64 / sync_seconds)
    ));
}
