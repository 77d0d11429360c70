//! The warm and cold tiers, and searches. They run on a thread of their own, the archive's, which
//! reads the cores' segments and hands long computations to workers.

mod attach;
mod catalog;
mod cost;
mod hot;
mod mover;
mod packing;
mod packs;
pub(crate) mod sources;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, UNIX_EPOCH};

pub use attach::{Attach, Attached};
pub use catalog::PackPin;
pub(crate) use catalog::{Shelf, check, copy, salvage};
pub use cost::{Cost, TierCost};
use futures::channel::{mpsc as local, oneshot};
use futures::future::{LocalBoxFuture, ready, select, try_join};
use futures::{FutureExt, StreamExt, stream};
pub use mover::{Move, Moved, Tier};
use roundhouse_formats::stored::catalog::Catalog;
use roundhouse_io::bucket::{Bucket, Objects, Traffic};
use roundhouse_io::cache::Cache;
use roundhouse_io::lanes::Lanes;
use roundhouse_io::plain::PlainFiles;
use roundhouse_io::workers::{self, Urgency};
use roundhouse_io::{Fault, Io};
use tokio::sync::{Notify, Semaphore, mpsc};

use crate::intake::answered;
use crate::settings::{Settings, locked};
use crate::{Failure, Logs};

const ERRANDS_MAX: usize = 64;
const SEARCHES_MAX: usize = 4;
const TEND_EVERY: Duration = Duration::from_secs(1);
/// With less free, the cache would grow into the room that logs need.
const CACHING_FREE_BYTES_MIN: u64 = 8 << 30;

type Errand = Box<dyn FnOnce(Rc<Archive>) -> LocalBoxFuture<'static, ()> + Send>;

/// What other threads share with the archive's.
pub(crate) struct Desk {
    errands: mpsc::Sender<Errand>,
    inbox: Mutex<Option<mpsc::Receiver<Errand>>>,
    /// Ahead of its file, but every pack in it is durable.
    pub catalog: Mutex<Catalog>,
    /// Written while the catalog's file is replaced and what it no longer needs is given up.
    saving: tokio::sync::RwLock<()>,
    /// Of the packs in the data folder.
    pub local_bytes: AtomicU64,
    pub mover_is_wanted: Notify,
    /// Callers wait for these two before they send an errand, which keeps room for reads.
    pub searches: Semaphore,
    by_hand: tokio::sync::Mutex<()>,
    /// Why the last moves failed.
    pub problem: Mutex<Option<String>>,
    pub traffic: Mutex<Traffic>,
    /// The last outcome of each saved search.
    pub saved: Mutex<Vec<Result<u64, String>>>,
}

impl Desk {
    pub fn new(settings: &Settings) -> Self {
        let (errands, inbox) = mpsc::channel(ERRANDS_MAX);
        Self {
            errands,
            inbox: Some(inbox).into(),
            catalog: Mutex::default(),
            saving: Default::default(),
            local_bytes: 0.into(),
            mover_is_wanted: Notify::new(),
            searches: Semaphore::new(SEARCHES_MAX),
            by_hand: Default::default(),
            problem: Mutex::default(),
            traffic: Mutex::default(),
            saved: Mutex::new(settings.config.searches().map(|_| Ok(0)).collect()),
        }
    }
}

/// What the archive works with: the real things, or simulated ones.
pub struct Surroundings {
    pub io: Io,
    pub clock: Rc<dyn PlainFiles>,
    pub objects: Option<Rc<dyn Objects>>,
    /// Otherwise computations run on the archive's own thread.
    pub has_workers: bool,
}

pub(crate) struct Archive {
    pub logs: Logs,
    pub io: Io,
    clock: Rc<dyn PlainFiles>,
    has_workers: bool,
    bucket: Option<Bucket>,
    cache: Option<Rc<Cache>>,
    may_cache: Cell<bool>,
    /// Writes to the cache, which bounds their number.
    chores: local::UnboundedSender<LocalBoxFuture<'static, ()>>,
    /// Held for a pass of moves, or to attach.
    unsaved: tokio::sync::Mutex<catalog::Unsaved>,
    is_prepared: Cell<bool>,
    /// The bucket has answered, so its address and keys are right.
    has_reached_bucket: Cell<bool>,
    fatal: Cell<Option<Fault>>,
}

