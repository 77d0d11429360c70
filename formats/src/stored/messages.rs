//! Log messages back to back, as the journal, memory and segments all hold them.
//!
//! An entry is a varint: a message's length plus 1, then the message; or 0, then a [`Stamp`] for
//! the messages after it.

use std::ops::Range;

use super::Damage;

pub const STAMP_BYTES: usize = 13;
/// No block is larger, unpacked.
const PLAIN_BYTES_MAX: usize = 257 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// Milliseconds since 1970 at arrival. It never goes back within a category.
    pub time: u64,
    /// The Scribe spool that the messages came from, or 0.
    pub spool: u32,
}

/// A place in a category.
#[derive(
    rkyv::Archive,
    rkyv::Serialize,
    rkyv::Deserialize,
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
)]
pub struct Position {
    /// The number of messages before it.
    pub offset: u64,
    /// The size of their entries.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub offset: u64,
    pub stamp: Stamp,
    pub bytes: &'a [u8],
}

#[inline]
pub(super) fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

#[inline]
pub(super) fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *input.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}

#[inline]
pub fn put_message(out: &mut Vec<u8>, message: &[u8]) {
    put_varint(out, message.len() as u64 + 1);
    out.extend_from_slice(message);
}

/// The size of a message's entry.
#[inline]
pub fn entry_bytes(message: &[u8]) -> u64 {
    let len = message.len() as u64;
    len + 1 + u64::from((len + 1).ilog2() / 7)
}

pub fn put_stamp(out: &mut Vec<u8>, stamp: Stamp) {
    out.push(0);
    out.extend(stamp.time.to_le_bytes());
    out.extend(stamp.spool.to_le_bytes());
}

/// Stops at the first entry that is cut short.
#[derive(Clone)]
pub struct Messages<'a> {
    pub rest: &'a [u8],
    offset: u64,
    stamp: Stamp,
}

impl<'a> Messages<'a> {
    pub fn new(entries: &'a [u8], first: u64) -> Self {
        Self { rest: entries, offset: first, stamp: Stamp::default() }
    }

    /// Whether these are exactly `count` whole messages.
    pub fn are_whole(entries: &'a [u8], count: u64) -> bool {
        let mut messages = Self::new(entries, 0);
        messages.by_ref().count() as u64 == count && messages.rest.is_empty()
    }
}

impl<'a> Iterator for Messages<'a> {
    type Item = Message<'a>;

    #[inline]
    fn next(&mut self) -> Option<Message<'a>> {
        let mut rest = self.rest;
        loop {
            if let Some(len) = take_varint(&mut rest)?.checked_sub(1) {
                let bytes = rest.split_off(..len as usize)?;
                (self.rest, self.offset) = (rest, self.offset + 1);
                return Some(Message { offset: self.offset - 1, stamp: self.stamp, bytes });
            }
            let (time, spool) = rest.split_off(..STAMP_BYTES - 1)?.split_first_chunk()?;
            let spool = u32::from_le_bytes(*spool.first_chunk()?);
            self.stamp = Stamp { time: u64::from_le_bytes(*time), spool };
        }
    }
}

#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Codec {
    Plain = 0,
    Lz4 = 1,
    Zstd = 2,
}

/// Consecutive messages of one category, compressed together.
#[derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct BlockHead {
    pub first: u64,
    pub end: u64,
    pub first_time: u64,
    pub last_time: u64,
    pub plain_bytes: u32,
    pub codec: Codec,
}

impl BlockHead {
    /// Whether any of its messages may have arrived at these times.
    pub fn is_within(&self, times: &Range<u64>) -> bool {
        self.last_time >= times.start && self.first_time < times.end
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub head: BlockHead,
    pub body: Vec<u8>,
}

impl Block {
    pub fn empty(first: u64) -> Self {
        let codec = Codec::Plain;
        let head =
            BlockHead { first, end: first, first_time: 0, last_time: 0, plain_bytes: 0, codec };
        Self { head, body: Vec::new() }
    }

    /// Adds `count` messages to a plain block. `stamp` is needed unless it is the last one's.
    #[inline]
    pub fn extend(&mut self, stamp: Option<Stamp>, count: u64, entries: &[u8]) {
        if let Some(stamp) = stamp {
            if self.body.is_empty() {
                self.head.first_time = stamp.time;
            }
            put_stamp(&mut self.body, stamp);
            self.head.last_time = stamp.time;
        }
        self.body.extend_from_slice(entries);
        self.head.end += count;
        self.head.plain_bytes = self.body.len() as u32;
    }

    /// Compresses a plain block, unless that would not make it smaller. Returns its old body.
    pub fn pack(&mut self, scratch: &mut Vec<u8>) -> Option<Vec<u8>> {
        let room = lz4_flex::block::get_maximum_output_size(self.body.len());
        scratch.resize(scratch.len().max(room), 0);
        let len = lz4_flex::compress_into(&self.body, scratch).expect("there is room");
        (len < self.body.len()).then(|| {
            self.head.codec = Codec::Lz4;
            std::mem::replace(&mut self.body, scratch[..len].into())
        })
    }

    /// `scratch` holds them if the block is compressed.
    pub fn messages<'a>(&'a self, scratch: &'a mut Vec<u8>) -> Result<Messages<'a>, Damage> {
        let len = self.head.plain_bytes as usize;
        let entries = match self.head.codec {
            Codec::Plain => &self.body[..],
            _ if len > PLAIN_BYTES_MAX => return Err(Damage::Undecodable),
            codec => {
                scratch.resize(scratch.len().max(len), 0);
                let (packed, room) = (&self.body, &mut scratch[..len]);
                let unpacked = match codec {
                    Codec::Lz4 => lz4_flex::decompress_into(packed, room).ok(),
                    _ => zstd::bulk::decompress_to_buffer(packed, room).ok(),
                };
                &scratch[..unpacked.ok_or(Damage::Undecodable)?]
            }
        };
        Ok(Messages::new(entries, self.head.first))
    }

    /// A plain block of the messages at `offsets`.
    pub fn part(&self, offsets: Range<u64>) -> Result<Self, Damage> {
        let (mut part, mut last) = (Self::empty(offsets.start.max(self.head.first)), None);
        for message in self.messages(&mut Vec::new())?.filter(|it| offsets.contains(&it.offset)) {
            let is_new = last.replace(message.stamp) != Some(message.stamp);
            part.extend(is_new.then_some(message.stamp), 0, &[]);
            put_message(&mut part.body, message.bytes);
            part.extend(None, 1, &[]);
        }
        Ok(part)
    }
}
