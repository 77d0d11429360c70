//! Which values a field type takes, and how an index orders and hashes them.

use std::cmp::Ordering;
use std::fmt::Write;
use std::hash::{Hash, Hasher};

use crate::datetime::{DATETIME_EXTENSION, Datetime, INTERVAL_EXTENSION, Interval};
use crate::decimal::{self, Decimal};
use crate::definition::FieldType;
use crate::msgpack::{Malformed, Reader, Token};
use crate::number::{Number, float_rank};

pub const UUID_EXTENSION: i8 = 2;

impl FieldType {
    /// Only `Any` takes nil, and no type takes a malformed extension.
    #[inline]
    pub fn accepts(self, token: Token) -> bool {
        match token {
            Token::Uint(_) => self.contains(Self::Unsigned),
            Token::Str(_) => self.contains(Self::String),
            _ => Self::narrowest(token).is_some_and(|kind| self.contains(kind)),
        }
    }

    fn narrowest(token: Token) -> Option<Self> {
        match token {
            Token::Uint(_) => Some(Self::Unsigned),
            Token::Negative(_) => Some(Self::Integer),
            Token::F32(_) => Some(Self::Number),
            Token::F64(_) => Some(Self::Double),
            Token::Bool(_) => Some(Self::Boolean),
            Token::Str(_) => Some(Self::String),
            Token::Bin(_) => Some(Self::Varbinary),
            Token::Array(_) => Some(Self::Array),
            Token::Map(_) => Some(Self::Map),
            Token::Ext(decimal::EXTENSION, bytes) => Decimal::decode(bytes).map(|_| Self::Decimal),
            Token::Ext(UUID_EXTENSION, bytes) => (bytes.len() == 16).then_some(Self::Uuid),
            Token::Ext(DATETIME_EXTENSION, bytes) => {
                Datetime::decode(bytes).map(|_| Self::Datetime)
            }
            Token::Ext(INTERVAL_EXTENSION, bytes) => {
                Interval::decode(bytes).map(|_| Self::Interval)
            }
            Token::Nil | Token::Ext(..) => Some(Self::Any),
        }
    }

    /// Whether this type accepts every value that `other` does.
    #[inline]
    pub fn contains(self, other: FieldType) -> bool {
        use FieldType::*;
        self == other
            || match self {
                Any => true,
                Scalar => other.is_indexable(),
                Number => matches!(other, Unsigned | Integer | Double | Decimal),
                Integer => other == Unsigned,
                _ => false,
            }
    }

    #[inline]
    pub fn is_indexable(self) -> bool {
        !matches!(self, Self::Any | Self::Interval | Self::Array | Self::Map)
    }
}

/// A value as an index sees it.
enum Key<'a> {
    Nil,
    Bool(bool),
    Number(Number),
    /// A string, a binary value or a UUID.
    Bytes(Class, &'a [u8]),
    Instant(i64, u32),
    Unordered,
}

/// Values of different classes order as their classes do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Nil,
    Bool,
    Number,
    String,
    Binary,
    Uuid,
    Datetime,
    Unordered,
}

/// A `Scalar` hint holds the class above this many bits of the value's own hint.
const CLASS_SHIFT: u32 = 61;

impl<'a> Key<'a> {
    fn of(token: Token<'a>) -> Self {
        match token {
            Token::Nil => Self::Nil,
            Token::Bool(value) => Self::Bool(value),
            Token::Str(bytes) => Self::Bytes(Class::String, bytes),
            Token::Bin(bytes) => Self::Bytes(Class::Binary, bytes),
            Token::Ext(UUID_EXTENSION, bytes) => Self::Bytes(Class::Uuid, bytes),
            Token::Ext(DATETIME_EXTENSION, bytes) => Datetime::decode(bytes)
                .map_or(Self::Unordered, |time| Self::Instant(time.seconds, time.nanos)),
            _ => Number::of(token).map_or(Self::Unordered, Self::Number),
        }
    }

    fn class(&self) -> Class {
        match self {
            Self::Nil => Class::Nil,
            Self::Bool(_) => Class::Bool,
            Self::Number(_) => Class::Number,
            Self::Bytes(class, _) => *class,
            Self::Instant(..) => Class::Datetime,
            Self::Unordered => Class::Unordered,
        }
    }

