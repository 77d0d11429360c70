//! The buffers that the kernel picks from when data arrives, shared by all of a core's sockets.

use std::cell::Cell;
use std::io;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::types::BufRingEntry;

use super::Ring;
use crate::Blocks;

#[derive(Clone, Copy)]
pub struct Shape {
    pub group: u16,
    pub count: u16,
    pub buffer_bytes: usize,
}

pub const FOR_REQUESTS: Shape = Shape { group: 0, count: 256, buffer_bytes: 16 << 10 };
/// Apart, so that a flood cannot leave requests without a buffer.
pub const FOR_METERED: Shape = Shape { group: 1, count: 16, buffer_bytes: 128 << 10 };

/// Its memory is never freed, since the kernel may write to it until the process ends.
pub struct BufferPool {
    shape: Shape,
    entries: *mut BufRingEntry,
    memory: *mut u8,
    tail: Cell<u16>,
}

fn leaked(len: usize) -> *mut u8 {
    Box::leak(Box::new(Blocks::zeroed(len))).as_mut_ptr()
}

impl BufferPool {
    pub fn register(ring: &Ring, shape: Shape) -> io::Result<Rc<Self>> {
        let Shape { group, count, buffer_bytes } = shape;
        let entries = leaked(usize::from(count) * size_of::<BufRingEntry>()).cast::<BufRingEntry>();
        // SAFETY: `entries` is page-aligned, holds `count` entries and lives for ever.
        unsafe {
            ring.uring.borrow().submitter().register_buf_ring_with_flags(
                entries as u64,
                count,
                group,
                0,
            )
        }?;
        let pool = Self {
            shape,
            entries,
            memory: leaked(usize::from(count) * buffer_bytes),
            tail: Cell::new(0),
        };
        (0..count).for_each(|id| pool.offer(id));
        Ok(Rc::new(pool))
    }

    fn address(&self, id: u16) -> *mut u8 {
        self.memory.wrapping_add(usize::from(id) * self.shape.buffer_bytes)
    }

    fn offer(&self, id: u16) {
        let tail = self.tail.replace(self.tail.get().wrapping_add(1));
        // SAFETY: the index is below the count, and the kernel reads an entry only once the tail,
        // which is an aligned u16 in the same memory, has passed it.
        unsafe {
            let entry = &mut *self.entries.add(usize::from(tail % self.shape.count));
            entry.set_addr(self.address(id) as u64);
            entry.set_len(self.shape.buffer_bytes as u32);
            entry.set_bid(id);
            AtomicU16::from_ptr(BufRingEntry::tail(self.entries).cast_mut())
                .store(self.tail.get(), Ordering::Release);
        }
    }
}

/// Bytes that arrived. Dropping them gives the buffer back to the kernel.
pub struct Received {
    pool: Rc<BufferPool>,
    id: u16,
    len: usize,
}

impl Received {
    /// # Safety
    /// A completion must have reported `len` bytes in buffer `id`, and be used only once.
    pub(super) unsafe fn new(pool: Rc<BufferPool>, id: u16, len: usize) -> Self {
        Self { pool, id, len }
    }
}

impl Deref for Received {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the kernel filled these bytes and leaves them alone until they are offered again.
        unsafe { std::slice::from_raw_parts(self.pool.address(self.id), self.len) }
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        self.pool.offer(self.id);
    }
}
