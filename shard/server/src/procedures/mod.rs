//! Requests that run in fibers on the first core: calls, SQL, streams, and writes to spaces that
//! have triggers. Each connection's requests start in the order sent.

mod builtin;
mod connections;
mod fronts;
mod request;
mod streams;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use roundhouse_cores::Fibers;
use roundhouse_formats::Error;
use roundhouse_formats::iproto::sql::SqlRequest;
use roundhouse_formats::iproto::{Header, kind, split_frame};
use roundhouse_formats::msgpack::Value;
use roundhouse_lua::runtime::{Runtime, no_fiber};
use roundhouse_sql::Statements;
use roundhouse_store::{Client, Core, Database, Login, Protocol, Replies, Summons};

use self::connections::Connection;
use self::streams::Stream;

const STARTS_PER_TURN: usize = 256;
/// Replies gather up to this size before they count as the client's backlog.
const GATHERED_BYTES_MAX: usize = 64 << 10;
/// The requests that `box.stat` counts.
const COUNTED: [(&str, &[u64]); 7] = [
    ("CALL", &[kind::CALL, kind::CALL_16]),
    ("EVAL", &[kind::EVAL]),
    ("EXECUTE", &[kind::EXECUTE]),
    ("PREPARE", &[kind::PREPARE]),
    ("BEGIN", &[kind::BEGIN]),
    ("COMMIT", &[kind::COMMIT]),
    ("ROLLBACK", &[kind::ROLLBACK]),
];

/// Whether a request with this header needs a fiber.
#[inline]
pub fn is_procedure(header: &Header) -> bool {
    let by_kind = matches!(
        header.kind,
        kind::CALL | kind::CALL_16 | kind::EVAL | kind::EXECUTE | kind::PREPARE | kind::BEGIN
            ..=kind::ROLLBACK
    );
    by_kind || matches!(header.kind, kind::ID..=kind::UNWATCH) || header.stream != 0
}

/// Frames that one client sent together.
struct Batch {
    connection: Rc<Connection>,
    user: u32,
    frames: Vec<u8>,
    diverted: bool,
    /// When they were taken from the connection.
    since: Duration,
}

pub struct Request {
    batch: Rc<Batch>,
    user: u32,
    header: Header,
    body: Range<usize>,
    frame_bytes: usize,
}

impl Request {
    fn body(&self) -> &[u8] {
        &self.batch.frames[self.body.clone()]
    }
}

enum Waiting {
    /// With the length of the frames that have started.
    Batch(Rc<Batch>, usize),
    Opened(Rc<Connection>),
    Login(Rc<Connection>, Box<Login>),
    Ended(Rc<Connection>),
}

impl Waiting {
    fn client(&self) -> &Client {
        match self {
            Self::Batch(batch, _) => &batch.connection.client,
            Self::Opened(connection) | Self::Login(connection, _) | Self::Ended(connection) => {
                &connection.client
            }
        }
    }
}

pub struct Procedures {
    pub logs: RefCell<Option<roundhouse_logs::Logs>>,
    pub hub: RefCell<Option<Arc<roundhouse_replication::Hub>>>,
    pub database: Rc<Database>,
    lua: Option<&'static Runtime>,
    /// By client.
    connections: RefCell<HashMap<u64, Rc<Connection>>>,
    /// By kind of request.
    started: [Cell<u64>; kind::ROLLBACK as usize + 1],
    sql: Rc<Statements>,
    waiting: RefCell<VecDeque<Waiting>>,
    /// By client, then by stream id.
    streams: RefCell<HashMap<u64, HashMap<u64, Rc<Stream>>>>,
    /// The latest replies, for one client, and the log position that they wait for.
    gathered: RefCell<Option<(Arc<Client>, u64, Replies)>>,
}

impl Procedures {
    /// Runs them as a task of `core`, which is the first.
    pub fn start(core: &Rc<Core>, fibers: Rc<Fibers>, lua: Option<&'static Runtime>) -> Rc<Self> {
        let procedures = Rc::new(Self {
            logs: RefCell::default(),
            hub: RefCell::default(),
            database: Database::new(core.clone(), fibers),
            lua,
            connections: RefCell::default(),
            started: Default::default(),
            sql: lua.map_or_else(Rc::default, |_| roundhouse_lua::boxes::statements()),
            waiting: RefCell::default(),
            streams: RefCell::default(),
            gathered: RefCell::default(),
        });
        let own = procedures.clone();
        core.spawn(poll_fn(move |context| {
            own.turn(context);
            Poll::Pending
        }));
        procedures
    }

