//! The operations that make a new value from the old one: sums, bit masks and splices.

use super::operation::Fault;
use crate::Code;
use crate::datetime::{DATETIME_EXTENSION, Datetime, INTERVAL_EXTENSION, Interval};
use crate::decimal::Decimal;
use crate::definition::FieldType;
use crate::msgpack::{Pack, Token};
use crate::number::Number;

#[derive(Clone, Copy)]
pub enum Computation<'a> {
    Sum { subtract: bool, term: Token<'a> },
    Bits { operator: u8, mask: u64 },
    Splice { offset: i32, cut: i32, paste: &'a [u8] },
}

pub enum Computed<'a> {
    Uint(u64),
    Negative(i64),
    Float(f64),
    Decimal(Decimal),
    Datetime(Datetime),
    Interval(Box<Interval>),
    Text([&'a [u8]; 3]),
}

const NOT_SUMMABLE: Fault =
    Fault::argument("+ and - take two numbers, or a datetime or interval and an interval");

impl<'a> Computation<'a> {
    pub const BAD_OFFSET: Fault =
        Fault::Refused(Code::UPDATE_SPLICE, "the splice starts before the string does");

    #[inline(always)]
    pub fn sum(subtract: bool, term: Token<'a>) -> Result<Self, Fault> {
        let summable = FieldType::Number.accepts(term) || FieldType::Interval.accepts(term);
        if summable { Ok(Self::Sum { subtract, term }) } else { Err(NOT_SUMMABLE) }
    }

    #[inline(always)]
    pub fn apply(self, old: Token<'a>) -> Result<Computed<'a>, Fault> {
        match (self, old) {
            (Self::Sum { subtract, term }, _) => match (old.integer(), term.integer()) {
                (Some(old), Some(term)) => integer(if subtract { old - term } else { old + term }),
                _ => mixed_sum(old, subtract, term),
            },
            (Self::Bits { operator, mask }, Token::Uint(old)) => {
                Ok(Computed::Uint(match operator {
                    b'&' => old & mask,
                    b'|' => old | mask,
                    _ => old ^ mask,
                }))
            }
            (Self::Bits { .. }, _) => Err(Fault::argument("it holds no unsigned integer")),
            (Self::Splice { offset, cut, paste }, Token::Str(old)) => {
                splice(old, offset, cut, paste)
            }
            (Self::Splice { .. }, _) => Err(Fault::argument("it holds no string")),
        }
    }
}

#[inline(always)]
fn integer(sum: i128) -> Result<Computed<'static>, Fault> {
    match (sum.try_into(), sum.try_into()) {
        (Ok(value), _) => Ok(Computed::Uint(value)),
        (_, Ok(value)) => Ok(Computed::Negative(value)),
        _ => Err(Fault::Refused(Code::UPDATE_INTEGER_OVERFLOW, "the result overflows 64 bits")),
    }
}

fn mixed_sum(old: Token, subtract: bool, term: Token) -> Result<Computed<'static>, Fault> {
    if let Token::Ext(INTERVAL_EXTENSION, payload) = term {
        let interval = Interval::decode(payload).ok_or(NOT_SUMMABLE)?;
        return time_sum(old, if subtract { interval.negated() } else { interval });
    }
    match Number::of(old).zip(Number::of(term)).ok_or(NOT_SUMMABLE)? {
        (Number::Decimal(_), _) | (_, Number::Decimal(_)) => {
            let (old, term) = Decimal::from_token(old)
                .zip(Decimal::from_token(term))
                .ok_or(Fault::argument("the float has no decimal equivalent"))?;
            let sum = old.checked_add(if subtract { term.negated() } else { term });
            let overflow =
                Fault::Refused(Code::UPDATE_DECIMAL_OVERFLOW, "the result has 39 digits");
            sum.map(Computed::Decimal).ok_or(overflow)
        }
        (old, term) if subtract => Ok(Computed::Float(old.to_float() - term.to_float())),
        (old, term) => Ok(Computed::Float(old.to_float() + term.to_float())),
    }
}

fn time_sum(old: Token, term: Interval) -> Result<Computed<'static>, Fault> {
    match old {
        Token::Ext(DATETIME_EXTENSION, payload) => {
            Datetime::decode(payload).ok_or(NOT_SUMMABLE)?.checked_add(term).map(Computed::Datetime)
        }
        Token::Ext(INTERVAL_EXTENSION, payload) => {
            let sum = Interval::decode(payload).ok_or(NOT_SUMMABLE)?.checked_add(term);
            sum.map(|sum| Computed::Interval(Box::new(sum)))
        }
        _ => return Err(NOT_SUMMABLE),
    }
    .ok_or(Fault::field("the resulting time is out of range"))
}

/// An offset of -1 is the end of the string. A negative cut says how much of the tail to keep.
fn splice<'a>(
    old: &'a [u8],
    offset: i32,
    cut: i32,
    paste: &'a [u8],
) -> Result<Computed<'a>, Fault> {
    let (head, rest) = old.split_at(match usize::try_from(offset) {
        Ok(offset) => offset.min(old.len()),
        Err(_) => old.len().checked_sub(!offset as usize).ok_or(Computation::BAD_OFFSET)?,
    });
    let cut = match usize::try_from(cut) {
        Ok(cut) => cut.min(rest.len()),
        Err(_) => rest.len().saturating_sub(cut.unsigned_abs() as usize),
    };
    Ok(Computed::Text([head, paste, &rest[cut..]]))
}

impl Computed<'_> {
    /// A float takes 32 bits if that loses nothing, unless `wide` is set.
    #[inline(always)]
    pub fn pack(&self, wide: bool, out: &mut Vec<u8>) {
        match *self {
            Self::Uint(value) => _ = out.pack_uint(value),
            Self::Negative(value) => _ = out.pack_int(value),
            Self::Float(value)
                if !wide && value.is_finite() && f64::from(value as f32) == value =>
            {
                out.pack_raw(&[0xca]).pack_raw(&(value as f32).to_be_bytes());
            }
            Self::Float(value) => _ = out.pack_raw(&[0xcb]).pack_raw(&value.to_be_bytes()),
            Self::Decimal(value) => value.pack(out),
            Self::Datetime(value) => value.pack(out),
            Self::Interval(ref value) => value.pack(out),
            Self::Text([head, paste, tail]) => {
                let len = (head.len() + paste.len() + tail.len()) as u32;
                rmp::encode::write_str_len(out, len).expect("writing to a Vec cannot fail");
                out.pack_raw(head).pack_raw(paste).pack_raw(tail);
            }
        }
    }
}
