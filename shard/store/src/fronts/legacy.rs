//! What the requests of the 2011 protocol do to a space.

use std::collections::VecDeque;

use roundhouse_formats::definition::{SpaceDef, is_system_space, iterator};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::legacy::{self, Header, Request, Select, Types, flag};
use roundhouse_formats::msgpack::Reader;
use roundhouse_formats::{Error, Result, refuse};
use roundhouse_spaces::Reading;

use super::{Front, Read, Table};
use crate::requests::NO_SPACE;
use crate::window::{STEPS_PER_TURN, no_such_space};
use crate::{Client, Replies};

/// A reply goes on in a new piece once it has this size.
const PIECE_BYTES: usize = 256 << 10;
/// The most that the 32-bit length of a reply can describe.
const REPLY_BYTES_MAX: usize = u32::MAX as usize - 8;
/// Copying this many bytes counts as a step.
const STEP_BYTES: usize = 128;

pub(crate) struct Legacy<'a> {
    pub client: &'a Client,
}

/// How far a select has come.
#[derive(Default)]
pub(crate) struct LongSelect {
    /// The size of the keys that are done.
    keys_done_bytes: usize,
    skipped: u32,
    count: u32,
    seen: u64,
    /// Tuples that were found, as MessagePack, and those that are ready to be sent.
    found: VecDeque<Vec<u8>>,
    pieces: Vec<Vec<u8>>,
}

fn header(frame: &[u8]) -> Header {
    Header::decode(frame).expect("a frame is whole")
}

fn reply_with(
    header: &Header,
    flags: u32,
    types: Types<'_>,
    tuple: Option<&[u8]>,
    out: &mut Vec<u8>,
) -> Result<()> {
    header.answer(out, |out| {
        if let Some(tuple) = tuple.filter(|_| flags & flag::RETURN_TUPLE != 0) {
            types.unpack_tuple(&mut Reader::new(tuple), out)?;
        }
        Ok(tuple.is_some().into())
    })
}

impl LongSelect {
    /// Returns whether it is complete.
    fn advance(&mut self, select: &Select<'_>, read: &mut Read<'_>, reader: u64) -> Result<bool> {
        let def = read.space.def().clone();
        let (types, mut keys) = (Types(Some(&def)), select.keys);
        keys.0 = &keys.0[self.keys_done_bytes..];
        // The space can skip the tuples of a lone key without copying them.
        let is_lone = { select.keys }.tuple().is_ok_and(|key| key.size() == select.keys.0.len());
        let (passed_on, kept) = if is_lone { (select.offset, 0) } else { (0, select.offset) };
        while *read.steps < STEPS_PER_TURN {
            if let Some(found) = self.found.pop_front() {
                *read.steps += self.convert(types, &found, kept)?;
                continue;
            }
            if keys.0.is_empty() || self.count == select.limit && self.keys_done_bytes > 0 {
                return Ok(true);
            }
            let key = keys.tuple()?;
            read.draft.clear();
            types.pack_key(select.index, key, read.draft)?;
            let request = SpaceRequest {
                index: select.index,
                key: read.draft,
                iterator: if key.count == 0 { iterator::ALL } else { iterator::EQ },
                offset: passed_on,
                limit: (select.limit - self.count).saturating_add(kept - self.skipped),
                ..SpaceRequest::default()
            };
            let reading = Reading { reader, committed: read.committed, visible: None, watch: None };
            let mut first = Vec::new();
            let Some(selected) = read.space.select(&request, &reading, &mut first)? else { break };
            self.seen = self.seen.max(selected.seen);
            self.found.extend([first].into_iter().chain(selected.more));
            self.keys_done_bytes += key.size();
            *read.steps += selected.steps + 4;
        }
        Ok(false)
    }

    /// Returns how many steps that took.
    fn convert(&mut self, types: Types<'_>, found: &[u8], offset: u32) -> Result<usize> {
        let (mut tuples, before) = (Reader::new(found), self.count);
        if self.pieces.last().is_none_or(|piece| piece.len() >= PIECE_BYTES) {
            if self.bytes() > REPLY_BYTES_MAX {
                return Err(too_long());
            }
            self.pieces.push(Vec::new());
        }
        let piece = self.pieces.last_mut().expect("there is one");
        while !tuples.rest().is_empty() {
            if self.skipped < offset {
                self.skipped += tuples.skip(1).map(|()| 1)?;
            } else {
                self.count += types.unpack_tuple(&mut tuples, piece).map(|()| 1)?;
            }
        }
        Ok((self.count - before) as usize + found.len() / STEP_BYTES)
    }

    fn bytes(&self) -> usize {
        self.pieces.iter().map(Vec::len).sum()
    }
}

fn too_long() -> Error {
    roundhouse_formats::Code::ILLEGAL_PARAMS.because("The reply would be over 4 GiB; give a limit")
}

/// Answers a select of one whole unique key, and returns the position that the reply waits for.
#[inline(always)]
fn get(
    header: &Header,
    select: &Select<'_>,
    read: &mut Read<'_>,
    out: &mut Vec<u8>,
) -> Result<Option<u64>> {
    let (def, mut keys) = (read.space.def().clone(), select.keys);
    let (types, key) = (Types(Some(&def)), keys.tuple()?);
    if !keys.0.is_empty() || select.offset > 0 || select.limit == 0 {
        return Ok(None);
    }
    read.draft.clear();
    types.pack_key(select.index, key, read.draft)?;
    let (mut outcome, key) = (Ok(None), std::iter::once(&read.draft[..]));
    read.space.get_each(select.index, key, read.committed, |tuple, seen| {
        outcome = reply_with(header, flag::RETURN_TUPLE, types, tuple, out).map(|()| Some(seen));
        true
    });
    outcome
}

