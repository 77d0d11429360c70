//! Tarantool's decimal extension: up to 38 digits, below 10^38 and in steps of 10^-38.

use std::cmp::Ordering;
use std::fmt;
use std::io::Write;

use crate::msgpack::{Pack, Reader, Token};

pub const EXTENSION: i8 = 1;

const DIGITS_MAX: i32 = 38;
const LIMIT: u128 = 10u128.pow(DIGITS_MAX as u32);

fn ten_to(power: i32) -> u128 {
    10u128.pow(power as u32)
}

fn digit_count(value: u128) -> i32 {
    value.checked_ilog10().map_or(0, |log| log as i32 + 1)
}

/// `coefficient / 10^scale`. The scale is kept, so 1.0 and 1.00 are stored differently.
#[derive(Clone, Copy, Debug)]
pub struct Decimal {
    negative: bool,
    coefficient: u128,
    scale: i32,
}

/// The absolute value of any number, in a form that orders exactly against every decimal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Magnitude {
    pub whole: u128,
    /// In units of 10^-38, rounded down.
    pub fraction: u128,
    /// Set when rounding dropped something, which only happens to a float.
    pub beyond: bool,
}

impl Magnitude {
    pub fn of_float(value: f64) -> Self {
        let (whole, part) = (value.abs() as u128, value.abs().fract());
        if part == 0.0 || value.is_infinite() {
            return Self { whole, ..Self::default() };
        }
        // The part is odd / 2^bits, so the fraction is odd * 5^38 / 2^(bits - 38).
        let mantissa = part.to_bits() & ((1 << 52) - 1) | 1 << 52;
        let odd = u128::from(mantissa >> mantissa.trailing_zeros());
        let bits = 1075 - (part.to_bits() >> 52) as u32 - mantissa.trailing_zeros();
        let fives = LIMIT >> 38;
        let Some(shift @ 1..) = bits.checked_sub(38) else {
            return Self { whole, fraction: (odd * fives) << (38 - bits), beyond: false };
        };
        // The product takes up to 142 bits.
        let low = odd * u128::from(fives as u64);
        let high = odd * (fives >> 64) + (low >> 64);
        let fraction = match shift.checked_sub(64) {
            Some(shift) => high.checked_shr(shift).unwrap_or(0),
            None => high << (64 - shift) | u128::from(low as u64 >> shift),
        };
        Self { whole, fraction, beyond: true }
    }
}

impl Decimal {
    pub fn new(negative: bool, coefficient: u128, scale: i32) -> Option<Self> {
        let fits = (1 - DIGITS_MAX..=DIGITS_MAX).contains(&scale)
            && digit_count(coefficient) - scale.min(0) <= DIGITS_MAX;
        fits.then_some(Self { negative, coefficient, scale })
    }

    /// The arguments of [`Self::new`].
    pub fn parts(self) -> (bool, u128, i32) {
        (self.negative, self.coefficient, self.scale)
    }

    /// Reads the extension's payload: the scale, then a digit per nibble, then a sign nibble.
    pub fn decode(payload: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(payload);
        let scale = reader.token().ok()?.integer()?.try_into().ok()?;
        let (last, pairs) = reader.rest().split_last().filter(|(_, pairs)| pairs.len() < 20)?;
        let mut digits = pairs.iter().flat_map(|pair| [pair >> 4, pair & 15]).chain([last >> 4]);
        let coefficient = digits.try_fold(0, |sum: u128, digit| {
            (digit < 10 && sum < LIMIT / 10).then(|| sum * 10 + u128::from(digit))
        })?;
        match last & 15 {
            0..=9 => None,
            sign => Self::new(sign == 0xb || sign == 0xd, coefficient, scale),
        }
    }

    /// Appends the whole extension value.
    pub fn pack(self, out: &mut Vec<u8>) {
        let mut packed = [0; 20];
        packed[19] = 0xc + u8::from(self.negative);
        let (mut rest, mut nibble) = (self.coefficient, 1);
        while rest > 0 {
            packed[19 - nibble / 2] |= ((rest % 10) as u8) << (nibble % 2 * 4);
            (rest, nibble) = (rest / 10, nibble + 1);
        }
        let digits = &packed[19 - (nibble - 1) / 2..];
        let scale_bytes = if self.scale < -32 { 2 } else { 1 };
        out.pack_ext(EXTENSION, scale_bytes + digits.len() as u32);
        out.pack_int(self.scale.into()).pack_raw(digits);
    }

