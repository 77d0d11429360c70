//! Tuples that a space removes by itself: those past their deadline, and those that it evicts.
//! Each goes as an ordinary logged delete.

use roundhouse_formats::Result;

use super::{Journal, Lookup, Space};
use crate::deadlines::Moment;
use crate::index::WARM_MAX;
use crate::tuples::Handle;

const TUPLES_SEEN_PER_SLICE: usize = 384;
const SLOTS_PASSED_PER_SLICE: usize = 4096;
const REMOVALS_PER_SLICE: usize = 64;
/// Eviction keeps this fraction of the limit free, for spaces that do not evict.
const HEADROOM_DIVISOR: usize = 32;
/// The most that one write frees beyond twice its own size.
const FREED_BY_A_WRITE_BYTES: usize = 256 << 10;

impl Space {
    /// Whether it has work for [`expire`](Self::expire) or [`evict`](Self::evict) at times.
    #[inline]
    pub fn removes_tuples(&self) -> bool {
        self.deadlines.is_some() || self.recency.is_some()
    }

    /// `None` if its tuples do not expire.
    #[inline(always)]
    pub(super) fn moment(&self) -> Option<Moment> {
        self.deadlines.as_ref().map(|deadlines| deadlines.at(&self.limits.clock))
    }

    #[inline(always)]
    pub(super) fn is_live(&self, handle: Handle) -> bool {
        self.moment().is_none_or(|moment| !moment.has_expired(self.tuples.get(handle)))
    }

    /// The number of tuples that a reader can see.
    pub fn live_count(&self) -> usize {
        let expired = self.deadlines.as_ref().zip(self.moment());
        self.count() - expired.map_or(0, |(all, moment)| all.count_expired(&self.tuples, moment))
    }

    pub fn has_expiry_due(&self) -> bool {
        self.deadlines.as_ref().is_some_and(|deadlines| deadlines.is_due(&self.limits.clock))
    }

    /// Removes one slice of expired tuples.
    pub fn expire(&mut self, journal: &mut impl Journal) -> Result<()> {
        let (now_ms, wanted) = (self.limits.clock.now_ms(), self.removals_per_slice());
        let Some(deadlines) = &mut self.deadlines else { return Ok(()) };
        let due = deadlines.take_due(&self.tuples, now_ms, TUPLES_SEEN_PER_SLICE, wanted);
        let (removed, outcome) = self.remove_each(&due, journal);
        self.expired += removed as u64;
        if let Some(deadlines) = &mut self.deadlines {
            due[removed..].iter().for_each(|&left| deadlines.note(left, self.tuples.get(left)));
        }
        outcome
    }

    pub fn has_eviction_due(&self) -> bool {
        self.must_evict(0, self.limits.memory.limit() / HEADROOM_DIVISOR)
    }

    /// A space that is far smaller than the others that evict leaves the headroom to them.
    fn must_evict(&self, bytes: usize, headroom: usize) -> bool {
        let memory = &self.limits.memory;
        let lacks = |headroom| memory.used() + bytes + headroom > memory.limit();
        let is_large = || self.charged_bytes >= memory.mean_evictable() / 2;
        self.recency.is_some()
            && self.count() > 0
            && lacks(headroom)
            && (is_large() || bytes > 0 && lacks(0))
    }

    /// Takes one step towards freeing a page: fills holes that there are, or makes new ones.
    pub fn evict(&mut self, journal: &mut impl Journal) -> Result<()> {
        let wanted = self.removals_per_slice();
        let stragglers = self.tuples.of_spare_page(wanted);
        if !stragglers.is_empty() {
            self.relocate(stragglers);
            return Ok(());
        }
        if self.has_expiry_due() {
            return self.expire(journal);
        }
        // Large tuples go one at a time, since each frees more than may be needed.
        let mean_bytes = self.tuple_bytes() / self.count().max(1);
        let wanted = wanted.min((64 << 10) / mean_bytes.max(1)).max(1);
        let Some(recency) = &mut self.recency else { return Ok(()) };
        let unused = recency.take_unused(&self.tuples, SLOTS_PASSED_PER_SLICE, wanted);
        let (removed, outcome) = self.remove_each(&unused, journal);
        self.evicted += removed as u64;
        outcome
    }

    /// Evicts for a write of `bytes`, where the slices have not kept up.
    #[inline(never)]
    pub(super) fn make_room(&mut self, bytes: usize, journal: &mut impl Journal) -> Result<()> {
        let limit = self.limits.memory.limit();
        let floor = self.charged_bytes.saturating_sub(2 * bytes + FREED_BY_A_WRITE_BYTES);
        while bytes < limit / 2
            && self.must_evict(bytes, limit / HEADROOM_DIVISOR / 2)
            && self.charged_bytes > floor
        {
            self.evict(journal)?;
        }
        Ok(())
    }

    /// Removes the expired tuples that hold a unique key of `new`, which takes the place of `old`.
    #[inline(never)]
    pub(super) fn remove_expired_rivals(
        &mut self,
        old: Option<Handle>,
        new: &[u8],
        journal: &mut impl Journal,
    ) -> Result<()> {
        for at in usize::from(old.is_some())..self.indexes.len() {
            let index = &self.indexes[at];
            if !index.def.unique {
                continue;
            }
            let rival = index.find(&self.tuples, &index.order.probe_own_key(new));
            // The caller has found the primary key free, whatever the clock says by now.
            if let Some(rival) = rival.filter(|&it| at == 0 || Some(it) != old && !self.is_live(it))
            {
                self.remove(rival, journal, &mut Vec::new())?;
                self.expired += 1;
            }
        }
        Ok(())
    }

    fn removals_per_slice(&self) -> usize {
        REMOVALS_PER_SLICE.div_ceil(self.indexes.len().max(1))
    }

    /// Returns how many it removed before any error.
    fn remove_each(&mut self, all: &[Handle], journal: &mut impl Journal) -> (usize, Result<()>) {
        let mut scratch = Vec::new();
        for (at, &handle) in all.iter().enumerate() {
            for index in self.indexes.iter().filter(|_| at % WARM_MAX == 0) {
                self.warm(
                    index.def.id,
                    all[at..].iter().map(|&next| Lookup::Tuple(self.tuples.get(next))),
                );
            }
            scratch.clear();
            if let Err(error) = self.remove(handle, journal, &mut scratch) {
                return (at, Err(error));
            }
        }
        (all.len(), Ok(()))
    }
}
