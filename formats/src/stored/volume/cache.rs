//! A chunk on the cache's disk. Each page names its chunk and has its own checksum, so one page can
//! be read alone, and nothing has to be synced or written in order.

use std::ops::Range;

use super::CHUNK_BYTES;
use crate::stored::{BLOCK_BYTES, FORMAT_VERSION};

/// The chunk's object and number, then the checksum.
const TRAILER_BYTES: usize = 16;
const PAYLOAD_BYTES: usize = BLOCK_BYTES - TRAILER_BYTES;
pub const SLOT_BYTES: usize = CHUNK_BYTES.div_ceil(PAYLOAD_BYTES) * BLOCK_BYTES;
pub const INDEX_ENTRY_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ChunkId {
    pub object: u64,
    pub number: u32,
}

/// What a slot holds. In the index it is only a hint, which the pages confirm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupant {
    pub id: ChunkId,
    /// Zero in an empty slot.
    pub len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadPage {
    /// It is part of another chunk, or of none.
    Replaced,
    Damaged,
}

/// The bytes of a slot that hold `range` of its chunk.
pub fn pages_of(range: &Range<usize>) -> Range<usize> {
    range.start / PAYLOAD_BYTES * BLOCK_BYTES..range.end.div_ceil(PAYLOAD_BYTES) * BLOCK_BYTES
}

impl Occupant {
    pub fn encode(&self) -> [u8; INDEX_ENTRY_BYTES] {
        let ChunkId { object, number } = self.id;
        (u128::from(object) | u128::from(number) << 64 | u128::from(self.len) << 96).to_le_bytes()
    }

    pub fn decode(entry: &[u8; INDEX_ENTRY_BYTES]) -> Option<Self> {
        let bits = u128::from_le_bytes(*entry);
        let id = ChunkId { object: bits as u64, number: (bits >> 64) as u32 };
        Some(Self { id, len: (bits >> 96) as u32 })
            .filter(|occupant| (1..=CHUNK_BYTES).contains(&(occupant.len as usize)))
    }

    fn trailer(&self, salt: u128, page: usize, payload: &[u8]) -> [u8; TRAILER_BYTES] {
        let mut trailer = self.encode();
        let place = salt ^ (page as u128) ^ u128::from(FORMAT_VERSION) << 32;
        let mut checksum = crc32fast::Hasher::new();
        checksum.update([trailer, place.to_le_bytes()].as_flattened());
        checksum.update(payload);
        trailer[12..].copy_from_slice(&checksum.finalize().to_le_bytes());
        trailer
    }

    /// Appends the pages of `chunk`. `salt` keeps another cache's pages from passing for these.
    pub fn write_pages(&self, salt: u128, chunk: &[u8], out: &mut Vec<u8>) {
        for (page, payload) in chunk.chunks(PAYLOAD_BYTES).enumerate() {
            let start = out.len();
            out.extend_from_slice(payload);
            out.resize(start + PAYLOAD_BYTES, 0);
            out.extend(self.trailer(salt, page, &out[start..]));
        }
    }

    /// Verifies the [`pages_of`] `range`, joins their payloads in place, and says where `range` is.
    pub fn read_pages(
        &self,
        salt: u128,
        range: &Range<usize>,
        pages: &mut [u8],
    ) -> Result<Range<usize>, BadPage> {
        let first = range.start / PAYLOAD_BYTES;
        for at in 0..pages.len() / BLOCK_BYTES {
            let payload = at * BLOCK_BYTES..at * BLOCK_BYTES + PAYLOAD_BYTES;
            let expected = self.trailer(salt, first + at, &pages[payload.clone()]);
            match &pages[payload.end..][..TRAILER_BYTES] {
                found if found == expected => pages.copy_within(payload, at * PAYLOAD_BYTES),
                found if found[..12] == expected[..12] => return Err(BadPage::Damaged),
                _ => return Err(BadPage::Replaced),
            }
        }
        let start = range.start % PAYLOAD_BYTES;
        Ok(start..start + range.len())
    }
}
