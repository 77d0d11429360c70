//! An open volume. Its calls are in `tree` and `data`.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use futures::channel::oneshot;
use futures::lock::Mutex;
use roundhouse_formats::config::Mount;
use roundhouse_formats::stored::volume::rows::Key;
use roundhouse_io::bucket::Bucket;
use roundhouse_io::lanes::Lanes;
use roundhouse_io::{Fault, Io};
use serde::de::DeserializeOwned;

use crate::data::{Chunks, Outbox, Urgency, Writes};
use crate::kv::{self, Transaction};
use crate::local::Local;
use crate::ship::Shipper;
use crate::tasks::{Signal, Tasks, unless};
use crate::{Result, Stats};

const PAGE_ROWS: usize = 256;
/// How long a closing volume waits for a bucket that takes nothing.
const CLOSING_PATIENCE: Duration = Duration::from_secs(20);

pub struct Volume {
    pub(crate) this: Weak<Self>,
    pub(crate) io: Io,
    pub(crate) tasks: Tasks,
    pub(crate) lanes: Rc<Lanes>,
    pub(crate) settings: Mount,
    /// In the name of each object that this run writes.
    pub(crate) epoch: u64,
    pub(crate) local: Rc<Local>,
    pub(crate) bucket: Rc<Bucket>,
    pub(crate) chunks: Rc<Chunks>,
    pub(crate) outbox: Outbox,
    pub(crate) writes: Writes,
    pub(crate) shipper: Shipper,
    /// Notified when the outbox, the writes or the shipper move on.
    pub(crate) changed: Signal,
    /// Held by whoever deletes from the bucket, or relies on no one doing so.
    pub(crate) collecting: Mutex<()>,
    pub(crate) checkpointing: Mutex<()>,
    pub(crate) holds: RefCell<HashMap<u64, u64>>,
    /// Those counts that have no other home.
    pub(crate) counts: RefCell<Stats>,
    pub(crate) is_closing: Cell<bool>,
    pub(crate) lease_given_up: Cell<Option<oneshot::Receiver<()>>>,
}

impl Volume {
    pub(crate) fn shared(&self) -> Rc<Self> {
        self.this.upgrade().expect("a volume lives in an Rc")
    }

    pub(crate) async fn transact<T>(
        &self,
        body: impl AsyncFn(&mut Transaction<'_>) -> Result<T>,
    ) -> Result<T> {
        kv::transact(&*self.local, body).await
    }

    /// Returns once whoever mounts the volume next will find every commit so far.
    pub(crate) async fn durable(&self) -> Result<()> {
        if self.settings.is_replicated {
            return self.ship_all().await;
        }
        self.local.durable().await;
        Ok(())
    }

    /// Takes the next rows off `keys`, after letting other work have a turn.
    pub(crate) async fn page<T: DeserializeOwned>(
        &self,
        keys: &mut Range<Key>,
    ) -> Result<Option<Vec<(Key, T)>>> {
        roundhouse_io::yield_now().await;
        let rows = self.transact(async |it| it.scan(keys.clone(), PAGE_ROWS).await).await?;
        let Some((last, _)) = rows.last() else { return Ok(None) };
        keys.start = last.successor();
        Ok(Some(rows))
    }

    /// Keeps an inode usable after its last name is gone.
    pub fn hold(&self, number: u64) {
        *self.holds.borrow_mut().entry(number).or_default() += 1;
    }

    pub fn let_go(&self, number: u64, count: u64) {
        let mut holds = self.holds.borrow_mut();
        match holds.get_mut(&number) {
            Some(held) if *held > count => *held -= count,
            _ => drop(holds.remove(&number)),
        }
    }

    pub(crate) fn is_in_use(&self, number: u64) -> bool {
        self.holds.borrow().contains_key(&number) || self.unsaved_extent(number).is_some()
    }

    pub async fn stats(&self) -> Stats {
        let (totals, cache) = (self.totals().await.unwrap_or_default(), self.chunks.cache.usage());
        Stats {
            files: totals.inodes,
            file_bytes: totals.bytes,
            cache_hits: self.chunks.hits.get(),
            cache_misses: self.chunks.misses.get(),
            cache_bytes: cache.bytes,
            cache_limit_bytes: self.settings.cache_size.0,
            cache_evictions: cache.evictions,
            cache_damaged: cache.damaged,
            staged_bytes: self.staged_bytes(),
            unshipped_commits: self.local.version().number.saturating_sub(self.shipper.shipped()),
            bucket: self.bucket.traffic(),
            ..*self.counts.borrow()
        }
    }

    /// Ends once the bucket has taken nothing for a while.
    async fn uploads_stall(&self) {
        let uploaded = || self.bucket.traffic().put.bytes;
        loop {
            let before = uploaded();
            self.io.sleep(CLOSING_PATIENCE).await;
            if uploaded() == before {
                return;
            }
        }
    }

    /// Makes everything durable here, then in the bucket, and gives up the lease.
    pub async fn close(&self) -> std::result::Result<(), Fault> {
        let mut outcome = Ok(());
        if !self.settings.read_only {
            outcome = self.finish_writing().await;
            self.checkpoint_if_due(64).await?;
            self.local.seal().await;
        }
        while self.chunks.cache.is_writing() {
            self.io.sleep(Duration::from_millis(1)).await;
        }
        self.chunks.cache.tend().await;
        outcome
    }

    async fn finish_writing(&self) -> std::result::Result<(), Fault> {
        let mut committed = Ok(());
        for number in self.writes.dirty_files() {
            committed = committed.and(self.commit_writes(number, Urgency::Now).await);
        }
        self.local.durable().await;
        let uploaded = unless(self.uploads_stall(), self.upload_all()).await;
        self.is_closing.set(true);
        self.changed.notify();
        if let (Some(Ok(())), Some(given_up)) = (uploaded, self.lease_given_up.take()) {
            unless(self.io.sleep(CLOSING_PATIENCE), given_up).await;
        }
        let address = &self.bucket.address;
        Err(Fault::Unusable(match (committed, uploaded, self.local.epoch()) {
            (_, _, Err(_)) => format!("another writer has taken over {address}"),
            (Err(errno), ..) => {
                format!("writes to files that were open are lost: {}", errno.desc())
            }
            (_, Some(Ok(())), _) => return Ok(()),
            _ => format!(
                "{address} takes no uploads; the data folder has everything, and the next mount sends it"
            ),
        }))
    }
}
