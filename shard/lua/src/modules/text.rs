//! Numbers as text, the additions to `string`, and `utf8`.

use std::cmp::Ordering;
use std::ffi::c_int;

use roundhouse_formats::msgpack::Token;

use crate::decode::push_scalar;
use crate::state::Module;
use crate::{Options, Outcome, Stack, value};

pub const STRING: Module = Module {
    name: c"internal.string",
    source: include_str!("string.lua"),
    exports: |stack| {
        stack.set_natives(&[(c"hex", hex), (c"fromhex", from_hex), (c"tonumber64", to_number64)]);
    },
};

pub const UTF8: Module = Module {
    name: c"utf8",
    source: "return ...",
    exports: |stack| {
        stack.set_natives(&[
            (c"len", len),
            (c"sub", sub),
            (c"next", next),
            (c"char", from_codes),
            (c"upper", |stack| stack.return_bytes(utf8_argument(stack, 1)?.to_uppercase())),
            (c"lower", |stack| stack.return_bytes(utf8_argument(stack, 1)?.to_lowercase())),
            (c"isalpha", |stack| classify(stack, char::is_alphabetic)),
            (c"isdigit", |stack| classify(stack, char::is_numeric)),
            (c"islower", |stack| classify(stack, char::is_lowercase)),
            (c"isupper", |stack| classify(stack, char::is_uppercase)),
            (c"casecmp", |stack| compare(stack, |_, _| Ordering::Equal)),
            // Small letters come before capitals.
            (c"cmp", |stack| compare(stack, |a, b| b.cmp(a))),
        ]);
    },
};

/// As C's `%.*g`, which is how Lua shows numbers.
pub fn float_text(value: f64, digits: u32) -> Vec<u8> {
    let mut text = vec![0; 32];
    let digits = digits.min(17) as c_int;
    // SAFETY: the size is the buffer's, and the arguments match the format.
    let len = unsafe {
        nix::libc::snprintf(text.as_mut_ptr().cast(), text.len(), c"%.*g".as_ptr(), digits, value)
    };
    text.truncate(len as usize);
    text
}

/// An integer if the text is one that fits 64 bits, and otherwise a float.
pub fn parse_number(text: &[u8]) -> Option<Token<'static>> {
    let text = str::from_utf8(text).ok()?;
    parse_integer(text, None).or_else(|| text.parse().ok().map(Token::F64))
}

/// With no base, `0x` means 16.
fn parse_integer(text: &str, base: Option<u32>) -> Option<Token<'static>> {
    let (negative, digits) = text.strip_prefix('-').map_or((false, text), |digits| (true, digits));
    let (digits, base) = match (digits.split_at_checked(2), base) {
        (Some(("0x" | "0X", rest)), None | Some(16)) => (rest, 16),
        (Some(("0b" | "0B", rest)), Some(2)) => (rest, 2),
        _ => (digits, base.unwrap_or(10)),
    };
    let size = u64::from_str_radix(digits, base).ok()?;
    if negative {
        0i64.checked_sub_unsigned(size).map(value::signed)
    } else {
        Some(Token::Uint(size))
    }
}

fn to_number64(stack: Stack) -> Outcome {
    let Some(text) = stack.text(1) else {
        let number = value::scalar(stack, 1, &Options::DEFAULT);
        if !matches!(
            number,
            Some(Token::Uint(_) | Token::Negative(_) | Token::F32(_) | Token::F64(_))
        ) {
            return Err(stack.wrong_argument(1, "a string or a number"));
        }
        stack.set_top(1);
        return Ok(1);
    };
    let text = text.trim().to_ascii_lowercase();
    let base = match stack.number(2) {
        Some(base @ 2.0..=36.0) => Some(base as u32),
        Some(_) => return Err("the base must be from 2 to 36".into()),
        None => text.trim_start_matches('-').starts_with("0b").then_some(2),
    };
    let suffixes = ["ull", "llu", "ll"].into_iter().filter(|_| base.is_none_or(|base| base <= 16));
    let suffix = suffixes.into_iter().find(|suffix| text.ends_with(suffix)).unwrap_or("");
    match parse_integer(&text[..text.len() - suffix.len()], base) {
        Some(Token::Negative(value)) if suffix.len() == 3 => {
            crate::decode::push_uint(stack, value as u64)
        }
        Some(token) => push_scalar(stack, token, &Options::DEFAULT)?,
        None => stack.push_nil(),
    }
    Ok(1)
}

