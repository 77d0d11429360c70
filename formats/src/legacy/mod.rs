//! The binary protocol of Tarantool 1.4 and 1.5, from 2011. Its tuples are lists of untyped fields.

mod fields;
mod update;

pub use fields::{Fields, Types};
pub use update::update;

use crate::{Code, Error, Result, refuse};

pub const HEADER_BYTES: usize = 12;

/// Request types.
pub mod kind {
    pub const INSERT: u32 = 13;
    pub const SELECT: u32 = 17;
    pub const UPDATE: u32 = 19;
    /// It has no flags.
    pub const OLD_DELETE: u32 = 20;
    pub const DELETE: u32 = 21;
    pub const CALL: u32 = 22;
    pub const PING: u32 = 0xff00;
}

pub mod flag {
    pub const RETURN_TUPLE: u32 = 1;
    pub const MUST_BE_NEW: u32 = 2;
    pub const MUST_EXIST: u32 = 4;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub kind: u32,
    pub body_bytes: u32,
    pub id: u32,
}

impl Header {
    /// `None` asks for more bytes.
    #[inline(always)]
    pub fn decode(input: &[u8]) -> Option<Self> {
        let (words, _) = input.first_chunk::<HEADER_BYTES>()?.as_chunks();
        let word = |at: usize| u32::from_le_bytes(words[at]);
        Some(Self { kind: word(0), body_bytes: word(1), id: word(2) })
    }

    #[inline(always)]
    pub fn frame_bytes(&self) -> usize {
        HEADER_BYTES + self.body_bytes as usize
    }

    #[inline(always)]
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(
            [self.kind, self.body_bytes, self.id].map(u32::to_le_bytes).as_flattened(),
        );
    }

    /// What a successful reply has before its `count` tuples, which take `tuple_bytes`.
    #[inline(always)]
    pub fn success(&self, count: u32, tuple_bytes: usize) -> [[u8; 4]; 5] {
        [self.kind, tuple_bytes as u32 + 8, self.id, 0, count].map(u32::to_le_bytes)
    }

    /// Appends a successful reply. `tuples` appends its tuples, and returns the count to report.
    #[inline(always)]
    pub fn answer(
        &self,
        out: &mut Vec<u8>,
        tuples: impl FnOnce(&mut Vec<u8>) -> Result<u32>,
    ) -> Result<()> {
        let start = out.len();
        out.extend_from_slice(self.success(0, 0).as_flattened());
        let first_tuple = out.len();
        let count = tuples(out).inspect_err(|_| out.truncate(start))?;
        let head = self.success(count, out.len() - first_tuple);
        out[start..first_tuple].copy_from_slice(head.as_flattened());
        Ok(())
    }

    #[cold]
    pub fn refuse(&self, error: &Error, out: &mut Vec<u8>) {
        let message = error.message().as_bytes();
        Self { body_bytes: message.len() as u32 + 5, ..*self }.encode(out);
        out.extend_from_slice(&return_code(error.code()).to_le_bytes());
        out.extend_from_slice(message);
        out.push(0);
    }
}

/// The old number of an error, above a byte that is 1 if the request is worth repeating.
fn return_code(code: Code) -> u32 {
    let number = match code {
        Code::MEMORY_ISSUE => return 7 << 8 | 1,
        Code::READONLY => 1,
        Code::UNSUPPORTED | Code::UNSUPPORTED_INDEX_FEATURE | Code::UNKNOWN_REQUEST_TYPE => 10,
        Code::KEY_PART_TYPE => 38,
        Code::WAL_IO => 39,
        Code::FIELD_TYPE => 40,
        Code::UPDATE_ARG_TYPE => 41,
        Code::UPDATE_SPLICE => 42,
        Code::TUPLE_TOO_LARGE => 43,
        Code::UNKNOWN_UPDATE_OP => 44,
        Code::EXACT_MATCH | Code::PARTIAL_KEY => 45,
        Code::KEY_PART_COUNT => 47,
        Code::TUPLE_NOT_FOUND => 49,
        Code::NO_SUCH_PROC => 50,
        Code::PROC_LUA => 51,
        Code::NO_SUCH_INDEX_ID => 53,
        Code::NO_SUCH_FIELD_NO => 54,
        Code::TUPLE_FOUND => 55,
        Code::UPDATE_FIELD | Code::CANT_UPDATE_PRIMARY_KEY => 56,
        Code::NO_SUCH_SPACE => 57,
        _ => 2,
    };
    number << 8 | 2
}

