//! A core's own io_uring. Sockets and files share it, so that a turn costs one system call.
#![allow(unsafe_code)]

mod buffers;
mod disk;
mod readiness;
mod secure;
mod sockets;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use io_uring::{IoUring, cqueue, opcode, squeue, types};
use nix::libc;
use slab::Slab;

pub use secure::SecureSockets;
pub use sockets::{Event, Received, SocketId, Sockets};

const SUBMISSIONS: u32 = 512;
const COMPLETIONS: u32 = 4096;
const SYNC_LATE_AFTER: Duration = Duration::from_micros(150);

/// What a completion is for: the top byte of its user data. The rest is a slab key.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Ignored,
    Doorbell,
    Operation,
    Accept,
    Receive,
    Send,
}

impl Purpose {
    const ALL: [Self; 6] =
        [Self::Ignored, Self::Doorbell, Self::Operation, Self::Accept, Self::Receive, Self::Send];

    fn tag(self, key: usize) -> u64 {
        (self as u64) << 56 | key as u64
    }
}

#[derive(Clone, Copy)]
struct Completion {
    purpose: Purpose,
    key: usize,
    result: i32,
    flags: u32,
}

/// Since when no sync has begun from idle or ended, and after how long that counts as late.
#[derive(Default)]
struct Syncs(Cell<Option<(Instant, Duration)>>);

impl Syncs {
    fn note_progress(&self) {
        self.0.set(Some((Instant::now(), SYNC_LATE_AFTER)));
    }
}

pub struct Ring {
    uring: RefCell<IoUring>,
    /// Each owns the memory that its operation uses, until the kernel is done with it.
    operations: RefCell<Slab<Box<dyn FnOnce(i32)>>>,
    socket_completions: RefCell<VecDeque<Completion>>,
    doorbell: RawFd,
    /// Each sync in flight holds a reference.
    syncs: Rc<Syncs>,
    /// A glommio task was spawned, and runs only if the core's task yields.
    pub(crate) executor_has_work: Cell<bool>,
}

impl Ring {
    /// A write to the eventfd `doorbell`, which must outlive the ring, ends a wait.
    pub(crate) fn new(doorbell: RawFd) -> io::Result<Rc<Self>> {
        let uring = IoUring::builder()
            .setup_single_issuer()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .setup_cqsize(COMPLETIONS)
            .build(SUBMISSIONS)?;
        let ring = Self {
            uring: RefCell::new(uring),
            operations: RefCell::default(),
            socket_completions: RefCell::default(),
            doorbell,
            syncs: Rc::default(),
            executor_has_work: Cell::new(false),
        };
        ring.watch_doorbell();
        Ok(Rc::new(ring))
    }

    /// Keeps the kernel's helper threads for this ring, which carry out its syncs, on one CPU.
    pub(crate) fn pin_helpers(&self, cpu: usize) -> io::Result<()> {
        // SAFETY: a CPU set is a plain array of bits, and CPU_SET checks its index.
        let cpus = unsafe {
            let mut cpus = std::mem::zeroed();
            libc::CPU_SET(cpu, &mut cpus);
            cpus
        };
        self.uring.borrow().submitter().register_iowq_aff(&cpus)
    }

    fn watch_doorbell(&self) {
        let poll = opcode::PollAdd::new(types::Fd(self.doorbell), libc::POLLIN as u32).multi(true);
        // SAFETY: a poll refers to no memory.
        unsafe { self.push(poll.build(), Purpose::Doorbell, 0) };
    }

    /// # Safety
    /// All that `entry` refers to must stay valid until its last completion has been reaped.
    unsafe fn push(&self, entry: squeue::Entry, purpose: Purpose, key: usize) {
        let entry = entry.user_data(purpose.tag(key));
        // SAFETY: the caller's promise.
        while unsafe { self.uring.borrow_mut().submission().push(&entry) }.is_err() {
            self.submit();
        }
    }

    /// Makes sure that the next `entries` go to the kernel together, as linked ones must.
    fn make_room(&self, entries: usize) {
        while self.uring.borrow_mut().submission().len() + entries > SUBMISSIONS as usize {
            self.submit();
        }
    }

    /// Starts an operation and hands `held` back with its result.
    ///
    /// # Safety
    /// All that `entry` refers to must be owned by `held`, and stay in place when `held` moves.
    unsafe fn start<T: 'static>(
        &self,
        entry: squeue::Entry,
        held: T,
    ) -> impl Future<Output = io::Result<(T, usize)>> + use<T> {
        let (sender, receiver) = oneshot::channel();
        let key = self
            .operations
            .borrow_mut()
            .insert(Box::new(move |result| drop(sender.send((held, result)))));
        // SAFETY: `operations` keeps `held` until the completion, even if the future is dropped.
        unsafe { self.push(entry, Purpose::Operation, key) };
        async move {
            let (held, result) = receiver.await.expect("the ring outlives its core's tasks");
            usize::try_from(result)
                .map(|count| (held, count))
                .map_err(|_| io::Error::from_raw_os_error(-result))
        }
    }

    /// Hands queued operations to the kernel, and lets it post what it has completed.
    pub(crate) fn submit(&self) {
        let mut uring = self.uring.borrow_mut();
        let queue = uring.submission();
        let wanted = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if wanted {
            entered(uring.submit());
        }
    }

    /// Submits, then waits for a completion, for at most `time`.
    pub(crate) fn submit_and_wait(&self, time: Duration) {
        let time = types::Timespec::from(time);
        entered(
            self.uring
                .borrow()
                .submitter()
                .submit_with_args(1, &types::SubmitArgs::new().timespec(&time)),
        );
    }

    /// Whether a sync may be waiting for this CPU. It says so less and less often, since the disk
    /// may just be slow.
    pub(crate) fn sync_is_late(&self) -> bool {
        let waiting = self.syncs.0.get().filter(|_| Rc::strong_count(&self.syncs) > 1);
        let late = waiting.filter(|(since, patience)| since.elapsed() > *patience);
        late.inspect(|&(since, _)| self.syncs.0.set(Some((since, since.elapsed() * 3 / 2))))
            .is_some()
    }

    pub(crate) fn has_completions(&self) -> bool {
        !self.uring.borrow_mut().completion().is_empty()
    }

    /// Wakes the owners of finished operations and queues socket completions for [`Sockets`].
    pub(crate) fn reap(&self) {
        let mut doorbell_lapsed = false;
        for entry in self.uring.borrow_mut().completion() {
            let purpose = Purpose::ALL[(entry.user_data() >> 56) as usize];
            let (key, result, flags) =
                (entry.user_data() as u32 as usize, entry.result(), entry.flags());
            match purpose {
                Purpose::Ignored => {}
                Purpose::Doorbell => doorbell_lapsed |= !cqueue::more(flags),
                Purpose::Operation => self.operations.borrow_mut().remove(key)(result),
                _ => self.socket_completions.borrow_mut().push_back(Completion {
                    purpose,
                    key,
                    result,
                    flags,
                }),
            }
        }
        if doorbell_lapsed {
            self.watch_doorbell();
        }
    }
}

fn entered(result: io::Result<usize>) {
    if let Err(error) = result {
        let passing = matches!(
            error.raw_os_error(),
            Some(libc::ETIME | libc::EINTR | libc::EAGAIN | libc::EBUSY)
        );
        assert!(passing, "io_uring_enter failed: {error}");
    }
}

impl AsRawFd for Ring {
    fn as_raw_fd(&self) -> RawFd {
        self.uring.borrow().as_raw_fd()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // The kernel tears a ring down in the background, and may still write to these buffers.
        std::mem::forget(self.operations.take());
    }
}
