//! A segment of the built-in log store: a header, then blocks with no gap in their offsets. Each
//! write is padded with zeros to whole disk blocks.

use rkyv::{Archive, Deserialize, Serialize};

use super::messages::{Block, BlockHead};
use super::{
    Damage, FRAME_HEAD_BYTES, StoreId, append_frame, append_record, decode_record, open_frame,
};

const HEADER_MAGIC: &[u8; 4] = b"RHls";
const BLOCK_MAGIC: &[u8; 4] = b"RHlb";

/// The bytes of a block's frame that come before its body.
pub const BLOCK_HEAD_BYTES: usize = FRAME_HEAD_BYTES + size_of::<ArchivedPlacedHead>();

/// Whose file this is. No message can pass for a frame, since no sender knows the store's id.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub store: StoreId,
    pub segment: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct SegmentHeader {
    pub place: Place,
    pub category: Vec<u8>,
}

#[derive(Archive, Serialize, Deserialize)]
struct PlacedHead {
    place: Place,
    head: BlockHead,
}

impl SegmentHeader {
    pub fn append(&self, out: &mut Vec<u8>) {
        append_frame(HEADER_MAGIC, out, |out| append_record(self, out));
    }

    pub fn decode(input: &[u8]) -> Result<Self, Damage> {
        decode_record(open_frame(HEADER_MAGIC, input)?)
    }
}

impl Place {
    pub fn append_block(self, block: &Block, out: &mut Vec<u8>) {
        append_frame(BLOCK_MAGIC, out, |out| {
            append_record(&PlacedHead { place: self, head: block.head.clone() }, out);
            out.extend_from_slice(&block.body);
        });
    }

    /// Reads a block's head without verifying the checksum, which needs the whole frame.
    pub fn peek_block(self, input: &[u8]) -> Option<BlockHead> {
        let record = input.get(FRAME_HEAD_BYTES..BLOCK_HEAD_BYTES)?;
        let PlacedHead { place, head } = decode_record(record).ok()?;
        (place == self && head.first < head.end && input.starts_with(BLOCK_MAGIC)).then_some(head)
    }

    /// Verifies the frame at the start of `input`.
    pub fn open_block(self, input: &[u8]) -> Result<(BlockHead, &[u8]), Damage> {
        let frame = open_frame(BLOCK_MAGIC, input)?;
        let body = frame.get(BLOCK_HEAD_BYTES - FRAME_HEAD_BYTES..).ok_or(Damage::CutShort)?;
        Ok((self.peek_block(input).ok_or(Damage::Foreign)?, body))
    }

    /// The first block that starts anywhere in `input`, and where.
    pub fn find_block(self, input: &[u8]) -> Option<(usize, BlockHead)> {
        memchr::memmem::find_iter(input, BLOCK_MAGIC)
            .find_map(|at| Some((at, self.peek_block(&input[at..])?)))
    }
}
