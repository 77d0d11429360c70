//! Protobuf's wire format, read in place.

use crate::inputs::{Rejection, malformed};

pub const VARINT: u8 = 0;
pub const FIXED64: u8 = 1;
pub const BYTES: u8 = 2;
pub const FIXED32: u8 = 5;

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Varint(u64),
    Fixed(u64),
    Bytes(&'a [u8]),
}

/// The fields of one message.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// A field's number and value.
    #[inline]
    pub fn next(&mut self) -> Result<Option<(u64, Value<'a>)>, Rejection> {
        if self.0.is_empty() {
            return Ok(None);
        }
        self.field().map(Some).ok_or_else(not_protobuf)
    }

    /// The next field with this number that holds bytes or a message.
    #[inline]
    pub fn next_bytes(&mut self, wanted: u64) -> Result<Option<&'a [u8]>, Rejection> {
        while let Some(field) = self.next()? {
            match field {
                (number, Value::Bytes(bytes)) if number == wanted => return Ok(Some(bytes)),
                _ => {}
            }
        }
        Ok(None)
    }

    #[inline(always)]
    fn field(&mut self) -> Option<(u64, Value<'a>)> {
        let key = self.varint().filter(|&key| key >= 8)?;
        let value = match key as u8 & 7 {
            VARINT => Value::Varint(self.varint()?),
            FIXED64 => Value::Fixed(u64::from_le_bytes(self.0.split_off(..8)?.try_into().ok()?)),
            FIXED32 => {
                Value::Fixed(u32::from_le_bytes(self.0.split_off(..4)?.try_into().ok()?).into())
            }
            BYTES => {
                let len = self.varint()?.try_into().ok()?;
                Value::Bytes(self.0.split_off(..len)?)
            }
            _ => return None,
        };
        Some((key >> 3, value))
    }

    #[inline(always)]
    fn varint(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.0.split_off_first()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}

#[cold]
fn not_protobuf() -> Rejection {
    malformed("the body is not a protobuf message of logs")
}

pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn put_key(out: &mut Vec<u8>, number: u8, wire_type: u8) {
    put_varint(out, u64::from(number) << 3 | u64::from(wire_type));
}

pub fn put_bytes(out: &mut Vec<u8>, number: u8, bytes: &[u8]) {
    put_key(out, number, BYTES);
    put_varint(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}
