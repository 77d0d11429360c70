//! A backup: the newest snapshots, and the logs up to one instant. It is a data folder itself.

use std::path::Path;
use std::rc::Rc;

use roundhouse_io::folder::Setback;

use crate::Core;

impl Core {
    /// Copies the store as it is now into `to`, and returns the copy's size. Runs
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
        let (mut manifest, mirrors) =
            folder.manifest_with(|| folder.retention.mirrors().clone()).await;
        manifest.snapshots = manifest.newest_snapshots();
        manifest.cut_logs(|log| mirrors.get(&log).map_or(cut.of(log), |mirror| mirror.synced));
        Ok(folder.copy(&self.io, &manifest, to).await?)
    }
}
