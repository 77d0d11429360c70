//! Finding and reading blocks in a segment. It has no index: its blocks name their offsets and
//! times, so it is searched by halves.

use std::collections::VecDeque;

use roundhouse_formats::stored::category::Segment;
use roundhouse_formats::stored::messages::{Block, BlockHead};
use roundhouse_formats::stored::segment::{BLOCK_HEAD_BYTES, Place, SegmentHeader};
use roundhouse_formats::stored::{BLOCK_BYTES, Damage, frame_bytes};
use roundhouse_io::folder::Folder;
use roundhouse_io::{Access, Blocks, Fault, File, Io};

const BLOCK: u64 = BLOCK_BYTES as u64;
const PROBE_BYTES: u64 = 64 << 10;
const HINTS_MAX: usize = 32;

/// Where a block's frame is, or the padding before it, and its first offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Spot {
    at: u64,
    pub first: u64,
}

/// Where recent reads ended, since most readers go on from there.
#[derive(Default)]
pub(crate) struct Hints(VecDeque<(u64, Spot, u64)>);

impl Hints {
    /// A block that holds `offset`.
    pub fn get(&self, segment: u64, offset: u64) -> Option<Spot> {
        let holds = |(id, spot, end): &&(u64, Spot, u64)| {
            *id == segment && (spot.first..*end).contains(&offset)
        };
        self.0.iter().rfind(holds).map(|(_, spot, _)| *spot)
    }

    /// The block at `spot` reaches at least to `end`.
    pub fn add(&mut self, segment: u64, spot: Spot, end: u64) {
        if self.0.len() == HINTS_MAX {
            self.0.pop_front();
        }
        self.0.push_back((segment, spot, end));
    }
}

pub(crate) struct SegmentReader {
    file: File,
    place: Place,
    segment: Segment,
    /// The next block.
    pub spot: Spot,
    window: Blocks,
    window_at: u64,
    ahead_bytes: u64,
}

impl SegmentReader {
    /// Each read of the disk takes at least `ahead_bytes`.
    pub async fn open(
        io: &Io,
        folder: &Folder,
        segment: Segment,
        ahead_bytes: u64,
    ) -> Result<Self, Fault> {
        Ok(Self {
            file: File::open(io, super::path(folder.root(), segment.id), Access::Read).await?,
            place: Place { store: folder.store, segment: segment.id },
            segment,
            spot: Spot { at: 0, first: segment.first },
            window: Blocks::default(),
            window_at: 0,
            ahead_bytes,
        })
    }

    /// From `at` on: `len` bytes or more, unless the segment ends first.
    async fn view(&mut self, at: u64, len: u64, ahead: u64) -> Result<&[u8], Fault> {
        let size = self.segment.bytes.min(self.file.bytes());
        if at >= size {
            return Ok(&[]);
        }
        if at < self.window_at || size.min(at + len) > self.window_at + self.window.len() as u64 {
            let (start, end) = (at / BLOCK * BLOCK, size.min(at + len.max(ahead)));
            let mut buffer = std::mem::take(&mut self.window);
            buffer.resize((end.next_multiple_of(BLOCK) - start) as usize);
            (self.window, self.window_at) = (self.file.read(buffer, start).await?, start);
        }
        Ok(&self.window[(at - self.window_at) as usize..])
    }

    /// Moves to a block that is not far before the first for which `is_past` holds.
    pub async fn seek(&mut self, is_past: impl Fn(&BlockHead) -> bool) -> Result<(), Fault> {
        let mut high = self.segment.bytes;
        while high > self.spot.at + 2 * PROBE_BYTES {
            let middle = self.spot.at.midpoint(high);
            match self.find_block(middle, high).await? {
                Some((at, head)) if !is_past(&head) => self.spot = Spot { at, first: head.first },
                _ => high = middle,
            }
        }
        Ok(())
    }

    async fn find_block(
        &mut self,
        mut at: u64,
        end: u64,
    ) -> Result<Option<(u64, BlockHead)>, Fault> {
        while at < end {
            let place = self.place;
            let bytes = self.view(at, PROBE_BYTES + BLOCK_HEAD_BYTES as u64, 0).await?;
            if let Some((found, head)) = place.find_block(bytes) {
                return Ok(Some((at + found as u64, head)));
            }
            at += PROBE_BYTES;
        }
        Ok(None)
    }

    /// After damage, moves to the next block that may be sound. Returns whether there is one.
    pub async fn skip_damage(&mut self) -> Result<bool, Fault> {
        let found = self.find_block(self.spot.at + 1, self.segment.bytes).await?;
        Ok(found.map(|(at, head)| self.spot = Spot { at, first: head.first }).is_some())
    }

    pub async fn next(&mut self) -> Result<Option<Block>, Fault> {
        let (place, ahead) = (self.place, self.ahead_bytes);
        while self.spot.first < self.segment.end {
            let Spot { at, first } = self.spot;
            let start = self.view(at, BLOCK_HEAD_BYTES as u64, ahead).await?;
            if start.first() == Some(&0) {
                self.spot.at = (at + 1).next_multiple_of(BLOCK);
                continue;
            }
            let len = frame_bytes(start).unwrap_or(0) as u64;
            let (is_inside, end) = (at + len <= self.segment.bytes, self.segment.end);
            let frame = if is_inside { self.view(at, len, ahead).await? } else { &[] };
            let read = match at {
                0 => SegmentHeader::decode(frame)
                    .and_then(|it| (it.place == place).then_some(None).ok_or(Damage::Foreign)),
                // Zeros that passed for padding show as a gap in the offsets.
                _ => place.open_block(frame).and_then(|(head, body)| {
                    let follows = head.first == first && head.end <= end;
                    follows.then(|| Some(Block { head, body: body.into() })).ok_or(Damage::Checksum)
                }),
            };
            let read = read.map_err(|damage| Fault::damaged(self.file.path(), at, damage))?;
            self.spot = Spot { at: at + len, first: read.as_ref().map_or(first, |it| it.head.end) };
            if read.is_some() {
                return Ok(read);
            }
        }
        Ok(None)
    }
}
