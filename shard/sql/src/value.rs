//! Values, their order, and conversions between their types.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::RangeInclusive;

use roundhouse_formats::definition::FieldType;
use roundhouse_formats::msgpack::{Pack, Reader, Token};
use roundhouse_formats::{Code, Error, Result, scalar};

const NIL: &[u8] = &[0xc0];
pub const INTEGERS: RangeInclusive<i128> = i64::MIN as i128..=u64::MAX as i128;

/// Ordered as a `scalar` index orders them, so NULL is first and equals itself.
#[derive(Clone, Debug)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    /// Within [`INTEGERS`].
    Int(i128),
    Double(f64),
    Text(Cow<'a, [u8]>),
    Binary(Cow<'a, [u8]>),
    /// The MessagePack of an array, a map or an extension.
    Packed(Cow<'a, [u8]>),
}

fn first_token(packed: &[u8]) -> Token<'_> {
    Reader::new(packed).token().expect("tuples and binds are checked when they are split")
}

impl<'a> Value<'a> {
    #[inline]
    pub fn decode(packed: &'a [u8]) -> Self {
        match first_token(packed) {
            Token::Nil => Self::Null,
            Token::Bool(value) => Self::Bool(value),
            Token::Uint(value) => Self::Int(value.into()),
            Token::Negative(value) => Self::Int(value.into()),
            Token::F32(value) => Self::double(value.into()),
            Token::F64(value) => Self::double(value),
            Token::Str(bytes) => Self::Text(bytes.into()),
            Token::Bin(bytes) => Self::Binary(bytes.into()),
            _ => Self::Packed(packed.into()),
        }
    }

    /// SQL has no NaN.
    pub fn double(value: f64) -> Self {
        if value.is_nan() { Self::Null } else { Self::Double(value) }
    }

    pub fn string(text: impl Into<Vec<u8>>) -> Self {
        Self::Text(text.into().into())
    }

    #[inline]
    pub fn token(&self) -> Token<'_> {
        match *self {
            Self::Null => Token::Nil,
            Self::Bool(value) => Token::Bool(value),
            Self::Int(value @ 0..) => Token::Uint(value as u64),
            Self::Int(value) => Token::Negative(value as i64),
            Self::Double(value) => Token::F64(value),
            Self::Text(ref bytes) => Token::Str(bytes),
            Self::Binary(ref bytes) => Token::Bin(bytes),
            Self::Packed(ref packed) => first_token(packed),
        }
    }

    #[inline]
    pub fn pack(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Null => out.pack_raw(NIL),
            Self::Int(value @ 0..) => out.pack_uint(value as u64),
            Self::Int(value) => out.pack_int(value as i64),
            Self::Bool(value) => out.pack_value(&value.into()),
            Self::Double(value) => out.pack_value(&value.into()),
            Self::Text(ref bytes) => out.pack_str(bytes),
            Self::Binary(ref bytes) => out.pack_value(&bytes[..].into()),
            Self::Packed(ref packed) => out.pack_raw(packed),
        };
    }

    #[inline]
    pub fn borrowed(&self) -> Value<'_> {
        match self {
            Self::Text(bytes) => Value::Text(bytes[..].into()),
            Self::Binary(bytes) => Value::Binary(bytes[..].into()),
            Self::Packed(bytes) => Value::Packed(bytes[..].into()),
            other => other.clone(),
        }
    }

    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(value),
            Self::Int(value) => Value::Int(value),
            Self::Double(value) => Value::Double(value),
            Self::Text(bytes) => Value::string(bytes),
            Self::Binary(bytes) => Value::Binary(bytes.into_owned().into()),
            Self::Packed(bytes) => Value::Packed(bytes.into_owned().into()),
        }
    }

    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Text(bytes) | Self::Binary(bytes) | Self::Packed(bytes) => {
                size_of::<Self>() + bytes.len()
            }
            _ => size_of::<Self>(),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The type of a literal with this value.
    pub fn kind(&self) -> FieldType {
        use FieldType::*;
        let kinds =
            [Boolean, Integer, Double, String, Varbinary, Decimal, Uuid, Datetime, Array, Map];
        match self {
            Self::Null => Scalar,
            _ => kinds.into_iter().find(|kind| kind.accepts(self.token())).unwrap_or(Any),
        }
    }

    #[cold]
    pub fn mismatch(&self, wanted: &str) -> Error {
        let mut packed = Vec::new();
        self.pack(&mut packed);
        let (kind, shown) = (self.kind().name(), scalar::describe(&packed));
        Code::SQL_TYPE_MISMATCH.because(format!("Cannot use the {kind} {shown:.80} as {wanted}"))
    }

    /// For the operators and functions that Tarantool gives another code.
    #[cold]
    pub fn inconsistent(&self, wanted: &str) -> Error {
        Code::INCONSISTENT_TYPES.because(self.mismatch(wanted).message())
    }

    /// Refuses what has no order.
    pub fn comparable(self) -> Result<Self> {
        match self {
            Self::Packed(_) if !self.kind().is_indexable() => Err(self.mismatch("a scalar")),
            _ => Ok(self),
        }
    }

    #[inline]
    pub fn truth(&self) -> Result<Option<bool>> {
        match *self {
            Self::Null => Ok(None),
            Self::Bool(value) => Ok(Some(value)),
            _ => Err(self.mismatch("a boolean")),
        }
    }

    /// An `Int` or a `Double`. A string that spells a number is one.
    pub fn number(&self) -> Result<Value<'static>> {
        match *self {
            Self::Int(value) => Some(Value::Int(value)),
            Self::Double(value) => Some(Value::Double(value)),
            Self::Text(ref text) => parse_number(text),
            _ => None,
        }
        .ok_or_else(|| self.mismatch("a number"))
    }

    pub fn float(&self) -> Result<f64> {
        match *self {
            Self::Int(value) => Ok(value as f64),
            Self::Double(value) => Ok(value),
            _ => self.number()?.float(),
        }
    }

    /// Drops the fraction.
    pub fn integer(&self) -> Result<i128> {
        match *self {
            Self::Int(value) => Ok(value),
            Self::Double(value) if INTEGERS.contains(&(value as i128)) => Ok(value as i128),
            Self::Double(_) => Err(self.mismatch("an integer")),
            _ => self.number()?.integer(),
        }
    }

    pub fn text(&self) -> Result<Cow<'_, [u8]>> {
        Ok(match self {
            Self::Text(bytes) | Self::Binary(bytes) => bytes[..].into(),
            Self::Bool(value) => value.to_string().to_uppercase().into_bytes().into(),
            Self::Int(value) => value.to_string().into_bytes().into(),
            Self::Double(value) => spell_double(*value).into_bytes().into(),
            Self::Null | Self::Packed(_) => return Err(self.mismatch("a string")),
        })
    }

    /// The same value as one that `kind` accepts, or else unchanged as the error.
    #[inline]
    pub fn fit(self, kind: FieldType) -> Result<Self, Self> {
        let converted = match self {
            _ if kind.accepts(self.token()) => return Ok(self),
            Self::Int(value) => Self::Double(value as f64),
            Self::Double(value) if INTEGERS.contains(&(value as i128)) => Self::Int(value as i128),
            _ => return Err(self),
        };
        if kind.accepts(converted.token()) && converted == self { Ok(converted) } else { Err(self) }
    }

    /// What a column of type `kind` stores for this value.
    pub fn assign(self, kind: FieldType) -> Result<Self> {
        match (&self, kind) {
            (Self::Null, _) => Ok(self),
            (Self::Int(value), FieldType::Double) => Ok(Self::Double(*value as f64)),
            _ => self.fit(kind).map_err(|value| value.mismatch(kind.name())),
        }
    }

    pub fn cast(self, kind: FieldType) -> Result<Self> {
        use FieldType::*;
        let converted = match (&self, kind) {
            (Self::Null, _) => return Ok(self),
            _ if kind.accepts(self.token()) => return Ok(self),
            (_, String) => Some(Self::string(self.text()?)),
            (Self::Text(bytes), Varbinary) => Some(Self::Binary(bytes.clone())),
            (Self::Text(text), Boolean) => match &text.trim_ascii().to_ascii_lowercase()[..] {
                b"true" => Some(Self::Bool(true)),
                b"false" => Some(Self::Bool(false)),
                _ => None,
            },
            (Self::Int(_) | Self::Double(_), Boolean) => Some(Self::Bool(self != Self::Int(0))),
            (Self::Bool(value), Integer | Unsigned | Number) => Some(Self::Int((*value).into())),
            (Self::Double(_), Integer | Unsigned) => Some(Self::Int(self.integer()?)),
            (Self::Text(text) | Self::Binary(text), Integer | Unsigned | Number) => {
                parse_number(text)
            }
            (Self::Int(_) | Self::Text(_), Double) => Some(Self::Double(self.float()?)),
            _ => None,
        };
        converted
            .filter(|value| kind.accepts(value.token()))
            .ok_or_else(|| self.mismatch(kind.name()))
    }
}

