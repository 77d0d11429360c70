//! The buffers that the kernel picks from when data arrives, shared by all of a core's sockets.

use std::cell::Cell;
use std::io;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::types::BufRingEntry;

use super::Ring;
use crate::Blocks;

pub const GROUP: u16 = 0;
pub const COUNT: u16 = 256;
const BUFFER_BYTES: usize = 16 << 10;

/// Its memory is never freed, since the kernel may write to it until the process ends.
pub struct BufferPool {
    entries: *mut BufRingEntry,
    memory: *mut u8,
    tail: Cell<u16>,
}

fn leaked(len: usize) -> *mut u8 {
    Box::leak(Box::new(Blocks::zeroed(len))).as_mut_ptr()
}

impl BufferPool {
    pub fn register(ring: &Ring) -> io::Result<Rc<Self>> {
        let entries = leaked(usize::from(COUNT) * size_of::<BufRingEntry>()).cast::<BufRingEntry>();
        // SAFETY: `entries` is page-aligned, holds COUNT entries and lives for ever.
        unsafe {
            ring.uring.borrow().submitter().register_buf_ring_with_flags(
                entries as u64,
                COUNT,
                GROUP,
                0,
            )
        }?;
        let pool =
            Self { entries, memory: leaked(usize::from(COUNT) * BUFFER_BYTES), tail: Cell::new(0) };
        (0..COUNT).for_each(|id| pool.offer(id));
        Ok(Rc::new(pool))
    }

    fn address(&self, id: u16) -> *mut u8 {
        self.memory.wrapping_add(usize::from(id) * BUFFER_BYTES)
    }

    fn offer(&self, id: u16) {
        let tail = self.tail.replace(self.tail.get().wrapping_add(1));
        // SAFETY: the index is below COUNT, and the kernel reads an entry only once the tail,
        // which is an aligned u16 in the same memory, has passed it.
        unsafe {
            let entry = &mut *self.entries.add(usize::from(tail % COUNT));
            entry.set_addr(self.address(id) as u64);
            entry.set_len(BUFFER_BYTES as u32);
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
