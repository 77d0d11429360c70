//! Requests that need a fiber, on their way to the first core, and their replies.

use std::sync::Arc;

use crate::Core;
use crate::client::{Client, Origin, Replies};
use crate::core::{FIRST, Message};

pub enum Summons {
    /// Calls, SQL and requests in streams. The session hears when each has started.
    Procedures { client: Arc<Client>, user: u32, frames: Vec<u8> },
    /// Plain requests to a space with triggers. The client's later ones wait for
    /// [`Core::diverted_have_started`].
    Diverted { client: Arc<Client>, user: u32, frames: Vec<u8> },
    /// The client will send no more.
    Ended(Arc<Client>),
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

    pub(crate) fn divert(&self, origin: &Origin, frames: Vec<u8>) {
        self.summon(Summons::Diverted { client: origin.client.clone(), user: origin.user, frames });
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
