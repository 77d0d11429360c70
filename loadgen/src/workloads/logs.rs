//! The log collector. Each run has a new server, and all that it acknowledged is read back.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use roundhouse_perf::latency::Latencies;
use roundhouse_perf::report::{Metric, Section, Unit};

use super::metrics::{self, RATE, SERVER_CPU};
use super::steady::{LONGEST_SLICE, note_longest_slice};
use super::{Plan, Workload, throughput};
use crate::disk::{self, SyncedFile};
use crate::generator::{Load, Pace, Until};
use crate::interrupt;
use crate::logs::{Flood, LINE_BYTES, Lines, Tally, category_name, send_plain};
use crate::machine::{self, Placement};
use crate::options::{Peer, Shape, name_of};
use crate::process::{Process, Program};
use crate::server::{self, Server};
use crate::session::Session;
use crate::table::Table;

pub const PEAK_MEMORY: Metric = Metric::context("peak_memory", Unit::Bytes);
const DISK_RATE: Metric = Metric::context("disk_writes", Unit::BytesPerSecond);
const LOG_RATE: Metric = Metric::context("log_rate", Unit::PerSecond);
const FILE_STORE: &str = "[[logs.store]]\ncategory = 'default'\ntype = 'file'\nfile_path = 'files'\nadd_newlines = true\n";
const FOLLOW_PAUSE: Duration = Duration::from_millis(5);
const DRAIN_TIME_MAX: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Store {
    Builtin { categories: u32 },
    Files,
}

const ONE_CATEGORY: Store = Store::Builtin { categories: 1 };

/// What a workload's runs share.
struct Trial<'a> {
    plan: Plan<'a>,
    shape: Shape,
    duration: Duration,
    lines: &'a Lines,
}

pub fn run(session: &mut Session<'_>, plan: Plan<'_>, workload: Workload) -> Result<()> {
    let (options, lines) = (plan.options, &Lines::generate());
    for &shape in workload.shapes(options) {
        let trial = Trial { plan, shape, duration: workload.duration(options), lines };
        let mut section = section(plan, workload);
        if workload != Workload::LogFollow {
            section = section.with("shape", shape).with("lines_per_call", options.lines_per_call);
        }
        let run = |session: &Session<'_>, section: &mut Section, run| match workload {
            Workload::LogStore => trial.beside_peer(session, section, ONE_CATEGORY),
            Workload::LogFiles => trial.beside_peer(session, section, Store::Files),
            Workload::LogCategories => trial.many_categories(session, section),
            Workload::LogRead => trial.read_back(session, section),
            Workload::LogFollow => trial.follow(session, section),
            _ => trial.beside_tuples(session, section, run),
        };
        session.measure(workload.runs(options), section, run, note_longest_slice)?;
    }
    Ok(())
}

pub fn section(plan: Plan<'_>, workload: Workload) -> Section {
    Section::new(name_of(workload))
        .with("line_bytes", LINE_BYTES)
        .with("cores", machine::list(&plan.placement.server))
        .with("runs", workload.runs(plan.options))
        .with("duration", humantime::format_duration(workload.duration(plan.options)))
}

pub fn run_rsyslog(
    session: &Session<'_>,
    section: &mut Section,
    plan: Plan<'_>,
    shape: Shape,
    lines: &Lines,
    duration: Duration,
) -> Result<()> {
    let program = Program::Rsyslog { config: include_str!("../rsyslog.conf") };
    let mut peer = Process::new(program, session.scratch.path(), &plan.placement.server, "")?;
    nix::unistd::sync();
    let address = peer.start()?;
    let before = (Instant::now(), peer.cpu_time()?, peer.written_bytes()?);
    let sent = send_plain(&address, shape.connections, lines, duration)?;
    wait_for_files(&peer, sent)?;
    record_rate(section, "rsyslog sync", &peer, before, sent)?;
    check_files(&peer, sent)
}

/// Waits until the files under `files/` hold `tally`'s lines.
pub fn wait_for_files(process: &Process, tally: Tally) -> Result<()> {
    let (start, wanted) = (Instant::now(), tally.lines * (LINE_BYTES as u64 + 1));
    let folder = process.folder().join("files");
    let sizes = || disk::files_under(&folder).flat_map(|it| it.metadata());
    while sizes().map(|file| file.len()).sum::<u64>() < wanted {
        ensure!(
            start.elapsed() < DRAIN_TIME_MAX,
            "lines are missing from the files: {}",
            process.log_tail()
        );
        interrupt::sleep(Duration::from_millis(2))?;
    }
    Ok(())
}