    /// A hint among the values of this class.
    fn hint(&self) -> u64 {
        match *self {
            Self::Nil | Self::Unordered => 0,
            Self::Bool(value) => (1 + u64::from(value)) << 62,
            Self::Number(number) => number.rank(),
            Self::Bytes(_, bytes) => prefix(bytes),
            // A valid datetime is within 2^48 seconds of 1970, and nanoseconds take 30 bits.
            Self::Instant(seconds, nanos) => {
                ((seconds + (1 << 48)) as u64) << 15 | u64::from(nanos >> 15)
            }
        }
    }
}

/// Nil, booleans, numbers (NaN first), strings, binary values, UUIDs, datetimes. Whatever cannot
/// be indexed comes last, and all of it is equal.
#[inline]
pub fn compare(a: Token, b: Token) -> Ordering {
    match (a, b) {
        (Token::Uint(a), Token::Uint(b)) => a.cmp(&b),
        (Token::Negative(a), Token::Negative(b)) => a.cmp(&b),
        (Token::Str(a), Token::Str(b)) => a.cmp(b),
        _ => compare_keys(a, b),
    }
}

fn compare_keys(a: Token, b: Token) -> Ordering {
    let (a, b) = (Key::of(a), Key::of(b));
    a.class().cmp(&b.class()).then_with(|| match (a, b) {
        (Key::Bool(a), Key::Bool(b)) => a.cmp(&b),
        (Key::Number(a), Key::Number(b)) => a.compare(b),
        (Key::Bytes(_, a), Key::Bytes(_, b)) => a.cmp(b),
        (Key::Instant(a, a_nanos), Key::Instant(b, b_nanos)) => (a, a_nanos).cmp(&(b, b_nanos)),
        _ => Ordering::Equal,
    })
}

/// The deadline of what does not expire.
pub const NEVER: u64 = u64::MAX;

/// The deadline that a datetime or a number of seconds stands for, in milliseconds since 1970.
/// Zero and null are [`NEVER`].
#[inline]
pub fn deadline_ms(token: Token) -> u64 {
    let seconds = match token {
        Token::Uint(0) => return NEVER,
        Token::Uint(seconds) => return seconds.saturating_mul(1000),
        Token::F64(seconds) => Some(seconds),
        Token::Ext(DATETIME_EXTENSION, payload) => {
            Datetime::decode(payload).map(|at| at.seconds as f64 + f64::from(at.nanos) / 1e9)
        }
        _ => Number::of(token).map(Number::to_float),
    };
    seconds.filter(|seconds| seconds.abs() > 0.0).map_or(NEVER, |at| (at * 1000.0 + 0.5) as u64)
}

/// Values that [`compare`] as equal hash equally.
#[inline]
pub fn hash(token: Token, hasher: &mut impl Hasher) {
    match token {
        Token::Uint(value) => hasher.write_u64(value),
        Token::Negative(value) => hasher.write_u64(value as u64),
        Token::Str(bytes) => bytes.hash(hasher),
        _ => hash_key(token, hasher),
    }
}

#[inline(never)]
fn hash_key(token: Token, hasher: &mut impl Hasher) {
    match Key::of(token) {
        Key::Number(number) => number.hash(hasher),
        Key::Bytes(_, bytes) => bytes.hash(hasher),
        Key::Instant(seconds, nanos) => (seconds, nanos).hash(hasher),
        other => hasher.write_u64(other.hint()),
    }
}

/// A summary that never contradicts [`compare`] among nil and the values that `kind` accepts.
#[inline]
pub fn hint(kind: FieldType, token: Token) -> u64 {
    match (kind, token) {
        (FieldType::Unsigned, Token::Uint(value)) => value,
        (FieldType::String, Token::Str(bytes)) => prefix(bytes),
        (FieldType::Integer, Token::Uint(value)) => value.saturating_add(1 << 63),
        (FieldType::Integer, Token::Negative(value)) => value as u64 ^ 1 << 63,
        (FieldType::Double, Token::F64(value)) => float_rank(value),
        _ => hint_key(kind, token),
    }
}

