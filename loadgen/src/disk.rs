//! The scratch folder and the disk under it.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{OFlag, PosixFadviseAdvice, posix_fadvise};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use roundhouse_perf::report::median;
use tempfile::{NamedTempFile, TempDir};

use crate::interrupt;

const BLOCK_BYTES: usize = 4096;
const CHUNK_BYTES: usize = 256 << 10;

/// A new folder in `parent`, removed when it is dropped.
pub fn scratch_folder(parent: &Path) -> Result<TempDir> {
    let unusable = || format!("cannot make a scratch folder in {}", parent.display());
    ensure!(
        statfs(parent).with_context(unusable)?.filesystem_type() != TMPFS_MAGIC,
        "{} is in memory, where a sync costs nothing: name a folder on a disk with --scratch",
        parent.display()
    );
    TempDir::with_prefix_in("roundhouse-bench-", parent).with_context(unusable)
}

/// A temporary file whose writes bypass the page cache and return once they are durable.
pub struct SyncedFile {
    file: NamedTempFile,
    noise: Vec<u8>,
}

impl SyncedFile {
    pub fn create_in(folder: &Path) -> Result<Self> {
        let mut options = OpenOptions::new();
        options.write(true).create_new(true);
        options.custom_flags((OFlag::O_DIRECT | OFlag::O_DSYNC).bits());
        let file = tempfile::Builder::new()
            .make_in(folder, |path| options.open(path))
            .with_context(|| format!("cannot write directly to a file in {}", folder.display()))?;
        let mut noise = vec![0; CHUNK_BYTES + BLOCK_BYTES];
        fastrand::fill(&mut noise);
        Ok(Self { file, noise })
    }

    fn write(&self, bytes: usize, offset: usize) -> Result<()> {
        let aligned = &self.noise[self.noise.as_ptr().align_offset(BLOCK_BYTES)..];
        Ok(self.file.as_file().write_all_at(&aligned[..bytes], offset as u64)?)
    }

    /// The median time in seconds to overwrite one block durably: the least that a commit costs.
    pub fn sync_seconds(&self) -> Result<f64> {
        self.write(CHUNK_BYTES, 0)?;
        let mut samples = Vec::new();
        for offset in (0..CHUNK_BYTES).step_by(BLOCK_BYTES).cycle().take(256) {
            let start = Instant::now();
            self.write(BLOCK_BYTES, offset)?;
            samples.push(start.elapsed().as_secs_f64());
        }
        Ok(median(&samples))
    }

    /// Writes `bytes`, spread evenly over `duration`.
    pub fn write_paced(&self, bytes: u64, duration: Duration) -> Result<()> {
        let (start, chunks) = (Instant::now(), (bytes as usize).div_ceil(CHUNK_BYTES));
        for chunk in 0..chunks {
            let due = duration.mul_f64(chunk as f64 / chunks as f64);
            interrupt::sleep(due.saturating_sub(start.elapsed()))?;
            self.write(CHUNK_BYTES, chunk * CHUNK_BYTES)?;
        }
        interrupt::sleep(duration.saturating_sub(start.elapsed()))
    }
}

/// Every regular file under `folder`. A running server may remove some meanwhile.
pub fn files_under(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = walkdir::WalkDir::new(folder).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).map(walkdir::DirEntry::into_path)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum PageCache {
    /// The files are dropped from the page cache.
    Cold,
    /// The files are read into the page cache.
    Warm,
}

impl PageCache {
    /// A server that writes around the page cache and one that writes through it leave it in
    /// different states. This puts either's files in the same.
    pub fn prepare(self, folder: &Path) -> Result<()> {
        for path in files_under(folder) {
            let mut file = File::open(path)?;
            file.sync_all()?;
            match self {
                Self::Cold => posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?,
                Self::Warm => drop(std::io::copy(&mut file, &mut std::io::sink())?),
            }
        }
        Ok(())
    }
}
