//! Checkpoints: every core snapshots its spaces while writes go on, then the manifest takes the new
//! files and lets go of the log that the older snapshots cover.

use std::collections::VecDeque;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use futures::future;
use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::manifest::{Manifest, Mark, SnapshotEntry};
use roundhouse_formats::stored::snapshot::{ChunkHeader, SnapshotHeader};
use roundhouse_io::folder::{Kind, Setback};
use roundhouse_io::stream::FileWriter;
use roundhouse_io::{Access, At, Fault, File, yield_now};
use roundhouse_spaces::ViewId;
use roundhouse_spaces::schema::view_source;

use crate::Core;
use crate::core::{FIRST, Message};

/// No client has this id.
const SNAPSHOT_VIEW: ViewId = u64::MAX - 1;
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// Where each log of an epoch was durable and applied to, for those that have been written.
pub(crate) struct Cut {
    epoch: u64,
    marks: Vec<(LogId, Mark)>,
}

impl Cut {
    pub fn of(&self, log: LogId) -> Option<Mark> {
        self.marks.iter().find(|(id, _)| *id == log).map(|(_, mark)| *mark)
    }
}

/// What a checkpoint did about one space.
enum Saved {
    Written(SnapshotEntry),
    /// Both of its snapshots are current.
    Unchanged(u64),
    Dropped,
}

/// The header of a frozen space, the position of its last change and the core that logged that;
/// or why it needs no snapshot.
type Frozen = Result<(SnapshotHeader, u64, usize), Saved>;

impl Core {
    /// Waits until all that each core has logged is durable. `seal` also vouches for the last batches.
    pub(crate) async fn cut(&self, seal: bool) -> Cut {
        let folder = &self.shared.folder;
        let (epoch, mirrors) = (folder.epoch(), folder.retention.mirrors().clone());
        let marks = self.call_all(async move |core| {
            let position = core.state.borrow().log.writer.last_position();
            core.durable(position).await;
            core.until(|state| (!seal || state.log.writer.seal()).then_some(())).await;
            let writer = &core.state.borrow().log.writer;
            writer.durable_end().map(|mark| (writer.id(), mark))
        });
        let applied = mirrors.into_iter().map(|(id, mirror)| Some((id, mirror.applied?)));
        Cut { epoch, marks: marks.await.into_iter().chain(applied).flatten().collect() }
    }

    /// Makes writes on every core wait, or lets them go on.
    pub(crate) async fn pause_writes(&self, paused: bool) {
        self.call_all(async move |core| core.set_paused(paused)).await;
    }

    fn set_paused(&self, paused: bool) {
        let pauses = &mut self.state.borrow_mut().log.pauses;
        *pauses = if paused { *pauses + 1 } else { *pauses - 1 };
        self.wake();
    }

    /// Takes a checkpoint. Runs on the first core.
    pub async fn checkpoint(self: &Rc<Self>) -> Result<(), Setback> {
        let _exclusive = self.checkpoint_lock.lock().await;
        self.checkpoint_alone().await
    }

    pub(crate) async fn checkpoint_alone(self: &Rc<Self>) -> Result<(), Setback> {
        let folder = &self.shared.folder;
        // With no schema change under way, every space with a change before the cut is listed.
        let schema_lock = self.schema_lock.lock().await;
        let (cut, catalog) = (self.cut(false).await, self.catalog());
        // Without a log to replay, the snapshots must all be of one schema and one moment. Writes
        // wait until their core has frozen all its spaces.
        let unlogged = self.shared.settings.durability.is_none();
        let _schema_lock = unlogged.then_some(schema_lock);
        let allowance_at_cut = self.shared.log_allowance.swap(u64::MAX, Ordering::Relaxed);
        let previous = Arc::new(folder.manifest().await.snapshots);

        if unlogged {
            self.pause_writes(true).await;
        }
        let by_core = self.call_all(async move |core| {
            let mut ids: Vec<_> = catalog.schema.spaces().map(|def| def.id).collect();
            ids.retain(|&id| catalog.home(id) == core.id() && view_source(id).is_none());
            ids.sort_unstable();
            let (mut frozen, mut saved) = (VecDeque::new(), Vec::new());
            if unlogged {
                for &id in &ids {
                    frozen.push_back(core.freeze_space(id, &previous).await);
                }
                core.set_paused(false);
            }
            for id in ids {
                if saved.last().is_some_and(Result::is_err) {
                    core.visit(id, core.id(), |space| space.close_view(SNAPSHOT_VIEW)).await;
                } else {
                    saved.push(core.save_space(id, frozen.pop_front(), &previous).await);
                }
            }
            saved
        });
        let (mut written, mut live, mut result) =
            (Vec::new(), foldhash::HashSet::default(), Ok(()));
        for saved in by_core.await.into_iter().flatten() {
            match saved {
                Ok(Saved::Written(entry)) => written.push(entry),
                Ok(Saved::Unchanged(space)) => drop(live.insert(space)),
                Ok(Saved::Dropped) => {}
                Err(fault) => result = Err(Setback::Harmless(fault)),
            }
        }
        live.extend(written.iter().map(|entry| entry.space));
        if result.is_ok() {
            result = self.publish_snapshots(&cut, &written, &live).await;
        }
        let written_since_cut = u64::MAX - self.shared.log_allowance.load(Ordering::Relaxed);
        match &result {
            Ok(()) => self.allow_log(&folder.manifest().await, written_since_cut),
            Err(Setback::Harmless(_)) => {
                self.shared
                    .log_allowance
                    .store(allowance_at_cut.saturating_sub(written_since_cut), Ordering::Relaxed);
                for entry in written {
                    folder.discard(&self.io, Kind::Snapshot, entry.id).await;
                }
                folder.drop_spares(&self.io).await;
            }
            Err(Setback::Fatal(_)) => {}
        }
        // The scheduler may have had its look at the allowance in this turn already.
        self.wake();
        result
    }

