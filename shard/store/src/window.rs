//! Running a window of decoded IPROTO requests on this core's spaces. Their cache misses overlap.

use roundhouse_formats::definition::{is_system_space, iterator};
use roundhouse_formats::iproto::reply::{DATA_HEAD_BYTES, ReplyTo, pack_position};
use roundhouse_formats::iproto::request::{SpaceRequest, space_of};
use roundhouse_formats::iproto::{Header, kind, split_frame};
use roundhouse_formats::{Code, Error, Result, refuse};
use roundhouse_spaces::schema::{ids, view_source};
use roundhouse_spaces::{Lookup, Reading, Space};

use crate::client::{Origin, Replies};
use crate::core::State;
use crate::journal::{LOG_BUSY, SpaceLog};
use crate::placement::Place;
use crate::requests::{Dialect, NO_SPACE, Outcome, Window};
use crate::stalled::Reason;
use crate::{Catalog, Core};

/// One client's selects walk over at most about this many tuples before others get a turn.
pub(crate) const STEPS_PER_TURN: usize = 4096;

#[inline]
fn is_space_request(header: &Header) -> bool {
    matches!(header.kind, kind::SELECT..=kind::DELETE | kind::UPSERT)
}

/// Whether a request goes to [`Core::change_schema`]. Reading `_sequence_data` does, because that
/// first stores the sequences' values in it.
pub fn changes_schema(header: &Header, body: &[u8]) -> bool {
    is_space_request(header) && space_of(body).is_some_and(|space| is_schema_change(header, space))
}

#[inline]
fn is_schema_change(header: &Header, space: u32) -> bool {
    is_system_space(space) && (header.kind != kind::SELECT || space == ids::SEQUENCE_DATA)
}

/// The first frame of `input`, with its header and body, if it is whole and has a header.
#[inline(always)]
fn first_frame(input: &[u8]) -> Option<(&[u8], Header, &[u8])> {
    let (content, rest) = split_frame(input).ok()??;
    let (header, body) = Header::decode(content).ok()?;
    Some((&input[..input.len() - rest.len()], header, body))
}

pub(crate) struct Call<'a> {
    pub frame: &'a [u8],
    pub header: Header,
    pub request: SpaceRequest<'a>,
}

fn frames<'a>(calls: &[Call<'a>]) -> impl Iterator<Item = &'a [u8]> {
    calls.iter().map(|call| call.frame)
}

pub(crate) struct Iproto;

impl Dialect for Iproto {
    /// The header and the body.
    type Head<'a> = (Header, &'a [u8]);
    type Call<'a> = Call<'a>;

    #[inline(always)]
    fn first(input: &[u8], fresh: bool) -> Option<(&[u8], u32, Self::Head<'_>)> {
        let (frame, header, body) = first_frame(input)?;
        if !fresh {
            return Some((frame, NO_SPACE, (header, body)));
        }
        let space = space_of(body).unwrap_or(NO_SPACE);
        let is_plain =
            is_space_request(&header) && header.stream == 0 && !is_schema_change(&header, space);
        is_plain.then_some((frame, space, (header, body)))
    }

    #[inline(always)]
    fn add<'a>(
        frame: &'a [u8],
        (header, body): Self::Head<'a>,
        window: &mut Window<Call<'a>>,
        state: &State,
        outcome: &mut Outcome,
    ) {
        // Decoded in place: copying a request this large would cost as much as decoding it.
        window.push(Call { frame, header, request: SpaceRequest::default() });
        if let Err(error) = window.last_mut().expect("just pushed").request.fill(header.kind, body)
        {
            window.pop();
            outcome.refuse(frame, &header, &state.catalog, &error, 0, &state.log);
        }
    }

    #[inline(always)]
    fn run_window(
        &self,
        core: &Core,
        state: &mut State,
        origin: &Origin,
        window: &[Call<'_>],
        outcome: &mut Outcome,
        bytes_to_come: usize,
    ) {
        core.run_window(state, origin, window, outcome, bytes_to_come);
    }
}

impl Outcome {
    /// The replies that a reply which saw `position` belongs with.
    #[inline(always)]
    fn replies(&mut self, position: u64, log: &SpaceLog) -> &mut Replies {
        if log.writer.committed().covers(position) {
            return &mut self.ready;
        }
        self.held_until = self.held_until.max(position);
        &mut self.held
    }

    #[inline(always)]
    fn answer(
        &mut self,
        call: &Call<'_>,
        schema_version: u32,
        tuple: Option<&[u8]>,
        position: u64,
        log: &SpaceLog,
    ) {
        let replies = self.replies(position, log);
        ReplyTo { sync: call.header.sync, schema_version }.data(tuple, &mut replies.tail);
        replies.request_bytes += call.frame.len();
        replies.tally.count(call.header.kind);
        self.room -= (DATA_HEAD_BYTES + tuple.map_or(0, <[u8]>::len)) as isize;
    }

