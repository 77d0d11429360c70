//! Gets and sets in the protocols of caches, and in Tarantool's of 2011. An item's value is the
//! bytes of the tuple that its key would have.

use anyhow::{Result, bail, ensure};
use roundhouse_formats::legacy::{self, Fields};
use roundhouse_formats::memcached::{HEADER_BYTES, Header, opcode, status};

use super::requests::{Answer, Dialect, Operation, Request, Tag};
use super::tuples::{KEY_MIN, Tuples};
use crate::table::{Table, TableSpec};

/// A key ends with its number in this many hexadecimal digits.
pub const KEY_BYTES_MIN: usize = 8;

/// Which of a cache's keys a table stands for, and when those expire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Lifetime {
    #[default]
    Unlimited,
    /// All keys, for longer than any run.
    Long,
    /// The same for three keys in four.
    Lasting,
    /// The fourth, each until one of so many seconds from a Unix time.
    Doomed { from: u32, seconds: u32 },
}

/// What all the dialects share.
pub struct Items {
    values: Tuples,
    prefix: Vec<u8>,
    lifetime: Lifetime,
}

impl Items {
    pub fn new(spec: &TableSpec) -> Self {
        let prefix = b"session:".iter().copied().cycle().take(spec.key_bytes - KEY_BYTES_MIN);
        let values = Tuples::of_size(spec.tuple_bytes);
        Self { values, prefix: prefix.collect(), lifetime: spec.lifetime }
    }

    #[inline(always)]
    fn number(&self, key: u32) -> u32 {
        let at = key - KEY_MIN;
        match self.lifetime {
            Lifetime::Unlimited | Lifetime::Long => key,
            Lifetime::Lasting => key + at / 3 + 1,
            Lifetime::Doomed { .. } => KEY_MIN + 4 * at,
        }
    }

    #[inline(always)]
    fn exptime(&self, key: u32) -> u32 {
        match self.lifetime {
            Lifetime::Unlimited => 0,
            Lifetime::Long | Lifetime::Lasting => 24 * 3600,
            Lifetime::Doomed { from, seconds } => {
                from + (key.wrapping_mul(0x9e37_79b9) >> 8) % seconds
            }
        }
    }

    fn key_bytes(&self) -> usize {
        self.prefix.len() + KEY_BYTES_MIN
    }

    fn value_bytes(&self) -> usize {
        self.values.blank().len()
    }

    #[inline(always)]
    fn push_key(&self, key: u32, out: &mut Vec<u8>) {
        let number = self.number(key);
        let digit = |at: usize| b"0123456789abcdef"[(number >> (28 - 4 * at)) as usize & 15];
        out.extend_from_slice(&self.prefix);
        out.extend_from_slice(&std::array::from_fn::<_, KEY_BYTES_MIN, _>(digit));
    }

    #[inline(always)]
    fn push_value(&self, request: Request, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend_from_slice(self.values.blank());
        self.values.fill(&mut out[start..], self.number(request.key), request.version);
    }

    /// `content` is the value that was read, or what a write was answered with.
    #[inline(always)]
    fn check(&self, request: Request, content: &[u8], stored: &[u8]) -> Result<()> {
        let is_right = match request.operation {
            Operation::Select => self.values.matches(content, self.number(request.key), None),
            _ => content == stored,
        };
        ensure!(is_right, "{request:?} was answered with {}", shown(content));
        Ok(())
    }
}

fn shown(bytes: &[u8]) -> impl std::fmt::Display {
    bytes[..bytes.len().min(200)].escape_ascii()
}

/// memcached's binary protocol.
pub struct Binary(pub Items);

impl Dialect for Binary {
    const TAG: Tag = Tag::Slot;

