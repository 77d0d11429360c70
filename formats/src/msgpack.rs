//! MessagePack read and written in place. Every request passes through here several times, so
//! nothing allocates; code off the request path uses `rmpv`.

use crate::{Code, Error};

/// Arrays and maps may nest this deep in a request.
pub const DEPTH_MAX: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("a value is cut short")]
    Truncated,
    #[error("a value has the wrong type")]
    WrongType,
    #[error("values nest more than {DEPTH_MAX} deep")]
    TooDeep,
}

impl From<Malformed> for Error {
    #[cold]
    fn from(cause: Malformed) -> Self {
        Code::INVALID_MSGPACK.because(format!("Invalid MsgPack - {cause}"))
    }
}

type Read<T> = Result<T, Malformed>;

/// A scalar, or the head of an array or map. Integers are told apart by sign, not by encoding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    Nil,
    Bool(bool),
    Uint(u64),
    Negative(i64),
    F32(f32),
    F64(f64),
    Str(&'a [u8]),
    Bin(&'a [u8]),
    Ext(i8, &'a [u8]),
    Array(u32),
    Map(u32),
}

impl Token<'_> {
    #[inline(always)]
    pub fn integer(self) -> Option<i128> {
        match self {
            Self::Uint(value) => Some(value.into()),
            Self::Negative(value) => Some(value.into()),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }

    #[inline(always)]
    pub fn take(&mut self, len: usize) -> Read<&'a [u8]> {
        let (taken, rest) = self.0.split_at_checked(len).ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(taken)
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Read<[u8; N]> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*taken)
    }

    #[inline(always)]
    fn be<const N: usize>(&mut self) -> Read<u64> {
        let mut wide = [0; 8];
        wide[8 - N..].copy_from_slice(&self.fixed::<N>()?);
        Ok(u64::from_be_bytes(wide))
    }

    #[inline(always)]
    fn sized<const N: usize>(&mut self) -> Read<&'a [u8]> {
        let len = self.be::<N>()?;
        self.take(len as usize)
    }

    #[inline(always)]
    fn ext(&mut self, len: u64) -> Read<Token<'a>> {
        Ok(Token::Ext(self.be::<1>()? as i8, self.take(len as usize)?))
    }

    #[inline(always)]
    pub fn token(&mut self) -> Read<Token<'a>> {
        let signed = |value: i64| u64::try_from(value).map_or(Token::Negative(value), Token::Uint);
        let [marker] = self.fixed()?;
        Ok(match marker {
            0x00..=0x7f => Token::Uint(marker.into()),
            0x80..=0x8f => Token::Map((marker & 0x0f).into()),
            0x90..=0x9f => Token::Array((marker & 0x0f).into()),
            0xa0..=0xbf => Token::Str(self.take((marker & 0x1f).into())?),
            0xc0 => Token::Nil,
            0xc1 => return Err(Malformed::WrongType),
            0xc2 | 0xc3 => Token::Bool(marker == 0xc3),
            0xc4 => Token::Bin(self.sized::<1>()?),
            0xc5 => Token::Bin(self.sized::<2>()?),
            0xc6 => Token::Bin(self.sized::<4>()?),
            0xc7 => self.be::<1>().and_then(|len| self.ext(len))?,
            0xc8 => self.be::<2>().and_then(|len| self.ext(len))?,
            0xc9 => self.be::<4>().and_then(|len| self.ext(len))?,
            0xca => Token::F32(f32::from_be_bytes(self.fixed()?)),
            0xcb => Token::F64(f64::from_be_bytes(self.fixed()?)),
            0xcc => Token::Uint(self.be::<1>()?),
            0xcd => Token::Uint(self.be::<2>()?),
            0xce => Token::Uint(self.be::<4>()?),
            0xcf => Token::Uint(self.be::<8>()?),
            0xd0 => signed(i8::from_be_bytes(self.fixed()?).into()),
            0xd1 => signed(i16::from_be_bytes(self.fixed()?).into()),
            0xd2 => signed(i32::from_be_bytes(self.fixed()?).into()),
            0xd3 => signed(i64::from_be_bytes(self.fixed()?)),
            0xd4..=0xd8 => self.ext(1 << (marker - 0xd4))?,
            0xd9 => Token::Str(self.sized::<1>()?),
            0xda => Token::Str(self.sized::<2>()?),
            0xdb => Token::Str(self.sized::<4>()?),
            0xdc => Token::Array(self.be::<2>()? as u32),
            0xdd => Token::Array(self.be::<4>()? as u32),
            0xde => Token::Map(self.be::<2>()? as u32),
            0xdf => Token::Map(self.be::<4>()? as u32),
            0xe0..=0xff => Token::Negative((marker as i8).into()),
        })
    }

    /// The rare encodings, kept out of line so that the typed readers below stay small.
    #[cold]
    fn rare_token(mut self) -> Read<(Token<'a>, Self)> {
        Ok((self.token()?, self))
    }

    #[inline(always)]
    pub fn uint(&mut self) -> Read<u64> {
        let before = *self;
        match self.fixed()? {
            [small @ 0..=0x7f] => Ok(small.into()),
            [0xce] => self.be::<4>(),
            [0xcd] => self.be::<2>(),
            [0xcc] => self.be::<1>(),
            [0xcf] => self.be::<8>(),
            _ => match before.rare_token()? {
                (Token::Uint(value), after) => {
                    *self = after;
                    Ok(value)
                }
                _ => Err(Malformed::WrongType),
            },
        }
    }

    #[inline(always)]
    fn container<const SHORT: u8, const LONG: u8>(&mut self) -> Read<u32> {
        match self.fixed()? {
            [marker] if marker & 0xf0 == SHORT => Ok((marker & 0x0f).into()),
            [marker] if marker == LONG => Ok(self.be::<2>()? as u32),
            [marker] if marker == LONG + 1 => Ok(self.be::<4>()? as u32),
            _ => Err(Malformed::WrongType),
        }
    }

    /// Reads the head of an array and returns the number of items.
    #[inline(always)]
    pub fn array(&mut self) -> Read<u32> {
        self.container::<0x90, 0xdc>()
    }

    /// Reads the head of a map and returns the number of pairs.
    #[inline(always)]
    pub fn map(&mut self) -> Read<u32> {
        self.container::<0x80, 0xde>()
    }

    pub fn str(&mut self) -> Read<&'a [u8]> {
        match self.token()? {
            Token::Str(text) => Ok(text),
            _ => Err(Malformed::WrongType),
        }
    }

    /// Steps over one whole value, checking it, and returns its bytes.
    #[inline(always)]
    pub fn value(&mut self) -> Read<&'a [u8]> {
        let start = self.0;
        self.skip(1)?;
        Ok(&start[..start.len() - self.0.len()])
    }

    /// Steps over one whole value and returns its first token. A scalar costs no call.
    #[inline(always)]
    pub fn step(&mut self) -> Read<Token<'a>> {
        let before = *self;
        let token = self.token()?;
        if let Token::Array(_) | Token::Map(_) = token {
            *self = before.skip_nested(1, DEPTH_MAX)?;
        }
        Ok(token)
    }

    /// Steps over `count` whole values, checking them.
    #[inline(always)]
    pub fn skip(&mut self, count: u64) -> Read<()> {
        *self = self.skip_nested(count, DEPTH_MAX)?;
        Ok(())
    }

    /// Returns a reader past `count` values that nest at most `depth_left` deep.
    pub(crate) fn skip_nested(mut self, mut count: u64, mut depth_left: u32) -> Read<Self> {
        while count > 0 {
            count -= 1;
            let items = match self.token()? {
                Token::Array(items) => u64::from(items),
                Token::Map(pairs) => u64::from(pairs) * 2,
                _ => continue,
            };
            let inner_depth = depth_left.checked_sub(1).ok_or(Malformed::TooDeep)?;
            if count == 0 {
                (count, depth_left) = (items, inner_depth);
            } else {
                self = self.skip_nested(items, inner_depth)?;
            }
        }
        Ok(self)
    }
}

