//! [`Sockets`], of which some speak TLS. Whatever the protocol, its code sends and receives plain
//! bytes and counts plain bytes as sent, so its own limits hold as they do without TLS.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::task::Context;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use rustls::ServerConnection;

use super::{Event, Received, SocketId, Sockets};
use crate::Io;
use crate::tls::ServerTls;

/// For a handshake, and for a peer to take our last record.
const PATIENCE: Duration = Duration::from_secs(10);
/// Encrypted at a time, which bounds both a turn's work and the second copy of a reply.
const ENCRYPTED_BYTES_MAX: usize = 64 << 10;
/// A peer that has us write this much besides, and reads none of it, is dropped.
const UNSENT_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Open,
    /// Nothing more is sent or received.
    Failed,
    /// Sending is shut down once the last record has left.
    Finishing,
    /// The socket is closed once the last record has left.
    Closing,
}

struct Session {
    tls: ServerConnection,
    phase: Phase,
    ended: bool,
    /// Not encrypted yet, but for the first `taken` bytes.
    waiting: VecDeque<Vec<u8>>,
    taken: usize,
    /// The records that the socket has yet to send, and the plain bytes in them.
    unsent_bytes: usize,
    unsent_plain_bytes: usize,
    deadline: Option<Duration>,
}

pub struct SecureSockets {
    sockets: Sockets,
    io: Io,
    /// By socket. It stays empty while there are only plain ones.
    sessions: Vec<Option<Box<Session>>>,
    events: VecDeque<Event>,
    /// Oldest first. An entry counts only while its session has that deadline.
    deadlines: VecDeque<(Duration, SocketId)>,
    timer: Option<LocalBoxFuture<'static, ()>>,
}

impl SecureSockets {
    pub fn new(sockets: Sockets, io: Io) -> Self {
        let (sessions, events, deadlines) = Default::default();
        Self { sockets, io, sessions, events, deadlines, timer: None }
    }

    pub fn listen(&mut self, listener: OwnedFd) {
        self.sockets.listen(listener);
    }

    pub fn accept_again(&mut self, listener: usize) {
        self.sockets.accept_again(listener);
    }

    pub fn unlisten(&mut self, listener: usize) {
        self.sockets.unlisten(listener);
    }

    pub fn peer(&self, id: SocketId) -> Option<String> {
        self.sockets.peer(id)
    }

    pub fn meter(&mut self, id: SocketId) {
        self.sockets.meter(id);
    }

    #[inline]
    pub fn set_metered_bytes(&mut self, bytes: usize) {
        self.sockets.metered_bytes = bytes;
    }

    pub fn stop_accepting(&mut self) {
        self.sockets.stop_accepting();
    }

    #[inline]
    pub fn set_paused(&mut self, id: SocketId, paused: bool) {
        self.sockets.set_paused(id, paused);
    }

    /// With `tls`, what is sent waits for the handshake. If that fails, the socket ends.
    pub fn adopt(&mut self, fd: OwnedFd, tls: Option<ServerTls>) -> SocketId {
        let id = self.sockets.adopt(fd);
        if let Some(config) = tls {
            let mut tls = ServerConnection::new(config).expect("the record size is the default");
            tls.set_buffer_limit(None);
            self.sessions.resize_with(self.sessions.len().max(id + 1), || None);
            self.sessions[id] = Some(Box::new(Session {
                tls,
                phase: Phase::Open,
                ended: false,
                waiting: VecDeque::new(),
                taken: 0,
                unsent_bytes: 0,
                unsent_plain_bytes: 0,
                deadline: None,
            }));
            self.start_deadline(id);
        }
        id
    }

    #[inline]
    fn session(&mut self, id: SocketId) -> Option<&mut Session> {
        self.sessions.get_mut(id)?.as_deref_mut()
    }

    #[inline]
    pub fn send(&mut self, id: SocketId, bytes: Vec<u8>) {
        match self.session(id) {
            None => self.sockets.send(id, bytes),
            Some(_) if bytes.is_empty() => {}
            Some(session) if session.phase == Phase::Open => {
                session.waiting.push_back(bytes);
                self.advance(id);
            }
            Some(_) => self.events.push_back(Event::Sent(id, bytes.len())),
        }
    }

    /// As [`Sockets::finish_sending`].
    pub fn finish_sending(&mut self, id: SocketId) {
        if !self.take_leave(id, Phase::Finishing) {
            self.sockets.finish_sending(id);
        }
    }

    /// As [`Sockets::sever`].
    pub fn sever(&mut self, id: SocketId) {
        self.sockets.sever(id);
    }

    /// As [`Sockets::close`].
    pub fn close(&mut self, id: SocketId) {
        if !self.take_leave(id, Phase::Closing) {
            self.sockets.close(id);
        }
    }

