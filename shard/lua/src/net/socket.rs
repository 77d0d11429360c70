//! Sockets by number, each with the input that Lua has not taken yet.
//!
//! A call that fails returns `nil`, errno and a text. One that would have to wait returns `false`.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use memchr::memmem;
use nix::errno::Errno;
use roundhouse_formats::config::Address;
use roundhouse_io::socket::{Endpoint, Interest, Socket};

use crate::modules::system::describe;
use crate::runtime::fibers;
use crate::{Native, Outcome, Stack};

const RECEIVE_BYTES: usize = 64 << 10;
/// Lua's strings end below 2 GiB.
const INPUT_BYTES_MAX: usize = 1 << 30;

pub const NATIVES: &[(&CStr, Native)] = &[
    (c"connect", |stack| adopt(stack, connect(stack, address(stack)?))),
    (c"listen", |stack| {
        adopt(stack, fibers().block_on(Socket::listen(address(stack)?)).map(Rc::new))
    }),
    (c"accept", |stack| adopt(stack, open(stack)?.socket.accept().map(Rc::new))),
    (c"wait", wait),
    (c"fill", |stack| report(stack, open(stack)?.fill().map(|count| count as f64))),
    (c"buffered", |stack| stack.return_number(open(stack)?.input.borrow().rest().len() as f64)),
    (c"find", find),
    (c"take", |stack| {
        let taken = open(stack)?.input.borrow_mut().take(stack.number_argument(2)? as usize);
        stack.return_bytes(taken)
    }),
    (c"send", |stack| {
        let rest = stack.bytes_argument(2)?.get(stack.number_argument(3)? as usize..);
        report(stack, open(stack)?.socket.send(rest.unwrap_or_default()).map(|count| count as f64))
    }),
    (c"shutdown", |stack| {
        let ways = [Shutdown::Read, Shutdown::Write, Shutdown::Both];
        let how = ways.get(stack.number_argument(2)? as usize).ok_or("no such way to shut down")?;
        report(stack, open(stack)?.socket.shutdown(*how).map(|()| 0.0))
    }),
    (c"close", |stack| {
        let number = stack.number_argument(1)? as u64;
        if let Some(open) = OPEN.with_borrow_mut(|all| all.remove(&number)) {
            // This fails only if the peer is gone already.
            let _ = open.socket.shutdown(Shutdown::Both);
        }
        Ok(0)
    }),
    (c"fd", |stack| stack.return_number(open(stack)?.socket.as_raw_fd())),
    (c"name", |stack| push_endpoint(stack, open(stack)?.socket.local())),
    (c"peer", |stack| push_endpoint(stack, open(stack)?.socket.peer())),
];

pub struct Open {
    socket: Rc<Socket>,
    pub input: RefCell<Input>,
}

#[derive(Default)]
pub struct Input {
    bytes: Vec<u8>,
    taken: usize,
}

impl Input {
    pub fn rest(&self) -> &[u8] {
        &self.bytes[self.taken..]
    }

    pub fn take(&mut self, count: usize) -> Vec<u8> {
        let taken = self.rest()[..count.min(self.rest().len())].to_vec();
        self.taken += taken.len();
        if self.taken > self.rest().len() {
            *self = Self { bytes: self.rest().to_vec(), taken: 0 };
        }
        taken
    }
}

impl Open {
    /// Returns how many bytes came, which is 0 at the end of the stream.
    fn fill(&self) -> io::Result<usize> {
        let mut input = self.input.borrow_mut();
        if input.rest().len() >= INPUT_BYTES_MAX {
            return Err(Errno::EMSGSIZE.into());
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let count = self.socket.receive(scratch)?;
            input.bytes.extend_from_slice(&scratch[..count]);
            Ok(count)
        })
    }
}

thread_local! {
    static OPEN: RefCell<HashMap<u64, Rc<Open>>> = RefCell::default();
    static LAST_NUMBER: Cell<u64> = const { Cell::new(0) };
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; RECEIVE_BYTES]);
}

/// The socket that the first argument names.
pub fn open(stack: Stack) -> Outcome<Rc<Open>> {
    let number = stack.number(1).unwrap_or(0.0) as u64;
    Ok(OPEN.with_borrow(|all| all.get(&number).cloned()).ok_or("the socket is closed")?)
}

