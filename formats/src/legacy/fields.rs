//! Untyped fields to MessagePack and back, by the types that a space gives them.

use super::Reader;
use crate::definition::{FieldType, SpaceDef};
use crate::msgpack::{self, Pack, Token};
use crate::scalar::UUID_EXTENSION;
use crate::{Code, Result, refuse};

/// Fields back to back, checked to be whole.
#[derive(Clone, Copy, Debug)]
pub struct Fields<'a> {
    pub count: u32,
    pub(super) bytes: &'a [u8],
}

impl<'a> Fields<'a> {
    #[inline(always)]
    pub fn iter(self) -> impl Iterator<Item = &'a [u8]> {
        let mut reader = Reader(self.bytes);
        (0..self.count).map_while(move |_| reader.field().ok())
    }

    /// Its size in a request.
    pub fn size(self) -> usize {
        size_of_val(&self.count) + self.bytes.len()
    }

    /// No more than its first `count` fields, to iterate over.
    pub fn first(self, count: u32) -> Self {
        Self { count: self.count.min(count), ..self }
    }

    /// Appends one field as a request or a reply holds it.
    #[inline(always)]
    pub fn push(field: &[u8], out: &mut Vec<u8>) {
        let len = field.len();
        for group in (1..=len.max(1).ilog2() / 7).rev() {
            out.push((len >> (7 * group)) as u8 | 0x80);
        }
        out.push(len as u8 & 0x7f);
        out.extend_from_slice(field);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Column {
    pub kind: FieldType,
    nullable: bool,
    /// The declared size of an integer.
    bytes: Option<u8>,
}

impl Column {
    const UNTYPED: Self = Self { kind: FieldType::Any, nullable: false, bytes: None };

    #[inline(always)]
    pub fn is_untyped(self) -> bool {
        matches!(self.kind, FieldType::Any | FieldType::Scalar)
    }

    /// Appends a field as MessagePack. `None` means that it is not of this type.
    #[inline(always)]
    pub fn pack(self, field: &[u8], out: &mut Vec<u8>) -> Option<()> {
        use FieldType::*;
        match self.kind {
            Any | Scalar | String => drop(out.pack_str(field)),
            Varbinary => rmp::encode::write_bin(out, field).ok()?,
            _ if field.is_empty() && self.nullable => out.push(0xc0),
            Unsigned | Integer | Number => self.pack_integer(field, out)?,
            Double => {
                out.extend([0xcb].iter().chain(<&[u8; 8]>::try_from(field).ok()?.iter().rev()))
            }
            Boolean if matches!(field.len(), 1 | 4) => {
                out.push(0xc2 + u8::from(field.iter().any(|&byte| byte != 0)))
            }
            Uuid if field.len() == 16 => drop(out.pack_ext(UUID_EXTENSION, 16).pack_raw(field)),
            Boolean | Uuid => return None,
            Array | Map | Decimal | Datetime | Interval => {
                // It is one level below its tuple.
                let after = msgpack::Reader::new(field).skip_nested(1, msgpack::DEPTH_MAX - 1);
                after.ok()?.rest().is_empty().then(|| out.pack_raw(field))?;
            }
        }
        Some(())
    }

    /// The encoding has the field's size, so that it comes back in that size.
    #[inline(always)]
    fn pack_integer(self, field: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let size = self.bytes.map_or(field.len(), usize::from);
        if !matches!(field.len(), 4 | 8) && self.bytes.is_none_or(|_| field.len() != size) {
            return None;
        }
        let is_signed = self.kind == FieldType::Integer;
        let value = Some(integer(field, is_signed)).filter(|&it| fits(it, size, is_signed))?;
        out.push(if is_signed { 0xd0 } else { 0xcc } + size.ilog2() as u8);
        out.extend_from_slice(&(value as u64).to_be_bytes()[8 - size..]);
        Some(())
    }

    /// Takes one value, and returns it as a field, which may be in `buffer`.
    #[inline(always)]
    pub fn unpack<'a>(
        self,
        values: &mut msgpack::Reader<'a>,
        buffer: &'a mut [u8; 8],
    ) -> Result<&'a [u8]> {
        let whole = values.rest();
        let (bits, size) = match values.step()? {
            Token::Str(bytes) | Token::Bin(bytes) | Token::Ext(UUID_EXTENSION, bytes) => {
                return Ok(bytes);
            }
            // Clients read an integer at a fixed place, so a null one must have its size.
            Token::Nil if FieldType::Integer.contains(self.kind) => (0, self.bytes.unwrap_or(4)),
            Token::Nil => (0, 0),
            Token::Bool(value) => (value.into(), 1),
            Token::F32(value) => (f64::from(value).to_bits(), 8),
            Token::F64(value) => (value.to_bits(), 8),
            token => {
                let Some(value) = token.integer() else {
                    return Ok(&whole[..whole.len() - values.rest().len()]);
                };
                let size =
                    self.bytes.unwrap_or(if matches!(whole[0], 0xcf | 0xd3) { 8 } else { 4 });
                let is_signed = self.kind == FieldType::Integer || value < 0;
                (value as u64, if fits(value, size.into(), is_signed) { size } else { 8 })
            }
        };
        *buffer = bits.to_le_bytes();
        Ok(&buffer[..size.into()])
    }

    #[cold]
    pub fn misfit(self, code: Code, what: &str, at: usize, field: &[u8]) -> crate::Error {
        let size = self.bytes.map_or(String::new(), |bytes| format!(" of {bytes} bytes"));
        let (kind, bytes) = (self.kind.name(), field.len());
        code.because(format!("{what} {at} must be {kind}{size}, which its {bytes} bytes are not"))
    }
}

