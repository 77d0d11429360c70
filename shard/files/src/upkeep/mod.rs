//! What a volume does unasked.

mod check;
mod collect;
mod compact;

use std::rc::Rc;
use std::time::Duration;

use roundhouse_io::Fault;
use roundhouse_io::folder::Setback;
use serde::{Deserialize, Serialize};

pub use self::check::Verdict;
use crate::local::Local;
use crate::{Result, Volume};

const TICK: Duration = Duration::from_secs(1);
/// How long writes stay in memory, and commits out of the bucket, if no one asks for them.
const SHIP_PERIOD: Duration = Duration::from_secs(5);
const SHIP_EARLY_BYTES: usize = 4 << 20;
const COLLECT_PERIOD: Duration = Duration::from_secs(10);
/// These two count rounds of collection. The first of each is a minute after the start.
const COMPACT_ROUNDS: u64 = 60;
const SWEEP_ROUNDS: u64 = 24 * 360;
const FIRST_ROUND: u64 = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collected {
    pub objects: u64,
    pub bytes: u64,
    /// Live data that was rewritten.
    pub compacted_bytes: u64,
}

impl Volume {
    pub(crate) async fn tend_cache(self: Rc<Self>) {
        loop {
            self.io.sleep(TICK).await;
            self.chunks.expire();
            self.chunks.cache.tend().await;
        }
    }

    pub(crate) async fn push_along(self: Rc<Self>) {
        let mut shipped_at = self.io.now();
        loop {
            self.io.sleep(TICK).await;
            self.commit_older_than(SHIP_PERIOD);
            if self.io.now() - shipped_at >= SHIP_PERIOD
                || self.local().is_some_and(|local| local.unshipped_bytes() > SHIP_EARLY_BYTES)
            {
                shipped_at = self.io.now();
                self.ship_soon();
            }
        }
    }

    pub(crate) async fn keep_log_short(
        self: Rc<Self>,
        local: Rc<Local>,
    ) -> std::result::Result<(), Fault> {
        loop {
            self.io.sleep(TICK).await;
            if !self.checkpoint_if_due(&local, 1).await? {
                self.io.sleep(COLLECT_PERIOD).await;
            }
        }
    }

    /// Returns `false` if one was due but could not be made.
    pub(crate) async fn checkpoint_if_due(
        &self,
        local: &Local,
        eagerness: u64,
    ) -> std::result::Result<bool, Fault> {
        let _alone = self.checkpointing.lock().await;
        if !local.wants_checkpoint(eagerness) {
            return Ok(true);
        }
        match local.checkpoint(self.outbox.frames()).await {
            Ok(()) => Ok(true),
            Err(Setback::Fatal(fault)) => Err(fault),
            Err(Setback::Harmless(fault)) => {
                tracing::warn!("the volume's log cannot be trimmed: {fault}");
                Ok(false)
            }
        }
    }

    /// A step that fails has said why, and has its turn again.
    pub(crate) async fn keep_tidy(self: Rc<Self>) {
        let mut compacted_at = None;
        for round in 1.. {
            self.io.sleep(COLLECT_PERIOD).await;
            let _alone = self.collecting.lock().await;
            let (is_steward, version) = (self.is_steward().await == Ok(true), self.version());
            if is_steward && round % COMPACT_ROUNDS == FIRST_ROUND && compacted_at != Some(version)
            {
                compacted_at = Some(version);
                let _ = self.compact().await;
            }
            let _ = self.expire_and_reap().await;
            let _ = self.collect_dead().await;
            if is_steward && round % SWEEP_ROUNDS == FIRST_ROUND {
                let _ = self.sweep().await;
            }
            let _ = self.tidy_chain().await;
            self.rows.shrink().await;
        }
    }

    async fn expire_and_reap(&self) -> Result<()> {
        self.empty_trash(self.settings.trash.0).await?;
        self.reap_orphans().await
    }

    /// Does all compaction and collection now.
    pub async fn collect(&self) -> Result<Collected> {
        self.check_writable()?;
        let _alone = self.collecting.lock().await;
        self.expire_and_reap().await?;
        self.upload_all().await?;
        let compacted_bytes = self.compact().await?;
        self.upload_all().await?;
        let (dead, stray) = (self.collect_dead().await?, self.sweep().await?);
        self.tidy_chain().await?;
        Ok(Collected { objects: dead.0 + stray.0, bytes: dead.1 + stray.1, compacted_bytes })
    }

    /// Returns once every commit so far is shipped, and its data is in objects.
    pub(crate) async fn upload_all(&self) -> Result<()> {
        self.seal_pack();
        let parcels = self.outbox.logged_parcels();
        self.ship_all().await?;
        self.await_bucket(|| parcels.iter().all(|parcel| parcel.is_uploaded.get())).await
    }
}
