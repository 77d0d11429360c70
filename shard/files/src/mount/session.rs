//! Taking the kernel's requests, on the volume's own core.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures::FutureExt;
use futures::channel::oneshot;
use roundhouse_formats::fuse::{self, Header, Operation, REQUEST_BYTES_MAX, reply};
use roundhouse_formats::stored::volume::rows::ROOT;
use roundhouse_io::fuse::{Arrival, Device, is_being_killed};
use roundhouse_io::yield_now;

use crate::tasks::unless;
use crate::{Errno, ReadAhead, Result, Volume};

/// A program's next call often comes sooner than a sleeping core would wake.
const SPIN_TIME: Duration = Duration::from_micros(100);
/// A smaller request is copied out of the buffer, and a larger one takes the buffer along.
const COPIED_BYTES_MAX: usize = 16 << 10;
/// Their reads of the cache are submitted together.
const REQUESTS_PER_TURN: usize = 8;
const KILL_CHECK_PERIOD: Duration = Duration::from_millis(200);

pub struct Session {
    pub volume: Rc<Volume>,
    /// The inode that the kernel knows as the root.
    pub(super) root: u64,
    device: RefCell<Option<Rc<Device>>>,
    pub(super) readers: RefCell<HashMap<u64, Rc<ReadAhead>>>,
    pub(super) last_handle: Cell<u64>,
    /// The calls that may wait for the bucket or the database. Dropping a sender says that its caller got a signal.
    waiting: RefCell<HashMap<u64, oneshot::Sender<()>>>,
    answered_at: Cell<Duration>,
}

impl Session {
    pub fn new(volume: Rc<Volume>, device: Device, root: u64) -> Rc<Self> {
        volume.hold(root);
        let (readers, last_handle, waiting, answered_at) = Default::default();
        let device = Some(Rc::new(device)).into();
        Rc::new(Self { volume, root, device, readers, last_handle, waiting, answered_at })
    }

    /// Fails every call that is under way or comes later.
    pub fn disconnect(&self) {
        self.device.take();
    }

    fn device(&self) -> Option<Rc<Device>> {
        self.device.borrow().clone()
    }

    /// Makes the kernel forget what it has cached of these inodes.
    pub async fn invalidate(&self, inodes: Vec<u64>) {
        let message = |number| reply::invalidation(if number == self.root { ROOT } else { number });
        if let Some(device) = self.device().filter(|_| !inodes.is_empty())
            && let Err(error) = device.notify(inodes.into_iter().map(message).collect()).await
        {
            tracing::warn!("cannot tell the kernel of a change: {error}");
        }
    }

    /// Serves until the volume is unmounted. `announce` is called once the kernel is ready.
    pub async fn serve(self: &Rc<Self>, announce: impl FnOnce()) -> io::Result<()> {
        let (io, device) = (&self.volume.io, self.device().expect("it is served only once"));
        let (mut buffer, mut announce) = (Rc::new(Vec::new()), Some(announce));
        let mut in_turn = 0;
        loop {
            if Rc::get_mut(&mut buffer).is_none_or(|own| own.is_empty()) {
                buffer = Rc::new(vec![0; REQUEST_BYTES_MAX]);
            }
            match device.receive(Rc::get_mut(&mut buffer).expect("no request holds it"))? {
                Arrival::Unmounted => return Ok(()),
                Arrival::Nothing if io.now() - self.answered_at.get() < SPIN_TIME => {}
                Arrival::Nothing => device.readable(io).await?,
                Arrival::Request(len) => {
                    let request = if len <= COPIED_BYTES_MAX {
                        Rc::new(buffer[..len].into())
                    } else {
                        buffer.clone()
                    };
                    // Most are answered without waiting, and need no task.
                    let mut handling = self.clone().handle(request, len).boxed_local();
                    if handling.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending() {
                        self.volume.tasks.spawn(handling);
                    }
                    announce.take().into_iter().for_each(|announce| announce());
                    in_turn += 1;
                    if in_turn < REQUESTS_PER_TURN {
                        continue;
                    }
                }
            }
            in_turn = 0;
            yield_now().await;
        }
    }

    async fn handle(self: Rc<Self>, request: Rc<Vec<u8>>, len: usize) {
        let Some((header, operation)) = fuse::decode(&request[..len]) else {
            return tracing::error!("the kernel sent a request that is cut short");
        };
        let answer = match operation {
            // A shared volume counts open files instead.
            Operation::Forget(_) if self.volume.is_shared() => return,
            Operation::Forget(inodes) => {
                return inodes
                    .into_iter()
                    .for_each(|(number, count)| self.volume.let_go(number, count));
            }
            Operation::Interrupt(unique) => return drop(self.waiting.borrow_mut().remove(&unique)),
            _ if self.volume.is_shared()
                || matches!(
                    operation,
                    Operation::Read { .. } | Operation::Write { .. } | Operation::Sync
                ) =>
            {
                let answer = unless(self.killed(header), self.answer(header, operation)).await;
                self.waiting.borrow_mut().remove(&header.unique);
                answer.unwrap_or(Err(Errno::EINTR))
            }
            _ => self.answer(header, operation).await,
        };
        self.reply(header.unique, answer);
    }

    /// Ends when a signal is killing the caller. No other cuts a call on a file short.
    async fn killed(&self, header: Header) {
        let (sender, signalled) = oneshot::channel();
        self.waiting.borrow_mut().insert(header.unique, sender);
        let _ = signalled.await;
        while !is_being_killed(header.thread) {
            self.volume.io.sleep(KILL_CHECK_PERIOD).await;
        }
    }

    /// Only for a call that has waited.
    pub(super) fn was_signalled(&self, unique: u64) -> bool {
        !self.waiting.borrow().contains_key(&unique)
    }

    fn reply(&self, unique: u64, answer: Result<Vec<Bytes>>) {
        let (errno, body) =
            answer.map_or_else(|errno| (errno as i32, Vec::new()), |body| (0, body));
        let header = reply::header(unique, errno, body.iter().map(Bytes::len).sum());
        let parts = [&header[..]].into_iter().chain(body.iter().map(|part| &part[..]));
        // If no one waits for it any more, there is no one to tell.
        drop(self.device().map(|device| device.send(&Vec::from_iter(parts.map(IoSlice::new)))));
        self.answered_at.set(self.volume.io.now());
    }
}
