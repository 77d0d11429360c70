//! The links that other members have opened to one core, over whatever carries their bytes.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::Read;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use roundhouse_io::Io;
use roundhouse_logs::Action;
use roundhouse_store::Core;

use crate::Hub;
use crate::link::{Link, Pipe};
use crate::trouble::{Outcome, Trouble, until, within};

/// A member that says nothing or reads nothing for this long is dropped.
pub(crate) const SILENCE_MAX: Duration = Duration::from_secs(30);
const UNSENT_BYTES_MAX: usize = 2 << 20;
/// Only questions and offsets come this way.
const UNREAD_BYTES_MAX: usize = 1 << 20;

type Actions = Rc<RefCell<VecDeque<(usize, Action)>>>;

#[derive(Default)]
struct Socket {
    unread: RefCell<VecDeque<u8>>,
    unsent_bytes: Cell<usize>,
    has_ended: Cell<bool>,
}

pub(crate) struct Accepted {
    io: Io,
    id: usize,
    socket: Rc<Socket>,
    actions: Actions,
}

impl Socket {
    fn check_open(&self) -> Outcome {
        if self.has_ended.get() { Err(Trouble::Gone("it closed the link".into())) } else { Ok(()) }
    }

    async fn unsent_below(&self, io: &Io, bytes: usize) -> Outcome {
        let is_over = || self.unsent_bytes.get() < bytes || self.has_ended.get();
        within(io, SILENCE_MAX, until(|| is_over().then(|| self.check_open()))).await
    }
}

impl Pipe for Accepted {
    const FRAME_BYTES_MAX: usize = UNREAD_BYTES_MAX;

    async fn read(&mut self, buffer: &mut [u8]) -> Outcome<usize> {
        until(|| match self.socket.unread.borrow_mut().read(buffer) {
            Ok(len @ 1..) => Some(Ok(len)),
            _ => self.socket.check_open().err().map(Err),
        })
        .await
    }

    async fn write(&mut self, bytes: Vec<u8>) -> Outcome {
        self.socket.unsent_below(&self.io, UNSENT_BYTES_MAX).await?;
        self.socket.unsent_bytes.update(|unsent| unsent + bytes.len());
        self.actions.borrow_mut().push_back((self.id, Action::Send(bytes)));
        Ok(())
    }
}

/// What a core must do before it sends any reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fencing {
    None,
    /// This server has stopped leading, so senders of logs should look for the leader.
    EndSenders,
    /// Another may lead by now, so a client that took this server for the leader must get nothing.
    SeverClients,
}

pub struct Links {
    hub: Arc<Hub>,
    core: Rc<Core>,
    /// By the id of the socket.
    open: Vec<Option<Rc<Socket>>>,
    actions: Actions,
    /// The hub's counts of step-downs and of lapses, as last seen.
    seen: (u64, u64),
    was_expired: bool,
}

impl Links {
    pub fn new(hub: Arc<Hub>, core: Rc<Core>) -> Self {
        let (open, actions, seen, was_expired) = Default::default();
        Self { hub, core, open, actions, seen, was_expired }
    }

    /// Ask after running requests, and before sending their replies.
    #[inline]
    pub fn fencing(&mut self) -> Fencing {
        let is_expired = self.hub.lease_has_expired();
        let has_just_expired = is_expired && !self.was_expired;
        let now =
            (self.hub.step_downs.load(Ordering::SeqCst), self.hub.lapses.load(Ordering::SeqCst));
        self.was_expired = is_expired;
        match std::mem::replace(&mut self.seen, now) {
            (_, lapses) if has_just_expired || lapses != now.1 => Fencing::SeverClients,
            (step_downs, _) if step_downs != now.0 => Fencing::EndSenders,
            _ => Fencing::None,
        }
    }

    #[inline]
    pub fn has(&self, id: usize) -> bool {
        self.open.get(id).is_some_and(Option::is_some)
    }

    /// Takes over a connection whose user may replicate.
    pub fn open(&mut self, id: usize) {
        let (hub, core, socket) = (self.hub.clone(), self.core.clone(), Rc::<Socket>::default());
        self.open.resize(self.open.len().max(id + 1), None);
        self.open[id] = Some(socket.clone());
        let (io, actions) = (core.io.clone(), self.actions.clone());
        let pipe = Accepted { io, id, socket: socket.clone(), actions: actions.clone() };
        self.core.spawn(async move {
            crate::answer::serve(&core, &hub, Link::new(pipe)).await?;
            // The peer may be gone, which is as good.
            drop(socket.unsent_below(&core.io, 1).await);
            actions.borrow_mut().push_back((id, Action::Close));
            Ok(())
        });
    }

    fn socket(&self, id: usize) -> &Socket {
        self.open[id].as_ref().expect("the link is open")
    }

    pub fn received(&self, id: usize, bytes: &[u8]) {
        let socket = self.socket(id);
        let mut unread = socket.unread.borrow_mut();
        socket.has_ended.update(|has_ended| has_ended || unread.len() > UNREAD_BYTES_MAX);
        unread.extend(if socket.has_ended.get() { &[] } else { bytes });
    }

    pub fn sent(&self, id: usize, bytes: usize) {
        self.socket(id).unsent_bytes.update(|unsent| unsent - bytes);
    }

    pub fn end(&self, id: usize) {
        self.socket(id).has_ended.set(true);
    }

    /// Call it after the core's tasks have had their turn.
    #[inline]
    pub fn next_action(&mut self) -> Option<(usize, Action)> {
        let next = self.actions.borrow_mut().pop_front()?;
        if let (id, Action::Close) = next {
            self.open[id] = None;
        }
        Some(next)
    }
}
