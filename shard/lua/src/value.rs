//! What a Lua value is to a serializer, by the rules that MessagePack, JSON and YAML share.

use std::ffi::c_int;

use mlua::ffi;
use roundhouse_formats::datetime::{Datetime, Interval};
use roundhouse_formats::decimal::Decimal;
use roundhouse_formats::msgpack::{Reader, Token};
use uuid::Uuid;

use crate::cdata::{self, Cdata, LUA_TCDATA, Type};
use crate::{Options, Outcome, Stack, tuple};

/// How often `__serialize` may answer with a value that has a `__serialize` of its own.
const SERIALIZE_CALLS_MAX: u32 = 128;

pub enum Value<'a> {
    /// With `Token::Array` or `Token::Map`, the value is a table.
    Plain(Token<'a>),
    Tuple(&'a [u8]),
    Extension(Extension),
}

#[derive(Clone, Copy)]
pub enum Extension {
    Decimal(Decimal),
    Uuid(Uuid),
    Datetime(Datetime),
    Interval(Interval),
    Error,
}

/// Tells what the value on top is, first replacing it with what its `__serialize` makes of it.
/// `depth` is the number of tables around it.
#[inline]
pub fn inspect<'a>(stack: Stack, options: &Options, depth: u32) -> Outcome<Value<'a>> {
    if let Some(token) = scalar(stack, -1, options) {
        return Ok(Value::Plain(token));
    }
    match inspect_further(stack, options)? {
        Value::Plain(Token::Array(_) | Token::Map(_)) if depth >= options.encode_depth_max => {
            if !options.deep_as_nil {
                return Err(format!("tables nest more than {depth} deep").into());
            }
            Ok(Value::Plain(Token::Nil))
        }
        value => Ok(value),
    }
}

/// A value that needs no closer look.
#[inline(always)]
pub fn scalar<'a>(stack: Stack, at: c_int, options: &Options) -> Option<Token<'a>> {
    match stack.kind(at) {
        ffi::LUA_TNUMBER => {
            let value = stack.number(at)?;
            (value.is_finite() || options.encode_invalid_numbers).then(|| number_token(value))
        }
        ffi::LUA_TSTRING => stack.bytes(at).map(Token::Str),
        ffi::LUA_TBOOLEAN => Some(Token::Bool(stack.is_true(at))),
        ffi::LUA_TNIL | ffi::LUA_TNONE => Some(Token::Nil),
        LUA_TCDATA => cdata_scalar(stack, at),
        _ => None,
    }
}

#[inline(always)]
pub fn number_token(value: f64) -> Token<'static> {
    const TWO_TO_64: f64 = u64::MAX as f64;
    if value as i64 as f64 == value && value < TWO_TO_64 / 2.0 {
        signed(value as i64)
    } else if (TWO_TO_64 / 2.0..TWO_TO_64).contains(&value) {
        Token::Uint(value as u64)
    } else {
        Token::F64(value)
    }
}

#[inline(always)]
pub fn signed(value: i64) -> Token<'static> {
    u64::try_from(value).map_or(Token::Negative(value), Token::Uint)
}

fn cdata_scalar(stack: Stack, at: c_int) -> Option<Token<'static>> {
    let (kind, contents) = cdata::get(stack, at)?;
    // SAFETY: each arm reads the type that the cdata has.
    Some(unsafe {
        match kind {
            Type::Uint64 => Token::Uint(*contents.cast()),
            Type::Uint32 => Token::Uint((*contents.cast::<u32>()).into()),
            Type::Uint16 => Token::Uint((*contents.cast::<u16>()).into()),
            Type::Uint8 => Token::Uint((*contents).into()),
            Type::Int64 => signed(*contents.cast()),
            Type::Int32 => signed((*contents.cast::<i32>()).into()),
            Type::Int16 => signed((*contents.cast::<i16>()).into()),
            Type::Int8 | Type::Char => signed((*contents.cast::<i8>()).into()),
            Type::Double => Token::F64(*contents.cast()),
            Type::Float => Token::F32(*contents.cast()),
            Type::Bool => Token::Bool(*contents != 0),
            Type::Pointer if *contents.cast::<usize>() == 0 => Token::Nil,
            _ => return None,
        }
    })
}

fn known_cdata<'a>(stack: Stack) -> Option<Value<'a>> {
    Some(Value::Extension(match cdata::get(stack, -1)?.0 {
        Type::Tuple => return tuple::bytes(stack, -1).map(Value::Tuple),
        Type::Decimal => Extension::Decimal(Cdata::read(stack, -1)?),
        Type::Uuid => Extension::Uuid(Cdata::read(stack, -1)?),
        Type::Datetime => Extension::Datetime(Cdata::read(stack, -1)?),
        Type::Interval => Extension::Interval(Cdata::read(stack, -1)?),
        Type::Error => Extension::Error,
        _ => return None,
    }))
}