fn hint_key(kind: FieldType, token: Token) -> u64 {
    let key = Key::of(token);
    let hint = key.hint();
    if kind != FieldType::Scalar {
        return hint;
    }
    // A hint that loses bits is made odd, so that an even one still stands for one number.
    (key.class() as u64) << CLASS_SHIFT | hint >> (64 - CLASS_SHIFT) | u64::from(hint & 7 != 0)
}

#[inline]
fn prefix(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(first) => u64::from_be_bytes(*first),
        None => (0..).zip(bytes).map(|(at, byte)| u64::from(*byte) << (56 - 8 * at)).sum(),
    }
}

/// Whether all values with this [`hint`] are equal, so that comparing hints is enough.
#[inline]
pub fn hint_is_exact(kind: FieldType, nullable: bool, hint: u64) -> bool {
    let shared_with_nil = nullable && hint == 0;
    match kind {
        FieldType::Unsigned => !shared_with_nil,
        FieldType::Integer => !shared_with_nil && hint != u64::MAX,
        FieldType::Boolean | FieldType::Double => true,
        FieldType::Number | FieldType::Decimal => hint.is_multiple_of(2),
        FieldType::Scalar => hint.is_multiple_of(2) && hint >> CLASS_SHIFT <= Class::Number as u64,
        _ => false,
    }
}

const DESCRIPTION_BYTES_MAX: usize = 120;

/// The first value in `msgpack` as one short line, for an error message.
#[cold]
pub fn describe(msgpack: &[u8]) -> String {
    let mut text = String::new();
    if describe_next(&mut Reader::new(msgpack), &mut text).is_err() {
        text.truncate(text.floor_char_boundary(DESCRIPTION_BYTES_MAX));
        text.push_str("...");
    }
    text
}

/// Fails as soon as the input or the room runs out, which also bounds the recursion.
fn describe_next(reader: &mut Reader, text: &mut String) -> Result<(), Malformed> {
    match reader.token()? {
        Token::Array(items) => describe_items(reader, items.into(), ["[", ", ", "]"], text)?,
        Token::Map(pairs) => describe_items(reader, u64::from(pairs) * 2, ["{", ": ", "}"], text)?,
        scalar => describe_scalar(scalar, text).expect("writing to a String cannot fail"),
    }
    room_left(text)
}

fn room_left(text: &str) -> Result<(), Malformed> {
    if text.len() <= DESCRIPTION_BYTES_MAX { Ok(()) } else { Err(Malformed::Truncated) }
}

fn describe_items(
    reader: &mut Reader,
    items: u64,
    [open, before_odd, close]: [&str; 3],
    text: &mut String,
) -> Result<(), Malformed> {
    text.push_str(open);
    room_left(text)?;
    for item in 0..items {
        if item > 0 {
            text.push_str(if item % 2 == 1 { before_odd } else { ", " });
        }
        describe_next(reader, text)?;
    }
    text.push_str(close);
    Ok(())
}

fn describe_scalar(token: Token, text: &mut String) -> std::fmt::Result {
    fn shown(bytes: &[u8]) -> &[u8] {
        &bytes[..bytes.len().min(DESCRIPTION_BYTES_MAX)]
    }
    match (token, Key::of(token)) {
        (_, Key::Nil) => write!(text, "null"),
        (_, Key::Bool(value)) => write!(text, "{value}"),
        (_, Key::Number(Number::Integer(value))) => write!(text, "{value}"),
        (_, Key::Number(Number::Float(value))) => write!(text, "{value:?}"),
        (_, Key::Number(Number::Decimal(value))) => write!(text, "{value}"),
        (_, Key::Instant(seconds, nanos)) => write!(text, "datetime({seconds} s, {nanos} ns)"),
        (Token::Str(bytes), _) => write!(text, "{:?}", String::from_utf8_lossy(shown(bytes))),
        (_, Key::Bytes(class, bytes)) => {
            text.push_str(if class == Class::Uuid { "uuid " } else { "0x" });
            shown(bytes).iter().try_for_each(|byte| write!(text, "{byte:02x}"))
        }
        (Token::Ext(kind, bytes), _) => write!(text, "extension {kind} of {} bytes", bytes.len()),
        _ => write!(text, "{token:?}"),
    }
}
