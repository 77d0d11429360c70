//! The memory limit that all spaces share, and freeing large things without a stall.

use std::sync::atomic::{AtomicUsize, Ordering};

use roundhouse_formats::{Result, refuse};

use crate::index::Index;
use crate::tuples::Tuples;

/// Counts whole pages and nodes, so cores write to it rarely.
#[derive(Debug)]
pub struct Memory {
    limit: AtomicUsize,
    used: AtomicUsize,
}

impl Memory {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.into(), used: AtomicUsize::new(0) }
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

    pub(crate) fn recharge(&self, from: usize, to: usize) {
        self.used.fetch_add(to.wrapping_sub(from), Ordering::Relaxed);
    }
}

/// Tuples and indexes that no space holds any more.
#[derive(Default)]
#[must_use = "dropping it at once can stall the core"]
pub struct Garbage {
    pub(crate) tuples: Tuples,
    pub(crate) indexes: Vec<Index>,
}

impl Garbage {
    /// Frees one slice, and returns whether all is gone.
    pub fn shed(&mut self) -> bool {
        let mut bytes = 0;
        for _ in 0..512 {
            match self.indexes.iter_mut().find_map(Index::shed).or_else(|| self.tuples.shed()) {
                Some(freed) if bytes < 1 << 20 => bytes += freed,
                Some(_) => break,
                None => return true,
            }
        }
        false
    }
}
