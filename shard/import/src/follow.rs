//! Follows the source's log from a snapshot to the cut-over, across broken connections.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use roundhouse_formats::iproto::replication::{self, Vclock};
use roundhouse_io::client::Client;

use crate::changes::Changes;
use crate::progress::Progress;
use crate::{Connect, Copied, Import, source};

/// Transactions that have arrived together are committed as one, for this long at most.
const BATCH_TIME_MAX: Duration = Duration::from_millis(50);
/// The most that the target takes.
const TRANSACTION_BYTES_MAX: usize = 1 << 30;
const RECONNECT_AFTER: Duration = Duration::from_millis(500);

pub struct CutOver {
    pub changes: u64,
    pub vclock: Vclock,
    /// Changes that the source took during the drain, which the target lacks. `None` if the source
    /// no longer answers.
    pub missed: Option<u64>,
}

struct Follower<'a> {
    connect: Connect<'a>,
    replica_set: String,
    changes: Changes,
    progress: Progress,
    /// Of the whole transactions given to `changes`.
    vclock: Vclock,
    stop: &'a AtomicBool,
    until_caught_up: bool,
    /// Known once the cut-over has begun.
    goal: Option<Vclock>,
    /// A break was reported, and has not been mended.
    broken: bool,
}

/// The source's errors, of which some pass, are kept apart from the target's.
enum Failure {
    Source(anyhow::Error),
    Target(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Source(error.into())
    }
}

pub fn run(
    import: Import<'_>,
    copied: Copied,
    stop: &AtomicBool,
    until_caught_up: bool,
) -> Result<CutOver> {
    let mut follower = Follower {
        connect: import.connect,
        replica_set: copied.replica_set,
        changes: Changes::new(import.target, import.filter),
        progress: Progress::new("{spinner} {wide_msg}", 0),
        vclock: copied.vclock.clone(),
        stop,
        until_caught_up,
        goal: None,
        broken: false,
    };
    follower.follow_to_the_end().context("following stopped, so the target lacks later changes")?;
    let vclock = follower.vclock;
    let missed = source::present_vclock(import.connect).ok().map(|present| vclock.behind(&present));
    Ok(CutOver { changes: copied.vclock.behind(&vclock), vclock, missed })
}

impl Follower<'_> {
    fn follow_to_the_end(&mut self) -> Result<()> {
        loop {
            let error = match self.follow_one_connection() {
                Ok(()) => return Ok(()),
                Err(Failure::Target(error)) => return Err(error),
                Err(Failure::Source(error)) => error,
            };
            self.changes.commit()?;
            if !source::may_pass(&error) {
                return Err(
                    error.context(format!("the source cannot go on from vclock {}", self.vclock))
                );
            }
            if !std::mem::replace(&mut self.broken, true) {
                self.progress.note(&format!("lost the source, and will keep trying: {error:#}"));
            }
            self.progress.show(format!("waiting for the source at vclock {}", self.vclock));
            std::thread::sleep(RECONNECT_AFTER);
        }
    }

    /// Returns the connection and the source's vclock.
    fn subscribe(&mut self) -> Result<(Client, Vclock)> {
        // A new identity each time, because the source may not have noticed that the last is gone.
        let instance = uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes());
        let request = replication::subscribe(&instance.into_uuid().to_string(), &self.vclock);
        let mut source = source::ask(self.connect, &request)?;
        let answer = source::next_row(&mut source)?;
        let present = answer.vclock()?;
        ensure!(
            answer.replica_set()? == self.replica_set.as_bytes(),
            "it is now another replica set"
        );
        ensure!(present.behind(&self.vclock) == 0, "it has lost changes, and is back at {present}");
        self.broken = false;
        self.progress.note(&format!("following the source from vclock {}", self.vclock));
        Ok((source, present))
    }

    fn follow_one_connection(&mut self) -> Result<(), Failure> {
        let (mut source, at_subscription) = self.subscribe()?;
        loop {
            let caught_up = self.until_caught_up && self.vclock.behind(&at_subscription) == 0;
            if self.goal.is_none() && (caught_up || self.stop.load(Ordering::Relaxed)) {
                let goal = source::present_vclock(self.connect)?;
                self.progress.note(&format!("cutting over: draining up to vclock {goal}"));
                self.goal = Some(goal);
            }
            if self.goal.as_ref().is_some_and(|goal| self.vclock.behind(goal) == 0) {
                return Ok(());
            }
            let started = Instant::now();
            let mut written_at = self.take_transaction(&mut source)?;
            while source.has_input() && started.elapsed() < BATCH_TIME_MAX {
                written_at = self.take_transaction(&mut source)?;
            }
            self.changes.commit().map_err(Failure::Target)?;
            source.send(&replication::acknowledgement(&self.vclock))?;
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
            let lag = (now - written_at).max(0.0);
            self.progress.show(format!("at vclock {}, lag {lag:.3} s", self.vclock));
        }
    }

    /// Takes a transaction or a heartbeat, and returns when the source wrote it. Nothing of a
    /// transaction is applied until all of it is here, so a break never splits one.
    fn take_transaction(&mut self, source: &mut Client) -> Result<f64, Failure> {
        let (mut rows, mut bodies) = (Vec::new(), Vec::new());
        let (replica, lsn, time) = loop {
            let row = source::next_row(source)?;
            if row.kind == replication::OK && !rows.is_empty() {
                continue;
            }
            if bodies.len() + rows.len() > TRANSACTION_BYTES_MAX {
                return Err(anyhow::anyhow!("its next transaction is over 1 GiB").into());
            }
            rows.push((row.kind, bodies.len()..bodies.len() + row.body.len()));
            bodies.extend_from_slice(row.body);
            if row.ends_transaction {
                break (row.replica, row.lsn, row.time);
            }
        };
        for (kind, body) in rows {
            self.changes.apply(kind, &bodies[body], &self.progress).map_err(Failure::Target)?;
        }
        self.vclock.advance(replica, lsn);
        Ok(time)
    }
}
