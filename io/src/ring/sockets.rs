//! Listeners and stream sockets on the ring: multishot accept and receive, and one send per socket
//! per turn.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::rc::Rc;

use io_uring::{cqueue, opcode, squeue, types};
use nix::libc;
use nix::sys::socket::{self, Shutdown};
use slab::Slab;

pub use super::buffers::Received;
use super::buffers::{self, BufferPool};
use super::{Completion, Purpose, Ring};

/// Queued pieces are joined up to this size, and a send takes at most this much, because the
/// kernel copies it on this core's time.
const SEND_BYTES_MAX: usize = 256 << 10;
/// What a receive counts for against the meter, however little it brought.
const RECEIVE_COST_MIN: usize = 2 << 10;

/// Reused once its socket is closed, but never while an event for it could still arrive.
pub type SocketId = usize;

pub enum Event {
    /// From the listener with this number.
    Accepted(usize, OwnedFd),
    /// The listener rests until [`Sockets::accept_again`].
    AcceptFailed(usize, io::Error),
    Received(SocketId, Received),
    /// Takes the place of `Received` on a socket that speaks TLS.
    Decrypted(SocketId, Vec<u8>),
    /// The peer will send no more, but may still be reading.
    Ended(SocketId),
    /// This many queued bytes are gone: sent, or dropped because the peer is gone.
    Sent(SocketId, usize),
}

struct Socket {
    fd: OwnedFd,
    /// The first piece must stay in place while `sending`.
    queue: VecDeque<Vec<u8>>,
    /// How much of the first piece has been sent.
    sent: usize,
    sending: bool,
    send_scheduled: bool,
    /// A receive is in the kernel, or in line to go there.
    receiving: bool,
    paused: bool,
    ended: bool,
    closed: bool,
    /// For a metered socket, the size of its last receive.
    metered: Option<usize>,
}

pub struct Sockets {
    ring: Rc<Ring>,
    pool: Rc<BufferPool>,
    metered_pool: Rc<BufferPool>,
    /// Each with whether it is still wanted. It is closed once its last accept has ended.
    listeners: Vec<(Option<OwnedFd>, bool)>,
    sockets: Slab<Socket>,
    to_send: Vec<SocketId>,
    to_receive: VecDeque<SocketId>,
    metered_to_receive: VecDeque<SocketId>,
    /// About how much all metered sockets receive in one turn.
    pub metered_bytes: usize,
}

impl Sockets {
    /// A ring can have one of these.
    pub fn new(ring: Rc<Ring>) -> io::Result<Self> {
        Ok(Self {
            pool: BufferPool::register(&ring, buffers::FOR_REQUESTS)?,
            metered_pool: BufferPool::register(&ring, buffers::FOR_METERED)?,
            ring,
            listeners: Vec::new(),
            sockets: Slab::new(),
            to_send: Vec::new(),
            to_receive: VecDeque::new(),
            metered_to_receive: VecDeque::new(),
            metered_bytes: buffers::FOR_METERED.buffer_bytes,
        })
    }

    /// Listeners are numbered from 0 in the order given.
    pub fn listen(&mut self, listener: OwnedFd) {
        self.listeners.push((Some(listener), true));
        self.accept_again(self.listeners.len() - 1);
    }

    pub fn accept_again(&mut self, listener: usize) {
        match &mut self.listeners[listener] {
            (Some(socket), true) => {
                let accept = opcode::AcceptMulti::new(types::Fd(socket.as_raw_fd()))
                    .flags(libc::SOCK_CLOEXEC);
                // SAFETY: a multishot accept refers to no memory, and its listener outlives it.
                unsafe { self.ring.push(accept.build(), Purpose::Accept, listener) };
            }
            (socket, _) => *socket = None,
        }
    }

    pub fn unlisten(&mut self, listener: usize) {
        self.listeners[listener].1 = false;
        self.cancel(Purpose::Accept, listener);
    }

    pub fn stop_accepting(&mut self) {
        (0..self.listeners.len()).for_each(|listener| self.unlisten(listener));
    }

    /// The other end's address, as Tarantool writes it.
    pub fn peer(&self, id: SocketId) -> Option<String> {
        let peer = socket2::SockRef::from(&self.sockets[id].fd).peer_addr().ok()?;
        Some(peer.as_socket().map_or_else(|| "unix/:(socket)".into(), |peer| peer.to_string()))
    }

