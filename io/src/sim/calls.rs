//! The simulated [`Platform`]. A call takes effect when it completes, some time after it starts.

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::LocalBoxFuture;
use nix::errno::Errno;
use roundhouse_formats::stored::BLOCK_BYTES;

use super::disk::Disk;
use super::scheduler::{Event, Fate};
use super::{Machine, World};
use crate::socket::{Interest, Socket};
use crate::{Access, Blocks, FileOps, Flush, Op, Platform};

impl Machine {
    /// A call that fails may have taken effect all the same.
    fn start<T: 'static>(
        &self,
        effect: impl FnOnce(&mut Disk, &mut Rng, Fate) -> io::Result<T> + 'static,
    ) -> Op<T> {
        let (sender, receiver) = oneshot::channel();
        let call = move |disk: &mut Disk, random: &mut Rng, fate| {
            let result = (fate != Fate::Fails || random.bool()).then(|| effect(disk, random, fate));
            let result = result.filter(|_| fate != Fate::Fails);
            drop(sender.send(result.unwrap_or(Err(Errno::EIO.into()))));
        };
        let World { random, agenda, .. } = &mut *self.0.borrow_mut();
        agenda.add_soon(random, Event::Call(Box::new(call)));
        receiver.map(|result| result.expect("a call does not outlive its run")).boxed_local()
    }

    pub(super) fn start_at<T: 'static>(
        &self,
        path: &Path,
        effect: impl FnOnce(&mut Disk, &Path) -> io::Result<T> + 'static,
    ) -> Op<T> {
        let path = path.to_owned();
        self.start(move |disk, _, _| effect(disk, &path))
    }
}

impl Platform for Machine {
    fn open(&self, path: &Path, access: Access) -> Op<Rc<dyn FileOps>> {
        let opened = self.start_at(path, move |disk, path| {
            disk.open(path, access).map(|file| (file, disk.files[file].cached.len() as u64))
        });
        let machine = self.clone();
        Box::pin(async move {
            let (file, bytes) = opened.await?;
            Ok(Rc::new(OpenFile { machine, file, bytes, access }) as Rc<dyn FileOps>)
        })
    }

    fn make_dir(&self, path: &Path) -> Op<()> {
        self.start_at(path, Disk::make_dir)
    }

    fn list(&self, dir: &Path) -> Op<Vec<(String, u64)>> {
        self.start_at(dir, |disk, dir| disk.list(dir))
    }

    fn rename(&self, from: &Path, to: &Path) -> Op<()> {
        let to = to.to_owned();
        self.start_at(from, move |disk, from| disk.rename(from, &to))
    }

    fn remove(&self, path: &Path) -> Op<()> {
        self.start_at(path, Disk::remove)
    }

    fn sync_dir(&self, dir: &Path) -> Op<()> {
        let (dir, stamp) = (dir.to_owned(), self.0.borrow().disk.stamp);
        self.start(move |disk, _, fate| {
            disk.sync_dir(&dir, if fate == Fate::Completes { stamp } else { 0 })
        })
    }

    fn free_bytes(&self, dir: &Path) -> Op<u64> {
        self.start_at(dir, |disk, dir| disk.list(dir).map(|_| disk.free_bytes()))
    }

    fn sleep(&self, time: Duration) -> LocalBoxFuture<'static, ()> {
        let (alarm, rung) = oneshot::channel();
        self.0.borrow_mut().agenda.add(time, Event::Alarm(alarm));
        rung.map(drop).boxed_local()
    }

    fn ready(&self, _: Rc<Socket>, _: Interest) -> Op<()> {
        std::future::ready(Err(io::Error::other("a simulation has no sockets"))).boxed_local()
    }

    fn now(&self) -> Duration {
        self.0.borrow().agenda.now
    }

    fn wall_time(&self) -> Duration {
        Duration::from_secs(1_800_000_000) + self.now()
    }

    /// Each look at this clock moves it, so that a slice of work ends at a random point.
    fn cpu_time(&self) -> Duration {
        let World { random, cpu_time, .. } = &mut *self.0.borrow_mut();
        *cpu_time += Duration::from_micros(random.u64(..100));
        *cpu_time
    }

    fn random(&self) -> u128 {
        self.0.borrow_mut().random.u128(..)
    }
}

struct OpenFile {
    machine: Machine,
    file: usize,
    bytes: u64,
    access: Access,
}

/// How many of `wanted` bytes a transfer covers.
fn transferred(wanted: usize, random: &mut Rng) -> usize {
    let blocks = wanted / BLOCK_BYTES;
    if blocks > 1 && random.u8(..8) == 0 { random.usize(1..blocks) * BLOCK_BYTES } else { wanted }
}

fn assert_aligned(buffer: &Blocks, skip: usize, offset: u64) {
    let aligned = [buffer.len(), skip, offset as usize].iter().all(|it| it % BLOCK_BYTES == 0);
    assert!(aligned, "direct I/O refuses bytes {skip}..{} at offset {offset}", buffer.len());
}

impl FileOps for OpenFile {
    fn read(&self, mut buffer: Blocks, skip: usize, offset: u64) -> Op<(Blocks, usize)> {
        assert_aligned(&buffer, skip, offset);
        let file = self.file;
        self.machine.start(move |disk, random, _| {
            let rest = disk.files[file].cached.get(offset as usize..).unwrap_or_default();
            let count = transferred(rest.len().min(buffer.len() - skip), random);
            buffer[skip..][..count].copy_from_slice(&rest[..count]);
            Ok((buffer, count))
        })
    }

    fn write(&self, buffer: Blocks, skip: usize, offset: u64, flush: Flush) -> Op<(Blocks, usize)> {
        assert_aligned(&buffer, skip, offset);
        assert_ne!(self.access, Access::Read, "a write to a file that was opened for reading");
        let file = self.file;
        self.machine.start(move |disk, random, fate| {
            let count = transferred(buffer.len() - skip, random);
            let flush = if fate == Fate::Completes { flush } else { Flush::Later };
            if count > 0 {
                disk.write(file, offset as usize, &buffer[skip..][..count], flush)?;
            }
            Ok((buffer, count))
        })
    }

    fn sync(&self) -> Op<()> {
        let (file, stamp) = (self.file, self.machine.0.borrow().disk.stamp);
        self.machine.start(move |disk, random, fate| {
            match fate {
                Fate::Completes => disk.files[file].sync(stamp),
                // As Linux does: the data is gone, and the next sync succeeds without it.
                Fate::Fails => disk.files[file].lose_unsynced(disk.block_bytes, random),
                Fate::Orphaned => {}
            }
            Ok(())
        })
    }

    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn block_bytes(&self) -> u32 {
        self.machine.0.borrow().disk.block_bytes as u32
    }
}
