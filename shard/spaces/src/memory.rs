//! The memory limit that all spaces share, and freeing large things without a stall.

use std::sync::atomic::{AtomicUsize, Ordering};

use roundhouse_formats::{Result, refuse};

use crate::deadlines::Deadlines;
use crate::index::Index;
use crate::recency::Recency;
use crate::tuples::Tuples;

/// Counts whole pages and nodes, so cores write to it rarely.
#[derive(Debug)]
pub struct Memory {
    limit: AtomicUsize,
    used: AtomicUsize,
    /// The part of `used` that is in spaces that evict, and how many those are.
    evictable: AtomicUsize,
    evicting_spaces: AtomicUsize,
}

impl Memory {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.into(), used: 0.into(), evictable: 0.into(), evicting_spaces: 0.into() }
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Ordering::Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Ordering::Relaxed);
    }

    #[inline]
    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn admit(&self, bytes: usize) -> Result<()> {
        if self.used() + bytes > self.limit() {
            refuse!(
                MEMORY_ISSUE,
                "Failed to allocate {bytes} bytes: spaces have reached the memory limit of {} bytes",
                self.limit()
            );
        }
        Ok(())
    }

    /// What the spaces that evict hold.
    pub fn evictable(&self) -> usize {
        self.evictable.load(Ordering::Relaxed)
    }

    pub(crate) fn mean_evictable(&self) -> usize {
        self.evictable() / self.evicting_spaces.load(Ordering::Relaxed).max(1)
    }

    pub(crate) fn recharge(&self, from: usize, to: usize, is_evictable: bool) {
        self.used.fetch_add(to.wrapping_sub(from), Ordering::Relaxed);
        if is_evictable {
            self.evictable.fetch_add(to.wrapping_sub(from), Ordering::Relaxed);
            let change = usize::from(to > 0).wrapping_sub((from > 0).into());
            self.evicting_spaces.fetch_add(change, Ordering::Relaxed);
        }
    }
}

/// Tuples and indexes that no space holds any more.
#[derive(Default)]
#[must_use = "dropping it at once can stall the core"]
pub struct Garbage {
    pub(crate) tuples: Tuples,
    pub(crate) indexes: Vec<Index>,
    pub(crate) deadlines: Option<Deadlines>,
    pub(crate) recency: Option<Recency>,
}

impl Garbage {
    /// Frees one slice, and returns whether all is gone.
    pub fn shed(&mut self) -> bool {
        let mut bytes = 0;
        for _ in 0..512 {
            let freed = (self.indexes.iter_mut().find_map(Index::shed))
                .or_else(|| self.tuples.shed())
                .or_else(|| self.deadlines.as_mut()?.shed())
                .or_else(|| self.recency.as_mut()?.shed());
            match freed {
                Some(freed) if bytes < 1 << 20 => bytes += freed,
                Some(_) => break,
                None => return true,
            }
        }
        false
    }
}