    pub fn core(&self) -> &Rc<Core> {
        &self.database.core
    }

    /// How many requests of each kind have started, by name.
    pub fn counts(procedures: Option<&Self>) -> Value {
        let of = |&kind: &u64| procedures.map_or(0, |this| this.started[kind as usize].get());
        let named =
            |(name, kinds): (&str, &[u64])| (name.into(), kinds.iter().map(of).sum::<u64>().into());
        Value::Map(COUNTED.map(named).into())
    }

    fn take_in(self: &Rc<Self>, summons: Summons) -> Option<Waiting> {
        let mut connections = self.connections.borrow_mut();
        let batch = |client: Arc<Client>, user, frames, since, diverted| {
            // A write that was sent on to a trigger can arrive before or after all else.
            let own = connections.get(&client.id()).filter(|own| Arc::ptr_eq(&own.client, &client));
            let connection =
                own.cloned().unwrap_or_else(|| self.open_connection(client, user, None));
            Some(Waiting::Batch(Rc::new(Batch { connection, user, frames, diverted, since }), 0))
        };
        match summons {
            Summons::Procedures { client, user, frames, since } => {
                batch(client, user, frames, since, false)
            }
            Summons::Diverted { client, user, frames, since } => {
                batch(client, user, frames, since, true)
            }
            Summons::Opened { client, user, peer, waits } => {
                let connection = self.open_connection(client, user, peer);
                connections.insert(connection.client.id(), connection.clone());
                waits.then_some(Waiting::Opened(connection))
            }
            Summons::Login(client, login) => {
                Some(Waiting::Login(connections[&client.id()].clone(), login))
            }
            Summons::Ended(client) => connections.remove(&client.id()).map(Waiting::Ended),
        }
    }

    fn turn(self: &Rc<Self>, context: &mut Context<'_>) {
        self.database.poll();
        self.lua.inspect(|lua| lua.events.note_schema_version(self.core().schema_version()));
        self.database.fibers.poll(context);
        while let Some(summons) = self.core().next_summons() {
            let waiting = self.take_in(summons);
            self.waiting.borrow_mut().extend(waiting);
        }
        if !self.waiting.borrow().is_empty() {
            self.start_waiting();
        }
        self.send_gathered();
    }

    fn start_waiting(self: &Rc<Self>) {
        let (mut waiting, mut postponed) = (self.waiting.take(), VecDeque::new());
        let (mut starts_left, mut behind) = (STARTS_PER_TURN, HashSet::default());
        while starts_left > 0 && !self.database.fibers.is_blocked() {
            match waiting.pop_front() {
                None => break,
                Some(next) if behind.contains(&next.client().id()) => postponed.push_back(next),
                Some(Waiting::Opened(connection)) => self.admit(connection),
                Some(Waiting::Login(connection, login)) => self.note_login(connection, *login),
                Some(Waiting::Ended(connection)) => self.end_connection(connection),
                Some(Waiting::Batch(batch, from)) => {
                    let Some(reached) = self.start_batch(&batch, from, &mut starts_left) else {
                        continue;
                    };
                    if batch.is_held_back() {
                        behind.insert(batch.connection.client.id());
                    }
                    postponed.push_back(Waiting::Batch(batch, reached));
                }
            }
        }
        if starts_left == 0 {
            self.core().wake();
        }
        postponed.append(&mut waiting);
        self.waiting.replace(postponed);
    }

