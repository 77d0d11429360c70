//! The simulated [`PlainFiles`]. A call takes several steps, so a power cut can fall between them.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use futures::FutureExt;

use super::Machine;
use super::file::Contents;
use crate::plain::PlainFiles;
use crate::{Access, Op, Platform};

/// A simulation starts at noon, UTC, on 9 March 2010.
const START: Duration = Duration::from_secs(1_268_136_000);

fn unless_missing<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        other => other,
    }
}

impl Machine {
    /// Changes a file in one step, and syncs it in the next.
    fn change(
        &self,
        path: PathBuf,
        more_bytes: usize,
        edit: impl FnOnce(&mut Contents, u64) + 'static,
    ) -> Op<()> {
        let changed = self.start_at(&path, move |disk, path| {
            let file = disk.open(path, Access::Read)?;
            let room = disk.need_room(more_bytes);
            disk.stamp += 1;
            room.map(|()| edit(&mut disk.files[file], disk.stamp))
        });
        let machine = self.clone();
        Box::pin(async move {
            changed.await?;
            machine.open(&path, Access::Overwrite).await?.sync().await
        })
    }

    async fn sync_folders_above(&self, path: &Path) -> io::Result<()> {
        for dir in path.ancestors().skip(1) {
            self.sync_dir(dir).await?;
        }
        Ok(())
    }
}

impl PlainFiles for Machine {
    fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + START + self.now() + self.0.borrow().skipped
    }

    fn list(&self, dir: PathBuf) -> Op<Vec<String>> {
        let names = |files: Vec<_>| files.into_iter().map(|(name, _)| name).collect();
        Platform::list(self, &dir)
            .map(move |listed| unless_missing(listed.map(names)))
            .boxed_local()
    }

    fn create(&self, path: PathBuf) -> Op<u64> {
        let created = self.start_at(&path, |disk, path| {
            disk.make_dir(path.parent().unwrap_or(path))?;
            let file =
                disk.open(path, Access::Read).or_else(|_| disk.open(path, Access::Create))?;
            Ok(disk.files[file].cached.len() as u64)
        });
        let machine = self.clone();
        Box::pin(async move {
            match created.await? {
                0 => machine.sync_folders_above(&path).await.map(|()| 0),
                len => Ok(len),
            }
        })
    }

    fn append(&self, path: PathBuf, bytes: Vec<u8>) -> Op<Vec<u8>> {
        let appended = self.change(path, bytes.len(), move |file, stamp| file.append(stamp, bytes));
        appended.map(|appended| appended.map(|()| Vec::new())).boxed_local()
    }

    fn cut(&self, path: PathBuf, appended: Range<u64>) -> Op<()> {
        let cut = self.change(path, 0, move |file, stamp| {
            if (appended.start + 1..=appended.end).contains(&(file.cached.len() as u64)) {
                file.cut(stamp, appended.start as usize);
            }
        });
        cut.map(unless_missing).boxed_local()
    }

    /// The link is a file that holds its target's name.
    fn link(&self, path: PathBuf, target: String) -> Op<()> {
        self.start_at(&path, |disk, path| {
            let file = disk.open(path, Access::Create)?;
            disk.files[file].append(disk.stamp, target.into());
            Ok(())
        })
    }

    fn version(&self, path: PathBuf) -> Op<String> {
        self.start_at(&path, |disk, path| Ok(disk.open(path, Access::Read)?.to_string()))
    }

    fn read(&self, path: PathBuf, range: Range<u64>) -> Op<Vec<u8>> {
        self.start_at(&path, move |disk, path| {
            let file = disk.open(path, Access::Read)?;
            let bytes = disk.files[file].cached.iter().take(range.end as usize);
            Ok(bytes.skip(range.start as usize).copied().collect())
        })
    }

    fn remove(&self, path: PathBuf) -> Op<()> {
        let machine = self.clone();
        Box::pin(async move {
            unless_missing(Platform::remove(&machine, &path).await)?;
            machine.sync_folders_above(&path).await
        })
    }
}