/// The first frame of `input`, if it is whole.
#[inline(always)]
pub fn first_frame(input: &[u8]) -> Option<(Header, &[u8])> {
    let header = Header::decode(input)?;
    Some((header, input.get(..header.frame_bytes())?))
}

/// The space that a frame names, if it is of a kind that names one.
#[inline(always)]
pub fn space_of(header: &Header, frame: &[u8]) -> Option<u32> {
    let has_space =
        matches!(header.kind, kind::INSERT | kind::SELECT | kind::UPDATE..=kind::DELETE);
    frame[HEADER_BYTES..].first_chunk().filter(|_| has_space).map(|id| u32::from_le_bytes(*id))
}

#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(pub &'a [u8]);

#[cold]
fn cut_short() -> Error {
    Code::ILLEGAL_PARAMS.because("Illegal parameters, the request is cut short")
}

impl<'a> Reader<'a> {
    #[inline(always)]
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(cut_short)
    }

    #[inline(always)]
    pub fn word(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into().expect("four bytes were taken")))
    }

    /// A length, seven bits to a byte with the highest first, and then that many bytes.
    #[inline(always)]
    pub fn field(&mut self) -> Result<&'a [u8]> {
        let mut len = 0;
        for _ in 0..5 {
            let byte = self.take(1)?[0];
            len = len << 7 | usize::from(byte & 0x7f);
            if byte < 0x80 {
                return self.take(len);
            }
        }
        refuse!(ILLEGAL_PARAMS, "Illegal parameters, a field's length takes over 5 bytes")
    }

    #[inline(always)]
    pub fn tuple(&mut self) -> Result<Fields<'a>> {
        let (count, start) = (self.word()?, self.0);
        (0..count).try_for_each(|_| self.field().map(drop))?;
        Ok(Fields { count, bytes: &start[..start.len() - self.0.len()] })
    }

    #[inline(always)]
    fn finish(self) -> Result<()> {
        if !self.0.is_empty() {
            refuse!(
                ILLEGAL_PARAMS,
                "Illegal parameters, {} bytes follow the request",
                self.0.len()
            );
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Select<'a> {
    pub index: u32,
    pub offset: u32,
    pub limit: u32,
    /// One or more tuples.
    pub keys: Reader<'a>,
}

/// Its tuples are checked to be whole.
#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    Select(Select<'a>),
    Insert {
        flags: u32,
        tuple: Fields<'a>,
    },
    /// `operations` starts with their count.
    Update {
        flags: u32,
        key: Fields<'a>,
        operations: Reader<'a>,
    },
    Delete {
        flags: u32,
        key: Fields<'a>,
    },
    Call {
        name: &'a [u8],
        arguments: Fields<'a>,
    },
    Ping,
}

impl<'a> Request<'a> {
    #[inline(always)]
    pub fn decode(header: &Header, frame: &'a [u8]) -> Result<Self> {
        let mut body = Reader(&frame[HEADER_BYTES..]);
        let request = match header.kind {
            kind::PING => return Ok(Self::Ping),
            kind::SELECT => {
                let (_space, index) = (body.word()?, body.word()?);
                let (offset, limit, count) = (body.word()?, body.word()?, body.word()?);
                if count == 0 {
                    refuse!(ILLEGAL_PARAMS, "Illegal parameters, a select needs a key");
                }
                let keys = body;
                (0..count).try_for_each(|_| body.tuple().map(drop))?;
                Self::Select(Select { index, offset, limit, keys })
            }
            kind::INSERT | kind::UPDATE..=kind::DELETE => {
                let _space = body.word()?;
                let flags = if header.kind == kind::OLD_DELETE { 0 } else { body.word()? };
                if flags > flag::RETURN_TUPLE | flag::MUST_BE_NEW | flag::MUST_EXIST {
                    refuse!(ILLEGAL_PARAMS, "Illegal parameters, the flags {flags:#x} are unknown");
                }
                let tuple = body.tuple()?;
                match header.kind {
                    kind::INSERT => Self::Insert { flags, tuple },
                    kind::UPDATE => {
                        return Ok(Self::Update { flags, key: tuple, operations: body });
                    }
                    _ => Self::Delete { flags, key: tuple },
                }
            }
            kind::CALL => {
                let _flags = body.word()?;
                Self::Call { name: body.field()?, arguments: body.tuple()? }
            }
            other => refuse!(UNKNOWN_REQUEST_TYPE, "Unknown request type {other}"),
        };
        body.finish().map(|()| request)
    }
}
