//! The newest messages of a category: those that are in the journal, but in no segment yet.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use roundhouse_formats::stored::messages::{Block, Position, STAMP_BYTES, Stamp};

/// A category with less than this share of its core's traffic gets blocks of a quarter the size.
/// They shrink a little less, but many such blocks stay in the CPU's cache while they fill.
const SMALL_SHARE: u64 = 128;

/// What all the tails of one core share.
#[derive(Default)]
pub(crate) struct Pool {
    pub block_bytes: usize,
    pub used_bytes: Cell<usize>,
    appended_bytes: Cell<u64>,
    scratch: Cell<Vec<u8>>,
    /// The body of the last block that was packed, which is still in the CPU's cache.
    spare: Cell<Vec<u8>>,
}

impl Pool {
    pub fn new(block_bytes: usize) -> Rc<Self> {
        Rc::new(Self { block_bytes, ..Self::default() })
    }
}

pub(crate) struct Tail {
    pool: Rc<Pool>,
    /// Each with its start.
    blocks: VecDeque<(Position, Arc<Block>)>,
    /// The first so many are compressed, or would not shrink.
    packed: usize,
    pub packed_bytes: usize,
    pub used_bytes: usize,
    /// The stamp in force, while the last block still takes messages.
    open: Option<Stamp>,
    /// The size of the last block, and what the pool had seen when that was opened.
    block_bytes: usize,
    opened_at: u64,
    pub end: Position,
}

impl Tail {
    pub fn new(pool: Rc<Pool>, end: Position) -> Self {
        let (blocks, block_bytes) = (VecDeque::new(), pool.block_bytes);
        let (packed, packed_bytes, used_bytes, open, opened_at) = Default::default();
        Self { pool, blocks, packed, packed_bytes, used_bytes, open, block_bytes, opened_at, end }
    }

    pub fn start(&self) -> Position {
        self.blocks.front().map_or(self.end, |(start, _)| *start)
    }

    fn account(&mut self, before: usize, after: usize) {
        self.used_bytes = self.used_bytes + after - before;
        self.pool.used_bytes.update(|used| used + after - before);
    }

    /// With `packs`, a block is compressed as soon as it is full.
    #[inline]
    pub fn append(&mut self, stamp: Stamp, count: u64, entries: &[u8], packs: bool) {
        let wanted = STAMP_BYTES + entries.len();
        self.pool.appended_bytes.update(|total| total + wanted as u64);
        let is_full = |(_, last): &(_, Arc<Block>)| last.body.len() + wanted > self.block_bytes;
        if self.open.is_none() || self.blocks.back().is_some_and(is_full) {
            self.open_block(packs);
        }
        let block = &mut self.blocks.back_mut().expect("a block is open").1;
        let before = block.body.capacity();
        let block = Arc::make_mut(block);
        if block.body.capacity() < block.body.len() + wanted {
            // Doubling would leave most blocks half empty.
            let room = (4 * (block.body.len() + wanted)).min(self.block_bytes);
            block.body.reserve_exact(wanted.max(room.saturating_sub(block.body.len())));
        }
        block.extend((self.open.replace(stamp) != Some(stamp)).then_some(stamp), count, entries);
        let after = block.body.capacity();
        self.account(before, after);
        self.end.offset += count;
        self.end.bytes += entries.len() as u64;
    }

    /// Leaves a gap, where messages are lost.
    pub fn skip_to(&mut self, offset: u64) {
        if offset > self.end.offset {
            (self.open, self.end.offset) = (None, offset);
        }
    }

    fn open_block(&mut self, packs: bool) {
        let was_full = self.open.take().is_some();
        let mut block = Block::empty(self.end.offset);
        if was_full {
            if packs {
                self.pack_next();
            }
            let traffic = self.pool.appended_bytes.get() - self.opened_at;
            let is_small = traffic > SMALL_SHARE * self.block_bytes as u64;
            self.block_bytes = self.pool.block_bytes / if is_small { 4 } else { 1 };
            let spare = self.pool.spare.take();
            block.body = if spare.capacity() == self.block_bytes {
                spare
            } else {
                Vec::with_capacity(self.block_bytes)
            };
        }
        self.opened_at = self.pool.appended_bytes.get();
        self.account(0, block.body.capacity());
        self.blocks.push_back((self.end, Arc::new(block)));
    }

