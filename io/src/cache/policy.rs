//! Which chunk leaves a full cache: S3-FIFO. A new chunk waits in a small queue, and moves to the
//! main one only if it is used again, so one pass over a large file cannot flush the rest.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::{HashMap, HashSet};
use roundhouse_formats::stored::volume::cache::{ChunkId, Occupant};

const USES_MAX: u8 = 3;

#[derive(Clone, Copy, Default)]
struct Slot {
    occupant: Occupant,
    /// Where the last read ended. Reading on from there is the same use.
    read_to: u32,
    uses: u8,
    is_busy: bool,
    in_main: bool,
    /// Counts occupants, so that a queue can tell which of its entries are outdated.
    generation: u32,
}

#[derive(Default)]
pub(super) struct Policy {
    slots: Vec<Slot>,
    places: HashMap<ChunkId, u32>,
    free: Vec<u32>,
    /// The small queue and the main one, of slots and their generations.
    queues: [VecDeque<(u32, u32)>; 2],
    in_small: usize,
    /// Chunks that lately left the small queue. One that comes back goes to the main queue.
    ghosts: (VecDeque<ChunkId>, HashSet<ChunkId>),
    pub bytes: u64,
    pub evictions: u64,
}

impl Policy {
    /// Adds a slot at the end. Its occupant is one that an earlier run left.
    pub fn grow(&mut self, occupant: Option<Occupant>) {
        let slot = self.slots.len() as u32;
        self.slots.push(Slot::default());
        match occupant.filter(|occupant| !self.places.contains_key(&occupant.id)) {
            Some(occupant) => self.occupy(slot, occupant, true, false),
            None => self.free.push(slot),
        }
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    pub fn has_free(&self) -> bool {
        !self.free.is_empty()
    }

    pub fn occupant(&self, slot: usize) -> Occupant {
        self.slots.get(slot).map(|slot| slot.occupant).unwrap_or_default()
    }

    pub fn find(&self, id: ChunkId) -> Option<(u32, Occupant)> {
        self.places.get(&id).map(|&slot| (slot, self.slots[slot as usize].occupant))
    }

    pub fn note_read(&mut self, id: ChunkId, range: &Range<usize>) {
        if let Some(slot) = self.places.get(&id).map(|&slot| &mut self.slots[slot as usize]) {
            slot.uses = USES_MAX.min(slot.uses + u8::from(range.start < slot.read_to as usize));
            slot.read_to = range.end as u32;
        }
    }

    /// Finds a slot, which stays busy until it is [`written`](Self::written).
    pub fn admit(&mut self, occupant: Occupant, is_wanted: bool) -> Option<u32> {
        let slot = self.free.pop().or_else(|| self.evict())?;
        let in_main = self.ghosts.1.remove(&occupant.id) || is_wanted;
        self.occupy(slot, occupant, in_main, true);
        Some(slot)
    }

    pub fn written(&mut self, slot: u32) {
        self.slots[slot as usize].is_busy = false;
    }

    /// Frees a chunk's slot, unless that is being written.
    pub fn remove(&mut self, id: ChunkId) -> Option<u32> {
        let (slot, _) = self.find(id).filter(|&(slot, _)| !self.slots[slot as usize].is_busy)?;
        self.vacate(slot);
        self.free.push(slot);
        for queue in self.queues.iter_mut().filter(|queue| queue.len() > 2 * self.slots.len()) {
            queue.retain(|&(slot, generation)| self.slots[slot as usize].generation == generation);
        }
        Some(slot)
    }

    fn occupy(&mut self, slot: u32, occupant: Occupant, in_main: bool, is_busy: bool) {
        let generation = self.slots[slot as usize].generation;
        self.slots[slot as usize] =
            Slot { occupant, in_main, is_busy, generation, read_to: 0, uses: 0 };
        self.places.insert(occupant.id, slot);
        self.queues[usize::from(in_main)].push_back((slot, generation));
        self.in_small += usize::from(!in_main);
        self.bytes += u64::from(occupant.len);
    }

    fn vacate(&mut self, slot: u32) {
        let slot = &mut self.slots[slot as usize];
        self.places.remove(&slot.occupant.id);
        self.in_small -= usize::from(!slot.in_main);
        self.bytes -= u64::from(slot.occupant.len);
        *slot = Slot { generation: slot.generation.wrapping_add(1), ..Slot::default() };
    }

    /// `None` if the chunks that are due to leave are still being written.
    fn evict(&mut self) -> Option<u32> {
        loop {
            let from_main = self.in_small * 10 < self.slots.len();
            let queue = &mut self.queues[usize::from(from_main)];
            let (at, generation) = queue.pop_front()?;
            let slot = &mut self.slots[at as usize];
            if slot.generation != generation {
                continue;
            }
            if slot.is_busy {
                queue.push_back((at, generation));
                return None;
            }
            if slot.uses > 0 {
                self.in_small -= usize::from(!from_main);
                (slot.uses, slot.in_main) = (slot.uses - u8::from(from_main), true);
                self.queues[1].push_back((at, generation));
                continue;
            }
            let (id, (order, ghosts)) = (slot.occupant.id, &mut self.ghosts);
            if !from_main && ghosts.insert(id) {
                order.push_back(id);
            }
            if order.len() > self.slots.len() {
                order.pop_front().map(|oldest| ghosts.remove(&oldest));
            }
            self.vacate(at);
            self.evictions += 1;
            return Some(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(slots: usize) -> Policy {
        let mut policy = Policy::default();
        (0..slots).for_each(|_| policy.grow(None));
        policy
    }

    /// Reads a chunk in two halves, and returns whether it was there.
    fn read(policy: &mut Policy, object: u64) -> bool {
        let id = ChunkId { object, number: 0 };
        let was_there = policy.find(id).is_some();
        if !was_there {
            let slot = policy.admit(Occupant { id, len: 10 }, false).unwrap();
            policy.written(slot);
        }
        [0..5, 5..10].iter().for_each(|half| policy.note_read(id, half));
        was_there
    }

    #[test]
    fn a_long_scan_leaves_the_chunks_that_are_used_again() {
        let mut policy = policy(100);
        for object in (0..80).chain(0..80).chain(1000..11_000) {
            read(&mut policy, object);
        }
        assert!((0..80).all(|object| read(&mut policy, object)));
    }

    #[test]
    fn no_order_of_reads_and_removals_loses_a_slot_or_grows_a_queue() {
        let (mut random, mut policy) = (fastrand::Rng::with_seed(3), policy(16));
        for step in 0..200_000 {
            let object = random.u64(..if step / 20_000 % 2 == 0 { 48 } else { 4 });
            if random.u8(..3) == 0 {
                policy.remove(ChunkId { object, number: 0 });
            } else {
                read(&mut policy, object);
            }
            assert_eq!(policy.places.len() + policy.free.len(), 16);
            assert_eq!(policy.bytes, 10 * policy.places.len() as u64);
            assert!(policy.queues.iter().all(|queue| queue.len() <= 4 * 16));
        }
    }
}
