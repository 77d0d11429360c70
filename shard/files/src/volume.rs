//! An open volume. Its calls are in `tree` and `data`.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use futures::channel::oneshot;
use futures::future::join_all;
use futures::lock::Mutex;
use roundhouse_formats::config::Mount;
use roundhouse_formats::stored::volume::VolumeId;
use roundhouse_formats::stored::volume::journal::Version;
use roundhouse_formats::stored::volume::rows::Key;
use roundhouse_io::bucket::Bucket;
use roundhouse_io::lanes::Lanes;
use roundhouse_io::{Fault, Io};
use serde::de::DeserializeOwned;

use crate::data::{Chunks, Outbox, Urgency, Writes};
use crate::kv::{self, Metadata, Transaction};
use crate::local::Local;
use crate::rows::Rows;
use crate::shared::Mirror;
use crate::ship::Shipper;
use crate::tasks::{Signal, Tasks, unless};
use crate::{Errno, Result, Stats};

const PAGE_ROWS: usize = 256;
/// How long a closing volume waits for a bucket that takes nothing.
const CLOSING_PATIENCE: Duration = Duration::from_secs(20);

/// Where the metadata is kept.
pub(crate) enum Home {
    Local(Rc<Local>),
    Shared(Rc<Mirror>),
}

pub struct Volume {
    pub(crate) this: Weak<Self>,
    pub(crate) io: Io,
    pub(crate) tasks: Tasks,
    pub(crate) lanes: Rc<Lanes>,
    pub(crate) settings: Mount,
    /// In the name of each object that this run writes.
    pub(crate) epoch: u64,
    pub(crate) id: VolumeId,
    pub(crate) home: Home,
    /// The same that `home` has.
    pub(crate) rows: Rows,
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
        self.transact_always(async |it| {
            let outcome = body(it).await?;
            if it.has_writes() { self.check_writable().map(|()| outcome) } else { Ok(outcome) }
        })
        .await
    }

    /// For locks and leases, which a mount that only reads has too.
    pub(crate) async fn transact_always<T>(
        &self,
        body: impl AsyncFn(&mut Transaction<'_>) -> Result<T>,
    ) -> Result<T> {
        let metadata: &dyn Metadata = match &self.home {
            Home::Local(local) => &**local,
            Home::Shared(mirror) => &**mirror,
        };
        kv::transact(metadata, body).await
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        match &self.home {
            Home::Local(local) => local.epoch().map(drop),
            Home::Shared(_) if self.settings.read_only => Err(Errno::EROFS),
            Home::Shared(mirror) => mirror.loss().map_or(Ok(()), |_| Err(Errno::EIO)),
        }
    }

    pub(crate) fn local(&self) -> Option<&Rc<Local>> {
        if let Home::Local(local) = &self.home { Some(local) } else { None }
    }

    pub(crate) fn mirror(&self) -> Option<&Rc<Mirror>> {
        if let Home::Shared(mirror) = &self.home { Some(mirror) } else { None }
    }

    pub(crate) fn version(&self) -> Version {
        match &self.home {
            Home::Local(local) => local.version(),
            Home::Shared(mirror) => Version { epoch: self.epoch, number: mirror.number() },
        }
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.mirror().is_some()
    }

    /// A path within the mount, from the volume's root.
    pub(crate) fn in_subdir(&self, path: &[u8]) -> Vec<u8> {
        [self.settings.subdir.as_os_str().as_encoded_bytes(), b"/", path].concat()
    }

    /// Returns once whoever mounts the volume next will find every commit so far.
    pub(crate) async fn durable(&self) -> Result<()> {
        if self.settings.is_replicated {
            return self.ship_all().await;
        }
        if let Some(local) = self.local() {
            local.durable().await;
        }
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
            unshipped_commits: self
                .local()
                .map_or(0, |it| it.version().number.saturating_sub(self.shipper.shipped())),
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
        let outcome = match &self.home {
            Home::Shared(mirror) => self.finish_sharing(mirror).await,
            Home::Local(_) if self.settings.read_only => Ok(()),
            Home::Local(local) => {
                let outcome = self.finish_writing(local).await;
                self.checkpoint_if_due(local, 64).await?;
                local.seal().await;
                outcome
            }
        };
        while self.chunks.cache.is_writing() {
            self.io.sleep(Duration::from_millis(1)).await;
        }
        self.chunks.cache.tend().await;
        outcome
    }

    async fn commit_all(&self) -> Result<()> {
        let numbers = self.writes.dirty_files().into_iter();
        join_all(numbers.map(|number| self.commit_writes(number, Urgency::Now)))
            .await
            .into_iter()
            .collect()
    }

    async fn finish_sharing(&self, mirror: &Mirror) -> std::result::Result<(), Fault> {
        let committed =
            unless(self.uploads_stall(), self.commit_all()).await.unwrap_or(Err(Errno::EIO));
        // If this fails, the others wait for the lease to run out.
        unless(self.io.sleep(CLOSING_PATIENCE), self.leave()).await;
        let loss = mirror.loss().or(committed.err().map(lost_writes));
        loss.map_or(Ok(()), |cause| Err(Fault::Unusable(cause)))
    }

    async fn finish_writing(&self, local: &Local) -> std::result::Result<(), Fault> {
        let committed = self.commit_all().await;
        local.durable().await;
        let uploaded = unless(self.uploads_stall(), self.upload_all()).await;
        self.is_closing.set(true);
        self.changed.notify();
        if let (Some(Ok(())), Some(given_up)) = (uploaded, self.lease_given_up.take()) {
            unless(self.io.sleep(CLOSING_PATIENCE), given_up).await;
        }
        let address = &self.bucket.address;
        Err(Fault::Unusable(match (committed, uploaded, local.epoch()) {
            (_, _, Err(_)) => format!("another writer has taken over {address}"),
            (Err(errno), ..) => lost_writes(errno),
            (_, Some(Ok(())), _) => return Ok(()),
            _ => format!(
                "{address} takes no uploads; the data folder has everything, and the next mount sends it"
            ),
        }))
    }
}

fn lost_writes(errno: Errno) -> String {
    format!("writes to files that were open are lost: {}", errno.desc())
}