    /// Compresses the oldest plain block, if it starts before `offset`. That closes it.
    pub fn pack_before(&mut self, offset: u64) -> bool {
        let is_due = self.blocks.get(self.packed).is_some_and(|(start, _)| start.offset < offset);
        if is_due {
            self.pack_next();
        }
        is_due
    }

    fn pack_next(&mut self) {
        let (block, mut scratch) = (&mut self.blocks[self.packed].1, self.pool.scratch.take());
        let before = block.body.capacity();
        let block = Arc::make_mut(block);
        // Among many categories the block has left the nearest caches, and one pass fetches it fastest.
        std::hint::black_box(block.body.iter().step_by(64).fold(0, |all, byte| all | byte));
        let plain = block.pack(&mut scratch);
        if let Some(mut plain) = plain.filter(|it| it.capacity() == self.block_bytes) {
            plain.clear();
            self.pool.spare.set(plain);
        }
        if scratch.len() <= 4 * self.pool.block_bytes {
            self.pool.scratch.set(scratch);
        }
        (self.packed, self.packed_bytes) = (self.packed + 1, self.packed_bytes + block.body.len());
        let after = block.body.capacity();
        self.account(before, after);
        if self.packed == self.blocks.len() {
            self.open = None;
        }
    }

    pub fn packed(&self) -> impl Iterator<Item = &Arc<Block>> {
        self.blocks.iter().take(self.packed).map(|(_, block)| block)
    }

    /// The blocks that hold `offset` or later messages.
    pub fn from(&self, offset: u64) -> impl Iterator<Item = &Arc<Block>> {
        let first = self.blocks.partition_point(|(_, block)| block.head.end <= offset);
        self.blocks.range(first..).map(|(_, block)| block)
    }

    /// Forgets the oldest blocks for as long as their offsets are `spent`.
    pub fn drop_while(&mut self, spent: impl Fn(Range<u64>) -> bool) {
        let is_spent = |(_, it): &mut (_, Arc<Block>)| spent(it.head.first..it.head.end);
        while let Some((_, block)) = self.blocks.pop_front_if(is_spent) {
            if self.packed > 0 {
                self.packed -= 1;
                self.packed_bytes -= block.body.len();
            }
            self.account(block.body.capacity(), 0);
        }
        if self.blocks.is_empty() {
            self.open = None;
            self.blocks.shrink_to(4);
        }
    }
}

#[cfg(test)]
mod tests {
    use roundhouse_formats::stored::messages::put_message;

    use super::*;

    #[test]
    fn a_tail_holds_what_was_appended_and_not_dropped() {
        for seed in 0..50 {
            let (mut random, pool) = (fastrand::Rng::with_seed(seed), Pool::new(512));
            let mut tail = Tail::new(pool.clone(), Position::default());
            let (mut model, mut shared) = (Vec::new(), Vec::new());
            for _ in 0..300 {
                let offset = random.u64(..=tail.end.offset);
                match random.u8(..10) {
                    0 => drop(tail.pack_before(offset + 1)),
                    1 => tail.drop_while(|offsets| offsets.end <= offset),
                    2 => shared.extend(tail.from(offset).cloned()),
                    _ => {
                        let stamp = Stamp { time: random.u64(..3), spool: 0 };
                        let (message, mut entries) =
                            (vec![random.u8(..); random.usize(..600)], vec![]);
                        put_message(&mut entries, &message);
                        tail.append(stamp, 1, &entries, random.bool());
                        model.push((model.len() as u64, stamp, message));
                    }
                }
            }
            let mut held = Vec::new();
            for block in tail.from(0) {
                let mut scratch = Vec::new();
                let messages = block.messages(&mut scratch).unwrap();
                held.extend(messages.map(|it| (it.offset, it.stamp, it.bytes.to_vec())));
            }
            assert_eq!(held, model[tail.start().offset as usize..], "seed {seed}");
            tail.drop_while(|_| true);
            assert_eq!((pool.used_bytes.get(), tail.packed_bytes), (0, 0), "seed {seed}");
        }
    }
}
