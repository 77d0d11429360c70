//! A Scribe client that fails over among servers and returns to the one that it prefers.

use std::io;
use std::time::{Duration, Instant};

use roundhouse_formats::config::Address;
use roundhouse_formats::scribe::{LogCall, Origin, Reply, Verdict};
use roundhouse_formats::thrift;

use crate::connection::Connection;
pub use crate::connection::{Blocking, Wait};
use crate::tls::ClientTls;

const RETURN_EVERY: Duration = Duration::from_secs(3);
/// Short, because nothing is sent while a preferred server is being tried.
const RETURN_TIME_MAX: Duration = Duration::from_millis(500);
/// A server that has taken no call for this long is left for the next one.
const REFUSING_TIME_MAX: Duration = Duration::from_secs(30);
const REPLY_BYTES_MAX: usize = 64 << 10;

struct Conversation {
    connection: Connection,
    input: Vec<u8>,
    counts_once: bool,
}

impl Conversation {
    /// Succeeds only if the server takes an empty call.
    async fn open(
        wait: &impl Wait,
        address: &Address,
        tls: Option<&ClientTls>,
        timeout: Duration,
    ) -> io::Result<Self> {
        let connection = Connection::open(wait, address, tls, timeout).await?;
        let mut opened = Self { connection, input: Vec::new(), counts_once: false };
        let greeting = LogCall::new(Origin { producer: Some(0), follows: false });
        opened.connection.send(wait, &greeting.finish()).await?;
        match opened.receive(wait).await? {
            Reply { verdict: Verdict::Ok, counts_once } => Ok(Self { counts_once, ..opened }),
            _ => Err(io::Error::other("the server takes no messages now")),
        }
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
            let len = self.connection.receive(wait, &mut buffer).await?;
            self.input.extend_from_slice(&buffer[..len]);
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
    connection: Option<Conversation>,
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
                Conversation::open(&self.wait, &self.servers[at], self.tls.as_ref(), timeout).await;
            self.return_at = Instant::now() + RETURN_EVERY;
            match opened {
                Ok(mut opened) => {
                    opened.connection.timeout = self.timeout;
                    self.connection = Some(opened);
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
        let sent = connection.connection.send(&self.wait, call).await;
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
