//! The payload of a batch in a space log: the results of writes, not the operations.

use rkyv::{Archive, Deserialize, Serialize};

use super::{Damage, append_record, decode_record};
use crate::definition::{IndexKind, KeyPart};
use crate::msgpack::{Pack, Reader};

const RUN: u8 = 1;
const PUT: u8 = 2;
const DELETE: u8 = 3;
const EVENT: u8 = 4;

/// The most that a [`Run`], or the tag and length before a tuple or key, adds to a payload.
pub const ENTRY_OVERHEAD_BYTES: usize = 24;

/// Says that the changes after it belong to `space` and are numbered from `first` on.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The identity of the space, which unlike its id is never reused.
    pub space: u64,
    pub first: u64,
}

/// Enough of a space's definition to replay its changes without the schema.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Outline {
    pub id: u32,
    pub primary: Option<(IndexKind, Vec<KeyPart>)>,
}

/// A sequence's value. Several spaces may log it, and the highest version is the current one.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SequenceState {
    pub id: u32,
    pub version: u64,
    pub value: Option<i64>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The space was created or altered. Without a primary index it holds no tuples.
    Define(Outline),
    Truncate,
    Drop,
    Sequence(SequenceState),
}

/// Each change takes the next number of its space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Put(&'a [u8]),
    /// Holds the primary key as an array.
    Delete(&'a [u8]),
    Event(Event),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    Run(Run),
    Change(Change<'a>),
}

impl Run {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend([RUN, size_of::<ArchivedRun>() as u8]);
        append_record(self, out);
    }
}

impl Change<'_> {
    /// The most that [`encode`](Self::encode) appends.
    #[inline]
    pub fn bytes_max(&self) -> usize {
        ENTRY_OVERHEAD_BYTES
            + match self {
                Self::Put(bytes) | Self::Delete(bytes) => bytes.len(),
                Self::Event(Event::Define(Outline { primary: Some((_, parts)), .. })) => {
                    size_of::<ArchivedEvent>() + size_of_val(&parts[..])
                }
                Self::Event(_) => size_of::<ArchivedEvent>(),
            }
    }

    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut record = Vec::new();
        let (tag, bytes) = match self {
            Self::Put(tuple) => (PUT, *tuple),
            Self::Delete(key) => (DELETE, *key),
            Self::Event(event) => {
                append_record(event, &mut record);
                (EVENT, &record[..])
            }
        };
        out.pack_raw(&[tag]).pack_uint(bytes.len() as u64).pack_raw(bytes);
    }
}

impl<'a> Entry<'a> {
    /// Takes the first entry off `payload`, which must not be empty.
    #[inline]
    pub fn take(payload: &mut &'a [u8]) -> Result<Self, Damage> {
        let (tag, bytes) = take_entry(payload)?;
        Ok(match tag {
            RUN => Self::Run(decode_record(bytes)?),
            PUT => Self::Change(Change::Put(whole_array(bytes)?)),
            DELETE => Self::Change(Change::Delete(whole_array(bytes)?)),
            EVENT => Self::Change(Change::Event(decode_record(bytes)?)),
            _ => return Err(Damage::Undecodable),
        })
    }
}

/// A run with its changes, which are not decoded yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub run: Run,
    pub count: u64,
    /// Where the changes are in their payload.
    pub bytes: std::ops::Range<usize>,
}

impl Span {
    /// Passes over the changes, which is several times faster than decoding them.
    pub fn all_in(payload: &[u8]) -> Result<Vec<Self>, Damage> {
        let (mut spans, mut rest) = (Vec::<Self>::new(), payload);
        while !rest.is_empty() {
            let (tag, bytes) = take_entry(&mut rest)?;
            let end = payload.len() - rest.len();
            if tag == RUN {
                spans.push(Self { run: decode_record(bytes)?, count: 0, bytes: end..end });
            } else {
                let last = spans.last_mut().ok_or(Damage::Undecodable)?;
                (last.count, last.bytes.end) = (last.count + 1, end);
            }
        }
        Ok(spans)
    }
}

#[inline(always)]
fn take_entry<'a>(payload: &mut &'a [u8]) -> Result<(u8, &'a [u8]), Damage> {
    let (&tag, rest) = payload.split_first().ok_or(Damage::CutShort)?;
    let mut reader = Reader::new(rest);
    let bytes =
        reader.uint().and_then(|len| reader.take(len as usize)).map_err(|_| Damage::Undecodable)?;
    *payload = reader.rest();
    Ok((tag, bytes))
}

#[inline]
fn whole_array(bytes: &[u8]) -> Result<&[u8], Damage> {
    let mut reader = Reader::new(bytes);
    match reader.array().and_then(|fields| reader.skip(fields.into())) {
        Ok(()) if reader.rest().is_empty() => Ok(bytes),
        _ => Err(Damage::Undecodable),
    }
}
