//! A core's background tasks.

use std::cell::RefCell;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::LocalBoxFuture;

/// Every task is polled on every turn, so a task can wait for a change in its core's state without
/// arranging to be woken. That suits the few tasks that a core has; requests are not tasks.
pub struct Tasks<E> {
    running: RefCell<Vec<LocalBoxFuture<'static, Result<(), E>>>>,
    spawned: RefCell<Vec<LocalBoxFuture<'static, Result<(), E>>>>,
}

impl<E> Default for Tasks<E> {
    fn default() -> Self {
        Self { running: RefCell::default(), spawned: RefCell::default() }
    }
}

impl<E> Tasks<E> {
    /// An error from the task stops the core.
    pub fn spawn(&self, task: impl Future<Output = Result<(), E>> + 'static) {
        self.spawned.borrow_mut().push(task.boxed_local());
    }

    /// Gives each task one slice.
    pub fn poll(&self, context: &mut Context<'_>) -> Result<(), E> {
        let mut running = self.running.borrow_mut();
        running.append(&mut self.spawned.borrow_mut());
        let mut outcome = Ok(());
        running.retain_mut(|task| match outcome.is_ok().then(|| task.poll_unpin(context)) {
            Some(Poll::Ready(result)) => {
                outcome = result;
                false
            }
            _ => true,
        });
        outcome
    }

    /// Whether some task has not had its first slice.
    pub fn has_new(&self) -> bool {
        !self.spawned.borrow().is_empty()
    }

    /// Drops all tasks, and with them their references to the core.
    pub fn clear(&self) {
        drop((self.running.take(), self.spawned.take()));
    }
}
