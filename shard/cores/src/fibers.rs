//! Fibers: procedures that run as plain blocking code, one at a time, each until it yields.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use roundhouse_io::Io;
use roundhouse_io::coroutine::{self, Coroutine};

/// Each stack is two mappings, and Linux allows a process about 65,000.
const FIBERS_MAX: usize = 25_000;
/// A timer in the ring cannot be cancelled, so none is set for longer.
const TIMER_MAX: Duration = Duration::from_secs(1);

thread_local!(static LOCAL: Cell<*const ()> = const { Cell::new(std::ptr::null()) });

/// Told once, before any other fiber runs, when the running one next yields or ends.
pub trait Yielding {
    fn before_yield(&self);
}

pub struct Fiber {
    id: u64,
    /// Absent while it runs and once it has ended.
    coroutine: Cell<Option<Coroutine>>,
    is_ready: Cell<bool>,
    has_ended: Cell<bool>,
    local: Cell<*const ()>,
}

impl Fiber {
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.get()
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        self.coroutine.take().into_iter().for_each(Coroutine::abandon);
    }
}

/// Wakes a fiber that waits for a future, from any thread.
struct FiberWaker {
    id: u64,
    woken: Arc<Mutex<Vec<u64>>>,
    core: Option<Waker>,
}

impl Wake for FiberWaker {
    fn wake(self: Arc<Self>) {
        self.woken.lock().expect("no panic under this lock").push(self.id);
        self.core.iter().for_each(Waker::wake_by_ref);
    }
}

pub struct Fibers {
    io: Io,
    ready: RefCell<VecDeque<Rc<Fiber>>>,
    current: RefCell<Option<Rc<Fiber>>>,
    /// It waits without having yielded, so no other may run.
    blocked: RefCell<Option<Rc<Fiber>>>,
    yielding: RefCell<Vec<Rc<dyn Yielding>>>,
    sleeping: RefCell<BTreeMap<(Duration, u64), Rc<Fiber>>>,
    timer: RefCell<Option<(Duration, LocalBoxFuture<'static, ()>)>>,
    awaiting: RefCell<BTreeMap<u64, Rc<Fiber>>>,
    woken: Arc<Mutex<Vec<u64>>>,
    waker: OnceCell<Waker>,
    last_id: Cell<u64>,
    alive: Cell<usize>,
    switches: Arc<AtomicU64>,
}

impl Fibers {
    pub fn new(io: Io) -> Rc<Self> {
        Rc::new(Self {
            io,
            ready: RefCell::default(),
            current: RefCell::default(),
            blocked: RefCell::default(),
            yielding: RefCell::default(),
            sleeping: RefCell::default(),
            timer: RefCell::default(),
            awaiting: RefCell::default(),
            woken: Arc::default(),
            waker: OnceCell::new(),
            last_id: Cell::new(100),
            alive: Cell::new(0),
            switches: Arc::default(),
        })
    }

    pub fn io(&self) -> &Io {
        &self.io
    }

    pub fn current(&self) -> Option<Rc<Fiber>> {
        self.current.borrow().clone()
    }

    /// A pointer that each fiber has for itself. It starts as null, and is null outside fibers.
    #[inline]
    pub fn local() -> *const () {
        LOCAL.get()
    }

    #[inline]
    pub fn set_local(pointer: *const ()) {
        LOCAL.set(pointer);
    }

    /// How many fibers have not ended.
    pub fn alive(&self) -> usize {
        self.alive.get()
    }

    /// Goes up at each switch, and is odd while a fiber runs. Another thread can tell from it that
    /// one has not yielded for too long.
    pub fn switches(&self) -> Arc<AtomicU64> {
        self.switches.clone()
    }

    /// Whether a fiber is waiting in [`block_all_on`](Self::block_all_on).
    pub fn is_blocked(&self) -> bool {
        self.blocked.borrow().is_some()
    }

    /// Makes a fiber that runs once it is woken or started.
    pub fn create(&self, body: impl FnOnce() + 'static) -> io::Result<Rc<Fiber>> {
        if self.alive.get() == FIBERS_MAX {
            return Err(io::Error::other(format!("there are {FIBERS_MAX} fibers already")));
        }
        let coroutine = Cell::new(Some(Coroutine::new(body)?));
        self.alive.update(|alive| alive + 1);
        self.last_id.update(|id| id + 1);
        Ok(Rc::new(Fiber {
            id: self.last_id.get(),
            coroutine,
            is_ready: Cell::new(false),
            has_ended: Cell::new(false),
            local: Cell::new(std::ptr::null()),
        }))
    }

    /// Runs a new or suspended fiber right now. A fiber that calls this yields, and goes on next. From outside a
    /// fiber, none may be blocked.
    pub fn start(&self, fiber: Rc<Fiber>) {
        let Some(parent) = self.current() else {
            assert!(!self.is_blocked(), "a blocked fiber keeps all others from running");
            return self.resume(fiber);
        };
        self.tell_yielding();
        for first in [parent, fiber] {
            if first.is_ready.replace(true) {
                self.ready.borrow_mut().retain(|queued| !Rc::ptr_eq(queued, &first));
            }
            self.ready.borrow_mut().push_front(first);
        }
        self.waker.get().into_iter().for_each(Waker::wake_by_ref);
        coroutine::suspend();
    }

    /// Queues a fiber to run. One that waits for something else must cope with waking early.
    pub fn wake(&self, fiber: &Rc<Fiber>) {
        if !fiber.has_ended() && !fiber.is_ready.replace(true) {
            let mut ready = self.ready.borrow_mut();
            if ready.is_empty() {
                self.waker.get().into_iter().for_each(Waker::wake_by_ref);
            }
            ready.push_back(fiber.clone());
        }
    }

