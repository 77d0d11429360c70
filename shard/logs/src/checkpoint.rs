//! Freeing a core's journal: its tails go to segments, and all else about its categories to one
//! file. Intake goes on meanwhile, so that file is a blur of moments, which replay brings into line.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::category::{CheckpointHeader, Segment};
use roundhouse_formats::stored::manifest::{Manifest, Mark, SnapshotEntry};
use roundhouse_formats::stored::segment::Place;
use roundhouse_io::folder::{Folder, Kind, Setback};
use roundhouse_io::stream::FileWriter;
use roundhouse_io::{Access, At, Fault, File, Io};
use tokio::sync::{Mutex, Notify};

use crate::category::Category;
use crate::{Collector, segments};

const LOOK_EVERY: Duration = Duration::from_secs(10);
/// An idle core gives back a journal that has grown this much.
const IDLE_JOURNAL_BYTES: u64 = 8 << 20;
/// Stores get this long to take what would otherwise be written to segments only to be deleted.
const CATCH_UP_TIME_MAX: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(crate) struct Checkpoints {
    every_bytes: u64,
    /// How much had been journaled when the last one began.
    last_bytes: Cell<u64>,
    is_wanted: Cell<bool>,
    wanted: Notify,
    running: Mutex<()>,
    /// Segments that the next checkpoint's file will not list.
    spent: RefCell<Vec<Segment>>,
}

impl Checkpoints {
    pub fn new(every_bytes: u64) -> Self {
        let (last_bytes, is_wanted, wanted, running, spent) = Default::default();
        Self { every_bytes, last_bytes, is_wanted, wanted, running, spent }
    }

    pub fn note_journaled(&self, total_bytes: u64) {
        if total_bytes - self.last_bytes.get() >= self.every_bytes {
            self.request();
        }
    }

    pub fn request(&self) {
        self.is_wanted.set(true);
        self.wanted.notify_waiters();
    }
}

/// The frames of so many categories.
pub(crate) type States = (u64, Vec<u8>);

impl Collector {
    pub(crate) async fn schedule_checkpoints(self: Rc<Self>) -> Result<(), Fault> {
        let (checkpoints, journaled) =
            (&self.checkpoints, || self.journal.borrow().written_bytes());
        let mut has_failed = false;
        loop {
            let (before, mut is_idle) = (journaled(), false);
            if !checkpoints.is_wanted.get() {
                self.at_most(LOOK_EVERY, checkpoints.wanted.notified()).await;
                is_idle = journaled() == before;
            }
            while self.shared.folder.retention.defers_checkpoints() {
                self.io.sleep(RETRY_AFTER).await;
            }
            let mut is_due = checkpoints.is_wanted.get()
                || is_idle && journaled() - checkpoints.last_bytes.get() >= IDLE_JOURNAL_BYTES
                || !checkpoints.spent.borrow().is_empty();
            self.each_category(async |it| {
                is_due = is_due || it.state.borrow().has_spent_segments()
            })
            .await;
            match if is_due { self.checkpoint().await.map(drop) } else { Ok(()) } {
                Ok(()) => has_failed = false,
                Err(Setback::Fatal(fault)) => return Err(fault),
                Err(Setback::Harmless(fault)) => {
                    if !std::mem::replace(&mut has_failed, true) {
                        tracing::warn!("the logs' checkpoint failed, and will be retried: {fault}");
                    }
                    checkpoints.request();
                    self.io.sleep(RETRY_AFTER).await;
                }
            }
            if is_idle || self.is_out_of_room() {
                self.shared.folder.drop_spares(&self.io).await;
            }
        }
    }

    pub(crate) async fn checkpoint(self: &Rc<Self>) -> Result<States, Setback> {
        let (checkpoints, folder) = (&self.checkpoints, &self.shared.folder);
        let _alone = checkpoints.running.lock().await;
        checkpoints.is_wanted.set(false);
        checkpoints.last_bytes.set(self.journal.borrow().written_bytes());
        let (epoch, journal) = (folder.epoch(), self.journal.borrow().id());
        let mark = self.journal.borrow().durable_end().map(|mark| (journal, mark));
        self.flush_tails().await?;

        let (mut count, mut states) = (0, Vec::new());
        let capture = async |category: &Rc<Category>| {
            self.set_aside_spent_segments(category);
            // A replica's mirrors are replayed from a point that every core has passed.
            let journal = self.journal.borrow();
            let as_of = (journal.id().epoch, journal.open_position()).max((folder.epoch(), 0));
            category.to_stored(as_of).append(&mut states);
            count += 1;
        };
        self.each_category(capture).await;
        // The file may know of producers and cursors that only the journal bears out.
        self.committed().await;
        let dir = segments::dir(folder.root());
        self.io.sync_dir(&dir).await.at("sync", &dir).map_err(Setback::Fatal)?;

        let states = (count, states);
        let entry = write_states(&self.io, folder, journal.number, &states).await?;
        let entry = SnapshotEntry { number: epoch, ..entry };
        let published =
            folder.publish(&self.io, |manifest| self.publish(manifest, entry, mark)).await;
        if let Err(Setback::Harmless(_)) = published {
            folder.discard(&self.io, Kind::Snapshot, entry.id).await;
        }
        published?;
        let next = || checkpoints.spent.borrow_mut().pop();
        while self.shared.backups.load(Ordering::SeqCst) == 0
            && let Some(segment) = next()
        {
            let path = segments::path(folder.root(), segment.id);
            if let Err(error) = self.io.remove(&path).await {
                tracing::warn!("cannot remove {}: {error}", path.display());
            }
            self.shared.segment_bytes.fetch_sub(segment.bytes, Ordering::Relaxed);
        }
        Ok(states)
    }

