//! The connections of senders on one core, whatever their protocol and whatever carries the bytes.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{LocalBoxFuture, ready};
use futures::task::AtomicWaker;
use roundhouse_formats::scribe::Verdict;

use crate::{Call, Collector};

/// A session takes no more requests while this much is unanswered, or this much is unsent.
const UNANSWERED_BYTES_MAX: usize = 4 << 20;
const UNSENT_BYTES_MAX: usize = 1 << 20;
/// What a request counts for besides its bytes.
const REQUEST_BYTES_MIN: usize = 1 << 10;
/// A session that takes no requests is read this far ahead.
const READ_AHEAD_BYTES: usize = 256 << 10;
/// The input that a core buffers for all its sessions, in calls of the largest size.
const BUFFERED_CALLS_MAX: usize = 8;

/// The reply to a call. It may be empty.
pub type Respond = Box<dyn FnOnce(&Verdict) -> Vec<u8>>;

pub enum Request {
    /// With `follows`, it is refused if the call before it was.
    Append {
        call: Call,
        follows: bool,
        respond: Respond,
    },
    /// For a protocol with no way to say "later": the session waits until the call is taken.
    Insist(Call),
    /// Runs once all before it is answered.
    Ask(LocalBoxFuture<'static, Vec<u8>>),
    Nothing,
    /// Nothing more is read. The text is for the server's log.
    Fail(String),
}

pub trait Protocol {
    /// The request that starts `input`, and its length. `None` asks for more bytes, and must not
    /// be the answer for ever: a protocol bounds its requests. With `is_ended` no more will come.
    fn decode(&mut self, input: &[u8], is_ended: bool) -> Option<(Request, usize)>;
}

/// What the carrier must do. Each byte that it sends is reported to [`Sessions::sent`].
pub enum Action {
    Send(Vec<u8>),
    Pause(bool),
    Close,
}

#[derive(Default)]
struct Link {
    input: RefCell<Vec<u8>>,
    is_ended: Cell<bool>,
    unsent_bytes: Cell<usize>,
    waker: AtomicWaker,
}

#[derive(Default)]
struct Common {
    actions: RefCell<Vec<(usize, Action)>>,
    buffered_bytes: Cell<usize>,
    warned_at: Cell<Option<std::time::Duration>>,
}

pub struct Sessions {
    pub collector: Rc<Collector>,
    links: Vec<Option<Rc<Link>>>,
    common: Rc<Common>,
    open: usize,
}

impl Sessions {
    pub fn new(collector: Rc<Collector>) -> Self {
        Self { collector, links: Vec::new(), common: Rc::default(), open: 0 }
    }

    pub fn open_sessions(&self) -> usize {
        self.open
    }

    #[inline]
    pub fn has(&self, id: usize) -> bool {
        self.links.get(id).is_some_and(Option::is_some)
    }

    /// `id` is small, and not that of an open session.
    pub fn open(&mut self, id: usize, protocol: Box<dyn Protocol>) {
        let (link, collector) = (Rc::<Link>::default(), self.collector.clone());
        let others = collector.shared.connections.fetch_add(1, Ordering::Relaxed) as u64;
        link.is_ended
            .set(collector.stores.borrow().connections_max.is_some_and(|max| others >= max));
        self.links.resize(self.links.len().max(id + 1), None);
        (self.links[id], self.open) = (Some(link.clone()), self.open + 1);
        let mut session = Session {
            id,
            link,
            protocol,
            collector,
            common: self.common.clone(),
            used: 0,
            deciding: None,
            replies: VecDeque::new(),
            unanswered_bytes: 0,
            was_refused: false,
            is_paused: false,
        };
        self.collector.spawn(poll_fn(move |context| session.poll(context).map(Ok)));
    }

    fn link(&self, id: usize) -> &Link {
        let link = self.links[id].as_ref().expect("the session is open");
        link.waker.wake();
        link
    }

    pub fn received(&self, id: usize, bytes: &[u8]) {
        let link = self.link(id);
        if !link.is_ended.get() {
            link.input.borrow_mut().extend_from_slice(bytes);
            self.common.buffered_bytes.update(|buffered| buffered + bytes.len());
        }
    }

    /// No more input is wanted, or will come. The session closes once all it took is answered.
    pub fn end(&self, id: usize) {
        self.link(id).is_ended.set(true);
    }

    pub fn end_all(&self) {
        (0..self.links.len()).filter(|&id| self.has(id)).for_each(|id| self.end(id));
    }

    pub fn sent(&self, id: usize, bytes: usize) {
        self.link(id).unsent_bytes.update(|unsent| unsent - bytes);
    }