fn parse_number(text: &[u8]) -> Option<Value<'static>> {
    let text = str::from_utf8(text.trim_ascii()).ok()?;
    match text.parse() {
        Ok(integer) if INTEGERS.contains(&integer) => Some(Value::Int(integer)),
        // Rust would also take "inf" and "nan".
        _ if text.contains(|c: char| c.is_ascii_digit()) => text.parse().ok().map(Value::Double),
        _ => None,
    }
}

/// Fifteen significant digits, and always a decimal point.
fn spell_double(value: f64) -> String {
    let scientific = format!("{value:.14e}");
    let Some((mantissa, exponent)) = scientific.split_once('e') else {
        return scientific.replace("inf", "Inf");
    };
    let trim = |digits: &str| match digits.trim_end_matches('0') {
        _ if !digits.contains('.') => format!("{digits}.0"),
        whole if whole.ends_with('.') => format!("{whole}0"),
        trimmed => trimmed.to_owned(),
    };
    match exponent.parse::<i32>().expect("an exponent is an integer") {
        // Adding zero takes the sign off a negative zero.
        exponent @ -4..15 => trim(&format!("{:.*}", (14 - exponent) as usize, value + 0.0)),
        exponent => format!("{}e{exponent:+03}", trim(mantissa)),
    }
}

