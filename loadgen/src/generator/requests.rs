//! Requests stamped out of templates, and the check on each reply.

use anyhow::{Result, bail};
use roundhouse_formats::iproto::reply::{DATA_HEAD_BYTES, Reply, ReplyTo};
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::iproto::{kind, split_frame};
use roundhouse_formats::msgpack::{self, Reader};

use super::tuples::{Tuples, stamp};
use crate::table::Table;

/// Where the sync lies in a request, and in a reply with the usual fixed-width header.
const REQUEST_SYNC_AT: usize = 10;
const REPLY_SYNC_AT: usize = 14;
/// Where the schema version of such a reply ends.
const REPLY_BODY_AT: usize = 28;

const BLANK_KEY: &[u8] = b"\x91\xce....";
/// `[['=', 1, stamp]]`
const BLANK_OPS: &[u8] = b"\x91\x93\xa1=\x01\xce....";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Operation {
    #[default]
    Select,
    Insert,
    Replace,
    Update,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub operation: Operation,
    pub key: u32,
    /// What a write stores.
    pub version: u16,
}

/// A successful reply.
pub struct Answer<'a> {
    pub sync: u64,
    /// The part that the dialect checks.
    pub content: &'a [u8],
}

/// How a reply says which request it answers.
#[derive(PartialEq, Eq)]
pub enum Tag {
    Sync,
    /// By the low half of the sync.
    Slot,
    /// Replies come in the order of their requests.
    Order,
}

/// A kind of request and its replies. A worker is compiled for each, so none slows another.
pub trait Dialect: Send {
    const TAG: Tag = Tag::Sync;

    fn append(&self, request: Request, sync: u64, out: &mut Vec<u8>);
    /// Splits the first reply off `input`. `None` asks for more bytes.
    fn split_answer<'a>(&self, input: &'a [u8]) -> Result<Option<(Answer<'a>, &'a [u8])>>;
    fn check(&self, request: Request, content: &[u8]) -> Result<()>;
}

pub struct Requests {
    tuples: Tuples,
    /// For each of the table's spaces, a frame for each operation. Whatever differs between two
    /// requests lies in the sync or at the end.
    templates: Vec<[Vec<u8>; 4]>,
    reply_head: [u8; DATA_HEAD_BYTES],
}

impl Requests {
    pub fn new(table: &Table) -> Self {
        let tuples = Tuples::of_size(table.spec.tuple_bytes);
        let templates = table.spaces.clone().map(|space| {
            let by_key = SpaceRequest { space, key: BLANK_KEY, ..Default::default() };
            let store = SpaceRequest { space, tuple: tuples.blank(), ..Default::default() };
            [
                (kind::SELECT, SpaceRequest { limit: 1, ..by_key }),
                (kind::INSERT, store),
                (kind::REPLACE, store),
                (kind::UPDATE, SpaceRequest { ops: BLANK_OPS, ..by_key }),
            ]
            .map(|(kind, request)| {
                let mut frame = Vec::new();
                request.encode(kind, u64::MAX, &mut frame);
                frame
            })
        });
        let reply_head =
            ReplyTo { sync: 0, schema_version: 0 }.data_head(1, tuples.blank().len(), false);
        Self { templates: templates.collect(), tuples, reply_head }
    }
}

impl Dialect for Requests {
    #[inline(always)]
    fn append(&self, request: Request, sync: u64, out: &mut Vec<u8>) {
        let Request { operation, key, version } = request;
        let spaces = self.templates.len() as u32;
        let space = if spaces == 1 { 0 } else { key % spaces };
        let frame = append_frame(&self.templates[space as usize][operation as usize], sync, out);
        let end = frame.len();
        match operation {
            Operation::Select => frame[end - 4..].copy_from_slice(&key.to_be_bytes()),
            Operation::Update => {
                let key_end = end - BLANK_OPS.len() - 1;
                frame[key_end - 4..key_end].copy_from_slice(&key.to_be_bytes());
                frame[end - 4..].copy_from_slice(&stamp(key, version).to_be_bytes());
            }
            Operation::Insert | Operation::Replace => {
                self.tuples.fill(&mut frame[end - self.tuples.blank().len()..], key, version);
            }
        }
    }

    /// The content is empty unless the reply held exactly one tuple.
    #[inline(always)]
    fn split_answer<'a>(&self, input: &'a [u8]) -> Result<Option<(Answer<'a>, &'a [u8])>> {
        if let Some((head, after_head)) = input.split_first_chunk::<DATA_HEAD_BYTES>()
            && let Some((tuple, rest)) = after_head.split_at_checked(self.tuples.blank().len())
            && head[..REPLY_SYNC_AT] == self.reply_head[..REPLY_SYNC_AT]
            && head[REPLY_SYNC_AT + 8..][..2] == self.reply_head[REPLY_SYNC_AT + 8..][..2]
            && head[REPLY_BODY_AT..] == self.reply_head[REPLY_BODY_AT..]
            && let Some(sync) = head[REPLY_SYNC_AT..].first_chunk()
        {
            return Ok(Some((Answer { sync: u64::from_be_bytes(*sync), content: tuple }, rest)));
        }
        if input.is_empty() { Ok(None) } else { split_any_answer(input) }
    }

    #[inline(always)]
    fn check(&self, request: Request, tuple: &[u8]) -> Result<()> {
        let written = (request.operation != Operation::Select).then_some(request.version);
        if self.tuples.matches(tuple, request.key, written) {
            Ok(())
        } else {
            wrong_tuple(request, tuple)
        }
    }
}

/// Copies a template that was encoded with the widest sync, and returns the copy.
#[inline(always)]
pub fn append_frame<'a>(template: &[u8], sync: u64, out: &'a mut Vec<u8>) -> &'a mut [u8] {
    let start = out.len();
    out.extend_from_slice(template);
    let frame = &mut out[start..];
    frame[REQUEST_SYNC_AT..][..8].copy_from_slice(&sync.to_be_bytes());
    frame
}

/// Splits off a reply in any encoding. Its content is the array of all its values.
#[inline]
pub fn split_data(input: &[u8]) -> Result<Option<(Answer<'_>, &[u8])>> {
    let Some((frame, rest)) = split_frame(input)? else { return Ok(None) };
    let reply = Reply::decode(frame)?;
    if let Some(error) = reply.error() {
        bail!("a request was refused with error {}: {error}", error.code().0);
    }
    let content = if reply.header.kind == 0 { reply.data } else { &[] };
    Ok(Some((Answer { sync: reply.header.sync, content }, rest)))
}

#[cold]
fn split_any_answer(input: &[u8]) -> Result<Option<(Answer<'_>, &[u8])>> {
    let Some((answer, rest)) = split_data(input)? else { return Ok(None) };
    let mut data = Reader::new(answer.content);
    let content = if data.array() == Ok(1) { data.rest() } else { &[] };
    Ok(Some((Answer { content, ..answer }, rest)))
}

#[cold]
fn wrong_tuple(Request { operation, key, .. }: Request, tuple: &[u8]) -> Result<()> {
    let got = msgpack::decode(tuple).map_or("no single tuple".into(), |tuple| tuple.to_string());
    bail!("wrong reply: {operation:?} of key {key} returned {got:.200}")
}
