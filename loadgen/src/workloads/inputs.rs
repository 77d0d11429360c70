//! The log inputs other than Scribe's. Each has a new server, and all that it stored is read back.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use roundhouse_perf::report::{Metric, Section, Unit};

use super::logs::{check_store, record_rate, run_rsyslog};
use super::{Plan, Workload};
use crate::interrupt;
use crate::logs::{Dialect, Flood, Http, LINE_BYTES, Lines, Tally, category_name, send_plain};
use crate::options::{Peer, Shape};
use crate::process::Process;
use crate::session::Session;

/// What the sender wrote, with the protocol's own bytes.
const SENT: Metric = Metric::result("sent", Unit::BytesPerSecond);
const LOST: Metric = Metric::context("lost", Unit::Share);
const SYSLOG_HEADER: &[u8] = b"<134>Mar  9 14:05:00 web1 shop[4021]: ";
const DATAGRAMS_PER_SEND: usize = 50;
const STANDSTILL_MAX: Duration = Duration::from_secs(30);
/// A server that has stored no datagram for this long has no more.
const DATAGRAM_TIME_MAX: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    Scribe,
    Syslog,
    Datagrams,
    Lines,
    Http(Dialect),
}

const INPUTS: [(&str, Input); 8] = [
    ("scribe", Input::Scribe),
    ("syslog tcp", Input::Syslog),
    ("syslog udp", Input::Datagrams),
    ("lines tcp", Input::Lines),
    ("http lines", Input::Http(Dialect::Lines)),
    ("http ndjson", Input::Http(Dialect::Ndjson)),
    ("_bulk", Input::Http(Dialect::Bulk)),
    ("otlp", Input::Http(Dialect::Otlp)),
];

struct Trial<'a> {
    plan: Plan<'a>,
    shape: Shape,
    duration: Duration,
    lines: &'a Lines,
    syslog: &'a Lines,
}

pub fn run(session: &mut Session<'_>, plan: Plan<'_>, workload: Workload) -> Result<()> {
    let (options, lines) = (plan.options, &Lines::generate());
    let syslog =
        &lines.map(|line| [SYSLOG_HEADER, &line[..LINE_BYTES - SYSLOG_HEADER.len()]].concat());
    for &shape in workload.shapes(options) {
        let trial = Trial { plan, shape, duration: workload.duration(options), lines, syslog };
        let section = super::logs::section(plan, workload).with("shape", shape);
        let run = |session: &Session<'_>, section: &mut Section, _| {
            if workload == Workload::LogInputs {
                return INPUTS
                    .iter()
                    .try_for_each(|&(name, input)| trial.ingest(session, section, name, input));
            }
            trial.ingest(session, section, "roundhouse", Input::Syslog)?;
            match options.against {
                Some(Peer::Rsyslog) => {
                    run_rsyslog(session, section, plan, shape, syslog, trial.duration)
                }
                _ => Ok(()),
            }
        };
        session.measure(workload.runs(options), section, run, |_| ())?;
    }
    Ok(())
}

/// Waits until the server has synced so many messages. `blamed` may have said why it never does.
pub(super) fn wait_for_count(http: &Http, count: u64, blamed: &Process) -> Result<()> {
    let (stored, _) = watch_count(http, count, STANDSTILL_MAX)?;
    ensure!(stored == count, "{stored} of {count} lines were stored: {}", blamed.log_tail());
    Ok(())
}

/// The count and the time at which it was first seen, once it is enough or has stood for `patience`.
fn watch_count(http: &Http, enough: u64, patience: Duration) -> Result<(u64, Instant)> {
    let mut seen = (0, Instant::now());
    while seen.0 < enough && seen.1.elapsed() < patience {
        interrupt::sleep(Duration::from_millis(10))?;
        let stored = http.stored()?;
        if stored > seen.0 {
            seen = (stored, Instant::now());
        }
    }
    Ok(seen)
}