impl Ord for Value<'_> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        scalar::compare(self.token(), other.token())
    }
}

impl PartialOrd for Value<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Value<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Value<'_> {}

impl From<Option<bool>> for Value<'_> {
    fn from(truth: Option<bool>) -> Self {
        truth.map_or(Self::Null, Self::Bool)
    }
}

/// Where a field starts and ends.
pub type Span = (usize, usize);

/// The fields of a tuple, or the values of parameters. One that is absent or empty is NULL.
#[derive(Clone, Copy, Default)]
pub struct Fields<'a> {
    pub bytes: &'a [u8],
    pub spans: &'a [Span],
}

impl<'a> Fields<'a> {
    /// Takes the first of the tuples in `bytes`.
    #[inline]
    pub fn split(bytes: &'a [u8], spans: &'a mut Vec<Span>) -> Result<Self> {
        let mut reader = Reader::new(bytes);
        spans.clear();
        for _ in 0..reader.array()? {
            let start = bytes.len() - reader.rest().len();
            spans.push((start, start + reader.value()?.len()));
        }
        Ok(Self { bytes: &bytes[..bytes.len() - reader.rest().len()], spans })
    }

    #[inline]
    pub fn packed(&self, at: usize) -> &'a [u8] {
        let span = self.spans.get(at).filter(|(start, end)| start < end);
        span.map_or(NIL, |&(start, end)| &self.bytes[start..end])
    }

    #[inline]
    pub fn value(&self, at: usize) -> Value<'a> {
        Value::decode(self.packed(at))
    }
}
