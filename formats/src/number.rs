//! Integers, floats and decimals on one number line, with no rounding between them.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use crate::decimal::{self, Decimal, Magnitude};
use crate::msgpack::Token;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
    Decimal(Decimal),
}

impl Number {
    #[inline]
    pub fn of(token: Token) -> Option<Self> {
        match token {
            Token::F32(value) => Some(Self::Float(value.into())),
            Token::F64(value) => Some(Self::Float(value)),
            Token::Ext(decimal::EXTENSION, payload) => Decimal::decode(payload).map(Self::Decimal),
            _ => token.integer().map(Self::Integer),
        }
    }

    fn is_nan(self) -> bool {
        matches!(self, Self::Float(value) if value.is_nan())
    }

    /// Whether it is below zero, and its size.
    fn split(self) -> (bool, Magnitude) {
        match self {
            Self::Integer(value) => {
                (value < 0, Magnitude { whole: value.unsigned_abs(), ..Magnitude::default() })
            }
            Self::Float(value) => (value < 0.0, Magnitude::of_float(value)),
            Self::Decimal(value) => (value.is_below_zero(), value.magnitude()),
        }
    }

    /// The nearest float.
    pub fn to_float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
            Self::Decimal(value) => value.to_float(),
        }
    }

    /// NaN equals itself and is below every other number.
    pub fn compare(self, other: Self) -> Ordering {
        match (self, other) {
            _ if self.is_nan() || other.is_nan() => other.is_nan().cmp(&self.is_nan()),
            (Self::Integer(a), Self::Integer(b)) => a.cmp(&b),
            (Self::Float(a), Self::Float(b)) => float_rank(a).cmp(&float_rank(b)),
            _ => match (self.split(), other.split()) {
                ((false, a), (false, b)) => a.cmp(&b),
                ((true, a), (true, b)) => b.cmp(&a),
                ((a_below_zero, _), (b_below_zero, _)) => b_below_zero.cmp(&a_below_zero),
            },
        }
    }

    /// A whole number hashes as its low 64 bits, like an integer token.
    pub fn hash(self, hasher: &mut impl Hasher) {
        if self.is_nan() {
            return hasher.write_u8(0);
        }
        let (below_zero, size) = self.split();
        match (self, u64::try_from(size.whole)) {
            // No integer or decimal equals such a float.
            (Self::Float(value), _) if size.beyond || size.whole == u128::MAX => {
                hasher.write_u64(value.to_bits());
            }
            (_, Ok(whole)) if size.fraction == 0 => {
                hasher.write_u64(if below_zero { whole.wrapping_neg() } else { whole });
            }
            _ => (below_zero, size).hash(hasher),
        }
    }

    /// The rank of the float equal to this number, or else the odd one of the two ranks around it.
    /// So an even rank stands for exactly one number.
    pub fn rank(self) -> u64 {
        let nearest = self.to_float();
        match float_rank(nearest) {
            rank if rank % 2 == 1 => rank,
            rank => rank.wrapping_add_signed(self.compare(Self::Float(nearest)) as i64),
        }
    }
}

/// Numbers the floats in order, above zero. Both zeros share a rank, as do all NaNs.
#[inline]
pub(crate) fn float_rank(value: f64) -> u64 {
    match value.abs().to_bits() {
        _ if value.is_nan() => 16,
        size if value < 0.0 => (1 << 63) - size,
        size => (1 << 63) + size,
    }
}
