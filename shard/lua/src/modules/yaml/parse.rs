use std::ffi::c_int;

use libyaml_safer::{EventData, Parser, ScalarStyle};
use roundhouse_formats::msgpack::Token;

use super::resolve;
use crate::decode::{open_table, push_scalar};
use crate::modules::digest::decode_base64;
use crate::{Options, Outcome, Stack};

/// The index of a Lua table from anchors to their values.
const ANCHORS: c_int = 3;

/// Returns a value for each document.
pub fn decode(stack: Stack) -> Outcome {
    let mut parser = Parser::new();
    parser.set_input(stack.bytes_argument(1)?);
    stack.push_table(0, 0);
    let mut loader = Loader { stack, options: Options::argument(stack, 2), parser };
    while loader.value(0)? {
        stack.reserve(8)?;
    }
    Ok(stack.top() - ANCHORS)
}

struct Loader<'a> {
    stack: Stack,
    options: Options,
    parser: Parser<&'a [u8]>,
}

impl Loader<'_> {
    /// Pushes the next value, or returns `false` at the end of a table or of the input.
    fn value(&mut self, depth: u32) -> Outcome<bool> {
        let stack = self.stack;
        match self.next_event()? {
            EventData::Scalar { anchor, tag, value, style, .. } => {
                self.scalar(tag.as_deref(), &value, style)?;
                self.remember(anchor);
            }
            EventData::Alias { anchor } => {
                stack.push_bytes(&anchor);
                stack.raw_get(ANCHORS);
                if stack.is_nil(-1) {
                    return Err(format!("invalid YAML: there is no anchor '{anchor}'").into());
                }
            }
            EventData::SequenceStart { anchor, .. } => {
                open_table(stack, false, 0, &self.options, depth)?;
                self.remember(anchor);
                let mut count = 0;
                while self.value(depth + 1)? {
                    count += 1;
                    stack.set_item(-2, count);
                }
            }
            EventData::MappingStart { anchor, .. } => {
                open_table(stack, true, 0, &self.options, depth)?;
                self.remember(anchor);
                while self.value(depth + 1)? && self.value(depth + 1)? {
                    stack.raw_set(-3);
                }
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn next_event(&mut self) -> Outcome<EventData> {
        loop {
            match self.parser.parse().map_err(|error| format!("invalid YAML: {error}"))?.data {
                EventData::StreamStart { .. }
                | EventData::DocumentStart { .. }
                | EventData::DocumentEnd { .. } => {}
                event => return Ok(event),
            }
        }
    }

    fn scalar(&self, tag: Option<&str>, text: &str, style: ScalarStyle) -> Outcome<()> {
        let binary;
        let token = match tag.and_then(|tag| tag.strip_prefix("tag:yaml.org,2002:")) {
            Some("binary") => {
                binary = decode_base64(text.as_bytes());
                Token::Str(&binary)
            }
            Some("int" | "float" | "bool" | "null") => resolve(text),
            None if style == ScalarStyle::Plain => resolve(text),
            _ => Token::Str(text.as_bytes()),
        };
        push_scalar(self.stack, token, &self.options)
    }

    fn remember(&self, anchor: Option<String>) {
        if let Some(anchor) = anchor {
            self.stack.push_bytes(anchor);
            self.stack.push_copy(-2);
            self.stack.raw_set(ANCHORS);
        }
    }
}
