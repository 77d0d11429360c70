//! A backup of the logs: a checkpoint of every core, and the segments that it lists.

use std::path::Path;

use roundhouse_formats::stored::category::CategoryState;
use roundhouse_formats::stored::manifest::Manifest;
use roundhouse_io::folder::{self, Folder, Setback};
use roundhouse_io::{Access, At, Fault, File, Io, stream};

use crate::checkpoint::write_states;
use crate::{Logs, segments, tiers};

impl Logs {
    /// Copies all that was acknowledged before now into the new folder `to`, and returns its size.
    pub async fn backup(&self, io: &Io, to: &Path) -> Result<u64, Setback> {
        self.ready().await;
        let (_segments, packs, mut states) =
            (self.pin_segments(), self.pin_packs().await, Vec::new());
        for checkpoint in self.on_all(async |core| core.checkpoint().await).await {
            states.extend(CategoryState::decode_all(&checkpoint?.1));
        }
        let bytes = copy_segments(io, &self.0.folder, &states, to).await?;
        let pack_bytes = tiers::copy(io, &packs.shelf, to).await.map_err(Setback::into_fault)?;
        Ok(bytes + pack_bytes + write_store(io, &self.0.folder, states, to).await?)
    }
}

pub(crate) async fn make_dirs(io: &Io, root: &Path) -> Result<(), Fault> {
    let dir = segments::dir(root);
    io.make_dir(&dir).await.at("create", &dir)?;
    folder::make_dirs(io, root).await
}

pub(crate) async fn copy_segments(
    io: &Io,
    from: &Folder,
    states: &[CategoryState],
    to: &Path,
) -> Result<u64, Fault> {
    make_dirs(io, to).await?;
    let mut total = 0;
    for segment in states.iter().flat_map(|state| &state.segments) {
        let source = File::open(io, segments::path(from.root(), segment.id), Access::Read).await?;
        let copy = File::open(io, segments::path(to, segment.id), Access::Create).await?;
        stream::copy(source, copy, segment.bytes).await?;
        total += segment.bytes;
    }
    Ok(total)
}

/// Makes `to`, which has the segments of `states`, a store with no journal. The manifest comes
/// last, so an unfinished copy is never taken for one.
pub(crate) async fn write_store(
    io: &Io,
    from: &Folder,
    states: Vec<CategoryState>,
    to: &Path,
) -> Result<u64, Fault> {
    let dir = segments::dir(to);
    io.sync_dir(&dir).await.at("sync", &dir)?;
    let (store, instance, epoch) = (from.store, from.instance, from.epoch());
    let manifest =
        Manifest { store, instance, epoch, next_file: from.new_file_id(), ..Manifest::default() };
    let (count, mut frames) = (states.len() as u64, Vec::new());
    states.into_iter().for_each(|state| without_journal(state).append(&mut frames));
    let copy = Folder::new(to, manifest.clone());
    let entry = write_states(io, &copy, 0, &(count, frames)).await?;
    let manifest = Manifest {
        epoch: copy.epoch(),
        next_file: copy.new_file_id(),
        snapshots: vec![entry],
        ..manifest
    };
    folder::write_manifest(io, to, &manifest).await?;
    Ok(entry.bytes)
}

/// Takes out all that refers to messages past the stored ones, or to a write that was under way.
fn without_journal(mut state: CategoryState) -> CategoryState {
    let end = state.stored;
    for cursor in &mut state.standing.cursors {
        (cursor.position, cursor.intent) = (cursor.position.min(end), None);
    }
    state.standing.kept.iter_mut().for_each(|kept| kept.start = kept.start.min(end.offset));
    state.producers.retain(|producer| producer.end <= end.offset);
    state.consumers.iter_mut().for_each(|(_, offset)| *offset = end.offset.min(*offset));
    state
}
