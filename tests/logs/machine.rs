//! The collector's cores as roots of a simulated machine.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use roundhouse_formats::config::{self, Size};
use roundhouse_formats::scribe::Stores;
use roundhouse_io::Fault;
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_logs::{Collector, Host, Logs, Query, Seat, Settings, Start};

use crate::support::scribe::unpack;

struct Alone;

impl Host for Alone {
    fn stores(&self) -> Result<Stores, String> {
        Err("there is no file to read".into())
    }

    fn spaces_bytes(&self) -> u64 {
        0
    }

    fn stop(&self) {}
}

/// Everything is small, so that a short run fills blocks, segments, memory and the journal.
pub fn settings(root: &str, cores: usize, mut config: config::Logs) -> Settings {
    (config.memory, config.disk_reserve) = (Size(1), Some(Size(256 << 10)));
    Settings {
        checkpoint_bytes: 150_000,
        segment_bytes: 20_000,
        block_bytes: 1024,
        core_memory_bytes_min: 24 << 10,
        zone: jiff::tz::TimeZone::UTC,
        ..Settings::new(root.into(), cores, config, Arc::new(Alone))
    }
}

/// A collector's tasks keep it alive, so they have to be dropped for it.
struct Running(Rc<Collector>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

async fn run_core(machine: &Machine, seat: Seat) -> Result<(), Fault> {
    let running = Running(Collector::new(seat, machine.io(), Rc::new(machine.clone())));
    poll_fn(|context| {
        if running.0.has_work() {
            running.0.turn(context, 4096)?;
        }
        Poll::Pending
    })
    .await
}

/// Starts a collector and, once it has recovered, `clients`. The run ends when they do.
pub fn run(
    machine: &Machine,
    plan: Plan,
    settings: Settings,
    clients: impl AsyncFnOnce(&Logs) -> Result<(), Fault>,
) -> Stop<Fault> {
    let (ushers, seats): (Vec<_>, Vec<_>) = (0..settings.cores).map(|_| oneshot::channel()).unzip();
    let main = async {
        let (logs, seats) = Logs::open(&machine.io(), settings).await?;
        ushers.into_iter().zip(seats).for_each(|(usher, seat)| drop(usher.send(seat)));
        logs.start(&machine.io()).await?;
        clients(&logs).await
    };
    // A root that ends with `None` has ended the process in good order.
    let main = main.map(|result| Err(result.err())).boxed_local();
    let core = |seat: oneshot::Receiver<Seat>| {
        async { run_core(machine, seat.await.unwrap()).await.map_err(Some) }.boxed_local()
    };
    match machine.run(plan, seats.into_iter().map(core).chain([main]).collect()) {
        Stop::Failed(None) | Stop::Finished => Stop::Finished,
        Stop::Failed(Some(fault)) => Stop::Failed(fault),
        Stop::Interrupted => Stop::Interrupted,
        Stop::Hung(roots) => Stop::Hung(roots),
    }
}

/// The first offset of a category, which need not exist, and all its messages from there.
pub async fn read_all(logs: &Logs, category: &str) -> (u64, Vec<Vec<u8>>) {
    let (mut messages, mut first, mut next) = (Vec::new(), None, 0);
    loop {
        let (category, wait) = (category.into(), Duration::from_millis(1));
        let page = logs.read(Query { category, start: Start::Offset(next), wait }).await.unwrap();
        unpack(&page, &mut messages);
        let first = *first.get_or_insert(page.from);
        next = page.next;
        assert_eq!(next - first, messages.len() as u64, "the offsets have a gap");
        if next >= page.end {
            return (first, messages);
        }
    }
}
