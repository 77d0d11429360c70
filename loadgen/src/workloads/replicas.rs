//! A primary with one replica: synchronous writes, how fast the replica applies, and joining.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use roundhouse_formats::tuple;
use roundhouse_io::client::Client;
use roundhouse_perf::report::{Metric, Section, Unit};

use super::metrics::{RATE, SERVER_CPU};
use super::{Plan, Workload, throughput};
use crate::generator::Operation;
use crate::machine::Placement;
use crate::process::Program;
use crate::server::Server;
use crate::session::Session;
use crate::table::Table;
use crate::{Options, interrupt};

const TIME: Metric = Metric::result("time", Unit::Seconds);
const PATIENCE: Duration = Duration::from_secs(600);
const MAKE_SYNCHRONOUS: &str = "
    box.cfg{replication_synchro_quorum = 2, replication_synchro_timeout = 60}
    for id = select(1, ...), select(2, ...) - 1 do
        box.space._space:update(id, {{'=', 6, {is_sync = true}}})
        assert(box.space[id].is_sync)
    end";

fn wait_until(what: &str, mut is_so: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !is_so()? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        interrupt::sleep(Duration::from_millis(2))?;
    }
    Ok(())
}

/// It has CPUs of its own if the machine has enough, and otherwise shares the generator's.
fn start_replica(
    session: &Session<'_>,
    options: &Options,
    primary: &Server,
    flags: &[&str],
) -> Result<Server> {
    let Placement { server, load } = &primary.placement;
    let spare =
        session.allowed_cpus.iter().filter(|cpu| !server.contains(cpu) && !load.contains(cpu));
    let cpus = spare.chain(load.iter().cycle()).take(server.len()).copied().collect();
    let placement = Placement { server: cpus, load: load.clone() };
    let (address, scratch) = (&*primary.endpoint.address, session.scratch.path());
    let (program, arguments) = match primary.is_own {
        true => (
            Program::Roundhouse {
                binary: session.roundhouse,
                wal_mode: &options.wal_mode,
                logs: None,
            },
            [&["--replica-of", address], flags].concat(),
        ),
        false => (Program::Tarantool { wal_mode: "fsync" }, vec![address]),
    };
    Server::start_with(program, &arguments, primary.endpoint.password.clone(), scratch, &placement)
}

/// How much of the primary's log a server has applied.
fn position(client: &mut Client) -> Result<u64> {
    let position = client.eval("return box.info.vclock[1]", &tuple![])?.pop();
    position.and_then(|it| it.as_u64()).context("the server has no position")
}

fn wait_for_replica(primary: &Server, replica: &mut Client) -> Result<()> {
    let goal = position(&mut primary.endpoint.connect()?)?;
    wait_until("the replica has caught up", || Ok(position(replica)? >= goal))
}

/// A figure counts only if every tuple has arrived.
fn verify(primary: &Server, replica: &Server, table: &Table) -> Result<()> {
    wait_for_replica(primary, &mut replica.endpoint.connect()?)?;
    replica.for_each_key(table, Operation::Select)
}

pub fn synchronous(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::SyncWrite;
    let primaries = session.servers(plan.placement, &["fsync"])?;
    let (tables, mut replicas) = (plan.fill(workload, &primaries)?, Vec::new());
    for (primary, table) in primaries.iter().zip(&tables) {
        replicas.push(start_replica(session, plan.options, primary, &[])?);
        if primary.is_own {
            let is_in_sync = "return box.info.replication[2].downstream.state == 'in-sync'";
            wait_until("the replica is in sync", || {
                Ok(primary.eval(is_in_sync, &tuple![])? == tuple![true])
            })?;
        } else {
            primary.eval(MAKE_SYNCHRONOUS, &tuple![table.spaces.start, table.spaces.end])?;
        }
    }
    throughput::compare_shapes(session, plan, workload, &primaries, |plan, at, shape, run| {
        throughput::measure(plan, Workload::Update, &primaries[at], &tables[at], shape, run)
    })?;
    (0..primaries.len()).try_for_each(|at| verify(&primaries[at], &replicas[at], &tables[at]))
}

/// The replica is frozen while its primary writes at full speed, and then has the machine to catch
/// up. It syncs what it applies.
pub fn apply(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::ReplicaApply;
    let primaries = session.servers(plan.placement, &["fsync"])?;
    let tables = plan.fill(workload, &primaries)?;
    let start = |primary| start_replica(session, plan.options, primary, &["--async"]);
    let replicas = primaries.iter().map(start).collect::<Result<Vec<_>>>()?;
    for &shape in workload.shapes(plan.options) {
        let run = |_: &Session<'_>, section: &mut Section, run| {
            for ((primary, replica), table) in primaries.iter().zip(&replicas).zip(&tables) {
                let (mut watcher, process) = (replica.endpoint.connect()?, replica.process());
                process.signal(Signal::SIGSTOP)?;
                let written =
                    throughput::measure(plan, Workload::Update, primary, table, shape, run)?;
                let (start, cpu_before) = (Instant::now(), process.cpu_time()?);
                process.signal(Signal::SIGCONT)?;
                wait_for_replica(primary, &mut watcher)?;
                let (time, cpu) = (start.elapsed(), process.cpu_time()? - cpu_before);
                let (writes, name) = (written.outcome.latencies.count() as f64, &primary.name);
                section.record(&format!("{name} replica"), RATE, writes / time.as_secs_f64());
                section.record(&format!("{name} replica"), SERVER_CPU, cpu.as_secs_f64() / writes);
                section.record(&format!("{name} primary"), RATE, written.outcome.rate());
                let cpu = written.server_cpu.unwrap_or_default().as_secs_f64();
                section.record(&format!("{name} primary"), SERVER_CPU, cpu / writes);
            }
            Ok(())
        };
        session.measure(
            workload.runs(plan.options),
            plan.traffic_section(workload, shape),
            run,
            |_| (),
        )?;
    }
    (0..primaries.len()).try_for_each(|at| verify(&primaries[at], &replicas[at], &tables[at]))
}

/// From a new replica's start until it has every tuple on its disk and answers.
pub fn join(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let workload = Workload::Join;
    let primaries = session.servers(plan.placement, &["write"])?;
    let tables = plan.fill(workload, &primaries)?;
    for primary in &primaries {
        primary.snapshot(&mut primary.endpoint.connect()?)?;
    }
    let run = |session: &Session<'_>, section: &mut Section, run| {
        for (primary, table) in primaries.iter().zip(&tables) {
            primaries.iter().try_for_each(Server::wait_until_quiet)?;
            let start = Instant::now();
            let replica = start_replica(session, plan.options, primary, &["--async"])?;
            wait_for_replica(primary, &mut replica.endpoint.connect()?)?;
            section.record(&primary.name, TIME, start.elapsed().as_secs_f64());
            if run == 0 && primary.is_own {
                verify(primary, &replica, table)?;
            }
        }
        Ok(())
    };
    session.measure(workload.runs(plan.options), plan.section(workload), run, |_| ())
}