    async fn publish_snapshots(
        &self,
        cut: &Cut,
        written: &[SnapshotEntry],
        live: &foldhash::HashSet<u64>,
    ) -> Result<(), Setback> {
        let folder = &self.shared.folder;
        let dir = Kind::Snapshot.dir(folder.root());
        self.io.sync_dir(&dir).await.at("sync", &dir)?;
        folder
            .publish(&self.io, |manifest| {
                let mut kept = foldhash::HashMap::<u64, usize>::default();
                let newest_first = manifest.snapshots.iter().chain(written).rev().filter(|entry| {
                    let copies = kept.entry(entry.space).or_default();
                    *copies += 1;
                    *copies <= 2 && live.contains(&entry.space)
                });
                manifest.snapshots = newest_first.copied().collect();
                manifest.snapshots.reverse();
                for log in &mut manifest.logs {
                    log.kept_from = log.replay_from;
                    // A shutdown may have ended this run's logs since the cut, well past it.
                    let covered = if log.id.epoch >= cut.epoch { cut.of(log.id) } else { log.end };
                    log.replay_from = covered.unwrap_or(log.replay_from);
                }
            })
            .await
    }

    /// Opens a view of a space whose home is this core.
    async fn freeze_space(self: &Rc<Self>, id: u32, previous: &Arc<Vec<SnapshotEntry>>) -> Frozen {
        let (folder, previous) = (&self.shared.folder, previous.clone());
        let (store, file) = (folder.store, folder.new_file_id());
        let frozen = self.visit(id, self.id(), move |space| {
            let stream = space.stream.clone();
            if previous
                .iter()
                .filter(|entry| (entry.space, entry.number) == (stream.identity, stream.number))
                .count()
                == 2
            {
                return Err(stream.identity);
            }
            let tuples = if space.def().temporary { 0 } else { space.count() as u64 };
            if tuples > 0 {
                space.freeze(SNAPSHOT_VIEW);
            }
            let (number, outline) = (stream.number, space.outline());
            let header = SnapshotHeader {
                store,
                file,
                space: stream.identity,
                number,
                outline,
                sequences: stream.sequences,
                tuples,
            };
            Ok((header, space.last_position()))
        });
        match frozen.await {
            Some((Ok((header, position)), holder)) => Ok((header, position, holder)),
            Some((Err(identity), _)) => Err(Saved::Unchanged(identity)),
            None => Err(Saved::Dropped),
        }
    }

    /// Snapshots a space whose home is this core, freezing it first unless that was done.
    async fn save_space(
        self: &Rc<Self>,
        id: u32,
        mut frozen: Option<Frozen>,
        previous: &Arc<Vec<SnapshotEntry>>,
    ) -> Result<Saved, Fault> {
        loop {
            let attempt = match frozen.take() {
                Some(frozen) => frozen,
                None => self.freeze_space(id, previous).await,
            };
            let (header, position, holder) = match attempt {
                Ok(view) => view,
                Err(needless) => return Ok(needless),
            };
            self.call(holder, async move |core| core.durable(position).await).await;
            let written = self.write_snapshot(&header).await;
            self.visit(id, self.id(), |space| space.close_view(SNAPSHOT_VIEW)).await;
            if let Ok(Some(entry)) = written {
                return Ok(Saved::Written(entry));
            }
            self.shared.folder.discard(&self.io, Kind::Snapshot, header.file).await;
            written?;
        }
    }

