//! A growable buffer that direct I/O accepts.

use std::ops::{Deref, DerefMut};

use roundhouse_formats::stored::BLOCK_BYTES;

/// Bytes that start on a block boundary in memory.
#[derive(Default)]
pub struct Blocks {
    memory: Vec<u8>,
    /// The padding before the first aligned byte of `memory`.
    start: usize,
}

impl Blocks {
    pub fn zeroed(len: usize) -> Self {
        let mut blocks = Self::default();
        blocks.resize(len);
        blocks
    }

    /// A copy of `bytes`, padded with zeros to whole blocks.
    pub fn padded(bytes: &[u8]) -> Self {
        let mut blocks = Self::zeroed(bytes.len().next_multiple_of(BLOCK_BYTES));
        blocks[..bytes.len()].copy_from_slice(bytes);
        blocks
    }

    pub fn capacity(&self) -> usize {
        self.memory.capacity() - self.start
    }

    /// New bytes are zero.
    pub fn resize(&mut self, len: usize) {
        self.reserve(len.saturating_sub(self.len()));
        self.memory.resize(self.start + len, 0);
    }

    /// Lets `write` append at most `bytes_max` bytes.
    #[inline]
    pub fn append(&mut self, bytes_max: usize, write: impl FnOnce(&mut Vec<u8>)) {
        self.reserve(bytes_max);
        let limit = self.memory.len() + bytes_max;
        write(&mut self.memory);
        assert!(self.memory.len() <= limit, "an append outgrew its reservation");
    }

    #[inline]
    fn reserve(&mut self, more: usize) {
        if self.memory.capacity() - self.memory.len() < more {
            self.grow(more);
        }
    }

    #[cold]
    fn grow(&mut self, more: usize) {
        let mut memory =
            Vec::<u8>::with_capacity((self.len() + more).max(2 * self.len()) + BLOCK_BYTES);
        let start = memory.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        memory.resize(start, 0);
        memory.extend_from_slice(self);
        *self = Self { memory, start };
    }
}

impl Deref for Blocks {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

impl DerefMut for Blocks {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}

impl AsRef<[u8]> for Blocks {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
