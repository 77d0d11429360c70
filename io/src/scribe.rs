//! A Scribe client that fails over among servers and returns to the one that it prefers.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{Either, select};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use roundhouse_formats::config::Address;
use roundhouse_formats::scribe::{LogCall, Origin, Reply, Verdict};
use roundhouse_formats::thrift;
use rustls::ClientConnection;

use crate::Io;
use crate::socket::{Endpoint, Interest, Socket};
use crate::tls::{self, ClientTls};

const RETURN_EVERY: Duration = Duration::from_secs(3);
/// Short, because nothing is sent while a preferred server is being tried.
const RETURN_TIME_MAX: Duration = Duration::from_millis(500);
/// A server that has taken no call for this long is left for the next one.
const REFUSING_TIME_MAX: Duration = Duration::from_secs(30);
const REPLY_BYTES_MAX: usize = 64 << 10;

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

struct Connection {
    socket: Rc<Socket>,
    tls: Option<ClientConnection>,
    /// The longest silence.
    timeout: Duration,
    input: Vec<u8>,
    counts_once: bool,
}

impl Connection {
    /// Succeeds only if the server takes an empty call.
    async fn open(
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
        let socket = Rc::new(Socket::connect(to)?);
        let mut connection = Self { socket, tls, timeout, input: Vec::new(), counts_once: false };
        while !connection.socket.check_connected()? {
            connection.wait_for(wait, Interest::Write).await?;
        }
        let greeting = LogCall::new(Origin { producer: Some(0), follows: false });
        connection.send(wait, &greeting.finish()).await?;
        match connection.receive(wait).await? {
            Reply { verdict: Verdict::Ok, counts_once } => Ok(Self { counts_once, ..connection }),
            _ => Err(io::Error::other("the server takes no messages now")),
        }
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

    async fn send(&mut self, wait: &impl Wait, mut bytes: &[u8]) -> io::Result<()> {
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

    async fn receive(&mut self, wait: &impl Wait) -> io::Result<Reply> {
        loop {
            match thrift::frame_bytes(&self.input) {
                Some(len) if len > REPLY_BYTES_MAX => {
                    return Err(io::Error::other("the reply is not Scribe's"));
                }
                Some(len) if len <= self.input.len() => {
                    return Reply::decode(self.input.drain(..len).as_slice())
                        .map_err(io::Error::other);
                }
                _ => {}
            }
            let mut buffer = [0; 4096];
            match self.transfer(wait, Interest::Read, |it| it.read(&mut buffer)).await? {
                0 => return Err(io::Error::other("the server closed the connection")),
                len => self.input.extend_from_slice(&buffer[..len]),
            }
        }
    }
}

/// Call [`connect`](Self::connect) whenever no reply is owed, then send calls and receive their
/// replies in order. After an error, no reply is owed, and the calls may or may not be stored.
pub struct Client<W> {
    wait: W,
    /// The most preferred comes first.
    servers: Vec<Address>,
    timeout: Duration,
    /// The server in use, or the one to try first.
    current: usize,
    tls: Option<ClientTls>,
    connection: Option<Connection>,
    return_at: Instant,
    refusing_since: Option<Instant>,
}

impl<W: Wait> Client<W> {
    pub fn new(wait: W, servers: Vec<Address>, timeout: Duration) -> Self {
        assert!(!servers.is_empty(), "a client needs a server");
        let return_at = Instant::now();
        Self {
            wait,
            servers,
            timeout,
            current: 0,
            tls: None,
            connection: None,
            return_at,
            refusing_since: None,
        }
    }

    pub fn with_tls(self, tls: Option<ClientTls>) -> Self {
        Self { tls, ..self }
    }

    /// The preferred server, while another is used in its place.
    pub fn avoided(&self) -> Option<&Address> {
        self.servers.first().filter(|_| self.current > 0)
    }

    pub fn server(&self) -> &Address {
        &self.servers[self.current]
    }

    /// Whether the server stores a repeated call once, and so whether calls may be pipelined.
    pub fn counts_once(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| connection.counts_once)
    }

    /// Whether [`connect`](Self::connect) has anything to do.
    pub fn wants_to_connect(&self) -> bool {
        self.connection.is_none() || self.current > 0 && Instant::now() >= self.return_at
    }

    /// Has a connection, to the best server that answers. The error names each server's failure.
    pub async fn connect(&mut self) -> io::Result<()> {
        if !self.wants_to_connect() {
            return Ok(());
        }
        if self.connection.is_some() {
            // Failure leaves the connection that works.
            let _ = self.open_first_of(0..self.current, self.timeout.min(RETURN_TIME_MAX)).await;
            return Ok(());
        }
        // The last server comes first, since only it can tell that a call is a repeat.
        let (last, count) = (self.current, self.servers.len());
        let others = (0..count).filter(|&at| at != last);
        self.open_first_of([last].into_iter().chain(others), self.timeout).await
    }

    async fn open_first_of(
        &mut self,
        servers: impl Iterator<Item = usize>,
        timeout: Duration,
    ) -> io::Result<()> {
        let mut failures = Vec::new();
        for at in servers {
            let opened =
                Connection::open(&self.wait, &self.servers[at], self.tls.as_ref(), timeout).await;
            self.return_at = Instant::now() + RETURN_EVERY;
            match opened {
                Ok(connection) => {
                    self.connection = Some(Connection { timeout: self.timeout, ..connection });
                    (self.current, self.refusing_since) = (at, None);
                    return Ok(());
                }
                Err(error) => failures.push(format!("{}: {error}", self.servers[at])),
            }
        }
        Err(io::Error::other(failures.join("; ")))
    }

    /// Sends a frame that [`LogCall`] made.
    pub async fn send(&mut self, call: &[u8]) -> io::Result<()> {
        let connection = self.connection.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let sent = connection.send(&self.wait, call).await;
        sent.map_err(|error| self.fail(error))
    }

    pub async fn receive(&mut self) -> io::Result<Verdict> {
        let connection = self.connection.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let reply = connection.receive(&self.wait).await;
        let verdict = reply.map_err(|error| self.fail(error))?.verdict;
        if verdict == Verdict::Ok {
            self.refusing_since = None;
        } else if self.refusing_since.get_or_insert_with(Instant::now).elapsed() > REFUSING_TIME_MAX
            && self.servers.len() > 1
        {
            let error = self.fail(io::Error::other("it keeps refusing messages"));
            self.current = (self.current + 1) % self.servers.len();
            return Err(error);
        }
        Ok(verdict)
    }

    fn fail(&mut self, error: io::Error) -> io::Error {
        self.connection = None;
        io::Error::new(error.kind(), format!("{}: {error}", self.server()))
    }
}
