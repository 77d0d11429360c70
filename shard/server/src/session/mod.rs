//! One connection: its unread input, and the limits on what it has under way. This file also reads
//! IPROTO, and the other protocols have their own.

mod legacy;
mod memcached;
mod order;
mod port;
mod stats;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use roundhouse_formats::iproto::greeting::Salt;
use roundhouse_formats::iproto::reply::ReplyTo;
use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::iproto::{Header, frame_prefix, key, kind, split_frame};
use roundhouse_formats::{Code, Error, Result, refuse};
use roundhouse_lua::runtime::has_session_triggers;
use roundhouse_spaces::schema::{Right, ids};
use roundhouse_store::meters::Tally;
use roundhouse_store::{Client, Core, Login, Protocol, Replies, Summons, changes_schema};

use self::memcached::Memcached;
pub use self::port::{Front, FrontPort};
use crate::procedures::is_procedure;

/// A session takes no more requests while this many bytes of them are unanswered.
const OUTSTANDING_BYTES_MAX: usize = 1 << 20;
/// How much input the store is given at a time, unless one frame is larger.
const SERVING_BYTES: usize = 64 << 10;
/// Room in a request beside its tuple, for keys and operations.
const REQUEST_OVERHEAD_BYTES: usize = 1 << 20;

pub fn request_bytes_max(core: &Core) -> usize {
    core.shared.settings.tuple_bytes_max + REQUEST_OVERHEAD_BYTES
}

pub struct Session {
    pub client: Arc<Client>,
    user: u32,
    salt: Salt,
    input: Vec<u8>,
    /// What is still to come of a request that was refused for its size.
    unwanted_bytes: usize,
    memcached: Option<Box<Memcached>>,
    /// How much of `input` has been taken.
    taken: usize,
    /// The size of the requests that were taken and not yet answered, procedures aside.
    outstanding_bytes: usize,
    /// The size of the procedures not yet answered, and of those yet to end or yield.
    procedure_bytes: usize,
    unstarted_bytes: usize,
    /// The first core keeps state for this session, until it is told of the end.
    known_to_first_core: bool,
    /// The request under way must be answered before the next is taken.
    exclusive: bool,
    /// The next request is whole, and waits for earlier ones.
    blocked: bool,
    /// More input is ignored.
    pub ended: bool,
    /// Once it is settled, the connection is a link from another member of the replica set.
    pub becomes_link: bool,
}

impl Session {
    pub fn new(
        core: &Core,
        client: Arc<Client>,
        user: u32,
        salt: Salt,
        peer: Option<String>,
    ) -> Self {
        // memcached has no sessions that Lua could know of.
        let known_to_first_core = !matches!(client.protocol, Protocol::Memcached { .. });
        let waits = known_to_first_core && has_session_triggers();
        if known_to_first_core {
            core.summon(Summons::Opened { client: client.clone(), user, peer, waits });
        }
        Self {
            client,
            user,
            salt,
            input: Vec::new(),
            unwanted_bytes: 0,
            memcached: None,
            taken: 0,
            outstanding_bytes: waits.into(),
            procedure_bytes: 0,
            unstarted_bytes: 0,
            known_to_first_core,
            exclusive: waits,
            blocked: false,
            ended: false,
            becomes_link: false,
        }
    }

    /// A session of a protocol that has no greeting and no login.
    pub fn of_front(
        core: &Core,
        id: usize,
        front: &Front,
        peer: impl Fn() -> Option<String>,
    ) -> Self {
        let new = |protocol, user, peer| {
            Self::new(core, Client::new(protocol, core.id(), id), user, Salt::default(), peer)
        };
        match front {
            Front::Memcached(shared) => Self {
                memcached: Some(Memcached::new(shared.clone()).into()),
                ..new(
                    Protocol::Memcached { value_bytes_max: shared.value_bytes_max },
                    ids::ADMIN,
                    None,
                )
            },
            Front::Legacy(name) => {
                let catalog = core.catalog();
                let user = catalog.schema.user_named(name).filter(|user| !user.is_role);
                let mut session =
                    new(Protocol::Legacy, user.map_or(ids::GUEST, |it| it.id), peer());
                if user.is_none() {
                    let cause = format!("The user '{name}' of the 2011 protocol does not exist");
                    tracing::warn!("{cause}");
                    session.abort(core, &Code::NO_SUCH_USER.because(cause));
                }
                session
            }
        }
    }

    /// Leaves in `arrived` the replies that may leave now, if the protocol has them in order.
    #[inline]
    pub fn put_in_order(&mut self, arrived: &mut Replies) {
        self.memcached.iter_mut().for_each(|memcached| memcached.order.exchange(arrived));
    }

    #[inline]
    fn must_wait(&self) -> bool {
        self.exclusive
            || self.outstanding_bytes + self.procedure_bytes > OUTSTANDING_BYTES_MAX
            || self.client.is_behind()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.input.len()
    }

    /// Whether enough input is waiting that no more should be read.
    pub fn is_full(&self) -> bool {
        self.blocked && self.input.len() - self.taken >= SERVING_BYTES
    }