    fn cancel(&self, purpose: Purpose, key: usize) {
        // SAFETY: a cancellation refers to no memory.
        unsafe {
            self.ring.push(opcode::AsyncCancel::new(purpose.tag(key)).build(), Purpose::Ignored, 0)
        };
    }

    /// Takes over a connected socket and starts receiving.
    pub fn adopt(&mut self, fd: OwnedFd) -> SocketId {
        let id = self.sockets.insert(Socket {
            fd,
            queue: VecDeque::new(),
            sent: 0,
            sending: false,
            send_scheduled: false,
            receiving: false,
            paused: false,
            ended: false,
            closed: false,
            metered: None,
        });
        self.advance(id);
        id
    }

    /// Has a socket that was just adopted take turns with its like, within `metered_bytes`.
    pub fn meter(&mut self, id: SocketId) {
        self.sockets[id].metered = Some(0);
    }

    /// Data that the kernel has already taken in is still delivered after a pause.
    pub fn set_paused(&mut self, id: SocketId, paused: bool) {
        let socket = &mut self.sockets[id];
        if std::mem::replace(&mut socket.paused, paused) != paused {
            if paused && socket.receiving {
                self.cancel(Purpose::Receive, id);
            }
            self.advance(id);
        }
    }

    pub fn send(&mut self, id: SocketId, bytes: Vec<u8>) {
        let socket = &mut self.sockets[id];
        let last_is_free = socket.queue.len() > usize::from(socket.sending);
        match socket.queue.back_mut() {
            Some(last) if last_is_free && last.len() + bytes.len() <= SEND_BYTES_MAX => {
                last.extend_from_slice(&bytes)
            }
            _ if bytes.is_empty() => {}
            _ => socket.queue.push_back(bytes),
        }
        self.advance(id);
    }

    /// Tells the peer that nothing more will come. All that was queued must have been sent.
    pub fn finish_sending(&mut self, id: SocketId) {
        // This fails only if the peer is gone already.
        let _ = socket::shutdown(self.sockets[id].fd.as_raw_fd(), Shutdown::Write);
    }

    /// Breaks the connection as its peer could: nothing more is sent, and it ends.
    pub fn sever(&mut self, id: SocketId) {
        // This fails only if the peer is gone already.
        let _ = socket::shutdown(self.sockets[id].fd.as_raw_fd(), Shutdown::Both);
    }

    /// Drops what is still queued. No more events arrive for the socket.
    pub fn close(&mut self, id: SocketId) {
        self.set_paused(id, true);
        self.sockets[id].closed = true;
        if self.sockets[id].sending {
            self.cancel(Purpose::Send, id);
        }
        self.advance(id);
    }

