//! A backup: the newest snapshots, and the logs up to one instant. It is a data folder itself.

use std::path::Path;
use std::rc::Rc;

use roundhouse_formats::stored::manifest::Manifest;
use roundhouse_io::folder::{self, Folder, Kind, Setback};
use roundhouse_io::{Access, At, Fault, File, Io, stream};

use crate::Core;

impl Core {
    /// Copies the store as it is now into the empty folder `to`, and returns the copy's size. Runs
    /// on the first core.
    pub async fn backup(self: &Rc<Self>, to: &Path) -> Result<u64, Setback> {
        // No checkpoint, so no file is trimmed while it is being copied.
        let _exclusive = self.checkpoint_lock.lock().await;
        if self.shared.settings.durability.is_none() {
            self.checkpoint_alone().await?;
        }
        // Writes wait for one sync. Otherwise a write could be in the copy while an earlier one,
        // acknowledged by another core, is not.
        self.pause_writes(true).await;
        let cut = self.cut(false).await;
        self.pause_writes(false).await;

        let folder = &self.shared.folder;
        let mut manifest = folder.manifest().await;
        manifest.snapshots = manifest.newest_snapshots();
        for log in &mut manifest.logs {
            let end = log.end.or(cut.of(log.id)).unwrap_or(log.replay_from);
            (log.kept_from, log.end) = (log.replay_from, Some(end));
            log.trim();
            log.segments
                .iter_mut()
                .filter(|segment| segment.id == end.segment)
                .for_each(|last| last.bytes = end.offset);
        }
        manifest.logs.retain(|log| !log.segments.is_empty());
        Ok(copy_store(&self.io, folder, &manifest, to).await?)
    }
}

/// Copies the files that `manifest` lists into the empty folder `to`, and returns their size. The
/// manifest comes last, so an unfinished copy is never taken for a store.
pub async fn copy_store(
    io: &Io,
    from: &Folder,
    manifest: &Manifest,
    to: &Path,
) -> Result<u64, Fault> {
    io.make_dir(to).await.at("create", to)?;
    if io
        .list(to)
        .await
        .at("list", to)?
        .iter()
        .any(|(name, _)| !["lock", "lost+found"].contains(&name.as_str()))
    {
        return Err(Fault::Unusable(format!("{} is not empty", to.display())));
    }
    folder::make_dirs(io, to).await?;
    let mut total = 0;
    for (kind, id, bytes) in folder::listed_files(manifest) {
        let source = File::open(io, from.path(kind, id), Access::Read).await?;
        stream::copy(source, File::open(io, kind.path(to, id), Access::Create).await?, bytes)
            .await?;
        total += bytes;
    }
    for dir in [Kind::Segment.dir(to), Kind::Snapshot.dir(to)] {
        io.sync_dir(&dir).await.at("sync", &dir)?;
    }
    folder::write_manifest(io, to, manifest).await?;
    Ok(total)
}
