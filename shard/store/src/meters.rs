//! What a core counts about itself. Only that core writes here; others ask it for a copy.

use std::time::Duration;

use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::iproto::kind;
use roundhouse_io::log::LogMeters;
use roundhouse_perf::distribution::Distribution;

use crate::Core;
use crate::placement::Place;

/// A turn this long has kept all the core's connections waiting.
const STALL: Duration = Duration::from_millis(10);

/// The name under which each kind of request is counted, by its number in the protocol.
pub const OPERATIONS: [&str; 17] = [
    "other", "select", "insert", "replace", "update", "delete", "call", "auth", "eval", "upsert",
    "call", "sql", "ping", "prepare", "begin", "commit", "rollback",
];

/// As a kind of request, a part of one whose other parts are counted.
pub(crate) const UNCOUNTED: u64 = u64::MAX;

#[inline(always)]
fn operation(kind: u64) -> usize {
    match kind {
        ..=kind::ROLLBACK => kind as usize,
        kind::PING => kind::NOP as usize,
        _ => 0,
    }
}

/// The requests that some replies answer. It travels with them, so that one clock reading at their
/// connection's core times them all.
#[derive(Default)]
pub struct Tally {
    /// The start of the turn that took them from their connection.
    pub since: Duration,
    answered: [u32; OPERATIONS.len()],
    /// A bit for each operation that has a count.
    present: u32,
    failed: Vec<u8>,
}

impl Tally {
    pub fn since(since: Duration) -> Self {
        Self { since, ..Self::default() }
    }

    #[inline(always)]
    pub fn count(&mut self, kind: u64) {
        self.answered[operation(kind)] += 1;
        self.present |= 1 << operation(kind);
    }

    /// Notes that a request, which is counted as well, was answered with an error.
    pub fn fail(&mut self, kind: u64) {
        self.failed.push(operation(kind) as u8);
    }

    pub fn is_empty(&self) -> bool {
        self.present == 0
    }
}

#[derive(Clone, Default)]
pub struct Meters {
    /// In nanoseconds, by position in [`OPERATIONS`].
    pub latencies: [Distribution; OPERATIONS.len()],
    pub errors: [u64; OPERATIONS.len()],
    pub turns: Distribution,
    pub stalls: u64,
}

impl Meters {
    #[inline]
    pub(crate) fn note_answered(&mut self, tally: &Tally, now: Duration) {
        let (wait_ns, mut left) =
            (now.saturating_sub(tally.since).as_nanos() as u64, tally.present);
        while left != 0 {
            let operation = left.trailing_zeros() as usize;
            self.latencies[operation].record(wait_ns, tally.answered[operation].into());
            left &= left - 1;
        }
        tally.failed.iter().for_each(|&operation| self.errors[operation as usize] += 1);
    }

    #[inline]
    pub(crate) fn note_turn(&mut self, time: Duration) {
        self.turns.record_time(time);
        self.stalls += u64::from(time >= STALL);
    }
}

pub struct SpaceMeters {
    pub name: String,
    /// The first core has it for a transaction or a trigger, away from its home.
    pub is_borrowed: bool,
    pub tuples: usize,
    pub memory_bytes: usize,
    pub requests: u64,
    pub changes: u64,
    pub expired: u64,
    pub evicted: u64,
}

impl Core {
    pub fn meters(&self) -> Meters {
        self.meters.borrow().clone()
    }

    /// How many plain requests have run on this core's spaces.
    pub fn space_requests(&self) -> u64 {
        self.state.borrow().requests_served
    }

    pub fn wal_meters(&self) -> LogMeters {
        self.state.borrow().log.writer.meters()
    }

    /// Waits until all that this core's counts may reflect is committed.
    pub async fn settled(&self) {
        let position = self.state.borrow().log.writer.last_position();
        // An operator must be able to see a server whose replicas hold it up.
        let is_held_up = || self.shared.role.check().is_err();
        self.until(|state| {
            (state.log.writer.committed().covers(position) || is_held_up()).then_some(())
        })
        .await;
    }

    /// The ids of the users' spaces that this core has or has lent.
    pub fn space_ids(&self) -> Vec<u32> {
        self.state.borrow().places.keys().copied().filter(|&id| !is_system_space(id)).collect()
    }

    /// Nothing if the space is not on this core at the moment.
    pub fn space_meters(&self, id: u32) -> Option<SpaceMeters> {
        let state = &mut *self.state.borrow_mut();
        let space = state.places.get_mut(&id).and_then(Place::space)?;
        Some(SpaceMeters {
            name: space.def().name.clone(),
            is_borrowed: state.catalog.home(id) != self.id(),
            tuples: space.count(),
            memory_bytes: space.memory_bytes(),
            requests: space.requests,
            changes: space.stream.number,
            expired: space.expired,
            evicted: space.evicted,
        })
    }
}
