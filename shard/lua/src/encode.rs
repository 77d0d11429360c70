//! Lua values to MessagePack.

use std::cell::RefCell;
use std::ffi::c_int;

use roundhouse_formats::msgpack::{Pack, Token};
use roundhouse_formats::scalar::UUID_EXTENSION;
use roundhouse_formats::{error_stack, refuse};

use crate::value::{self, Extension, Value};
use crate::{Options, Outcome, Stack, error};

/// The most that one value may be encoded to. Tables that share parts can stand for far more.
pub const OUTPUT_BYTES_MAX: usize = 1 << 30;
const SPARE_BYTES_MAX: usize = 1 << 20;

/// Beside one large buffer, small ones are kept for the fibers that wait for commits.
const SMALL_SPARES_MAX: usize = 512;
const SMALL_SPARE_BYTES_MAX: usize = 16 << 10;

thread_local!(static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) });

/// Lends an empty buffer. `work` may call this again, or switch fibers.
#[inline]
pub fn with_buffer<T>(work: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let mut buffer = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
    let result = work(&mut buffer);
    SPARES.with_borrow_mut(|spares| {
        let bytes_max = if spares.is_empty() { SPARE_BYTES_MAX } else { SMALL_SPARE_BYTES_MAX };
        if buffer.capacity() <= bytes_max && spares.len() <= SMALL_SPARES_MAX {
            buffer.clear();
            spares.push(buffer);
        }
    });
    result
}

/// Appends the value at `at`. It may call `__serialize`, which may raise or yield. After an `Err`,
/// `out` holds part of the value.
#[inline]
pub fn encode(stack: Stack, at: c_int, options: &Options, out: &mut Vec<u8>) -> Outcome<()> {
    if let Some(token) = value::scalar(stack, at, options) {
        pack_token(token, out);
        return Ok(());
    }
    let top = stack.top();
    stack.push_copy(at);
    let outcome = encode_top(stack, options, 0, out);
    stack.set_top(top);
    outcome
}

/// As [`encode`], for a value that must be a tuple or an array.
pub fn encode_tuple(stack: Stack, at: c_int, out: &mut Vec<u8>) -> Outcome<()> {
    let start = out.len();
    encode(stack, at, &Options::DEFAULT, out)?;
    if !matches!(out[start], 0x90..=0x9f | 0xdc | 0xdd) {
        refuse!(TUPLE_NOT_ARRAY, "A tuple or key must be an array");
    }
    Ok(())
}

/// Appends, as one array, the values from `first` to the top of the stack.
pub fn encode_rest(
    stack: Stack,
    first: c_int,
    options: &Options,
    out: &mut Vec<u8>,
) -> Outcome<()> {
    let top = stack.top();
    out.pack_array((top - first + 1).max(0) as u32);
    (first..=top).try_for_each(|at| encode(stack, at, options, out))
}

pub(crate) fn check_size(bytes: usize) -> Outcome<()> {
    if bytes > OUTPUT_BYTES_MAX {
        return Err(format!("the encoded value exceeds {OUTPUT_BYTES_MAX} bytes").into());
    }
    Ok(())
}

fn encode_top(stack: Stack, options: &Options, depth: u32, out: &mut Vec<u8>) -> Outcome<()> {
    check_size(out.len())?;
    match value::inspect(stack, options, depth)? {
        Value::Plain(token) => {
            pack_token(token, out);
            let inner = |_| encode_top(stack, options, depth + 1, out);
            match token {
                Token::Array(len) => value::each_item(stack, len, inner)?,
                Token::Map(pairs) => value::each_key_and_value(stack, pairs, inner)?,
                _ => {}
            }
        }
        Value::Tuple(bytes) => _ = out.pack_raw(bytes),
        Value::Extension(extension) => pack_extension(stack, extension, options, out),
    }
    Ok(())
}

#[inline(always)]
pub(crate) fn pack_token(token: Token, out: &mut Vec<u8>) {
    match token {
        Token::Nil => out.pack_raw(&[0xc0]),
        Token::Bool(value) => out.pack_raw(&[0xc2 + u8::from(value)]),
        Token::Uint(value) => out.pack_uint(value),
        Token::Negative(value) => out.pack_int(value),
        Token::F32(value) => out.pack_raw(&[0xca]).pack_raw(&value.to_be_bytes()),
        Token::F64(value) => out.pack_raw(&[0xcb]).pack_raw(&value.to_be_bytes()),
        Token::Str(bytes) | Token::Bin(bytes) => out.pack_str(bytes),
        Token::Ext(kind, payload) => out.pack_ext(kind, payload.len() as u32).pack_raw(payload),
        Token::Array(len) => out.pack_array(len),
        Token::Map(pairs) => out.pack_map(pairs),
    };
}

fn pack_extension(stack: Stack, extension: Extension, options: &Options, out: &mut Vec<u8>) {
    match extension {
        Extension::Decimal(value) => value.pack(out),
        Extension::Datetime(value) => value.pack(out),
        Extension::Interval(value) => value.pack(out),
        Extension::Uuid(value) => pack_token(Token::Ext(UUID_EXTENSION, value.as_bytes()), out),
        Extension::Error if options.error_as_extension => {
            let mut payload = Vec::new();
            error_stack::pack(&error::to_error(stack, -1), &mut payload);
            pack_token(Token::Ext(error_stack::EXTENSION, &payload), out);
        }
        Extension::Error => _ = out.pack_str(error::to_error(stack, -1).message()),
    }
}
