//! Requests that cannot run yet. A client's requests run in order on each core, so the ones behind
//! them wait too; other clients do not. Each session limits what it has under way, which bounds this.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use roundhouse_formats::memcached::Frame;

use crate::Core;
use crate::client::{Client, Origin, Requests};
use crate::core::State;

/// How many long selects get a slice in one turn.
const SLICES_PER_TURN: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    /// The log has no room at the moment.
    Log,
    /// The client is not reading its replies.
    Backlog,
    /// The space is on its way to another core.
    Moving,
    /// Earlier requests went to a fiber, which has not run them yet.
    Diverted,
    /// The request has used up its share of this turn.
    Slice,
}

/// Relayed requests queue apart, so that a hand-over can take them back to their home core.
type Key = (u64, bool);

fn key(origin: &Origin) -> Key {
    (origin.client.id(), origin.relayed)
}

struct Queue {
    reason: Reason,
    parcels: VecDeque<Requests>,
}

impl Queue {
    /// Whether its client is behind, with nothing here that its unsent replies are waiting for.
    /// Such a request is the client's oldest, so it starts a parcel, and may go ahead of the others.
    fn must_wait_for_client(&mut self) -> bool {
        let client = &self.parcels[0].origin.client;
        let Some(awaited) = client.awaited() else { return client.is_behind() };
        let starts_with_it = |parcel: &Requests| {
            Frame::first(&parcel.frames).is_some_and(|it| it.number() == awaited)
        };
        let Some(at) = self.parcels.iter().position(starts_with_it) else {
            return client.is_behind();
        };
        if at > 0 {
            let Requests { origin, frames } = &mut self.parcels[at];
            let bytes = Frame::first(frames).expect("just seen").0.len();
            let alone =
                Requests { origin: origin.clone(), frames: frames.drain(..bytes).collect() };
            self.parcels.push_front(alone);
        }
        false
    }
}

#[derive(Default)]
pub(crate) struct Stalled {
    queues: HashMap<Key, Queue>,
    /// Whose turn it is.
    line: VecDeque<Key>,
    /// The clients whose diverted requests have not started.
    diverted: HashSet<u64>,
}

impl Stalled {
    /// Why earlier requests of this client are waiting, if any are.
    #[inline]
    pub fn reason(&self, origin: &Origin) -> Option<Reason> {
        let diverted = || self.diverted.contains(&origin.client.id()).then_some(Reason::Diverted);
        self.queues.get(&key(origin)).map(|queue| queue.reason).or_else(diverted)
    }

    pub fn begin_diversion(&mut self, client: &Client) {
        self.diverted.insert(client.id());
    }

    pub fn end_diversion(&mut self, client: &Client) {
        self.diverted.remove(&client.id());
    }

    fn queue(&mut self, origin: &Origin, reason: Reason) -> &mut VecDeque<Requests> {
        let queue = self.queues.entry(key(origin)).or_insert_with(|| {
            self.line.push_back(key(origin));
            Queue { reason, parcels: VecDeque::new() }
        });
        &mut queue.parcels
    }

    /// Takes out the relayed requests for a space that is going home, oldest first for each client.
    pub fn recall(&mut self, space: u32) -> Vec<Requests> {
        let mut recalled = Vec::new();
        for key in self.line.iter().filter(|(_, relayed)| *relayed) {
            for parcel in self.queues.get_mut(key).into_iter().flat_map(|queue| &mut queue.parcels)
            {
                let (all, mut frames) = (std::mem::take(&mut parcel.frames), Vec::new());
                let mut rest = &all[..];
                while let Some((frame, wanted)) = parcel.origin.client.protocol.split(rest) {
                    if wanted == space { &mut frames } else { &mut parcel.frames }
                        .extend_from_slice(frame);
                    rest = &rest[frame.len()..];
                }
                recalled.push(Requests {
                    origin: Origin { relayed: false, ..parcel.origin.clone() },
                    frames,
                });
            }
        }
        recalled.retain(|parcel| !parcel.frames.is_empty());
        // An emptied queue may be waiting for a client that never catches up, and must not linger.
        self.queues.retain(|_, queue| queue.parcels.iter().any(|parcel| !parcel.frames.is_empty()));
        self.line.retain(|key| self.queues.contains_key(key));
        recalled
    }

    /// Puts recalled requests ahead of those that their clients sent since.
    pub fn resume(&mut self, recalled: Vec<Requests>) {
        for parcel in recalled.into_iter().rev() {
            self.queue(&parcel.origin, Reason::Moving).push_front(parcel);
        }
    }
}

impl Core {
    pub(crate) fn stall(&self, state: &mut State, reason: Reason, parcel: Requests) {
        state.stalled.queue(&parcel.origin, reason).push_back(parcel);
        // The reason may be gone already, with no event to come.
        self.wake();
    }

    pub(crate) fn retry_stalled(&self) {
        let state = &mut *self.state.borrow_mut();
        let (mut log_is_busy, mut slices) = (false, 0);
        let mut served = Vec::new();
        for _ in 0..state.stalled.line.len() {
            let key = state.stalled.line.pop_front().expect("counted above");
            let queue = state.stalled.queues.get_mut(&key).expect("it is in line");
            let hopeless = match queue.reason {
                _ if state.stalled.diverted.contains(&key.0) => true,
                Reason::Log => log_is_busy,
                Reason::Backlog => queue.must_wait_for_client(),
                Reason::Slice => slices == SLICES_PER_TURN,
                Reason::Moving | Reason::Diverted => false,
            };
            if hopeless {
                state.stalled.line.push_back(key);
                continue;
            }
            let mut queue = state.stalled.queues.remove(&key).expect("just seen");
            let was_sliced = queue.reason == Reason::Slice;
            slices += usize::from(was_sliced);
            let waits = if was_sliced {
                self.slice(|| self.run_queue(state, &mut queue))
            } else {
                self.run_queue(state, &mut queue)
            };
            if was_sliced || waits && matches!(queue.reason, Reason::Slice | Reason::Backlog) {
                self.wake();
            }
            if waits {
                log_is_busy |= queue.reason == Reason::Log;
                state.stalled.queues.insert(key, queue);
                served.push(key);
            }
        }
        state.stalled.line.extend(served);
    }

    /// Returns whether some of the queue still waits.
    fn run_queue(&self, state: &mut State, queue: &mut Queue) -> bool {
        while let Some(parcel) = queue.parcels.front_mut() {
            if let (_, Some(waiting)) = self.run(state, &parcel.origin, &parcel.frames, false, None)
            {
                (queue.reason, parcel.frames) = waiting;
                return true;
            }
            let client = queue.parcels.pop_front().expect("just run").origin.client;
            if state.stalled.diverted.contains(&client.id()) {
                queue.reason = Reason::Diverted;
                return !queue.parcels.is_empty();
            }
        }
        false
    }
}
