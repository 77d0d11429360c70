//! JSON. It is written by hand because programs pass what JSON libraries refuse: `nan`, `inf` and
//! strings that are not UTF-8.

mod parse;

use std::io::Write;

use roundhouse_formats::msgpack::Token;

use super::text::float_text;
use crate::encode::{check_size, with_buffer};
use crate::state::Module;
use crate::value::{self, Value};
use crate::{Options, Outcome, Stack};

pub const MODULE: Module = Module {
    name: c"json",
    source: "local native = ...
        return require('internal.serializer')(function(json, options)
            function json.encode(value, changes) return native.encode(options(changes), value) end
            function json.decode(text, changes) return native.decode(text, options(changes)) end
        end)",
    exports: |stack| stack.set_natives(&[(c"encode", encode), (c"decode", parse::decode)]),
};

fn encode(stack: Stack) -> Outcome {
    with_buffer(|out| {
        write_top(stack, &Options::argument(stack, 1), 0, out)?;
        stack.return_bytes(out)
    })
}

fn write_top(stack: Stack, options: &Options, depth: u32, out: &mut Vec<u8>) -> Outcome<()> {
    check_size(out.len())?;
    match value::inspect(stack, options, depth)? {
        Value::Plain(Token::Array(len)) => {
            out.push(b'[');
            value::each_item(stack, len, |position| {
                out.extend((position > 0).then_some(b','));
                write_top(stack, options, depth + 1, out)
            })?;
            out.push(b']');
        }
        Value::Plain(Token::Map(pairs)) => {
            out.push(b'{');
            value::each_key_and_value(stack, pairs, |position| {
                if position % 2 == 1 {
                    out.push(b':');
                    return write_top(stack, options, depth + 1, out);
                }
                out.extend((position > 0).then_some(b','));
                write_key(value::inspect(stack, options, depth + 1)?, out)
            })?;
            out.push(b'}');
        }
        Value::Plain(Token::Str(text)) => write_string(text, out),
        Value::Plain(token) => write_bare(token, options, out),
        Value::Tuple(bytes) => {
            value::open_tuple(stack, bytes)?;
            write_top(stack, options, depth, out)?;
        }
        Value::Extension(_) => write_string(value::stringify(stack)?, out),
    }
    Ok(())
}

fn write_key(key: Value, out: &mut Vec<u8>) -> Outcome<()> {
    match key {
        Value::Plain(Token::Str(text)) => write_string(text, out),
        Value::Plain(token @ (Token::Uint(_) | Token::Negative(_))) => {
            out.push(b'"');
            write_bare(token, &Options::DEFAULT, out);
            out.push(b'"');
        }
        _ => return Err("a key in JSON must be a string or an integer".into()),
    }
    Ok(())
}

/// Writes a number, a boolean or null, which YAML spells the same way.
pub(super) fn write_bare(token: Token, options: &Options, out: &mut Vec<u8>) {
    match token {
        Token::Bool(value) => write!(out, "{value}"),
        Token::Uint(value) => write!(out, "{value}"),
        Token::Negative(value) => write!(out, "{value}"),
        Token::F32(value) => out.write_all(&float_text(value.into(), options.number_precision)),
        Token::F64(value) => out.write_all(&float_text(value, options.number_precision)),
        _ => out.write_all(b"null"),
    }
    .expect("writing to a Vec cannot fail");
}

/// Each byte that has a short escape, and the letter after its backslash.
const ESCAPES: [(u8, u8); 8] = [
    (b'"', b'"'),
    (b'\\', b'\\'),
    (b'/', b'/'),
    (8, b'b'),
    (12, b'f'),
    (b'\n', b'n'),
    (b'\r', b'r'),
    (b'\t', b't'),
];

fn write_string(mut text: &[u8], out: &mut Vec<u8>) {
    out.push(b'"');
    while let Some(at) = text.iter().position(|c| matches!(c, ..32 | b'"' | b'\\' | b'/' | 127)) {
        out.extend_from_slice(&text[..at]);
        match ESCAPES.iter().find(|(byte, _)| *byte == text[at]) {
            Some((_, letter)) => out.extend([b'\\', *letter]),
            None => out.extend(format!("\\u{:04x}", text[at]).bytes()),
        }
        text = &text[at + 1..];
    }
    out.extend_from_slice(text);
    out.push(b'"');
}
