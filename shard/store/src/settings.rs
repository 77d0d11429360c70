//! What all cores share: the settings, the data folder and a few counters.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use roundhouse_cores::Address;
use roundhouse_io::folder::Folder;
use roundhouse_io::log::Durability;
use roundhouse_io::{Fault, Io};
use roundhouse_spaces::{Limits, Memory};

use crate::Role;
use crate::core::Message;

#[derive(Clone, Debug)]
pub struct Settings {
    pub data: PathBuf,
    pub cores: usize,
    /// `None` keeps no log: only snapshots survive a restart.
    pub durability: Option<Durability>,
    pub memory_bytes: usize,
    pub tuple_bytes_max: usize,
    /// A snapshot starts once this much log, and as much as the last snapshot held, is written.
    pub snapshot_log_bytes: u64,
    pub snapshot_interval: Option<Duration>,
    /// The size of a log's first segment. Later ones are larger.
    pub first_segment_bytes: u64,
}

impl Settings {
    pub const FIRST_SEGMENT_BYTES: u64 = 256 << 10;
}

pub struct Shared {
    pub settings: Settings,
    pub folder: Arc<Folder>,
    pub role: Arc<Role>,
    pub(crate) limits: Limits,
    /// The newest schema version, which may not have reached every core yet.
    pub(crate) schema_version: AtomicU32,
    /// How much more log may be written before a snapshot is due.
    pub(crate) log_allowance: AtomicU64,
    /// What recovery is doing, until it is over.
    pub(crate) progress: Mutex<Option<String>>,
}

/// One core's share of a store, to be moved to that core's thread.
pub struct Seat {
    pub(crate) shared: Arc<Shared>,
    pub(crate) address: Address<Message>,
}

impl Shared {
    /// Opens the store in the data folder, or makes one. The caller holds the folder's lock.
    pub async fn open(io: &Io, settings: Settings) -> Result<Arc<Self>, Fault> {
        let folder = match Folder::open(io, &settings.data).await? {
            Some(folder) => folder,
            None => Folder::create(io, &settings.data).await?,
        };
        Ok(Self::new(folder, settings))
    }

    pub fn new(folder: Folder, settings: Settings) -> Arc<Self> {
        let memory = Arc::new(Memory::new(settings.memory_bytes));
        Arc::new(Self {
            limits: Limits {
                memory,
                tuple_bytes_max: settings.tuple_bytes_max,
                hash_seed: folder.store as u64,
                clock: Arc::default(),
            },
            settings,
            folder: Arc::new(folder),
            role: Arc::default(),
            schema_version: AtomicU32::new(0),
            log_allowance: AtomicU64::new(u64::MAX),
            progress: Mutex::new(Some("starting".into())),
        })
    }

    pub fn memory(&self) -> &Memory {
        &self.limits.memory
    }

    /// The time at the start of the latest turn, in milliseconds since 1970.
    #[inline]
    pub fn now_ms(&self) -> u64 {
        self.limits.clock.now_ms()
    }

    /// A seat for each core. Call it once.
    pub fn seats(self: &Arc<Self>) -> Vec<Seat> {
        Address::for_cores(self.settings.cores)
            .into_iter()
            .map(|address| Seat { shared: self.clone(), address })
            .collect()
    }

    /// What recovery is doing, or `None` once the store is ready.
    pub fn progress(&self) -> Option<String> {
        self.progress.lock().expect("no panic under this lock").clone()
    }

    pub fn set_progress(&self, progress: Option<String>) {
        *self.progress.lock().expect("no panic under this lock") = progress;
    }
}
