//! Update operations. Unlike today's, they work on bytes: sums wrap around at the field's size, and
//! any number of operations may change one field.

use std::borrow::Cow;

use super::fields::{Column, integer};
use super::{Reader, Types};
use crate::definition::{FieldType, SpaceDef};
use crate::msgpack::{self, Pack};
use crate::update::OPERATIONS_MAX;
use crate::{Code, Result, refuse, scalar};

const SET: u8 = 0;
const ADD: u8 = 1;
const AND: u8 = 2;
const XOR: u8 = 3;
const OR: u8 = 4;
const SPLICE: u8 = 5;
const DELETE: u8 = 6;
const INSERT: u8 = 7;
/// As a field's number it means the end of the tuple.
const LAST: u32 = u32::MAX;
/// How much one update may shift fields and bytes about, which is how long it holds its core.
const MOVED_BYTES_MAX: usize = 256 << 20;

enum Field<'a> {
    /// As MessagePack, with the place where it was.
    Stored(&'a [u8], usize),
    /// It is an integer even where the space gives it no type.
    Bytes { bytes: Cow<'a, [u8]>, is_integer: bool },
}

impl<'a> Field<'a> {
    fn given(bytes: &'a [u8]) -> Self {
        Self::Bytes { bytes: bytes.into(), is_integer: false }
    }

    fn bytes(&mut self, types: Types<'_>) -> Result<&mut Cow<'a, [u8]>> {
        if let Self::Stored(value, place) = *self {
            let (mut reader, mut buffer) = (msgpack::Reader::new(value), [0; 8]);
            let is_integer = reader.clone().token()?.integer().is_some();
            let bytes = types.column(place).unpack(&mut reader, &mut buffer)?.to_vec().into();
            *self = Self::Bytes { bytes, is_integer };
        }
        let Self::Bytes { bytes, .. } = self else { unreachable!("it was just unpacked") };
        Ok(bytes)
    }

    fn pack(mut self, types: Types<'_>, place: usize, out: &mut Vec<u8>) -> Result<()> {
        let mut column: Column = types.column(place);
        match self {
            Self::Stored(value, was) if column.is_untyped() || types.column(was) == column => {
                out.pack_raw(value);
                return Ok(());
            }
            Self::Bytes { is_integer: true, .. } if column.is_untyped() => {
                column.kind = FieldType::Unsigned
            }
            _ => {}
        }
        let bytes = self.bytes(types)?;
        column
            .pack(bytes, out)
            .ok_or_else(|| column.misfit(Code::FIELD_TYPE, "Field", place, bytes))
    }
}

/// Appends to `out` what `operations`, which start with their count, make of the tuple `old`.
pub fn update(
    space: &SpaceDef,
    old: &[u8],
    mut operations: Reader<'_>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let (types, count) = (Types(Some(space)), operations.word()?);
    if count > OPERATIONS_MAX {
        refuse!(ILLEGAL_PARAMS, "An update takes up to {OPERATIONS_MAX} operations, not {count}");
    }
    let mut values = msgpack::Reader::new(old);
    let stored = (0..values.array()? as usize).map(|at| Ok(Field::Stored(values.value()?, at)));
    let (mut fields, mut moved_bytes) = (stored.collect::<Result<Vec<_>>>()?, 0);
    for _ in 0..count {
        let (number, code) = (operations.word()?, operations.take(1)?[0]);
        moved_bytes += apply(types, &mut fields, number, code, operations.field()?)?;
        if moved_bytes > MOVED_BYTES_MAX {
            refuse!(ILLEGAL_PARAMS, "An update may shift at most {MOVED_BYTES_MAX} bytes in all");
        }
    }
    operations.finish()?;
    let start = out.len();
    out.pack_array(fields.len() as u32);
    fields.into_iter().enumerate().try_for_each(|(at, field)| field.pack(types, at, out))?;
    let [before, after] = [old, &out[start..]].map(|tuple| types.primary_key_of(tuple));
    if !same_values(&before?, &after?) {
        let name = &space.name;
        refuse!(CANT_UPDATE_PRIMARY_KEY, "An update may not change the primary key of '{name}'");
    }
    Ok(())
}

fn same_values(a: &[u8], b: &[u8]) -> bool {
    let [mut a, mut b] = [a, b].map(msgpack::Reader::new);
    let parts = a.array().and(b.array()).unwrap_or(0);
    (0..parts)
        .all(|_| matches!((a.step(), b.step()), (Ok(a), Ok(b)) if scalar::compare(a, b).is_eq()))
}

/// Returns how many bytes it had to move.
fn apply<'a>(
    types: Types<'_>,
    fields: &mut Vec<Field<'a>>,
    number: u32,
    code: u8,
    argument: &'a [u8],
) -> Result<usize> {
    let len = fields.len();
    let at = match (number, code) {
        (_, 8..) => refuse!(UNKNOWN_UPDATE_OP, "Update operation {code} does not exist"),
        (LAST, SET | INSERT) => len,
        (LAST, DELETE) => len.saturating_sub(1),
        _ => number as usize,
    };
    if at > len || at == len && !matches!(code, SET | INSERT) {
        refuse!(NO_SUCH_FIELD_NO, "Field {number} was not found in the tuple");
    }
    match code {
        SET if at < len => fields[at] = Field::given(argument),
        SET | INSERT => fields.insert(at, Field::given(argument)),
        DELETE => {
            let count = match argument.len() {
                0 => 1,
                4 => integer(argument, false) as usize,
                _ => refuse!(UPDATE_ARG_TYPE, "The count of fields to delete must take 4 bytes"),
            };
            if count == 0 {
                refuse!(UPDATE_FIELD, "Cannot delete 0 fields at field {at}");
            }
            fields.drain(at..len.min(at + count));
        }
        SPLICE => {
            let text = fields[at].bytes(types)?.to_mut();
            splice(text, Reader(argument))?;
            let moved_bytes = text.len();
            if let Field::Bytes { is_integer, .. } = &mut fields[at] {
                *is_integer = false;
            }
            return Ok(moved_bytes);
        }
        _ => {
            let is_sized = types.column(at).kind != FieldType::Double;
            let bytes = fields[at].bytes(types)?;
            if !(is_sized && matches!(bytes.len(), 1 | 2 | 4 | 8)) {
                refuse!(FIELD_TYPE, "Field {at} must be an integer for this operation");
            }
            compute(bytes.to_mut(), code, argument, at)?;
        }
    }
    Ok(if matches!(code, INSERT | DELETE) { (len - at) * size_of::<Field<'_>>() } else { 0 })
}

fn compute(field: &mut [u8], code: u8, argument: &[u8], at: usize) -> Result<()> {
    if argument.len() != 4 && argument.len() != field.len() {
        refuse!(UPDATE_ARG_TYPE, "The argument for field {at} must take 4 bytes, or as many as it");
    }
    let (old, argument) = (integer(field, false), integer(argument, true));
    let new = match code {
        ADD => old + argument,
        AND => old & argument,
        XOR => old ^ argument,
        OR => old | argument,
        _ => unreachable!("the other operations do not compute"),
    };
    field.copy_from_slice(&new.to_le_bytes()[..field.len()]);
    Ok(())
}

/// A negative offset counts from the end. A negative length says how much of the tail to keep, and
/// an empty one keeps none.
fn splice(text: &mut Vec<u8>, mut argument: Reader<'_>) -> Result<()> {
    let (offset, cut, paste) = (argument.field()?, argument.field()?, argument.field()?);
    argument.finish()?;
    let (4, 0 | 4) = (offset.len(), cut.len()) else {
        refuse!(UPDATE_SPLICE, "A splice's offset and length must take 4 bytes each")
    };
    let len = text.len() as i128;
    let start = match integer(offset, true) {
        offset if offset < -len => {
            refuse!(UPDATE_SPLICE, "The splice starts before the field does")
        }
        offset @ ..0 => len + offset,
        offset => offset.min(len),
    };
    let end = match if cut.is_empty() { len } else { integer(cut, true) } {
        keep @ ..0 => start.max(len + keep),
        cut => len.min(start + cut),
    };
    text.splice(start as usize..end as usize, paste.iter().copied());
    Ok(())
}
