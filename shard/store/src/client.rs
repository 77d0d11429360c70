//! A connection as every core sees it, and the parcels that travel on its behalf.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use roundhouse_spaces::{Space, ViewId};

use crate::fronts::LongSelect;
use crate::meters::{Tally, UNCOUNTED};

/// A client's requests wait while it has this many bytes of replies that it has not read.
pub(crate) const BACKLOG_BYTES_MAX: usize = 1 << 20;

const NONE_AWAITED: u64 = u64::MAX;

/// What a client's frames are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Iproto,
    Memcached { value_bytes_max: usize },
    Legacy,
}

pub struct Client {
    pub protocol: Protocol,
    /// The core that holds the connection, and its number there.
    pub core: usize,
    pub session: usize,
    backlog_bytes: AtomicUsize,
    /// The number of the request that may run although the client is behind.
    awaited: AtomicU64,
    /// By space. They are kept here because a select may go on where its space has moved.
    long_selects: Mutex<BTreeMap<u32, LongSelect>>,
}

impl Client {
    pub fn new(protocol: Protocol, core: usize, session: usize) -> Arc<Self> {
        let (backlog_bytes, awaited) = (0.into(), NONE_AWAITED.into());
        let long_selects = Mutex::default();
        Arc::new(Self { protocol, core, session, backlog_bytes, awaited, long_selects })
    }

    /// Unique among live clients. A session is closed only once all its requests are answered.
    pub fn id(&self) -> ViewId {
        (self.core as u64) << 32 | self.session as u64
    }

    /// The size of the replies that were made for it and not yet sent.
    #[inline]
    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes.load(Ordering::SeqCst)
    }

    #[inline]
    pub fn is_behind(&self) -> bool {
        self.backlog_bytes() > BACKLOG_BYTES_MAX
    }

    pub fn add_backlog(&self, bytes: usize) {
        self.backlog_bytes.fetch_add(bytes, Ordering::SeqCst);
    }

    pub(crate) fn awaited(&self) -> Option<u32> {
        self.awaited.load(Ordering::SeqCst).try_into().ok()
    }

    /// Returns whether a request has to be let through that was not before.
    #[inline]
    pub(crate) fn set_awaited(&self, parked_bytes: usize, number: u32) -> bool {
        let backlog = self.backlog_bytes();
        let is_stuck = backlog > BACKLOG_BYTES_MAX && backlog - parked_bytes <= BACKLOG_BYTES_MAX;
        let awaited = if is_stuck { number.into() } else { NONE_AWAITED };
        let changes = self.awaited.load(Ordering::Relaxed) != awaited;
        if changes {
            self.awaited.store(awaited, Ordering::SeqCst);
        }
        changes && is_stuck
    }

    pub(crate) fn long_selects(&self) -> MutexGuard<'_, BTreeMap<u32, LongSelect>> {
        self.long_selects.lock().expect("a panic ends the process")
    }

    /// Forgets a select that has failed between two slices.
    #[cold]
    pub(crate) fn abandon_select(&self, space: &mut Space) {
        space.close_view(self.id());
        self.long_selects().remove(&space.def().id);
    }

    /// Returns whether this let the client catch up.
    pub(crate) fn remove_backlog(&self, bytes: usize) -> bool {
        let before = self.backlog_bytes.fetch_sub(bytes, Ordering::SeqCst);
        before > BACKLOG_BYTES_MAX && before - bytes <= BACKLOG_BYTES_MAX
    }
}

/// Who sent some requests, and how they came to this core.
#[derive(Clone)]
pub(crate) struct Origin {
    pub client: Arc<Client>,
    pub user: u32,
    /// The home core of their space passed them on to the core that has borrowed it.
    pub relayed: bool,
    /// The start of the turn that took them from their connection.
    pub since: Duration,
}

/// Whole frames, as the client sent them.
pub(crate) struct Requests {
    pub origin: Origin,
    pub frames: Vec<u8>,
}

/// Replies to requests that follow one another on their connection.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    /// The numbers of the first request, and of the one after the last.
    pub first: u32,
    pub end: u32,
    pub bytes: usize,
}

/// Whole replies, to be sent with nothing between them: `pieces`, then `tail`.
#[derive(Default)]
pub struct Replies {
    pub pieces: Vec<Vec<u8>>,
    pub tail: Vec<u8>,
    /// What `tail` consists of, from the lowest number up, if the client needs replies in order.
    pub stretches: Vec<Stretch>,
    /// The size of the frames that they answer.
    pub request_bytes: usize,
    /// The same for procedures, which are counted apart because they can wait for ever.
    pub procedure_bytes: usize,
    /// The size of the procedures that have run up to their end or their first yield.
    pub started_bytes: usize,
    /// A procedure has made this the session's user.
    pub user: Option<u32>,
    /// A trigger has refused the connection.
    pub ends_session: bool,
    /// The connection must be broken before any of these is sent.
    pub severs: bool,
    pub tally: Tally,
}

impl Replies {
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.tail.len() + self.pieces.iter().map(Vec::len).sum::<usize>()
    }

    /// Makes enough room for small tuples, which spares the buffer from growing step by step.
    #[inline(always)]
    pub(crate) fn expect(&mut self, requests: usize, bytes_to_come: usize) {
        if self.tail.capacity() == 0 {
            self.tail.reserve((requests * 96 + bytes_to_come * 4).min(64 << 10));
        }
    }

    /// What was added since it had this many pieces, and a tail of `start` bytes.
    #[inline(always)]
    pub(crate) fn bytes_since(&self, pieces: usize, start: usize) -> usize {
        self.pieces[pieces..].iter().map(Vec::len).sum::<usize>() + self.tail.len() - start
    }

    /// Moves that to the end of `other`.
    pub(crate) fn move_since(&mut self, pieces: usize, start: usize, other: &mut Self) {
        if self.pieces.len() == pieces {
            other.tail.extend_from_slice(&self.tail[start..]);
            return self.tail.truncate(start);
        }
        other.tail.extend(self.pieces[pieces].drain(start..));
        other.pieces.push(std::mem::replace(&mut other.tail, std::mem::take(&mut self.tail)));
        other.pieces.extend(self.pieces.drain(pieces + 1..));
    }

    /// Counts a reply that was appended. `place` is its request's number, and its size.
    #[inline(always)]
    pub fn note_answer(
        &mut self,
        kind: u64,
        has_failed: bool,
        request_bytes: usize,
        place: Option<(u32, usize)>,
    ) {
        self.request_bytes += request_bytes;
        if kind != UNCOUNTED {
            self.tally.count(kind);
        }
        if has_failed {
            self.tally.fail(kind);
        }
        let Some((first, bytes)) = place else { return };
        let end = first.wrapping_add(1);
        match self.stretches.last_mut() {
            Some(last) if last.end == first => (last.end, last.bytes) = (end, last.bytes + bytes),
            _ => self.stretches.push(Stretch { first, end, bytes }),
        }
    }
}
