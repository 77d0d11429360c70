//! Routing a client's frames: to their space's core, into windows to run here, or into its queue.

use std::sync::Arc;

use arrayvec::ArrayVec;
use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::iproto::request::{SpaceRequest, space_of};
use roundhouse_formats::iproto::{Header, kind, split_frame};
use roundhouse_spaces::Space;
use roundhouse_spaces::schema::ids;

use crate::Core;
use crate::client::{BACKLOG_BYTES_MAX, Client, Origin, Requests};
use crate::core::{FIRST, Message, State};
use crate::stalled::Reason;
use crate::window::{Call, Outcome};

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
pub(crate) fn first_frame(input: &[u8]) -> Option<(&[u8], Header, &[u8])> {
    let (content, rest) = split_frame(input).ok()??;
    let (header, body) = Header::decode(content).ok()?;
    Some((&input[..input.len() - rest.len()], header, body))
}

impl Core {
    /// Takes the requests to spaces at the start of `input`, and returns their length. It stops at
    /// a frame that is incomplete or of another kind. Each is answered through
    /// [`take_replies`](Self::take_replies), now or later.
    pub fn serve(&self, client: &Arc<Client>, user: u32, input: &[u8]) -> usize {
        let origin =
            Origin { client: client.clone(), user, relayed: false, since: self.turn_began() };
        let state = &mut *self.state.borrow_mut();
        let queued = state.stalled.reason(&origin);
        let (taken, waiting) = self.run(state, &origin, input, true, queued);
        if let Some((reason, frames)) = waiting {
            self.stall(state, reason, Requests { origin, frames });
        }
        taken
    }

    pub(crate) fn serve_parcel(&self, parcel: Requests) {
        let state = &mut *self.state.borrow_mut();
        let waiting = match state.stalled.reason(&parcel.origin) {
            Some(reason) => Some((reason, parcel.frames)),
            None => self.run(state, &parcel.origin, &parcel.frames, false, None).1,
        };
        if let Some((reason, frames)) = waiting {
            self.stall(state, reason, Requests { origin: parcel.origin, frames });
        }
    }

    /// Returns how much of `input` it took, and the frames among that which have to wait. `fresh`
    /// frames come straight from the connection, and may be for other cores.
    pub(crate) fn run(
        &self,
        state: &mut State,
        origin: &Origin,
        input: &[u8],
        fresh: bool,
        queued: Option<Reason>,
    ) -> (usize, Option<(Reason, Vec<u8>)>) {
        let room = BACKLOG_BYTES_MAX as isize - origin.client.backlog_bytes() as isize;
        let mut outcome = Outcome {
            room,
            waiting: queued.map(|reason| (reason, Vec::new())),
            ..Outcome::default()
        };
        let mut window = ArrayVec::<Call<'_>, { Space::WARM_MAX }>::new();
        let mut abroad = Vec::<(usize, Vec<u8>)>::new();
        let mut last_route = (u32::MAX, self.id());
        let mut rest = input;
        while let Some((frame, header, body)) = first_frame(rest) {
            if fresh {
                let space = space_of(body).unwrap_or(u32::MAX);
                if !is_space_request(&header)
                    || header.stream != 0
                    || is_schema_change(&header, space)
                {
                    break;
                }
                if space != last_route.0 {
                    last_route = (space, state.catalog.home(space));
                }
                if last_route.1 != self.id() {
                    match abroad.iter_mut().find(|(core, _)| *core == last_route.1) {
                        Some((_, frames)) => frames.extend_from_slice(frame),
                        None => {
                            let mut frames =
                                Vec::with_capacity(if abroad.is_empty() { rest.len() } else { 0 });
                            frames.extend_from_slice(frame);
                            abroad.push((last_route.1, frames));
                        }
                    }
                    rest = &rest[frame.len()..];
                    continue;
                }
            }
            rest = &rest[frame.len()..];
            // Decoded in place: copying a request this large would cost as much as decoding it.
            window.push(Call { frame, header, request: SpaceRequest::default() });
            if let Err(error) =
                window.last_mut().expect("just pushed").request.fill(header.kind, body)
            {
                window.pop();
                outcome.refuse(frame, &header, &state.catalog, &error, 0, &state.log);
            }
            if window.is_full() {
                self.run_window(state, origin, &window, &mut outcome, rest.len());
                window.clear();
                if let (false, Some((_, frames))) = (fresh, &mut outcome.waiting) {
                    frames.extend_from_slice(std::mem::take(&mut rest));
                }
            }
        }
        self.run_window(state, origin, &window, &mut outcome, 0);
        for (core, frames) in abroad {
            self.mailbox.send(core, Message::Requests(Requests { origin: origin.clone(), frames }));
        }
        (input.len() - rest.len(), self.dispatch(state, origin, outcome))
    }

    fn dispatch(
        &self,
        state: &mut State,
        origin: &Origin,
        outcome: Outcome,
    ) -> Option<(Reason, Vec<u8>)> {
        let Outcome { mut ready, mut held, held_until, relayed, waiting, .. } = outcome;
        (ready.tally.since, held.tally.since) = (origin.since, origin.since);
        if !relayed.is_empty() {
            let origin = Origin { relayed: true, ..origin.clone() };
            self.mailbox.send(FIRST, Message::Requests(Requests { origin, frames: relayed }));
        }
        if ready.request_bytes > 0 {
            self.reply(&origin.client, ready);
        }
        if held.request_bytes > 0 {
            self.hold(state, held_until, &origin.client, held);
        }
        waiting.filter(|(_, frames)| !frames.is_empty())
    }
}