    #[cold]
    fn refuse(
        &mut self,
        frame: &[u8],
        header: &Header,
        catalog: &Catalog,
        error: &Error,
        position: u64,
        log: &SpaceLog,
    ) {
        let replies = self.replies(position, log);
        let before = replies.tail.len();
        catalog.reply_to(header).error(error, &mut replies.tail);
        replies.tally.count(header.kind);
        replies.tally.fail(header.kind);
        replies.request_bytes += frame.len();
        self.room -= (replies.tail.len() - before) as isize;
    }
}

impl Core {
    fn run_window(
        &self,
        state: &mut State,
        origin: &Origin,
        window: &[Call<'_>],
        outcome: &mut Outcome,
        bytes_to_come: usize,
    ) {
        let State { catalog, places, log, stalled, scratch, upkeep, requests_served, .. } = state;
        for calls in window.chunk_by(|a, b| a.request.space == b.request.space) {
            if let Some((reason, _)) = outcome.waiting {
                outcome.wait(reason, frames(calls));
                continue;
            }
            let id = calls[0].request.space;
            let source = if is_system_space(id) { view_source(id).unwrap_or(id) } else { id };
            let space = match places.get_mut(&source) {
                Some(Place::Here(space))
                    if space.has_triggers
                        && calls.iter().any(|call| call.header.kind != kind::SELECT) =>
                {
                    self.divert(stalled, origin, Vec::from_iter(frames(calls)).concat(), outcome);
                    continue;
                }
                Some(Place::Here(space)) => space,
                Some(Place::Leaving(_) | Place::Returning) => {
                    outcome.wait(Reason::Moving, frames(calls));
                    continue;
                }
                Some(Place::Lent) => {
                    calls.iter().for_each(|call| outcome.relayed.extend_from_slice(call.frame));
                    continue;
                }
                None => {
                    for call in calls {
                        let checked = catalog
                            .check_version(&call.header, &self.shared)
                            .and_then(|()| check_iterator(&call.request));
                        let error = checked.err().unwrap_or_else(|| no_such_space(id));
                        outcome.refuse(call.frame, &call.header, catalog, &error, 0, log);
                    }
                    continue;
                }
            };
            let replies = if calls[0].header.kind == kind::SELECT {
                &mut outcome.ready
            } else {
                &mut outcome.held
            };
            replies.expect(window.len(), bytes_to_come);
            let mut target = Target {
                core: self,
                catalog,
                origin,
                space,
                view: (source != id).then_some(id),
                allowed: (false, false),
            };
            let (mut at, mut warmed) = (0, calls.len() == 1);
            while at < calls.len() {
                let gotten = target.get_each(&calls[at..], log, outcome);

                at += gotten;
                let Some(call) = calls.get(at) else { break };
                if !std::mem::replace(&mut warmed, true) {
                    warm(target.space, &calls[at..]);
                }
                let waits = match target.execute(call, log, scratch, outcome) {
                    Ok(waits) => waits,
                    Err(error) if error.code() == LOG_BUSY => Some(Reason::Log),
                    Err(error) => {
                        target.space.close_view(origin.client.id());
                        outcome.refuse(
                            call.frame,
                            &call.header,
                            catalog,
                            &error,
                            target.space.last_position(),
                            log,
                        );
                        None
                    }
                };
                if let Some(reason) = waits {
                    outcome.wait(reason, frames(&calls[at..]));
                    break;
                }

                at += 1;
            }
            *requests_served += at as u64;
            target.space.requests += at as u64;
            upkeep.watch(target.space);
        }
    }
}

pub(crate) fn no_such_space(id: u32) -> Error {
    Code::NO_SUCH_SPACE.because(format!("Space '{id}' does not exist"))
}

#[inline]
fn warm(space: &Space, calls: &[Call<'_>]) {
    for calls in calls.chunk_by(|a, b| a.request.index == b.request.index) {
        let lookups = calls.iter().map(|call| match call.request.tuple {
            [] => Lookup::Key(call.request.key),
            tuple => Lookup::Tuple(tuple),
        });
        space.warm(calls[0].request.index, lookups);
    }
    for index in space.def().indexes.iter().skip(1) {
        space.warm(
            index.id,
            calls
                .iter()
                .map(|call| call.request.tuple)
                .filter(|tuple| !tuple.is_empty())
                .map(Lookup::Tuple),
        );
    }
}

/// A space, and the client whose requests are being run on it.
struct Target<'a> {
    core: &'a Core,
    catalog: &'a Catalog,
    origin: &'a Origin,
    space: &'a mut Space,
    /// The system view through which the space is read.
    view: Option<u32>,
    /// Whether the user was found to have the right to read, and to write.
    allowed: (bool, bool),
}

impl Target<'_> {
    /// Answers the selects of one key that `calls` start with, and returns how many those are. Any
    /// request that it leaves, for whatever reason, goes through [`execute`](Self::execute).
    #[inline(always)]
    fn get_each(&mut self, calls: &[Call<'_>], log: &SpaceLog, outcome: &mut Outcome) -> usize {
        let (first, version) = (&calls[0], self.catalog.version);
        let is_plain = |call: &&Call<'_>| {
            let current =
                call.header.schema_version == 0 || call.header.schema_version == u64::from(version);
            call.header.kind == kind::SELECT
                && current
                && call.request.is_get()
                && call.request.index == first.request.index
        };
        if !is_plain(&first)
            || self.view.is_some()
            || outcome.room < 0
            || self.check_read().is_err()
        {
            return 0;
        }
        let (keys, mut answered) =
            (calls.iter().take_while(is_plain).map(|call| call.request.key), 0);
        self.space.get_each(
            first.request.index,
            keys,
            log.writer.committed().position(),
            |tuple, seen| {
                outcome.answer(&calls[answered], version, tuple, seen, log);
                answered += 1;
                outcome.room >= 0
            },
        );
        answered
    }

