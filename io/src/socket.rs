//! Stream sockets that never block, for fibers, which wait with [`Platform::ready`]. The server's
//! own connections go through [`crate::ring::Sockets`], which needs fewer system calls.
//!
//! [`Platform::ready`]: crate::Platform::ready

use std::io::{self, Read};
use std::net::{Shutdown, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::channel::oneshot;
use nix::libc;
use roundhouse_formats::config::Address;
use socket2::{Domain, SockAddr, Type};

use crate::listener;

/// A name lookup cannot be cancelled, so callers that time out and retry could pile threads up.
const THREADS_MAX: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    Read,
    Write,
    Either,
}

pub struct Endpoint(SockAddr);

impl Endpoint {
    pub async fn resolve(address: Address) -> io::Result<Vec<Self>> {
        match &address {
            Address::Tcp(name) if name.parse::<std::net::SocketAddr>().is_err() => {
                off_core(move || Self::resolve_here(&address)).await
            }
            _ => Self::resolve_here(&address),
        }
    }

    /// Blocks while a name is looked up.
    pub fn resolve_here(address: &Address) -> io::Result<Vec<Self>> {
        Ok(match address {
            Address::Unix(path) => vec![Self(SockAddr::unix(path)?)],
            Address::Tcp(name) => name.to_socket_addrs()?.map(|found| Self(found.into())).collect(),
        })
    }

    /// The IP address and port, unless this is a Unix socket.
    pub fn internet(&self) -> Option<std::net::SocketAddr> {
        self.0.as_socket()
    }

    pub fn path(&self) -> Option<&std::path::Path> {
        self.0.as_pathname()
    }
}

/// Runs a call that may block on a thread of its own. glommio's pool will not do: the log's files
/// are opened there.
pub async fn off_core<T: Send + 'static>(
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    struct Counted;
    impl Drop for Counted {
        fn drop(&mut self) {
            THREADS.fetch_sub(1, Ordering::Relaxed);
        }
    }
    let (others, counted) = (THREADS.fetch_add(1, Ordering::Relaxed), Counted);
    if others >= THREADS_MAX {
        return Err(io::Error::other(format!("{THREADS_MAX} blocking calls are under way")));
    }
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let _counted = counted;
        drop(sender.send(call()));
    })?;
    receiver.await.map_err(io::Error::other)?
}

/// A call that would have to wait fails with [`io::ErrorKind::WouldBlock`].
pub struct Socket(socket2::Socket);

/// Any descriptor can be waited on.
impl From<std::os::fd::OwnedFd> for Socket {
    fn from(descriptor: std::os::fd::OwnedFd) -> Self {
        Self(descriptor.into())
    }
}

impl Socket {
    fn new(socket: socket2::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true).map(|()| Self(socket))
    }

    pub async fn listen(address: Address) -> io::Result<Self> {
        Self::new(off_core(move || listener::bind(&address)).await?.0.into())
    }

    pub fn accept(&self) -> io::Result<Self> {
        Self::new(self.0.accept()?.0)
    }

    /// Starts to connect. [`Self::check_connected`] tells the outcome.
    pub fn connect(to: &Endpoint) -> io::Result<Self> {
        let socket = Self::new(socket2::Socket::new(to.0.domain(), Type::STREAM, None)?)?;
        if to.0.domain() != Domain::UNIX {
            socket.0.set_tcp_nodelay(true)?;
            socket.0.set_keepalive(true)?;
        }
        match socket.0.connect(&to.0) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    /// Whether the connection is made by now.
    pub fn check_connected(&self) -> io::Result<bool> {
        let is_connected = self.0.peer_addr().is_ok();
        self.0.take_error()?.map_or(Ok(is_connected), Err)
    }

    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (&self.0).read(buffer)
    }

    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }

    /// Shutting both ways also ends every wait for this socket.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.shutdown(how)
    }

    pub fn local(&self) -> io::Result<Endpoint> {
        self.0.local_addr().map(Endpoint)
    }

    pub fn peer(&self) -> io::Result<Endpoint> {
        self.0.peer_addr().map(Endpoint)
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
