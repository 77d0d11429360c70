//! What the first core keeps for each connection: its Lua session, and the keys that it watches.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use roundhouse_formats::iproto::reply::ReplyTo;
use roundhouse_formats::iproto::{key, kind, request};
use roundhouse_formats::msgpack::Reader;
use roundhouse_formats::{Code, Error, Result, refuse};
use roundhouse_lua::runtime::{Link, Runtime, Session, Watcher, has_session_triggers, no_fiber};
use roundhouse_store::{Access, Client, Login, Protocol, Replies};

use super::{Procedures, Request};
use crate::session::refuse_connection;

const WATCHED_KEYS_MAX: usize = 1024;
const KEY_BYTES_MAX: usize = 1024;
const ERROR_EXTENSION_FEATURE: u64 = 2;

pub(super) struct Connection {
    pub client: Arc<Client>,
    procedures: Weak<Procedures>,
    /// Absent in a server without Lua.
    session: OnceCell<Rc<Session>>,
    watchers: RefCell<HashMap<Vec<u8>, Rc<Watcher>>>,
    /// Nothing may be sent but replies, since the connection may close at any moment.
    has_ended: Cell<bool>,
}

impl Connection {
    /// The user that its next request runs as, unless that is only known from the request.
    #[inline]
    pub fn user(&self) -> Option<u32> {
        self.session.get().map(|session| session.user.get())
    }

    fn can_change_user(&self) -> bool {
        !self.has_ended.get() && !matches!(self.client.protocol, Protocol::Memcached { .. })
    }

    /// Owns its prepared statements, whether Lua or IPROTO made them.
    pub fn session_id(&self) -> u64 {
        self.session.get().map_or(self.client.id(), |session| session.id)
    }

    /// Sends what answers no request. It waits for all that Lua has seen to be committed.
    fn send(&self, sync: u64, write: impl FnOnce(ReplyTo, &mut Replies)) {
        if let Some(procedures) = self.procedures.upgrade().filter(|_| !self.has_ended.get()) {
            let to = ReplyTo { sync, schema_version: procedures.core().schema_version() };
            procedures
                .gather(&self.client, procedures.database.seen(), |replies| write(to, replies));
        }
    }
}

impl Drop for Connection {
    /// One that was made for a diverted write is never told of an end.
    fn drop(&mut self) {
        self.procedures.upgrade().inspect(|procedures| procedures.forget_session(self));
    }
}

struct WayBack(Weak<Connection>);

impl Link for WayBack {
    fn push(&self, sync: u64, value: &[u8]) -> Result<()> {
        loop {
            let Some(connection) = self.0.upgrade().filter(|open| !open.has_ended.get()) else {
                refuse!(SESSION_CLOSED, "Session is closed")
            };
            if connection.client.protocol != Protocol::Iproto {
                refuse!(UNSUPPORTED, "This session's protocol has no pushes");
            }
            if !connection.client.is_behind() {
                connection.send(sync, |to, replies| to.push(value, &mut replies.tail));
                return Ok(());
            }
            roundhouse_lua::runtime::fibers().suspend(Some(Duration::from_millis(1)));
        }
    }

    fn set_user(&self, user: u32) {
        if let Some(connection) = self.0.upgrade().filter(|open| open.can_change_user()) {
            let procedures = connection.procedures.upgrade().expect("it outlives Lua");
            procedures.gather(&connection.client, 0, |replies| replies.user = Some(user));
        }
    }
}

impl Procedures {
    pub(super) fn open_connection(
        self: &Rc<Self>,
        client: Arc<Client>,
        user: u32,
        peer: Option<String>,
    ) -> Rc<Connection> {
        let connection = Rc::new(Connection {
            client,
            procedures: Rc::downgrade(self),
            session: OnceCell::new(),
            watchers: RefCell::default(),
            has_ended: Cell::new(false),
        });
        if let Some(lua) = self.lua {
            let link = Box::new(WayBack(Rc::downgrade(&connection)));
            connection.session.get_or_init(|| lua.open_session(user, peer, Some(link)));
        }
        connection
    }

    /// Does `work` where Lua, such as a trigger, can run on the connection's behalf.
    #[inline]
    pub(super) fn in_session<T>(
        &self,
        connection: &Connection,
        access: &Rc<Access>,
        sync: u64,
        work: impl FnOnce() -> T,
    ) -> T {
        match self.lua.zip(connection.session.get()) {
            Some((lua, session)) => lua.enter(access, session, sync, work),
            None => work(),
        }
    }

    /// Starts a fiber for session triggers, which run as `admin`.
    fn run_triggers(
        self: &Rc<Self>,
        connection: Rc<Connection>,
        triggers: impl FnOnce(&Runtime) -> Result<()> + 'static,
        done: impl Fn(&Self, &Connection, Result<()>) + Clone + 'static,
    ) {
        let Some(lua) = self.lua.filter(|_| has_session_triggers()) else {
            return done(self, &connection, Ok(()));
        };
        let (this, own, finish) = (self.clone(), connection.clone(), done.clone());
        let run = move || {
            let access = this.database.access(roundhouse_spaces::schema::ids::ADMIN, false);
            finish(&this, &own, this.in_session(&own, &access, 0, || triggers(lua)));
        };
        match self.database.fibers.create(run) {
            Ok(fiber) => self.database.fibers.start(fiber),
            Err(cause) => done(self, &connection, Err(no_fiber(&cause))),
        }
    }

