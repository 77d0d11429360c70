//! The order of events. Each is put off by a random time, so any two that overlap can swap.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures::channel::oneshot;
use futures::future::LocalBoxFuture;

use super::disk::Disk;
use super::{Machine, Plan, World};

/// A run that lasts longer is taken to be waiting for something that never comes.
const RUN_TIME_MAX: Duration = Duration::from_secs(120);
/// How long cores go on with a stalled disk before a run is interrupted, so that any reply that
/// would leave too early does leave.
const LAST_GASP: Duration = Duration::from_millis(3);

/// Why a run ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Stop<E> {
    /// Every root returned `Ok`.
    Finished,
    Failed(E),
    /// The plan stopped it.
    Interrupted,
    /// These roots had not finished, and nothing was left to wake them or time ran out.
    Hung(Vec<usize>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Completes,
    Fails,
    /// The process died first: the call takes effect, but promises nothing.
    Orphaned,
}

pub(super) enum Event {
    Poll(usize),
    Alarm(oneshot::Sender<()>),
    Call(Box<dyn FnOnce(&mut Disk, &mut Rng, Fate)>),
}

#[derive(Default)]
pub(super) struct Agenda {
    pub now: Duration,
    events: BTreeMap<(Duration, u64), Event>,
    added: u64,
}

impl Agenda {
    pub fn add(&mut self, delay: Duration, event: Event) {
        self.added += 1;
        self.events.insert((self.now.saturating_add(delay), self.added), event);
    }

    /// Mostly microseconds, but now and then long enough for much else to overtake the event.
    pub fn add_soon(&mut self, random: &mut Rng, event: Event) {
        let micros_max = if random.u8(..16) == 0 { 2000 } else { 100 };
        self.add(Duration::from_micros(random.u64(1..micros_max)), event);
    }

    pub fn abandon(&mut self, disk: &mut Disk, random: &mut Rng) {
        for event in std::mem::take(&mut self.events).into_values() {
            if let (Event::Call(call), true) = (event, random.bool()) {
                call(disk, random, Fate::Orphaned);
            }
        }
    }
}

struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

struct Root<'a, E> {
    future: Option<LocalBoxFuture<'a, Result<(), E>>>,
    woken: Arc<Woken>,
    scheduled: bool,
}

impl Machine {
    /// Runs `roots`, one for each core and client, until they finish or one fails. A root is polled
    /// only after its own waker was used, so a lost wake-up shows as [`Stop::Hung`].
    pub fn run<E>(&self, plan: Plan, roots: Vec<LocalBoxFuture<'_, Result<(), E>>>) -> Stop<E> {
        let root = |future| Root {
            future: Some(future),
            woken: Arc::new(Woken(true.into())),
            scheduled: false,
        };
        let mut roots: Vec<_> = roots.into_iter().map(root).collect();
        self.kill();
        self.0.borrow_mut().steps = 0;
        let mut deadline = self.now() + RUN_TIME_MAX;
        let mut stalled = false;
        while roots.iter().any(|root| root.future.is_some()) {
            let mut world = self.0.borrow_mut();
            let World { random, disk, agenda, steps, .. } = &mut *world;
            for (at, root) in roots.iter_mut().enumerate() {
                if !root.scheduled && root.future.is_some() && root.woken.0.load(Ordering::Relaxed)
                {
                    root.scheduled = true;
                    agenda.add_soon(random, Event::Poll(at));
                }
            }
            let Some(next) = agenda.events.first_entry().filter(|next| next.key().0 <= deadline)
            else {
                let waiting = (0..roots.len()).filter(|&at| roots[at].future.is_some());
                return if stalled { Stop::Interrupted } else { Stop::Hung(waiting.collect()) };
            };
            agenda.now = next.key().0;
            match next.remove() {
                Event::Alarm(alarm) => drop(alarm.send(())),
                Event::Call(call) if plan.stop_at == Some(*steps) => {
                    if !std::mem::replace(&mut stalled, true) {
                        deadline = agenda.now + LAST_GASP;
                    }
                    agenda.add(2 * LAST_GASP, Event::Call(call));
                }
                Event::Call(call) => {
                    let fails = plan.fail_at == Some(*steps);
                    *steps += 1;
                    call(disk, random, if fails { Fate::Fails } else { Fate::Completes });
                }
                Event::Poll(at) => {
                    drop(world);
                    if let Err(error) = roots[at].poll() {
                        return Stop::Failed(error);
                    }
                }
            }
        }
        Stop::Finished
    }

    /// Runs one future with nothing planned to go wrong.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        let mut output = None;
        let root = Box::pin(async {
            output = Some(future.await);
            Ok::<(), ()>(())
        });
        assert_eq!(self.run(Plan::default(), vec![root]), Stop::Finished);
        output.expect("the root finished")
    }
}

impl<E> Root<'_, E> {
    fn poll(&mut self) -> Result<(), E> {
        self.scheduled = false;
        self.woken.0.store(false, Ordering::Relaxed);
        let waker = Waker::from(self.woken.clone());
        let future = self.future.as_mut().expect("a finished root is not scheduled");
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            self.future = None;
            return result;
        }
        Ok(())
    }
}
