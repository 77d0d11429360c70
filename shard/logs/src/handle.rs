//! The collector as any thread sees it.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use futures::channel::oneshot;
use futures::future::join_all;
use roundhouse_cores::Address;
use roundhouse_formats::scribe::Verdict;
use roundhouse_io::folder::{Folder, Setback};
use roundhouse_io::{At, Fault, Io};
use tokio::sync::{mpsc, watch};

use crate::collector::Errand;
use crate::intake::answered;
use crate::settings::{Settings, Shared, locked, owner};
use crate::tiers::Desk;
use crate::{Call, Collector, Failure, Page, Query, Start, segments};

const ERRANDS_WAITING_MAX: usize = 256;
const CHECKPOINT_BYTES_MIN: u64 = 1 << 20;
/// At a stop: for stores to catch up, then to end their batches, and then for a checkpoint.
const CLOSING_STEP_TIME_MAX: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Logs(pub(crate) Arc<Shared>);

/// One core's share of the collector, to be moved to that core's thread.
pub struct Seat {
    pub(crate) shared: Arc<Shared>,
    pub(crate) address: Address<Errand>,
    pub(crate) door: mpsc::Receiver<Errand>,
    pub(crate) checkpoint_bytes: u64,
}

impl Logs {
    /// Opens the logs' folder, or makes it. Once every seat has a [`Collector`] that takes turns,
    /// call [`start`](Self::start).
    pub async fn open(io: &Io, settings: Settings) -> Result<(Self, Vec<Seat>), Fault> {
        let (root, dir) = (&settings.root, segments::dir(&settings.root));
        io.make_dir(root).await.at("create", root)?;
        let folder = match Folder::open(io, root).await? {
            Some(folder) => folder,
            None => {
                io.make_dir(&dir).await.at("create", &dir)?;
                Folder::create(io, root).await?
            }
        };
        let free = io.free_bytes(root).await.at("list", root)?;
        let on_this_disk = (free / 16 / settings.cores as u64).max(CHECKPOINT_BYTES_MIN);
        let checkpoint_bytes = settings.checkpoint_bytes.min(on_this_disk);
        let (doors, receivers): (_, Vec<_>) =
            (0..settings.cores).map(|_| mpsc::channel(ERRANDS_WAITING_MAX)).unzip();
        let addresses = Address::for_cores(settings.cores);
        let shared = Arc::new(Shared {
            tiers: Desk::new(&settings),
            settings,
            folder: Arc::new(folder),
            life: io.random(),
            started: SystemTime::now(),
            doors,
            is_ready: watch::Sender::new(false),
            is_stopping: false.into(),
            is_passive: false.into(),
            is_stalled: false.into(),
            category_weight: 0.into(),
            segment_bytes: 0.into(),
            rate: 0.into(),
            connections: 0.into(),
            backups: 0.into(),
            reloading: Default::default(),
            reload_problem: Default::default(),
            targets: Default::default(),
            options: Default::default(),
        });
        let seat =
            |(address, door)| Seat { shared: shared.clone(), address, door, checkpoint_bytes };
        let seats = addresses.into_iter().zip(receivers).map(seat).collect();
        Ok((Self(shared), seats))
    }