    #[inline(always)]
    fn append(&self, request: Request, sync: u64, out: &mut Vec<u8>) {
        let (items, writes, start) = (&self.0, request.operation != Operation::Select, out.len());
        let opcode = if writes { opcode::SET } else { opcode::GET };
        let extras = u64::from(items.exptime(request.key)).to_be_bytes();
        let header = Header { opcode, opaque: sync as u32, ..Header::default() };
        header.encode([if writes { &extras } else { &[] }, &[], &[]], out);
        items.push_key(request.key, out);
        if writes {
            items.push_value(request, out);
        }
        let body_bytes = (out.len() - start - HEADER_BYTES) as u32;
        out[start + 3] = items.key_bytes() as u8;
        out[start + 8..start + 12].copy_from_slice(&body_bytes.to_be_bytes());
    }

    #[inline(always)]
    fn split_answer<'a>(&self, input: &'a [u8]) -> Result<Option<(Answer<'a>, &'a [u8])>> {
        let Some((head, rest)) = input.split_first_chunk() else { return Ok(None) };
        let header = Header::decode(head);
        let Some((body, rest)) = rest.split_at_checked(header.body_bytes as usize) else {
            return Ok(None);
        };
        match body.get(header.extras_bytes.into()..) {
            Some(content) if header.is_reply && header.status == status::OK => {
                Ok(Some((Answer { sync: header.opaque.into(), content }, rest)))
            }
            _ => bail!("the server answered with status {}: {}", header.status, shown(body)),
        }
    }

    #[inline(always)]
    fn check(&self, request: Request, content: &[u8]) -> Result<()> {
        self.0.check(request, content, b"")
    }
}

/// Splits off a line or, if it starts with `marker`, the value that follows it and then `end`.
#[inline(always)]
fn split_lines<'a>(
    items: &Items,
    input: &'a [u8],
    marker: u8,
    end: &[u8],
) -> Result<Option<(Answer<'a>, &'a [u8])>> {
    let Some(line_end) = memchr::memchr(b'\n', input) else { return Ok(None) };
    let (line, rest) = input.split_at(line_end + 1);
    if line[0] != marker || line == b"$-1\r\n" {
        return Ok(Some((Answer { sync: 0, content: line }, rest)));
    }
    let Some((block, rest)) = rest.split_at_checked(items.value_bytes() + end.len()) else {
        return Ok(None);
    };
    let Some(content) = block.strip_suffix(end) else { bail!("a wrong reply: {}", shown(input)) };
    Ok(Some((Answer { sync: 0, content }, rest)))
}

/// memcached's text protocol.
pub struct Text {
    items: Items,
    /// What lies between the key and the value of a set.
    middle: Vec<u8>,
}

impl Text {
    pub fn new(items: Items) -> Self {
        Self { middle: format!(" 0 0 {}\r\n", items.value_bytes()).into(), items }
    }
}

impl Dialect for Text {
    const TAG: Tag = Tag::Order;

    #[inline(always)]
    fn append(&self, request: Request, _: u64, out: &mut Vec<u8>) {
        let writes = request.operation != Operation::Select;
        out.extend_from_slice(if writes { b"set " } else { b"get " });
        self.items.push_key(request.key, out);
        if writes {
            out.extend_from_slice(&self.middle);
            self.items.push_value(request, out);
        }
        out.extend_from_slice(b"\r\n");
    }

    #[inline(always)]
    fn split_answer<'a>(&self, input: &'a [u8]) -> Result<Option<(Answer<'a>, &'a [u8])>> {
        split_lines(&self.items, input, b'V', b"\r\nEND\r\n")
    }

    #[inline(always)]
    fn check(&self, request: Request, content: &[u8]) -> Result<()> {
        self.items.check(request, content, b"STORED\r\n")
    }
}

/// Valkey's protocol.
pub struct Resp {
    items: Items,
    /// What comes before the key of a get and of a set, and before the value.
    heads: [Vec<u8>; 3],
}

impl Resp {
    pub fn new(items: Items) -> Self {
        let (key, value) = (items.key_bytes(), items.value_bytes());
        let heads = [
            format!("*2\r\n$3\r\nGET\r\n${key}\r\n"),
            format!("*3\r\n$3\r\nSET\r\n${key}\r\n"),
            format!("\r\n${value}\r\n"),
        ];
        Self { items, heads: heads.map(Vec::from) }
    }
}

