//! An object of file data: a frame for each chunk, so that any range of chunks can be verified.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{CHUNK_BYTES, VolumeId};
use crate::stored::{Damage, FORMAT_VERSION, FRAME_HEAD_BYTES, frame_bytes, open_frame};

const MAGIC: &[u8; 4] = b"RHck";
const CHUNKS_MAX: usize = 32;
pub const OBJECT_BYTES_MAX: usize = CHUNKS_MAX * CHUNK_BYTES;
pub const FOLDER: &str = "data";

/// The volume, the object, the chunk's number and its codec.
const LABEL_BYTES: usize = 16 + 8 + 1 + 1;
const HEAD_BYTES: usize = FRAME_HEAD_BYTES + LABEL_BYTES;
const PLAIN: u8 = 0;
const LZ4: u8 = 1;
/// The chunk number of the frame that opens a compressed object.
const DIRECTORY: u8 = u8::MAX;
pub const DIRECTORY_BYTES: usize = HEAD_BYTES + 4 * CHUNKS_MAX;

const SERIAL_BITS: u32 = 34;
pub const EPOCH_MAX: u64 = (1 << (56 - SERIAL_BITS)) - 1;

/// The epoch of its writer, a serial number, and a bit that says whether it is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

impl ObjectId {
    pub fn new(epoch: u64, serial: u64, compressed: bool) -> Self {
        assert!(epoch <= EPOCH_MAX && serial < 1 << (SERIAL_BITS - 1), "object names ran out");
        Self(epoch << SERIAL_BITS | serial << 1 | u64::from(compressed))
    }

    pub fn epoch(self) -> u64 {
        self.0 >> SERIAL_BITS
    }

    pub fn is_compressed(self) -> bool {
        self.0 & 1 == 1
    }

    /// Grouped, so that no directory of a folder bucket grows large.
    pub fn name(self) -> String {
        format!("{FOLDER}/{:010x}/{:014x}", self.0 >> 16, self.0)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        let id = u64::from_str_radix(name.rsplit('/').next()?, 16).ok()?;
        Some(Self(id)).filter(|id| id.epoch() <= EPOCH_MAX && id.name() == name)
    }
}

/// Where the chunks of one object lie.
#[derive(Clone, Debug)]
pub struct Layout {
    volume: VolumeId,
    object: ObjectId,
    /// Where each chunk's frame ends. Without compression they all have one size.
    ends: Option<Box<[u32; CHUNKS_MAX]>>,
}

impl Layout {
    pub fn plain(volume: VolumeId, object: ObjectId) -> Self {
        Self { volume, object, ends: None }
    }

    /// From the first [`DIRECTORY_BYTES`] of a compressed object.
    pub fn compressed(volume: VolumeId, object: ObjectId, start: &Bytes) -> Result<Self, Damage> {
        let plain = Self::plain(volume, object);
        let words = plain.open(DIRECTORY, start)?;
        let ends: Vec<_> = words.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        Ok(Self { ends: Some(ends.try_into().map_err(|_| Damage::Undecodable)?), ..plain })
    }

    /// The bytes of the object that hold these chunks. They may reach past its end.
    pub fn range(&self, chunks: Range<u32>) -> Range<u64> {
        let start = |chunk: u32| match (&self.ends, (chunk as usize).min(CHUNKS_MAX)) {
            (None, chunk) => (chunk * (HEAD_BYTES + CHUNK_BYTES)) as u64,
            (Some(_), 0) => DIRECTORY_BYTES as u64,
            (Some(ends), chunk) => ends[chunk - 1].into(),
        };
        start(chunks.start)..start(chunks.end)
    }

    /// Verifies and unpacks each of `chunks`, given the bytes of their [`range`](Self::range).
    pub fn decode(&self, chunks: Range<u32>, bytes: &Bytes) -> Vec<Result<Bytes, Damage>> {
        let first = self.range(chunks.clone()).start;
        let decode = |chunk: u32| {
            let at = self.range(chunk..chunk + 1).start.saturating_sub(first) as usize;
            self.open(chunk as u8, &bytes.slice(at.min(bytes.len())..))
        };
        chunks.map(decode).collect()
    }

    fn label(&self, chunk: u8, codec: u8) -> Vec<u8> {
        [&self.volume.to_le_bytes()[..], &self.object.0.to_le_bytes(), &[chunk, codec]].concat()
    }

    fn open(&self, chunk: u8, frame: &Bytes) -> Result<Bytes, Damage> {
        let label = open_frame(MAGIC, frame)?.get(..LABEL_BYTES).ok_or(Damage::CutShort)?;
        let (codec, payload) = (label[LABEL_BYTES - 1], HEAD_BYTES..frame_bytes(frame)?);
        match codec {
            _ if label != self.label(chunk, codec) => Err(Damage::Foreign),
            PLAIN if payload.len() <= CHUNK_BYTES => Ok(frame.slice(payload)),
            LZ4 => lz4_flex::block::decompress(&frame[payload], CHUNK_BYTES)
                .map(Bytes::from)
                .map_err(|_| Damage::Undecodable),
            _ => Err(Damage::Undecodable),
        }
    }

    /// A frame in two parts, so that its payload is not copied.
    fn frame(&self, chunk: u8, codec: u8, payload: Bytes) -> [Bytes; 2] {
        let body_bytes = (LABEL_BYTES + payload.len()) as u32;
        let mut head = [*MAGIC, FORMAT_VERSION.to_le_bytes(), body_bytes.to_le_bytes()].concat();
        let (label, mut checksum) = (self.label(chunk, codec), crc32fast::Hasher::new());
        [&head[..], &label, &payload].into_iter().for_each(|part| checksum.update(part));
        head.extend(checksum.finalize().to_le_bytes());
        head.extend(label);
        [head.into(), payload]
    }
}

/// The parts that, back to back, make the object that holds `data`.
pub fn encode(volume: VolumeId, object: ObjectId, data: &Bytes) -> Vec<Bytes> {
    assert!(data.len() <= OBJECT_BYTES_MAX, "an object's data has a limit");
    let layout = Layout::plain(volume, object);
    let (mut parts, mut ends, mut end) = (Vec::new(), Vec::new(), DIRECTORY_BYTES);
    for (number, chunk) in (0..).zip(data.chunks(CHUNK_BYTES)) {
        let packed = object.is_compressed().then(|| lz4_flex::block::compress(chunk));
        let (codec, payload) = match packed.filter(|packed| packed.len() < chunk.len()) {
            Some(packed) => (LZ4, packed.into()),
            None => (PLAIN, data.slice_ref(chunk)),
        };
        end += HEAD_BYTES + payload.len();
        ends.push((end as u32).to_le_bytes());
        parts.extend(layout.frame(number, codec, payload));
    }
    if object.is_compressed() {
        ends.resize(CHUNKS_MAX, (end as u32).to_le_bytes());
        parts.splice(..0, layout.frame(DIRECTORY, PLAIN, ends.concat().into()));
    }
    parts
}

/// The least size of an object that holds `bytes` of data.
pub fn stored_bytes_min(object: ObjectId, bytes: u32) -> u64 {
    let heads = (bytes as usize).div_ceil(CHUNK_BYTES) * HEAD_BYTES;
    (heads + if object.is_compressed() { DIRECTORY_BYTES } else { bytes as usize }) as u64
}