/// Reads one to eight little-endian bytes.
#[inline(always)]
pub(super) fn integer(field: &[u8], is_signed: bool) -> i128 {
    let bits = field.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let unused = 64 - 8 * field.len();
    if is_signed { ((bits << unused) as i64 >> unused).into() } else { bits.into() }
}

#[inline(always)]
fn fits(value: i128, size: usize, is_signed: bool) -> bool {
    (value + (i128::from(is_signed) << (8 * size - 1))) >> (8 * size) == 0
}

/// The types of a space's fields: those of its format, or else of its indexes. With no space, as
/// in a procedure's arguments and results, every field is untyped.
#[derive(Clone, Copy)]
pub struct Types<'a>(pub Option<&'a SpaceDef>);

impl Types<'_> {
    #[inline(always)]
    pub(super) fn column(self, field: usize) -> Column {
        let Some(space) = self.0 else { return Column::UNTYPED };
        let declared = space.fields.get(field).map_or(Column::UNTYPED, |def| Column {
            kind: def.kind,
            nullable: def.nullable,
            bytes: def.legacy_bytes,
        });
        if !declared.is_untyped() {
            return declared;
        }
        let mut parts = space.indexes.iter().flat_map(|index| &index.parts);
        let part = parts.find(|part| part.field as usize == field);
        part.map_or(declared, |part| Column {
            kind: part.kind,
            nullable: part.nullable,
            bytes: None,
        })
    }

    /// Appends a tuple as an array.
    #[inline]
    pub fn pack_tuple(self, tuple: Fields<'_>, out: &mut Vec<u8>) -> Result<()> {
        out.pack_array(tuple.count);
        for (at, field) in tuple.iter().enumerate() {
            let column = self.column(at);
            (column.pack(field, out))
                .ok_or_else(|| column.misfit(Code::FIELD_TYPE, "Field", at, field))?;
        }
        Ok(())
    }

    /// Appends a key of an index as an array. If there is no such index, or it has fewer parts,
    /// that is for the space to say.
    #[inline]
    pub fn pack_key(self, index: u32, key: Fields<'_>, out: &mut Vec<u8>) -> Result<()> {
        let index = self.0.and_then(|space| space.indexes.iter().find(|def| def.id == index));
        out.pack_array(key.count);
        for (at, field) in key.iter().enumerate() {
            let part = index.and_then(|index| index.parts.get(at));
            let column = part.map_or(Column::UNTYPED, |part| self.column(part.field as usize));
            (column.pack(field, out))
                .ok_or_else(|| column.misfit(Code::KEY_PART_TYPE, "Key part", at, field))?;
        }
        Ok(())
    }

    /// The primary key of a tuple that is MessagePack.
    pub fn primary_key_of(self, tuple: &[u8]) -> Result<Vec<u8>> {
        let parts = self.0.and_then(|space| space.indexes.first()).map_or(&[][..], |it| &it.parts);
        let mut key = Vec::new();
        key.pack_array(parts.len() as u32);
        for part in parts {
            let mut fields = msgpack::Reader::new(tuple);
            if fields.array()? <= part.field {
                refuse!(FIELD_MISSING, "Field {} is required, but missing", part.field);
            }
            key.pack_raw(fields.skip(part.field.into()).and_then(|()| fields.value())?);
        }
        Ok(key)
    }

    /// Takes one array from `tuples`, and appends it as a reply holds it.
    #[inline]
    pub fn unpack_tuple(self, tuples: &mut msgpack::Reader<'_>, out: &mut Vec<u8>) -> Result<()> {
        let (count, start) = (tuples.array()?, out.len());
        out.extend_from_slice([0, count].map(u32::to_le_bytes).as_flattened());
        for at in 0..count as usize {
            let (mut values, mut buffer) = (*tuples, [0; 8]);
            Fields::push(self.column(at).unpack(&mut values, &mut buffer)?, out);
            tuples.take(tuples.rest().len() - values.rest().len())?;
        }
        let size = (out.len() - start - 8) as u32;
        out[start..][..4].copy_from_slice(&size.to_le_bytes());
        Ok(())
    }
}
