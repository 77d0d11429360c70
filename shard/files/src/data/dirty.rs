//! The writes to one file that no commit holds yet.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use roundhouse_formats::stored::volume::rows::{Inode, Timestamp};

use super::OWN_OBJECT_BYTES_MIN;
use super::outbox::Parcel;
use crate::Errno;

/// Keeps each commit short.
const RUNS_MAX: usize = 128;
/// What a run costs beside its bytes.
const RUN_OVERHEAD_BYTES: usize = 128;

pub struct Piece {
    pub start: u64,
    pub data: Bytes,
    /// Its object, and its offset there.
    pub place: RefCell<Option<(Rc<Parcel>, u32)>>,
}

/// Writes that will be one commit.
pub struct Batch {
    /// In order, and not overlapping.
    pub pieces: Vec<Piece>,
    pub unsaved: Unsaved,
    pub charged_bytes: usize,
}

/// What writes do to an inode.
#[derive(Clone, Copy, Default)]
pub struct Unsaved {
    pub end: u64,
    bytes: u64,
    pub modified: Timestamp,
}

impl Unsaved {
    pub fn apply(&self, inode: &mut Inode) {
        inode.size = inode.size.max(self.end);
        (inode.modified, inode.changed) = (self.modified, inode.changed.max(self.modified));
    }

    /// As `apply`, with a guess at the space that they will take.
    pub fn show_in(&self, inode: &mut Inode) {
        self.apply(inode);
        inode.stored = inode.size.min(inode.stored + self.bytes);
    }
}

#[derive(Default)]
pub struct Dirty {
    /// The newest writes, by offset. They do not overlap.
    runs: BTreeMap<u64, Vec<u8>>,
    open: Unsaved,
    /// When the first of the runs was written.
    pub since: Option<Duration>,
    /// Older writes, oldest first.
    pub batches: VecDeque<Rc<Batch>>,
    /// Counts of batches: those committed, and those that someone will not wait on the bucket for.
    pub committed: u64,
    pub urgent: u64,
    pub is_committing: bool,
    /// Why the last attempt at a commit failed.
    pub failure: Option<Errno>,
}

impl Dirty {
    pub fn is_clean(&self) -> bool {
        self.runs.is_empty() && self.batches.is_empty()
    }

    pub fn charged_bytes(&self) -> usize {
        self.open.bytes as usize + RUN_OVERHEAD_BYTES * self.runs.len()
    }

    pub fn unsaved(&self) -> Unsaved {
        self.batches.iter().fold(self.open, |all, batch| Unsaved {
            end: all.end.max(batch.unsaved.end),
            bytes: all.bytes + batch.unsaved.bytes,
            ..all
        })
    }

    /// Takes as much of `data` as fits one run. Returns that length, and whether it is time to cut.
    pub fn absorb(
        &mut self,
        offset: u64,
        data: &[u8],
        time: Timestamp,
        run_bytes: usize,
    ) -> (usize, bool) {
        let gap = self.runs.range(offset + 1..).next().map_or(u64::MAX, |(next, _)| next - offset);
        let reaches =
            |(&start, run): (&u64, &Vec<u8>)| (start + run.len() as u64 >= offset).then_some(start);
        let start = self.runs.range(..=offset).next_back().and_then(reaches).unwrap_or(offset);
        let (run, at) = (self.runs.entry(start).or_default(), (offset - start) as usize);
        let data = &data[..(data.len().min(run_bytes - at) as u64).min(gap) as usize];
        let (over, beyond) = data.split_at(data.len().min(run.len() - at));
        run[at..][..over.len()].copy_from_slice(over);
        if run.len() + beyond.len() >= OWN_OBJECT_BYTES_MIN {
            run.reserve_exact(run_bytes - run.len());
        }
        run.extend_from_slice(beyond);
        let end = self.open.end.max(offset + data.len() as u64);
        self.open = Unsaved { end, bytes: self.open.bytes + beyond.len() as u64, modified: time };
        (data.len(), run.len() == run_bytes || self.runs.len() >= RUNS_MAX)
    }

    /// Makes a batch of all the runs, so that a crash leaves the file as it once was. `send` starts
    /// the upload of a large one.
    pub fn cut(&mut self, run_bytes: usize, send: impl Fn(Bytes) -> Rc<Parcel>) {
        if self.runs.is_empty() {
            return;
        }
        let piece = |(start, mut run): (u64, Vec<u8>)| {
            if run.capacity() == run_bytes {
                run.shrink_to_fit();
            }
            let data = Bytes::from(run);
            let place = (data.len() >= OWN_OBJECT_BYTES_MIN).then(|| (send(data.clone()), 0));
            Piece { start, data, place: place.into() }
        };
        let (charged_bytes, unsaved) = (self.charged_bytes(), self.open);
        let pieces = std::mem::take(&mut self.runs).into_iter().map(piece).collect();
        self.batches.push_back(Rc::new(Batch { pieces, unsaved, charged_bytes }));
        (self.open.end, self.open.bytes, self.since) = (0, 0, None);
    }

    /// The writes within `range`, oldest first.
    pub fn patches(&self, range: &Range<u64>) -> Vec<(u64, Bytes)> {
        let overlap = |start: u64, len: usize| {
            let (from, to) = (start.max(range.start), (start + len as u64).min(range.end));
            (from < to).then(|| (from, (from - start) as usize..(to - start) as usize))
        };
        let older = self.batches.iter().flat_map(|batch| &batch.pieces).filter_map(|piece| {
            overlap(piece.start, piece.data.len()).map(|(at, part)| (at, piece.data.slice(part)))
        });
        let newest = self.runs.range(..range.end).filter_map(|(&start, run)| {
            overlap(start, run.len()).map(|(at, part)| (at, Bytes::copy_from_slice(&run[part])))
        });
        older.chain(newest).collect()
    }
}
