//! Follows log files through rotations and crashes, and sends each line once.
//!
//! Three threads form a line: the follower reads and numbers, the ledger records what the numbers
//! stand for, and the sender delivers. None of them needs io_uring.

mod family;
mod fingerprint;
mod follower;
mod identify;
mod ledger;
mod names;
mod outbox;
mod read;
mod records;
mod replay;
mod roster;
mod rules;
mod sender;
mod source;
mod stream;
mod survey;

use std::path::PathBuf;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Result, ensure};
use roundhouse_alerts::Alerts;
use roundhouse_formats::config::{self, Address, Followed};
use roundhouse_formats::stored::tail::Change;
use roundhouse_io::process::{StopSignals, raise_file_limit};
use roundhouse_io::tls::ClientTls;

use follower::{Event, Follower};
use ledger::Ledger;
use outbox::Outbox;
use roster::Roster;
use rules::Rule;
use source::Facts;

/// For sockets, the checkpoint, and files that are open only while they are read.
const SPARE_DESCRIPTORS: u64 = 48;

pub struct Options {
    /// The most preferred comes first.
    pub servers: Vec<Address>,
    pub tls: Option<ClientTls>,
    pub state: PathBuf,
    pub files: Vec<Followed>,
    pub waits: Waits,
    pub alerts: config::Alerts,
    /// End once what the files hold is acknowledged.
    pub once: bool,
}

/// How long a file must be quiet before something is taken to be over.
#[derive(Clone, Copy)]
pub struct Waits {
    /// For its last multi-line record.
    pub flush: Duration,
    /// For the whole of a rotated or deleted file.
    pub rotate: Duration,
}

/// Runs until SIGTERM or SIGINT. It must be called before any other thread starts.
pub fn run(options: Options) -> Result<()> {
    let Options { servers, tls, state, files, waits, alerts, once } = options;
    ensure!(!servers.is_empty(), "no server is named to send to");
    let rules = files.iter().map(Rule::compile).collect::<Result<Vec<_>>>()?;
    let signals = StopSignals::hold()?;
    let alerts = Alerts::start(&alerts, "agent")?;
    let ledger = Ledger::open(&state, &alerts)?;
    alerts.remember_in(state.join("alerts.json"));

    let checkpoint = &ledger.checkpoint;
    let open_max = raise_file_limit()?.saturating_sub(SPARE_DESCRIPTORS) as usize;
    let (rules, logs) = (rules.into_iter().flatten().collect(), checkpoint.logs.values().cloned());
    let (mut roster, uncovered) =
        Roster::new(rules, logs.collect(), Facts::at(&state)?.id, open_max);
    let batches = Vec::from_iter(checkpoint.batches.values().cloned());
    let calls = replay::rebuild(&mut roster, &batches)?;
    roster.unmatched_patterns().for_each(|pattern| tracing::warn!("no file matches {pattern} yet"));
    roster.problems().iter().for_each(|problem| tracing::warn!("cannot read {problem}"));

    let next_id = batches.last().map_or(0, |batch| batch.id + 1);
    let mut outbox = Outbox::new(checkpoint.producer, checkpoint.next_number, next_id);
    let calls = batches.iter().zip(calls).map(|(batch, call)| outbox.expect(batch, call)).collect();
    let mut first = Change { next_number: checkpoint.next_number, ..Change::default() };
    first.logs.extend(roster.streams().map(|stream| stream.log.clone()));
    for mut log in uncovered {
        let spans = batches.iter().flat_map(|batch| &batch.runs).flat_map(|run| &run.spans);
        log.offset = spans
            .filter(|span| span.log == log.id)
            .fold(log.offset, |least, span| least.min(span.from));
        if family::is_forgettable(&log) {
            first.forgotten.push(log.id)
        } else {
            first.logs.push(log)
        }
    }

    // The outbox's window bounds each of these channels.
    let ((tell, events), (to_ledger, commits), (to_sender, sendable)) =
        (channel(), channel(), channel());
    let (told, alerted) = (tell.clone(), alerts.clone());
    spawn("ledger", move || ledger.run(commits, to_sender, told, alerted))?;
    let (told, alerted) = (tell.clone(), alerts.clone());
    spawn("sender", move || sender::run(servers, tls, sendable, told, alerted))?;
    spawn("signals", move || drop(signals.wait().map(|()| tell.send(Event::Stop))))?;

    let progress = Default::default();
    let mut follower =
        Follower { roster, outbox, ledger: to_ledger, events, alerts, waits, state, progress };
    follower.record(first, calls);
    follower.run(once)
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