pub fn check_files(process: &Process, sent: Tally) -> Result<()> {
    let mut found = Tally::default();
    disk::files_under(&process.folder().join("files"))
        .try_for_each(|it| found.read(File::open(it)?))?;
    ensure!(
        found == sent,
        "{} lines were sent, and the {} in the files differ",
        sent.lines,
        found.lines
    );
    Ok(())
}

pub fn check_store(process: &Process, categories: u32, sent: Tally) -> Result<()> {
    let mut found = Tally::default();
    for category in (0..categories).map(category_name) {
        // A category that no line fell in is an error here, and counts as empty.
        let mut reader =
            process.client(&["log", "read", &category]).stderr(Stdio::null()).spawn()?;
        found.read(reader.stdout.take().expect("it was piped"))?;
        reader.wait()?;
    }
    ensure!(
        found == sent,
        "{} lines were stored, and the {} read back differ",
        sent.lines,
        found.lines
    );
    Ok(())
}

impl Trial<'_> {
    fn start(&self, session: &Session<'_>, store: Store) -> Result<(Server, Flood)> {
        // Deleting the last run's files keeps the disk busy.
        nix::unistd::sync();
        let (settings, categories) = match store {
            Store::Builtin { categories } => ("", categories),
            Store::Files => (FILE_STORE, 1),
        };
        let server = session.collector(self.plan.placement, settings)?;
        let (address, per_call) =
            (server.process().address("scribe")?, self.plan.options.lines_per_call);
        let flood = Flood::new(address, self.shape, self.lines, per_call.into(), categories)?;
        Ok((server, flood))
    }

    /// With a file store, the time runs until the last line is in its file.
    fn ingest(
        &self,
        session: &Session<'_>,
        section: &mut Section,
        subject: &str,
        store: Store,
    ) -> Result<(Server, Tally)> {
        let (server, mut flood) = self.start(session, store)?;
        let (process, start) = (server.process(), Instant::now());
        let (cpu, written) = (process.cpu_time()?, process.written_bytes()?);
        let outcome = flood.run(self.duration).with_context(|| process.log_tail())?;
        if store == Store::Files {
            wait_for_files(process, flood.tally)?;
        }
        record_rate(section, subject, process, (start, cpu, written), flood.tally)?;
        metrics::record_quantiles(section, subject, &outcome.latencies);
        section.trace(subject).add_run(outcome.elapsed, &outcome.latencies, &outcome.timeline);
        match store {
            Store::Builtin { categories } => check_store(process, categories, flood.tally)?,
            Store::Files => check_files(process, flood.tally)?,
        }
        Ok((server, flood.tally))
    }

    fn beside_peer(
        &self,
        session: &Session<'_>,
        section: &mut Section,
        store: Store,
    ) -> Result<()> {
        self.ingest(session, section, "roundhouse", store)?;
        if self.plan.options.against != Some(Peer::Rsyslog) {
            return Ok(());
        }
        run_rsyslog(session, section, self.plan, self.shape, self.lines, self.duration)
    }

    fn many_categories(&self, session: &Session<'_>, section: &mut Section) -> Result<()> {
        let categories = self.plan.options.categories;
        self.ingest(
            session,
            section,
            &format!("{categories} categories"),
            Store::Builtin { categories },
        )?;
        self.ingest(session, section, "1 category", ONE_CATEGORY).map(drop)
    }

    /// The lines were checked in a pass before. The server caches none of them.
    fn read_back(&self, session: &Session<'_>, section: &mut Section) -> Result<()> {
        section.subjects.get_or_insert_with("read", Default::default);
        let (server, stored) = self.ingest(session, section, "ingest", ONE_CATEGORY)?;
        let process = server.process();
        let before = (Instant::now(), process.cpu_time()?, process.written_bytes()?);
        let status =
            process.client(&["log", "read", &category_name(0)]).stdout(Stdio::null()).status()?;
        ensure!(status.success(), "`log read` failed");
        record_rate(section, "read", process, before, stored)
    }

    /// From the sender's receipt of OK until `log read --follow` has printed the line.
    fn follow(&self, session: &Session<'_>, section: &mut Section) -> Result<()> {
        let (server, shape) =
            (session.collector(self.plan.placement, "")?, Shape { connections: 1, depth: 1 });
        let mut sender = Flood::new(server.process().address("scribe")?, shape, self.lines, 1, 1)?;
        let mut reader =
            server.process().client(&["log", "read", &category_name(0), "--follow"]).spawn()?;
        let mut output = BufReader::new(reader.stdout.take().expect("it was piped"));
        let (start, mut waits, mut line) = (Instant::now(), Latencies::default(), Vec::new());
        let followed =
            self.lines.all().iter().cycle().enumerate().try_for_each(|(number, sent)| {
                sender.run(Duration::ZERO).map_err(Some)?;
                let acknowledged = Instant::now();
                line.clear();
                output.read_until(b'\n', &mut line).map_err(|error| Some(error.into()))?;
                // The first also waits for the reader to start.
                waits.record(acknowledged.elapsed().as_nanos() as u64, (number > 0).into());
                if line.strip_suffix(b"\n") != Some(sent) {
                    return Err(Some(anyhow::anyhow!(
                        "the follower printed another line than was sent"
                    )));
                }
                interrupt::sleep(FOLLOW_PAUSE).map_err(Some)?;
                if number == 0 || start.elapsed() < self.duration { Ok(()) } else { Err(None) }
            });
        reader.kill().and_then(|()| reader.wait())?;
        metrics::record_quantiles(section, "roundhouse", &waits);
        followed.err().flatten().map_or(Ok(()), Err)
    }

    /// Selects at half their peak rate beside a flood, then beside the same disk traffic alone.
    fn beside_tuples(&self, session: &Session<'_>, section: &mut Section, run: u32) -> Result<()> {
        let (plan, select, shape) = (self.plan, Workload::Select, Shape::OF_2011);
        let (mut server, mut flood) = self.start(session, ONE_CATEGORY)?;
        let table = &Table::filled(&server, plan.table(select))?;
        let peak = throughput::measure(plan, select, &server, table, shape, run)?.outcome.rate();
        // The flood runs on the generator's CPU, so the generator must not spin there.
        let load = [&plan.placement.load[..], &plan.placement.load[..1]].concat();
        server.placement = Placement { load, ..plan.placement.clone() };
        let (pace, until) = (Pace::Rate((peak / 2.0).ceil()), Until::Stopped);
        let load = Load { pace, until, ..plan.load(select, table, shape, run) };
        let (sockets, mut admin) = (server.sockets(shape.connections)?, server.endpoint.connect()?);
        let (process, written) = (server.process(), server.process().written_bytes()?);
        server::longest_slice(&mut admin)?;
        let measure =
            || server.measure_beside(&load, &sockets, || flood.run(self.duration).map(drop));
        let beside = machine::with_warm_memory(process.cpus(), measure)?;
        let (elapsed, written) = (beside.outcome.elapsed, process.written_bytes()? - written);
        section.record("beside a flood", RATE, beside.outcome.rate());
        metrics::record_waits(section, "beside a flood", &beside);
        section.record(
            "beside a flood",
            LOG_RATE,
            flood.tally.lines as f64 / elapsed.as_secs_f64(),
        );
        section.record(
            "beside a flood",
            LONGEST_SLICE,
            server::longest_slice(&mut admin)?.as_secs_f64(),
        );
        check_store(process, 1, flood.tally)?;

        let file = SyncedFile::create_in(session.scratch.path())?;
        let control =
            server.measure_beside(&load, &sockets, || file.write_paced(written, elapsed))?;
        section.record("control", RATE, control.outcome.rate());
        metrics::record_waits(section, "control", &control);
        Ok(())
    }
}

/// `before` has the moment of the start, and the server's CPU time and written bytes until then.
pub fn record_rate(
    section: &mut Section,
    subject: &str,
    process: &Process,
    (start, cpu, written): (Instant, Duration, u64),
    tally: Tally,
) -> Result<()> {
    let (seconds, lines) = (start.elapsed().as_secs_f64(), tally.lines as f64);
    section.record(subject, RATE, lines / seconds);
    section.record(subject, SERVER_CPU, (process.cpu_time()? - cpu).as_secs_f64() / lines);
    section.record(subject, DISK_RATE, (process.written_bytes()? - written) as f64 / seconds);
    section.record(subject, PEAK_MEMORY, process.peak_resident_bytes()?);
    Ok(())
}