impl Logs {
    /// Serves searches and moves. It ends only with a fault, after which the process must stop.
    pub async fn run_archive(&self, surroundings: Surroundings) -> Result<(), Fault> {
        let Surroundings { io, clock, objects, has_workers } = surroundings;
        let mut inbox = locked(&self.0.tiers.inbox).take().expect("there is one archive");
        self.ready().await;
        let (tiers, folder) = (&self.0.settings.config.tiers, &self.0.folder);
        let connect = |(objects, url): (_, &roundhouse_formats::config::BucketUrl)| {
            Bucket::new(&io, objects, url.to_string(), 0)
        };
        let (bucket, mut cache) = (objects.zip(tiers.bucket.as_ref()).map(connect), None);
        if bucket.is_some() {
            let lanes = Lanes::start(&io, &[]).expect("no thread is started").into();
            let opened = Cache::open(
                &io,
                lanes,
                folder.root().join("cache"),
                tiers.cache_size.0,
                folder.store,
            );
            let warn =
                |fault: &Fault| tracing::warn!("cold logs are read without a cache: {fault}");
            cache = opened.await.inspect_err(warn).ok();
        }
        let (chores, to_do) = local::unbounded();
        let archive = Rc::new(Archive {
            logs: self.clone(),
            io,
            clock,
            has_workers,
            bucket,
            cache,
            may_cache: true.into(),
            chores,
            unsaved: Default::default(),
            is_prepared: false.into(),
            has_reached_bucket: false.into(),
            fatal: None.into(),
        });
        let errands = stream::poll_fn(|context| inbox.poll_recv(context));
        let serving = futures::future::join4(
            errands.for_each_concurrent(ERRANDS_MAX, |errand| errand(archive.clone())),
            to_do.for_each_concurrent(None, |chore| chore),
            archive.tend_cache(),
            archive.run_saved_searches(),
        );
        try_join(serving.map(Ok), archive.run_mover()).await.map(drop)
    }

    /// Runs `task` in the archive. With `may_stop`, that ends when the caller leaves.
    pub(crate) async fn in_archive<T: Send + 'static>(
        &self,
        may_stop: bool,
        task: impl AsyncFnOnce(Rc<Archive>) -> T + Send + 'static,
    ) -> T {
        let (mut answer, answer_receiver) = oneshot::channel();
        let errand = move |archive: Rc<Archive>| {
            Box::pin(async move {
                let mut running = std::pin::pin!(task(archive));
                let outcome = match select(running.as_mut(), answer.cancellation()).await {
                    futures::future::Either::Left((outcome, _)) => outcome,
                    _ if may_stop => return,
                    _ => return drop(running.await),
                };
                drop(answer.send(outcome));
            }) as LocalBoxFuture<'static, ()>
        };
        drop(self.0.tiers.errands.send(Box::new(errand)).await);
        answered(answer_receiver).await
    }
}

impl Archive {
    pub fn desk(&self) -> &Desk {
        &self.logs.0.tiers
    }

    pub fn settings(&self) -> &Settings {
        &self.logs.0.settings
    }

    /// In milliseconds since 1970.
    pub fn time(&self) -> u64 {
        self.clock.time().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
    }

    pub fn compute<T: Send + 'static>(
        &self,
        urgency: Urgency,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> LocalBoxFuture<'static, T> {
        match self.has_workers {
            true => workers::run(urgency, work).boxed_local(),
            false => ready(work()).boxed_local(),
        }
    }

    /// Sends a request to the bucket, and counts it.
    async fn request<T>(
        &self,
        what: &str,
        send: impl AsyncFnOnce(&Bucket) -> Result<T, roundhouse_io::bucket::Refusal>,
    ) -> Result<T, Failure> {
        let unset = || Failure::Invalid(format!("cannot {what}: logs.tiers.bucket is not set"));
        let bucket = self.bucket.as_ref().ok_or_else(unset)?;
        let answer = send(bucket).await;
        *locked(&self.desk().traffic) = bucket.traffic();
        answer
            .map_err(|cause| Failure::Disk(format!("cannot {what} in {}: {cause}", bucket.address)))
    }

    async fn tend_cache(&self) {
        while let Some(cache) = &self.cache {
            let free = self.io.free_bytes(self.logs.0.folder.root()).await;
            self.may_cache.set(free.is_ok_and(|free| free > CACHING_FREE_BYTES_MIN));
            self.io.sleep(TEND_EVERY).await;
            cache.tend().await;
        }
    }
}
