//! The real [`Platform`]: transfers and syncs go through the ring, and calls that only name files
//! through glommio's blocking pool.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use futures::{FutureExt, TryFutureExt};
use io_uring::{opcode, squeue, types};
use nix::libc;
use nix::time::{ClockId, clock_gettime};
use roundhouse_formats::stored::BLOCK_BYTES;

use super::Ring;
use crate::socket::{Interest, Socket};
use crate::{Access, Blocks, FileOps, Flush, Op, Platform};

/// Some file systems report their record size, which would waste most of a small batch.
const BLOCK_BYTES_MAX: u64 = 64 << 10;

const FREED_BYTES_MAX: u64 = 2 << 20;
const FREEING_PAUSE: Duration = Duration::from_micros(500);

fn blocking<T: Send + 'static>(
    ring: &Ring,
    path: &Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> Op<T> {
    ring.executor_has_work.set(true);
    let path = path.to_owned();
    glommio::executor().spawn_blocking_send(move || call(&path)).boxed_local()
}

fn open(path: &Path, access: Access) -> io::Result<(fs::File, fs::Metadata)> {
    let mut options = fs::File::options();
    options.read(true).write(access != Access::Read).mode(0o600);
    options.create(access == Access::Create).truncate(access == Access::Create);
    let direct = if access == Access::OverwriteCached { 0 } else { libc::O_DIRECT };
    let file = match options.clone().custom_flags(direct).open(path) {
        // No direct I/O on this file system. Durability never rested on it.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => options.open(path)?,
        opened => opened?,
    };
    let metadata = file.metadata()?;
    Ok((file, metadata))
}

/// Returns a large file that has no name left, still open, and its size.
fn unlink(path: &Path) -> io::Result<Option<(Arc<fs::File>, u64)>> {
    let file = fs::File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(path);
    fs::remove_file(path)?;
    let Ok(file) = file else { return Ok(None) };
    let found = file.metadata()?;
    Ok((found.nlink() == 0 && found.len() > FREED_BYTES_MAX).then(|| (Arc::new(file), found.len())))
}

fn list(dir: &Path) -> io::Result<Vec<(String, u64)>> {
    let describe = |entry: fs::DirEntry| {
        Ok((entry.file_name().to_string_lossy().into(), entry.metadata()?.len()))
    };
    let mut names =
        fs::read_dir(dir)?.map(|entry| describe(entry?)).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names)
}

impl Platform for Rc<Ring> {
    fn open(&self, path: &Path, access: Access) -> Op<Rc<dyn FileOps>> {
        let ring = self.clone();
        blocking(self, path, move |path| open(path, access))
            .map_ok(|(file, metadata)| {
                Rc::new(RingFile { ring, file: Rc::new(file), metadata }) as Rc<dyn FileOps>
            })
            .boxed_local()
    }

    fn make_dir(&self, path: &Path) -> Op<()> {
        blocking(self, path, |path| fs::DirBuilder::new().recursive(true).mode(0o700).create(path))
    }

    fn list(&self, dir: &Path) -> Op<Vec<(String, u64)>> {
        blocking(self, dir, list)
    }

    fn rename(&self, from: &Path, to: &Path) -> Op<()> {
        let to = to.to_owned();
        blocking(self, from, |from| fs::rename(from, to))
    }

    fn remove(&self, path: &Path) -> Op<()> {
        let (ring, path) = (self.clone(), path.to_owned());
        let unlinked = blocking(self, &path, unlink);
        async move {
            // Freeing a large file at once can keep the device from commits for milliseconds.
            let Some((file, mut bytes)) = unlinked.await? else { return Ok(()) };
            while bytes > 0 {
                bytes = bytes.saturating_sub(FREED_BYTES_MAX);
                let file = file.clone();
                blocking(&ring, &path, move |_| file.set_len(bytes)).await?;
                ring.sleep(FREEING_PAUSE).await;
            }
            Ok(())
        }
        .boxed_local()
    }

    fn sync_dir(&self, dir: &Path) -> Op<()> {
        blocking(self, dir, |dir| fs::File::open(dir)?.sync_all())
    }

