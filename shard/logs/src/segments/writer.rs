//! Moving tails to segments. No file stays open, so categories may far outnumber descriptors.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use roundhouse_formats::stored::category::Segment;
use roundhouse_formats::stored::messages::Block;
use roundhouse_formats::stored::segment::{BLOCK_HEAD_BYTES, Place, SegmentHeader};
use roundhouse_io::{Access, Blocks, Fault, File, Flush, yield_now};

use crate::Collector;
use crate::category::{Category, State};

const WRITERS_MAX: usize = 8;
/// In blocks' plain sizes: a write is due at this much, compressed, and takes at most that much.
const WRITE_BLOCKS_MIN: usize = 8;
const WRITE_BLOCKS_MAX: usize = 12;
const BLOCKS_PER_SLICE: usize = 6;
const RETRY_AFTER: Duration = Duration::from_millis(250);

impl Collector {
    #[inline]
    fn is_write_due(&self, state: &State) -> bool {
        state.tail.packed_bytes >= WRITE_BLOCKS_MIN * self.pool.block_bytes
            || state.tail.start().offset < state.flush_to
    }

    #[inline]
    pub(crate) fn write_if_due(self: &Rc<Self>, category: &Rc<Category>, state: &mut State) {
        if state.is_being_written || !self.is_write_due(state) {
            return;
        }
        state.is_being_written = true;
        self.segments.to_write.borrow_mut().push_back(category.clone());
        if self.segments.writers.get() < WRITERS_MAX {
            self.segments.writers.update(|count| count + 1);
            self.spawn(self.clone().write_queued());
        }
    }

    /// Has the tail written up to `offset`.
    pub(crate) fn flush(self: &Rc<Self>, category: &Rc<Category>, offset: u64) {
        let mut state = category.state.borrow_mut();
        state.flush_to = state.flush_to.max(offset);
        self.write_if_due(category, &mut state);
    }

    /// Whether the tails may grow. Well before they may not, the larger ones are flushed.
    #[inline]
    pub(crate) fn has_memory(self: &Rc<Self>) -> bool {
        let (used, max) = (self.pool.used_bytes.get(), self.segments.memory_bytes_max);
        if used > max / 8 * 7 && !self.segments.is_relieving.replace(true) {
            self.spawn(self.clone().relieve_memory());
        }
        used < max
    }

    async fn relieve_memory(self: Rc<Self>) -> Result<(), Fault> {
        let mean = self.pool.used_bytes.get() / self.categories.borrow().len().max(1);
        let flush_if_large = async |category: &Rc<Category>| {
            let state = category.state.borrow();
            let (is_large, end) = (state.tail.used_bytes >= mean, state.tail.end.offset);
            drop(state);
            if is_large {
                self.flush(category, end);
            }
        };
        self.each_category(flush_if_large).await;
        let is_tight = || self.pool.used_bytes.get() > self.segments.memory_bytes_max / 4 * 3;
        while self.segments.writers.get() > 0 && is_tight() {
            self.segments.written.notified().await;
        }
        self.segments.is_relieving.set(false);
        self.segments.written.notify_waiters();
        Ok(())
    }

    async fn write_queued(self: Rc<Self>) -> Result<(), Fault> {
        let (next, mut buffer) =
            (|| self.segments.to_write.borrow_mut().pop_front(), Blocks::default());
        while let Some(category) = next() {
            match self.write(&category, std::mem::take(&mut buffer)).await {
                Ok(used) => {
                    buffer = used;
                    self.room.write_failure.take();
                }
                // The blocks are still in memory and in the journal, and are written whole again.
                Err(fault) => {
                    if self.room.write_failure.replace(Some(fault.to_string())).is_none() {
                        tracing::warn!("refusing log messages: {fault}");
                    }
                    self.segments.written.notify_waiters();
                    self.io.sleep(RETRY_AFTER).await;
                }
            }
            let mut state = category.state.borrow_mut();
            state.is_being_written = self.is_write_due(&state);
            if state.is_being_written {
                self.segments.to_write.borrow_mut().push_back(category.clone());
            }
            self.segments.written.notify_waiters();
        }
        self.segments.writers.update(|count| count - 1);
        if self.segments.writers.get() == 0 {
            self.room.write_failure.take();
        }
        Ok(())
    }

    async fn write(&self, category: &Category, mut buffer: Blocks) -> Result<Blocks, Fault> {
        let mut blocks = self.blocks_to_write(category).await;
        let Some(head) = blocks.first().map(|block| &block.head) else { return Ok(buffer) };
        let (folder, rollover) = (&self.shared.folder, self.rollover(&category.name));
        let old = category.state.borrow().open_segment(rollover, head.first_time);
        let mut segment = old.unwrap_or_else(|| Segment::starting_with(folder.new_file_id(), head));
        let (id, start) = (segment.id, segment.bytes);
        let fitting = blocks.iter().take_while(|block| {
            let fits = block.head.first == segment.end
                && !rollover.closes(&segment, block.head.first_time);
            if fits {
                (segment.end, segment.last_time) = (block.head.end, block.head.last_time);
                segment.bytes += (BLOCK_HEAD_BYTES + block.body.len()) as u64;
            }
            fits
        });
        let count = fitting.count();
        blocks.truncate(count);
        let (place, path) =
            (Place { store: folder.store, segment: id }, super::path(folder.root(), id));
        let written = async {
            let access = if start == 0 { Access::Create } else { Access::Overwrite };
            let file = File::open(&self.io, path.clone(), access).await?;
            let room = (segment.bytes - start) as usize + category.name.len() + 256;
            buffer.resize(0);
            buffer.append(room + file.block_bytes() as usize, |out| {
                if start == 0 {
                    SegmentHeader { place, category: category.name.to_vec() }.append(out);
                }
            });
            for slice in blocks.chunks(BLOCKS_PER_SLICE) {
                let bytes = slice.iter().map(|block| BLOCK_HEAD_BYTES + block.body.len()).sum();
                buffer.append(bytes, |out| slice.iter().for_each(|it| place.append_block(it, out)));
                yield_now().await;
            }
            let end = (start + buffer.len() as u64).next_multiple_of(file.block_bytes().into());
            buffer.resize((end - start) as usize);
            file.write(buffer, start, Flush::Now).await
        };
        let written = written.await;
        if written.is_err() && start == 0 {
            // If this fails too, the next start deletes it.
            let _ = self.io.remove(&path).await;
        }
        let (buffer, mut state) = (written?, category.state.borrow_mut());
        let len = buffer.len() as u64;
        // A checkpoint leaves alone the last segment of a category that is being written.
        state.segments.pop_if(|old| old.id == id);
        state.segments.push(Segment { bytes: start + len, ..segment });
        state.tail.drop_while(|offsets| offsets.end <= segment.end);
        self.shared.segment_bytes.fetch_add(len, Ordering::Relaxed);
        Ok(buffer)
    }

    async fn blocks_to_write(&self, category: &Category) -> Vec<Arc<Block>> {
        let bytes_max = WRITE_BLOCKS_MAX * self.pool.block_bytes;
        let pack = || {
            let state = &mut *category.state.borrow_mut();
            state.tail.packed_bytes < bytes_max && state.tail.pack_before(state.flush_to)
        };
        while pack() {
            yield_now().await;
        }
        let mut bytes = 0;
        let fits = |block: &&Arc<Block>| {
            let before = bytes;
            bytes += block.body.len();
            before < bytes_max
        };
        category.state.borrow().tail.packed().take_while(fits).cloned().collect()
    }
}
