//! Every byte in a data folder. `docs/formats.md` describes the same layouts in prose.

pub mod batch;
pub mod catalog;
pub mod category;
pub mod change;
pub mod index;
pub mod journal;
pub mod manifest;
pub mod membership;
pub mod messages;
pub mod pack;
pub mod segment;
pub mod snapshot;
pub mod tail;
pub mod volume;

use rkyv::api::high::{HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{Failure, Strategy};
use rkyv::ser::allocator::ArenaHandle;
use rkyv::{Archive, Deserialize, Serialize};

pub const FORMAT_VERSION: u32 = 1;

/// Files are written in multiples of this, at offsets that are multiples of it.
pub const BLOCK_BYTES: usize = 4096;

/// Drawn at random for each data folder and never shown to clients, so that no tuple can pass for
/// a frame.
pub type StoreId = u128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("the checksum does not match")]
    Checksum,
    #[error("the data ends too early")]
    CutShort,
    #[error("the data belongs to another file or another store")]
    Foreign,
    #[error("a record cannot be decoded")]
    Undecodable,
    #[error("format version {0} is newer than this program's version {FORMAT_VERSION}")]
    Newer(u32),
}

/// A frame of any kind, for readers that cannot know what comes next.
pub enum Frame<'a> {
    Manifest(manifest::Manifest),
    Label(batch::SegmentLabel),
    Batch(batch::BatchHeader, &'a [u8]),
    Snapshot(snapshot::SnapshotHeader),
    Chunk(snapshot::ChunkHeader, &'a [u8]),
}

impl<'a> Frame<'a> {
    /// Every magic starts with this.
    pub const FIRST_BYTE: u8 = b'R';

    pub fn may_start(input: &[u8]) -> bool {
        use {batch::*, manifest::*, snapshot::*};
        [MAGIC, LABEL_MAGIC, BATCH_MAGIC, HEADER_MAGIC, CHUNK_MAGIC]
            .iter()
            .any(|magic| input.starts_with(*magic))
    }

    /// A chunk's tuples are put in `unpacked`.
    pub fn decode(input: &'a [u8], unpacked: &'a mut Vec<u8>) -> Result<Self, Damage> {
        use {batch::*, manifest::*, snapshot::*};
        Ok(match input.first_chunk::<4>().ok_or(Damage::CutShort)? {
            MAGIC => Self::Manifest(Manifest::decode(input)?),
            LABEL_MAGIC => Self::Label(decode_record(open_frame(LABEL_MAGIC, input)?)?),
            BATCH_MAGIC => {
                BatchHeader::open(input).map(|(header, payload)| Self::Batch(header, payload))?
            }
            HEADER_MAGIC => Self::Snapshot(SnapshotHeader::decode(input)?),
            CHUNK_MAGIC => Self::Chunk(ChunkHeader::decode(input, unpacked)?, unpacked),
            _ => return Err(Damage::Foreign),
        })
    }
}

/// The magic, the format version, the length of the body, and the checksum of those and the body.
pub const FRAME_HEAD_BYTES: usize = 16;

/// Fills in the first [`FRAME_HEAD_BYTES`] of `frame`; the rest is its body.
fn seal_frame(magic: &[u8; 4], frame: &mut [u8]) {
    let body_bytes =
        u32::try_from(frame.len() - FRAME_HEAD_BYTES).expect("frames stay under 4 GiB");
    frame[..4].copy_from_slice(magic);
    frame[4..8].copy_from_slice(&FORMAT_VERSION.to_le_bytes());
    frame[8..12].copy_from_slice(&body_bytes.to_le_bytes());
    let checksum = frame_checksum(frame);
    frame[12..16].copy_from_slice(&checksum.to_le_bytes());
}

fn frame_checksum(frame: &[u8]) -> u32 {
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(&frame[..12]);
    checksum.update(&frame[FRAME_HEAD_BYTES..]);
    checksum.finalize()
}

fn word_at(bytes: &[u8], at: usize) -> Result<u32, Damage> {
    Ok(u32::from_le_bytes(*bytes.get(at..).and_then(<[u8]>::first_chunk).ok_or(Damage::CutShort)?))
}

/// The length that the frame at the start of `input` claims to have, not yet verified.
pub fn frame_bytes(input: &[u8]) -> Result<usize, Damage> {
    Ok(FRAME_HEAD_BYTES + word_at(input, 8)? as usize)
}

/// Verifies the frame at the start of `input` and returns its body.
fn open_frame<'a>(magic: &[u8; 4], input: &'a [u8]) -> Result<&'a [u8], Damage> {
    let frame = input.get(..frame_bytes(input)?).ok_or(Damage::CutShort)?;
    if word_at(frame, 12)? != frame_checksum(frame) {
        return Err(Damage::Checksum);
    }
    match word_at(frame, 4)? {
        _ if !frame.starts_with(magic) => Err(Damage::Foreign),
        version if version > FORMAT_VERSION => Err(Damage::Newer(version)),
        _ => Ok(&frame[FRAME_HEAD_BYTES..]),
    }
}

type Serializer<'a> = HighSerializer<Vec<u8>, ArenaHandle<'a>, Failure>;

fn append_record(record: &impl for<'a> Serialize<Serializer<'a>>, out: &mut Vec<u8>) {
    *out = rkyv::api::high::to_bytes_in(record, std::mem::take(out))
        .expect("writing to a Vec cannot fail");
}

fn decode_record<T: Archive>(bytes: &[u8]) -> Result<T, Damage>
where
    T::Archived: for<'a> CheckBytes<HighValidator<'a, Failure>>
        + Deserialize<T, Strategy<rkyv::de::Pool, Failure>>,
{
    rkyv::from_bytes::<T, Failure>(bytes).map_err(|_| Damage::Undecodable)
}

/// Appends a frame whose body `write_body` appends.
fn append_frame(magic: &[u8; 4], out: &mut Vec<u8>, write_body: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.resize(start + FRAME_HEAD_BYTES, 0);
    write_body(out);
    seal_frame(magic, &mut out[start..]);
}
