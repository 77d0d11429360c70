//! Starting from the logs' folder. Each core loads and replays its own categories.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::category::{CategoryState, CheckpointHeader, Segment};
use roundhouse_formats::stored::journal::Record;
use roundhouse_formats::stored::manifest::{LogEntry, Manifest, Mark, SnapshotEntry};
use roundhouse_formats::stored::segment::Place;
use roundhouse_io::folder::{Folder, Kind, listed_files};
use roundhouse_io::log::LogReader;
use roundhouse_io::{At, Blocks, Fault, Io};

use crate::category::State;
use crate::settings::{owner, shown};
use crate::{Collector, Logs, segments};

/// The number of a core's journal and checkpoints. It tells a later run with as many cores that
/// only the same core need read them.
pub(crate) fn seat_number(core: usize, cores: usize) -> u32 {
    (cores << 16 | core) as u32
}

/// The size of each file in the segments' folder.
pub(crate) type Sizes = HashMap<u64, u64>;

pub(crate) async fn segment_sizes(io: &Io, folder: &Folder) -> Result<Sizes, Fault> {
    let dir = segments::dir(folder.root());
    let names = io.list(&dir).await.at("list", &dir)?.into_iter();
    Ok(names.filter_map(|(name, bytes)| Some((segments::id_in(&name)?, bytes))).collect())
}

pub(crate) fn verify_size(folder: &Folder, sizes: &Sizes, segment: &Segment) -> Result<(), Fault> {
    let (offset, cause) = match sizes.get(&segment.id) {
        Some(&bytes) if bytes >= segment.bytes => return Ok(()),
        Some(&bytes) => (bytes, format!("the file has {bytes} bytes, not {}", segment.bytes)),
        None => (0, "the file is missing".into()),
    };
    Err(Fault::damaged(&segments::path(folder.root(), segment.id), offset, cause))
}

/// Adds the categories of a checkpoint to `states`. Read checkpoints in the order of their ids, so
/// that the newest state of each category is left.
pub(crate) async fn read_states(
    io: &Io,
    folder: &Folder,
    entry: &SnapshotEntry,
    states: &mut BTreeMap<Vec<u8>, CategoryState>,
) -> Result<(), Fault> {
    let file = folder.open_listed(io, Kind::Snapshot, entry.id, entry.bytes).await?;
    let bytes = file.read(Blocks::zeroed(entry.bytes as usize), 0).await?;
    let read =
        CheckpointHeader::decode_file(Place { store: folder.store, segment: entry.id }, &bytes)
            .map_err(|(offset, damage)| Fault::damaged(file.path(), offset as u64, damage))?;
    states.extend(read.into_iter().map(|state| (state.name.clone(), state)));
    Ok(())
}

/// The checkpoints and the journals, each oldest first.
pub(crate) fn in_order(manifest: &Manifest) -> (Vec<SnapshotEntry>, Vec<LogEntry>) {
    let (mut checkpoints, mut journals) = (manifest.snapshots.clone(), manifest.logs.clone());
    checkpoints.sort_by_key(|entry| entry.id);
    journals.sort_by_key(|log| log.id);
    (checkpoints, journals)
}