    /// Runs `task` on a core, to its end even if the caller leaves.
    pub(crate) async fn on<T: Send + 'static>(
        &self,
        core: usize,
        task: impl AsyncFnOnce(Rc<Collector>) -> T + Send + 'static,
    ) -> T {
        let (answer, answer_receiver) = oneshot::channel();
        let errand = move |collector: &Rc<Collector>| {
            let there = collector.clone();
            collector.spawn(async move {
                drop(answer.send(task(there).await));
                Ok(())
            });
        };
        drop(self.0.doors[core].send(Box::new(errand)).await);
        answered(answer_receiver).await
    }

    pub(crate) async fn on_all<T: Send + 'static>(
        &self,
        task: impl AsyncFnOnce(Rc<Collector>) -> T + Clone + Send + 'static,
    ) -> Vec<T> {
        join_all((0..self.0.doors.len()).map(|core| self.on(core, task.clone()))).await
    }

    /// Ends once recovery is over.
    pub async fn ready(&self) {
        drop(self.0.is_ready.subscribe().wait_for(|is_ready| *is_ready).await);
    }

    pub fn is_ready(&self) -> bool {
        *self.0.is_ready.borrow()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.0.is_stopping.load(Ordering::Relaxed)
    }

    pub(crate) fn is_passive(&self) -> bool {
        self.0.is_passive.load(Ordering::Relaxed)
    }

    async fn owner(&self, category: &[u8]) -> usize {
        self.ready().await;
        owner(category, self.0.settings.cores)
    }

    pub fn call_bytes_max(&self) -> usize {
        self.0.settings.config.max_call_size.0 as usize
    }

    pub fn message_bytes_max(&self) -> usize {
        self.0.settings.config.max_message_size.0 as usize
    }

    /// An empty call with room for `expected_bytes`.
    pub fn call(&self, expected_bytes: usize) -> Call {
        Call::new(&self.0.settings, expected_bytes)
    }

    /// OK comes after the sync. Otherwise nothing of the call was taken.
    pub async fn append(&self, mut call: Call) -> Verdict {
        self.ready().await;
        let core = call.parcels.first().map_or(0, |parcel| parcel.core);
        let append = async move |core: Rc<Collector>| match core.submit(&mut call, false).await {
            Ok(ticket) => ticket.verdict().await,
            Err(refusal) => refusal,
        };
        self.on(core, append).await
    }

    pub async fn read(&self, query: Query) -> Result<Page, Failure> {
        self.on(self.owner(&query.category).await, async |core| core.read(query).await).await
    }

    /// Durably notes the offset that a consumer reads next. With none, the consumer is forgotten.
    pub async fn commit(
        &self,
        category: Vec<u8>,
        consumer: Vec<u8>,
        offset: Option<u64>,
    ) -> Result<(), Failure> {
        let owner = self.owner(&category).await;
        self.on(owner, async move |core| core.commit_consumer(&category, consumer, offset).await)
            .await
    }

    /// Deletes the built-in store's messages before `start`, and returns that offset.
    pub async fn trim(&self, category: Vec<u8>, start: Start) -> Result<u64, Failure> {
        let owner = self.owner(&category).await;
        self.on(owner, async move |core| core.trim(&category, start).await).await
    }

    /// Reads the stores' configuration again. A bad one changes nothing.
    pub async fn reload(&self) -> Result<(), String> {
        self.ready().await;
        let _alone = self.0.reloading.lock().await;
        let host = self.0.settings.host.clone();
        let read = roundhouse_io::socket::off_core(move || Ok(host.stores())).await;
        let stores = read.unwrap_or_else(|error| Err(error.to_string()));
        let problem =
            stores.as_ref().err().map(|cause| format!("the reload changed nothing: {cause}"));
        problem.iter().for_each(|problem| tracing::error!("{problem}"));
        *locked(&self.0.reload_problem) = problem;
        self.use_stores(stores?).await;
        Ok(())
    }

    pub async fn use_stores(&self, stores: roundhouse_formats::scribe::Stores) {
        let stores = Arc::new(stores);
        self.on_all(async move |core| core.reload(stores).await).await;
        self.on(0, async |core| core.replay_spools().await).await;
        tracing::info!("reloaded the log stores");
    }

    /// From now on every call is answered TRY_LATER.
    pub fn refuse_calls(&self) {
        self.0.is_stopping.store(true, Ordering::Relaxed);
    }

    /// Leaves little for the next start to do. Nothing is lost without it.
    pub async fn close(&self) -> Result<(), Fault> {
        self.refuse_calls();
        if self.0.is_passive.load(Ordering::SeqCst) {
            return Ok(());
        }
        self.on_all(async |core| core.close().await).await.into_iter().collect()
    }
}

impl Collector {
    async fn close(self: &Rc<Self>) -> Result<(), Fault> {
        self.let_followers_catch_up(CLOSING_STEP_TIME_MAX).await;
        self.pause_followers(CLOSING_STEP_TIME_MAX).await;
        if self.journal.borrow().last_position() == 0 {
            return Ok(());
        }
        let (this, (done, ended)) = (self.clone(), oneshot::channel());
        self.spawn(async move {
            if let Err(Setback::Fatal(fault)) = this.checkpoint().await {
                return Err(fault);
            }
            let _ = done.send(());
            Ok(())
        });
        self.at_most(CLOSING_STEP_TIME_MAX, ended).await;
        while !self.journal.borrow_mut().seal() {
            self.journal_moved.notified().await;
        }
        Ok(())
    }
}
