//! The keys of a space whose changes are not yet committed. A reply waits for the log only if it
//! could have seen one of them.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use foldhash::HashMap;

use crate::watch::Footprint;

/// A range read looks at this many changes, and assumes that it saw the older ones.
const RANGE_CHECKS_MAX: usize = 2048;
const CAPACITY_KEPT: usize = 8192;

struct Touch {
    position: u64,
    index: u32,
    rank: u64,
    fingerprint: u64,
}

/// Positions are those of the log of the core that holds the space; 0 waits for nothing.
#[derive(Default)]
pub struct Pending {
    /// Oldest first.
    touches: VecDeque<Touch>,
    /// The last position of each fingerprint, brought up to date only when a read needs it.
    by_fingerprint: HashMap<u64, u64>,
    /// How many of the newest touches `by_fingerprint` lacks.
    unindexed: usize,
    /// The last change that could affect any reply, such as a truncate.
    whole_space: u64,
    last: u64,
}

impl Pending {
    #[inline]
    pub fn last(&self) -> u64 {
        self.last
    }

    #[inline]
    pub fn touch(&mut self, position: u64, index: u32, rank: u64, fingerprint: u64) {
        self.touches.push_back(Touch { position, index, rank, fingerprint });
        self.unindexed += 1;
        self.last = position;
    }

    /// Gives the touches of a transaction, which are the newest, their position. Undone ones get
    /// that of the change before them.
    pub fn settle(&mut self, position: u64) {
        let first = self.touches.partition_point(|touch| touch.position < u64::MAX);
        let before = first.checked_sub(1).map_or(0, |at| self.touches[at].position);
        self.last = position.max(before).max(self.whole_space);
        self.touches.range_mut(first..).for_each(|touch| touch.position = self.last);
        self.unindexed = self.unindexed.max(self.touches.len() - first);
    }

    pub fn touch_all(&mut self, position: u64) {
        self.last = self.last.max(position);
        self.whole_space = self.whole_space.max(position);
    }

    #[inline]
    pub fn forget_through(&mut self, committed: u64) {
        if self.touches.front().is_some_and(|touch| touch.position <= committed) {
            self.forget(committed);
        }
    }

    fn forget(&mut self, committed: u64) {
        self.touches.drain(..self.touches.partition_point(|touch| touch.position <= committed));
        // Stale fingerprints do no harm, so they are dropped in bulk.
        if self.by_fingerprint.len() > 2 * self.touches.len() + 256 {
            self.by_fingerprint.clear();
            self.unindexed = usize::MAX;
        }
        self.unindexed = self.unindexed.min(self.touches.len());
        if self.touches.is_empty() && self.touches.capacity() > CAPACITY_KEPT {
            (self.touches, self.by_fingerprint) = Default::default();
        }
    }

    pub fn of(&mut self, footprint: Footprint) -> u64 {
        match footprint {
            Footprint::Key(fingerprint) => self.of_key(fingerprint),
            Footprint::Ranks(index, ranks) => self.of_range(index, ranks),
        }
    }

    /// What a read of one whole key waits for.
    pub fn of_key(&mut self, fingerprint: u64) -> u64 {
        let fresh = self.touches.range(self.touches.len() - std::mem::take(&mut self.unindexed)..);
        for touch in fresh {
            self.by_fingerprint.insert(touch.fingerprint, touch.position);
        }
        self.by_fingerprint
            .get(&fingerprint)
            .map_or(self.whole_space, |&position| position.max(self.whole_space))
    }

    /// What a read of these ranks of an index waits for.
    fn of_range(&self, index: u32, ranks: RangeInclusive<u64>) -> u64 {
        let mut newest_first = self.touches.iter().rev().enumerate();
        let seen = newest_first.find(|(age, touch)| {
            *age == RANGE_CHECKS_MAX || touch.index == index && ranks.contains(&touch.rank)
        });
        seen.map_or(0, |(_, touch)| touch.position).max(self.whole_space)
    }
}
