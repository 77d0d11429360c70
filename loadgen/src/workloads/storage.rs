//! What stored tuples cost: memory, the time to snapshot them and the time to load them again.

use std::time::Duration;

use anyhow::Result;
use roundhouse_perf::report::{Metric, Section, Unit};

use super::{Plan, Workload};
use crate::generator::{Distribution, Load, Operation, Until};
use crate::interrupt;
use crate::options::name_of;
use crate::server::Server;
use crate::session::Session;
use crate::table::{Table, TableSpec};

const MEMORY_PER_TUPLE: Metric = Metric::result("memory_per_tuple", Unit::Bytes);
const RESIDENT: Metric = Metric::result("resident", Unit::Bytes);
const TIME: Metric = Metric::result("time", Unit::Seconds);
const TIME_PER_TUPLE: Metric = Metric::result("time_per_tuple", Unit::Seconds);
const FILE_SIZE: Metric = Metric::result("file_size", Unit::Bytes);

const WARM_UP_ROUNDS: u32 = 200;
/// Lets a server finish its background work before its memory is read.
const SETTLE: Duration = Duration::from_millis(300);

pub fn memory(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::Memory;
    let spec = plan.table(workload);
    let run = |session: &Session<'_>, section: &mut Section, _| {
        // New servers each time: a used one would fill the memory that it had freed.
        for server in session.servers(plan.placement, &["write"])? {
            let table = Table::empty(&server, spec)?;
            let settled =
                || interrupt::sleep(SETTLE).and_then(|()| server.process().resident_bytes());
            // Buffers and stacks for requests in flight are no cost of a tuple. So there are few,
            // and they are resident beforehand: the same traffic first rewrites a single key.
            let insert = Load::each_key(&table, Operation::Insert);
            let one_key = Table::empty(&server, TableSpec { keys: 1, ..spec })?;
            let warm_up = Load {
                table: &one_key,
                write: Operation::Replace,
                distribution: Some(Distribution::Uniform),
                until: Until::Sent(WARM_UP_ROUNDS * insert.depth as u32),
                ..insert
            };
            let sockets = server.sockets(2)?;
            server.measure_beside(&warm_up, &sockets, || Ok(()))?;
            let before = settled()?;
            server.measure_beside(&insert, &sockets, || Ok(()))?;
            let after = settled()?;
            section.record(&server.name, MEMORY_PER_TUPLE, (after - before) / f64::from(spec.keys));
            section.record(&server.name, RESIDENT, after);
        }
        Ok(())
    };
    session.measure(workload.runs(plan.options), plan.section(workload), run, |_| ())
}

pub fn snapshot(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::Snapshot;
    let servers = session.servers(plan.placement, &["write"])?;
    let tables = plan.fill(workload, &servers)?;
    for server in &servers {
        // Otherwise the first snapshot would compete with the write-back of an unsynced log.
        plan.options.page_cache.prepare(&server.process().data_folder())?;
    }
    let run = |_: &Session<'_>, section: &mut Section, _| {
        for (server, table) in servers.iter().zip(&tables) {
            // A server may skip a space that has not changed since its last snapshot.
            touch_each_space(server, table, Operation::Update)?;
            let (time, bytes) = server.snapshot(&mut server.endpoint.connect()?)?;
            record_time(section, server, table, time);
            section.record(&server.name, FILE_SIZE, bytes as f64);
        }
        Ok(())
    };
    session.measure(workload.runs(plan.options), plan.section(workload), run, |_| ())
}

pub fn restart(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let (workload, page_cache) = (Workload::Restart, plan.options.page_cache);
    let mut servers = session.servers(plan.placement, &["write"])?;
    let tables = plan.fill(workload, &servers)?;
    for source in ["wal", "snapshot"] {
        for server in servers.iter().filter(|_| source == "snapshot") {
            server.snapshot(&mut server.endpoint.connect()?)?;
        }
        let section = plan.section(workload).with("from", source);
        let section = section.with("page_cache", name_of(page_cache));
        let run = |_: &Session<'_>, section: &mut Section, run| {
            for (server, table) in servers.iter_mut().zip(&tables) {
                let start = server.restart(page_cache)?;
                touch_each_space(server, table, Operation::Select)?;
                record_time(section, server, table, start.elapsed());
                section.record(&server.name, RESIDENT, server.process().resident_bytes()?);
                if run == 0 {
                    // A quick start counts only if every tuple came back.
                    server.for_each_key(table, Operation::Select)?;
                }
            }
            Ok(())
        };
        session.measure(workload.runs(plan.options), section, run, |_| ())?;
    }
    Ok(())
}

fn touch_each_space(server: &Server, table: &Table, operation: Operation) -> Result<()> {
    let until = Until::Sent(table.spec.spaces.min(table.spec.keys));
    server.measure(&Load { until, ..Load::each_key(table, operation) }, 1).map(drop)
}

fn record_time(section: &mut Section, server: &Server, table: &Table, time: Duration) {
    section.record(&server.name, TIME, time.as_secs_f64());
    section.record(&server.name, TIME_PER_TUPLE, time.as_secs_f64() / f64::from(table.spec.keys));
}
