//! A hash table of tuple handles that grows one small segment at a time.
//!
//! The top bits of a hash choose a segment through a directory. A segment is probed linearly and
//! kept sorted, so the whole table is in hash order, and a scan can resume after any key however
//! the table has changed.

use crate::tuples::{Handle, prefetch};

/// A slot holds a handle under this many bits of its hash: those that follow the segment's prefix.
const TAG_BITS: u32 = 64 - Handle::BITS;
/// Sorts after every entry, which ends a probe.
const EMPTY: u64 = u64::MAX;
const SLOTS_MIN: usize = 8;
const SLOTS_MAX: usize = 2048;
/// Room for this many entries takes a segment of the full size.
const ROOMY_LEN: usize = SLOTS_MAX * 13 / 16;
/// Stops the directory from doubling without end on keys whose hashes collide.
const DEPTH_MAX: u32 = 24;

#[inline(always)]
fn handle_in(slot: u64) -> Handle {
    Handle(slot & ((1 << Handle::BITS) - 1))
}

#[derive(Default)]
struct Segment {
    /// Runs do not wrap around, and the last slot is always empty.
    slots: Vec<u64>,
    /// The slots that an entry can belong in; those after them take the overflow.
    homes: u32,
    len: u32,
    /// How many top bits all its hashes share.
    depth: u32,
}

/// The next size that the allocator serves without waste: there are four to each doubling.
fn next_size(slots: usize) -> usize {
    (slots + 1).next_multiple_of(1 << (slots.ilog2() - 2))
}

fn homes_in(slots: usize) -> usize {
    slots - (slots / 4).min(32)
}

fn room_for(len: usize) -> usize {
    len + len / 8 + 2
}

fn is_crowded(len: usize, homes: usize) -> bool {
    len * 8 > homes * 7
}

impl Segment {
    /// A segment of sorted `entries`, with room for `room` of them.
    fn new(depth: u32, room: usize, entries: impl Iterator<Item = u64>) -> Self {
        let mut size = SLOTS_MIN;
        while is_crowded(room, homes_in(size)) {
            size = next_size(size);
        }
        let mut segment =
            Self { slots: vec![EMPTY; size], homes: homes_in(size) as u32, len: 0, depth };
        let mut next = 0;
        for entry in entries {
            next = next.max(segment.home(entry));
            segment.put(next, entry);
            next += 1;
        }
        segment
    }

    #[inline(always)]
    fn put(&mut self, at: usize, entry: u64) {
        self.slots[at] = entry;
        self.len += 1;
        if self.slots.last() != Some(&EMPTY) {
            self.slots.reserve_exact(self.slots.len() / 8);
            self.slots.resize(self.slots.capacity(), EMPTY);
        }
    }

    fn entries(&self) -> Vec<u64> {
        // Without a branch per slot, which would be mispredicted.
        let (mut entries, mut len) = (vec![0; self.len as usize + 1], 0);
        for &slot in &self.slots {
            entries[len] = slot;
            len += usize::from(slot != EMPTY);
        }
        entries.truncate(len);
        entries
    }

    #[inline(always)]
    fn tag(&self, hash: u64) -> u64 {
        hash << self.depth >> Handle::BITS << Handle::BITS
    }

    #[inline(always)]
    fn home(&self, entry: u64) -> usize {
        (((entry >> Handle::BITS) * u64::from(self.homes)) >> TAG_BITS) as usize
    }

    /// The first slot that holds neither a lower tag, nor this tag and an entry that `skip` accepts.
    #[inline(always)]
    fn probe(&self, tag: u64, mut skip: impl FnMut(Handle) -> bool) -> usize {
        let mut at = self.home(tag);
        while self.slots[at] < tag {
            at += 1;
        }
        while self.has_tag(at, tag) && skip(handle_in(self.slots[at])) {
            at += 1;
        }
        at
    }

