//! The lanes of the term that this server is writing or storing, as every core sees them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures::task::AtomicWaker;
use roundhouse_formats::replication::{Era, Id, LaneId, Offsets, Term};
use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::manifest::Mark;
use roundhouse_io::log::{Origin, Tap};

/// A replica that is further behind in a lane is served from the disk.
const RECENT_BYTES_MAX: usize = 16 << 20;
const SAMPLES_MAX: usize = 512;

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no panic under this lock")
}

#[derive(Default)]
struct Progress {
    synced: u64,
    /// Where this server's log has that offset.
    end: Option<(LogId, Mark)>,
    /// The newest payloads, each with its offset.
    recent: VecDeque<(u64, Arc<[u8]>)>,
    recent_bytes: usize,
    /// What each replica has stored.
    stored: BTreeMap<Id, u64>,
    /// The replicas that a commit waits for.
    awaited: Vec<Id>,
    shippers: Vec<Waker>,
    is_closed: bool,
}

pub(crate) struct Lane {
    progress: Mutex<Progress>,
    /// It never goes back, even when one more replica is waited for.
    committed: AtomicU64,
    writer: AtomicWaker,
    is_own: bool,
    /// On a replica.
    pub applied: AtomicU64,
}

pub(crate) enum Next {
    Payload(Arc<[u8]>),
    OnDisk,
    Closed,
}

impl Tap for Lane {
    fn synced(&self, log: LogId, payload: &[u8], end: Mark) {
        let progress = &mut *locked(&self.progress);
        if self.is_own && !payload.is_empty() {
            progress.recent.push_back((progress.synced, payload.into()));
            progress.recent_bytes += payload.len();
        }
        (progress.synced, progress.end) =
            (progress.synced + payload.len() as u64, Some((log, end)));
        progress.shippers.drain(..).for_each(Waker::wake);
        self.commit(progress);
    }

    fn confirmed(&self, waker: &Waker) -> u64 {
        self.writer.register(waker);
        self.committed.load(Ordering::SeqCst)
    }
}

impl Lane {
    /// Returns whether more is committed.
    fn commit(&self, progress: &mut Progress) -> bool {
        let stored = |id| progress.stored.get(id).copied().unwrap_or(0);
        let committed = progress.awaited.iter().map(stored).fold(progress.synced, u64::min);
        let needed = progress.stored.values().copied().fold(committed, u64::min);
        let is_spent = |bytes: usize, (offset, payload): &(u64, Arc<[u8]>)| {
            bytes > RECENT_BYTES_MAX || offset + payload.len() as u64 <= needed
        };
        while let Some((_, payload)) =
            progress.recent.pop_front_if(|oldest| is_spent(progress.recent_bytes, oldest))
        {
            progress.recent_bytes -= payload.len();
        }
        self.committed.fetch_max(committed, Ordering::SeqCst) < committed
    }

    fn change(&self, edit: impl FnOnce(&mut Progress)) {
        let progress = &mut *locked(&self.progress);
        edit(progress);
        if self.commit(progress) {
            self.writer.wake();
        }
    }

    pub fn synced(&self) -> u64 {
        locked(&self.progress).synced
    }

    pub fn end(&self) -> Option<(LogId, Mark)> {
        locked(&self.progress).end
    }

    pub fn note_stored(&self, member: Id, offset: u64) {
        self.change(|progress| {
            let stored = progress.stored.entry(member).or_default();
            *stored = offset.clamp(*stored, progress.synced);
        });
    }

    pub fn poll_next(&self, offset: u64, context: &Context<'_>) -> Poll<Next> {
        let progress = &mut *locked(&self.progress);
        match progress.recent.binary_search_by_key(&offset, |(start, _)| *start) {
            _ if progress.is_closed => Poll::Ready(Next::Closed),
            Ok(at) => Poll::Ready(Next::Payload(progress.recent[at].1.clone())),
            Err(_) if offset < progress.synced => Poll::Ready(Next::OnDisk),
            Err(_) => {
                if !progress.shippers.iter().any(|known| known.will_wake(context.waker())) {
                    progress.shippers.push(context.waker().clone());
                }
                Poll::Pending
            }
        }
    }
}

pub(crate) struct Lanes {
    pub term: Term,
    pub by_id: BTreeMap<LaneId, Arc<Lane>>,
}