    /// Returns whether the socket speaks TLS.
    fn take_leave(&mut self, id: SocketId, phase: Phase) -> bool {
        let Some(session) = self.session(id) else { return false };
        if std::mem::replace(&mut session.phase, phase) == Phase::Open {
            session.tls.send_close_notify();
        }
        session.waiting.clear();
        self.events.retain(|event| event.socket() != Some(id));
        self.start_deadline(id);
        self.advance(id);
        true
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            let event = self.sockets.next_event()?;
            match event.socket().filter(|&id| self.session(id).is_some()) {
                None => return Some(event),
                Some(id) => self.on_event(id, event),
            }
        }
    }

    /// Ends a turn. Returns whether work is left for the next one.
    #[inline]
    pub fn flush(&mut self, context: &mut Context<'_>) -> bool {
        if !self.deadlines.is_empty() {
            self.poll_deadlines(context);
        }
        self.sockets.flush() || !self.events.is_empty()
    }

    fn on_event(&mut self, id: SocketId, event: Event) {
        let session = self.sessions[id].as_deref_mut().expect("the socket speaks TLS");
        match event {
            Event::Sent(_, bytes) => session.unsent_bytes -= bytes,
            _ if session.phase != Phase::Open || session.ended => {}
            Event::Received(_, records) => match session.decrypt(&records) {
                Ok((plain, closed)) => {
                    self.events.extend((!plain.is_empty()).then_some(Event::Decrypted(id, plain)));
                    if closed {
                        session.end(id, &mut self.events);
                    }
                }
                Err(_) => session.fail(id, &mut self.events),
            },
            _ => session.end(id, &mut self.events),
        }
        self.advance(id);
    }

    /// Gives the socket the next records, and does what waited for the last ones to leave.
    fn advance(&mut self, id: SocketId) {
        let session = self.sessions[id].as_deref_mut().expect("the socket speaks TLS");
        if session.unsent_bytes == 0 {
            let sent = std::mem::take(&mut session.unsent_plain_bytes);
            if sent > 0 && session.phase != Phase::Closing {
                self.events.push_back(Event::Sent(id, sent));
            }
        }
        if session.phase == Phase::Open && !session.tls.is_handshaking() {
            session.deadline = None;
            session.encrypt();
        }
        let mut records = Vec::new();
        while session.tls.wants_write() {
            session.tls.write_tls(&mut records).expect("a vector takes every write");
        }
        session.unsent_bytes += records.len();
        self.sockets.send(id, records);
        match (session.phase, session.unsent_bytes) {
            (Phase::Finishing, 0) => self.sockets.finish_sending(id),
            (Phase::Closing, 0) => self.remove(id),
            (Phase::Open, UNSENT_BYTES_MAX..) => session.fail(id, &mut self.events),
            _ => {}
        }
    }

    fn remove(&mut self, id: SocketId) {
        self.sessions[id] = None;
        self.sockets.close(id);
    }

    fn start_deadline(&mut self, id: SocketId) {
        let deadline = self.io.now() + PATIENCE;
        self.session(id).expect("the socket speaks TLS").deadline = Some(deadline);
        self.deadlines.push_back((deadline, id));
    }

    fn poll_deadlines(&mut self, context: &mut Context<'_>) {
        while let Some(&(deadline, id)) = self.deadlines.front() {
            let session = self.sessions[id].as_deref_mut();
            if let Some(session) = session.filter(|session| session.deadline == Some(deadline)) {
                let sleep = || self.io.sleep(deadline.saturating_sub(self.io.now()));
                if self.timer.get_or_insert_with(sleep).poll_unpin(context).is_pending() {
                    return;
                }
                match session.phase {
                    Phase::Open => session.fail(id, &mut self.events),
                    Phase::Closing => self.remove(id),
                    Phase::Failed | Phase::Finishing => {}
                }
            }
            self.deadlines.pop_front();
            self.timer = None;
        }
    }
}

impl Event {
    #[inline]
    fn socket(&self) -> Option<SocketId> {
        match *self {
            Self::Received(id, _)
            | Self::Decrypted(id, _)
            | Self::Ended(id)
            | Self::Sent(id, _) => Some(id),
            Self::Accepted(..) | Self::AcceptFailed(..) => None,
        }
    }
}

impl Session {
    /// Returns the plain bytes, and whether the peer has said that they are its last.
    fn decrypt(&mut self, records: &Received) -> io::Result<(Vec<u8>, bool)> {
        let (mut records, mut plain, mut closed) = (&records[..], Vec::new(), false);
        while !records.is_empty() && !closed {
            self.tls.read_tls(&mut records)?;
            let state = self.tls.process_new_packets().map_err(io::Error::other)?;
            let start = plain.len();
            plain.resize(start + state.plaintext_bytes_to_read(), 0);
            self.tls.reader().read_exact(&mut plain[start..])?;
            closed = state.peer_has_closed();
        }
        Ok((plain, closed))
    }

    fn encrypt(&mut self) {
        while let Some(piece) = self.waiting.front()
            && self.unsent_plain_bytes < ENCRYPTED_BYTES_MAX
        {
            let rest = &piece[self.taken..];
            let part = &rest[..rest.len().min(ENCRYPTED_BYTES_MAX)];
            self.tls.writer().write_all(part).expect("the buffer has no limit");
            self.unsent_plain_bytes += part.len();
            self.taken += part.len();
            if self.taken == piece.len() {
                self.waiting.pop_front();
                self.taken = 0;
            }
        }
    }

    fn end(&mut self, id: SocketId, events: &mut VecDeque<Event>) {
        if self.tls.is_handshaking() {
            return self.fail(id, events);
        }
        self.ended = true;
        events.push_back(Event::Ended(id));
    }

    /// Looks to the protocol like a peer that is gone.
    fn fail(&mut self, id: SocketId, events: &mut VecDeque<Event>) {
        let waiting: usize = self.waiting.drain(..).map(|piece| piece.len()).sum();
        let dropped = waiting - self.taken + self.unsent_plain_bytes;
        (self.phase, self.taken, self.unsent_plain_bytes) = (Phase::Failed, 0, 0);
        if !std::mem::replace(&mut self.ended, true) {
            events.push_back(Event::Ended(id));
        }
        events.push_back(Event::Sent(id, dropped));
    }
}
