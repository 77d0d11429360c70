use std::collections::BTreeSet;
use std::ffi::c_int;

use base64::prelude::{BASE64_STANDARD, Engine};
use libyaml_safer::{Emitter, Encoding, Event, EventData};
use libyaml_safer::{MappingStyle, ScalarStyle, SequenceStyle};
use mlua::ffi;
use roundhouse_formats::msgpack::Token;

use super::{BINARY_TAG, resolve};
use crate::encode::check_size;
use crate::modules::json::write_bare;
use crate::value::{self, Value};
use crate::{Options, Outcome, Stack};

pub fn encode(stack: Stack) -> Outcome {
    stack.return_bytes(render(stack, &Options::argument(stack, 1), false)?)
}

/// The value on top with no document markers and no folding, as `tostring` shows a tuple.
pub fn one_line(stack: Stack) -> Outcome {
    stack.return_bytes(render(stack, &Options::DEFAULT, true)?.trim_ascii_end())
}

fn render(stack: Stack, options: &Options, is_bare: bool) -> Outcome<Vec<u8>> {
    stack.push_table(0, 0);
    stack.insert(-2);
    let seen = stack.top() - 1;
    let mut walk = Walk { stack, options, seen, nodes: Vec::new(), text_bytes: 0 };
    walk.visit(0, false)?;

    let mut text = Vec::new();
    let mut emitter = Emitter::new();
    emitter.set_output_string(&mut text);
    emitter.set_unicode(true);
    emitter.set_width(if is_bare { -1 } else { 80 });
    [Event::stream_start(Encoding::Utf8), Event::document_start(None, &[], is_bare)]
        .into_iter()
        .chain(with_anchors(walk.nodes))
        .chain([Event::document_end(is_bare), Event::stream_end()])
        .try_for_each(|event| emitter.emit(event))
        .map_err(|error| format!("cannot write YAML: {error}"))?;
    drop(emitter);
    Ok(text)
}

enum Node {
    Event(Event),
    /// A table that is met again, by the position of the node that opens it.
    Repeat(usize),
}

/// Numbers the tables that are repeated, in the order that they appear.
fn with_anchors(nodes: Vec<Node>) -> impl Iterator<Item = Event> {
    let repeated: BTreeSet<usize> = nodes
        .iter()
        .filter_map(|node| if let Node::Repeat(at) = node { Some(*at) } else { None })
        .collect();
    let repeated = Vec::from_iter(repeated);
    let name = move |at| repeated.binary_search(&at).ok().map(|number| number.to_string());
    nodes.into_iter().enumerate().map(move |(at, node)| match node {
        Node::Repeat(first) => Event::alias(&name(first).expect("it is repeated")),
        Node::Event(mut event) => {
            if let EventData::SequenceStart { anchor, .. }
            | EventData::MappingStart { anchor, .. } = &mut event.data
            {
                *anchor = name(at);
            }
            event
        }
    })
}

struct Walk<'a> {
    stack: Stack,
    options: &'a Options,
    /// The index of a Lua table from each table met so far to the position of its node.
    seen: c_int,
    nodes: Vec<Node>,
    text_bytes: usize,
}

impl Walk<'_> {
    fn add(&mut self, event: Event) {
        self.nodes.push(Node::Event(event));
    }

    fn visit(&mut self, depth: u32, in_flow: bool) -> Outcome<()> {
        let stack = self.stack;
        check_size(self.text_bytes + self.nodes.len() * size_of::<Node>())?;
        stack.reserve(4)?;
        stack.push_copy(-1);
        stack.raw_get(self.seen);
        let first = stack.number(-1);
        stack.pop(1);
        if let Some(first) = first {
            self.nodes.push(Node::Repeat(first as usize));
            return Ok(());
        }
        // The copy is what `__serialize` replaces; the original is what may come again.
        stack.push_copy(-1);
        match value::inspect(stack, self.options, depth)? {
            Value::Plain(token @ (Token::Array(_) | Token::Map(_))) => {
                if stack.kind(-2) == ffi::LUA_TTABLE {
                    stack.push_copy(-2);
                    stack.push_number(self.nodes.len() as f64);
                    stack.raw_set(self.seen);
                }
                self.table(token, depth, in_flow || self.wants_flow())?;
            }
            Value::Plain(Token::Str(bytes)) => self.string(bytes, in_flow),
            Value::Plain(token) => {
                let mut text = Vec::new();
                write_bare(token, self.options, &mut text);
                self.scalar(None, &String::from_utf8_lossy(&text), ScalarStyle::Plain);
            }
            Value::Tuple(bytes) => {
                value::open_tuple(stack, bytes)?;
                self.visit(depth, in_flow)?;
            }
            Value::Extension(_) => {
                let text = String::from_utf8_lossy(value::stringify(stack)?);
                self.scalar(None, &text, ScalarStyle::Any);
            }
        }
        stack.pop(1);
        Ok(())
    }

    fn wants_flow(&self) -> bool {
        self.options.load_metatables && self.stack.get_metafield(-1, c"__serialize") && {
            let is_short = matches!(self.stack.bytes(-1), Some(b"seq" | b"map"));
            self.stack.pop(1);
            is_short
        }
    }

    fn table(&mut self, token: Token, depth: u32, flow: bool) -> Outcome<()> {
        if let Token::Array(len) = token {
            let style = if flow { SequenceStyle::Flow } else { SequenceStyle::Block };
            self.add(Event::sequence_start(None, None, true, style));
            value::each_item(self.stack, len, |_| self.visit(depth + 1, flow))?;
            self.add(Event::sequence_end());
        } else if let Token::Map(pairs) = token {
            let style = if flow { MappingStyle::Flow } else { MappingStyle::Block };
            self.add(Event::mapping_start(None, None, true, style));
            value::each_key_and_value(self.stack, pairs, |_| self.visit(depth + 1, flow))?;
            self.add(Event::mapping_end());
        }
        Ok(())
    }

    fn string(&mut self, bytes: &[u8], in_flow: bool) {
        let Ok(text) = str::from_utf8(bytes) else {
            let encoded = BASE64_STANDARD.encode(bytes);
            return self.scalar(Some(BINARY_TAG), &encoded, ScalarStyle::Any);
        };
        let style = if in_flow || text.is_empty() || resolve(text) != Token::Str(bytes) {
            ScalarStyle::SingleQuoted
        } else if text.contains("\n\n") {
            ScalarStyle::Literal
        } else {
            ScalarStyle::Any
        };
        self.scalar(None, text, style);
    }

    fn scalar(&mut self, tag: Option<&str>, text: &str, style: ScalarStyle) {
        self.text_bytes += text.len();
        self.add(Event::scalar(None, tag, text, tag.is_none(), tag.is_none(), style));
    }
}