fn inspect_further<'a>(stack: Stack, options: &Options) -> Outcome<Value<'a>> {
    stack.reserve(8)?;
    for _ in 0..SERIALIZE_CALLS_MAX {
        if let Some(value) = known_cdata(stack) {
            return Ok(value);
        }
        let (top, is_table) = (stack.top(), stack.kind(-1) == ffi::LUA_TTABLE);
        if !options.load_metatables || !push_serialize(stack) {
            let token = if is_table { shape(stack, options) } else { unsupported(stack, options) };
            return token.map(Value::Plain);
        }
        if stack.kind(-1) != ffi::LUA_TFUNCTION {
            let hint = stack.bytes(-1).filter(|_| is_table);
            stack.pop(1);
            return hinted_shape(stack, hint).map(Value::Plain);
        }
        stack.push_copy(top);
        stack.call(1, 1);
        let is_same_table = is_table && stack.address(-1) == stack.address(top);
        stack.replace(top);
        if is_same_table {
            return shape(stack, options).map(Value::Plain);
        }
        if let Some(token) = scalar(stack, -1, options) {
            return Ok(Value::Plain(token));
        }
    }
    Err("__serialize keeps returning values that have a __serialize".into())
}

/// Pushes the `__serialize` of the value on top, if it has one.
fn push_serialize(stack: Stack) -> bool {
    match stack.kind(-1) {
        ffi::LUA_TTABLE => stack.get_metafield(-1, c"__serialize"),
        LUA_TCDATA | ffi::LUA_TUSERDATA => {
            // These can only be asked by indexing, which raises if there is no such member.
            stack.push_registered(c"roundhouse.index");
            stack.push_copy(-2);
            stack.push_bytes("__serialize");
            let found = stack.try_call(2, 1) && stack.kind(-1) == ffi::LUA_TFUNCTION;
            stack.pop((!found).into());
            found
        }
        _ => false,
    }
}

/// Counts the keys of the table on top. Also gives the largest, if all are array indexes.
fn survey(stack: Stack) -> (u32, Option<u32>) {
    let (mut count, mut last) = (0, Some(0));
    stack.push_nil();
    while stack.next(-2) {
        stack.pop(1);
        count += 1;
        last = last.and_then(|last: u32| {
            let key =
                stack.number(-1).filter(|key| *key >= 1.0 && f64::from(*key as i32) == *key)?;
            Some(last.max(key as u32))
        });
    }
    (count, last)
}

fn shape(stack: Stack, options: &Options) -> Outcome<Token<'static>> {
    let (count, last) = survey(stack);
    let Some(last) = last else { return Ok(Token::Map(count)) };
    let too_sparse = options.sparse_ratio > 0
        && last > options.sparse_safe
        && u64::from(last) > u64::from(count) * u64::from(options.sparse_ratio);
    match (too_sparse, options.sparse_as_map) {
        (false, _) => Ok(Token::Array(last)),
        (true, true) => Ok(Token::Map(count)),
        (true, false) => Err("the array is too sparse".into()),
    }
}

fn hinted_shape(stack: Stack, hint: Option<&[u8]>) -> Outcome<Token<'static>> {
    match hint {
        Some(b"map" | b"mapping") => Ok(Token::Map(survey(stack).0)),
        Some(b"seq" | b"sequence" | b"array") => {
            Ok(Token::Array(survey(stack).1.unwrap_or_else(|| stack.len(-1) as u32)))
        }
        _ => {
            Err("__serialize must be a function, 'seq', 'sequence', 'array', 'map' or 'mapping'"
                .into())
        }
    }
}

#[cold]
fn unsupported<'a>(stack: Stack, options: &Options) -> Outcome<Token<'a>> {
    let is_number = stack.kind(-1) == ffi::LUA_TNUMBER;
    if stack.kind(-1) == ffi::LUA_TLIGHTUSERDATA && stack.address(-1) == 0 {
        Ok(Token::Nil)
    } else if options.use_tostring && !is_number {
        stringify(stack).map(Token::Str)
    } else if options.invalid_as_nil {
        Ok(Token::Nil)
    } else if is_number {
        Err("the number must be finite".into())
    } else {
        Err(format!("unsupported Lua type '{}'", stack.type_name(-1)).into())
    }
}

/// Replaces the tuple on top, whose bytes these are, with a table.
pub fn open_tuple(stack: Stack, bytes: &[u8]) -> Outcome<()> {
    crate::decode::decode(stack, &mut Reader::new(bytes), &Options::DEFAULT)?;
    stack.replace(-2);
    Ok(())
}

/// Replaces the value on top with what `tostring` makes of it.
pub fn stringify<'a>(stack: Stack) -> Outcome<&'a [u8]> {
    stack.push_registered(c"roundhouse.tostring");
    stack.insert(-2);
    stack.call(1, 1);
    stack.bytes(-1).ok_or_else(|| "__tostring must return a string".into())
}

/// Calls `visit` with each item of the table on top pushed in turn, and its position from 0.
#[inline]
pub fn each_item(stack: Stack, len: u32, mut visit: impl FnMut(u32) -> Outcome<()>) -> Outcome<()> {
    for position in 0..len {
        stack.get_item(-1, position as c_int + 1);
        visit(position)?;
        stack.pop(1);
    }
    Ok(())
}

/// As [`each_item`] for a map, whose keys are at even positions and values at odd ones.
#[inline]
pub fn each_key_and_value(
    stack: Stack,
    pairs: u32,
    mut visit: impl FnMut(u32) -> Outcome<()>,
) -> Outcome<()> {
    let mut seen = 0;
    stack.push_nil();
    while stack.next(-2) {
        stack.push_copy(-2);
        for position in [seen * 2, seen * 2 + 1] {
            visit(position)?;
            stack.pop(1);
        }
        seen += 1;
    }
    if seen == pairs { Ok(()) } else { Err("a table changed while it was encoded".into()) }
}