impl Trial<'_> {
    /// Where nothing is acknowledged, the time runs until the last line is synced.
    fn ingest(
        &self,
        session: &Session<'_>,
        section: &mut Section,
        name: &str,
        input: Input,
    ) -> Result<()> {
        let Self { plan, shape, duration, .. } = *self;
        let (category, per_call) = (category_name(0), plan.options.lines_per_call.into());
        let settings = format!(
            "[inputs]\nsyslog = 0\nlines = 0\nsyslog_category = '{category}'\nlines_category = '{category}'\n"
        );
        nix::unistd::sync();
        let server = session.collector(plan.placement, &settings)?;
        let process = server.process();
        let http = Http::new(process.address("http")?, &server.endpoint);
        let begin = || anyhow::Ok((Instant::now(), process.cpu_time()?, process.written_bytes()?));
        let (before, (tally, bytes)) = match input {
            Input::Scribe => {
                let mut flood =
                    Flood::new(process.address("scribe")?, shape, self.lines, per_call, 1)?;
                let before = begin()?;
                flood.run(duration)?;
                (before, (flood.tally, flood.sent_bytes()))
            }
            Input::Syslog | Input::Lines => {
                let (port, lines) = if input == Input::Lines {
                    ("lines", self.lines)
                } else {
                    ("syslog", self.syslog)
                };
                let before = begin()?;
                let tally = send_plain(process.address(port)?, shape.connections, lines, duration)?;
                wait_for_count(&http, tally.lines, process)?;
                (before, (tally, tally.lines * (LINE_BYTES as u64 + 1)))
            }
            Input::Http(dialect) => {
                let posts = http.prepare(dialect, &category, self.lines, per_call)?;
                (begin()?, http.flood(&posts, shape.in_flight(), duration)?)
            }
            Input::Datagrams => return self.datagrams(section, name, process, &http, begin()?),
        };
        let seconds = before.0.elapsed().as_secs_f64();
        record_rate(section, name, process, before, tally)?;
        section.record(name, SENT, bytes as f64 / seconds);
        check_store(process, 1, tally)
    }

    /// One message to a datagram, as fast as they go. The rate is that of those that were stored.
    fn datagrams(
        &self,
        section: &mut Section,
        name: &str,
        process: &Process,
        http: &Http,
        (start, cpu, written): (Instant, Duration, u64),
    ) -> Result<()> {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        socket.connect(process.address("syslog")?)?;
        // The kernel cuts each send into datagrams, which spares the sender most of its calls.
        setsockopt(&socket, sockopt::UdpGsoSegment, &(LINE_BYTES as i32))?;
        let sends =
            Vec::from_iter(self.syslog.all().chunks_exact(DATAGRAMS_PER_SEND).map(<[_]>::concat));
        let mut sent = 0;
        for send in
            sends.iter().cycle().take_while(|_| start.elapsed() < self.duration).chain(&sends[..1])
        {
            interrupt::check()?;
            sent += (socket.send(send)? / LINE_BYTES) as u64;
        }
        let (lines, end) = watch_count(http, sent, DATAGRAM_TIME_MAX)?;
        record_rate(
            section,
            name,
            process,
            (start + end.elapsed(), cpu, written),
            Tally::counting(lines),
        )?;
        section.record(
            name,
            SENT,
            (lines * LINE_BYTES as u64) as f64 / (end - start).as_secs_f64(),
        );
        section.record(name, LOST, 1.0 - lines as f64 / sent as f64);

        let known = HashSet::<&Vec<u8>>::from_iter(self.syslog.all());
        let mut reader = process.client(&["log", "read", &category_name(0)]).spawn()?;
        let read = BufReader::new(reader.stdout.take().expect("it was piped")).split(b'\n');
        let intact = read.map_while(Result::ok).filter(|line| known.contains(line)).count();
        reader.wait()?;
        ensure!(
            intact as u64 == lines,
            "{lines} datagrams were stored, and {intact} read back as sent"
        );
        Ok(())
    }
}
