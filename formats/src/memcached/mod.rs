//! memcached's text and binary protocols. Both are read into one kind of [`Command`], which knows
//! how its answer is to be spelt.

mod answer;
mod binary;
mod frame;
pub mod item;
mod text;

pub use answer::Answer;
pub use binary::{HEADER_BYTES, Header, opcode, status};
pub use frame::Frame;

pub const KEY_BYTES_MAX: usize = 250;
/// What clients are told. It has `gat`, and is from before the meta commands, which are not served.
pub const VERSION: &str = "1.5.22";

/// Those up to `Discard` concern one item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Op {
    Get,
    GetAndTouch,
    Touch,
    Set,
    Add,
    Replace,
    Append,
    Prepend,
    Cas,
    Delete,
    Increment,
    Decrement,
    /// A `set` whose value is too large. The old value goes, so that no one takes it for the new.
    Discard,
    Flush,
    Stats,
    Quit,
    Version,
    /// It asks only for the answer that means success.
    #[default]
    Noop,
    /// The end of a text retrieval's keys.
    End,
    Unknown,
    TooLarge,
    /// Its value says what is wrong with it.
    Invalid,
}

impl Op {
    #[rustfmt::skip]
    pub const ALL: [Self; Self::Invalid as usize + 1] = [
        Self::Get, Self::GetAndTouch, Self::Touch, Self::Set, Self::Add, Self::Replace,
        Self::Append, Self::Prepend, Self::Cas, Self::Delete, Self::Increment, Self::Decrement,
        Self::Discard, Self::Flush, Self::Stats, Self::Quit, Self::Version, Self::Noop, Self::End,
        Self::Unknown, Self::TooLarge, Self::Invalid,
    ];

    #[inline]
    pub fn has_item(self) -> bool {
        self as u8 <= Self::Discard as u8
    }
}

/// How a client wants to be answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Style {
    pub is_binary: bool,
    /// `noreply`, or a quiet opcode.
    pub is_quiet: bool,
    /// A text retrieval adds the CAS value, and a binary one the key.
    pub is_verbose: bool,
    pub opcode: u8,
    pub opaque: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Command<'a> {
    pub op: Op,
    pub style: Style,
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub flags: u32,
    /// As the client gave it: see [`item::deadline_ms`].
    pub exptime: i64,
    /// What the item's CAS value must be. But for [`Op::Cas`], 0 takes any.
    pub cas: u64,
    pub delta: u64,
    /// What a missing counter starts at.
    pub initial: Option<u64>,
}

impl Command<'_> {
    fn bare(op: Op, style: Style) -> Self {
        Self { op, style, ..Self::default() }
    }

    fn invalid(style: Style, cause: &'static str) -> Self {
        Self { value: cause.as_bytes(), ..Self::bare(Op::Invalid, style) }
    }

    /// What becomes of a storage command whose value is over the limit.
    fn too_large(self) -> Self {
        Self { op: if self.op == Op::Set { Op::Discard } else { Op::TooLarge }, ..self }
    }
}

#[derive(Clone, Copy, Debug, Default)]
enum Expecting {
    /// The first byte says which protocol the connection speaks.
    #[default]
    First,
    Packet,
    /// This much input is known to hold no line's end.
    Line(usize),
    /// More keys of a retrieval, whose whole line is in the input.
    Keys(Command<'static>),
    EndOfLine,
}

/// Reads one connection's commands. It refuses what is malformed by yielding a command that says
/// so, and goes on after it.
#[derive(Clone, Debug)]
pub struct Parser {
    value_bytes_max: usize,
    expecting: Expecting,
    /// What is still to come of a refused value.
    unwanted_bytes: usize,
}

impl Parser {
    pub fn new(value_bytes_max: usize) -> Self {
        Self { value_bytes_max, expecting: Expecting::First, unwanted_bytes: 0 }
    }

    /// Takes the next command from the start of `input`. `None` asks for more bytes, to follow
    /// those that it has left.
    #[inline(always)]
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Option<Command<'a>> {
        if self.unwanted_bytes > 0 {
            let skipped = self.unwanted_bytes.min(input.len());
            (*input, self.unwanted_bytes) = (&input[skipped..], self.unwanted_bytes - skipped);
        }
        if let Expecting::First = self.expecting {
            let is_binary = *input.first()? == binary::REQUEST_MAGIC;
            self.expecting = if is_binary { Expecting::Packet } else { Expecting::Line(0) };
        }
        match self.expecting {
            Expecting::Packet => self.packet(input),
            _ => self.text(input),
        }
    }
}
