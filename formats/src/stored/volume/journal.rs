//! The records of a volume's log, and the image of its metadata that a log or shipments go on from.

use rkyv::{Archive, Deserialize, Serialize};

use super::VolumeId;
use super::object::{OBJECT_BYTES_MAX, ObjectId};
use super::rows::Key;
use crate::msgpack::{Malformed, Pack, Reader};
use crate::stored::{Damage, append_frame, append_record, decode_record, open_frame};

const IMAGE_MAGIC: &[u8; 4] = b"RHvi";
const RECORDS_MAGIC: &[u8; 4] = b"RHvr";

const COMMIT: u64 = 1;
const STAGE: u64 = 2;
const UPLOADED: u64 = 3;
const SETTINGS: u64 = 4;
/// The most that a record adds to the bytes in it.
pub const RECORD_OVERHEAD_BYTES: usize = 40;

/// A point in a volume's history.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version {
    /// The epoch of the writer that made the last commit; 0 before the first claim on the bucket.
    pub epoch: u64,
    /// How many commits there have been.
    pub number: u64,
}

/// The settings of the last mount that commands on an unmounted volume need.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Remembered {
    /// `None` is the volume's own folder.
    pub bucket: Option<String>,
    pub instance_credentials: bool,
    pub cache_bytes: u64,
    pub trash_seconds: u64,
    pub is_compressed: bool,
}

/// Part of an object's data, kept until the object is uploaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stage<'a> {
    pub object: ObjectId,
    pub offset: u32,
    /// With fewer bytes than this staged, the object is incomplete.
    pub needed: u32,
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    /// A transaction's [`Row`]s, back to back.
    Commit(Version, &'a [u8]),
    Stage(Stage<'a>),
    Uploaded(ObjectId),
    /// An encoded [`Remembered`].
    Settings(&'a [u8]),
}

impl<'a> Record<'a> {
    fn fields(&self) -> ([u64; 4], &'a [u8]) {
        match *self {
            Self::Commit(Version { epoch, number }, rows) => ([COMMIT, epoch, number, 0], rows),
            Self::Stage(Stage { object, offset, needed, bytes }) => {
                ([STAGE, object.0, offset.into(), needed.into()], bytes)
            }
            Self::Uploaded(object) => ([UPLOADED, object.0, 0, 0], &[]),
            Self::Settings(settings) => ([SETTINGS, 0, 0, 0], settings),
        }
    }

    pub fn bytes_max(&self) -> usize {
        RECORD_OVERHEAD_BYTES + self.fields().1.len()
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let (numbers, bytes) = self.fields();
        numbers.into_iter().fold(out, Pack::pack_uint).pack_str(bytes);
    }

    /// The records in `bytes`. There are none after an error.
    pub fn all(bytes: &'a [u8]) -> impl Iterator<Item = Result<Self, Damage>> {
        read_all(bytes, |reader| {
            let (tag, a, b, c) = (reader.uint()?, reader.uint()?, reader.uint()?, reader.uint()?);
            let bytes = reader.str()?;
            let fits = b.saturating_add(bytes.len() as u64).max(c) <= OBJECT_BYTES_MAX as u64;
            let stage = Stage { object: ObjectId(a), offset: b as u32, needed: c as u32, bytes };
            Ok(match tag {
                COMMIT => Some(Self::Commit(Version { epoch: a, number: b }, bytes)),
                STAGE if fits => Some(Self::Stage(stage)),
                UPLOADED => Some(Self::Uploaded(ObjectId(a))),
                SETTINGS => Some(Self::Settings(bytes)),
                _ => None,
            })
        })
    }

    /// A frame that holds this record, as the end of an image does.
    pub fn frame(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        append_frame(RECORDS_MAGIC, &mut frame, |out| self.encode(out));
        frame
    }

    pub fn decode_frame(frame: &'a [u8]) -> Result<Self, Damage> {
        Self::all(open_frame(RECORDS_MAGIC, frame)?).next().ok_or(Damage::CutShort)?
    }
}

/// A key and its value as a tuple. Without the value it says that the key was deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row<'a> {
    pub tuple: &'a [u8],
    pub id: u64,
    pub rest: &'a [u8],
    pub value: Option<&'a [u8]>,
}

impl<'a> Row<'a> {
    pub fn encode(key: &Key, value: Option<&[u8]>, out: &mut Vec<u8>) {
        out.pack_array(2 + u32::from(value.is_some())).pack_uint(key.id).pack_str(&key.rest);
        value.into_iter().fold(out, Pack::pack_str);
    }

    /// The rows in `bytes`. There are none after an error.
    pub fn all(bytes: &'a [u8]) -> impl Iterator<Item = Result<Self, Damage>> {
        read_all(bytes, |reader| {
            let start = reader.rest();
            let (fields, id, rest) = (reader.array()?, reader.uint()?, reader.str()?);
            let value = (fields == 3).then(|| reader.str()).transpose()?;
            let tuple = &start[..start.len() - reader.rest().len()];
            Ok(matches!(fields, 2 | 3).then_some(Self { tuple, id, rest, value }))
        })
    }
}

fn read_all<'a, T>(
    bytes: &'a [u8],
    read: impl Fn(&mut Reader<'a>) -> Result<Option<T>, Malformed>,
) -> impl Iterator<Item = Result<T, Damage>> {
    let mut reader = Reader::new(bytes);
    std::iter::from_fn(move || {
        let item = (!reader.rest().is_empty()).then(|| read(&mut reader).ok().flatten())?;
        if item.is_none() {
            reader = Reader::new(&[]);
        }
        Some(item.ok_or(Damage::Undecodable))
    })
}

/// Opens an image. A snapshot's chunks of rows follow it, then frames of one record each.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageHeader {
    pub volume: VolumeId,
    pub version: Version,
    pub rows: u64,
    pub records: u64,
}

impl ImageHeader {
    pub fn encode(&self, out: &mut Vec<u8>) {
        append_frame(IMAGE_MAGIC, out, |out| append_record(self, out));
    }

    pub fn decode(frame: &[u8]) -> Result<Self, Damage> {
        decode_record(open_frame(IMAGE_MAGIC, frame)?)
    }
}
