//! The load generator. It checks every reply, and knows how busy it was itself.

mod calls;
mod items;
mod keys;
mod requests;
#[cfg(test)]
mod tests;
mod tuples;
mod window;
mod worker;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use calls::Calls;
pub use calls::{Call, ITEM_VERSIONS, ITEMS_KEPT};
use items::{Binary, Items, Legacy, Resp, Text};
pub use items::{KEY_BYTES_MIN, Lifetime};
pub use keys::Distribution;
pub use requests::Operation;
use requests::{Dialect, Requests};
use roundhouse_perf::latency::Latencies;
use roundhouse_perf::timeline::Timeline;
pub use tuples::{KEY_MIN, TUPLE_BYTES_MAX, TUPLE_BYTES_MIN};
use worker::{Share, Worker};

use crate::machine::{self, Placement};
use crate::options::Protocol;
use crate::table::Table;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// Each reply is followed by a new request.
    ClosedLoop,
    /// Requests per second, sent in groups of the depth to each connection in turn. A wait counts
    /// from when its group was due, so a stalled server cannot hide the requests it held up.
    Rate(f64),
    /// A random burst and, once all of it is answered, a random silence.
    Bursts,
}

#[derive(Clone, Copy, Debug)]
pub enum Until {
    Elapsed(Duration),
    /// This many requests have been sent.
    Sent(u32),
    /// The work that runs beside the load has ended.
    Stopped,
}

#[derive(Clone, Copy, Debug)]
pub struct Load<'a> {
    pub table: &'a Table,
    /// Sent for each key, instead of selects and writes.
    pub call: Option<Call>,
    pub write: Operation,
    /// The other requests are selects.
    pub write_percent: u8,
    /// Without one, keys ascend from the first.
    pub distribution: Option<Distribution>,
    pub depth: usize,
    pub pace: Pace,
    pub until: Until,
    /// The load fails if requests are waiting and nothing arrives for this long.
    pub wait_limit: Duration,
    pub seed: u64,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub latencies: Latencies,
    pub timeline: Timeline,
    pub elapsed: Duration,
    /// The time that all threads spent on anything but waiting for the server or the clock.
    pub busy: Duration,
    /// That time as a share of the run, for the busiest thread.
    pub busy_share: f64,
}

impl Outcome {
    pub fn rate(&self) -> f64 {
        self.latencies.count() as f64 / self.elapsed.as_secs_f64()
    }
}

impl<'a> Load<'a> {
    /// A closed loop that applies `operation` to each of the table's keys once.
    pub fn each_key(table: &'a Table, operation: Operation) -> Self {
        Self {
            table,
            call: None,
            write: operation,
            write_percent: if operation == Operation::Select { 0 } else { 100 },
            distribution: None,
            depth: (8000 / table.spec.tuple_bytes).max(1),
            pace: Pace::ClosedLoop,
            until: Until::Sent(table.spec.keys),
            wait_limit: Duration::from_secs(60),
            seed: 0,
        }
    }

    /// Runs on a thread for each of the load's CPUs, while this thread runs `beside`. The sockets
    /// stay open, so that closing them is not measured.
    pub fn run(
        &self,
        sockets: &[OwnedFd],
        placement: &Placement,
        beside: impl FnOnce() -> Result<()>,
    ) -> Result<Outcome> {
        let tuple_bytes = self.table.spec.tuple_bytes;
        let items = || Items::new(&self.table.spec);
        match (self.call, self.table.protocol) {
            (Some(call), _) => {
                self.run_in(|| Calls::new(call, tuple_bytes), sockets, placement, beside)
            }
            (_, Protocol::Iproto) => {
                self.run_in(|| Requests::new(self.table), sockets, placement, beside)
            }
            (_, Protocol::Memcached) => self.run_in(|| Binary(items()), sockets, placement, beside),
            (_, Protocol::MemcachedText) => {
                self.run_in(|| Text::new(items()), sockets, placement, beside)
            }
            (_, Protocol::Resp) => self.run_in(|| Resp::new(items()), sockets, placement, beside),
            (_, Protocol::Legacy) => {
                self.run_in(|| Legacy::new(self.table), sockets, placement, beside)
            }
        }
    }

    fn run_in<D: Dialect>(
        &self,
        dialect: impl Fn() -> D,
        sockets: &[OwnedFd],
        placement: &Placement,
        beside: impl FnOnce() -> Result<()>,
    ) -> Result<Outcome> {
        let cpus = &placement.load[..placement.load.len().min(sockets.len())];
        let stop = &AtomicBool::new(false);
        let mut workers = Vec::new();
        for (thread, &cpu) in cpus.iter().enumerate() {
            let own = sockets.iter().skip(thread).step_by(cpus.len());
            let spins = placement.is_dedicated(cpu);
            let share = Share { thread: thread as u32, threads: cpus.len() as u32, spins };
            workers
                .push((cpu, Worker::new(self, dialect(), own.map(AsFd::as_fd).collect(), share)?));
        }
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for (cpu, mut worker) in workers {
                threads.push(scope.spawn(move || {
                    let outcome = machine::pin_thread(&[cpu]).and_then(|()| worker.run(stop));
                    outcome.inspect_err(|_| stop.store(true, Ordering::Relaxed))
                }));
            }
            let beside = beside();
            if beside.is_err() || matches!(self.until, Until::Stopped) {
                stop.store(true, Ordering::Relaxed);
            }
            let mut total = Outcome::default();
            for thread in threads {
                let outcome = thread.join().expect("a load thread panicked")?;
                total.latencies.merge(&outcome.latencies);
                total.timeline.merge(&outcome.timeline);
                total.elapsed = total.elapsed.max(outcome.elapsed);
                total.busy += outcome.busy;
                total.busy_share = total.busy_share.max(outcome.busy_share);
            }
            beside.map(|()| total)
        })
    }
}