    #[inline(always)]
    fn has_tag(&self, at: usize, tag: u64) -> bool {
        (self.slots[at] ^ tag) >> Handle::BITS == 0 && self.slots[at] != EMPTY
    }

    fn slot_of(&self, hash: u64, handle: Handle) -> usize {
        let at = self.probe(self.tag(hash), |other| other != handle);
        assert_eq!(handle_in(self.slots[at]), handle, "the entry is in the table");
        at
    }
}

pub struct HashTable {
    /// Indexed by the top `depth` bits of a hash.
    directory: Vec<u32>,
    depth: u32,
    segments: Vec<Segment>,
    slot_count: usize,
    /// How many entries a segment gets room for when its first one comes.
    expected_len: usize,
    /// Segments that split start at their full size, which spares them from growing step by step.
    roomy: bool,
}

impl HashTable {
    /// A table that takes about `expected` entries without growing. Slots are allocated on use.
    pub fn new(expected: usize) -> Self {
        let depth = expected.div_ceil(SLOTS_MAX * 3 / 4).next_power_of_two().ilog2().min(DEPTH_MAX);
        let segments: Vec<_> =
            (0..1 << depth).map(|_| Segment::new(depth, 0, std::iter::empty())).collect();
        let expected_len = (expected >> depth).min(SLOTS_MAX);
        let slot_count = segments.len() * SLOTS_MIN;
        Self {
            directory: (0..1 << depth).collect(),
            depth,
            segments,
            slot_count,
            expected_len: expected_len + expected_len / 16,
            roomy: false,
        }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.slot_count * size_of::<u64>() + self.directory.len() * size_of::<(u32, Segment)>()
    }

    #[inline(always)]
    fn cell(&self, hash: u64) -> usize {
        (hash >> 1 >> (63 - self.depth)) as usize
    }

    #[inline(always)]
    fn segment(&self, hash: u64) -> &Segment {
        &self.segments[self.directory[self.cell(hash)] as usize]
    }

    /// Changes a segment and keeps count of its size.
    #[inline(always)]
    fn edit<T>(&mut self, hash: u64, edit: impl FnOnce(&mut Segment) -> T) -> T {
        let id = self.directory[self.cell(hash)];
        let segment = &mut self.segments[id as usize];
        self.slot_count -= segment.slots.len();
        let result = edit(segment);
        self.slot_count += segment.slots.len();
        result
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        let segment = self.segment(hash);
        let home = segment.home(segment.tag(hash));
        prefetch(&segment.slots[home]);
        prefetch(&segment.slots[(home + 6).min(segment.slots.len() - 1)]);
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, matches: impl Fn(Handle) -> bool) -> Option<Handle> {
        let segment = self.segment(hash);
        let tag = segment.tag(hash);
        let at = segment.probe(tag, |handle| !matches(handle));
        segment.has_tag(at, tag).then(|| handle_in(segment.slots[at]))
    }

    /// Visits entries from the first that is not `before`, until `visit` returns false.
    pub fn scan(
        &self,
        hash: u64,
        before: impl Fn(Handle) -> bool,
        mut visit: impl FnMut(Handle) -> bool,
    ) {
        let mut cell = self.cell(hash);
        let mut from = self.segment(hash).probe(self.segment(hash).tag(hash), before);
        while let Some(&id) = self.directory.get(cell) {
            let segment = &self.segments[id as usize];
            if !segment.slots[from..]
                .iter()
                .filter(|&&slot| slot != EMPTY)
                .all(|&slot| visit(handle_in(slot)))
            {
                return;
            }
            (cell, from) = ((cell + 1).next_multiple_of(1 << (self.depth - segment.depth)), 0);
        }
    }

