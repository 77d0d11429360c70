//! The disk, the clock and randomness as one core sees them. The ring implements this, and so does
//! the simulator, so that both run the same storage code.

use std::future::poll_fn;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures::future::LocalBoxFuture;

use crate::socket::{Interest, Socket};
use crate::{At, Blocks, Fault};

pub type Io = Rc<dyn Platform>;

/// An operation that has been started. Dropping it does not stop it.
pub type Op<T> = LocalBoxFuture<'static, io::Result<T>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Makes the file, or empties it.
    Create,
    Overwrite,
    /// As `Overwrite`, but through the page cache, which outlives the process.
    OverwriteCached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flush {
    /// These bytes are durable once the write completes.
    Now,
    /// They are durable only after a sync.
    Later,
}

/// Names that are made, renamed or removed are durable only after `sync_dir` on their folder.
pub trait Platform {
    fn open(&self, path: &Path, access: Access) -> Op<Rc<dyn FileOps>>;
    /// Makes a folder and its missing parents; an existing one is no error.
    fn make_dir(&self, path: &Path) -> Op<()>;
    /// The names in a folder and their sizes, sorted.
    fn list(&self, dir: &Path) -> Op<Vec<(String, u64)>>;
    fn rename(&self, from: &Path, to: &Path) -> Op<()>;
    fn remove(&self, path: &Path) -> Op<()>;
    fn sync_dir(&self, dir: &Path) -> Op<()>;
    fn free_bytes(&self, dir: &Path) -> Op<u64>;
    fn sleep(&self, time: Duration) -> LocalBoxFuture<'static, ()>;
    /// Waits until a socket is ready or has failed. This one operation stops when it is dropped.
    fn ready(&self, socket: Rc<Socket>, interest: Interest) -> Op<()>;
    /// The time since some fixed moment. It never goes back.
    fn now(&self) -> Duration;
    /// The time since 1970 began in UTC.
    fn wall_time(&self) -> Duration;
    /// The CPU time that this thread has used.
    fn cpu_time(&self) -> Duration;
    /// Unpredictable, except in a simulation.
    fn random(&self) -> u128;
}

/// Offsets and lengths are multiples of the block size. A transfer may be short: it covers some
/// of `buffer[skip..]`, starting at `offset` in the file, and returns how many bytes that was.
pub trait FileOps {
    fn read(&self, buffer: Blocks, skip: usize, offset: u64) -> Op<(Blocks, usize)>;
    fn write(&self, buffer: Blocks, skip: usize, offset: u64, flush: Flush) -> Op<(Blocks, usize)>;
    /// Makes the writes that have completed, and the file's size, durable.
    fn sync(&self) -> Op<()>;
    /// The size when the file was opened.
    fn bytes(&self) -> u64;
    /// The unit that the device writes without touching its neighbours.
    fn block_bytes(&self) -> u32;
}

/// An open file whose transfers are whole and whose errors name it.
#[derive(Clone)]
pub struct File {
    ops: Rc<dyn FileOps>,
    path: Rc<PathBuf>,
}

impl File {
    pub async fn open(io: &Io, path: PathBuf, access: Access) -> Result<Self, Fault> {
        Ok(Self { ops: io.open(&path, access).await.at("open", &path)?, path: Rc::new(path) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> u64 {
        self.ops.bytes()
    }

    pub fn block_bytes(&self) -> u32 {
        self.ops.block_bytes()
    }

    /// Fills `buffer`, or as much of it as the file has left. The read starts at once.
    pub fn read(
        &self,
        buffer: Blocks,
        offset: u64,
    ) -> impl Future<Output = Result<Blocks, Fault>> + use<> {
        let wanted = (buffer.len() as u64).min(self.bytes().saturating_sub(offset)) as usize;
        self.read_first(wanted, buffer, offset)
    }

    /// Fills `buffer`, also from what was written after the file was opened.
    pub fn read_exact(
        &self,
        buffer: Blocks,
        offset: u64,
    ) -> impl Future<Output = Result<Blocks, Fault>> + use<> {
        self.read_first(buffer.len(), buffer, offset)
    }

    fn read_first(
        &self,
        wanted: usize,
        buffer: Blocks,
        offset: u64,
    ) -> impl Future<Output = Result<Blocks, Fault>> + use<> {
        let (file, mut read) = (self.clone(), self.ops.read(buffer, 0, offset));
        async move {
            let mut done = 0;
            loop {
                let (mut buffer, count) = read.await.at("read", &file.path)?;
                done += count;
                if done >= wanted {
                    buffer.resize(wanted);
                    return Ok(buffer);
                }
                if count == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into()).at("read", &file.path);
                }
                read = file.ops.read(buffer, done, offset + done as u64);
            }
        }
    }

    /// Writes all of `buffer`. The write starts at once.
    pub fn write(
        &self,
        buffer: Blocks,
        offset: u64,
        flush: Flush,
    ) -> impl Future<Output = Result<Blocks, Fault>> + use<> {
        let (file, mut write) = (self.clone(), self.ops.write(buffer, 0, offset, flush));
        async move {
            let mut done = 0;
            loop {
                let (buffer, count) = write.await.at("write", &file.path)?;
                done += count;
                if done == buffer.len() {
                    return Ok(buffer);
                }
                if count == 0 {
                    return Err(io::ErrorKind::WriteZero.into()).at("write", &file.path);
                }
                write = file.ops.write(buffer, done, offset + done as u64, flush);
            }
        }
    }

    pub async fn sync(&self) -> Result<(), Fault> {
        self.ops.sync().await.at("sync", &self.path)
    }
}

/// Lets the core take a turn at its sockets and mailbox before this task goes on.
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
