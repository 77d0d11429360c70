//! Metadata in a space on this core. Its log also holds data that is not uploaded yet, so that one
//! sync makes a closed file durable.

mod contents;
mod image;
mod session;

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use roundhouse_formats::stored::manifest::LogEntry;
use roundhouse_formats::stored::volume::VolumeId;
use roundhouse_formats::stored::volume::journal::{Record, Remembered, Version};
use roundhouse_formats::stored::volume::rows;
use roundhouse_io::folder::{Folder, Setback};
use roundhouse_io::log::{Durability, Log, NoRoom};
use roundhouse_io::{Fault, Io};

pub use self::contents::{Contents, META, Recovered, Staged, has_metadata, install, recover};
pub use self::image::{Image, ImageLoader};
use crate::rows::Rows;
use crate::tasks::{Signal, Tasks};
use crate::{Errno, Result};

const FIRST_SEGMENT_BYTES: u64 = 256 << 10;
/// How long a change that no one waits for stays unwritten.
const LAZY_TIME: Duration = Duration::from_millis(10);
/// Beyond this, the bucket gets a whole image instead.
const UNSHIPPED_BYTES_MAX: usize = 32 << 20;
const CHECKPOINT_LOG_BYTES: u64 = 256 << 20;
const CHECKPOINT_ROWS: u64 = 200_000;

pub struct Local {
    io: Io,
    pub folder: Arc<Folder>,
    pub volume: VolumeId,
    pub rows: Rows,
    version: Cell<Version>,
    /// The epoch that commits are made in. Without one there are none.
    epoch: Cell<Option<u64>>,
    remembered: RefCell<Remembered>,
    log: RefCell<Log>,
    /// The log position that someone waits for.
    wanted: Cell<u64>,
    appended: Signal,
    progressed: Signal,
    /// The commits since the last shipment, unless some are missing.
    unshipped: RefCell<Option<Vec<u8>>>,
    /// The rows changed since the image, and the log's bytes: those of earlier runs, less this
    /// run's that the image covers.
    replay_rows: Cell<u64>,
    replay_bytes: Cell<i64>,
}

impl Local {
    /// Read-only until it is told to [`write_as`](Self::write_as). Also returns the staged data.
    pub async fn new(
        io: &Io,
        Recovered { contents, folder, log_ends, leftovers }: Recovered,
    ) -> std::result::Result<(Rc<Self>, Contents), Fault> {
        let mut replay_bytes = 0;
        let close_logs = |manifest: &mut roundhouse_formats::stored::manifest::Manifest| {
            manifest.logs.iter_mut().zip(log_ends).for_each(|(log, end)| log.end = Some(end));
            replay_bytes = manifest.logs.iter().map(LogEntry::replay_bytes).sum();
        };
        folder.settle(io, leftovers, close_logs).await?;
        let folder = Arc::new(folder);
        let log = Log::new(io.clone(), folder.clone(), 0, Durability::Synced, FIRST_SEGMENT_BYTES);
        let local = Self {
            io: io.clone(),
            folder,
            volume: contents.volume,
            rows: contents.rows.clone(),
            version: Cell::new(contents.version),
            epoch: Cell::new(None),
            remembered: contents.remembered.clone().into(),
            log: RefCell::new(log),
            wanted: Cell::new(0),
            appended: Signal::default(),
            progressed: Signal::default(),
            unshipped: RefCell::new(None),
            // Each run leaves a segment, however little it wrote.
            replay_rows: Cell::new(if replay_bytes > 0 { CHECKPOINT_ROWS } else { 0 }),
            replay_bytes: Cell::new(replay_bytes as i64),
        };
        Ok((Rc::new(local), contents))
    }

    /// Starts to take commits. `shipped` is what the bucket has.
    pub async fn write_as(
        self: &Rc<Self>,
        tasks: &Tasks,
        epoch: u64,
        shipped: Version,
        settings: Remembered,
    ) -> Result<()> {
        self.epoch.set(Some(epoch));
        self.unshipped.replace((shipped == self.version()).then(Vec::new));
        tasks.spawn_vital(self.clone().drive_log());
        tasks.spawn(self.clone().write_lazily());
        let record = Record::Settings(&rows::encode(&settings));
        self.room(record.bytes_max()).await?;
        self.append(&record);
        self.remembered.replace(settings);
        Ok(())
    }

    pub fn stop_writing(&self) {
        self.epoch.set(None);
    }

    pub fn epoch(&self) -> Result<u64> {
        self.epoch.get().ok_or(Errno::EROFS)
    }

    pub fn version(&self) -> Version {
        self.version.get()
    }

