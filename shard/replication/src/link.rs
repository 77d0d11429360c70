//! A connection between two members. It begins as IPROTO, which gives it a login and TLS.

use std::time::Duration;

use roundhouse_formats::iproto::greeting::{self, AUTH_METHOD, GREETING_BYTES};
use roundhouse_formats::iproto::reply::Reply;
use roundhouse_formats::iproto::request::{self, NamedRequest};
use roundhouse_formats::iproto::{self, key, kind};
use roundhouse_formats::replication::{
    self, FRAME_PREFIX_BYTES, Kind, Request, Standing, Versions, frame, split_frame,
};
use roundhouse_formats::{msgpack, tuple};
use roundhouse_io::Io;
use roundhouse_io::connection::Connection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Login;
use crate::trouble::{Outcome, Trouble, refused, within};

/// How long another member may take to connect, or to answer a question.
pub(crate) const ANSWER_TIME_MAX: Duration = Duration::from_secs(2);
const READ_BYTES_MIN: usize = 4 << 10;
const BUFFER_BYTES_KEPT: usize = 4 << 20;

pub(crate) trait Pipe {
    const FRAME_BYTES_MAX: usize;
    /// Reads at least a byte. It can be dropped with no loss.
    async fn read(&mut self, buffer: &mut [u8]) -> Outcome<usize>;
    async fn write(&mut self, bytes: Vec<u8>) -> Outcome;
}

pub(crate) struct Link<P> {
    pipe: P,
    buffer: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl<P: Pipe> Link<P> {
    pub fn new(pipe: P) -> Self {
        Self { pipe, buffer: Vec::new(), unread: 0..0 }
    }

    fn input(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    async fn read_more(&mut self) -> Outcome {
        let (len, is_full) = (self.unread.len(), self.unread.end == self.buffer.len());
        if is_full || len == 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..len;
            let grown = if is_full { 2 * self.buffer.len() } else { self.buffer.len() };
            self.buffer.resize(grown.clamp(READ_BYTES_MIN, BUFFER_BYTES_KEPT).max(2 * len), 0);
            self.buffer.shrink_to(BUFFER_BYTES_KEPT);
        }
        self.unread.end += self.pipe.read(&mut self.buffer[self.unread.end..]).await?;
        Ok(())
    }

    /// The body of the next frame, which must be of this kind. It can be dropped with no loss.
    pub async fn receive(&mut self, expected: Kind) -> Outcome<&[u8]> {
        let (kind, len) = loop {
            match split_frame(self.input(), P::FRAME_BYTES_MAX)? {
                Some((kind, body)) => break (kind, body.len()),
                None => self.read_more().await?,
            }
        };
        self.unread.start += FRAME_PREFIX_BYTES + len;
        let body = &self.buffer[self.unread.start - len..self.unread.start];
        match kind {
            _ if kind == expected => Ok(body),
            Kind::Refusal => refused(String::from_utf8_lossy(body).replace(char::is_control, " ")),
            Kind::Trimmed => Err(Trouble::Trimmed),
            _ => refused(format!("it sent {kind:?} in place of {expected:?}")),
        }
    }

    pub async fn receive_record<T: DeserializeOwned>(&mut self) -> Outcome<T> {
        Ok(replication::decode(self.receive(Kind::Record).await?)?)
    }

    pub async fn send(&mut self, kind: Kind, body: &[u8]) -> Outcome {
        let mut bytes = Vec::with_capacity(FRAME_PREFIX_BYTES + body.len());
        frame(kind, body, &mut bytes);
        self.pipe.write(bytes).await
    }

    pub async fn send_record(&mut self, record: &impl Serialize) -> Outcome {
        self.send(Kind::Record, &replication::encode(record)).await
    }
}

pub(crate) struct Dialed {
    pub io: Io,
    connection: Connection,
}

impl Pipe for Dialed {
    const FRAME_BYTES_MAX: usize = u32::MAX as usize;

    async fn read(&mut self, buffer: &mut [u8]) -> Outcome<usize> {
        Ok(self.connection.receive(&self.io, buffer).await?)
    }

    async fn write(&mut self, bytes: Vec<u8>) -> Outcome {
        Ok(self.connection.send(&self.io, &bytes).await?)
    }
}

impl Link<Dialed> {
    pub async fn dial(io: &Io, address: &str, login: &Login) -> Outcome<Self> {
        let Some(password) = &login.password else {
            return refused(
                "this server has no password for it: set ROUNDHOUSE_REPLICATION_PASSWORD",
            );
        };
        let dialed = async {
            let connection =
                Connection::open(io, &address.parse()?, login.tls.as_ref(), Duration::MAX).await?;
            let mut link = Self::new(Dialed { io: io.clone(), connection });
            link.log_in(&login.user, password).await?;
            link.exchange(kind::LINK, |body| body.push(0x80)).await?;
            let theirs = link.receive_record().await?;
            Versions::OWN.agree(theirs)?;
            link.send_record(&Versions::OWN).await?;
            Ok(link)
        };
        within(io, ANSWER_TIME_MAX, dialed).await
    }

    async fn log_in(&mut self, user: &str, password: &str) -> Outcome {
        let salt = loop {
            match self.input().first_chunk() {
                Some(greeting) => break greeting::salt(greeting),
                None => self.read_more().await?,
            }
        };
        self.unread.start += GREETING_BYTES;
        let salt = salt.ok_or_else(|| "it is not an IPROTO server".to_owned())?;
        let scramble = greeting::scramble(password.as_bytes(), &salt);
        let arguments = &msgpack::encode(&tuple![AUTH_METHOD, &scramble[..]]);
        let login = NamedRequest { name: user.as_bytes(), arguments };
        self.exchange(kind::AUTH, |body| login.encode_body(key::USER, body)).await
    }

    async fn exchange(&mut self, kind: u64, write_body: impl FnOnce(&mut Vec<u8>)) -> Outcome {
        let mut request = Vec::new();
        request::encode(kind, 0, &mut request, write_body);
        self.pipe.write(request).await?;
        let malformed = |_| Trouble::Refused("its reply is not IPROTO".into());
        loop {
            let Some((reply, rest)) = iproto::split_frame(self.input()).map_err(malformed)? else {
                self.read_more().await?;
                continue;
            };
            let error = Reply::decode(reply).map_err(malformed)?.error();
            self.unread.start = self.unread.end - rest.len();
            return error.map_or(Ok(()), |error| refused(error.message()));
        }
    }

    pub async fn ask(&mut self, request: &Request, time_max: Duration) -> Outcome<Standing> {
        let io = self.pipe.io.clone();
        let asked = async {
            self.send_record(request).await?;
            self.receive_record().await
        };
        within(&io, time_max, asked).await
    }
}
