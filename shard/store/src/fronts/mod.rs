//! The protocols beside IPROTO. Their frames are routed, queued and held as its are; a [`Front`]
//! says only what one frame does to its space.

mod flush;
mod legacy;
mod memcached;

use std::sync::Arc;

use arrayvec::ArrayVec;
use roundhouse_formats::definition::SpaceDef;
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::{Error, Result};
use roundhouse_spaces::Space;
use roundhouse_spaces::schema::ids;

pub(crate) use self::legacy::{Legacy, LongSelect};
pub(crate) use self::memcached::Memcached;
pub use self::memcached::{ITEM_OPS, ItemCounts, Verdict};
use crate::client::{Origin, Replies};
use crate::core::State;
use crate::journal::{LOG_BUSY, SpaceLog};
use crate::placement::Place;
use crate::requests::{Dialect, NO_SPACE, Outcome, Window};
use crate::stalled::Reason;
use crate::{Catalog, Core};

/// What a client that is behind may be sent by the core whose reply all its others wait for.
const AWAITED_ROOM_BYTES: isize = 256 << 10;

/// A space as a write uses it: directly, or through a fiber that runs its triggers.
pub(crate) trait Table {
    fn def(&self) -> &Arc<SpaceDef>;
    /// A number that is new after each write, and that other spaces are unlikely to have.
    fn serial(&self) -> u64;
    /// By the primary key.
    fn get(&mut self, key: &[u8]) -> Result<Option<&[u8]>>;
    fn write<'a>(&'a mut self, kind: u64, request: &SpaceRequest<'a>) -> Result<Option<&'a [u8]>>;
}

pub(crate) fn serial(space: &Space) -> u64 {
    let writes = if space.def().temporary { space.requests } else { space.stream.number };
    space.stream.identity.wrapping_mul(0x9e37_79b9).wrapping_add(writes)
}

struct Direct<'a> {
    space: &'a mut Space,
    log: &'a mut SpaceLog,
    scratch: &'a mut Vec<u8>,
}

impl Table for Direct<'_> {
    #[inline]
    fn def(&self) -> &Arc<SpaceDef> {
        self.space.def()
    }

    #[inline]
    fn serial(&self) -> u64 {
        serial(self.space)
    }

    #[inline]
    fn get(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        // The reply to a write waits for all changes, so it need not ask which it has seen.
        self.space.get_seen(0, key, u64::MAX).map(|(tuple, _)| tuple)
    }

    #[inline]
    fn write<'a>(&'a mut self, kind: u64, request: &SpaceRequest<'a>) -> Result<Option<&'a [u8]>> {
        self.log.write(self.space, kind, request, self.scratch)
    }
}

/// What a read has to work with.
pub(crate) struct Read<'a> {
    pub space: &'a mut Space,
    pub committed: u64,
    pub draft: &'a mut Vec<u8>,
    /// How many tuples this turn has walked over for the client.
    pub steps: &'a mut usize,
}

pub(crate) trait Front {
    /// The first of some whole frames, and its space.
    fn split(frames: &[u8]) -> Option<(&[u8], u32)>;

    /// The kind of IPROTO request that it is counted as. All but a select write.
    fn kind(frame: &[u8]) -> u64;

    /// Its place among its client's requests, if replies must leave in that order.
    fn number(frame: &[u8]) -> Option<u32>;

    /// The primary key that it is about to look up, perhaps put together in `draft`.
    fn key<'a>(frame: &'a [u8], space: &SpaceDef, draft: &'a mut Vec<u8>) -> Option<&'a [u8]>;

    /// Appends the reply, and returns the log position that it waits for. `None` means that it has
    /// used up a slice and appended nothing, and is to be run again.
    fn read(&self, frame: &[u8], read: Read<'_>, out: &mut Replies) -> Result<Option<u64>>;

    /// Appends the reply, unless it fails. It changes the space at most once, as its last step.
    fn write(
        &self,
        frame: &[u8],
        table: &mut impl Table,
        draft: &mut Vec<u8>,
        out: &mut Vec<u8>,
    ) -> Result<()>;

    /// Answers a frame that names no space, or one that does not exist.
    fn without_space(&self, frame: &[u8], out: &mut Vec<u8>) -> Result<()>;

    fn refuse(&self, frame: &[u8], error: &Error, out: &mut Vec<u8>);
}

pub(crate) struct Call<'a> {
    frame: &'a [u8],
    space: u32,
}

impl<F: Front> Dialect for F {
    type Head<'a> = u32;
    type Call<'a> = Call<'a>;

    #[inline(always)]
    fn first(input: &[u8], _fresh: bool) -> Option<(&[u8], u32, u32)> {
        F::split(input).map(|(frame, space)| (frame, space, space))
    }

    #[inline(always)]
    fn add<'a>(
        frame: &'a [u8],
        space: u32,
        window: &mut Window<Call<'a>>,
        _: &State,
        _: &mut Outcome,
    ) {
        window.push(Call { frame, space });
    }

    fn run_window(
        &self,
        core: &Core,
        state: &mut State,
        origin: &Origin,
        window: &[Call<'_>],
        outcome: &mut Outcome,
        bytes_to_come: usize,
    ) {
        if window.len() > 1 && outcome.waiting.is_none() {
            warm::<F>(state, window);
        }
        let mut run = Run { front: self, core, origin, outcome, allowed: None };
        run.expect_replies(window, bytes_to_come);
        let mut rest = window;
        while let [call, ..] = rest {
            let taken = match run.outcome.waiting {
                Some((reason, _)) => Err(reason),
                None => run.take(state, rest),
            };
            match taken {
                Ok(count) => rest = &rest[count..],
                Err(reason) => {
                    run.outcome.wait(reason, [call.frame]);
                    rest = &rest[1..];
                }
            }
        }
    }
}