    /// `None` means that a schema change closed the view, so the snapshot has to start over.
    async fn write_snapshot(
        self: &Rc<Self>,
        header: &SnapshotHeader,
    ) -> Result<Option<SnapshotEntry>, Fault> {
        let path = self.shared.folder.path(Kind::Snapshot, header.file);
        let mut writer = FileWriter::new(File::open(&self.io, path, Access::Create).await?);
        let (mut frame, mut first, mut tuple_bytes) = (Vec::new(), 0, 0);
        header.encode(&mut frame);
        writer.append(&frame).await?;
        while first < header.tuples {
            let read =
                self.visit(header.outline.id, self.id(), |space| space.read_frozen(SNAPSHOT_VIEW));
            let Some((Some(piece), _)) = read.await else { return Ok(None) };
            yield_now().await;
            if piece.count > 0 {
                let chunk = ChunkHeader {
                    file: header.file,
                    first,
                    tuple_bytes: piece.bytes.len() as u32,
                    in_order: piece.in_order,
                };
                frame.clear();
                self.slice(|| chunk.encode(&piece.bytes, &mut frame));
                writer.append(&frame).await?;
                first += piece.count;
                tuple_bytes += piece.bytes.len() as u64;
                yield_now().await;
            }
        }
        let bytes = writer.finish().await?;
        Ok(Some(SnapshotEntry {
            id: header.file,
            bytes,
            space: header.space,
            number: header.number,
            tuple_bytes,
        }))
    }

    /// Sets when the next checkpoint is due. Waiting for as much log as the snapshots hold keeps
    /// their cost in proportion to the writes.
    pub(crate) fn allow_log(&self, manifest: &Manifest, written_bytes: u64) {
        let snapshot_bytes =
            manifest.newest_snapshots().iter().map(|entry| entry.tuple_bytes).sum();
        let allowance = self
            .shared
            .settings
            .snapshot_log_bytes
            .max(snapshot_bytes)
            .saturating_sub(written_bytes);
        self.shared.log_allowance.store(allowance, Ordering::Relaxed);
    }

    /// Counts this core's log against the allowance, in steps large enough to be rare.
    pub(crate) fn report_log_growth(&self) {
        let log = &mut self.state.borrow_mut().log;
        let grown = log.writer.written_bytes() - log.reported_bytes;
        if grown > self.shared.settings.snapshot_log_bytes.min(64 << 20) / 64 {
            log.reported_bytes += grown;
            self.spend_log_allowance(grown);
        }
    }

    pub fn spend_log_allowance(&self, bytes: u64) {
        let (allowance, spend) =
            (&self.shared.log_allowance, |left: u64| Some(left.saturating_sub(bytes)));
        let before = allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend);
        if before.is_ok_and(|left| left <= bytes) {
            self.mailbox.send(FIRST, Message::Nudge);
        }
    }

    /// On the first core.
    pub fn set_snapshot_interval(&self, interval: Option<Duration>) {
        self.snapshot_interval.set(interval);
        self.wake();
    }

    /// Takes a checkpoint whenever the log has grown enough or the interval has passed.
    pub(crate) async fn schedule_checkpoints(self: Rc<Self>) -> Result<(), Fault> {
        // A timer cannot be cancelled, so it runs on across checkpoints rather than piling up.
        let timer_for = |interval: Option<Duration>| {
            interval.map_or(future::pending().boxed_local(), |time| self.io.sleep(time))
        };
        let mut interval = self.snapshot_interval.get();
        let mut timer = timer_for(interval);
        loop {
            let has_changed = move |core: &Self| core.snapshot_interval.get() != interval;
            let grown = self.until(|_| {
                let is_due = self.shared.log_allowance.load(Ordering::Relaxed) == 0;
                (is_due || has_changed(&self)).then_some(())
            });
            let expired =
                matches!(future::select(&mut timer, pin!(grown)).await, future::Either::Left(_));
            if expired || has_changed(&self) {
                interval = self.snapshot_interval.get();
                timer = timer_for(interval);
                if !expired {
                    continue;
                }
            }
            while self.shared.folder.retention.defers_checkpoints() {
                self.io.sleep(RETRY_AFTER).await;
            }
            match self.checkpoint().await {
                Ok(()) => tracing::info!("took a snapshot"),
                Err(Setback::Fatal(fault)) => return Err(fault),
                Err(Setback::Harmless(fault)) => {
                    tracing::warn!("the snapshot failed, and the log is kept: {fault}");
                    self.io.sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    /// Stops taking writes and records where each log ends. Runs on the first core, last of all.
    pub async fn close(self: &Rc<Self>) -> Result<(), Fault> {
        if self.shared.settings.durability.is_none() {
            return Ok(self.checkpoint().await?);
        }
        self.pause_writes(true).await;
        let cut = self.cut(true).await;
        let close_logs = |manifest: &mut Manifest| {
            for log in manifest.logs.iter_mut().filter(|log| log.end.is_none()) {
                log.end = Some(cut.of(log.id).unwrap_or(log.replay_from));
            }
        };
        match self.shared.folder.update(&self.io, close_logs).await {
            Err(Setback::Fatal(fault)) => Err(fault),
            // The seals are enough for the next start.
            Ok(()) | Err(Setback::Harmless(_)) => Ok(()),
        }
    }
}
