//! Requests that need a fiber, on their way to the first core, and their replies.

use std::sync::Arc;
use std::time::Duration;

use roundhouse_formats::Result;
use roundhouse_formats::iproto::Header;

use crate::Core;
use crate::client::{Client, Origin, Replies};
use crate::core::{FIRST, Message};
use crate::requests::Outcome;
use crate::stalled::{Reason, Stalled};

pub enum Summons {
    /// Calls, SQL and requests in streams. The session hears when each has started.
    Procedures {
        client: Arc<Client>,
        user: u32,
        frames: Vec<u8>,
        since: Duration,
    },
    /// Plain requests to a space with triggers. The client's later ones wait for
    /// [`Core::diverted_have_started`].
    Diverted {
        client: Arc<Client>,
        user: u32,
        frames: Vec<u8>,
        since: Duration,
    },
    /// A new connection. One that `waits` for triggers counts them as a request of one byte.
    Opened {
        client: Arc<Client>,
        user: u32,
        peer: Option<String>,
        waits: bool,
    },
    Login(Arc<Client>, Box<Login>),
    /// The client will send no more. It counts this as one byte that has yet to start.
    Ended(Arc<Client>),
}

/// An AUTH request that its session has checked.
pub struct Login {
    pub name: Vec<u8>,
    pub outcome: Result<u32>,
    /// It counts as a procedure of this size until the first core has taken note.
    pub frame_bytes: usize,
    /// Set if the first core is to answer it, after its triggers.
    pub unanswered: Option<Header>,
}

impl Core {
    pub fn summon(&self, summons: Summons) {
        if self.id() == FIRST {
            self.summoned.borrow_mut().push_back(summons);
        } else {
            self.mailbox.send(FIRST, Message::Summons(summons));
        }
    }

    /// On the first core. Each session limits what it has under way, which bounds this queue.
    pub fn next_summons(&self) -> Option<Summons> {
        self.summoned.borrow_mut().pop_front()
    }

    /// Sends frames to a fiber, and has the client's later ones wait.
    pub(crate) fn divert(
        &self,
        stalled: &mut Stalled,
        origin: &Origin,
        frames: Vec<u8>,
        outcome: &mut Outcome,
    ) {
        let Origin { client, user, since, .. } = origin.clone();
        stalled.begin_diversion(&client);
        outcome.wait(Reason::Diverted, []);
        self.summon(Summons::Diverted { client, user, frames, since });
    }

    pub fn diverted_have_started(&self, client: &Client) {
        self.state.borrow_mut().stalled.end_diversion(client);
        self.wake();
    }

    pub fn is_committed(&self, position: u64) -> bool {
        self.state.borrow().log.writer.committed().covers(position)
    }

    /// Sends a client replies once this core's log has committed `position`.
    pub fn reply_after(&self, position: u64, client: &Arc<Client>, replies: Replies) {
        self.hold(&mut self.state.borrow_mut(), position, client, replies);
    }
}
