//! The frames of a log segment: its label, then batches. A batch survives whole or not at all.

use rkyv::{Archive, Deserialize, Serialize};

use super::{
    Damage, FRAME_HEAD_BYTES, StoreId, append_frame, append_record, decode_record, open_frame,
    seal_frame,
};

pub(super) const LABEL_MAGIC: &[u8; 4] = b"RHsg";
pub(super) const BATCH_MAGIC: &[u8; 4] = b"RHbt";

/// The bytes of a batch that come before its payload.
pub const BATCH_HEAD_BYTES: usize = FRAME_HEAD_BYTES + size_of::<ArchivedBatchHeader>();
/// In a batch with a term, they are followed by the offset of its payload in its leader's lane.
pub const LANE_OFFSET_BYTES: usize = 8;

/// The first block of a segment. Without it a swapped segment would pass for an empty one.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentLabel {
    pub store: StoreId,
    pub segment: u64,
}

impl SegmentLabel {
    pub fn encode(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        append_frame(LABEL_MAGIC, &mut frame, |out| append_record(self, out));
        frame
    }

    pub fn verify(&self, block: &[u8]) -> Result<(), Damage> {
        let found: Self = decode_record(open_frame(LABEL_MAGIC, block)?)?;
        if found == *self { Ok(()) } else { Err(Damage::Foreign) }
    }
}

/// Each start of the server is a new epoch, and begins new logs.
#[derive(
    Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord,
)]
pub struct LogId {
    pub epoch: u64,
    pub number: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub label: SegmentLabel,
    pub log: LogId,
    /// The term of the leader that wrote the batch; 0 on a server without replicas.
    pub term: u64,
    /// The batches of a log are numbered in a row.
    pub position: u64,
    /// The last position that was durable when this batch was issued.
    pub durable: u64,
}

impl BatchHeader {
    /// Fills in the first [`BATCH_HEAD_BYTES`] of `batch`; the rest is its payload.
    pub fn seal(&self, batch: &mut [u8]) {
        let mut header = Vec::with_capacity(BATCH_HEAD_BYTES);
        append_record(self, &mut header);
        batch[FRAME_HEAD_BYTES..BATCH_HEAD_BYTES].copy_from_slice(&header);
        seal_frame(BATCH_MAGIC, batch);
    }

    /// Reads the header without verifying the checksum, which needs the whole batch.
    pub fn peek(input: &[u8]) -> Option<Self> {
        decode_record(input.get(FRAME_HEAD_BYTES..BATCH_HEAD_BYTES)?).ok()
    }

    /// Verifies the batch at the start of `input` and returns its header and payload.
    pub fn open(input: &[u8]) -> Result<(Self, &[u8]), Damage> {
        let body = open_frame(BATCH_MAGIC, input)?;
        let header = body.get(..BATCH_HEAD_BYTES - FRAME_HEAD_BYTES).ok_or(Damage::CutShort)?;
        let header: Self = decode_record(header)?;
        Ok((header, body.get(header.head_bytes() - FRAME_HEAD_BYTES..).ok_or(Damage::CutShort)?))
    }

    /// The bytes of its batch that come before the payload.
    pub fn head_bytes(&self) -> usize {
        BATCH_HEAD_BYTES + if self.term == 0 { 0 } else { LANE_OFFSET_BYTES }
    }

    /// Reads it from the start of the batch, if that has a term.
    pub fn lane_offset(&self, batch: &[u8]) -> Option<u64> {
        let bytes = batch.get(BATCH_HEAD_BYTES..self.head_bytes())?.try_into().ok()?;
        Some(u64::from_le_bytes(bytes))
    }
}
