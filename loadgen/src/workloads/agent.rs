//! `roundhouse tail`. The agent has the CPUs under test, and its server those of the load.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use roundhouse_perf::report::Section;

use super::cores::CPU_SHARE;
use super::inputs::wait_for_count;
use super::logs::{PEAK_MEMORY, check_files, check_store, record_rate, section, wait_for_files};
use super::{Plan, Workload};
use crate::interrupt;
use crate::logs::{Http, Lines, Tally, category_name};
use crate::machine::Placement;
use crate::options::Peer;
use crate::process::{Process, Program};
use crate::server::Server;
use crate::session::Session;

/// The file has this many lines for each second of `--duration`.
const LINES_PER_SECOND: f64 = 1e6;
const IDLE_FILES: usize = 1000;
/// An agent looks more often at files that have just changed.
const WIND_DOWN: Duration = Duration::from_secs(3);

pub fn ship(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let (workload, lines) = (Workload::Tail, Lines::generate());
    let count = (workload.duration(plan.options).as_secs_f64() * LINES_PER_SECOND) as usize;
    let input = session.scratch.path().join("input.log");
    let tally = write_lines(&input, &lines, count)?;
    let run = |session: &Session<'_>, section: &mut Section, _| {
        let (server, mut agent, http) = prepare(session, plan)?;
        fs::hard_link(&input, agent.folder().join("input.log"))?;
        let before = launch(&mut agent, &input)?;
        wait_for_count(&http, tally.lines, &agent)?;
        record_rate(section, "roundhouse", &agent, before, tally)?;
        check_store(server.process(), 1, tally)?;
        drop((server, agent));
        if plan.options.against != Some(Peer::Rsyslog) {
            return Ok(());
        }
        let program = Program::Rsyslog { config: include_str!("../imfile.conf") };
        let mut peer = Process::new(program, session.scratch.path(), &plan.placement.server, "")?;
        fs::hard_link(&input, peer.folder().join("input.log"))?;
        let before = launch(&mut peer, &input)?;
        wait_for_files(&peer, tally)?;
        record_rate(section, "rsyslog imfile", &peer, before, tally)?;
        check_files(&peer, tally)
    };
    session.measure(
        workload.runs(plan.options),
        section(plan, workload).with("lines", count),
        run,
        |_| (),
    )?;
    Ok(fs::remove_file(input)?)
}

pub fn idle(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let (workload, lines) = (Workload::TailIdle, Lines::generate());
    let run = |session: &Session<'_>, section: &mut Section, _| {
        let (server, mut agent, http) = prepare(session, plan)?;
        let mut tally = Tally::default();
        for number in 0..IDLE_FILES {
            tally.add(write_lines(&agent.folder().join(format!("app{number}.log")), &lines, 10)?);
        }
        agent.spawn()?;
        wait_for_count(&http, tally.lines, &agent)?;
        interrupt::sleep(WIND_DOWN)?;
        let (start, before) = (Instant::now(), agent.cpu_time()?);
        interrupt::sleep(workload.duration(plan.options))?;
        let share = (agent.cpu_time()? - before).div_duration_f64(start.elapsed());
        section.record("roundhouse", CPU_SHARE, share);
        section.record("roundhouse", PEAK_MEMORY, agent.peak_resident_bytes()?);
        ensure!(http.stored()? == tally.lines, "an idle agent sent more lines");
        check_store(server.process(), 1, tally)
    };
    session.measure(
        workload.runs(plan.options),
        section(plan, workload).with("files", IDLE_FILES),
        run,
        |_| (),
    )
}

/// A server, and an agent that will follow `*.log` in its own folder.
fn prepare(session: &Session<'_>, plan: Plan<'_>) -> Result<(Server, Process, Http)> {
    let apart = Placement { server: plan.placement.load.clone(), ..plan.placement.clone() };
    let server = session.collector(&apart, "")?;
    let (process, category) = (server.process(), category_name(0));
    let program = Program::Agent {
        binary: process.binary(),
        to: process.address("scribe")?,
        category: &category,
    };
    let agent = Process::new(program, session.scratch.path(), &plan.placement.server, "")?;
    let http = Http::new(process.address("http")?, &server.endpoint);
    Ok((server, agent, http))
}

/// The time counts from the start of the process, with its input in the page cache.
fn launch(process: &mut Process, input: &Path) -> Result<(Instant, Duration, u64)> {
    nix::unistd::sync();
    std::io::copy(&mut File::open(input)?, &mut std::io::sink())?;
    let start = Instant::now();
    process.spawn()?;
    Ok((start, Duration::ZERO, 0))
}

fn write_lines(path: &Path, lines: &Lines, count: usize) -> Result<Tally> {
    let (mut file, mut tally) = (File::create(path)?, Tally::default());
    for written in (0..count).step_by(lines.all().len()) {
        interrupt::check()?;
        let part = &lines.all()[..lines.all().len().min(count - written)];
        file.write_all(&[&part.join(&b'\n')[..], b"\n"].concat())?;
        tally.add(Tally::of(part));
    }
    Ok(tally)
}
