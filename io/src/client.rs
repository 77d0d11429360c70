//! A blocking IPROTO client, for commands, tests and setting up benchmarks.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use roundhouse_formats::iproto::greeting::{self, AUTH_METHOD, GREETING_BYTES, Salt};
use roundhouse_formats::iproto::reply::Reply;
use roundhouse_formats::iproto::request::{self, NamedRequest, SpaceRequest};
use roundhouse_formats::iproto::{frame_prefix, key, kind};
use roundhouse_formats::msgpack::{self, Malformed, Value};
use roundhouse_formats::tuple;

use rustls::{ClientConnection, StreamOwned};

use crate::tls::ClientTls;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Connection(#[from] io::Error),
    #[error("the server sent a malformed reply: {0}")]
    Malformed(#[from] Malformed),
    /// The server answered with an error.
    #[error(transparent)]
    Refused(#[from] roundhouse_formats::Error),
}

type Result<T> = std::result::Result<T, ClientError>;

fn name_the_end(error: io::Error) -> io::Error {
    match error.kind() {
        kind @ io::ErrorKind::UnexpectedEof => {
            io::Error::new(kind, "the server closed the connection")
        }
        kind @ io::ErrorKind::WouldBlock => {
            io::Error::new(kind, "the server did not answer in time")
        }
        _ => error,
    }
}

trait Transport: Read + Write + Send + Sync {
    /// A TCP socket too: reads, writes and timeouts are the same calls on either kind.
    fn socket(&self) -> &UnixStream;
    fn into_socket(self: Box<Self>) -> UnixStream;
}

impl Transport for UnixStream {
    fn socket(&self) -> &UnixStream {
        self
    }

    fn into_socket(self: Box<Self>) -> UnixStream {
        *self
    }
}

impl Transport for StreamOwned<ClientConnection, UnixStream> {
    fn socket(&self) -> &UnixStream {
        &self.sock
    }

    fn into_socket(self: Box<Self>) -> UnixStream {
        self.sock
    }
}

fn connect_tcp(host_and_port: &str) -> io::Result<UnixStream> {
    let socket = TcpStream::connect(host_and_port)?;
    socket.set_nodelay(true)?;
    Ok(OwnedFd::from(socket).into())
}

pub struct Client {
    socket: BufReader<Box<dyn Transport>>,
    salt: Salt,
    frame: Vec<u8>,
}

impl Client {
    pub fn connect(host_and_port: &str) -> Result<Self> {
        Self::greeted(Box::new(connect_tcp(host_and_port)?))
    }

    /// The server's certificate must name the host.
    pub fn connect_tls(host_and_port: &str, tls: ClientTls) -> Result<Self> {
        let connection = crate::tls::begin(tls, host_and_port)?;
        Self::greeted(Box::new(StreamOwned::new(connection, connect_tcp(host_and_port)?)))
    }

    pub fn connect_unix(path: &Path) -> Result<Self> {
        Self::greeted(Box::new(crate::listener::connect_unix(path)?))
    }

    fn greeted(mut socket: Box<dyn Transport>) -> Result<Self> {
        let mut greeting = [0; GREETING_BYTES];
        socket.socket().set_read_timeout(Some(Duration::from_secs(60)))?;
        socket.read_exact(&mut greeting).map_err(name_the_end)?;
        socket.socket().set_read_timeout(None)?;
        let salt = greeting::salt(&greeting)
            .ok_or_else(|| io::Error::other("this is not an IPROTO server"))?;
        Ok(Self { socket: BufReader::with_capacity(1 << 16, socket), salt, frame: Vec::new() })
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.socket.get_ref().socket().set_read_timeout(timeout)?;
        self.socket.get_ref().socket().set_write_timeout(timeout)
    }

    /// Gives up a plain socket, once every reply has been received.
    pub fn into_socket(self) -> OwnedFd {
        self.socket.into_inner().into_socket().into()
    }

    /// Sends encoded frames without waiting for their replies.
    pub fn send(&mut self, frames: &[u8]) -> Result<()> {
        self.socket.get_mut().write_all(frames)?;
        Ok(self.socket.get_mut().flush()?)
    }

    /// Waits for the next reply, which may report an error.
    pub fn receive(&mut self) -> Result<Reply<'_>> {
        Ok(Reply::decode(self.receive_frame()?)?)
    }

    /// Whether some of the next frame has been read already.
    pub fn has_input(&self) -> bool {
        !self.socket.buffer().is_empty()
    }

    /// Waits for the next frame, and returns its header and body.
    pub fn receive_frame(&mut self) -> Result<&[u8]> {
        self.frame.clear();
        let len = loop {
            if let Some((_, len)) = frame_prefix(&self.frame)? {
                break len;
            }
            let mut byte = [0];
            self.socket.read_exact(&mut byte).map_err(name_the_end)?;
            self.frame.extend(byte);
        };
        self.frame.clear();
        if (&mut self.socket).take(len).read_to_end(&mut self.frame)? as u64 != len {
            return Err(name_the_end(io::ErrorKind::UnexpectedEof.into()).into());
        }
        Ok(&self.frame)
    }

    /// Sends one frame and returns the values in its reply.
    pub fn exchange(&mut self, frame: &[u8]) -> Result<Vec<Value>> {
        self.send(frame)?;
        let reply = self.receive()?;
        match reply.error() {
            Some(error) => Err(error.into()),
            None if reply.data.is_empty() => Ok(Vec::new()),
            None => {
                Ok(msgpack::decode(reply.data)?.try_into().map_err(|_| Malformed::WrongType)?)
            }
        }
    }

    pub fn request(&mut self, kind: u64, request: &SpaceRequest<'_>) -> Result<Vec<Value>> {
        let mut frame = Vec::new();
        request.encode(kind, 0, &mut frame);
        self.exchange(&frame)
    }

    fn named(
        &mut self,
        kind: u64,
        name_key: u64,
        name: &str,
        arguments: &Value,
    ) -> Result<Vec<Value>> {
        let body = NamedRequest { name: name.as_bytes(), arguments: &msgpack::encode(arguments) };
        let mut frame = Vec::new();
        request::encode(kind, 0, &mut frame, |out| body.encode_body(name_key, out));
        self.exchange(&frame)
    }

    pub fn login(&mut self, user: &str, password: &str) -> Result<()> {
        let scramble = greeting::scramble(password.as_bytes(), &self.salt);
        self.named(kind::AUTH, key::USER, user, &tuple![AUTH_METHOD, &scramble[..]]).map(drop)
    }

    pub fn call(&mut self, function: &str, arguments: &Value) -> Result<Vec<Value>> {
        self.named(kind::CALL, key::FUNCTION, function, arguments)
    }

    pub fn eval(&mut self, lua: &str, arguments: &Value) -> Result<Vec<Value>> {
        self.named(kind::EVAL, key::EXPRESSION, lua, arguments)
    }

    /// Every tuple that matches `key`, which may be partial or empty.
    pub fn select(&mut self, space: u32, index: u32, key: &Value) -> Result<Vec<Value>> {
        let key = &msgpack::encode(key);
        self.request(
            kind::SELECT,
            &SpaceRequest { space, index, key, limit: u32::MAX, ..Default::default() },
        )
    }

    pub fn insert(&mut self, space: u32, tuple: &Value) -> Result<Vec<Value>> {
        self.request(
            kind::INSERT,
            &SpaceRequest { space, tuple: &msgpack::encode(tuple), ..Default::default() },
        )
    }

    pub fn replace(&mut self, space: u32, tuple: &Value) -> Result<Vec<Value>> {
        self.request(
            kind::REPLACE,
            &SpaceRequest { space, tuple: &msgpack::encode(tuple), ..Default::default() },
        )
    }

    pub fn update(&mut self, space: u32, key: &Value, ops: &Value) -> Result<Vec<Value>> {
        let (key, ops) = (&msgpack::encode(key), &msgpack::encode(ops));
        self.request(kind::UPDATE, &SpaceRequest { space, key, ops, ..Default::default() })
    }

    pub fn delete(&mut self, space: u32, key: &Value) -> Result<Vec<Value>> {
        self.request(
            kind::DELETE,
            &SpaceRequest { space, key: &msgpack::encode(key), ..Default::default() },
        )
    }
}