    /// Call it after the collector's turn.
    #[inline]
    pub fn take_actions(&mut self, mut act: impl FnMut(usize, Action)) {
        for (id, action) in self.common.actions.borrow_mut().drain(..) {
            if let Action::Close = action {
                (self.links[id], self.open) = (None, self.open - 1);
                self.collector.shared.connections.fetch_sub(1, Ordering::Relaxed);
            }
            act(id, action);
        }
    }
}

type Reply = LocalBoxFuture<'static, Vec<u8>>;

struct Session {
    id: usize,
    link: Rc<Link>,
    protocol: Box<dyn Protocol>,
    collector: Rc<Collector>,
    common: Rc<Common>,
    /// How much of the link's input has been decoded.
    used: usize,
    /// A call that its owners have yet to take or refuse. Later ones wait, which keeps their order.
    deciding: Option<(LocalBoxFuture<'static, (Reply, bool)>, usize)>,
    replies: VecDeque<(Reply, usize)>,
    unanswered_bytes: usize,
    was_refused: bool,
    is_paused: bool,
}

impl Session {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.link.waker.register(context.waker());
        let mut is_starved = false;
        while !is_starved {
            if let Some((deciding, bytes)) = &mut self.deciding
                && let Poll::Ready((reply, was_refused)) = deciding.poll_unpin(context)
            {
                self.replies.push_back((reply, *bytes));
                (self.deciding, self.was_refused) = (None, was_refused);
            }
            self.send_replies(context);
            if self.deciding.is_some()
                || self.unanswered_bytes >= UNANSWERED_BYTES_MAX
                || self.link.unsent_bytes.get() >= UNSENT_BYTES_MAX
            {
                break;
            }
            is_starved = !self.take_request();
        }
        let unread = self.tidy_input(is_starved);
        let is_settled = self.replies.is_empty() && self.link.unsent_bytes.get() == 0;
        if is_starved && self.link.is_ended.get() && is_settled {
            self.common.buffered_bytes.update(|buffered| buffered - unread);
            self.act(Action::Close);
            return Poll::Ready(());
        }
        let pause = self.link.is_ended.get() || !is_starved && unread >= READ_AHEAD_BYTES;
        if std::mem::replace(&mut self.is_paused, pause) != pause {
            self.act(Action::Pause(pause));
        }
        Poll::Pending
    }

    fn act(&self, action: Action) {
        self.common.actions.borrow_mut().push((self.id, action));
    }

    fn send_replies(&mut self, context: &mut Context<'_>) {
        while self.link.unsent_bytes.get() < UNSENT_BYTES_MAX
            && let Some((reply, bytes)) = self.replies.front_mut()
            && let Poll::Ready(reply) = reply.poll_unpin(context)
        {
            self.unanswered_bytes -= *bytes;
            self.replies.pop_front();
            if !reply.is_empty() {
                self.link.unsent_bytes.update(|unsent| unsent + reply.len());
                self.act(Action::Send(reply));
            }
        }
    }

    /// Returns whether there was one.
    fn take_request(&mut self) -> bool {
        let input = self.link.input.borrow();
        let rest = Some(&input[self.used..]).filter(|rest| !rest.is_empty());
        let decoded = rest.and_then(|rest| self.protocol.decode(rest, self.link.is_ended.get()));
        drop(input);
        let Some((request, len)) = decoded else { return false };
        self.used += len;
        self.common.buffered_bytes.update(|buffered| buffered - len);
        let (collector, bytes) = (self.collector.clone(), len.max(REQUEST_BYTES_MIN));
        let decision: LocalBoxFuture<'static, (Reply, bool)> = match request {
            Request::Nothing => return true,
            Request::Fail(cause) => {
                self.fail(&cause);
                return false;
            }
            Request::Ask(reply) => ready((reply, self.was_refused)).boxed_local(),
            Request::Append { follows: true, respond, .. } if self.was_refused => {
                ready((ready(respond(&Verdict::TryLater)).boxed_local(), true)).boxed_local()
            }
            Request::Append { mut call, respond, .. } => Box::pin(async move {
                // A call that follows this one needs to know how it was decided.
                let is_sure = call.producer.is_some();
                match collector.submit(&mut call, is_sure).await {
                    Ok(ticket) => (ticket.verdict().map(|it| respond(&it)).boxed_local(), false),
                    Err(refusal) => (ready(respond(&refusal)).boxed_local(), true),
                }
            }),
            Request::Insist(mut call) => Box::pin(async move {
                match collector.insist(&mut call).await {
                    Ok(ticket) => (ticket.verdict().map(|_| Vec::new()).boxed_local(), false),
                    Err(refusal) => {
                        let cause = if let Verdict::Refused(cause) = &refusal {
                            cause
                        } else {
                            "the server is stopping"
                        };
                        tracing::warn!("{} log messages were not taken: {cause}", call.count());
                        (ready(Vec::new()).boxed_local(), true)
                    }
                }
            }),
        };
        self.unanswered_bytes += bytes;
        self.deciding = Some((decision, bytes));
        true
    }

    /// Ends the input, and drops what is left of it.
    fn fail(&mut self, cause: &str) {
        let now = self.collector.io.now();
        if self.common.warned_at.get().is_none_or(|at| now.as_secs() > at.as_secs() + 10) {
            self.common.warned_at.set(Some(now));
            tracing::warn!("closing a log sender's connection: {cause}");
        }
        let unread = self.link.input.take().len() - std::mem::take(&mut self.used);
        self.common.buffered_bytes.update(|buffered| buffered - unread);
        self.link.is_ended.set(true);
    }

    /// Frees what has been decoded, and returns how much has not.
    fn tidy_input(&mut self, is_starved: bool) -> usize {
        let mut input = self.link.input.borrow_mut();
        let unread = input.len() - self.used;
        if self.used > 0 && self.used >= unread {
            input.drain(..std::mem::take(&mut self.used));
        }
        // Many connections are idle most of the time.
        if unread == 0 && self.replies.is_empty() {
            input.shrink_to(REQUEST_BYTES_MIN);
        }
        drop(input);
        let buffered_max =
            BUFFERED_CALLS_MAX * self.collector.shared.settings.config.max_call_size.0 as usize;
        if is_starved && unread > 1 << 20 && self.common.buffered_bytes.get() > buffered_max {
            self.fail("too many large calls are arriving at once");
            return 0;
        }
        unread
    }
}