impl Lanes {
    /// They go on from where `era` ends. `is_own` says that this server leads it.
    pub fn new(era: &Era, is_own: bool) -> Arc<Self> {
        let lane = |offset: u64| Lane {
            progress: Mutex::new(Progress { synced: offset, ..Progress::default() }),
            committed: offset.into(),
            writer: AtomicWaker::new(),
            is_own,
            applied: offset.into(),
        };
        let by_id = era.ends.iter().map(|(id, offset)| (*id, Arc::new(lane(*offset)))).collect();
        Arc::new(Self { term: era.term, by_id })
    }

    pub fn origin(&self, id: LaneId) -> Origin {
        let lane = self.by_id[&id].clone();
        Origin { term: self.term.0, offset: lane.synced(), tap: lane }
    }

    fn offsets(&self, of: impl Fn(&Lane) -> u64) -> Offsets {
        self.by_id.iter().map(|(id, lane)| (*id, of(lane))).collect()
    }

    pub fn synced(&self) -> Offsets {
        self.offsets(Lane::synced)
    }

    pub fn committed(&self) -> Offsets {
        self.offsets(|lane| lane.committed.load(Ordering::SeqCst))
    }

    pub fn applied(&self) -> Offsets {
        self.offsets(|lane| lane.applied.load(Ordering::Relaxed))
    }

    pub fn stored_by(&self, member: Id) -> Offsets {
        self.offsets(|lane| locked(&lane.progress).stored.get(&member).copied().unwrap_or(0))
    }

    /// All that is synced at one instant, so that no change is there without those before it.
    pub fn cut(&self) -> Vec<(LaneId, u64, Option<(LogId, Mark)>)> {
        let all = Vec::from_iter(self.by_id.iter().map(|(id, lane)| (*id, locked(&lane.progress))));
        all.iter().map(|(id, progress)| (*id, progress.synced, progress.end)).collect()
    }

    /// What is synced after this returns is committed only once these members have stored it.
    pub fn await_only(&self, members: &[Id]) {
        self.by_id.values().for_each(|lane| lane.change(|it| members.clone_into(&mut it.awaited)));
    }

    pub fn forget(&self, member: Id) {
        self.by_id.values().for_each(|lane| lane.change(|it| _ = it.stored.remove(&member)));
    }

    pub fn close(&self) {
        for lane in self.by_id.values() {
            let progress = &mut *locked(&lane.progress);
            (progress.is_closed, progress.recent, progress.recent_bytes) = (true, [].into(), 0);
            progress.shippers.drain(..).for_each(Waker::wake);
        }
    }
}

pub(crate) fn covers(offsets: &Offsets, wanted: &Offsets) -> bool {
    wanted.iter().all(|(lane, wanted)| offsets.get(lane).unwrap_or(&0) >= wanted)
}

/// When a term's lanes were first seen to reach which offsets, which turns a lag into a time.
#[derive(Default)]
pub(crate) struct Samples(Vec<(Duration, Offsets)>);

impl Samples {
    pub fn note(&mut self, now: Duration, offsets: Offsets) {
        if self.0.len() == SAMPLES_MAX {
            // The older half gets coarser.
            let mut at = 0..;
            self.0.retain(|_| at.next().is_some_and(|at| at % 2 == 0 || at > SAMPLES_MAX / 2));
        }
        if self.0.last().is_none_or(|(_, last)| *last != offsets) {
            self.0.push((now, offsets));
        }
    }

    /// The age of the oldest write that lies past `reached`.
    pub fn lag(&self, now: Duration, reached: &Offsets) -> Duration {
        let lacking = self.0.partition_point(|(_, offsets)| covers(reached, offsets));
        self.0.get(lacking).map_or(Duration::ZERO, |(time, _)| now.saturating_sub(*time))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_waits_for_each_awaited_replica_and_is_never_taken_back() {
        let id = LaneId { is_journal: false, number: 0 };
        let era = Era { term: Term::new(1, 0), leader: Id(0), before: 0, ends: [(id, 0)].into() };
        let lanes = Lanes::new(&era, true);
        let (lane, committed) = (&lanes.by_id[&id], || lanes.committed()[&id]);
        let end = Mark { position: 1, segment: 1, offset: 0 };
        let sync = || Tap::synced(&**lane, LogId::default(), &[0; 10], end);
        sync();
        lanes.await_only(&[Id(1), Id(2)]);
        sync();
        lane.note_stored(Id(1), 1000);
        assert_eq!(committed(), 10);
        lane.note_stored(Id(2), 20);
        sync();
        assert_eq!(committed(), 20);
        lanes.await_only(&[Id(1)]);
        assert_eq!(committed(), 20, "what was not synced yet cannot have been stored");
        lanes.await_only(&[]);
        assert_eq!(committed(), 30);
    }
}
