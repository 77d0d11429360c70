//! A snapshot of one space: a header frame, then frames of compressed tuples.

use rkyv::{Archive, Deserialize, Serialize};

use super::change::{Outline, SequenceState};
use super::{Damage, StoreId, append_frame, append_record, decode_record, open_frame};
use crate::msgpack::Reader;

pub(super) const HEADER_MAGIC: &[u8; 4] = b"RHsn";
pub(super) const CHUNK_MAGIC: &[u8; 4] = b"RHtp";
const CHUNK_HEADER_BYTES: usize = size_of::<ArchivedChunkHeader>();
/// LZ4 cannot expand its input more than this many times.
const EXPANSION_MAX: usize = 255;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct SnapshotHeader {
    pub store: StoreId,
    pub file: u64,
    pub space: u64,
    pub number: u64,
    pub outline: Outline,
    pub sequences: Vec<SequenceState>,
    /// The file ends with the chunk that completes this count.
    pub tuples: u64,
}

impl SnapshotHeader {
    pub fn encode(&self, out: &mut Vec<u8>) {
        append_frame(HEADER_MAGIC, out, |out| append_record(self, out));
    }

    pub fn decode(frame: &[u8]) -> Result<Self, Damage> {
        decode_record(open_frame(HEADER_MAGIC, frame)?)
    }
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkHeader {
    pub file: u64,
    /// The number of tuples in earlier chunks.
    pub first: u64,
    pub tuple_bytes: u32,
    /// Chunks with this set continue one run in the order of the primary index. The others hold
    /// tuples that were overwritten before their turn came.
    pub in_order: bool,
}

impl ChunkHeader {
    /// Appends a chunk of `tuples`, which stand back to back.
    pub fn encode(&self, tuples: &[u8], out: &mut Vec<u8>) {
        append_frame(CHUNK_MAGIC, out, |out| {
            append_record(self, out);
            let start = out.len();
            out.resize(start + lz4_flex::block::get_maximum_output_size(tuples.len()), 0);
            let packed = lz4_flex::block::compress_into(tuples, &mut out[start..])
                .expect("room was made for the worst case");
            out.truncate(start + packed);
        });
    }

    /// Verifies a chunk and unpacks its tuples into `tuples`.
    pub fn decode(frame: &[u8], tuples: &mut Vec<u8>) -> Result<Self, Damage> {
        let (header, packed) = open_frame(CHUNK_MAGIC, frame)?
            .split_at_checked(CHUNK_HEADER_BYTES)
            .ok_or(Damage::CutShort)?;
        let header: Self = decode_record(header)?;
        tuples.resize((header.tuple_bytes as usize).min(packed.len() * EXPANSION_MAX), 0);
        match lz4_flex::block::decompress_into(packed, tuples) {
            Ok(len) if len == header.tuple_bytes as usize => Ok(header),
            _ => Err(Damage::Undecodable),
        }
    }
}

/// Takes the first tuple off an unpacked chunk.
#[inline]
pub fn take_tuple<'a>(tuples: &mut &'a [u8]) -> Result<&'a [u8], Damage> {
    let mut reader = Reader::new(tuples);
    reader
        .array()
        .and_then(|fields| reader.skip(fields.into()))
        .map_err(|_| Damage::Undecodable)?;
    let tuple;
    (tuple, *tuples) = tuples.split_at(tuples.len() - reader.rest().len());
    Ok(tuple)
}
