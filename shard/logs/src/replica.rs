//! The logs of a member of a replica set. Only the leader takes calls and runs stores; a replica
//! applies the leader's journal as recovery would.

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::category::{CategoryState, Cursor};
use roundhouse_formats::stored::journal::{Note, Record};
use roundhouse_formats::stored::manifest::Mark;
use roundhouse_io::folder::{Folder, Setback};
use roundhouse_io::log::{NoRoom, Origin};
use roundhouse_io::{Fault, Io};

use crate::category::Category;
use crate::recovery::{seat_number, segment_sizes};
use crate::settings::{owner, shown};
use crate::{Collector, Logs, segments};

/// A store that takes longer over its batch may have that batch repeated by the next leader.
const PAUSE_TIME_MAX: Duration = Duration::from_millis(500);

/// No segment is deleted while there is one.
pub struct SegmentPin(Logs);

impl Drop for SegmentPin {
    fn drop(&mut self) {
        self.0.0.backups.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Logs {
    pub fn folder(&self) -> &Arc<Folder> {
        &self.0.folder
    }

    /// The number of each core's journal.
    pub fn journals(&self) -> impl Iterator<Item = u32> + use<> {
        let cores = self.0.settings.cores;
        (0..cores).map(move |core| seat_number(core, cores))
    }

    pub fn pin_segments(&self) -> SegmentPin {
        self.0.backups.fetch_add(1, Ordering::SeqCst);
        SegmentPin(self.clone())
    }

    /// What a copy needs besides the files that the manifest lists, with their sizes.
    pub async fn segment_files(&self, io: &Io) -> Result<Vec<(PathBuf, u64)>, Fault> {
        let (root, sizes) = (self.0.folder.root(), segment_sizes(io, &self.0.folder).await?);
        Ok(sizes.into_iter().map(|(id, bytes)| (segments::path(root, id), bytes)).collect())
    }

    /// From now on calls are answered TRY_LATER, and no store starts, until
    /// [`activate`](Self::activate).
    pub fn make_passive(&self) {
        self.0.is_passive.store(true, Ordering::SeqCst);
    }

    /// While commits are stalled, calls are answered TRY_LATER.
    pub fn set_stalled(&self, is_stalled: bool) {
        self.0.is_stalled.store(is_stalled, Ordering::SeqCst);
    }

    /// Brings the journals to rest, and returns where they end. If the logs are passive, their
    /// stores stop first.
    pub async fn shut(&self, refusal: NoRoom) -> Vec<(LogId, Mark)> {
        let ends = self.on_all(async move |core| {
            if core.is_passive() {
                core.pause_followers(PAUSE_TIME_MAX).await;
                core.each_category(async |it| it.state.borrow_mut().is_bound = false).await;
            }
            while !core.journal.borrow_mut().shut(refusal.clone()) {
                core.journal_moved.notified().await;
            }
            let journal = core.journal.borrow();
            Some((journal.id(), journal.durable_end()?))
        });
        ends.await.into_iter().flatten().collect()
    }

    /// `origin` is asked for each journal, by its number.
    pub async fn reopen(&self, origin: impl Fn(u32) -> Origin + Clone + Send + 'static) {
        let reopened = self.on_all(async move |core| {
            let number = core.journal.borrow().id().number;
            core.journal.borrow_mut().reopen(origin(number));
            core.journal_moved.notify_waiters();
        });
        reopened.await;
    }

    /// For a leader that follows another server. A write which that one began is in its own file,
    /// and undoing it here would cut a file of the same name.
    pub async fn disown_unfinished_writes(&self) {
        self.on_all(async |core| core.disown_unfinished_writes().await).await;
    }

    /// Takes calls and runs the stores.
    pub async fn activate(&self) {
        self.0.is_passive.store(false, Ordering::SeqCst);
        let activated = self.on_all(async |core| {
            core.bind_all().await;
            core.following.is_paused.set(false);
            core.checkpoints.request();
            let this = core.clone();
            core.spawn(async move {
                if this.id() == 0 {
                    this.replay_spools().await;
                }
                Ok(())
            });
        });
        activated.await;
    }

    /// Applies a batch of the leader's journal that is on this server's disk. After an error the
    /// process must stop.
    pub async fn apply(&self, payload: Vec<u8>) -> Result<(), String> {
        let (cores, mut rest) = (self.0.settings.cores, &payload[..]);
        let mut owners = vec![cores == 1; cores];
        while cores > 1 && !rest.is_empty() {
            owners[owner(Record::skip(&mut rest).map_err(|it| it.to_string())?, cores)] = true;
        }
        let payload = Arc::new(payload);
        let applied = (0..cores).filter(|&core| owners[core]).map(|core| {
            let payload = payload.clone();
            self.on(core, async move |core| core.apply_own(&payload).await)
        });
        join_all(applied).await.into_iter().collect()
    }

    /// How much of a leader's journal may be stored before [`free_mirrors`](Self::free_mirrors).
    pub fn mirrored_bytes_max(&self) -> u64 {
        self.0.settings.checkpoint_bytes
    }

    /// Takes a checkpoint on every core, since a lane may hold categories of any.
    pub async fn free_mirrors(&self, io: &Io) -> Result<(), Setback> {
        let mirrors = self.0.folder.retention.mirrors().clone();
        for done in self.on_all(async |core| core.checkpoint().await.map(drop)).await {
            done?;
        }
        let freed = self.0.folder.update(io, |manifest| {
            for log in &mut manifest.logs {
                let applied = mirrors.get(&log.id).and_then(|mirror| mirror.applied);
                if let Some(mark) = applied.filter(|it| it.position > log.replay_from.position) {
                    (log.kept_from, log.replay_from) = (mark, mark);
                }
            }
        });
        freed.await
    }
}

impl Collector {
    #[inline]
    pub(crate) fn is_passive(&self) -> bool {
        self.shared.is_passive.load(Ordering::Relaxed)
    }

    async fn disown_unfinished_writes(self: &Rc<Self>) {
        let disown = async |category: &Rc<Category>| {
            category.state.borrow_mut().held.clear();
            let unfinished = || {
                let cursors = &category.state.borrow().standing.cursors;
                cursors.iter().find(|it| it.intent.is_some() && self.is_passive()).cloned()
            };
            while let Some(cursor) = unfinished() {
                if self
                    .try_note(category, &Note::Cursor(Cursor { intent: None, ..cursor }))
                    .is_err()
                {
                    self.journal_moved.notified().await;
                }
            }
        };
        self.each_category(disown).await;
    }

    async fn apply_own(self: &Rc<Self>, mut payload: &[u8]) -> Result<(), String> {
        while !payload.is_empty() {
            let mut encoded = payload;
            let name = Record::skip(&mut payload).map_err(|it| it.to_string())?;
            if owner(name, self.shared.settings.cores) != self.id() {
                continue;
            }
            let (_, record) = Record::take(&mut encoded).map_err(|it| it.to_string())?;
            let new =
                || self.add_category(CategoryState { name: name.into(), ..Default::default() });
            let category = self.find(name).unwrap_or_else(new);
            let mut state = category.state.borrow_mut();
            (state.replay(record, (u64::MAX, 0)))
                .map_err(|cause| format!("{cause} in the category {}", shown(name)))?;
            self.write_if_due(&category, &mut state);
            category.grown.notify_waiters();
        }
        while !self.has_memory() && self.room.write_failure.borrow().is_none() {
            self.segments.written.notified().await;
        }
        Ok(())
    }
}
