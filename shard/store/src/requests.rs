//! Routing a client's frames: to their space's core, into windows to run here, or into its queue.

use std::sync::Arc;

use arrayvec::ArrayVec;
use roundhouse_spaces::Space;

use crate::Core;
use crate::client::{BACKLOG_BYTES_MAX, Client, Origin, Protocol, Replies, Requests};
use crate::core::{FIRST, Message, State};
use crate::fronts::{Front, Legacy, Memcached};
use crate::stalled::Reason;
use crate::window::Iproto;

/// A frame with this for its space runs on its connection's core.
pub const NO_SPACE: u32 = u32::MAX;

pub(crate) type Window<Call> = ArrayVec<Call, { Space::WARM_MAX }>;

/// What routing needs of a protocol.
pub(crate) trait Dialect {
    /// What finding a frame's space has read of it already.
    type Head<'a>;
    type Call<'a>;

    /// The first frame of `input`, if it is whole and for the store to run. Its space is needed only
    /// if it is `fresh`.
    fn first(input: &[u8], fresh: bool) -> Option<(&[u8], u32, Self::Head<'_>)>;

    /// Puts a frame into the window, or refuses it.
    fn add<'a>(
        frame: &'a [u8],
        head: Self::Head<'a>,
        window: &mut Window<Self::Call<'a>>,
        state: &State,
        outcome: &mut Outcome,
    );

    fn run_window(
        &self,
        core: &Core,
        state: &mut State,
        origin: &Origin,
        window: &[Self::Call<'_>],
        outcome: &mut Outcome,
        bytes_to_come: usize,
    );
}

impl Protocol {
    /// The first of some frames that the store has taken, and its space.
    pub fn split(self, frames: &[u8]) -> Option<(&[u8], u32)> {
        match self {
            Self::Iproto => Iproto::first(frames, true).map(|(frame, space, _)| (frame, space)),
            Self::Memcached { .. } => Memcached::split(frames),
            Self::Legacy => Legacy::split(frames),
        }
    }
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
    pub fn wait<'a>(&mut self, reason: Reason, frames: impl IntoIterator<Item = &'a [u8]>) {
        let (_, waiting) = self.waiting.get_or_insert((reason, Vec::new()));
        frames.into_iter().for_each(|frame| waiting.extend_from_slice(frame));
    }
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
        let client = &*origin.client;
        match client.protocol {
            Protocol::Iproto => self.run_in(&Iproto, state, origin, input, fresh, queued),
            Protocol::Memcached { value_bytes_max } => {
                let front = Memcached { core: self, value_bytes_max };
                self.run_in(&front, state, origin, input, fresh, queued)
            }
            Protocol::Legacy => {
                self.run_in(&Legacy { client }, state, origin, input, fresh, queued)
            }
        }
    }

    #[inline(never)]
    fn run_in<D: Dialect>(
        &self,
        dialect: &D,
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
        let mut window = Window::new();
        let mut abroad = Vec::<(usize, Vec<u8>)>::new();
        let mut last_route = (NO_SPACE, self.id());
        let may_leave = fresh && self.mailbox.cores() > 1;
        let mut rest = input;
        while let Some((frame, space, head)) = D::first(rest, fresh) {
            if may_leave && space != NO_SPACE {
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
            D::add(frame, head, &mut window, state, &mut outcome);
            if window.is_full() {
                dialect.run_window(self, state, origin, &window, &mut outcome, rest.len());
                window.clear();
                if let (false, Some((_, frames))) = (fresh, &mut outcome.waiting) {
                    frames.extend_from_slice(std::mem::take(&mut rest));
                }
            }
        }
        dialect.run_window(self, state, origin, &window, &mut outcome, 0);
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
