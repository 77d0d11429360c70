//! The agent's main loop: looks at files, reads what is new, and hands it to the ledger.

use std::ops::Bound;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use roundhouse_alerts::{Alerts, Kind};
use roundhouse_formats::stored::tail::Change;
use roundhouse_io::host;

use crate::Waits;
use crate::outbox::Outbox;
use crate::read::Reader;
use crate::roster::Roster;
use crate::sender::Call;

const TICK: Duration = Duration::from_millis(25);
/// Quiet files are looked at in sweeps, so far apart that each `stat` has this much time to itself.
const SWEEP_TIME_PER_FILE: Duration = Duration::from_micros(500);
const SWEEP_EVERY_MIN: Duration = Duration::from_millis(50);
const TIDY_EVERY: Duration = Duration::from_millis(500);
/// A change that holds up no call waits this long for one to share its sync with.
const NOTE_AFTER: Duration = Duration::from_millis(100);
const STOP_TIME_MAX: Duration = Duration::from_secs(3);
const UNPACKERS_MAX: usize = 4;

pub enum Event {
    Acknowledged(Call),
    Refused(String),
    /// This many changes are durable.
    Recorded(usize),
    Stop,
}

pub struct Follower {
    pub roster: Roster,
    pub outbox: Outbox,
    pub ledger: Sender<(Change, Vec<Call>)>,
    pub events: Receiver<Event>,
    pub alerts: Alerts,
    pub waits: Waits,
    pub state: PathBuf,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    buffer: Vec<u8>,
    /// The family that was read last, so that each gets its turn.
    cursor: PathBuf,
    forgotten: Vec<u64>,
    unrecorded: usize,
    is_stopping: bool,
}

/// A recurring duty.
struct Timer(Instant);

impl Timer {
    fn is_due(&mut self, now: Instant, period: impl FnOnce() -> Duration) -> bool {
        let is_due = now >= self.0;
        if is_due {
            self.0 = now + period();
        }
        is_due
    }
}

impl Follower {
    /// With `once`, ends when all that can be sent now is acknowledged.
    pub fn run(mut self, once: bool) -> Result<()> {
        let [mut folders, mut sweep, mut tick, mut tidy, mut note] =
            [(); 5].map(|()| Timer(Instant::now()));
        let sweep_time = |count: usize| SWEEP_EVERY_MIN.max(SWEEP_TIME_PER_FILE * count as u32);
        while !self.progress.is_stopping {
            let now = Instant::now();
            if folders.is_due(now, || sweep_time(self.roster.folder_count())) {
                self.roster.check_folders();
            }
            self.roster.survey_if_due();
            let families = &mut self.roster.families;
            let is_sweep = sweep
                .is_due(now, || sweep_time(families.values().map(|it| it.polled_count()).sum()));
            let mut is_busy = false;
            let is_tick = tick.is_due(now, || TICK);
            for family in families.values_mut().filter(|_| is_sweep || is_tick) {
                if family.resume_at.take_if(|at| now >= *at).is_some() {
                    family.needs_survey = true;
                }
                if (is_sweep || family.is_busy(now)) && !family.is_in_round && family.is_readable()
                {
                    family.begin_round();
                    family.rest();
                }
                is_busy |= family.is_busy(now) || family.needs_survey;
            }
            let has_read = self.read();
            if tidy.is_due(now, || TIDY_EVERY) {
                self.tidy();
            }
            let is_lively = is_busy || !is_tick || is_sweep || self.outbox.has_acknowledged();
            if has_read
                || is_lively && self.progress.unrecorded == 0 && note.is_due(now, || NOTE_AFTER)
            {
                self.commit();
            }
            if once && is_sweep && !has_read && self.is_done() {
                break;
            }
            let wake_at = if is_lively { tick.0 } else { sweep.0.min(folders.0) };
            self.wait(if has_read { now } else { wake_at });
        }
        self.stop(once)
    }

