//! Arithmetic, comparison, concatenation and LIKE.

use std::cmp::Ordering;

use roundhouse_formats::definition::FieldType;
use roundhouse_formats::{Result, refuse};

use crate::limits::{self, PATTERN_BYTES_MAX};
use crate::value::{INTEGERS, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    BitAnd,
    BitOr,
    ShiftLeft,
    ShiftRight,
}

pub fn checked(integer: Option<i128>) -> Result<Value<'static>> {
    match integer {
        Some(integer) if INTEGERS.contains(&integer) => Ok(Value::Int(integer)),
        _ => refuse!(SQL_EXECUTE, "Integer overflow: the result is outside -2^63 to 2^64-1"),
    }
}

impl Arithmetic {
    pub fn apply(self, left: &Value, right: &Value) -> Result<Value<'static>> {
        if left.is_null() || right.is_null() {
            return Ok(Value::Null);
        }
        let (left, right) = (left.number()?, right.number()?);
        if let (Value::Int(left), Value::Int(right)) = (&left, &right) {
            return self.on_integers(*left, *right);
        }
        let (a, b) = (left.float()?, right.float()?);
        Ok(Value::double(match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide if b != 0.0 => a / b,
            Self::Divide => return self.on_integers(0, 0),
            Self::Remainder => self.on_integers(left.integer()?, right.integer()?)?.float()?,
            _ => return self.on_integers(left.integer()?, right.integer()?),
        }))
    }

    fn on_integers(self, a: i128, b: i128) -> Result<Value<'static>> {
        checked(match self {
            Self::Add => Some(a + b),
            Self::Subtract => Some(a - b),
            Self::Multiply => a.checked_mul(b),
            Self::Divide | Self::Remainder if b == 0 => refuse!(SQL_EXECUTE, "Division by zero"),
            Self::Divide => Some(a / b),
            Self::Remainder => Some(a % b),
            Self::BitAnd => Some(a & b),
            Self::BitOr => Some(a | b),
            Self::ShiftLeft => Some(shift_left(a, b)),
            Self::ShiftRight => Some(shift_left(a, -b)),
        })
    }

    /// The type that the metadata declares for the result.
    pub fn kind(left: FieldType, right: FieldType) -> FieldType {
        use FieldType::*;
        let mut widest_first = [Number, Double, Integer, Unsigned].into_iter();
        widest_first.find(|kind| [left, right].contains(kind)).unwrap_or(Scalar)
    }
}

/// Keeps 64 bits, and reads them as signed if `value` is negative.
fn shift_left(value: i128, by: i128) -> i128 {
    match by {
        ..=0 => value >> (-by).min(64),
        64.. => 0,
        _ if value < 0 => ((value as i64) << by).into(),
        _ => ((value as u64) << by).into(),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

impl Comparison {
    pub fn holds(self, order: Ordering) -> bool {
        match self {
            Self::Equal => order.is_eq(),
            Self::NotEqual => order.is_ne(),
            Self::Less => order.is_lt(),
            Self::LessOrEqual => order.is_le(),
            Self::Greater => order.is_gt(),
            Self::GreaterOrEqual => order.is_ge(),
        }
    }

    /// The same test with its operands swapped.
    pub fn mirrored(self) -> Self {
        match self {
            Self::Less => Self::Greater,
            Self::LessOrEqual => Self::GreaterOrEqual,
            Self::Greater => Self::Less,
            Self::GreaterOrEqual => Self::LessOrEqual,
            symmetric => symmetric,
        }
    }
}

/// `None` if either is NULL. With `mixed`, values of different types order as in a `scalar` index.
#[inline]
pub fn compare(left: &Value, right: &Value, mixed: bool) -> Result<Option<Ordering>> {
    use Value::*;
    let is_number = |value: &Value| FieldType::Number.accepts(value.token());
    Ok(Some(match (left, right) {
        (Null, _) | (_, Null) => return Ok(None),
        (Int(left), Int(right)) => left.cmp(right),
        (Text(left), Text(right)) => left.cmp(right),
        _ if mixed || left.kind() == right.kind() || is_number(left) && is_number(right) => {
            left.borrowed().comparable()?.cmp(&right.borrowed().comparable()?)
        }
        (Text(_), _) if is_number(right) => left.number()?.cmp(right),
        (_, Text(_)) if is_number(left) => left.cmp(&right.number()?),
        _ => return Err(right.mismatch(left.kind().name())),
    }))
}

pub fn concatenate(left: Value, right: &Value) -> Result<Value<'static>> {
    let mut left = left.into_owned();
    match (&mut left, right) {
        (Value::Null, _) | (_, Value::Null) => return Ok(Value::Null),
        (Value::Text(head), Value::Text(tail)) | (Value::Binary(head), Value::Binary(tail)) => {
            limits::check_value(head.len() + tail.len())?;
            head.to_mut().extend_from_slice(tail);
        }
        (Value::Text(_) | Value::Binary(_), _) => {
            return Err(right.inconsistent(left.kind().name()));
        }
        _ => return Err(left.inconsistent("a string")),
    }
    Ok(left)
}

/// Splits text into characters, without failing on bytes that are not UTF-8.
pub fn characters(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
    text.chunk_by(|_, next| next & 0xc0 == 0x80)
}

/// The arguments are the text, the pattern and perhaps the escape.
pub fn like(arguments: &[Value]) -> Result<Value<'static>> {
    let (text, pattern) = match (&arguments[0], &arguments[1]) {
        (Value::Null, _) | (_, Value::Null) => return Ok(Value::Null),
        (Value::Text(text), Value::Text(pattern)) => (text, pattern),
        (Value::Text(_), other) | (other, _) => return Err(other.inconsistent("a string")),
    };
    let escape = match arguments.get(2) {
        Some(Value::Null) => return Ok(Value::Null),
        escape => escape.map(Value::text).transpose()?,
    };
    if escape.as_ref().is_some_and(|escape| characters(escape).count() != 1) {
        refuse!(SQL_EXECUTE, "ESCAPE takes exactly one character");
    }
    if pattern.len() > PATTERN_BYTES_MAX {
        refuse!(SQL_EXECUTE, "A LIKE pattern is over the limit of {PATTERN_BYTES_MAX} bytes");
    }
    Ok(Value::Bool(matches(text, pattern, escape.as_deref())))
}

/// Only the last `%` is ever retried, so the time is at worst the product of the lengths.
fn matches(text: &[u8], pattern: &[u8], escape: Option<&[u8]>) -> bool {
    let (mut text, mut pattern) = (characters(text), characters(pattern));
    let mut retry = None;
    loop {
        let matched = match pattern.next() {
            Some(found) if Some(found) == escape => {
                pattern.next().is_some_and(|literal| text.next() == Some(literal))
            }
            Some(b"%") => {
                retry = Some((text.clone(), pattern.clone()));
                true
            }
            Some(b"_") => text.next().is_some(),
            Some(literal) => text.next() == Some(literal),
            None if text.next().is_none() => return true,
            None => false,
        };
        if !matched {
            let Some((text_after, pattern_after)) = &mut retry else { return false };
            if text_after.next().is_none() {
                return false;
            }
            (text, pattern) = (text_after.clone(), pattern_after.clone());
        }
    }
}
