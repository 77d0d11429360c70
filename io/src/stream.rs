//! Reading and writing a file from start to end, with the next transfer always under way.

use std::collections::VecDeque;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use roundhouse_formats::stored::BLOCK_BYTES;

use crate::{Blocks, Fault, File, Flush};

const READ_BYTES: usize = 1 << 20;
const READS_AHEAD: usize = 4;
/// Small, because a commit on the same device may have to wait for one such write.
pub const WRITE_BYTES: usize = 128 << 10;

type Transfer = LocalBoxFuture<'static, Result<Blocks, Fault>>;

pub struct FileReader {
    file: File,
    /// The offset of the first byte not yet consumed.
    offset: u64,
    requested: u64,
    end: u64,
    reads: VecDeque<Transfer>,
    current: Blocks,
    /// How much of `current` has been consumed or moved to `joined`.
    used: usize,
    /// Unconsumed bytes that span reads. They come before the rest of `current`.
    joined: Vec<u8>,
}

impl FileReader {
    /// Reads `range`, whose ends are multiples of the block size.
    pub fn new(file: File, range: std::ops::Range<u64>) -> Self {
        let (offset, end) = (range.start, range.end.min(file.bytes()));
        Self {
            file,
            offset,
            requested: offset,
            end,
            reads: VecDeque::new(),
            current: Blocks::default(),
            used: 0,
            joined: Vec::new(),
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn remaining(&self) -> u64 {
        self.end.saturating_sub(self.offset)
    }

    /// The next `len` bytes, or all that remain if that is fewer.
    pub async fn peek(&mut self, len: usize) -> Result<&[u8], Fault> {
        let len = (len as u64).min(self.remaining()) as usize;
        while self.joined.len() < len {
            if self.used == self.current.len() {
                self.next_read().await?;
            }
            let available = &self.current[self.used..];
            if self.joined.is_empty() && available.len() >= len {
                return Ok(&self.current[self.used..][..len]);
            }
            let taken = available.len().min(len - self.joined.len());
            self.joined.extend_from_slice(&available[..taken]);
            self.used += taken;
        }
        Ok(&self.joined[..len])
    }

    /// Steps over bytes that `peek` has returned.
    pub fn consume(&mut self, len: usize) {
        let from_joined = len.min(self.joined.len());
        self.joined.drain(..from_joined);
        self.used += len - from_joined;
        self.offset += len as u64;
    }

    async fn next_read(&mut self) -> Result<(), Fault> {
        while self.reads.len() < READS_AHEAD && self.requested < self.end {
            let len =
                READ_BYTES.min((self.end - self.requested) as usize).next_multiple_of(BLOCK_BYTES);
            let mut buffer = std::mem::take(&mut self.current);
            buffer.resize(len);
            self.reads.push_back(self.file.read(buffer, self.requested).boxed_local());
            self.requested += len as u64;
        }
        self.current =
            self.reads.pop_front().expect("bytes remain, so a read is under way").await?;
        self.used = 0;
        Ok(())
    }
}

pub struct FileWriter {
    file: File,
    offset: u64,
    filling: Blocks,
    writing: Option<Transfer>,
}

impl FileWriter {
    pub fn new(file: File) -> Self {
        Self { file, offset: 0, filling: Blocks::default(), writing: None }
    }

    pub async fn append(&mut self, mut bytes: &[u8]) -> Result<(), Fault> {
        while !bytes.is_empty() {
            let room = WRITE_BYTES - self.filling.len();
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            self.filling.append(room, |out| out.extend_from_slice(now));
            bytes = later;
            if self.filling.len() == WRITE_BYTES {
                self.write_filled().await?;
            }
        }
        Ok(())
    }

    /// Pads the file to whole blocks, syncs it and returns its size.
    pub async fn finish(mut self) -> Result<u64, Fault> {
        self.filling.resize(self.filling.len().next_multiple_of(BLOCK_BYTES));
        self.write_filled().await?;
        self.write_filled().await?;
        self.file.sync().await?;
        Ok(self.offset)
    }

    /// Waits for the write before, then starts one for what has been gathered.
    async fn write_filled(&mut self) -> Result<(), Fault> {
        let mut spare = match self.writing.take() {
            Some(write) => write.await?,
            None => Blocks::default(),
        };
        spare.resize(0);
        let filled = std::mem::replace(&mut self.filling, spare);
        let len = filled.len() as u64;
        if len > 0 {
            self.writing = Some(self.file.write(filled, self.offset, Flush::Later).boxed_local());
            self.offset += len;
        }
        Ok(())
    }
}

/// Copies the first `bytes` of a file and syncs the copy.
pub async fn copy(from: File, to: File, bytes: u64) -> Result<(), Fault> {
    let (mut reader, mut writer) = (FileReader::new(from, 0..bytes), FileWriter::new(to));
    while reader.remaining() > 0 {
        let piece = reader.peek(WRITE_BYTES).await?;
        let len = piece.len();
        writer.append(piece).await?;
        reader.consume(len);
    }
    writer.finish().await.map(drop)
}
