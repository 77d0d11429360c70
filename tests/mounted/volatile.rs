//! A drive with a volatile write cache, served as one file through FUSE. A loop device turns the
//! flushes of the file system above it into `fsync` calls on that file.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use fuser::*;
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::support::server::{Server, scratch};

const SECTOR_BYTES: usize = 512;
const IMAGE: INodeNo = INodeNo(2);

struct Cache {
    /// What a power cut leaves.
    platter: File,
    /// Sectors by offset.
    unflushed: HashMap<u64, Vec<u8>>,
    powered: bool,
}

impl Cache {
    fn write_back(&mut self, mut survives: impl FnMut() -> bool) {
        for (&offset, sector) in self.unflushed.iter().filter(|_| survives()) {
            self.platter.write_all_at(sector, offset).unwrap();
        }
    }
}

pub struct VolatileDrive {
    cache: Arc<Mutex<Cache>>,
    _session: BackgroundSession,
    point: TempDir,
}

impl VolatileDrive {
    pub fn new(platter: &Path) -> Self {
        let platter = File::options().read(true).write(true).open(platter).unwrap();
        let bytes = platter.metadata().unwrap().len();
        let cache =
            Arc::new(Mutex::new(Cache { platter, unflushed: HashMap::new(), powered: true }));
        let (point, served) = (scratch(), Served { cache: cache.clone(), bytes });
        Self {
            cache,
            _session: spawn_mount(served, point.path(), &Config::default()).unwrap(),
            point,
        }
    }

    pub fn image(&self) -> PathBuf {
        self.point.path().join("image")
    }

    /// Each unflushed sector reaches the platter with a chance of `survival`. The drive stalls until
    /// `server` is killed, and then only pretends to flush, which lets its file system be unmounted.
    pub fn cut_power(&self, survival: f32, random: &mut fastrand::Rng, server: Server) {
        let mut cache = self.cache.lock().unwrap();
        cache.write_back(|| random.f32() < survival);
        cache.powered = false;
        // Replies that do not wait for the drive get their chance to leave.
        std::thread::sleep(Duration::from_millis(20));
        server.signal(Signal::SIGKILL);
        drop(cache);
        server.kill();
    }
}

struct Served {
    cache: Arc<Mutex<Cache>>,
    bytes: u64,
}

impl Served {
    fn attributes(&self, ino: INodeNo) -> FileAttr {
        FileAttr {
            ino,
            size: self.bytes,
            blocks: self.bytes / SECTOR_BYTES as u64,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if ino == IMAGE { FileType::RegularFile } else { FileType::Directory },
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }
}

const ATTRIBUTES_LAST: Duration = Duration::from_secs(3600);

impl Filesystem for Served {
    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&ATTRIBUTES_LAST, &self.attributes(IMAGE), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&ATTRIBUTES_LAST, &self.attributes(ino));
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let cache = self.cache.lock().unwrap();
        let mut bytes = vec![0; self.bytes.saturating_sub(offset).min(size.into()) as usize];
        cache.platter.read_exact_at(&mut bytes, offset).unwrap();
        for (at, sector) in (offset..).step_by(SECTOR_BYTES).zip(bytes.chunks_mut(SECTOR_BYTES)) {
            if let Some(newer) = cache.unflushed.get(&at) {
                sector.copy_from_slice(newer);
            }
        }
        reply.data(&bytes);
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        assert_eq!((offset as usize | bytes.len()) % SECTOR_BYTES, 0);
        let sectors =
            (offset..).step_by(SECTOR_BYTES).zip(bytes.chunks(SECTOR_BYTES).map(Vec::from));
        self.cache.lock().unwrap().unflushed.extend(sectors);
        reply.written(bytes.len() as u32);
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let mut cache = self.cache.lock().unwrap();
        if cache.powered {
            cache.write_back(|| true);
            cache.unflushed.clear();
        }
        reply.ok();
    }
}
