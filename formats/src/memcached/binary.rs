//! Requests of the binary protocol, and the header that its replies share.

use super::{Command, KEY_BYTES_MAX, Op, Parser, Style};

pub(super) const REQUEST_MAGIC: u8 = 0x80;
const REPLY_MAGIC: u8 = 0x81;
pub const HEADER_BYTES: usize = 24;
/// As the expiry time of an increment, it says that a missing counter is not to be made.
const DO_NOT_CREATE: u32 = u32::MAX;

/// Those that clients in this project send.
pub mod opcode {
    pub const GET: u8 = 0x00;
    pub const SET: u8 = 0x01;
    pub const DELETE: u8 = 0x04;
    pub const NOOP: u8 = 0x0a;
}

pub mod status {
    pub const OK: u16 = 0x00;
    pub const NOT_FOUND: u16 = 0x01;
    pub const EXISTS: u16 = 0x02;
    pub const TOO_LARGE: u16 = 0x03;
    pub const INVALID: u16 = 0x04;
    pub const NOT_STORED: u16 = 0x05;
    pub const NOT_NUMERIC: u16 = 0x06;
    pub const UNKNOWN_COMMAND: u16 = 0x81;
    pub const NO_MEMORY: u16 = 0x82;
    pub const INTERNAL_ERROR: u16 = 0x84;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub is_reply: bool,
    pub opcode: u8,
    pub key_bytes: u16,
    pub extras_bytes: u8,
    pub status: u16,
    /// The extras, the key and the value together.
    pub body_bytes: u32,
    pub opaque: u32,
    pub cas: u64,
}

#[inline(always)]
fn be<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the length was checked")
}

impl Header {
    #[inline(always)]
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Self {
        Self {
            is_reply: bytes[0] == REPLY_MAGIC,
            opcode: bytes[1],
            key_bytes: u16::from_be_bytes(be(bytes, 2)),
            extras_bytes: bytes[4],
            status: u16::from_be_bytes(be(bytes, 6)),
            body_bytes: u32::from_be_bytes(be(bytes, 8)),
            opaque: u32::from_be_bytes(be(bytes, 12)),
            cas: u64::from_be_bytes(be(bytes, 16)),
        }
    }

    /// Appends a whole packet, with the lengths of the parts given.
    #[inline(always)]
    pub fn encode(&self, [extras, key, value]: [&[u8]; 3], out: &mut Vec<u8>) {
        let (mut head, body_bytes) = ([0; HEADER_BYTES], extras.len() + key.len() + value.len());
        head[0] = if self.is_reply { REPLY_MAGIC } else { REQUEST_MAGIC };
        (head[1], head[4]) = (self.opcode, extras.len() as u8);
        head[2..4].copy_from_slice(&(key.len() as u16).to_be_bytes());
        head[6..8].copy_from_slice(&self.status.to_be_bytes());
        head[8..12].copy_from_slice(&(body_bytes as u32).to_be_bytes());
        head[12..16].copy_from_slice(&self.opaque.to_be_bytes());
        head[16..].copy_from_slice(&self.cas.to_be_bytes());
        out.reserve(HEADER_BYTES + body_bytes);
        out.extend_from_slice(&head);
        out.extend_from_slice(extras);
        out.extend_from_slice(key);
        out.extend_from_slice(value);
    }
}

#[inline(always)]
fn op_of(opcode: u8) -> Op {
    match opcode {
        0x00 | 0x09 | 0x0c | 0x0d => Op::Get,
        0x01 | 0x11 => Op::Set,
        0x02 | 0x12 => Op::Add,
        0x03 | 0x13 => Op::Replace,
        0x04 | 0x14 => Op::Delete,
        0x05 | 0x15 => Op::Increment,
        0x06 | 0x16 => Op::Decrement,
        0x07 | 0x17 => Op::Quit,
        0x08 | 0x18 => Op::Flush,
        0x0a => Op::Noop,
        0x0b => Op::Version,
        0x0e | 0x19 => Op::Append,
        0x0f | 0x1a => Op::Prepend,
        0x10 => Op::Stats,
        0x1c => Op::Touch,
        0x1d | 0x1e | 0x23 | 0x24 => Op::GetAndTouch,
        _ => Op::Unknown,
    }
}

/// Whether a packet has the parts that its operation takes.
#[inline(always)]
fn is_well_formed(op: Op, extras: usize, key: usize, value: usize) -> bool {
    let (wanted_extras, takes_value) = match op {
        Op::Set | Op::Add | Op::Replace => (8, true),
        Op::Append | Op::Prepend => (0, true),
        Op::Increment | Op::Decrement => (20, false),
        Op::Touch | Op::GetAndTouch => (4, false),
        Op::Flush if extras > 0 => (4, false),
        _ => (0, false),
    };
    extras == wanted_extras
        && (takes_value || value == 0)
        && key <= KEY_BYTES_MAX
        && (op == Op::Stats || op.has_item() == (key > 0))
}

impl Parser {
    #[inline(always)]
    pub(super) fn packet<'a>(&mut self, input: &mut &'a [u8]) -> Option<Command<'a>> {
        if *input.first()? != REQUEST_MAGIC {
            // Nothing says where the next packet starts.
            let style = Style { is_binary: true, is_quiet: true, ..Style::default() };
            *input = &[];
            return Some(Command::bare(Op::Quit, style));
        }
        let (head, rest) = input.split_first_chunk()?;
        let Header { opcode, opaque, cas, key_bytes, extras_bytes, body_bytes, .. } =
            Header::decode(head);
        let style = Style {
            is_binary: true,
            is_quiet: matches!(opcode, 0x09 | 0x0d | 0x11..=0x1a | 0x1e | 0x24),
            is_verbose: matches!(opcode, 0x0c | 0x0d | 0x23 | 0x24),
            opcode,
            opaque,
        };
        let (op, body_bytes) = (op_of(opcode), body_bytes as usize);
        let (key_at, value_at) = (extras_bytes.into(), extras_bytes as usize + key_bytes as usize);
        let Some(value_bytes) = body_bytes.checked_sub(value_at).filter(|&value_bytes| {
            op != Op::Unknown && is_well_formed(op, key_at, key_bytes.into(), value_bytes)
        }) else {
            (*input, self.unwanted_bytes) = (rest, body_bytes);
            return Some(match op {
                Op::Unknown => Command::bare(op, style),
                _ => Command::invalid(style, "Invalid arguments"),
            });
        };
        let is_too_large = value_bytes > self.value_bytes_max;
        let body;
        (body, *input) = rest.split_at_checked(if is_too_large { value_at } else { body_bytes })?;
        let (key, value) = (&body[key_at..value_at], &body[value_at..]);
        let mut command = Command { op, style, key, value, cas, ..Command::default() };
        if is_too_large {
            self.unwanted_bytes = value_bytes;
            return Some(command.too_large());
        }
        if key_at > 0 {
            command.exptime = u32::from_be_bytes(be(body, key_at - 4)).into();
        }
        match op {
            Op::Set | Op::Add | Op::Replace => {
                command.flags = u32::from_be_bytes(be(body, 0));
                command.op = if cas == 0 { op } else { Op::Cas };
            }
            Op::Increment | Op::Decrement => {
                command.delta = u64::from_be_bytes(be(body, 0));
                let creates = command.exptime != i64::from(DO_NOT_CREATE);
                command.initial = creates.then(|| u64::from_be_bytes(be(body, 8)));
            }
            Op::Get | Op::Touch | Op::GetAndTouch => command.cas = 0,
            _ => {}
        }
        Some(command)
    }
}
