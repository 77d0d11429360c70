//! Where replication meets a log and its folder.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use futures::future::LocalBoxFuture;
use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::manifest::Mark;

use crate::Io;
use crate::folder::Setback;

/// Sees what a log has synced, and says when that counts as committed.
pub trait Tap {
    /// Called for each batch in order, seals included. `end` is where the batch ends.
    fn synced(&self, log: LogId, payload: &[u8], end: Mark);
    /// The offset up to which others have the log too. `waker` is woken when that grows.
    fn confirmed(&self, waker: &Waker) -> u64;
}

/// Has a say in a folder's checkpoints.
pub trait Overseer: Send + Sync {
    /// Whether a checkpoint should wait, because what was logged may yet have to be dropped.
    fn defers_checkpoints(&self) -> bool;
    /// Called when new snapshots are written, before the manifest lists them.
    fn before_checkpoint<'a>(&'a self, io: &'a Io) -> LocalBoxFuture<'a, Result<(), Setback>>;
}

/// A log that holds part of one of a leader's lanes.
pub struct Origin {
    pub term: u64,
    /// Where in the lane the next payload goes.
    pub offset: u64,
    pub tap: Arc<dyn Tap + Send + Sync>,
}

pub(super) struct Tapped {
    pub origin: Origin,
    /// The ends of the batches that are synced and not committed, in the lane and on the disk.
    pub unconfirmed: VecDeque<(u64, Mark)>,
}

impl Tapped {
    /// The end of the last batch that has just become committed.
    pub fn take_confirmed(&mut self, waker: &Waker) -> Option<Mark> {
        self.unconfirmed.front()?;
        let confirmed = self.origin.tap.confirmed(waker);
        let count = self.unconfirmed.partition_point(|(offset, _)| *offset <= confirmed);
        self.unconfirmed.drain(..count).next_back().map(|(_, end)| end)
    }
}