    /// Schedules what the socket's state calls for.
    fn advance(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id];
        if socket.closed {
            if !(socket.sending || socket.send_scheduled || socket.receiving) {
                self.sockets.remove(id);
            }
            return;
        }
        if !(socket.sending || socket.send_scheduled || socket.queue.is_empty()) {
            socket.send_scheduled = true;
            self.to_send.push(id);
        }
        if !(socket.receiving || socket.paused || socket.ended) {
            socket.receiving = true;
            match socket.metered {
                Some(_) => self.metered_to_receive.push_back(id),
                None => self.to_receive.push_back(id),
            }
        }
    }

    /// Ends a turn. Returns whether work is left for the next one.
    pub fn flush(&mut self) -> bool {
        let mut to_send = std::mem::take(&mut self.to_send);
        to_send.drain(..).for_each(|id| self.start_send(id));
        self.to_send = to_send;
        // More would find the buffers used up, and all go to the back of the line again.
        for _ in 0..buffers::FOR_REQUESTS.count {
            let Some(id) = self.to_receive.pop_front() else { break };
            self.start_receive(id);
        }
        let mut spent = 0;
        while spent < self.metered_bytes
            && let Some(id) = self.metered_to_receive.pop_front()
        {
            spent += self.sockets[id].metered.unwrap_or(0).max(RECEIVE_COST_MIN);
            self.start_receive(id);
        }
        !self.to_receive.is_empty()
            || !self.metered_to_receive.is_empty()
            || !self.ring.socket_completions.borrow().is_empty()
    }

    fn start_send(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id];
        socket.send_scheduled = false;
        if socket.closed {
            return self.advance(id);
        }
        socket.sending = true;
        let bytes = &socket.queue[0][socket.sent..];
        let send = opcode::Send::new(
            types::Fd(socket.fd.as_raw_fd()),
            bytes.as_ptr(),
            bytes.len().min(SEND_BYTES_MAX) as u32,
        );
        // SAFETY: while `sending`, the first piece is not touched and the socket is not removed.
        unsafe { self.ring.push(send.flags(libc::MSG_NOSIGNAL).build(), Purpose::Send, id) };
    }

    fn start_receive(&mut self, id: SocketId) {
        let socket = &mut self.sockets[id];
        if socket.paused {
            socket.receiving = false;
            return self.advance(id);
        }
        let fd = types::Fd(socket.fd.as_raw_fd());
        let receive = match socket.metered {
            None => opcode::RecvMulti::new(fd, buffers::FOR_REQUESTS.group).build(),
            Some(_) => opcode::Recv::new(fd, std::ptr::null_mut(), self.metered_bytes as u32)
                .buf_group(buffers::FOR_METERED.group)
                .build()
                .flags(squeue::Flags::BUFFER_SELECT),
        };
        // SAFETY: the pool lives for ever, and while `receiving` the socket is not removed.
        unsafe { self.ring.push(receive, Purpose::Receive, id) };
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let completion = self.ring.socket_completions.borrow_mut().pop_front()?;
            let event = match completion.purpose {
                Purpose::Accept => self.on_accept(completion),
                Purpose::Receive => self.on_receive(completion),
                _ => self.on_send(completion),
            };
            if event.is_some() {
                return event;
            }
        }
    }

    fn on_accept(&mut self, Completion { key, result, flags, .. }: Completion) -> Option<Event> {
        if result < 0 {
            let resting = self.listeners[key].1 && !cqueue::more(flags);
            if !(resting || cqueue::more(flags)) {
                self.listeners[key].0 = None;
            }
            return resting
                .then(|| Event::AcceptFailed(key, io::Error::from_raw_os_error(-result)));
        }
        if !cqueue::more(flags) {
            self.accept_again(key);
        }
        // SAFETY: the kernel has just made this descriptor for us.
        Some(Event::Accepted(key, unsafe { OwnedFd::from_raw_fd(result) }))
    }

    fn on_receive(
        &mut self,
        Completion { key: id, result, flags, .. }: Completion,
    ) -> Option<Event> {
        let (socket, len) = (&mut self.sockets[id], result.max(0) as usize);
        let pool = if socket.metered.is_some() { &self.metered_pool } else { &self.pool };
        // SAFETY: this completion reported the buffer and its length.
        let data = cqueue::buffer_select(flags)
            .map(|buffer| unsafe { Received::new(pool.clone(), buffer, len) });
        if let (Some(last), 1..) = (&mut socket.metered, len) {
            *last = len;
        }
        let (closed, ended) =
            (socket.closed, result <= 0 && ![libc::ENOBUFS, libc::ECANCELED].contains(&-result));
        if !cqueue::more(flags) {
            socket.receiving = false;
            socket.ended = ended;
            self.advance(id);
        }
        match data {
            _ if closed => None,
            _ if ended => Some(Event::Ended(id)),
            data => data.map(|data| Event::Received(id, data)),
        }
    }

    fn on_send(&mut self, Completion { key: id, result, .. }: Completion) -> Option<Event> {
        let socket = &mut self.sockets[id];
        socket.sending = false;
        let gone = match usize::try_from(result) {
            Ok(count) => {
                socket.sent += count;
                if socket.sent == socket.queue[0].len() {
                    socket.queue.pop_front();
                    socket.sent = 0;
                }
                count
            }
            Err(_) => {
                // A stream with a hole in it must not go on, whatever the error was.
                let _ = socket::shutdown(socket.fd.as_raw_fd(), Shutdown::Both);
                socket.queue.drain(..).map(|piece| piece.len()).sum::<usize>()
                    - std::mem::take(&mut socket.sent)
            }
        };
        let event = (!socket.closed).then_some(Event::Sent(id, gone));
        self.advance(id);
        event
    }
}

impl Drop for Sockets {
    fn drop(&mut self) {
        for (_, socket) in self.sockets.iter_mut().filter(|(_, socket)| socket.sending) {
            // The kernel may still read it.
            std::mem::forget(socket.queue.pop_front());
        }
    }
}