    /// `before` orders entries whose tags tie; `rehash` replaces each handle by its tuple's hash.
    #[inline]
    pub fn insert(
        &mut self,
        hash: u64,
        handle: Handle,
        before: impl Fn(Handle) -> bool,
        rehash: impl Fn(&mut [u64]),
    ) {
        while is_crowded(self.segment(hash).len as usize + 1, self.segment(hash).homes as usize) {
            self.grow(hash, &rehash);
        }
        self.edit(hash, |segment| {
            let tag = segment.tag(hash);
            let mut at = segment.probe(tag, before);
            let mut moving = tag | handle.0;
            while segment.slots[at] != EMPTY {
                moving = std::mem::replace(&mut segment.slots[at], moving);
                at += 1;
            }
            segment.put(at, moving);
        });
    }

    #[cold]
    fn grow(&mut self, hash: u64, rehash: &impl Fn(&mut [u64])) {
        let segment = self.segment(hash);
        let (depth, entries) = (segment.depth, segment.entries());
        if segment.slots.len() < SLOTS_MAX || depth == DEPTH_MAX {
            let first = if segment.slots.len() == SLOTS_MIN { self.expected_len } else { 0 };
            let room = first.max(room_for(entries.len()));
            return self
                .edit(hash, |segment| *segment = Segment::new(depth, room, entries.into_iter()));
        }
        if depth == self.depth {
            self.directory = self.directory.iter().flat_map(|&id| [id, id]).collect();
            self.depth += 1;
        }
        let mut hashes: Vec<_> = entries.iter().map(|&entry| handle_in(entry).0).collect();
        rehash(&mut hashes);
        let room_min = if self.roomy { ROOMY_LEN } else { 0 };
        let middle = hashes.partition_point(|hash| hash << depth >> 63 == 0);
        let [low, high] = [0..middle, middle..hashes.len()].map(|half| {
            let retagged = half.clone().map(|at| {
                hashes[at] << (depth + 1) >> Handle::BITS << Handle::BITS | handle_in(entries[at]).0
            });
            Segment::new(depth + 1, room_for(half.len()).max(room_min), retagged)
        });
        self.edit(hash, |segment| *segment = low);
        let half_span = 1 << (self.depth - depth - 1);
        let first_high = self.cell(hash) / (2 * half_span) * (2 * half_span) + half_span;
        self.directory[first_high..][..half_span].fill(self.segments.len() as u32);
        self.slot_count += high.slots.len();
        self.segments.push(high);
    }

    #[inline]
    pub fn repoint(&mut self, hash: u64, old: Handle, new: Handle) {
        self.edit(hash, |segment| {
            let at = segment.slot_of(hash, old);
            segment.slots[at] = segment.tag(hash) | new.0;
        });
    }

    pub fn remove(&mut self, hash: u64, handle: Handle) {
        self.expected_len = 0;
        self.edit(hash, |segment| {
            let mut at = segment.slot_of(hash, handle);
            while segment.slots[at + 1] != EMPTY && segment.home(segment.slots[at + 1]) <= at {
                segment.slots[at] = segment.slots[at + 1];
                at += 1;
            }
            segment.slots[at] = EMPTY;
            segment.len -= 1;
            if segment.homes > 32 && segment.len < segment.homes / 3 {
                *segment = Segment::new(
                    segment.depth,
                    segment.len as usize * 5 / 4,
                    segment.entries().into_iter(),
                );
            }
        });
    }

    /// Trades memory for faster growth, or gives that memory back in one go.
    pub fn set_roomy(&mut self, roomy: bool) {
        if std::mem::replace(&mut self.roomy, roomy) && !roomy {
            for segment in self
                .segments
                .iter_mut()
                .filter(|segment| room_for(segment.len as usize) < segment.homes as usize * 3 / 4)
            {
                *segment = Segment::new(
                    segment.depth,
                    room_for(segment.len as usize),
                    segment.entries().into_iter(),
                );
            }
            self.slot_count = self.segments.iter().map(|segment| segment.slots.len()).sum();
        }
    }

    /// Frees one segment of a table that is being thrown away, and returns its size.
    pub fn shed(&mut self) -> Option<usize> {
        self.segments.pop().map(|segment| size_of_val(&segment.slots[..]))
    }
}
