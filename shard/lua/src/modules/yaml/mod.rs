//! YAML, through a port of the library that Tarantool uses, so that the layout is the same.

mod emit;
mod parse;

use roundhouse_formats::msgpack::Token;

pub(crate) use emit::one_line;

use super::text::parse_number;
use crate::state::Module;

pub const MODULE: Module = Module {
    name: c"yaml",
    source: "local native = ...
        return require('internal.serializer')(function(yaml, options)
            local function refuse(extra)
                if extra ~= nil then error('yaml takes options only through yaml.cfg', 3) end
            end
            function yaml.encode(value, extra) refuse(extra) return native.encode(options(), value) end
            function yaml.decode(text, extra) refuse(extra) return native.decode(text, options()) end
        end)",
    exports: |stack| stack.set_natives(&[(c"encode", emit::encode), (c"decode", parse::decode)]),
};

const BINARY_TAG: &str = "tag:yaml.org,2002:binary";

/// What a scalar without quotes or a tag means.
fn resolve(text: &str) -> Token<'_> {
    match text {
        "~" | "null" => Token::Nil,
        "true" | "yes" => Token::Bool(true),
        "false" | "no" => Token::Bool(false),
        _ => parse_number(text.as_bytes()).unwrap_or(Token::Str(text.as_bytes())),
    }
}