    async fn drive_log(self: Rc<Self>) -> std::result::Result<(), Fault> {
        poll_fn(|context| {
            self.appended.subscribe(context.waker());
            let mut log = self.log.borrow_mut();
            let is_wanted = self.wanted.get() >= log.open_position();
            if if is_wanted { log.flush(context) } else { log.poll(context) }? {
                self.progressed.notify();
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    async fn write_lazily(self: Rc<Self>) {
        loop {
            self.appended.when(|| self.position() > self.wanted.get()).await;
            self.io.sleep(LAZY_TIME).await;
            self.durable().await;
        }
    }

    fn position(&self) -> u64 {
        self.log.borrow().last_position()
    }

    /// Waits until all that was appended before the call is synced.
    pub fn durable(&self) -> impl Future<Output = ()> {
        let position = self.position();
        if self.wanted.replace(position) < position {
            self.appended.notify();
        }
        self.progressed.when(move || self.log.borrow().committed().covers(position))
    }

    /// Waits until `bytes` can be appended, which must happen before the next `await`.
    pub async fn room(&self, bytes: usize) -> Result<()> {
        self.epoch()?;
        let reserve = || {
            let reserved = self.log.borrow_mut().reserve(bytes);
            self.appended.notify();
            match reserved {
                Ok(()) => Some(Ok(())),
                Err(NoRoom::Busy) => None,
                Err(NoRoom::Full(_)) => Some(Err(Errno::ENOSPC)),
            }
        };
        self.progressed.until(reserve).await
    }

    pub fn append(&self, record: &Record<'_>) {
        self.log.borrow_mut().append(record.bytes_max(), |out| record.encode(out));
    }

    pub fn unshipped_bytes(&self) -> usize {
        self.unshipped.borrow().as_ref().map_or(UNSHIPPED_BYTES_MAX, Vec::len)
    }

    /// The commits since the last call, if they were all kept.
    pub fn take_unshipped(&self) -> Option<Vec<u8>> {
        self.unshipped.replace(Some(Vec::new()))
    }

    /// The rows alone, for the bucket.
    pub fn bare_image(&self) -> Image {
        Image::new(&self.rows, self.volume, self.version(), Vec::new())
    }

    /// All that a folder needs, given the frames of the staged data.
    pub fn image(&self, mut staged: Vec<Vec<u8>>) -> Image {
        staged.push(Record::Settings(&rows::encode(&*self.remembered.borrow())).frame());
        Image::new(&self.rows, self.volume, self.version(), staged)
    }

    /// Whether the log has grown so that a start would spend more on it than on the image.
    /// `eagerness` divides what that takes.
    pub fn wants_checkpoint(&self, eagerness: u64) -> bool {
        let bytes = self.replay_bytes.get() + self.log.borrow().written_bytes() as i64;
        bytes as u64 * eagerness >= CHECKPOINT_LOG_BYTES.max(64 * self.rows.count())
            || self.replay_rows.get() * eagerness >= CHECKPOINT_ROWS.max(self.rows.count() / 4)
    }

    /// Saves an image and trims the log. Only one may run at a time.
    pub async fn checkpoint(&self, staged: Vec<Vec<u8>>) -> std::result::Result<(), Setback> {
        let (id, mark, written) = {
            let log = self.log.borrow();
            (log.id(), log.durable_end(), log.written_bytes())
        };
        let Some(mark) = mark else { return Ok(()) };
        let (image, rows, file) =
            (self.image(staged), self.replay_rows.get(), self.folder.new_file_id());
        self.durable().await;
        let saved = contents::save_image(&self.io, &self.folder, file, image).await;
        if saved.is_err() {
            self.folder.discard(&self.io, roundhouse_io::folder::Kind::Snapshot, file).await;
        }
        let entry = saved?;
        let updated = self.folder.update(&self.io, |manifest| {
            manifest.snapshots = vec![entry];
            for log in &mut manifest.logs {
                let from = if log.id == id { mark } else { log.end.expect("recovery closed it") };
                (log.kept_from, log.replay_from) = (from, from);
            }
        });
        updated.await?;
        self.replay_rows.update(|since| since - rows);
        self.replay_bytes.set(-(written as i64));
        Ok(())
    }

    /// Leaves the log so that damage to its last batch cannot pass for a torn write.
    pub async fn seal(&self) {
        self.durable().await;
        let seal = || {
            let is_sealed = self.log.borrow_mut().seal();
            self.appended.notify();
            is_sealed
        };
        self.progressed.when(seal).await;
        self.folder.drop_spares(&self.io).await;
    }
}