/// Overlaps the cache misses of a window, whose requests may each be for another space.
#[inline]
fn warm<F: Front>(State { places, draft, .. }: &mut State, window: &[Call<'_>]) {
    let mut lookups = ArrayVec::<_, { Space::WARM_MAX }>::new();
    for call in window {
        if let Some(Place::Here(space)) = places.get(&call.space) {
            let key = F::key(call.frame, space.def(), draft);
            lookups.extend(key.and_then(|key| space.rank_of(key)).map(|rank| (&**space, rank)));
        }
    }
    Space::warm_across(&lookups);
}

struct Run<'a, F> {
    front: &'a F,
    core: &'a Core,
    origin: &'a Origin,
    outcome: &'a mut Outcome,
    /// The last space that the user was found to have a right on, and whether that was to write.
    allowed: Option<(u32, bool)>,
}

impl<F: Front> Run<'_, F> {
    #[inline]
    fn expect_replies(&mut self, window: &[Call<'_>], bytes_to_come: usize) {
        let Some(first) = window.first() else { return };
        let Outcome { ready, held, .. } = self.outcome;
        let replies = if F::kind(first.frame) == kind::SELECT { ready } else { held };
        replies.expect(window.len(), bytes_to_come);
    }

    /// Deals with the first of `calls`, and perhaps with more. Returns how many, or why it waits.
    #[inline(always)]
    fn take(&mut self, state: &mut State, calls: &[Call<'_>]) -> Result<usize, Reason> {
        let State { catalog, places, log, stalled, scratch, draft, upkeep, .. } = state;
        let Call { frame, space: id } = calls[0];
        let (kind, number) = (F::kind(frame), F::number(frame));
        if self.outcome.room < 0 {
            if number.is_none() || number != self.origin.client.awaited() {
                return Err(Reason::Backlog);
            }
            self.outcome.room = AWAITED_ROOM_BYTES;
        }
        let writes = kind != kind::SELECT;
        let space = match places.get_mut(&id).filter(|_| id != NO_SPACE) {
            Some(Place::Here(space)) if space.has_triggers && writes => {
                let alike =
                    |call: &&Call<'_>| call.space == id && F::kind(call.frame) != kind::SELECT;
                let frames = Vec::from_iter(calls.iter().take_while(alike).map(|call| call.frame));
                self.core.divert(stalled, self.origin, frames.concat(), self.outcome);
                return Ok(frames.len());
            }
            Some(Place::Here(space)) => Some(&mut **space),
            Some(Place::Leaving(_) | Place::Returning) => return Err(Reason::Moving),
            Some(Place::Lent) => {
                self.outcome.relayed.extend_from_slice(frame);
                return Ok(1);
            }
            None => None,
        };
        // A reply that must follow a held one gains nothing by being ready.
        let Outcome { ready, held, held_until, room, steps, .. } = &mut *self.outcome;
        let joins_held = held.request_bytes > 0 && (number.is_some() || writes);
        let out = if joins_held { &mut *held } else { &mut *ready };
        let (start, pieces) = (out.tail.len(), out.pieces.len());
        let (result, seen) = match space {
            None => (self.front.without_space(frame, &mut out.tail), 0),
            Some(space) => {
                let allowed = check(catalog, self.origin.user, space, writes, &mut self.allowed);
                let result = allowed.and_then(|()| match writes {
                    true => {
                        let table = &mut Direct { space, log, scratch };
                        self.front.write(frame, table, draft, &mut out.tail)?;
                        upkeep.watch(space);
                        Ok(Some(space.last_position()))
                    }
                    false => {
                        let committed = log.writer.committed().position();
                        self.front.read(frame, Read { space, committed, draft, steps }, out)
                    }
                });
                let (result, seen) = match result {
                    Ok(Some(seen)) => (Ok(()), seen),
                    Ok(None) => return Err(Reason::Slice),
                    Err(error) if error.code() == LOG_BUSY => return Err(Reason::Log),
                    Err(error) => {
                        self.origin.client.abandon_select(space);
                        (Err(error), space.last_position())
                    }
                };
                space.requests += 1;
                state.requests_served += 1;
                (result, seen)
            }
        };
        if let Err(error) = &result {
            self.front.refuse(frame, error, &mut out.tail);
        }
        let bytes = out.bytes_since(pieces, start);
        let mut out = out;
        if !log.writer.committed().covers(seen) {
            *held_until = seen.max(*held_until);
            if !joins_held {
                ready.move_since(pieces, start, held);
                out = held;
            }
        }
        out.note_answer(kind, result.is_err(), frame.len(), number.map(|number| (number, bytes)));
        *room -= bytes as isize;
        Ok(1)
    }
}

#[inline(always)]
fn check(
    catalog: &Catalog,
    user: u32,
    space: &Space,
    writes: bool,
    allowed: &mut Option<(u32, bool)>,
) -> Result<()> {
    let def = space.def();
    match (user, writes) {
        (ids::ADMIN, false) => Ok(()),
        (ids::ADMIN, true) => catalog.check_writable(def),
        _ if *allowed == Some((def.id, writes)) => Ok(()),
        (_, false) => catalog.check_read(user, def, None),
        (_, true) => catalog.check_write(user, def),
    }
    .inspect(|()| *allowed = Some((def.id, writes)))
}
