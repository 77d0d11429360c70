//! Opening volumes, and whole files by name.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use roundhouse_files::{NewInode, ReadAhead, Result, Setup, Volume};
use roundhouse_formats::config::{Mount, Size, Time};
use roundhouse_formats::stored::volume::rows::kind;
use roundhouse_io::sim::Machine;
use roundhouse_io::{Fault, Io, executor};

use crate::bucket::{Fate, Faulty, Memory, PROMPT, Rule};
use crate::shared::{Line, Tables};

pub const MIB: usize = 1 << 20;
pub const SECOND: Duration = Duration::from_secs(1);

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Without a trash, which would keep what tests expect to see collected.
pub fn settings() -> Mount {
    Mount { trash: Time(Duration::ZERO), cache_size: Size(32 << 20), ..Mount::default() }
}

/// A simulated machine and its bucket.
pub struct Rig {
    pub machine: Machine,
    pub bucket: Rc<Memory>,
    pub settings: Mount,
    pub dir: PathBuf,
    pub rule: Rule,
    /// Used if the settings name a database.
    pub tables: Rc<RefCell<Tables>>,
}

impl Rig {
    pub fn new(seed: u64) -> Self {
        let rule: Rule = Rc::new(RefCell::new(Box::new(|_, _| PROMPT)));
        Self {
            machine: Machine::new(seed),
            bucket: Rc::default(),
            settings: settings(),
            dir: "/volume".into(),
            rule,
            tables: Rc::default(),
        }
    }

    /// Another folder on this machine, with this bucket and a network of its own.
    pub fn neighbour(&self, dir: &str) -> Self {
        let (machine, bucket) = (self.machine.clone(), self.bucket.clone());
        Self {
            machine,
            bucket,
            settings: self.settings.clone(),
            dir: dir.into(),
            tables: self.tables.clone(),
            ..Self::new(0)
        }
    }

    /// A new machine that has only the bucket to go by.
    pub fn restored(&self) -> Self {
        let rig = Self { bucket: Rc::new(Memory(self.bucket.0.clone())), ..Self::new(99) };
        rig.machine.block_on(rig.restore()).unwrap();
        rig
    }

    pub fn set_rule(&self, rule: impl FnMut(&str, &str) -> Fate + 'static) {
        *self.rule.borrow_mut() = Box::new(rule);
    }

    pub async fn sleep(&self, time: Duration) {
        self.machine.io().sleep(time).await;
    }

    async fn setup(&self) -> Setup {
        let io = self.machine.io();
        io.make_dir(&self.dir).await.unwrap();
        let faulty = Faulty { io: io.clone(), inner: self.bucket.clone(), rule: self.rule.clone() };
        Setup {
            objects: Some(Rc::new(faulty)),
            database: Some(Rc::new(Line(io.clone(), self.tables.clone(), self.rule.clone()))),
            ..Setup::new(&io, &self.dir, self.settings.clone())
        }
    }

    pub async fn restore(&self) -> std::result::Result<(), Fault> {
        self.setup().await.restore().await
    }

    /// Ends like a crash, unless `work` closes the volume.
    pub async fn open<T>(
        &self,
        work: impl AsyncFnOnce(&Volume) -> T,
    ) -> std::result::Result<T, Fault> {
        self.setup().await.run(async |volume| Ok(work(&volume).await)).await
    }

    /// One life of a mount, from its start to its clean end.
    pub fn run<T>(&self, work: impl AsyncFnOnce(&Volume) -> T) -> T {
        let life = self.open(async |volume| (work(volume).await, volume.close().await.unwrap()).0);
        self.machine.block_on(life).unwrap()
    }

    /// The next mount starts with an empty cache.
    pub fn wipe_cache(&self) {
        let index = self.dir.join("cache/index");
        self.machine.block_on(async { self.machine.io().remove(&index).await }).unwrap();
    }
}

/// One life of a mount on the real disk, whose bucket is a folder unless `adjust` changes that.
pub fn on_disk<T>(
    dir: &Path,
    adjust: impl FnOnce(&mut Setup),
    work: impl AsyncFnOnce(&Volume) -> T,
) -> T {
    let life = executor::run(None, async |ring| {
        let mut setup = Setup::new(&(Rc::new(ring) as Io), dir, settings());
        setup.cpus = executor::allowed_cpus().unwrap().into_iter().take(2).collect();
        adjust(&mut setup);
        setup.run(async |volume| Ok((work(&volume).await, volume.close().await?).0)).await
    });
    life.unwrap().unwrap()
}

pub trait Paths {
    async fn place<'a>(&self, path: &'a str) -> (u64, &'a [u8]);
    async fn create(&self, path: &str, mode: u32) -> Result<u64>;
    /// Makes a file, writes it and closes it.
    async fn put(&self, path: &str, bytes: &[u8]) -> u64;
    async fn bytes(&self, number: u64, offset: usize, len: usize) -> Result<Vec<u8>>;
    async fn get(&self, path: &str) -> Result<Vec<u8>>;
    async fn remove(&self, path: &str) -> Result<()>;
    async fn assert_sound(&self);
}

impl Paths for Volume {
    async fn place<'a>(&self, path: &'a str) -> (u64, &'a [u8]) {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        (self.resolve(folder.as_bytes()).await.unwrap(), name.as_bytes())
    }

    async fn create(&self, path: &str, mode: u32) -> Result<u64> {
        let (directory, name) = self.place(path).await;
        Ok(self.make(directory, Some(name), NewInode { mode, ..NewInode::default() }).await?.0)
    }

    async fn put(&self, path: &str, bytes: &[u8]) -> u64 {
        let number = self.create(path, kind::FILE | 0o644).await.unwrap();
        for (offset, part) in (0..).step_by(MIB).zip(bytes.chunks(MIB)) {
            self.write(number, offset, part).await.unwrap();
        }
        self.flush(number).await.map(|()| number).unwrap()
    }

    async fn bytes(&self, number: u64, offset: usize, len: usize) -> Result<Vec<u8>> {
        Ok(self.read(number, offset as u64, len, &ReadAhead::default()).await?.concat())
    }

    async fn get(&self, path: &str) -> Result<Vec<u8>> {
        let (number, reader, mut all) =
            (self.resolve(path.as_bytes()).await?, ReadAhead::default(), Vec::new());
        loop {
            match self.read(number, all.len() as u64, 128 << 10, &reader).await?.concat() {
                part if part.is_empty() => return Ok(all),
                part => all.extend(part),
            }
        }
    }

    async fn remove(&self, path: &str) -> Result<()> {
        let (directory, name) = self.place(path).await;
        match self.lookup(directory, name).await?.1.is_directory() {
            true => self.remove_directory(directory, name).await,
            false => self.unlink(directory, name).await,
        }
    }

    async fn assert_sound(&self) {
        assert_eq!(self.check(true).await.unwrap().problems, [""; 0]);
    }
}
