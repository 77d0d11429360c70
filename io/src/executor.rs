//! A core's thread: a pinned glommio executor whose one long task turns the ring.

use std::io;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::future;
use glommio::io::PollableFd;
use glommio::{GlommioError, LocalExecutorBuilder, Placement, ReactorErrorKind};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::unistd::Pid;

use crate::ring::Ring;

/// A busy core waits in its own ring, which is one system call. After this long without work it
/// parks in glommio.
const SHORT_WAIT: Duration = Duration::from_millis(5);
/// glommio can park with a task runnable if its preemption timer fires at the wrong moment.
const BACKSTOP: Duration = Duration::from_millis(100);
/// The least that glommio accepts. Its default is above the usual limit on locked memory.
const GLOMMIO_IO_MEMORY_BYTES: usize = 64 << 10;

const AWAKE: u8 = 0;
const RUNG: u8 = 1;
const ASLEEP: u8 = 2;

/// The waker of a core. It costs a system call only if the core sleeps.
struct Doorbell {
    state: AtomicU8,
    eventfd: EventFd,
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(RUNG, Ordering::SeqCst) == ASLEEP {
            self.eventfd.write(1).expect("a 64-bit counter does not fill up");
        }
    }
}

/// The CPUs that this process may use: those of its first thread, which is never pinned.
pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::this())?;
    Ok((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect())
}

/// Lets the calling thread run on these CPUs. One that a core starts has only that core's.
pub fn allow_cpus(cpus: &[usize]) -> io::Result<()> {
    let mut allowed = CpuSet::new();
    cpus.iter().try_for_each(|&cpu| allowed.set(cpu))?;
    Ok(nix::sched::sched_setaffinity(Pid::from_raw(0), &allowed)?)
}

/// Turns the calling thread into a core, pinned to `cpu` if one is given, until `main` is done.
/// Its future is polled once per turn of the ring, and gets another turn at once by waking itself.
pub fn run<F: Future>(
    cpu: Option<usize>,
    main: impl FnOnce(Rc<Ring>) -> F,
) -> io::Result<F::Output> {
    let eventfd = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    let doorbell = Arc::new(Doorbell { state: AtomicU8::new(AWAKE), eventfd });
    let ring = Ring::new(doorbell.eventfd.as_raw_fd()).map_err(explain_ring_failure)?;
    cpu.map_or(Ok(()), |cpu| ring.pin_helpers(cpu))?;
    let executor = LocalExecutorBuilder::new(cpu.map_or(Placement::Unbound, Placement::Fixed))
        .io_memory(GLOMMIO_IO_MEMORY_BYTES)
        .ring_depth(16)
        .make()
        .map_err(|error| match error {
            GlommioError::ReactorError(ReactorErrorKind::MemLockLimit(_, least)) => io::Error::new(
                io::ErrorKind::OutOfMemory,
                format!("it must be able to lock {} KiB", least >> 10),
            ),
            other => other.into(),
        })
        .map_err(explain_ring_failure)?;
    executor.run(async { turn_until_done(&ring, &doorbell, main(ring.clone())).await })
}

async fn turn_until_done<F: Future>(
    ring: &Rc<Ring>,
    doorbell: &Arc<Doorbell>,
    main: F,
) -> io::Result<F::Output> {
    let parking = PollableFd::new(ring.clone())?;
    let waker = Waker::from(doorbell.clone());
    let mut main = pin!(main);
    loop {
        doorbell.state.store(RUNG, Ordering::Relaxed);
        ring.reap();
        doorbell.state.swap(AWAKE, Ordering::SeqCst);
        if let Poll::Ready(output) = main.as_mut().poll(&mut Context::from_waker(&waker)) {
            // glommio's blocking thread panics if the executor is gone when it reports back. Calls
            // run in order, so after this one there is none left.
            crate::yield_now().await;
            glommio::executor().spawn_blocking(|| ()).await;
            return Ok(output);
        }
        if ring.executor_has_work.take() || glommio::executor().need_preempt() {
            crate::yield_now().await;
        }
        if doorbell
            .state
            .compare_exchange(AWAKE, ASLEEP, Ordering::SeqCst, Ordering::SeqCst)
            .is_err()
        {
            ring.submit();
            // The kernel's helper thread shares this CPU, and might get it only at the next tick.
            if ring.sync_is_late() {
                std::thread::yield_now();
            }
            continue;
        }
        ring.submit_and_wait(SHORT_WAIT);
        while !ring.has_completions() {
            future::select(pin!(parking.readable()), pin!(glommio::timer::sleep(BACKSTOP))).await;
            ring.submit();
        }
    }
}

fn explain_ring_failure(error: io::Error) -> io::Error {
    let remedy = match error.kind() {
        io::ErrorKind::OutOfMemory => {
            "raise the limit on locked memory (ulimit -l) or use fewer cores"
        }
        io::ErrorKind::PermissionDenied => {
            "set the sysctl kernel.io_uring_disabled to 0, and in Docker use a seccomp profile that allows io_uring"
        }
        _ => "Roundhouse needs Linux 6.1 or later, with io_uring allowed by any seccomp profile",
    };
    io::Error::new(error.kind(), format!("cannot set up io_uring: {error}; {remedy}"))
}
