//! Waiting until a socket can be read or written.

use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use futures::channel::oneshot;
use io_uring::{opcode, types};
use nix::libc;

use super::{Purpose, Ring};
use crate::socket::{Interest, Socket};

/// A poll in the ring, which is withdrawn when this is dropped.
struct Waiting {
    ring: Rc<Ring>,
    key: usize,
    result: oneshot::Receiver<i32>,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        // Once the completion has been reaped, the key may stand for another operation.
        if self.result.try_recv() == Ok(None) {
            let cancel = opcode::AsyncCancel::new(Purpose::Operation.tag(self.key));
            // SAFETY: a cancellation refers to no memory.
            unsafe { self.ring.push(cancel.build(), Purpose::Ignored, 0) };
        }
    }
}

pub(super) async fn ready(
    ring: Rc<Ring>,
    socket: Rc<Socket>,
    interest: Interest,
) -> io::Result<()> {
    let events = match interest {
        Interest::Read => libc::POLLIN,
        Interest::Write => libc::POLLOUT,
        Interest::Either => libc::POLLIN | libc::POLLOUT,
    };
    let poll = opcode::PollAdd::new(types::Fd(socket.as_raw_fd()), events as u32);
    let (sender, result) = oneshot::channel();
    let key = ring.operations.borrow_mut().insert(Box::new(move |result| {
        drop((socket, sender.send(result)));
    }));
    // SAFETY: a poll refers to no memory, and `operations` keeps the socket open until it ends.
    unsafe { ring.push(poll.build(), Purpose::Operation, key) };
    let mut waiting = Waiting { ring, key, result };
    match (&mut waiting.result).await.expect("a ring outlives those that hold it") {
        0.. => Ok(()),
        negated => Err(io::Error::from_raw_os_error(-negated)),
    }
}
