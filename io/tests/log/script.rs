//! A small store on `Folder` and `Log`: it recovers, then each core appends numbered records.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::path::Path;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use roundhouse_formats::stored::batch::LogId;
use roundhouse_io::folder::{Folder, Setback};
use roundhouse_io::log::{Durability, Log, LogReader, NoRoom};
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_io::{At, Fault, Io, yield_now};

pub const ROOT: &str = "/var/data";
const SEGMENT_BYTES: u64 = 64 << 10;

/// What was promised about one log, in records.
#[derive(Clone, Copy, Debug, Default)]
pub struct Promise {
    pub appended: u32,
    pub committed: u32,
    pub durable: u32,
    /// Those before this may have been trimmed.
    pub covered: u32,
}

/// Kept outside the machine.
#[derive(Clone, Default)]
pub struct Ledger {
    pub logs: RefCell<BTreeMap<LogId, Promise>>,
    pub refusals: RefCell<u32>,
}

impl Ledger {
    fn note(&self, log: LogId, change: impl FnOnce(&mut Promise)) {
        change(self.logs.borrow_mut().entry(log).or_default());
    }

    /// A power cut takes back what was committed without a sync.
    pub fn cut_power(&self, machine: &Machine) {
        machine.cut_power();
        self.logs.borrow_mut().values_mut().for_each(|log| log.committed = log.durable);
    }
}

fn record(log: LogId, number: u32) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(u64::from(number) << 8 | u64::from(log.number));
    let len = if random.u8(..40) == 0 { 70_000 } else { random.usize(4..6000) };
    let mut record = vec![log.epoch as u8; len];
    record[..4].copy_from_slice(&number.to_le_bytes());
    record
}

/// Opens the store, and demands that each log holds what was promised and no more than was sent.
pub async fn recover(io: &Io, ledger: &Ledger) -> Result<Folder, Fault> {
    let root = Path::new(ROOT);
    io.make_dir(root).await.at("create", root)?;
    let folder = match Folder::open(io, root).await? {
        Some(folder) => folder,
        None => Folder::create(io, root).await?,
    };
    let (mut logs, mut found) = (folder.manifest().await.logs, BTreeMap::new());
    for log in &mut logs {
        let promise = ledger.logs.borrow().get(&log.id).copied().unwrap_or_default();
        let (mut reader, mut next) = (LogReader::new(io, &folder, log, log.kept_from), None);
        while let Some(batch) = reader.next().await? {
            let mut rest = batch.payload;
            while let Some(&number) = rest.first_chunk() {
                let number = u32::from_le_bytes(number);
                assert!(next.map_or(number <= promise.covered, |next| next == number), "a gap");
                rest = rest.strip_prefix(&*record(log.id, number)).expect("a changed record");
                next = Some(number + 1);
            }
        }
        log.end = Some(reader.end());
        found.extend(next.map(|next| (log.id, next)));
    }
    folder.settle(io, folder.leftovers(io).await?, |manifest| manifest.logs = logs).await?;
    for (id, promise) in ledger.logs.borrow_mut().iter_mut() {
        let count = found.get(id).copied().unwrap_or(promise.covered);
        assert!((promise.committed..=promise.appended).contains(&count), "{count}: {promise:?}");
        // From here on the store may serve these, so none may go and no other may come back.
        *promise = Promise { appended: count, committed: count, durable: count, ..*promise };
    }
    Ok(folder)
}

#[derive(Clone, Copy)]
pub struct Script {
    pub cores: u32,
    pub records: u32,
    pub durability: Durability,
    pub trim_every: u32,
}

impl Script {
    pub const SYNCED: Self =
        Self { cores: 2, records: 60, durability: Durability::Synced, trim_every: 15 };

    pub fn written(sync_every: Option<Duration>) -> Self {
        Self { durability: Durability::Written { sync_every }, ..Self::SYNCED }
    }

    pub fn run(self, machine: &Machine, plan: Plan, ledger: &Ledger) -> Stop<Fault> {
        self.run_beside(machine, plan, ledger, async {})
    }

    pub fn run_beside(
        self,
        machine: &Machine,
        plan: Plan,
        ledger: &Ledger,
        beside: impl Future<Output = ()>,
    ) -> Stop<Fault> {
        let (io, (sender, folder)) = (&machine.io(), oneshot::channel());
        let folder = folder.shared();
        let start = async move {
            drop(sender.send(Arc::new(recover(io, ledger).await?)));
            Ok(())
        };
        let core = |number| {
            let folder = folder.clone();
            async move { self.core(io, folder.await.unwrap(), number, ledger).await }.boxed_local()
        };
        machine.run(
            plan,
            (0..self.cores)
                .map(core)
                .chain([start.boxed_local(), beside.map(Ok).boxed_local()])
                .collect(),
        )
    }

    async fn core(
        self,
        io: &Io,
        folder: Arc<Folder>,
        number: u32,
        ledger: &Ledger,
    ) -> Result<(), Fault> {
        let log = Log::new(io.clone(), folder.clone(), number, self.durability, SEGMENT_BYTES);
        let id = log.id();
        let mut core = Core { log, positions: Vec::new(), ledger };
        for number in 0..self.records {
            let record = record(id, number);
            core.until(|log| match log.reserve(record.len()) {
                Err(NoRoom::Full(_)) => {
                    *ledger.refusals.borrow_mut() += 1;
                    false
                }
                reserved => reserved.is_ok(),
            })
            .await?;
            core.log.append(record.len(), |out| out.extend(&record));
            core.positions.push(core.log.open_position());
            ledger.note(id, |promise| promise.appended = number + 1);
            if !io.random().is_multiple_of(3) {
                core.flush().await?;
            }
            if (number + 1) % self.trim_every == 0 {
                core.flush().await?;
                core.until(|log| log.make_durable(log.last_position())).await?;
                let mark = core.log.durable_end().expect("records are durable");
                ledger.note(id, |promise| promise.covered = number + 1);
                let trimmed = folder.update(io, |manifest| {
                    let log = manifest.logs.iter_mut().find(|log| log.id == id).unwrap();
                    (log.kept_from, log.replay_from) = (log.replay_from, mark);
                });
                // The log may hold the manifest's lock, so it is polled meanwhile.
                let mut trimmed = std::pin::pin!(trimmed);
                let both = poll_fn(|context| {
                    core.log.poll(context).map_err(Setback::Fatal)?;
                    trimmed.as_mut().poll(context)
                });
                if let Err(Setback::Fatal(fault)) = both.await {
                    return Err(fault);
                }
            }
        }
        core.flush().await?;
        core.until(Log::seal).await
    }
}

struct Core<'a> {
    log: Log,
    /// The batch of each record.
    positions: Vec<u64>,
    ledger: &'a Ledger,
}

impl Core<'_> {
    async fn flush(&mut self) -> Result<(), Fault> {
        poll_fn(|context| Poll::Ready(self.log.flush(context))).await?;
        yield_now().await;
        Ok(())
    }

    /// Takes turns as a core does, and sleeps between them.
    async fn until(&mut self, mut done: impl FnMut(&mut Log) -> bool) -> Result<(), Fault> {
        poll_fn(|context| {
            self.log.poll(context)?;
            let up_to = |last| self.positions.partition_point(|&it| it <= last) as u32;
            self.ledger.note(self.log.id(), |promise| {
                promise.committed = up_to(self.log.committed().position());
                promise.durable = up_to(self.log.durable_end().map_or(0, |end| end.position - 1));
            });
            if done(&mut self.log) {
                return Poll::Ready(Ok(()));
            }
            self.log.flush(context)?;
            Poll::Pending
        })
        .await
    }
}