    pub fn at_next_yield(&self, listener: Rc<dyn Yielding>) {
        self.yielding.borrow_mut().push(listener);
    }

    fn tell_yielding(&self) {
        while let Some(listener) = { self.yielding.borrow_mut().pop() } {
            listener.before_yield();
        }
    }

    fn running(&self) -> Rc<Fiber> {
        self.current().expect("only a fiber can wait")
    }

    /// Yields until this fiber is woken or `timeout` has passed. Returns whether it was woken.
    pub fn suspend(&self, timeout: Option<Duration>) -> bool {
        self.tell_yielding();
        let key = timeout.map(|timeout| (self.io.now().saturating_add(timeout), self.running().id));
        if let Some(key) = key {
            self.sleeping.borrow_mut().insert(key, self.running());
            // The timer is set in `poll`, which may have had its turn.
            if self.timer.borrow().as_ref().is_none_or(|(due, _)| key.0 < *due) {
                self.waker.get().into_iter().for_each(Waker::wake_by_ref);
            }
        }
        coroutine::suspend();
        key.is_none_or(|key| self.sleeping.borrow_mut().remove(&key).is_some())
    }

    /// Lets the other fibers, and the rest of the core, have a turn.
    pub fn yield_now(&self) {
        self.wake(&self.running());
        self.suspend(None);
    }

    /// Yields until `future` is done.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            if let Some(output) = self.poll_then(&mut future, || _ = self.suspend(None)) {
                return output;
            }
        }
    }

    /// Polls `future` once. If it is not done, yields until it may be, or until the fiber is woken
    /// or `timeout` has passed.
    pub fn wait_for<F: Future + Unpin>(
        &self,
        future: &mut F,
        timeout: Option<Duration>,
    ) -> Option<F::Output> {
        self.poll_then(future, || _ = self.suspend(timeout))
    }

    /// Waits for `future` without yielding: the core goes on with other work, but no fiber runs.
    pub fn block_all_on<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        let block = || {
            self.blocked.replace(Some(self.running()));
            coroutine::suspend();
        };
        loop {
            if let Some(output) = self.poll_then(&mut future, block) {
                return output;
            }
        }
    }

    fn poll_then<F: Future + Unpin>(
        &self,
        future: &mut F,
        wait: impl FnOnce(),
    ) -> Option<F::Output> {
        let fiber = self.running();
        let id = fiber.id;
        let waker = Waker::from(Arc::new(FiberWaker {
            id,
            woken: self.woken.clone(),
            core: self.waker.get().cloned(),
        }));
        if let Poll::Ready(output) = future.poll_unpin(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        self.awaiting.borrow_mut().insert(id, fiber);
        wait();
        self.awaiting.borrow_mut().remove(&id);
        None
    }

    fn resume(&self, fiber: Rc<Fiber>) {
        let Some(coroutine) = fiber.coroutine.take() else { return };
        self.current.replace(Some(fiber.clone()));
        self.count_switch();
        LOCAL.set(fiber.local.get());
        let unfinished = coroutine.resume();
        fiber.local.set(LOCAL.replace(std::ptr::null()));
        self.count_switch();
        if unfinished.is_none() {
            self.tell_yielding();
            fiber.has_ended.set(true);
            self.alive.update(|alive| alive - 1);
        }
        self.current.take();
        fiber.coroutine.set(unfinished);
    }

    fn count_switch(&self) {
        self.switches.store(self.switches.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
    }

    /// Runs the fibers that are ready. Call it on every turn, before starting any fiber.
    pub fn poll(&self, context: &mut Context<'_>) {
        self.waker.get_or_init(|| context.waker().clone());
        self.poll_timer(context);
        if !self.awaiting.borrow().is_empty() {
            let woken = std::mem::take(&mut *self.woken.lock().expect("no panic under this lock"));
            for id in woken {
                if let Some(blocked) =
                    { self.blocked.borrow_mut().take_if(|blocked| blocked.id == id) }
                {
                    self.resume(blocked);
                } else if let Some(fiber) = self.awaiting.borrow().get(&id) {
                    self.wake(fiber);
                }
            }
        }
        // Those that become ready meanwhile wait for the next turn.
        let ready = self.ready.borrow().len();
        for _ in 0..ready {
            let Some(fiber) = self.ready.borrow_mut().pop_front_if(|_| !self.is_blocked()) else {
                break;
            };
            fiber.is_ready.set(false);
            self.resume(fiber);
        }
        if !self.is_blocked() && !self.ready.borrow().is_empty() {
            context.waker().wake_by_ref();
        }
    }

    fn poll_timer(&self, context: &mut Context<'_>) {
        let (mut timer, mut sleeping) = (self.timer.borrow_mut(), self.sleeping.borrow_mut());
        loop {
            timer.take_if(|(_, sleep)| sleep.poll_unpin(context).is_ready());
            if sleeping.is_empty() {
                return;
            }
            let now = self.io.now();
            while let Some(due) = sleeping.first_entry().filter(|first| first.key().0 <= now) {
                self.wake(&due.remove());
            }
            match sleeping
                .first_key_value()
                .map(|((deadline, _), _)| (*deadline).min(now + TIMER_MAX))
            {
                Some(next) if timer.as_ref().is_none_or(|(due, _)| next < *due) => {
                    *timer = Some((next, self.io.sleep(next - now)))
                }
                _ => return,
            }
        }
    }
}
