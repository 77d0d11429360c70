//! The collector's cores as roots of a simulated machine, and a bucket beside it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::select;
use roundhouse_formats::config::{self, Size};
use roundhouse_formats::scribe::Stores;
use roundhouse_io::bucket::{Attempt, Objects, Refusal};
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_io::{Fault, Io};
use roundhouse_logs::{Collector, Host, Logs, Query, Seat, Settings, Start, Surroundings};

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

#[derive(Clone, Default)]
struct Contents {
    objects: BTreeMap<String, Bytes>,
    is_down: bool,
}

/// A handle: its clones are the same bucket.
#[derive(Clone, Default)]
pub struct Bucket(Rc<RefCell<Contents>>);

impl Bucket {
    pub fn fork(&self) -> Self {
        Self(Rc::new(RefCell::new(self.0.borrow().clone())))
    }

    pub fn count(&self) -> usize {
        self.0.borrow().objects.len()
    }

    pub fn bytes(&self) -> u64 {
        self.0.borrow().objects.values().map(|object| object.len() as u64).sum()
    }

    pub fn set_down(&self, is_down: bool) {
        self.0.borrow_mut().is_down = is_down;
    }
}

struct Link(Bucket, Io);

impl Link {
    /// A request and its answer each take a step, which a crash or a failure can meet.
    fn attempt<T: 'static>(
        &self,
        act: impl FnOnce(&mut BTreeMap<String, Bytes>) -> Option<T> + 'static,
    ) -> Attempt<T> {
        let (bucket, io) = (self.0.clone(), self.1.clone());
        Box::pin(async move {
            let travel =
                async || io.list("/".as_ref()).await.map_err(|it| Refusal::Failed(it.to_string()));
            travel().await?;
            if bucket.0.borrow().is_down {
                return Err(Refusal::Failed("the bucket is down".into()));
            }
            let answer = act(&mut bucket.0.borrow_mut().objects);
            travel().await.and(answer.ok_or(Refusal::Missing))
        })
    }
}

impl Objects for Link {
    fn put(&self, name: &str, parts: Vec<Bytes>, _: bool) -> Attempt<()> {
        let object = (name.into(), parts.concat().into());
        self.attempt(|objects| {
            objects.extend([object]);
            Some(())
        })
    }

    fn get(&self, name: &str, range: Option<Range<u64>>) -> Attempt<Bytes> {
        let (name, range) = (name.to_owned(), range.unwrap());
        self.attempt(move |objects| {
            Some(objects.get(&name)?.slice(range.start as usize..range.end as usize))
        })
    }

    fn list(&self, folder: &str) -> Attempt<Vec<(String, u64)>> {
        let folder = folder.to_owned();
        self.attempt(move |objects| {
            let inside = objects.iter().filter(|(name, _)| name.starts_with(&folder));
            Some(inside.map(|(name, object)| (name.clone(), object.len() as u64)).collect())
        })
    }

    fn delete(&self, names: Vec<String>) -> Attempt<()> {
        self.attempt(move |objects| {
            objects.retain(|name, _| !names.contains(name));
            Some(())
        })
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
    run_with(machine, plan, settings, None, clients)
}

pub fn run_with(
    machine: &Machine,
    plan: Plan,
    settings: Settings,
    bucket: Option<&Bucket>,
    clients: impl AsyncFnOnce(&Logs) -> Result<(), Fault>,
) -> Stop<Fault> {
    let (ushers, seats): (Vec<_>, Vec<_>) = (0..settings.cores).map(|_| oneshot::channel()).unzip();
    let main = async {
        let (logs, seats) = Logs::open(&machine.io(), settings).await?;
        ushers.into_iter().zip(seats).for_each(|(usher, seat)| drop(usher.send(seat)));
        logs.start(&machine.io()).await?;
        let objects = bucket.map(|it| Rc::new(Link(it.clone(), machine.io())) as _);
        let (io, clock) = (machine.io(), Rc::new(machine.clone()));
        let archive = logs.run_archive(Surroundings { io, clock, objects, has_workers: false });
        select(Box::pin(clients(&logs)), Box::pin(archive)).await.factor_first().0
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
    read_from(logs, category, Start::Offset(0)).await
}

pub async fn read_from(logs: &Logs, category: &str, mut start: Start) -> (u64, Vec<Vec<u8>>) {
    let (mut messages, mut first) = (Vec::new(), None);
    loop {
        let (category, wait) = (category.into(), Duration::from_millis(1));
        let page = logs.read(Query { category, start, wait }).await.unwrap();
        unpack(&page, &mut messages);
        let first = *first.get_or_insert(page.from);
        let next = page.next;
        start = Start::Offset(next);
        assert_eq!(next - first, messages.len() as u64, "the offsets have a gap");
        if next >= page.end {
            return (first, messages);
        }
    }
}