    /// Whether every whole request was answered and every reply sent.
    pub fn is_settled(&self) -> bool {
        let unanswered = self.outstanding_bytes + self.procedure_bytes + self.unstarted_bytes;
        !self.blocked && unanswered == 0 && self.client.backlog_bytes() == 0
    }

    /// Tells the first core, once, that the last request has been taken.
    pub fn announce_end(&mut self, core: &Core) {
        if self.ended && !self.blocked && std::mem::take(&mut self.known_to_first_core) {
            // Until the first core has answered, it may still send events.
            self.unstarted_bytes += 1;
            core.summon(Summons::Ended(self.client.clone()));
        }
    }

    pub fn receive(&mut self, core: &Rc<Core>, bytes: &[u8]) {
        if self.ended {
        } else if self.input.is_empty() {
            let taken = self.take_requests(core, bytes);
            self.input.extend_from_slice(&bytes[taken..]);
        } else {
            self.input.extend_from_slice(bytes);
            self.take_buffered(core);
        }
    }

    /// Goes on after `replies` have arrived, or after earlier ones were sent.
    pub fn resume(&mut self, core: &Rc<Core>, replies: &Replies) {
        self.outstanding_bytes -= replies.request_bytes;
        self.procedure_bytes -= replies.procedure_bytes;
        self.unstarted_bytes -= replies.started_bytes;
        self.exclusive &= self.outstanding_bytes > 0;
        self.user = replies.user.unwrap_or(self.user);
        if replies.ends_session {
            (self.input, self.taken, self.blocked, self.ended) = (Vec::new(), 0, false, true);
        }
        if let Some(Memcached { order, .. }) = self.memcached.as_deref() {
            core.replies_parked(&self.client, order.parked_bytes, order.next);
        }
        if self.blocked {
            self.take_buffered(core);
        }
    }

    fn take_buffered(&mut self, core: &Rc<Core>) {
        let mut input = std::mem::take(&mut self.input);
        self.taken += self.take_requests(core, &input[self.taken..]);
        if self.taken == input.len() {
            (input, self.taken) = (Vec::new(), 0);
        } else if self.taken > input.len() / 2 {
            input = input.split_off(std::mem::take(&mut self.taken));
        }
        self.input = input;
    }

    /// Returns how much of `input` it took.
    fn take_requests(&mut self, core: &Rc<Core>, input: &[u8]) -> usize {
        match self.client.protocol {
            Protocol::Iproto => self.take_iproto(core, input),
            Protocol::Memcached { .. } => self.take_commands(core, input),
            Protocol::Legacy => self.take_legacy(core, input),
        }
    }

    fn take_iproto(&mut self, core: &Rc<Core>, input: &[u8]) -> usize {
        let mut rest = input;
        loop {
            self.blocked = false;
            let (prefix, len) = match frame_prefix(rest) {
                Ok(Some((prefix, len))) if len <= request_bytes_max(core) as u64 => {
                    (prefix, prefix + len as usize)
                }
                Ok(None) => break,
                Ok(Some((_, len))) => {
                    let cause = format!(
                        "Invalid MsgPack - a request of {len} bytes is over the limit of {}",
                        request_bytes_max(core)
                    );
                    self.abort(core, &Code::INVALID_MSGPACK.because(cause));
                    return input.len();
                }
                Err(_) => {
                    self.abort(
                        core,
                        &Code::INVALID_MSGPACK.because("Invalid MsgPack - packet length"),
                    );
                    return input.len();
                }
            };
            if len > rest.len() {
                break;
            }
            self.blocked = self.must_wait();
            if self.blocked {
                break;
            }
            let serving = &rest[..rest.len().min(len.max(SERVING_BYTES))];
            let taken = match self.take_procedures(core, serving) {
                Some(taken) => taken,
                // It must see what they do up to their first yield.
                None if self.unstarted_bytes > 0 => 0,
                None => {
                    let served = core.serve(&self.client, self.user, serving);
                    let taken =
                        if served > 0 { served } else { self.take_other(core, rest, prefix, len) };
                    self.outstanding_bytes += taken;
                    taken
                }
            };
            self.blocked = taken == 0;
            if self.blocked {
                break;
            }
            rest = &rest[taken..];
        }
        input.len() - rest.len()
    }

    /// Takes the procedures that `input` starts with, if it does. Returns 0 if they have to wait.
    fn take_procedures(&mut self, core: &Core, input: &[u8]) -> Option<usize> {
        let mut rest = input;
        while let Ok(Some((content, after))) = split_frame(rest)
            && Header::decode(content).is_ok_and(|(header, _)| is_procedure(&header))
        {
            // A procedure sees all that was sent before it.
            if self.outstanding_bytes > 0 {
                return Some(0);
            }
            rest = after;
        }
        let frames =
            Some(&input[..input.len() - rest.len()]).filter(|frames| !frames.is_empty())?;
        self.summon_procedures(core, frames);
        Some(frames.len())
    }

    fn summon_procedures(&mut self, core: &Core, frames: &[u8]) {
        self.procedure_bytes += frames.len();
        self.unstarted_bytes += frames.len();
        core.summon(Summons::Procedures {
            client: self.client.clone(),
            user: self.user,
            frames: frames.to_vec(),
            since: core.turn_began(),
        });
    }

