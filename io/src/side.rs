//! The one tokio runtime that all libraries which need tokio share. No core waits on it.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

use crate::executor::{allow_cpus, allowed_cpus};

const WORKERS_MAX: usize = 4;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let cpus = allowed_cpus().expect("a process can read its own CPUs");
    Builder::new_multi_thread()
        .worker_threads(cpus.len().min(WORKERS_MAX))
        .thread_name("side")
        // A thread that a core starts would otherwise keep to that core's CPU.
        .on_thread_start(move || drop(allow_cpus(&cpus)))
        .enable_all()
        .build()
        .expect("the side runtime's threads start")
});

/// Starts on first use. Hold the stop signals first, since its threads inherit the mask.
pub fn runtime() -> &'static Runtime {
    &RUNTIME
}

/// Starts `work` on the side runtime. Any executor can await the result, and dropping that does not
/// stop the work.
pub fn run<T, F>(work: F) -> impl Future<Output = T> + use<T, F>
where
    T: Send + 'static,
    F: Future<Output = T> + Send + 'static,
{
    let task = runtime().spawn(work);
    async { task.await.expect("a panic ends the process") }
}