    /// Runs the triggers that a new session waits for. A failure ends it.
    pub(super) fn admit(self: &Rc<Self>, connection: Rc<Connection>) {
        self.run_triggers(connection, Runtime::connected, |this, connection, result| {
            this.gather(&connection.client, 0, |replies| {
                replies.request_bytes += 1;
                if let Err(error) = result {
                    refuse_connection(this.core(), &connection.client, &error, &mut replies.tail);
                    replies.ends_session = true;
                }
            });
        });
    }

    pub(super) fn note_login(self: &Rc<Self>, connection: Rc<Connection>, login: Login) {
        let Login { name, outcome, frame_bytes, unanswered } = login;
        self.gather(&connection.client, 0, |replies| replies.procedure_bytes += frame_bytes);
        if let (Ok(user), Some(session)) = (&outcome, connection.session.get()) {
            session.user.set(*user);
        }
        let Some(header) = unanswered else { return };
        let (succeeded, since) = (outcome.is_ok(), self.core().turn_began());
        let triggers = move |lua: &Runtime| lua.tried_login(&name, succeeded);
        self.run_triggers(connection, triggers, move |this, connection, result| {
            let to = this.core().catalog().reply_to(&header);
            let (client, result) = (&connection.client, result.and(outcome.clone()));
            this.gather_answer(
                client,
                this.database.seen(),
                (header.kind, since),
                result.is_err(),
                |replies| {
                    replies.request_bytes += frame_bytes;
                    match result {
                        Ok(_) => to.empty(&mut replies.tail),
                        Err(error) => to.error(&error, &mut replies.tail),
                    }
                },
            );
        });
    }

    pub(super) fn end_connection(self: &Rc<Self>, connection: Rc<Connection>) {
        self.sql.end_session(connection.session_id());
        self.end_streams(&connection.client);
        connection.has_ended.set(true);
        connection.watchers.take();
        self.gather(&connection.client, 0, |replies| replies.started_bytes += 1);
        self.run_triggers(connection, Runtime::disconnected, |this, connection, result| {
            result.unwrap_or_else(|error| tracing::error!("on_disconnect failed: {error}"));
            this.forget_session(connection);
        });
    }

    fn forget_session(&self, connection: &Connection) {
        self.lua.zip(connection.session.get()).inspect(|(lua, session)| lua.close_session(session));
    }

    pub(super) fn lua(&self) -> Result<&'static Runtime, Error> {
        self.lua.ok_or_else(|| Code::UNSUPPORTED.because("This server runs without Lua"))
    }

    /// Takes note of the features that an ID request lists.
    pub(super) fn identify(&self, request: &Request) -> Result<()> {
        let mut features =
            Reader::new(request::body_field(request.body(), key::FEATURES)?.unwrap_or(&[0x90]));
        let mut takes_error_objects = false;
        for _ in 0..features.array()? {
            takes_error_objects |= features.uint()? == ERROR_EXTENSION_FEATURE;
        }
        let session = request.batch.connection.session.get();
        session.inspect(|session| session.takes_error_objects.set(takes_error_objects));
        Ok(())
    }

    /// WATCH, which also acknowledges an event, or UNWATCH.
    pub(super) fn watch(&self, request: &Request) -> Result<()> {
        let Some(key) = request::body_field(request.body(), key::EVENT_KEY)? else {
            refuse!(MISSING_REQUEST_FIELD, "Missing mandatory field 'event key' in request")
        };
        let (key, connection) = (Reader::new(key).str()?, &request.batch.connection);
        let mut watchers = connection.watchers.borrow_mut();
        if request.header.kind == kind::UNWATCH {
            watchers.remove(key);
        } else if let Some(watcher) = watchers.get(key) {
            watcher.acknowledge();
        } else if watchers.len() == WATCHED_KEYS_MAX || key.len() > KEY_BYTES_MAX {
            refuse!(
                ILLEGAL_PARAMS,
                "A connection may watch {WATCHED_KEYS_MAX} keys, of up to {KEY_BYTES_MAX} bytes"
            );
        } else {
            let connection = Rc::downgrade(connection);
            let notify = move |watcher: &Rc<Watcher>, value: Option<Rc<[u8]>>| {
                let Some(connection) = connection.upgrade() else { return };
                connection.send(0, |to, replies| {
                    to.event(&watcher.key, value.as_deref(), &mut replies.tail)
                });
            };
            watchers.insert(key.into(), self.lua()?.events.watch(key, Box::new(notify)));
        }
        Ok(())
    }
}