    /// Answers with `error` and ends the session, when its input cannot be followed any further.
    pub fn abort(&mut self, core: &Core, error: &Error) {
        let mut replies = Replies::default();
        refuse_connection(core, &self.client, error, &mut replies.tail);
        core.reply(&self.client, replies);
        self.ended = true;
    }

    /// Takes the first `len` bytes of `input`, a request that is not a plain one to a space.
    /// Returns 0 if it has to wait.
    fn take_other(&mut self, core: &Rc<Core>, input: &[u8], prefix: usize, len: usize) -> usize {
        let (header, answered) = match Header::decode(&input[prefix..len]) {
            Ok((header, body)) if changes_schema(&header, body) => {
                // It sees all that was sent before it, and all that follows sees it.
                if self.outstanding_bytes > 0 {
                    return 0;
                }
                self.exclusive = true;
                change_schema(core, self.client.clone(), self.user, header, body.to_vec(), len);
                return len;
            }
            Ok((header, body)) if header.kind == kind::AUTH => {
                match self.log_in(core, header, body, len) {
                    None => return len,
                    Some(outcome) => (header, outcome),
                }
            }
            Ok((header, _)) if header.kind == kind::LINK => {
                // A member sees all data, and can hold up every write.
                let allowed =
                    core.catalog().schema.check_universe(self.user, Right::READ | Right::WRITE);
                self.becomes_link = allowed.is_ok();
                self.ended |= allowed.is_ok();
                (header, allowed)
            }
            Ok((header, _)) => (header, check_ping(core, &header)),
            Err(_) => {
                let error = Code::INVALID_MSGPACK.because("Invalid MsgPack - packet header");
                (Header::default(), Err(error))
            }
        };
        let replies =
            one_reply(core, &header, len, core.turn_began(), answered, |(), to, out| to.empty(out));
        core.reply(&self.client, replies);
        len
    }

    /// Returns nothing if the first core will answer, after its triggers.
    fn log_in(
        &mut self,
        core: &Core,
        header: Header,
        body: &[u8],
        len: usize,
    ) -> Option<Result<()>> {
        let request = match NamedRequest::decode(key::USER, body) {
            Ok(request) => request,
            Err(error) => return Some(Err(error)),
        };
        let outcome = core.catalog().schema.authenticate(&self.salt, &request);
        self.user = *outcome.as_ref().unwrap_or(&self.user);
        self.exclusive = has_session_triggers();
        if self.exclusive || outcome.as_ref().is_ok() {
            // Until the first core has taken note, which bounds the notes on their way to it.
            self.procedure_bytes += len;
            let (name, unanswered) = (request.name.into(), self.exclusive.then_some(header));
            let login = Login { name, outcome: outcome.clone(), frame_bytes: len, unanswered };
            core.summon(Summons::Login(self.client.clone(), Box::new(login)));
        }
        (!self.exclusive).then(|| outcome.map(drop))
    }
}

/// Appends an error that answers no request. A memcached client would take it for another reply.
pub fn refuse_connection(core: &Core, client: &Client, error: &Error, out: &mut Vec<u8>) {
    match client.protocol {
        Protocol::Iproto => core.catalog().reply_to(&Header::default()).error(error, out),
        Protocol::Legacy => roundhouse_formats::legacy::Header::default().refuse(error, out),
        Protocol::Memcached { .. } => {}
    }
}

fn check_ping(core: &Core, header: &Header) -> Result<()> {
    if !matches!(header.kind, kind::PING | kind::NOP) {
        refuse!(UNKNOWN_REQUEST_TYPE, "Unknown request type {}", header.kind);
    }
    core.catalog().check_version(header, &core.shared)
}

fn one_reply<T>(
    core: &Core,
    header: &Header,
    request_bytes: usize,
    since: Duration,
    result: Result<T>,
    write: impl FnOnce(T, ReplyTo, &mut Vec<u8>),
) -> Replies {
    let to = core.catalog().reply_to(header);
    let mut replies = Replies { request_bytes, tally: Tally::since(since), ..Replies::default() };
    replies.tally.count(header.kind);
    match result {
        Ok(value) => write(value, to, &mut replies.tail),
        Err(error) => {
            replies.tally.fail(header.kind);
            to.error(&error, &mut replies.tail);
        }
    }
    replies
}

fn change_schema(
    origin: &Core,
    client: Arc<Client>,
    user: u32,
    header: Header,
    body: Vec<u8>,
    request_bytes: usize,
) {
    let since = origin.turn_began();
    origin.run_on(0, move |first| {
        let core = first.clone();
        first.spawn(async move {
            let result = core.change_schema(user, &header, &body).await;
            let replies =
                one_reply(&core, &header, request_bytes, since, result, |rows, to, out| {
                    let (count, rows) = (rows.len() as u32, rows.concat());
                    *out = [&to.data_head(count, rows.len(), false)[..], &rows].concat();
                });
            core.reply(&client, replies);
            Ok(())
        });
    });
}
