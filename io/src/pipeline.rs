//! The client's end of many pipelined connections, driven by one thread.
//!
//! A connection's turn costs one `recv` and one `send`, and a share of an `epoll_wait`. The send
//! leaves at once, so the server works on it while the next connection has its turn.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{MsgFlags, recv, send};

const RECEIVE_BYTES: usize = 256 << 10;
const EVENTS_MAX: usize = 256;

struct Connection<'a> {
    socket: BorrowedFd<'a>,
    /// The start of a message whose end has not arrived.
    unread: Vec<u8>,
    /// What the socket had no room for. The caller bounds it, by bounding its requests in flight.
    unsent: Vec<u8>,
}

impl Connection<'_> {
    /// Returns how much the socket took.
    fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
        match send(self.socket.as_raw_fd(), bytes, flags) {
            Err(Errno::EAGAIN) => Ok(0),
            sent => Ok(sent?),
        }
    }
}

/// Connections are known by their position in the list given to [`Pipelines::new`].
pub struct Pipelines<'a> {
    epoll: Epoll,
    events: Vec<EpollEvent>,
    ready: std::ops::Range<usize>,
    connections: Vec<Connection<'a>>,
    /// Shared by all connections, so that it stays in the cache.
    inbox: Vec<u8>,
}

impl<'a> Pipelines<'a> {
    pub fn new(sockets: Vec<BorrowedFd<'a>>) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (id, socket) in sockets.iter().enumerate() {
            epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, id as u64))?;
        }
        let connection = |socket| Connection { socket, unread: Vec::new(), unsent: Vec::new() };
        Ok(Self {
            epoll,
            events: vec![EpollEvent::empty(); EVENTS_MAX],
            ready: 0..0,
            connections: sockets.into_iter().map(connection).collect(),
            inbox: vec![0; RECEIVE_BYTES],
        })
    }

    /// Waits until a connection needs a turn, and says whether one does.
    pub fn wait(&mut self, timeout_ms: u16) -> io::Result<bool> {
        self.ready = match self.epoll.wait(&mut self.events, timeout_ms) {
            Err(Errno::EINTR) => 0..0,
            count => 0..count?,
        };
        Ok(!self.ready.is_empty())
    }

    /// Gives the next connection that the last wait found its turn. `read` gets that connection
    /// and its input, and returns how many bytes it used; the others come again with the next.
    /// Returns the connection, or `None` once all have had their turn.
    pub fn receive<E: From<io::Error>>(
        &mut self,
        read: impl FnOnce(usize, &[u8]) -> Result<usize, E>,
    ) -> Result<Option<usize>, E> {
        let Some(event) = self.ready.next().map(|at| self.events[at]) else { return Ok(None) };
        let id = event.data() as usize;
        if event.events().contains(EpollFlags::EPOLLOUT) {
            self.send_backlog(id)?;
        }
        let connection = &mut self.connections[id];
        let kept = connection.unread.len();
        if self.inbox.len() < kept + RECEIVE_BYTES {
            self.inbox.resize(kept + RECEIVE_BYTES, 0);
        }
        let room = &mut self.inbox[kept..];
        let end = match recv(connection.socket.as_raw_fd(), room, MsgFlags::MSG_DONTWAIT) {
            Ok(0) => return Err(io::Error::other("the server closed a connection").into()),
            Err(Errno::EAGAIN) => return Ok(Some(id)),
            received => kept + received.map_err(io::Error::from)?,
        };
        self.inbox[..kept].copy_from_slice(&connection.unread);
        let used = read(id, &self.inbox[..end])?;
        connection.unread.clear();
        connection.unread.extend_from_slice(&self.inbox[used..end]);
        Ok(Some(id))
    }

    /// Never blocks: what the socket cannot take now leaves in a later turn.
    pub fn send(&mut self, id: usize, bytes: &[u8]) -> io::Result<()> {
        let connection = &mut self.connections[id];
        let backlogged = !connection.unsent.is_empty();
        let sent = if backlogged { 0 } else { connection.send(bytes)? };
        connection.unsent.extend_from_slice(&bytes[sent..]);
        if !backlogged && sent < bytes.len() {
            self.watch(id, EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT)?;
        }
        Ok(())
    }

    fn send_backlog(&mut self, id: usize) -> io::Result<()> {
        let connection = &mut self.connections[id];
        let sent = connection.send(&connection.unsent)?;
        connection.unsent.drain(..sent);
        if connection.unsent.is_empty() {
            self.watch(id, EpollFlags::EPOLLIN)?;
        }
        Ok(())
    }

    fn watch(&self, id: usize, flags: EpollFlags) -> io::Result<()> {
        let mut event = EpollEvent::new(flags, id as u64);
        Ok(self.epoll.modify(self.connections[id].socket, &mut event)?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn more_than_a_socket_holds_comes_back_whole_and_in_order() {
        const MESSAGE_BYTES: usize = 1000;
        let (ours, theirs) = UnixStream::pair().unwrap();
        let echo = std::thread::spawn(move || io::copy(&mut &theirs, &mut &theirs).unwrap());
        let mut sent = vec![0; 3000 * MESSAGE_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut sent);
        let mut pipelines = Pipelines::new(vec![ours.as_fd()]).unwrap();
        sent.chunks(700_001).for_each(|chunk| pipelines.send(0, chunk).unwrap());

        let mut received = Vec::new();
        while received.len() < sent.len() {
            assert!(pipelines.wait(60_000).unwrap());
            let whole_messages = |_, input: &[u8]| {
                let used = input.len() / MESSAGE_BYTES * MESSAGE_BYTES;
                received.extend_from_slice(&input[..used]);
                io::Result::Ok(used)
            };
            assert_eq!(pipelines.receive(whole_messages).unwrap(), Some(0));
        }
        assert!(received == sent);
        drop(ours);
        assert_eq!(echo.join().unwrap(), sent.len() as u64);
    }
}
