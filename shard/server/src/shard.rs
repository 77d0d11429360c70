//! A core's sessions, driven by whatever carries their bytes: sockets, or a test.

use std::rc::Rc;

use roundhouse_cores::Fibers;
use roundhouse_formats::Code;
use roundhouse_formats::iproto::greeting;
use roundhouse_lua::runtime::Runtime;
use roundhouse_store::{Client, Core, Database, Protocol, Replies};

use crate::procedures::Procedures;
use crate::session::{Front, Session, request_bytes_max};

/// The input that a core buffers for all its sessions, in requests of the largest size.
const BUFFERED_REQUESTS_MAX: usize = 64;

/// Where sessions' output goes. Each byte given to `send` is reported back through [`Shard::sent`].
pub trait Wire {
    fn send(&mut self, session: usize, bytes: Vec<u8>);
    fn set_paused(&mut self, session: usize, paused: bool);
    fn close(&mut self, session: usize);

    /// Takes over a connection from another member of the replica set.
    fn link(&mut self, session: usize) {
        self.close(session);
    }

    /// Breaks the connection. What is sent from now on is lost, and still reported.
    fn sever(&mut self, _session: usize) {}

    fn peer(&self, _session: usize) -> Option<String> {
        None
    }
}

/// A turn is [`Core::begin_turn`], the wire's events, [`deliver`](Self::deliver), then
/// [`Core::end_turn`].
pub struct Shard {
    pub core: Rc<Core>,
    sessions: Vec<Option<Session>>,
    open_sessions: usize,
    buffered_bytes: usize,
    instance: String,
    replies: Vec<(usize, Replies)>,
}

impl Shard {
    /// A first core that is made here has no Lua.
    pub fn new(core: Rc<Core>) -> Self {
        if core.id() == 0 {
            Procedures::start(&core, Fibers::new(core.io.clone()), None);
        }
        Self::beside_procedures(core)
    }

    /// The first core, with calls served by `lua`, whose `box.cfg` wants the database.
    pub fn with_lua(
        core: Rc<Core>,
        fibers: Rc<Fibers>,
        lua: &'static Runtime,
    ) -> (Self, Rc<Database>) {
        let database = Procedures::start(&core, fibers, Some(lua)).database.clone();
        (Self::beside_procedures(core), database)
    }

    pub(crate) fn beside_procedures(core: Rc<Core>) -> Self {
        let instance = instance_name(&core);
        Self {
            core,
            sessions: Vec::new(),
            open_sessions: 0,
            buffered_bytes: 0,
            instance,
            replies: Vec::new(),
        }
    }

    pub fn open_sessions(&self) -> usize {
        self.open_sessions
    }

    /// Greets a new connection. `id` is small, and not that of an open session.
    pub fn open(&mut self, id: usize, user: u32, wire: &mut impl Wire) {
        let salt = [self.core.io.random(), self.core.io.random()].map(u128::to_le_bytes);
        let salt = salt.as_flattened().try_into().expect("two halves make a salt");
        let (client, greeting) = (
            Client::new(Protocol::Iproto, self.core.id(), id),
            greeting::encode(&self.instance, &salt),
        );
        client.add_backlog(greeting.len());
        wire.send(id, greeting);
        self.add(id, Session::new(&self.core, client, user, salt, wire.peer(id)));
    }

    /// As [`open`](Self::open), for a protocol that has no greeting.
    pub fn open_front(&mut self, id: usize, front: &Front, wire: &mut impl Wire) {
        self.add(id, Session::of_front(&self.core, id, front, || wire.peer(id)));
    }

    fn add(&mut self, id: usize, session: Session) {
        self.sessions.resize_with(self.sessions.len().max(id + 1), || None);
        self.sessions[id] = Some(session);
        self.open_sessions += 1;
    }

    pub fn received(&mut self, id: usize, bytes: &[u8], wire: &mut impl Wire) {
        let overloaded =
            self.buffered_bytes > BUFFERED_REQUESTS_MAX * request_bytes_max(&self.core);
        self.with_session(id, wire, |session, core| {
            if overloaded && session.buffered_bytes() > 1 << 20 && !session.ended {
                session.abort(
                    core,
                    &Code::MEMORY_ISSUE.because("Too many large requests are arriving at once"),
                );
            }
            session.receive(core, bytes);
        });
    }

    /// No more input is wanted, or will come. The session closes once all it took is answered.
    pub fn end(&mut self, id: usize, wire: &mut impl Wire) {
        self.with_session(id, wire, |session, _| session.ended = true);
    }

    pub fn sever_all(&self, wire: &mut impl Wire) {
        (0..self.sessions.len())
            .filter(|&id| self.sessions[id].is_some())
            .for_each(|id| wire.sever(id));
    }

    pub fn end_all(&mut self, wire: &mut impl Wire) {
        for id in 0..self.sessions.len() {
            self.end(id, wire);
        }
    }

    pub fn sent(&mut self, id: usize, bytes: usize, wire: &mut impl Wire) {
        self.with_session(id, wire, |session, core| {
            core.replies_sent(&session.client, bytes);
            session.resume(core, &Replies::default());
        });
    }

    /// Hands the wire every reply that may leave.
    pub fn deliver(&mut self, wire: &mut impl Wire) {
        let mut replies = std::mem::take(&mut self.replies);
        self.core.take_replies(&mut replies);
        for (id, mut arrived) in replies.drain(..) {
            if arrived.severs {
                wire.sever(id);
            }
            if let Some(session) = &mut self.sessions[id] {
                session.put_in_order(&mut arrived);
            }
            arrived
                .pieces
                .drain(..)
                .chain([std::mem::take(&mut arrived.tail)])
                .for_each(|bytes| wire.send(id, bytes));
            self.with_session(id, wire, |session, core| session.resume(core, &arrived));
        }
        self.replies = replies;
    }

    fn with_session(
        &mut self,
        id: usize,
        wire: &mut impl Wire,
        act: impl FnOnce(&mut Session, &Rc<Core>),
    ) {
        // While the server stops, events still come for connections that were never sessions.
        let Some(Some(session)) = self.sessions.get_mut(id) else { return };
        self.buffered_bytes -= session.buffered_bytes();
        act(session, &self.core);
        session.announce_end(&self.core);
        if session.ended && session.is_settled() {
            let becomes_link = session.becomes_link;
            self.sessions[id] = None;
            self.open_sessions -= 1;
            return if becomes_link { wire.link(id) } else { wire.close(id) };
        }
        self.buffered_bytes += session.buffered_bytes();
        wire.set_paused(id, session.is_full());
    }
}

pub(crate) fn instance_name(core: &Core) -> String {
    let bytes = core.shared.folder.instance.to_le_bytes();
    uuid::Builder::from_random_bytes(bytes).into_uuid().to_string()
}
