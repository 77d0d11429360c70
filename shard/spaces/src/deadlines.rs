//! Finding a space's expired tuples without a walk over the others, and without an index of them.
//!
//! For each few neighbouring slots it keeps a second before which none of their tuples expires, and
//! it queues pages by the earliest of those. A write only ever lowers a bound. One that a delete or
//! a later deadline has left too low is raised when it comes due.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use roundhouse_formats::scalar::{NEVER, deadline_ms};

use crate::key::seek_field;
use crate::tuples::{Handle, Tuples};

const GROUP_SLOTS: usize = 8;
const NOT_DUE: u32 = u32::MAX;
/// What looking at a page costs, in tuples.
const PAGE_STEPS: usize = 4;

/// The time that deadlines are compared with, in milliseconds since 1970. It stands still until set.
#[derive(Debug, Default)]
pub struct Clock(AtomicU64);

impl Clock {
    #[inline(always)]
    pub fn now_ms(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Any core may call this. One that is a little late does not bring expired tuples back, but
    /// a correction of the system's clock is followed.
    #[inline]
    pub fn set(&self, since_1970: Duration) {
        let (new, old) = (since_1970.as_millis() as u64, self.now_ms());
        if new > old {
            self.0.fetch_max(new, Ordering::Relaxed);
        } else if new + 1000 < old {
            self.0.store(new, Ordering::Relaxed);
        }
    }
}

/// Tells expired tuples from live ones at one moment.
#[derive(Clone, Copy)]
pub struct Moment {
    field: u32,
    now_ms: u64,
}

impl Moment {
    #[inline]
    pub fn has_expired(self, tuple: &[u8]) -> bool {
        deadline_in(tuple, self.field) <= self.now_ms
    }
}

#[inline(never)]
fn deadline_in(tuple: &[u8], field: u32) -> u64 {
    seek_field(tuple, field).and_then(|mut reader| reader.token().ok()).map_or(NEVER, deadline_ms)
}

/// The first whole second at which a deadline has passed.
fn due_second(deadline_ms: u64) -> u32 {
    deadline_ms.div_ceil(1000).try_into().unwrap_or(NOT_DUE)
}

struct Bounds {
    earliest: u32,
    groups: Vec<u32>,
}

pub struct Deadlines {
    pub field: u32,
    pages: Vec<Bounds>,
    /// Each page that has a bound, after the earliest of them.
    queue: BTreeSet<(u32, u32)>,
    /// The pages below this number hold tuples whose deadlines were never noted.
    unsurveyed: usize,
}

impl Deadlines {
    /// Those of the tuples that are there already are learnt in slices.
    pub fn new(field: u32, tuples: &Tuples) -> Self {
        Self { field, pages: Vec::new(), queue: BTreeSet::new(), unsurveyed: tuples.pages() }
    }

    #[inline(always)]
    pub fn at(&self, clock: &Clock) -> Moment {
        Moment { field: self.field, now_ms: clock.now_ms() }
    }

    #[inline(never)]
    pub fn note(&mut self, handle: Handle, tuple: &[u8]) {
        self.lower(handle, due_second(deadline_in(tuple, self.field)));
    }

    #[inline]
    fn lower(&mut self, handle: Handle, second: u32) {
        if second == NOT_DUE {
            return;
        }
        let (page, group) = (handle.page(), handle.slot() / GROUP_SLOTS);
        if self.pages.len() <= page {
            self.pages.resize_with(page + 1, || Bounds { earliest: NOT_DUE, groups: Vec::new() });
        }
        let bounds = &mut self.pages[page];
        if bounds.groups.len() <= group {
            bounds.groups.resize(group + 1, NOT_DUE);
        }
        bounds.groups[group] = bounds.groups[group].min(second);
        if second < bounds.earliest {
            self.queue.remove(&(std::mem::replace(&mut bounds.earliest, second), page as u32));
            self.queue.insert((second, page as u32));
        }
    }

    pub fn is_due(&self, clock: &Clock) -> bool {
        let now = clock.now_ms() / 1000;
        self.unsurveyed > 0 || self.queue.first().is_some_and(|&(due, _)| u64::from(due) <= now)
    }

    /// Looks at about `steps` tuples, and returns up to about `wanted` that have expired. The caller
    /// removes each, or notes it again.
    pub fn take_due(
        &mut self,
        tuples: &Tuples,
        now_ms: u64,
        mut steps: usize,
        wanted: usize,
    ) -> Vec<Handle> {
        let (mut expired, now) = (Vec::new(), (now_ms / 1000) as u32);
        while steps > 0 && expired.len() < wanted {
            steps = steps.saturating_sub(PAGE_STEPS);
            let Some(&(_, page)) = self.queue.first().filter(|(due, _)| *due <= now) else {
                let Some(page) = self.unsurveyed.checked_sub(1) else { break };
                self.unsurveyed = page;
                for slot in (0..tuples.slots(page)).step_by(GROUP_SLOTS) {
                    self.lower(Handle::new(page, slot), 0);
                }
                continue;
            };
            self.queue.pop_first();
            let bounds = &mut self.pages[page as usize];
            for (group, bound) in bounds.groups.iter_mut().enumerate() {
                if *bound > now || expired.len() >= wanted {
                    continue;
                }
                *bound = NOT_DUE;
                members(tuples, page as usize, group).for_each(|handle| tuples.prefetch(handle));
                for handle in members(tuples, page as usize, group) {
                    match deadline_in(tuples.get(handle), self.field) {
                        deadline if deadline <= now_ms => expired.push(handle),
                        deadline => *bound = due_second(deadline).min(*bound),
                    }
                }
                steps = steps.saturating_sub(GROUP_SLOTS);
                if steps == 0 {
                    break;
                }
            }
            bounds.earliest = bounds.groups.iter().copied().min().unwrap_or(NOT_DUE);
            if bounds.earliest == NOT_DUE {
                bounds.groups = Vec::new();
            } else {
                self.queue.insert((bounds.earliest, page));
            }
        }
        expired
    }

    /// How many tuples have expired and are still stored. It looks only where some may be.
    pub fn count_expired(&self, tuples: &Tuples, moment: Moment) -> usize {
        let last = due_second(moment.now_ms);
        let due = self.queue.range(..=(last, u32::MAX)).map(|&(_, page)| page as usize);
        let noted = due.filter(|&page| page >= self.unsurveyed).flat_map(|page| {
            let groups = self.pages[page].groups.iter().enumerate();
            let due = groups.filter(move |(_, bound)| **bound <= last);
            due.flat_map(move |(group, _)| members(tuples, page, group))
        });
        let unknown = (0..self.unsurveyed).flat_map(|page| tuples.stored(page, 0..usize::MAX));
        noted.chain(unknown).filter(|&handle| moment.has_expired(tuples.get(handle))).count()
    }

    /// Frees a little of what is being thrown away, and returns how much.
    pub fn shed(&mut self) -> Option<usize> {
        self.queue.pop_last();
        self.pages.pop().map(|bounds| size_of_val(&bounds.groups[..]))
    }
}

fn members(tuples: &Tuples, page: usize, group: usize) -> impl Iterator<Item = Handle> {
    tuples.stored(page, group * GROUP_SLOTS..(group + 1) * GROUP_SLOTS)
}
