//! A core's turn over real sockets: accepting and dealing out connections, and draining them at a stop.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Context;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::LocalBoxFuture;
use roundhouse_cores::Mailbox;
use roundhouse_formats::config::Networks;
use roundhouse_io::Fault;
use roundhouse_io::ring::{Event, SecureSockets, Sockets};
use roundhouse_io::tls::ServerTls;
use roundhouse_logs::{Action, Collector, Seat, Sessions};
use roundhouse_replication::{Fencing, Hub, Links};

use crate::{FrontPort, LogPort, Shard, Wire};

const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// A stop waits this long for procedures to end and for clients to read their replies.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(5);

/// How much log input a turn takes: little while tuple requests keep coming, since they wait for it.
const LOG_BYTES_ALONE: usize = 256 << 10;
const LOG_BYTES_SHARED: usize = 24 << 10;
/// The core counts as shared for this many turns after a tuple request.
const SHARED_TURNS: u32 = 32;

#[derive(Clone)]
pub enum Guests {
    /// With the user that connections start as.
    Iproto(u32),
    Logs(Arc<LogPort>),
    Front(Arc<FrontPort>),
}

impl Guests {
    /// For a protocol with no login, its name and the networks that may use it.
    pub fn without_login(&self) -> Option<(&'static str, &Networks)> {
        match self {
            Self::Logs(port) => Some((port.name, &port.allow)),
            Self::Front(port) => Some((port.front.name(), &port.allow)),
            _ => None,
        }
    }
}

/// What a listener's connections speak.
#[derive(Clone)]
pub struct Entrance {
    pub guests: Guests,
    pub tls: Option<ServerTls>,
}

pub enum Control {
    /// Listeners are numbered from 0 in the order given.
    Listen(OwnedFd, Entrance),
    Unlisten(usize, oneshot::Sender<()>),
    Adopt(OwnedFd, Entrance),
    /// Answered once the core's sessions are closed.
    Drain(oneshot::Sender<()>),
}

/// Counts connections over all cores.
pub struct Census {
    pub accepted: AtomicUsize,
    pub open: AtomicUsize,
    pub open_max: usize,
}

struct Connections {
    sockets: SecureSockets,
    census: Arc<Census>,
    draining: bool,
    /// A script has none.
    links: Option<Links>,
}

impl Connections {
    fn act(&mut self, id: usize, action: Action) {
        match action {
            Action::Send(bytes) => self.send(id, bytes),
            Action::Pause(paused) => self.set_paused(id, paused),
            Action::Close => self.close(id),
        }
    }
}

impl Wire for Connections {
    fn send(&mut self, session: usize, bytes: Vec<u8>) {
        self.sockets.send(session, bytes);
    }

    fn set_paused(&mut self, session: usize, paused: bool) {
        self.sockets.set_paused(session, paused);
    }

    fn peer(&self, session: usize) -> Option<String> {
        self.sockets.peer(session)
    }

    fn link(&mut self, session: usize) {
        let Some(links) = &mut self.links else { return self.close(session) };
        self.sockets.set_paused(session, false);
        links.open(session);
    }

    fn sever(&mut self, session: usize) {
        self.sockets.sever(session);
    }

    fn close(&mut self, session: usize) {
        self.census.open.fetch_sub(1, Ordering::Relaxed);
        if self.draining {
            // Closing with unread input would reset the connection, and lose replies on their way.
            self.sockets.finish_sending(session);
            self.sockets.set_paused(session, false);
        } else {
            self.sockets.close(session);
        }
    }
}

