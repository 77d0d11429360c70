//! A connection as every core sees it, and the parcels that travel on its behalf.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use roundhouse_spaces::ViewId;

use crate::meters::Tally;

/// A client's requests wait while it has this many bytes of replies that it has not read.
pub(crate) const BACKLOG_BYTES_MAX: usize = 1 << 20;

pub struct Client {
    /// The core that holds the connection, and its number there.
    pub core: usize,
    pub session: usize,
    backlog_bytes: AtomicUsize,
}

impl Client {
    pub fn new(core: usize, session: usize) -> Arc<Self> {
        Arc::new(Self { core, session, backlog_bytes: AtomicUsize::new(0) })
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

/// Whole replies, to be sent with nothing between them: `pieces`, then `tail`.
#[derive(Default)]
pub struct Replies {
    pub pieces: Vec<Vec<u8>>,
    pub tail: Vec<u8>,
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
    pub tally: Tally,
}

impl Replies {
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.tail.len() + self.pieces.iter().map(Vec::len).sum::<usize>()
    }
}
