//! The payload of a batch in a journal: runs of messages, and notes about categories.

use rkyv::{Archive, Deserialize, Serialize};

use super::category::{Cursor, Standing};
use super::messages::{Messages, Stamp, put_varint, take_varint};
use super::{Damage, append_record, decode_record};

const RUN: u64 = 1;
const NUMBERED_RUN: u64 = 2;
const NOTE: u64 = 3;

/// The most that a record adds to its category's name and its entries or note.
pub const RECORD_OVERHEAD_BYTES: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run<'a> {
    pub first: u64,
    pub count: u64,
    pub stamp: Stamp,
    /// The producer, and the number of the run's last message.
    pub producer: Option<(u128, u64)>,
    /// Messages only, with no stamp.
    pub entries: &'a [u8],
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub enum Note {
    Standing(Standing),
    Cursor(Cursor),
    /// With no offset, the consumer is forgotten.
    Consumer(Vec<u8>, Option<u64>),
    /// Another server's pack has these offsets, the last of them from this time.
    Attached(std::ops::Range<u64>, u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    Run(Run<'a>),
    Note(Note),
}

#[inline]
fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take_varint(input)?;
    input.split_off(..len as usize)
}

impl Run<'_> {
    #[inline]
    pub fn append(&self, category: &[u8], out: &mut Vec<u8>) {
        put_varint(out, if self.producer.is_some() { NUMBERED_RUN } else { RUN });
        put_bytes(out, category);
        for number in [self.first, self.count, self.stamp.time, self.stamp.spool.into()] {
            put_varint(out, number);
        }
        if let Some((producer, number)) = self.producer {
            out.extend(producer.to_le_bytes());
            put_varint(out, number);
        }
        put_bytes(out, self.entries);
    }
}

impl Note {
    /// The whole record.
    pub fn encode(&self, category: &[u8]) -> Vec<u8> {
        let (mut out, mut note) = (Vec::new(), Vec::new());
        append_record(self, &mut note);
        put_varint(&mut out, NOTE);
        put_bytes(&mut out, category);
        put_bytes(&mut out, &note);
        out
    }
}

impl<'a> Record<'a> {
    /// Takes the first record off `input`, and returns it with its category.
    pub fn take(input: &mut &'a [u8]) -> Result<(&'a [u8], Self), Damage> {
        Self::try_take(input).ok_or(Damage::Undecodable)
    }

    /// Passes over the first record of `input` without reading its messages, and returns its category.
    pub fn skip(input: &mut &'a [u8]) -> Result<&'a [u8], Damage> {
        let mut skip = || {
            let (kind, category) = (take_varint(input)?, take_bytes(input)?);
            for _ in 0..if kind == NOTE { 0 } else { 4 } {
                take_varint(input)?;
            }
            if kind == NUMBERED_RUN {
                input.split_off(..16).and_then(|_| take_varint(input))?;
            }
            take_bytes(input).map(|_| category)
        };
        skip().ok_or(Damage::Undecodable)
    }

    fn try_take(input: &mut &'a [u8]) -> Option<(&'a [u8], Self)> {
        let (kind, category) = (take_varint(input)?, take_bytes(input)?);
        if kind == NOTE {
            return Some((category, Self::Note(decode_record(take_bytes(input)?).ok()?)));
        }
        let (first, count) = (take_varint(input)?, take_varint(input)?);
        let stamp = Stamp { time: take_varint(input)?, spool: take_varint(input)? as u32 };
        let producer = match kind {
            RUN => None,
            NUMBERED_RUN => {
                let id = u128::from_le_bytes(*input.split_off(..16)?.first_chunk()?);
                Some((id, take_varint(input)?))
            }
            _ => return None,
        };
        let entries = take_bytes(input)?;
        let is_sound = count > 0 && first < 1 << 62 && Messages::are_whole(entries, count);
        is_sound.then_some((category, Self::Run(Run { first, count, stamp, producer, entries })))
    }
}