pub struct Network {
    shard: Shard,
    wire: Connections,
    control: Rc<Mailbox<Control>>,
    senders: Option<Sessions>,
    /// How many turns are still to count as shared, and the space requests seen so far.
    shared_turns: (u32, u64),
    listeners: Vec<Entrance>,
    /// Listeners that rest after an error, each with its timer.
    resting: Vec<(usize, LocalBoxFuture<'static, ()>)>,
    drain: Option<(oneshot::Sender<()>, LocalBoxFuture<'static, ()>)>,
    refusing: bool,
}

impl Network {
    pub fn new(
        shard: Shard,
        logs: Option<Seat>,
        sockets: Sockets,
        control: Rc<Mailbox<Control>>,
        census: Arc<Census>,
        hub: Option<Arc<Hub>>,
    ) -> Self {
        let sockets = SecureSockets::new(sockets, shard.core.io.clone());
        let links = hub.map(|hub| Links::new(hub, shard.core.clone()));
        let wire = Connections { sockets, census, draining: false, links };
        let collector = |seat| {
            Collector::new(seat, shard.core.io.clone(), Rc::new(roundhouse_io::plain::Threads))
        };
        Self {
            senders: logs.map(collector).map(Sessions::new),
            shared_turns: (0, 0),
            shard,
            wire,
            control,
            listeners: Vec::new(),
            resting: Vec::new(),
            drain: None,
            refusing: false,
        }
    }

    /// A fault ends the process.
    pub fn turn(&mut self, context: &mut Context<'_>) {
        self.try_turn(context).unwrap_or_else(|fault| crate::serve::fail(&fault.with_advice()));
    }

    fn try_turn(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        let (core, control) = (self.shard.core.clone(), self.control.clone());
        core.begin_turn(context)?;
        control.receive(context, |message| self.obey(message));
        while let Some(event) = self.wire.sockets.next_event() {
            match event {
                Event::Received(id, bytes) => self.received(id, &bytes),
                Event::Decrypted(id, bytes) => self.received(id, &bytes),
                Event::Sent(id, bytes) => match (self.sender(id), self.link(id)) {
                    (Some(senders), _) => senders.sent(id, bytes),
                    (_, Some(links)) => links.sent(id, bytes),
                    _ => self.shard.sent(id, bytes, &mut self.wire),
                },
                Event::Ended(id) => match (self.sender(id), self.link(id)) {
                    (Some(senders), _) => senders.end(id),
                    (_, Some(links)) => links.end(id),
                    _ => self.shard.end(id, &mut self.wire),
                },
                Event::Accepted(listener, socket) => self.deal(socket, listener),
                Event::AcceptFailed(listener, error) => {
                    self.warn_once(format_args!("cannot accept connections: {error}"));
                    self.resting.push((listener, core.io.sleep(ACCEPT_AGAIN_AFTER)));
                }
            }
        }
        self.fence();
        self.shard.deliver(&mut self.wire);
        self.serve_logs(context)?;
        core.end_turn(context)?;
        self.serve_links();
        self.poll_timers(context);
        control.flush(context);
        if self.wire.sockets.flush(context) {
            core.wake();
        }
        Ok(())
    }

    #[inline]
    fn sender(&self, id: usize) -> Option<&Sessions> {
        self.senders.as_ref().filter(|senders| senders.has(id))
    }

    #[inline]
    fn link(&self, id: usize) -> Option<&Links> {
        self.wire.links.as_ref().filter(|links| links.has(id))
    }

    /// A leader's lease is checked here: after the turn's reads, and before their replies leave.
    #[inline]
    fn fence(&mut self) {
        let fencing = self.wire.links.as_mut().map_or(Fencing::None, Links::fencing);
        if fencing == Fencing::SeverClients {
            self.shard.sever_all(&mut self.wire);
        }
        if fencing != Fencing::None {
            self.senders.iter().for_each(Sessions::end_all);
        }
    }

    #[inline]
    fn serve_links(&mut self) {
        while let Some((id, action)) = self.wire.links.as_mut().and_then(Links::next_action) {
            self.wire.act(id, action);
        }
    }

    #[inline]
    fn received(&mut self, id: usize, bytes: &[u8]) {
        if let Some(senders) = self.sender(id) {
            return senders.received(id, bytes);
        }
        if let Some(links) = self.link(id) {
            return links.received(id, bytes);
        }
        self.shared_turns.0 = SHARED_TURNS;
        self.shard.received(id, bytes, &mut self.wire);
    }

    fn serve_logs(&mut self, context: &mut Context<'_>) -> Result<(), Fault> {
        let Some(senders) = &mut self.senders else { return Ok(()) };
        let ((left, seen), requests) = (self.shared_turns, self.shard.core.space_requests());
        self.shared_turns =
            (if requests == seen { left.saturating_sub(1) } else { SHARED_TURNS }, requests);
        let bytes = if self.shared_turns.0 > 0 { LOG_BYTES_SHARED } else { LOG_BYTES_ALONE };
        self.wire.sockets.set_metered_bytes(bytes);
        if senders.collector.has_work() {
            self.shard.core.slice(|| senders.collector.turn(context, bytes))?;
        }
        senders.take_actions(|id, action| self.wire.act(id, action));
        Ok(())
    }

    fn obey(&mut self, message: Control) {
        match message {
            Control::Listen(socket, entrance) => {
                self.wire.sockets.listen(socket);
                self.listeners.push(entrance);
            }
            Control::Unlisten(listener, done) => {
                self.wire.sockets.unlisten(listener);
                let _ = done.send(());
            }
            Control::Adopt(..) if self.wire.draining => {}
            Control::Adopt(socket, Entrance { guests, tls }) => {
                let id = self.wire.sockets.adopt(socket, tls);
                match guests {
                    Guests::Iproto(user) => self.shard.open(id, user, &mut self.wire),
                    Guests::Front(port) => self.shard.open_front(id, &port.front, &mut self.wire),
                    Guests::Logs(port) => {
                        let senders = self.senders.as_mut().expect("a log port has a collector");
                        self.wire.sockets.meter(id);
                        senders.open(id, (port.protocol)(senders.collector.logs()));
                    }
                }
            }
            Control::Drain(done) => {
                self.wire.draining = true;
                self.wire.sockets.stop_accepting();
                self.shard.end_all(&mut self.wire);
                self.senders.iter().for_each(Sessions::end_all);
                self.drain = Some((done, self.shard.core.io.sleep(DRAIN_TIME_MAX)));
            }
        }
    }

    /// The kernel favours one of the cores that accept, so connections are dealt out in turn.
    fn deal(&mut self, socket: OwnedFd, listener: usize) {
        let entrance = self.listeners[listener].clone();
        if let Some((name, allow)) = entrance.guests.without_login()
            && let Some(peer) =
                roundhouse_io::listener::peer_ip(&socket).filter(|&it| !allow.allows(it))
        {
            return self.warn_once(format_args!("refusing {peer} on {name}: it is not in --allow"));
        }
        let is_owner =
            matches!(entrance.guests, Guests::Iproto(roundhouse_spaces::schema::ids::ADMIN));
        let census = self.wire.census.clone();
        // The owner's socket is exempt, so that an operator can always get in.
        let admitted = |open| (open < census.open_max || is_owner).then_some(open + 1);
        if census.open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, admitted).is_err() {
            return self.warn_once(format_args!(
                "refusing connections: the limit of {} is reached",
                census.open_max
            ));
        }
        self.refusing = false;
        match census.accepted.fetch_add(1, Ordering::Relaxed) % self.control.cores() {
            core if core == self.control.core() => self.obey(Control::Adopt(socket, entrance)),
            core => self.control.send(core, Control::Adopt(socket, entrance)),
        }
    }

    fn warn_once(&mut self, warning: std::fmt::Arguments<'_>) {
        if !std::mem::replace(&mut self.refusing, true) {
            tracing::warn!("{warning}");
        }
    }

    fn poll_timers(&mut self, context: &mut Context<'_>) {
        for (listener, _) in
            self.resting.extract_if(.., |(_, timer)| timer.poll_unpin(context).is_ready())
        {
            self.wire.sockets.accept_again(listener);
        }
        let drained = self.shard.open_sessions() == 0
            && self.senders.as_ref().is_none_or(|it| it.open_sessions() == 0);
        if let Some((done, _)) =
            self.drain.take_if(|(_, deadline)| drained || deadline.poll_unpin(context).is_ready())
        {
            // The receiver is gone only if the process is ending anyway.
            let _ = done.send(());
        }
    }
}