impl Front for Legacy<'_> {
    /// Calls are not for the store. The schema is not within this protocol's reach.
    #[inline(always)]
    fn split(frames: &[u8]) -> Option<(&[u8], u32)> {
        let (header, frame) = legacy::first_frame(frames)?;
        let space = legacy::space_of(&header, frame).filter(|&id| !is_system_space(id));
        (header.kind != legacy::kind::CALL).then_some((frame, space.unwrap_or(NO_SPACE)))
    }

    #[inline(always)]
    fn kind(frame: &[u8]) -> u64 {
        match header(frame).kind {
            legacy::kind::SELECT => kind::SELECT,
            legacy::kind::INSERT => kind::INSERT,
            legacy::kind::UPDATE => kind::UPDATE,
            legacy::kind::DELETE | legacy::kind::OLD_DELETE => kind::DELETE,
            legacy::kind::CALL => kind::CALL_16,
            legacy::kind::PING => kind::PING,
            _ => 0,
        }
    }

    #[inline(always)]
    fn number(_: &[u8]) -> Option<u32> {
        None
    }

    #[inline(always)]
    fn key<'a>(frame: &'a [u8], space: &SpaceDef, draft: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        let key = match Request::decode(&header(frame), frame).ok()? {
            Request::Select(Select { index: 0, mut keys, .. }) => keys.tuple().ok()?,
            Request::Update { key, .. } | Request::Delete { key, .. } => key,
            // Most primary keys are the first field.
            Request::Insert { tuple, .. } => match space.indexes.first()?.parts[..] {
                [part] if part.field == 0 => tuple.first(1),
                _ => return None,
            },
            _ => return None,
        };
        draft.clear();
        Types(Some(space)).pack_key(0, key, draft).ok().map(|()| &draft[..])
    }

    #[inline(always)]
    fn read(&self, frame: &[u8], mut read: Read<'_>, out: &mut Replies) -> Result<Option<u64>> {
        let header = header(frame);
        let Request::Select(select) = Request::decode(&header, frame)? else {
            unreachable!("only a select reads")
        };
        if let Some(seen) = get(&header, &select, &mut read, &mut out.tail)? {
            return Ok(Some(seen));
        }
        let id = read.space.def().id;
        let earlier = self.client.long_selects().remove(&id);
        // Between slices the space may have moved, and positions mean nothing in another log.
        let (is_sliced, mut progress) = (earlier.is_some(), earlier.unwrap_or_default());
        if !progress.advance(&select, &mut read, self.client.id())? {
            self.client.long_selects().insert(id, progress);
            return Ok(None);
        }
        let bytes =
            Some(progress.bytes()).filter(|&it| it <= REPLY_BYTES_MAX).ok_or_else(too_long)?;
        out.tail.extend_from_slice(header.success(progress.count, bytes).as_flattened());
        if let [only] = &progress.pieces[..] {
            out.tail.extend_from_slice(only);
        } else {
            out.pieces.push(std::mem::take(&mut out.tail));
            out.pieces.append(&mut progress.pieces);
        }
        Ok(Some(if is_sliced { read.space.last_position() } else { progress.seen }))
    }

    #[inline(always)]
    fn write(
        &self,
        frame: &[u8],
        table: &mut impl Table,
        draft: &mut Vec<u8>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (header, def) = (header(frame), table.def().clone());
        let types = Types(Some(&def));
        draft.clear();
        let (flags, kind) = match Request::decode(&header, frame)? {
            Request::Insert { flags, tuple } => {
                types.pack_tuple(tuple, draft)?;
                if flags & flag::MUST_EXIST != 0 {
                    let key = types.primary_key_of(draft)?;
                    if table.get(&key)?.is_none() {
                        refuse!(TUPLE_NOT_FOUND, "Space '{}' has no tuple with this key", def.name);
                    }
                }
                (flags, if flags & flag::MUST_BE_NEW == 0 { kind::REPLACE } else { kind::INSERT })
            }
            Request::Update { flags, key, operations } => {
                types.pack_key(0, key, draft)?;
                let Some(old) = table.get(draft)? else {
                    return reply_with(&header, flags, types, None, out);
                };
                draft.clear();
                legacy::update(&def, old, operations, draft)?;
                (flags, kind::REPLACE)
            }
            Request::Delete { flags, key } => {
                types.pack_key(0, key, draft)?;
                (flags, kind::DELETE)
            }
            _ => unreachable!("nothing else writes to a space"),
        };
        let request = match kind {
            kind::DELETE => SpaceRequest { key: draft, ..Default::default() },
            _ => SpaceRequest { tuple: draft, ..Default::default() },
        };
        reply_with(&header, flags, types, table.write(kind, &request)?, out)
    }

    fn without_space(&self, frame: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let header = header(frame);
        match (Request::decode(&header, frame)?, legacy::space_of(&header, frame)) {
            (_, Some(id)) if is_system_space(id) => {
                refuse!(NO_SUCH_SPACE, "Space {id} is a system space, which needs today's protocol")
            }
            (_, Some(id)) => return Err(no_such_space(id)),
            // The reply to a ping has no return code.
            (_, None) => Header { body_bytes: 0, ..header }.encode(out),
        }
        Ok(())
    }

    #[cold]
    fn refuse(&self, frame: &[u8], error: &Error, out: &mut Vec<u8>) {
        header(frame).refuse(error, out);
    }
}