    /// Takes chunks from the families in turn until a checkpoint's worth is gathered.
    fn read(&mut self) -> bool {
        let families = &mut self.roster.families;
        if !self.outbox.has_room() || !families.values().any(|family| family.is_in_round) {
            return false;
        }
        let streams = families.values().flat_map(|family| &family.streams);
        let unpacking = streams.filter(|stream| stream.is_packed() && stream.source.is_some());
        let unpackers = UNPACKERS_MAX.saturating_sub(unpacking.count());
        let Progress { buffer, cursor, .. } = &mut self.progress;
        let mut reader = Reader { outbox: &mut self.outbox, buffer, waits: self.waits, unpackers };
        let mut has_more = true;
        while std::mem::take(&mut has_more) {
            let last = cursor.clone();
            for part in [
                (Bound::Excluded(&last), Bound::Unbounded),
                (Bound::Unbounded, Bound::Included(&last)),
            ] {
                for (base, family) in families.range_mut::<PathBuf, _>(part) {
                    if family.is_in_round
                        && family.is_readable()
                        && reader.outbox.takes(&family.category)
                    {
                        has_more |= reader.read(family);
                        family.rest();
                    }
                    if reader.outbox.is_turn_full() {
                        cursor.clone_from(base);
                        return true;
                    }
                }
            }
        }
        self.outbox.has_drafts()
    }

    fn tidy(&mut self) {
        let pending = self.outbox.pending_logs();
        let drafted = self.outbox.has_drafts();
        for family in self.roster.families.values_mut() {
            let is_pending = |log| drafted || pending.contains(&log);
            self.progress.forgotten.extend(family.tidy(self.waits, &self.alerts, is_pending));
        }
        self.alerts.set(Kind::FileUnreadable, self.roster.problems());
        let (name, disk) = (self.state.display().to_string(), host::disk_use(&self.state).ok());
        let full = disk.and_then(|(used, total)| {
            self.alerts.nearly_full(Kind::DiskNearlyFull, &name, used, total)
        });
        self.alerts.set(Kind::DiskNearlyFull, Vec::from_iter(full));
    }

    fn commit(&mut self) {
        let (mut change, calls) = self.outbox.seal();
        change.forgotten = std::mem::take(&mut self.progress.forgotten);
        for stream in self.roster.streams().filter(|stream| stream.is_dirty) {
            stream.is_dirty = false;
            change.logs.push(stream.log.clone());
        }
        if change != (Change { next_number: change.next_number, ..Change::default() }) {
            self.record(change, calls);
        }
    }

    pub fn record(&mut self, change: Change, calls: Vec<Call>) {
        self.progress.unrecorded += 1;
        self.ledger.send((change, calls)).expect("the ledger's thread outlives this one");
    }

    /// Returns at `until`, or once there has been any event.
    fn wait(&mut self, until: Instant) {
        let first = self.events.recv_timeout(until.saturating_duration_since(Instant::now()));
        for event in first.into_iter().chain(self.events.try_iter()) {
            match event {
                Event::Acknowledged(call) => self.outbox.acknowledge(call),
                Event::Refused(category) => self.outbox.refuse(category),
                Event::Recorded(count) => self.progress.unrecorded -= count,
                Event::Stop => self.progress.is_stopping = true,
            }
        }
    }

    fn is_done(&mut self) -> bool {
        self.outbox.pending_count() == 0
            && self.roster.is_settled()
            && self.roster.families.values().all(|family| family.is_drained())
    }

    fn stop(mut self, once: bool) -> Result<()> {
        let deadline = Instant::now() + STOP_TIME_MAX;
        while self.outbox.pending_count() > 0 && Instant::now() < deadline {
            self.wait(deadline);
        }
        self.commit();
        let deadline = Instant::now() + STOP_TIME_MAX;
        while self.progress.unrecorded > 0 && Instant::now() < deadline {
            self.wait(deadline);
        }
        let is_done = once && !self.progress.is_stopping;
        let held = self.roster.streams().filter(|it| it.held_at.is_some() && it.has_unread());
        for stream in held.filter(|_| is_done) {
            let (path, bytes) = (stream.path(), stream.log.size - stream.log.offset);
            tracing::warn!("the last {bytes} bytes of {path:?} have no line end, and wait for one");
        }
        self.alerts.flush(STOP_TIME_MAX);
        if let Some(problem) = self.roster.problems().first().filter(|_| once) {
            anyhow::bail!("cannot read {problem}");
        }
        ensure!(!once || !self.progress.is_stopping, "stopped before all was sent");
        Ok(())
    }
}