impl Dialect for Resp {
    const TAG: Tag = Tag::Order;

    #[inline(always)]
    fn append(&self, request: Request, _: u64, out: &mut Vec<u8>) {
        let writes = request.operation != Operation::Select;
        out.extend_from_slice(&self.heads[usize::from(writes)]);
        self.items.push_key(request.key, out);
        if writes {
            out.extend_from_slice(&self.heads[2]);
            self.items.push_value(request, out);
        }
        out.extend_from_slice(b"\r\n");
    }

    #[inline(always)]
    fn split_answer<'a>(&self, input: &'a [u8]) -> Result<Option<(Answer<'a>, &'a [u8])>> {
        split_lines(&self.items, input, b'$', b"\r\n")
    }

    #[inline(always)]
    fn check(&self, request: Request, content: &[u8]) -> Result<()> {
        self.items.check(request, content, b"+OK\r\n")
    }
}

/// The 2011 protocol, on tuples of a number and a value.
pub struct Legacy {
    items: Items,
    spaces: std::ops::Range<u32>,
    /// The length that stands before a value.
    value_head: Vec<u8>,
}

impl Legacy {
    pub fn new(table: &Table) -> Self {
        let (items, mut value_head) = (Items::new(&table.spec), Vec::new());
        Fields::push(items.values.blank(), &mut value_head);
        value_head.truncate(value_head.len() - items.value_bytes());
        Self { items, spaces: table.spaces.clone(), value_head }
    }
}

impl Dialect for Legacy {
    const TAG: Tag = Tag::Slot;

    #[inline(always)]
    fn append(&self, request: Request, sync: u64, out: &mut Vec<u8>) {
        let (start, id) = (out.len(), sync as u32);
        let space = self.spaces.start + request.key % self.spaces.len() as u32;
        let mut push = |words: &[u32]| out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        match request.operation {
            Operation::Select => push(&[legacy::kind::SELECT, 0, id, space, 0, 0, 1, 1, 1]),
            Operation::Update => push(&[legacy::kind::UPDATE, 0, id, space, 0, 1]),
            Operation::Insert => {
                push(&[legacy::kind::INSERT, 0, id, space, legacy::flag::MUST_BE_NEW, 2])
            }
            Operation::Replace => push(&[legacy::kind::INSERT, 0, id, space, 0, 2]),
        }
        Fields::push(&request.key.to_le_bytes(), out);
        if request.operation == Operation::Update {
            // One operation, on field 1, which sets it.
            out.extend_from_slice(&[1, 0, 0, 0, 1, 0, 0, 0, 0]);
        }
        if request.operation != Operation::Select {
            out.extend_from_slice(&self.value_head);
            self.items.push_value(request, out);
        }
        let body_bytes = (out.len() - start - legacy::HEADER_BYTES) as u32;
        out[start + 4..start + 8].copy_from_slice(&body_bytes.to_le_bytes());
    }

    #[inline(always)]
    fn split_answer<'a>(&self, input: &'a [u8]) -> Result<Option<(Answer<'a>, &'a [u8])>> {
        let Some((header, frame)) = legacy::first_frame(input) else { return Ok(None) };
        // Success, and one tuple.
        let Some(tuple) = frame[legacy::HEADER_BYTES..].strip_prefix(&[0, 0, 0, 0, 1, 0, 0, 0])
        else {
            bail!("a wrong reply: {}", shown(frame))
        };
        let content = &tuple[tuple.len().saturating_sub(self.items.value_bytes())..];
        Ok(Some((Answer { sync: header.id.into(), content }, &input[frame.len()..])))
    }

    #[inline(always)]
    fn check(&self, request: Request, content: &[u8]) -> Result<()> {
        self.items.check(request, content, b"")
    }
}