    /// Ends once all that has been journaled is in a segment, or is no longer needed.
    pub(crate) async fn flush_tails(self: &Rc<Self>) -> Result<(), Fault> {
        let mut ends = Vec::new();
        let note_end = async |category: &Rc<Category>| {
            let state = category.state.borrow();
            let (start, end, is_kept) = (state.tail.start(), state.tail.end, state.is_kept());
            drop(state);
            if start < end {
                ends.push((category.clone(), end.offset));
                self.flush(category, if is_kept { end.offset } else { 0 });
            }
        };
        self.each_category(note_end).await;
        let is_behind =
            |category: &Category, end| category.state.borrow().tail.start().offset < end;
        // The block at the end may take more messages, and then lasts until they are followed too.
        let caught_up = async {
            for (category, end) in ends.iter().filter(|(it, _)| !it.state.borrow().is_kept()) {
                while is_behind(category, *end) {
                    self.journal_moved.notified().await;
                }
            }
        };
        self.following.hurry.notify_waiters();
        self.at_most(CATCH_UP_TIME_MAX, caught_up).await;
        ends.iter().for_each(|(category, end)| self.flush(category, *end));
        for (category, end) in &ends {
            while is_behind(category, *end) {
                self.segments.written.notified().await;
                if let Some(cause) = self.room.write_failure.borrow().clone() {
                    return Err(Fault::Unusable(cause));
                }
            }
        }
        Ok(())
    }

    fn set_aside_spent_segments(&self, category: &Category) {
        let state = &mut *category.state.borrow_mut();
        let closed = state.segments.len().saturating_sub(state.is_being_written.into());
        let mut segments = std::mem::take(&mut state.segments);
        let spent = segments.extract_if(..closed, |segment| state.is_spent(segment));
        self.checkpoints.spent.borrow_mut().extend(spent);
        state.segments = segments;
    }

    fn publish(&self, manifest: &mut Manifest, entry: SnapshotEntry, mark: Option<(LogId, Mark)>) {
        manifest.snapshots.retain(|old| (old.space, old.number) != (entry.space, entry.number));
        manifest.snapshots.push(entry);
        if let Some((journal, mark)) = mark
            && let Some(log) = manifest.logs.iter_mut().find(|log| log.id == journal)
        {
            (log.kept_from, log.replay_from) = (mark, mark);
        }
        // An earlier run's files may hold categories of any core of this one.
        let is_current = |other: &SnapshotEntry| other.number == entry.number;
        if manifest.snapshots.iter().filter(|it| is_current(it)).count()
            == self.shared.settings.cores
        {
            manifest.snapshots.retain(|other| other.number >= entry.number);
            for log in manifest.logs.iter_mut().filter(|log| log.id.epoch < entry.number) {
                let end = log.end.expect("an earlier epoch's logs have ended");
                (log.kept_from, log.replay_from) = (end, end);
            }
        }
    }
}

/// Makes a durable checkpoint file, which no manifest lists yet.
pub(crate) async fn write_states(
    io: &Io,
    folder: &Folder,
    seat: u32,
    (categories, states): &States,
) -> Result<SnapshotEntry, Fault> {
    let (id, dir) = (folder.new_file_id(), Kind::Snapshot.dir(folder.root()));
    let header = CheckpointHeader {
        place: Place { store: folder.store, segment: id },
        categories: *categories,
    };
    let written = async {
        let file = File::open(io, folder.path(Kind::Snapshot, id), Access::Create).await?;
        let mut writer = FileWriter::new(file);
        writer.append(&header.encode()).await?;
        writer.append(states).await?;
        let bytes = writer.finish().await?;
        io.sync_dir(&dir).await.at("sync", &dir)?;
        Ok(SnapshotEntry { id, bytes, space: seat.into(), number: folder.epoch(), tuple_bytes: 0 })
    };
    let written = written.await;
    if written.is_err() {
        folder.discard(io, Kind::Snapshot, id).await;
    }
    written
}