fn adopt(stack: Stack, socket: io::Result<Rc<Socket>>) -> Outcome {
    let number = socket.map(|socket| {
        let number = LAST_NUMBER.get() + 1;
        LAST_NUMBER.set(number);
        let open = Rc::new(Open { socket, input: RefCell::default() });
        OPEN.with_borrow_mut(|all| all.insert(number, open));
        number as f64
    });
    report(stack, number)
}

fn report(stack: Stack, result: io::Result<f64>) -> Outcome {
    match result {
        Ok(number) => stack.return_number(number),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            stack.push_bool(false);
            Ok(1)
        }
        Err(error) => {
            stack.push_nil();
            stack.push_number(error.raw_os_error().unwrap_or(Errno::EINVAL as i32).into());
            stack.push_bytes(describe(&error));
            Ok(3)
        }
    }
}

fn address(stack: Stack) -> Outcome<Address> {
    Ok(String::from_utf8_lossy(stack.bytes_argument(1)?).parse()?)
}

fn timeout(stack: Stack, at: c_int) -> Option<Duration> {
    Duration::try_from_secs_f64(stack.number(at)?.max(0.0)).ok()
}

/// Takes an address, a timeout, and a function that raises if the fiber is cancelled. Tries each
/// address of a name in turn.
fn connect(stack: Stack, address: Address) -> io::Result<Rc<Socket>> {
    let fibers = fibers();
    let io = fibers.io();
    let deadline = io.now().saturating_add(timeout(stack, 2).unwrap_or(Duration::MAX));
    let attempts = async {
        let mut outcome = Err(Errno::EADDRNOTAVAIL.into());
        for endpoint in Endpoint::resolve(address).await? {
            let attempt = async {
                let socket = Rc::new(Socket::connect(&endpoint)?);
                while !socket.check_connected()? {
                    io.ready(socket.clone(), Interest::Write).await?;
                }
                Ok(socket)
            };
            outcome = attempt.await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    };
    let mut attempts = pin!(attempts);
    loop {
        let left = deadline.saturating_sub(io.now());
        if let Some(outcome) = fibers.wait_for(&mut attempts, Some(left)) {
            return outcome;
        }
        stack.push_copy(3);
        stack.call(0, 0);
        if left.is_zero() {
            return Err(Errno::ETIMEDOUT.into());
        }
    }
}

/// Takes a socket, `r`, `w` or `rw`, and a timeout. Yields, and returns whether the socket is
/// ready. Waking the fiber ends the wait too.
fn wait(stack: Stack) -> Outcome {
    let interest = match stack.bytes_argument(2)? {
        b"r" => Interest::Read,
        b"w" => Interest::Write,
        _ => Interest::Either,
    };
    let fibers = fibers();
    let mut ready = fibers.io().ready(open(stack)?.socket.clone(), interest);
    let is_ready = fibers.wait_for(&mut ready, timeout(stack, 3)).is_some()
        || ready.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready();
    stack.push_bool(is_ready);
    Ok(1)
}

/// Takes a socket, a delimiter, and how much input was searched before. Returns where it ends.
fn find(stack: Stack) -> Outcome {
    let delimiter = stack.bytes_argument(2)?;
    let start = (stack.number_argument(3)? as usize).saturating_sub(delimiter.len());
    let open = open(stack)?;
    let found =
        open.input.borrow().rest().get(start..).and_then(|input| memmem::find(input, delimiter));
    found.map_or(Ok(0), |at| stack.return_number((start + at + delimiter.len()) as f64))
}

fn push_endpoint(stack: Stack, endpoint: io::Result<Endpoint>) -> Outcome {
    let endpoint = match endpoint {
        Ok(endpoint) => endpoint,
        Err(error) => return report(stack, Err(error)),
    };
    stack.push_table(0, 5);
    stack.set_bytes(c"type", "SOCK_STREAM");
    if let Some(address) = endpoint.internet() {
        stack.set_bytes(c"family", if address.is_ipv4() { "AF_INET" } else { "AF_INET6" });
        stack.set_bytes(c"protocol", "tcp");
        stack.set_bytes(c"host", address.ip().to_string());
        stack.set_number(c"port", address.port());
    } else {
        let path = endpoint.path().map(|path| path.as_os_str().as_encoded_bytes());
        stack.set_bytes(c"family", "AF_UNIX");
        stack.set_bytes(c"host", "unix/");
        stack.set_bytes(c"port", path.unwrap_or_default());
    }
    Ok(1)
}
