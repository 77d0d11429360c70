//! Ordinary files outside the data folder, which other programs read, and the time of day. Their
//! file system may hang, so every call runs on a thread that nothing else waits for.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::SystemTime;

use futures::FutureExt;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tokio::runtime::{Builder, Runtime};

use crate::Op;
use crate::executor::{allow_cpus, allowed_cpus};

/// Callers bound their calls per destination. This is far above that, so that hung ones leave room.
const THREADS_MAX: usize = 4096;
/// This much of a file's end stays in the page cache, for programs that follow it.
const CACHED_BYTES: u64 = 32 << 20;

/// Every change but a link is durable once its call ends. A folder that is missing is empty.
pub trait PlainFiles {
    fn time(&self) -> SystemTime;
    fn list(&self, dir: PathBuf) -> Op<Vec<String>>;
    /// Makes the file and its folders if need be, and returns its length.
    fn create(&self, path: PathBuf) -> Op<u64>;
    /// Gives the buffer back.
    fn append(&self, path: PathBuf, bytes: Vec<u8>) -> Op<Vec<u8>>;
    /// Takes back an append. A file that has since grown past it, or is gone, is left alone.
    fn cut(&self, path: PathBuf, appended: Range<u64>) -> Op<()>;
    fn link(&self, path: PathBuf, target: String) -> Op<()>;
    /// Differs for a file that was changed or made anew.
    fn version(&self, path: PathBuf) -> Op<String>;
    /// As much of `range` as the file has.
    fn read(&self, path: PathBuf, range: Range<u64>) -> Op<Vec<u8>>;
    fn remove(&self, path: PathBuf) -> Op<()>;
}

pub fn host_name() -> String {
    let system = nix::sys::utsname::uname().expect("Linux has this call");
    system.nodename().to_string_lossy().into()
}

pub struct Threads;

static POOL: LazyLock<Runtime> = LazyLock::new(|| {
    let cpus = allowed_cpus().expect("a process can read its own CPUs");
    Builder::new_current_thread()
        .max_blocking_threads(THREADS_MAX)
        .thread_name("files")
        .on_thread_start(move || drop(allow_cpus(&cpus)))
        .build()
        .expect("a runtime with no driver starts")
});

/// An error names the file.
fn run<T: Send + 'static>(
    action: &'static str,
    path: PathBuf,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Op<T> {
    let named = move || {
        call(&path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
        })
    };
    POOL.spawn_blocking(named).map(|done| done.expect("a panic ends the process")).boxed_local()
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    match File::open(path.parent().unwrap_or(path)).and_then(|dir| dir.sync_all()) {
        // Some network and FUSE file systems cannot sync a folder, and have no need to.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
        synced => synced,
    }
}

fn create(path: &Path) -> io::Result<u64> {
    let path = &std::path::absolute(path)?;
    let existing = unless_missing(fs::metadata(path))?.map(|found| found.len());
    if let Some(len @ 1..) = existing {
        return Ok(len);
    }
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    File::options().create(true).append(true).open(path)?;
    sync_parent(path)?;
    // A crash may have left any folder above an empty file unsynced. One that cannot be opened was
    // not made by this user.
    for dir in path.ancestors().skip(1) {
        match sync_parent(dir) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => break,
            synced => synced?,
        }
    }
    Ok(0)
}

fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::options().append(true).open(path)?;
    file.write_all(bytes)?;
    file.sync_data()?;
    if let Some(cold @ 1..) = file.stream_position()?.checked_sub(CACHED_BYTES) {
        // It is only advice.
        let _ = posix_fadvise(&file, 0, cold as i64, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }
    Ok(())
}

fn cut(path: &Path, appended: Range<u64>) -> io::Result<()> {
    let len = unless_missing(fs::metadata(path))?.map_or(0, |found| found.len());
    if (appended.start + 1..=appended.end).contains(&len) {
        let file = File::options().write(true).open(path)?;
        file.set_len(appended.start)?;
        file.sync_all()?;
    }
    Ok(())
}

/// Readers never find the link missing.
fn link(path: &Path, target: &str) -> io::Result<()> {
    if fs::read_link(path).is_ok_and(|current| current == Path::new(target)) {
        return Ok(());
    }
    let mut name = std::ffi::OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    let draft = path.with_file_name(name);
    unless_missing(fs::remove_file(&draft))?;
    std::os::unix::fs::symlink(target, &draft)?;
    fs::rename(draft, path)
}

impl PlainFiles for Threads {
    fn time(&self) -> SystemTime {
        SystemTime::now()
    }

    fn list(&self, dir: PathBuf) -> Op<Vec<String>> {
        run("list", dir, |dir| {
            let entries = unless_missing(fs::read_dir(dir))?.into_iter().flatten();
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
        })
    }

    fn create(&self, path: PathBuf) -> Op<u64> {
        run("create", path, create)
    }

    fn append(&self, path: PathBuf, bytes: Vec<u8>) -> Op<Vec<u8>> {
        run("write", path, |path| append(path, &bytes).map(|()| bytes))
    }

    fn cut(&self, path: PathBuf, appended: Range<u64>) -> Op<()> {
        run("truncate", path, |path| cut(path, appended))
    }

    fn link(&self, path: PathBuf, target: String) -> Op<()> {
        run("link", path, move |path| link(path, &target))
    }

    fn version(&self, path: PathBuf) -> Op<String> {
        run("read", path, |path| {
            let found = fs::metadata(path)?;
            Ok(format!("{} {}.{}", found.len(), found.mtime(), found.mtime_nsec()))
        })
    }

    fn read(&self, path: PathBuf, range: Range<u64>) -> Op<Vec<u8>> {
        run("read", path, move |path| {
            let (mut file, mut bytes) = (File::open(path)?, Vec::new());
            file.seek(io::SeekFrom::Start(range.start))?;
            file.take(range.end - range.start).read_to_end(&mut bytes).map(|_| bytes)
        })
    }

    fn remove(&self, path: PathBuf) -> Op<()> {
        run("remove", path, |path| {
            unless_missing(fs::remove_file(path))?;
            sync_parent(path)
        })
    }
}