    #[inline]
    fn check_read(&mut self) -> Result<()> {
        if !self.allowed.0 {
            self.catalog.check_read(self.origin.user, self.space.def(), self.view)?;
            self.allowed.0 = true;
        }
        Ok(())
    }

    /// Answers a request, or says why it has to wait.
    #[inline(always)]
    fn execute(
        &mut self,
        call: &Call<'_>,
        log: &mut SpaceLog,
        scratch: &mut Vec<u8>,
        outcome: &mut Outcome,
    ) -> Result<Option<Reason>> {
        if outcome.room < 0 {
            return Ok(Some(Reason::Backlog));
        }
        self.catalog.check_version(&call.header, &self.core.shared)?;
        let to = self.catalog.reply_to(&call.header);
        if call.header.kind == kind::SELECT {
            return self.select(call, to, log, outcome);
        }
        if !self.allowed.1 {
            self.catalog.check_write(self.origin.user, self.space.def())?;
            self.allowed.1 = true;
        }
        let tuple = log.write(self.space, call.header.kind, &call.request, scratch)?;
        outcome.answer(call, to.schema_version, tuple, self.space.last_position(), log);
        Ok(None)
    }

    #[inline(never)]
    fn select(
        &mut self,
        call: &Call<'_>,
        to: ReplyTo,
        log: &SpaceLog,
        outcome: &mut Outcome,
    ) -> Result<Option<Reason>> {
        if outcome.steps >= STEPS_PER_TURN {
            return Ok(Some(Reason::Slice));
        }
        check_iterator(&call.request)?;
        self.check_read()?;
        let (schema, user, source) = (&self.catalog.schema, self.origin.user, self.space.def().id);
        let visible = |row: &[u8]| schema.is_visible(user, source, row);
        let committed = log.writer.committed();
        let reading = Reading {
            reader: self.origin.client.id(),
            committed: committed.position(),
            visible: self.view.map(|_| &visible as _),
            watch: None,
        };
        let out = &mut outcome.ready.tail;
        let start = out.len();
        out.extend_from_slice(&[0; DATA_HEAD_BYTES]);
        let selected = match self.space.select(&call.request, &reading, out) {
            Ok(Some(selected)) => selected,
            unanswered => {
                out.truncate(start);
                return unanswered.map(|_| Some(Reason::Slice));
            }
        };
        let mut more = selected.more;
        if let Some(position) = &selected.position {
            pack_position(position.as_bytes(), more.last_mut().unwrap_or(out));
        }
        let bytes = out.len() - start + more.iter().map(Vec::len).sum::<usize>();
        let head =
            to.data_head(selected.count, bytes - DATA_HEAD_BYTES, selected.position.is_some());
        out[start..][..DATA_HEAD_BYTES].copy_from_slice(&head);
        if !committed.covers(selected.seen) {
            outcome.ready.move_since(outcome.ready.pieces.len(), start, &mut outcome.held);
        }
        let replies = outcome.replies(selected.seen, log);
        replies.request_bytes += call.frame.len();
        replies.tally.count(kind::SELECT);
        if !more.is_empty() {
            replies.pieces.push(std::mem::take(&mut replies.tail));
            replies.pieces.append(&mut more);
        }
        outcome.room -= bytes as isize;
        outcome.steps += selected.steps;
        Ok(None)
    }
}

#[inline]
pub(crate) fn check_iterator(request: &SpaceRequest<'_>) -> Result<()> {
    if request.iterator > iterator::KNOWN_MAX {
        refuse!(ILLEGAL_PARAMS, "Illegal parameters, iterator {} does not exist", request.iterator);
    }
    Ok(())
}
