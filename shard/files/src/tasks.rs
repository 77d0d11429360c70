//! A volume's tasks, which all run on one core, and how they wait for one another.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, Waker};

use futures::channel::mpsc;
use futures::future::{Either, LocalBoxFuture, select};
use futures::{FutureExt, StreamExt, TryStreamExt};
use roundhouse_io::Fault;

/// Unlike a core's background tasks, each is polled only when it was woken, so there can be many.
#[derive(Clone)]
pub struct Tasks(mpsc::UnboundedSender<LocalBoxFuture<'static, Result<(), Fault>>>);

impl Tasks {
    /// Runs `main` and what it spawns, until it ends or a vital task fails.
    pub async fn run<T>(main: impl AsyncFnOnce(Self) -> Result<T, Fault>) -> Result<T, Fault> {
        let (sender, spawned) = mpsc::unbounded();
        let tasks = Self(sender);
        let others = spawned.map(Ok).try_for_each_concurrent(None, |task| task);
        match select(pin!(main(tasks.clone())), others).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right((ended, _)) => Err(ended.expect_err("a sender is still here")),
        }
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawn_vital(task.map(Ok));
    }

    pub fn spawn_vital(&self, task: impl Future<Output = Result<(), Fault>> + 'static) {
        // It fails only once all tasks are being dropped.
        drop(self.0.unbounded_send(task.boxed_local()));
    }
}

/// Whoever changes some state notifies those that wait on it.
#[derive(Default)]
pub struct Signal(RefCell<Vec<Waker>>);

impl Signal {
    pub fn notify(&self) {
        self.0.borrow_mut().drain(..).for_each(Waker::wake);
    }

    pub fn subscribe(&self, waker: &Waker) {
        let mut waiting = self.0.borrow_mut();
        if !waiting.iter().any(|known| known.will_wake(waker)) {
            waiting.push(waker.clone());
        }
    }

    pub async fn until<T>(&self, mut check: impl FnMut() -> Option<T>) -> T {
        poll_fn(|context| match check() {
            Some(found) => Poll::Ready(found),
            None => {
                self.subscribe(context.waker());
                Poll::Pending
            }
        })
        .await
    }

    pub async fn when(&self, mut holds: impl FnMut() -> bool) {
        self.until(|| holds().then_some(())).await;
    }
}

/// The result of `work`, unless `stop` ends first.
pub async fn unless<T>(stop: impl Future, work: impl Future<Output = T>) -> Option<T> {
    match select(pin!(work), pin!(stop)).await {
        Either::Left((result, _)) => Some(result),
        Either::Right(_) => None,
    }
}
