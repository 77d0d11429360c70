//! Threads for work that is too long for a core's slice, such as compressing or searching a
//! megabyte. They share the cores' CPUs, and give way to them.

#![allow(unsafe_code, reason = "nix does not wrap the calls that set a thread's priority")]

use std::sync::LazyLock;

use nix::libc;
use tokio::runtime::{Builder, Runtime};

use crate::executor::{allow_cpus, allowed_cpus};

/// It leaves a worker about a quarter of a CPU that a core keeps busy.
const NICENESS: i32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Runs only on a CPU with nothing else to do, and leaves it the moment that a core wakes.
    Idle,
    Soon,
}

fn pool(name: &str, urgency: Urgency) -> Runtime {
    let cpus = allowed_cpus().expect("a process can read its own CPUs");
    let mut builder = Builder::new_current_thread();
    builder.max_blocking_threads(cpus.len()).thread_name(name).on_thread_start(move || {
        drop(allow_cpus(&cpus));
        // SAFETY: both calls only lower this thread's priority, and zero is a valid `sched_param`.
        unsafe {
            match urgency {
                Urgency::Idle => libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()),
                Urgency::Soon => libc::nice(NICENESS),
            }
        };
    });
    builder.build().expect("a runtime with no driver starts")
}

/// Starts `work`, which goes on even if the result is dropped. Callers bound what they have under way.
pub fn run<T, F>(urgency: Urgency, work: F) -> impl Future<Output = T> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> T + Send + 'static,
{
    static IDLE: LazyLock<Runtime> = LazyLock::new(|| pool("idle-worker", Urgency::Idle));
    static SOON: LazyLock<Runtime> = LazyLock::new(|| pool("worker", Urgency::Soon));
    let task = if urgency == Urgency::Idle { &IDLE } else { &SOON }.spawn_blocking(work);
    async { task.await.expect("a panic ends the process") }
}
