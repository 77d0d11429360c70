//! Running a window of decoded requests on this core's spaces. Their cache misses overlap.

use roundhouse_formats::definition::{is_system_space, iterator};
use roundhouse_formats::iproto::reply::{DATA_HEAD_BYTES, ReplyTo, pack_position};
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::iproto::{Header, kind};
use roundhouse_formats::{Code, Error, Result, refuse};
use roundhouse_spaces::schema::view_source;
use roundhouse_spaces::{Lookup, Reading, Space};

use crate::client::{Origin, Replies};
use crate::core::State;
use crate::journal::{LOG_BUSY, SpaceLog, WRITE_OVERHEAD_BYTES};
use crate::placement::Place;
use crate::stalled::Reason;
use crate::{Catalog, Core};

/// One client's selects walk over at most about this many tuples before others get a turn.
const STEPS_PER_TURN: usize = 4096;

pub(crate) struct Call<'a> {
    pub frame: &'a [u8],
    pub header: Header,
    pub request: SpaceRequest<'a>,
}

/// What running some of one client's frames has produced.
#[derive(Default)]
pub(crate) struct Outcome {
    pub ready: Replies,
    pub held: Replies,
    pub held_until: u64,
    /// How many more bytes of replies the client may be sent.
    pub room: isize,
    pub steps: usize,
    /// Once one frame has to wait, all after it wait too.
    pub waiting: Option<(Reason, Vec<u8>)>,
    /// Frames for spaces that the first core has borrowed.
    pub relayed: Vec<u8>,
}

impl Outcome {
    fn wait(&mut self, reason: Reason, calls: &[Call<'_>]) {
        let (_, frames) = self.waiting.get_or_insert((reason, Vec::new()));
        calls.iter().for_each(|call| frames.extend_from_slice(call.frame));
    }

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
    pub fn refuse(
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
    pub(crate) fn run_window(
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
                outcome.wait(reason, calls);
                continue;
            }
            let id = calls[0].request.space;
            let source = if is_system_space(id) { view_source(id).unwrap_or(id) } else { id };
            let space = match places.get_mut(&source) {
                Some(Place::Here(space))
                    if space.has_triggers
                        && calls.iter().any(|call| call.header.kind != kind::SELECT) =>
                {
                    self.divert(
                        origin,
                        calls.iter().map(|call| call.frame).collect::<Vec<_>>().concat(),
                    );
                    stalled.begin_diversion(&origin.client);
                    outcome.wait(Reason::Diverted, &[]);
                    continue;
                }
                Some(Place::Here(space)) => space,
                Some(Place::Leaving(_) | Place::Returning) => {
                    outcome.wait(Reason::Moving, calls);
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
            if replies.tail.capacity() == 0 {
                // Enough for small tuples, which spares the buffer from growing step by step.
                replies.tail.reserve((window.len() * 96 + bytes_to_come * 4).min(64 << 10));
            }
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
                    outcome.wait(reason, &calls[at..]);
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
        if self.space.sequence.is_some() {
            // A request that had to wait after drawing a number would waste it.
            log.reserve(call.frame.len() + 2 * WRITE_OVERHEAD_BYTES)?;
        }
        let tuple = self.space.write(call.header.kind, &call.request, log, scratch)?;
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
            outcome.held.tail.extend(out.drain(start..));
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