    fn free_bytes(&self, dir: &Path) -> Op<u64> {
        blocking(self, dir, |dir| {
            Ok(nix::sys::statvfs::statvfs(dir)
                .map(|disk| disk.blocks_available() * disk.fragment_size())?)
        })
    }

    fn sleep(&self, time: Duration) -> LocalBoxFuture<'static, ()> {
        let time = Box::new(types::Timespec::from(time));
        // SAFETY: the entry points into the box, which the ring holds.
        unsafe { self.start(opcode::Timeout::new(&raw const *time).build(), time) }
            .map(drop)
            .boxed_local()
    }

    fn ready(&self, socket: Rc<Socket>, interest: Interest) -> Op<()> {
        super::readiness::ready(self.clone(), socket, interest).boxed_local()
    }

    fn now(&self) -> Duration {
        clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has this clock").into()
    }

    fn wall_time(&self) -> Duration {
        clock_gettime(ClockId::CLOCK_REALTIME).expect("Linux has this clock").into()
    }

    fn cpu_time(&self) -> Duration {
        clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("Linux has this clock").into()
    }

    fn random(&self) -> u128 {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).expect("the kernel supplies random bytes");
        u128::from_le_bytes(bytes)
    }
}

struct RingFile {
    ring: Rc<Ring>,
    file: Rc<fs::File>,
    metadata: fs::Metadata,
}

impl RingFile {
    fn transfer(
        &self,
        mut buffer: Blocks,
        skip: usize,
        entry: impl FnOnce(types::Fd, *mut u8, u32) -> squeue::Entry,
    ) -> Op<(Blocks, usize)> {
        let part = &mut buffer[skip..];
        let entry = entry(
            types::Fd(self.file.as_raw_fd()),
            part.as_mut_ptr(),
            part.len().min(1 << 30) as u32,
        );
        // SAFETY: the entry names the buffer's heap memory and the file, which the ring holds.
        let transfer = unsafe { self.ring.start(entry, (buffer, self.file.clone())) };
        transfer.map_ok(|((buffer, _), count)| (buffer, count)).boxed_local()
    }
}

impl FileOps for RingFile {
    fn read(&self, buffer: Blocks, skip: usize, offset: u64) -> Op<(Blocks, usize)> {
        self.transfer(buffer, skip, |file, bytes, len| {
            opcode::Read::new(file, bytes, len).offset(offset).build()
        })
    }

    fn write(&self, buffer: Blocks, skip: usize, offset: u64, flush: Flush) -> Op<(Blocks, usize)> {
        let entry =
            |file, bytes: *mut u8, len| opcode::Write::new(file, bytes, len).offset(offset).build();
        if flush == Flush::Later {
            return self.transfer(buffer, skip, entry);
        }
        // RWF_DSYNC would save a step, but it finishes on a kernel thread of the CPU that took the
        // interrupt, and waits a whole scheduler tick if some program is busy there.
        self.ring.make_room(2);
        let write = self.transfer(buffer, skip, |file, bytes, len| {
            entry(file, bytes, len).flags(squeue::Flags::IO_LINK)
        });
        let sync = self.sync();
        async move {
            let (buffer, count) = write.await?;
            // A short write cancels its sync, and the sync of its remainder covers both.
            if skip + count == buffer.len() {
                sync.await?;
            }
            Ok((buffer, count))
        }
        .boxed_local()
    }

    fn sync(&self) -> Op<()> {
        let entry = opcode::Fsync::new(types::Fd(self.file.as_raw_fd()))
            .flags(types::FsyncFlags::DATASYNC)
            .build();
        if Rc::strong_count(&self.ring.syncs) == 1 {
            self.ring.syncs.note_progress();
        }
        // SAFETY: the entry names only the file, which the ring holds.
        let sync = unsafe { self.ring.start(entry, (self.file.clone(), self.ring.syncs.clone())) };
        sync.map_ok(|((_, syncs), _)| syncs.note_progress()).boxed_local()
    }

    fn bytes(&self) -> u64 {
        self.metadata.len()
    }

    fn block_bytes(&self) -> u32 {
        self.metadata.blksize().next_power_of_two().clamp(BLOCK_BYTES as u64, BLOCK_BYTES_MAX)
            as u32
    }
}