    /// Starts requests from the offset `from` on. Returns how far it came, unless all have ended
    /// or yielded.
    fn start_batch(
        self: &Rc<Self>,
        batch: &Rc<Batch>,
        mut from: usize,
        starts_left: &mut usize,
    ) -> Option<usize> {
        if batch.connection.client.protocol == Protocol::Iproto {
            self.database.warm(sql_binds(&batch.frames[from..]));
        }
        while let Some((header, body)) = batch.frame_at(from) {
            if *starts_left == 0 || self.database.fibers.is_blocked() || batch.is_held_back() {
                return Some(from);
            }
            let end = body.end;
            let request = Request {
                batch: batch.clone(),
                user: batch.connection.user().filter(|_| !batch.diverted).unwrap_or(batch.user),
                header,
                body,
                frame_bytes: end - from,
            };
            self.started.get(header.kind as usize).inspect(|count| count.update(|count| count + 1));
            (from, *starts_left) = (end, *starts_left - 1);
            if header.stream == 0 { self.start_alone(request) } else { self.add_to_stream(request) }
        }
        if self.database.fibers.is_blocked() {
            return Some(from);
        }
        if batch.diverted {
            self.core().diverted_have_started(&batch.connection.client);
        } else {
            self.gather(&batch.connection.client, 0, |replies| {
                replies.started_bytes += batch.frames.len()
            });
        }
        None
    }

    fn start_alone(self: &Rc<Self>, request: Request) {
        let (procedures, fallback) = (
            self.clone(),
            Request { batch: request.batch.clone(), body: request.body.clone(), ..request },
        );
        let run =
            move || procedures.serve(&procedures.database.access(request.user, false), &request);
        match self.database.fibers.create(run) {
            Ok(fiber) => self.database.fibers.start(fiber),
            Err(cause) => self.refuse(&fallback, &no_fiber(&cause)),
        }
    }

    fn refuse(&self, request: &Request, error: &Error) {
        if request.batch.connection.client.protocol != Protocol::Iproto {
            return self.serve_front(Err(error.clone()), request);
        }
        let to = self.core().catalog().reply_to(&request.header);
        self.reply(request, 0, true, |out| to.error(error, out));
    }

    /// Answers a request once the log has committed `position`.
    fn reply(
        &self,
        request: &Request,
        position: u64,
        has_failed: bool,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        let Batch { connection, since, .. } = &*request.batch;
        self.gather_answer(
            &connection.client,
            position,
            (request.header.kind, *since),
            has_failed,
            |replies| {
                write(&mut replies.tail);
                *if request.batch.diverted {
                    &mut replies.request_bytes
                } else {
                    &mut replies.procedure_bytes
                } += request.frame_bytes;
            },
        );
    }

    /// Gathers the answer to a request of this kind, which has waited since then.
    fn gather_answer(
        &self,
        client: &Arc<Client>,
        position: u64,
        (kind, since): (u64, Duration),
        has_failed: bool,
        add: impl FnOnce(&mut Replies),
    ) {
        // Replies that travel together are timed as one.
        let is_other = |(.., replies): &(_, _, Replies)| {
            !replies.tally.is_empty() && replies.tally.since != since
        };
        if self.gathered.borrow().as_ref().is_some_and(is_other) {
            self.send_gathered();
        }
        self.gather(client, position, |replies| {
            replies.tally.since = since;
            replies.tally.count(kind);
            if has_failed {
                replies.tally.fail(kind);
            }
            add(replies);
        });
    }

    fn gather(&self, client: &Arc<Client>, position: u64, add: impl FnOnce(&mut Replies)) {
        let position = if self.core().is_committed(position) { 0 } else { position };
        let joins = |(last, waits_for, _): &(Arc<Client>, u64, Replies)| {
            Arc::ptr_eq(last, client) && *waits_for == position
        };
        if !self.gathered.borrow().as_ref().is_some_and(joins) {
            self.send_gathered();
        }
        let mut gathered = self.gathered.borrow_mut();
        let fresh = || {
            (
                client.clone(),
                position,
                Replies { tail: Vec::with_capacity(1024), ..Replies::default() },
            )
        };
        let (.., replies) = gathered.get_or_insert_with(fresh);
        add(replies);
        if replies.tail.len() > GATHERED_BYTES_MAX {
            drop(gathered);
            self.send_gathered();
        }
    }

    fn send_gathered(&self) {
        if let Some((client, position, replies)) = self.gathered.take() {
            self.core().reply_after(position, &client, replies);
        }
    }
}

/// The parameters of the SQL statements that `frames` start with. Those of a pipelined point select
/// are its key.
fn sql_binds(mut frames: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let content;
        (content, frames) = split_frame(frames).ok()??;
        let (_, body) =
            Header::decode(content).ok().filter(|(header, _)| header.kind == kind::EXECUTE)?;
        Some(SqlRequest::decode(body).ok()?.binds)
    })
}