fn hex(stack: Stack) -> Outcome {
    let nibbles = stack.bytes_argument(1)?.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    stack.return_bytes(Vec::from_iter(nibbles.map(|nibble| b"0123456789abcdef"[nibble as usize])))
}

fn from_hex(stack: Stack) -> Outcome {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let pairs = stack.bytes_argument(1)?.chunks(2);
    let bytes: Option<Vec<u8>> =
        pairs.map(|pair| Some((digit(&pair[0])? << 4 | digit(pair.get(1)?)?) as u8)).collect();
    stack.return_bytes(bytes.ok_or("the string must be pairs of hexadecimal digits")?)
}

fn utf8_argument<'a>(stack: Stack, at: c_int) -> Outcome<&'a str> {
    str::from_utf8(stack.bytes_argument(at)?)
        .map_err(|_| format!("argument {at} is not UTF-8").into())
}

/// An argument that counts from 1, or back from the end if it is negative.
fn position(stack: Stack, at: c_int, default: i64, len: usize) -> i64 {
    let position = stack.number(at).map_or(default, |number| number as i64);
    if position < 0 { (len as i64 + 1 + position).max(0) } else { position }
}

/// The character that `bytes` start with.
fn first_symbol(bytes: &[u8]) -> Option<char> {
    bytes[..bytes.len().min(4)].utf8_chunks().next()?.valid().chars().next()
}

/// Counts the characters that start between two byte positions. Gives nil and the position of a
/// byte that is not UTF-8.
fn len(stack: Stack) -> Outcome {
    let bytes = stack.bytes_argument(1)?;
    let (first, last) = (position(stack, 2, 1, bytes.len()), position(stack, 3, -1, bytes.len()));
    if first > bytes.len() as i64 + 1 || last > bytes.len() as i64 {
        stack.push_nil();
        stack.push_bytes("the position is outside the string");
        return Ok(2);
    }
    let (mut at, mut count) = (first.max(1) as usize - 1, 0u32);
    while at < last as usize {
        let Some(symbol) = first_symbol(&bytes[at..]) else {
            stack.push_nil();
            stack.push_number(at as f64 + 1.0);
            return Ok(2);
        };
        (at, count) = (at + symbol.len_utf8(), count + 1);
    }
    stack.return_number(count)
}

fn sub(stack: Stack) -> Outcome {
    let text = utf8_argument(stack, 1)?;
    let count = text.chars().count();
    let skipped = position(stack, 2, 1, count).max(1) as usize - 1;
    let symbols = text.chars().take(position(stack, 3, -1, count) as usize).skip(skipped);
    stack.return_bytes(String::from_iter(symbols))
}

fn next(stack: Stack) -> Outcome {
    let bytes = stack.bytes_argument(1)?;
    let at = position(stack, 2, 1, bytes.len()).max(1) as usize;
    let Some(symbol) = bytes.get(at - 1..).and_then(first_symbol) else { return Ok(0) };
    stack.push_number((at + symbol.len_utf8()) as f64);
    stack.push_number(u32::from(symbol).into());
    Ok(2)
}

fn code_argument(stack: Stack, at: c_int) -> Outcome<char> {
    char::from_u32(stack.number_argument(at)? as u32)
        .ok_or_else(|| format!("argument {at} is not a code point").into())
}

fn from_codes(stack: Stack) -> Outcome {
    let text: Outcome<String> = (1..=stack.top()).map(|at| code_argument(stack, at)).collect();
    stack.return_bytes(text?)
}

fn classify(stack: Stack, test: fn(char) -> bool) -> Outcome {
    let symbol = stack
        .bytes(1)
        .map_or_else(|| code_argument(stack, 1).map(Some), |text| Ok(first_symbol(text)))?;
    stack.push_bool(symbol.is_some_and(test));
    Ok(1)
}

fn compare(stack: Stack, break_tie: fn(&str, &str) -> Ordering) -> Outcome {
    let (a, b) = (utf8_argument(stack, 1)?, utf8_argument(stack, 2)?);
    stack.return_number(a.to_lowercase().cmp(&b.to_lowercase()).then(break_tie(a, b)) as i8)
}
