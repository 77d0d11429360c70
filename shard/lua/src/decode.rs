//! MessagePack to Lua values.

use std::ffi::c_int;

use roundhouse_formats::datetime::{DATETIME_EXTENSION, Datetime, INTERVAL_EXTENSION, Interval};
use roundhouse_formats::decimal::{self, Decimal};
use roundhouse_formats::error_stack;
use roundhouse_formats::msgpack::{Malformed, Reader, Token};
use roundhouse_formats::scalar::UUID_EXTENSION;
use uuid::Uuid;

use crate::cdata::{self, Cdata, Type};
use crate::{Options, Outcome, Stack, error};

/// From here on an integer is a cdata, since Lua prints only 14 digits of a number.
pub(crate) const NUMBER_LIMIT: i64 = 100_000_000_000_000;

#[inline]
pub fn push_uint(stack: Stack, value: u64) {
    if value < NUMBER_LIMIT as u64 {
        stack.push_number(value as f64);
    } else {
        cdata::push_as(stack, Type::Uint64, value);
    }
}

#[inline]
pub fn push_int(stack: Stack, value: i64) {
    if value.unsigned_abs() < NUMBER_LIMIT as u64 {
        stack.push_number(value as f64);
    } else {
        cdata::push_as(stack, Type::Int64, value);
    }
}

/// Pushes `box.NULL`.
pub fn push_null(stack: Stack) {
    stack.push_registered(c"roundhouse.NULL");
}

/// Pushes the next value of `reader`. After an `Err`, parts of it may be left on the stack.
#[inline]
pub fn decode(stack: Stack, reader: &mut Reader, options: &Options) -> Outcome<()> {
    decode_nested(stack, reader, options, 0)
}

/// Pushes each item of an array, as the arguments of a call, and returns their number.
pub fn decode_items(stack: Stack, array: &[u8], options: &Options) -> Outcome<c_int> {
    let mut reader = Reader::new(array);
    let count = reader.array()?;
    stack.reserve(count as usize)?;
    (0..count).try_for_each(|_| decode(stack, &mut reader, options))?;
    Ok(count as c_int)
}

fn decode_nested(stack: Stack, reader: &mut Reader, options: &Options, depth: u32) -> Outcome<()> {
    let token = reader.token()?;
    let (Token::Array(len) | Token::Map(len)) = token else {
        return push_scalar(stack, token, options);
    };
    // Checked first, so that a short input cannot ask for a large table.
    if len as usize > reader.rest().len() {
        return Err(Malformed::Truncated.into());
    }
    let is_map = matches!(token, Token::Map(_));
    open_table(stack, is_map, len as usize, options, depth)?;
    for item in 1..=len {
        decode_nested(stack, reader, options, depth + 1)?;
        if is_map {
            decode_nested(stack, reader, options, depth + 1)?;
            stack.raw_set(-3);
        } else {
            stack.set_item(-2, item as c_int);
        }
    }
    Ok(())
}

/// Pushes a table that is to be filled by raw access, with `depth` tables around it.
pub(crate) fn open_table(
    stack: Stack,
    is_map: bool,
    len: usize,
    options: &Options,
    depth: u32,
) -> Outcome<()> {
    if depth >= options.decode_depth_max {
        return Err(format!("values nest more than {depth} deep").into());
    }
    stack.reserve(4)?;
    let (items, pairs) = if is_map { (0, len) } else { (len, 0) };
    stack.push_table(items, pairs);
    if options.save_metatables {
        stack.push_registered(if is_map { c"roundhouse.map_mt" } else { c"roundhouse.array_mt" });
        stack.set_metatable(-2);
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn push_scalar(stack: Stack, token: Token, options: &Options) -> Outcome<()> {
    match token {
        Token::Nil => push_null(stack),
        Token::Bool(value) => stack.push_bool(value),
        Token::Uint(value) => push_uint(stack, value),
        Token::Negative(value) => push_int(stack, value),
        Token::F32(value) => return push_float(stack, value.into(), options),
        Token::F64(value) => return push_float(stack, value, options),
        Token::Str(bytes) | Token::Bin(bytes) => stack.push_bytes(bytes),
        Token::Ext(kind, payload) => return push_extension(stack, kind, payload),
        Token::Array(_) | Token::Map(_) => return Err(Malformed::WrongType.into()),
    }
    Ok(())
}

fn push_float(stack: Stack, value: f64, options: &Options) -> Outcome<()> {
    if !value.is_finite() && !options.decode_invalid_numbers {
        return Err("the number must be finite".into());
    }
    stack.push_number(value);
    Ok(())
}

fn push_extension(stack: Stack, kind: i8, payload: &[u8]) -> Outcome<()> {
    let pushed = match kind {
        decimal::EXTENSION => Decimal::decode(payload).map(|value| value.push(stack)),
        UUID_EXTENSION => Uuid::from_slice(payload).ok().map(|value| value.push(stack)),
        DATETIME_EXTENSION => Datetime::decode(payload).map(|value| value.push(stack)),
        INTERVAL_EXTENSION => Interval::decode(payload).map(|value| value.push(stack)),
        error_stack::EXTENSION => {
            error_stack::decode(payload).ok().map(|value| error::push(stack, &value))
        }
        _ => return Err(format!("MessagePack extension {kind} is not supported").into()),
    };
    pushed.ok_or_else(|| format!("MessagePack extension {kind} is malformed").into())
}