/// Appends MessagePack in its shortest encoding.
pub trait Pack {
    fn pack_uint(&mut self, value: u64) -> &mut Self;
    fn pack_int(&mut self, value: i64) -> &mut Self;
    fn pack_str(&mut self, text: impl AsRef<[u8]>) -> &mut Self;
    fn pack_array(&mut self, items: u32) -> &mut Self;
    fn pack_map(&mut self, pairs: u32) -> &mut Self;
    /// Appends the head of an extension; its payload is to follow.
    fn pack_ext(&mut self, kind: i8, payload_bytes: u32) -> &mut Self;
    /// Appends bytes that are MessagePack already.
    fn pack_raw(&mut self, encoded: &[u8]) -> &mut Self;
    fn pack_value(&mut self, value: &rmpv::Value) -> &mut Self;
}

const VEC_TAKES_ALL: &str = "writing to a Vec cannot fail";

impl Pack for Vec<u8> {
    #[inline]
    fn pack_uint(&mut self, value: u64) -> &mut Self {
        let bytes = value.to_be_bytes();
        let [.., a, b, c, d] = bytes;
        match value {
            0..=0x7f => self.pack_raw(&[d]),
            0x80..=0xff => self.pack_raw(&[0xcc, d]),
            0x100..=0xffff => self.pack_raw(&[0xcd, c, d]),
            0x1_0000..=0xffff_ffff => self.pack_raw(&[0xce, a, b, c, d]),
            _ => self.pack_raw(&[0xcf]).pack_raw(&bytes),
        }
    }