    pub fn from_integer(value: i128) -> Option<Self> {
        Self::new(value < 0, value.unsigned_abs(), 0)
    }

    /// Keeps 15 significant digits, so that the float nearest to 0.1 becomes 0.1.
    pub fn from_float(value: f64) -> Option<Self> {
        let text = format!("{:.14e}", value.abs());
        let (digits, exponent) = text.split_once('e')?;
        let mut coefficient: u128 = digits.replace('.', "").parse().ok()?;
        let mut scale = 14 - exponent.parse::<i32>().ok()?;
        let scale_min = if scale < 0 { i32::MIN } else { 0 };
        while scale > scale_min && coefficient.is_multiple_of(10) {
            (coefficient, scale) = (coefficient / 10, scale - 1);
        }
        if scale > DIGITS_MAX {
            let unit = ten_to((scale - DIGITS_MAX).min(DIGITS_MAX));
            (coefficient, scale) = ((coefficient + unit / 2) / unit, DIGITS_MAX);
        }
        Self::new(value.is_sign_negative(), coefficient, scale)
    }

    pub fn from_token(token: Token) -> Option<Self> {
        match token {
            Token::Ext(EXTENSION, payload) => Self::decode(payload),
            Token::F32(value) => Self::from_float(value.into()),
            Token::F64(value) => Self::from_float(value),
            _ => Self::from_integer(token.integer()?),
        }
    }

    /// The nearest float.
    pub fn to_float(self) -> f64 {
        let size = if self.coefficient < 1 << 53 && (0..=19).contains(&self.scale) {
            // Both operands are exact, so the division rounds once.
            self.coefficient as u64 as f64 / 10u64.pow(self.scale as u32) as f64
        } else {
            let mut text = [b' '; 48];
            write!(&mut text[..], "{}e{}", self.coefficient, -self.scale)
                .expect("42 bytes at most");
            String::from_utf8_lossy(text.trim_ascii_end()).parse().expect("a number was written")
        };
        if self.negative { -size } else { size }
    }

    pub fn is_below_zero(self) -> bool {
        self.negative && self.coefficient != 0
    }

    pub(crate) fn magnitude(self) -> Magnitude {
        let unit = ten_to(self.scale.abs());
        let (whole, fraction) = match self.scale {
            ..=0 => (self.coefficient * unit, 0),
            scale => {
                (self.coefficient / unit, self.coefficient % unit * ten_to(DIGITS_MAX - scale))
            }
        };
        Magnitude { whole, fraction, beyond: false }
    }

    pub fn negated(self) -> Self {
        Self { negative: !self.negative, ..self }
    }

    /// Rounds half away from zero to 38 digits. `None` if the sum reaches 10^38.
    pub fn checked_add(self, other: Self) -> Option<Self> {
        let (ours, theirs) = (self.magnitude(), other.magnitude());
        let (large, small) = (ours.max(theirs), ours.min(theirs));
        let (whole, fraction) = if self.negative == other.negative {
            let fraction = large.fraction + small.fraction;
            (large.whole + small.whole + fraction / LIMIT, fraction % LIMIT)
        } else {
            let borrow = u128::from(large.fraction < small.fraction);
            (large.whole - small.whole - borrow, large.fraction + borrow * LIMIT - small.fraction)
        };
        let negative = match ours.cmp(&theirs) {
            Ordering::Greater => self.negative,
            Ordering::Less => other.negative,
            Ordering::Equal => self.negative && other.negative,
        };
        let scale = self.scale.max(other.scale).min(DIGITS_MAX - digit_count(whole));
        if scale < 0 {
            return Self::new(negative, whole / ten_to(-scale), scale);
        }
        let unit = ten_to(DIGITS_MAX - scale);
        match whole * ten_to(scale) + (fraction + unit / 2) / unit {
            LIMIT => Self::new(negative, LIMIT / 10, scale - 1),
            coefficient => Self::new(negative, coefficient, scale),
        }
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{}", if self.negative { "-" } else { "" }, self.magnitude().whole)?;
        if self.scale > 0 {
            write!(out, ".{:01$}", self.coefficient % ten_to(self.scale), self.scale as usize)?;
        }
        Ok(())
    }
}
