//! Thrift's binary protocol in frames: as much of it as Scribe and fb303 use.

/// The types of fields and items.
pub mod kind {
    pub const STOP: u8 = 0;
    pub const BOOL: u8 = 2;
    pub const I8: u8 = 3;
    pub const DOUBLE: u8 = 4;
    pub const I16: u8 = 6;
    pub const I32: u8 = 8;
    pub const I64: u8 = 10;
    pub const STRING: u8 = 11;
    pub const STRUCT: u8 = 12;
    pub const MAP: u8 = 13;
    pub const SET: u8 = 14;
    pub const LIST: u8 = 15;
    pub const UUID: u8 = 16;
}

pub const FRAME_HEAD_BYTES: usize = 4;
const STRICT_VERSION: [u8; 3] = [0x80, 1, 0];
const DEPTH_MAX: usize = 32;
const METHOD_BYTES_MAX: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the Thrift message ends too early")]
    CutShort,
    #[error("the message is not in Thrift's framed binary protocol")]
    Foreign,
    #[error("{0} is not a Thrift type")]
    Kind(u8),
    #[error("the Thrift message is nested more than {DEPTH_MAX} deep")]
    TooDeep,
    #[error("{0}")]
    Field(&'static str),
}

type Result<T> = std::result::Result<T, Malformed>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Call = 1,
    Reply = 2,
    Exception = 3,
    Oneway = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub method: &'a [u8],
    pub purpose: Purpose,
    pub sequence: i32,
    pub is_strict: bool,
}

/// The length of the frame that starts `input`, its head included, once that much has arrived.
pub fn frame_bytes(input: &[u8]) -> Option<usize> {
    Some(FRAME_HEAD_BYTES + u32::from_be_bytes(*input.first_chunk()?) as usize)
}

#[derive(Clone, Copy)]
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(Malformed::CutShort)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or(Malformed::CutShort)?;
        self.0 = rest;
        Ok(*first)
    }

    #[inline]
    pub fn byte(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn i32(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Result<i64> {
        self.array().map(i64::from_be_bytes)
    }

    /// A negative one reads as too large for what follows.
    #[inline]
    pub fn count(&mut self) -> Result<usize> {
        self.array().map(|bytes| u32::from_be_bytes(bytes) as usize)
    }

    #[inline]
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.count()?;
        self.take(len)
    }

    /// The type and the id of a struct's next field.
    #[inline]
    pub fn field(&mut self) -> Result<Option<(u8, i16)>> {
        match self.byte()? {
            kind::STOP => Ok(None),
            kind => Ok(Some((kind, i16::from_be_bytes(self.array()?)))),
        }
    }

    /// Reads the header of a frame whose head has been stepped over.
    pub fn header(&mut self) -> Result<Header<'a>> {
        let is_strict = self.0.starts_with(&STRICT_VERSION);
        let strict_purpose = if is_strict { Some(self.array::<4>()?[3]) } else { None };
        let len = self.count()?;
        let method =
            if len <= METHOD_BYTES_MAX { self.take(len) } else { Err(Malformed::Foreign) }?;
        let purpose = match strict_purpose.map_or_else(|| self.byte(), Ok)? {
            1 => Purpose::Call,
            2 => Purpose::Reply,
            3 => Purpose::Exception,
            4 => Purpose::Oneway,
            _ => return Err(Malformed::Foreign),
        };
        Ok(Header { method, purpose, sequence: self.i32()?, is_strict })
    }

    pub fn skip(&mut self, kind: u8) -> Result<()> {
        self.skip_within(kind, DEPTH_MAX)
    }

    /// Every value takes at least a byte, so no count can make this slow.
    fn skip_within(&mut self, kind: u8, depth: usize) -> Result<()> {
        let depth = depth.checked_sub(1).ok_or(Malformed::TooDeep)?;
        let len = match kind {
            kind::BOOL | kind::I8 => 1,
            kind::I16 => 2,
            kind::I32 => 4,
            kind::I64 | kind::DOUBLE => 8,
            kind::UUID => 16,
            kind::STRING => self.count()?,
            kind::STRUCT => {
                while let Some((kind, _)) = self.field()? {
                    self.skip_within(kind, depth)?;
                }
                0
            }
            kind::MAP | kind::SET | kind::LIST => {
                let kinds = self.take(if kind == kind::MAP { 2 } else { 1 })?;
                for _ in 0..self.count()? {
                    kinds.iter().try_for_each(|&kind| self.skip_within(kind, depth))?;
                }
                0
            }
            _ => return Err(Malformed::Kind(kind)),
        };
        self.take(len).map(drop)
    }
}

pub trait Write {
    fn put_field(&mut self, kind: u8, id: i16);
    fn put_count(&mut self, count: usize);
    fn put_string(&mut self, bytes: &[u8]);
    /// Starts a frame, and returns what [`end_frame`](Self::end_frame) needs.
    fn begin_frame(&mut self, header: Header<'_>) -> usize;
    /// Ends the frame's struct too.
    fn end_frame(&mut self, start: usize);
}

impl Write for Vec<u8> {
    #[inline]
    fn put_field(&mut self, kind: u8, id: i16) {
        let [high, low] = id.to_be_bytes();
        self.extend_from_slice(&[kind, high, low]);
    }

    #[inline]
    fn put_count(&mut self, count: usize) {
        self.extend_from_slice(&(count as u32).to_be_bytes());
    }

    #[inline]
    fn put_string(&mut self, bytes: &[u8]) {
        self.put_count(bytes.len());
        self.extend_from_slice(bytes);
    }

    fn begin_frame(&mut self, header: Header<'_>) -> usize {
        let start = self.len();
        self.put_count(0);
        if header.is_strict {
            self.extend(STRICT_VERSION.into_iter().chain([header.purpose as u8]));
            self.put_string(header.method);
        } else {
            self.put_string(header.method);
            self.push(header.purpose as u8);
        }
        self.extend(header.sequence.to_be_bytes());
        start
    }

    fn end_frame(&mut self, start: usize) {
        self.push(kind::STOP);
        let len = (self.len() - start - FRAME_HEAD_BYTES) as u32;
        self[start..][..FRAME_HEAD_BYTES].copy_from_slice(&len.to_be_bytes());
    }
}

/// The codes of an application exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exception {
    Other = 0,
    UnknownMethod = 1,
    Protocol = 7,
}

impl Header<'_> {
    /// The reply to this call, in the same form, with the fields that `write` appends.
    pub fn reply(self, write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        Self { purpose: Purpose::Reply, ..self }.frame(write)
    }

    pub fn exception(self, code: Exception, text: &str) -> Vec<u8> {
        Self { purpose: Purpose::Exception, ..self }.frame(|out| {
            out.put_field(kind::STRING, 1);
            out.put_string(text.as_bytes());
            out.put_field(kind::I32, 2);
            out.extend((code as i32).to_be_bytes());
        })
    }

    pub fn frame(self, write: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut out = Vec::with_capacity(64);
        let start = out.begin_frame(self);
        write(&mut out);
        out.end_frame(start);
        out
    }
}
