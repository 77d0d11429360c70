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
use roundhouse_io::Fault;
use roundhouse_io::ring::{Event, SecureSockets, Sockets};
use roundhouse_io::tls::ServerTls;

use crate::{Shard, Wire};

const ACCEPT_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// A stop waits this long for procedures to end and for clients to read their replies.
const DRAIN_TIME_MAX: Duration = Duration::from_secs(5);

/// A listening socket, and the user that its connections start as.
pub struct Listener {
    pub socket: OwnedFd,
    pub user: u32,
    pub tls: Option<ServerTls>,
}

pub enum Control {
    /// Listeners are numbered from 0 in the order given.
    Listen(Listener),
    Unlisten(usize, oneshot::Sender<()>),
    Adopt(OwnedFd, u32, Option<ServerTls>),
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
    listeners: Vec<(u32, Option<ServerTls>)>,
    /// Listeners that rest after an error, each with its timer.
    resting: Vec<(usize, LocalBoxFuture<'static, ()>)>,
    drain: Option<(oneshot::Sender<()>, LocalBoxFuture<'static, ()>)>,
    refusing: bool,
}

impl Network {
    pub fn new(
        shard: Shard,
        sockets: Sockets,
        control: Rc<Mailbox<Control>>,
        census: Arc<Census>,
    ) -> Self {
        let sockets = SecureSockets::new(sockets, shard.core.io.clone());
        let wire = Connections { sockets, census, draining: false };
        Self {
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
                Event::Received(id, bytes) => self.shard.received(id, &bytes, &mut self.wire),
                Event::Decrypted(id, bytes) => self.shard.received(id, &bytes, &mut self.wire),
                Event::Sent(id, bytes) => self.shard.sent(id, bytes, &mut self.wire),
                Event::Ended(id) => self.shard.end(id, &mut self.wire),
                Event::Accepted(listener, socket) => self.deal(socket, listener),
                Event::AcceptFailed(listener, error) => {
                    self.warn_once(format_args!("cannot accept connections: {error}"));
                    self.resting.push((listener, core.io.sleep(ACCEPT_AGAIN_AFTER)));
                }
            }
        }
        self.shard.deliver(&mut self.wire);
        core.end_turn(context)?;
        self.poll_timers(context);
        control.flush(context);
        if self.wire.sockets.flush(context) {
            core.wake();
        }
        Ok(())
    }

    fn obey(&mut self, message: Control) {
        match message {
            Control::Listen(Listener { socket, user, tls }) => {
                self.wire.sockets.listen(socket);
                self.listeners.push((user, tls));
            }
            Control::Unlisten(listener, done) => {
                self.wire.sockets.unlisten(listener);
                let _ = done.send(());
            }
            Control::Adopt(..) if self.wire.draining => {}
            Control::Adopt(socket, user, tls) => {
                let id = self.wire.sockets.adopt(socket, tls);
                self.shard.open(id, user, &mut self.wire);
            }
            Control::Drain(done) => {
                self.wire.draining = true;
                self.wire.sockets.stop_accepting();
                self.shard.end_all(&mut self.wire);
                self.drain = Some((done, self.shard.core.io.sleep(DRAIN_TIME_MAX)));
            }
        }
    }

    /// The kernel favours one of the cores that accept, so connections are dealt out in turn.
    fn deal(&mut self, socket: OwnedFd, listener: usize) {
        let (user, tls) = self.listeners[listener].clone();
        let census = self.wire.census.clone();
        // The owner's socket is exempt, so that an operator can always get in.
        let admitted = |open| {
            (open < census.open_max || user != roundhouse_spaces::schema::ids::GUEST)
                .then_some(open + 1)
        };
        if census.open.fetch_update(Ordering::Relaxed, Ordering::Relaxed, admitted).is_err() {
            return self.warn_once(format_args!(
                "refusing connections: the limit of {} is reached",
                census.open_max
            ));
        }
        self.refusing = false;
        match census.accepted.fetch_add(1, Ordering::Relaxed) % self.control.cores() {
            core if core == self.control.core() => self.obey(Control::Adopt(socket, user, tls)),
            core => self.control.send(core, Control::Adopt(socket, user, tls)),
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
        let drained = self.shard.open_sessions() == 0;
        if let Some((done, _)) =
            self.drain.take_if(|(_, deadline)| drained || deadline.poll_unpin(context).is_ready())
        {
            // The receiver is gone only if the process is ending anyway.
            let _ = done.send(());
        }
    }
}
