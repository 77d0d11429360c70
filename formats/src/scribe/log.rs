//! The `Log` call and its reply. Fields from 100 up are ours, and Scribe skips them.

use crate::thrift::{FRAME_HEAD_BYTES, Header, Malformed, Purpose, Reader, Write, kind};

pub const LOG: &[u8] = b"Log";

const ENTRIES: i16 = 1;
const PRODUCER: i16 = 100;
const FOLLOWS: i16 = 101;

const CATEGORY: i16 = 1;
const MESSAGE: i16 = 2;
const NUMBER: i16 = 100;

const RESULT: i16 = 0;
const COUNTS_ONCE: i16 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    pub category: &'a [u8],
    pub message: &'a [u8],
    /// In a call with a producer, an entry is stored only if this is above all that were stored
    /// for that producer and category. Numbers start at 1.
    pub number: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub producer: Option<u128>,
    /// The call left before the one before it on its connection was answered, and must be refused
    /// if that one was.
    pub follows: bool,
}

/// A `Log` call that is being written.
pub struct LogCall {
    frame: Vec<u8>,
    count_at: usize,
    count: usize,
    /// That of the last entry, if the call has a producer.
    number: Option<u64>,
}

impl LogCall {
    pub fn new(origin: Origin) -> Self {
        Self::reusing(Vec::new(), origin)
    }

    pub fn reusing(mut frame: Vec<u8>, origin: Origin) -> Self {
        frame.clear();
        frame.begin_frame(Header {
            method: LOG,
            purpose: Purpose::Call,
            sequence: 0,
            is_strict: false,
        });
        if let Some(producer) = origin.producer {
            frame.put_field(kind::STRING, PRODUCER);
            frame.put_string(&producer.to_be_bytes());
            frame.put_field(kind::BOOL, FOLLOWS);
            frame.push(origin.follows.into());
        }
        frame.put_field(kind::LIST, ENTRIES);
        frame.push(kind::STRUCT);
        let count_at = frame.len();
        frame.put_count(0);
        Self { frame, count_at, count: 0, number: origin.producer.map(|_| 0) }
    }

    #[inline]
    pub fn push(&mut self, entry: Entry<'_>) {
        let frame = &mut self.frame;
        frame.put_field(kind::STRING, CATEGORY);
        frame.put_string(entry.category);
        frame.put_field(kind::STRING, MESSAGE);
        frame.put_string(entry.message);
        if let Some(last) = &mut self.number
            && std::mem::replace(last, entry.number).wrapping_add(1) != entry.number
        {
            frame.put_field(kind::I64, NUMBER);
            frame.extend(entry.number.to_be_bytes());
        }
        frame.push(kind::STOP);
        self.count += 1;
    }

    /// Changes [`Origin::follows`] in the finished frame of a call that has a producer.
    pub fn set_follows(frame: &mut [u8], follows: bool) {
        // The list's field and the type of its items lie between the flag and the count.
        let list = Self::new(Origin { producer: Some(0), follows }).count_at - 4;
        frame[list - 1] = follows.into();
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn bytes(&self) -> usize {
        self.frame.len()
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.frame[self.count_at..][..4].copy_from_slice(&(self.count as u32).to_be_bytes());
        self.frame.end_frame(0);
        self.frame
    }
}

/// Reads the arguments of a `Log` call. An entry with no number has the one before's plus 1.
#[inline]
pub fn decode_entries<'a>(
    mut input: Reader<'a>,
    mut each: impl FnMut(Entry<'a>),
) -> Result<Origin, Malformed> {
    let (mut origin, mut number) = (Origin::default(), 0);
    while let Some(field) = input.field()? {
        match field {
            (kind::LIST, ENTRIES) => {
                let (items, count) = (input.byte()?, input.count()?);
                if items != kind::STRUCT && count > 0 {
                    return Err(Malformed::Field("the entries of a Log call must be structs"));
                }
                for _ in 0..count {
                    let entry = decode_entry(&mut input, number + 1)?;
                    number = entry.number;
                    each(entry);
                }
            }
            // Skipping it would drop messages under OK.
            (_, ENTRIES) => return Err(Malformed::Field("field 1 of a Log call must be a list")),
            (kind::STRING, PRODUCER) => {
                let id = input.string()?.try_into();
                let id = id.map_err(|_| Malformed::Field("a producer id has 16 bytes"))?;
                origin.producer = Some(u128::from_be_bytes(id));
            }
            (kind::BOOL, FOLLOWS) => origin.follows = input.byte()? != 0,
            (kind, _) => input.skip(kind)?,
        }
    }
    Ok(origin)
}

#[inline]
fn decode_entry<'a>(input: &mut Reader<'a>, number: u64) -> Result<Entry<'a>, Malformed> {
    let mut entry = Entry { category: b"", message: b"", number };
    while let Some(field) = input.field()? {
        match field {
            (kind::STRING, CATEGORY) => entry.category = input.string()?,
            (kind::STRING, MESSAGE) => entry.message = input.string()?,
            (_, CATEGORY | MESSAGE) => {
                return Err(Malformed::Field("a category and a message must be strings"));
            }
            (kind::I64, NUMBER) => match input.i64()? {
                number @ 1.. => entry.number = number as u64,
                _ => return Err(Malformed::Field("an entry's number must be above 0")),
            },
            (kind, _) => input.skip(kind)?,
        }
    }
    Ok(entry)
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ok,
    /// Nothing of the call was taken.
    TryLater,
    /// Nothing was taken, and the same call will fail again until a limit is raised.
    Refused(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    pub verdict: Verdict,
    /// The server understood the call's producer, as only a Roundhouse does.
    pub counts_once: bool,
}

/// Only a call with a producer gets our extra field, so others see exactly Scribe's bytes.
pub fn encode_reply(call: Header<'_>, origin: Origin, verdict: &Verdict) -> Vec<u8> {
    if let Verdict::Refused(cause) = verdict {
        return call.exception(crate::thrift::Exception::Other, cause);
    }
    call.reply(|out| {
        out.put_field(kind::I32, RESULT);
        out.extend(i32::from(*verdict == Verdict::TryLater).to_be_bytes());
        if origin.producer.is_some() {
            out.put_field(kind::BOOL, COUNTS_ONCE);
            out.push(1);
        }
    })
}

impl Reply {
    /// Reads one whole frame.
    pub fn decode(frame: &[u8]) -> Result<Self, Malformed> {
        let mut input = Reader(frame.get(FRAME_HEAD_BYTES..).ok_or(Malformed::CutShort)?);
        let (purpose, mut verdict, mut counts_once) = (input.header()?.purpose, None, false);
        while let Some((kind, id)) = input.field()? {
            match (purpose, kind, id) {
                (Purpose::Reply, kind::I32, RESULT) => {
                    verdict = Some(if input.i32()? == 0 { Verdict::Ok } else { Verdict::TryLater });
                }
                (Purpose::Reply, kind::BOOL, COUNTS_ONCE) => counts_once = input.byte()? != 0,
                (Purpose::Exception, kind::STRING, 1) => {
                    let text = String::from_utf8_lossy(input.string()?);
                    verdict = Some(Verdict::Refused(text.replace(char::is_control, " ")));
                }
                _ => input.skip(kind)?,
            }
        }
        let verdict = verdict.ok_or(Malformed::Field("the reply to a Log call has no result"))?;
        Ok(Self { verdict, counts_once })
    }
}