/// Gives `each` the records of the next batch, with the batch's epoch and position. Returns `false`
/// at the journal's end.
pub(crate) async fn replay_batch(
    reader: &mut LogReader<'_>,
    folder: &Folder,
    epoch: u64,
    mut each: impl FnMut(&[u8], Record<'_>, (u64, u64)) -> Result<(), String>,
) -> Result<bool, Fault> {
    let Some(batch) = reader.next().await? else { return Ok(false) };
    let (mut rest, mark) = (batch.payload, batch.mark);
    let damaged =
        |cause| Fault::damaged(&folder.path(Kind::Segment, mark.segment), mark.offset, cause);
    while !rest.is_empty() {
        let (name, record) =
            Record::take(&mut rest).map_err(|damage| damaged(damage.to_string()))?;
        each(name, record, (epoch, mark.position))
            .map_err(|cause| damaged(format!("{cause} in the category {}", shown(name))))?;
    }
    Ok(true)
}

impl State {
    pub(crate) fn replay(&mut self, record: Record<'_>, batch: (u64, u64)) -> Result<(), String> {
        let end = self.tail.end.offset;
        match record {
            Record::Note(note) if batch >= self.as_of => self.apply(note),
            Record::Note(_) => {}
            Record::Run(run) if run.first + run.count <= end => self.note_producer(&run),
            Record::Run(run) if run.first == end => self.append(&run),
            Record::Run(run) => return Err(format!("offset {} follows offset {end}", run.first)),
        }
        self.committed = self.tail.end;
        Ok(())
    }
}

impl Logs {
    /// Recovers the logs and sets their stores going. No stored message is changed unless all of
    /// it passes.
    pub async fn start(&self, io: &Io) -> Result<(), Fault> {
        let folder = &self.0.folder;
        let manifest = Arc::new(folder.manifest().await);
        for (kind, id, bytes) in listed_files(&manifest) {
            folder.open_listed(io, kind, id, bytes).await?;
        }
        let mut leftovers = folder.leftovers(io).await?;
        let sizes = Arc::new(segment_sizes(io, folder).await?);
        sizes.keys().for_each(|&id| folder.skip_file_id(id));

        let (given, mut ends, mut listed) =
            ((manifest.clone(), sizes.clone()), BTreeMap::new(), HashSet::new());
        for recovered in self.on_all(async move |core| core.recover(&given.0, &given.1).await).await
        {
            let (core_ends, segments) = recovered?;
            ends.extend(core_ends);
            listed.extend(segments);
        }
        let unlisted = sizes.keys().filter(|id| !listed.contains(*id));
        leftovers.extend(unlisted.map(|&id| segments::path(folder.root(), id)));
        leftovers.extend(self.load_catalog(io).await?);
        leftovers.sort();
        let close = |manifest: &mut Manifest| {
            manifest.logs.iter_mut().for_each(|log| log.end = Some(ends[&log.id]));
        };
        folder.settle(io, leftovers, close).await?;

        let has_past = !manifest.logs.is_empty() || !manifest.snapshots.is_empty();
        self.on_all(async move |core| core.begin(has_past).await).await;
        self.on(0, async |core| core.replay_spools().await).await;
        self.0.is_ready.send_replace(true);
        Ok(())
    }
}

impl Collector {
    /// Returns where the journals that it read end, and the segments that checkpoints list.
    async fn recover(
        self: &Rc<Self>,
        manifest: &Manifest,
        sizes: &Sizes,
    ) -> Result<(Vec<(LogId, Mark)>, Vec<u64>), Fault> {
        let (folder, cores) = (&self.shared.folder, self.shared.settings.cores);
        let own = u64::from(seat_number(self.id(), cores));
        let may_concern = |seat: u64| seat == own || seat >> 16 != own >> 16;
        let is_ours = |name: &[u8]| owner(name, cores) == self.id();
        let ((checkpoints, journals), mut states) = (in_order(manifest), BTreeMap::new());
        for entry in checkpoints.iter().filter(|entry| may_concern(entry.space)) {
            read_states(&self.io, folder, entry, &mut states).await?;
            states.retain(|name, _| is_ours(name));
        }
        let mut listed = Vec::new();
        for state in states.into_values() {
            for segment in &state.segments {
                verify_size(folder, sizes, segment)?;
                self.shared.segment_bytes.fetch_add(segment.bytes, Ordering::Relaxed);
                listed.push(segment.id);
            }
            self.add_category(state);
        }

        let mut apply = |name: &[u8], record: Record<'_>, batch| {
            if !is_ours(name) {
                return Ok(());
            }
            let new =
                || self.add_category(CategoryState { name: name.into(), ..Default::default() });
            self.find(name).unwrap_or_else(new).state.borrow_mut().replay(record, batch)
        };
        let mut ends = Vec::new();
        for log in journals.iter().filter(|log| may_concern(log.id.number.into())) {
            let mut reader = LogReader::new(&self.io, folder, log, log.replay_from);
            while replay_batch(&mut reader, folder, log.id.epoch, &mut apply).await? {
                // On a full disk the journal, which is bounded, is kept in memory instead.
                while !self.has_memory() && self.room.write_failure.borrow().is_none() {
                    self.segments.written.notified().await;
                }
            }
            ends.push((log.id, reader.end()));
        }
        self.each_category(async |category| self.hold_unfinished_files(category)).await;
        Ok((ends, listed))
    }

    async fn begin(self: &Rc<Self>, has_past: bool) {
        self.measure_room().await;
        self.bind_all().await;
        if has_past {
            self.checkpoints.request();
        }
        self.spawn(self.clone().watch_room());
        self.spawn(self.clone().schedule_checkpoints());
        self.spawn(self.clone().rotate_idle_files());
    }
}
