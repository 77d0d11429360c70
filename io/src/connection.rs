//! A client's connection, with TLS or without, that never blocks its core.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{Either, select};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use roundhouse_formats::config::Address;
use rustls::ClientConnection;

use crate::Io;
use crate::socket::{Endpoint, Interest, Socket};
use crate::tls::{self, ClientTls};

/// How a client waits: on a core's ring, or by blocking its thread.
#[expect(async_fn_in_trait, reason = "a client stays on one thread")]
pub trait Wait {
    /// Returns whether the socket became ready in `time`.
    async fn ready(
        &self,
        socket: &Rc<Socket>,
        interest: Interest,
        time: Duration,
    ) -> io::Result<bool>;
    async fn resolve(&self, address: &Address) -> io::Result<Vec<Endpoint>>;
}

impl Wait for Io {
    async fn ready(
        &self,
        socket: &Rc<Socket>,
        interest: Interest,
        time: Duration,
    ) -> io::Result<bool> {
        if time == Duration::MAX {
            return (**self).ready(socket.clone(), interest).await.map(|()| true);
        }
        match select((**self).ready(socket.clone(), interest), self.sleep(time)).await {
            Either::Left((ready, _)) => ready.map(|()| true),
            Either::Right(_) => Ok(false),
        }
    }

    async fn resolve(&self, address: &Address) -> io::Result<Vec<Endpoint>> {
        Endpoint::resolve(address.clone()).await
    }
}

/// Needs no io_uring. Run a client's calls with [`Blocking::run`].
pub struct Blocking;

impl Blocking {
    pub fn run<T>(call: impl Future<Output = T>) -> T {
        call.now_or_never().expect("a blocking client never yields")
    }
}

impl Wait for Blocking {
    async fn ready(
        &self,
        socket: &Rc<Socket>,
        interest: Interest,
        time: Duration,
    ) -> io::Result<bool> {
        let events =
            if interest == Interest::Read { PollFlags::POLLIN } else { PollFlags::POLLOUT };
        let time = PollTimeout::try_from(time).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(socket.as_fd(), events)], time) {
            Err(nix::errno::Errno::EINTR) => Ok(true),
            polled => Ok(polled? > 0),
        }
    }

    async fn resolve(&self, address: &Address) -> io::Result<Vec<Endpoint>> {
        Endpoint::resolve_here(address)
    }
}

struct Plain<'a>(&'a Socket);

impl Read for Plain<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.receive(buffer)
    }
}

impl Write for Plain<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.send(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

trait Duplex: Read + Write {}

impl<T: Read + Write> Duplex for T {}

pub struct Connection {
    socket: Rc<Socket>,
    tls: Option<ClientConnection>,
    /// The longest silence. With `Duration::MAX`, a wait costs no timer.
    pub timeout: Duration,
}

impl Connection {
    /// Tries each endpoint that `address` has.
    pub async fn open(
        wait: &impl Wait,
        address: &Address,
        tls: Option<&ClientTls>,
        timeout: Duration,
    ) -> io::Result<Self> {
        let mut opened = Err(io::ErrorKind::AddrNotAvailable.into());
        for endpoint in wait.resolve(address).await? {
            let tls = tls.map(|tls| tls::begin(tls.clone(), &address.to_string())).transpose()?;
            opened = Self::open_endpoint(wait, &endpoint, tls, timeout).await;
            if opened.is_ok() {
                break;
            }
        }
        opened
    }

    async fn open_endpoint(
        wait: &impl Wait,
        to: &Endpoint,
        tls: Option<ClientConnection>,
        timeout: Duration,
    ) -> io::Result<Self> {
        let connection = Self { socket: Rc::new(Socket::connect(to)?), tls, timeout };
        while !connection.socket.check_connected()? {
            connection.wait_for(wait, Interest::Write).await?;
        }
        Ok(connection)
    }

    async fn wait_for(&self, wait: &impl Wait, interest: Interest) -> io::Result<()> {
        let is_ready = wait.ready(&self.socket, interest, self.timeout).await?;
        if is_ready { Ok(()) } else { Err(io::ErrorKind::TimedOut.into()) }
    }

    /// Repeats `step` until it no longer has to wait. TLS may need the other direction first.
    async fn transfer<T>(
        &mut self,
        wait: &impl Wait,
        interest: Interest,
        mut step: impl FnMut(&mut dyn Duplex) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            let done = match &mut self.tls {
                Some(tls) => step(&mut rustls::Stream::new(tls, &mut Plain(&self.socket))),
                None => step(&mut Plain(&self.socket)),
            };
            if !done.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return done;
            }
            let interest = match &self.tls {
                Some(tls) if tls.wants_write() => Interest::Write,
                Some(tls) if tls.is_handshaking() => Interest::Read,
                _ => interest,
            };
            self.wait_for(wait, interest).await?;
        }
    }

    pub async fn send(&mut self, wait: &impl Wait, mut bytes: &[u8]) -> io::Result<()> {
        // The kernel copies on the caller's time, which on a core is a slice.
        const PIECE_BYTES: usize = 256 << 10;
        while !bytes.is_empty() {
            let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
            bytes = &bytes[self.transfer(wait, Interest::Write, |it| it.write(piece)).await?..];
            if !bytes.is_empty() {
                self.wait_for(wait, Interest::Write).await?;
            }
        }
        while self.tls.as_ref().is_some_and(|tls| tls.wants_write()) {
            self.transfer(wait, Interest::Write, |it| it.flush()).await?;
        }
        Ok(())
    }

    /// Returns how much it read, which is never nothing. It can be dropped with no loss.
    pub async fn receive(&mut self, wait: &impl Wait, buffer: &mut [u8]) -> io::Result<usize> {
        match self.transfer(wait, Interest::Read, |it| it.read(buffer)).await? {
            0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the server closed the connection",
            )),
            len => Ok(len),
        }
    }
}