    fn pack_int(&mut self, value: i64) -> &mut Self {
        rmp::encode::write_sint(self, value).expect(VEC_TAKES_ALL);
        self
    }

    fn pack_str(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        rmp::encode::write_str_len(self, text.as_ref().len() as u32).expect(VEC_TAKES_ALL);
        self.pack_raw(text.as_ref())
    }

    #[inline]
    fn pack_array(&mut self, items: u32) -> &mut Self {
        rmp::encode::write_array_len(self, items).expect(VEC_TAKES_ALL);
        self
    }

    fn pack_map(&mut self, pairs: u32) -> &mut Self {
        rmp::encode::write_map_len(self, pairs).expect(VEC_TAKES_ALL);
        self
    }

    fn pack_ext(&mut self, kind: i8, payload_bytes: u32) -> &mut Self {
        rmp::encode::write_ext_meta(self, payload_bytes, kind).expect(VEC_TAKES_ALL);
        self
    }

    #[inline(always)]
    fn pack_raw(&mut self, encoded: &[u8]) -> &mut Self {
        self.extend_from_slice(encoded);
        self
    }

    fn pack_value(&mut self, value: &rmpv::Value) -> &mut Self {
        rmpv::encode::write_value(self, value).expect(VEC_TAKES_ALL);
        self
    }
}

pub fn encode(value: &rmpv::Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.pack_value(value);
    bytes
}

/// Decodes the first value in `bytes`.
pub fn decode(bytes: &[u8]) -> Read<rmpv::Value> {
    let mut checked = Reader::new(bytes).value()?;
    rmpv::decode::read_value(&mut checked).map_err(|_| Malformed::WrongType)
}

/// Builds an `rmpv` array from anything that converts to values.
#[macro_export]
macro_rules! tuple {
    ($($field:expr),* $(,)?) => {
        $crate::msgpack::Value::Array(vec![$($crate::msgpack::Value::from($field)),*])
    };
}

pub use rmpv::Value;
