//! What the collector is given, and what all its cores share.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use jiff::tz::TimeZone;
use roundhouse_formats::config;
use roundhouse_formats::scribe::Stores;
use roundhouse_io::folder::Folder;
use tokio::sync::{mpsc, watch};

use crate::collector::Errand;
use crate::follow::Targets;
use crate::scribe::Options;
use crate::tiers::Desk;

/// In the data folder.
pub const FOLDER: &str = "logs";

/// The server around the collector.
pub trait Host: Send + Sync {
    /// Reads the configuration again.
    fn stores(&self) -> Result<Stores, String>;
    /// The memory in spaces, whose snapshots the logs leave room for.
    fn spaces_bytes(&self) -> u64;
    fn stop(&self);
}

pub struct Settings {
    pub root: PathBuf,
    pub cores: usize,
    pub config: config::Logs,
    pub host: Arc<dyn Host>,
    pub host_name: String,
    pub zone: TimeZone,
    /// A core takes a checkpoint once it has journaled this much, or less on a small disk.
    pub checkpoint_bytes: u64,
    pub segment_bytes: u64,
    /// Messages are compressed this many bytes at a time.
    pub block_bytes: usize,
    /// The memory that each core may use, however many share `config.memory`.
    pub core_memory_bytes_min: usize,
}

impl Settings {
    pub fn new(root: PathBuf, cores: usize, config: config::Logs, host: Arc<dyn Host>) -> Self {
        Self {
            root,
            cores,
            config,
            host,
            host_name: roundhouse_io::plain::host_name(),
            zone: TimeZone::system(),
            checkpoint_bytes: 1 << 30,
            segment_bytes: 128 << 20,
            block_bytes: 64 << 10,
            core_memory_bytes_min: 16 << 20,
        }
    }
}

pub(crate) struct Shared {
    pub settings: Settings,
    pub folder: Arc<Folder>,
    /// Names this run to the servers that it forwards to.
    pub life: u128,
    pub started: SystemTime,
    pub doors: Vec<mpsc::Sender<Errand>>,
    pub is_ready: watch::Sender<bool>,
    pub is_stopping: AtomicBool,
    /// Another server leads, or none does.
    pub is_passive: AtomicBool,
    /// Commits wait for a replica that is gone.
    pub is_stalled: AtomicBool,
    /// See [`weight`].
    pub category_weight: AtomicU64,
    pub segment_bytes: AtomicU64,
    /// A second of the clock in the upper half, and its messages so far in the lower.
    pub rate: AtomicU64,
    pub connections: AtomicUsize,
    /// No segment is deleted while there is one.
    pub backups: AtomicUsize,
    pub reloading: tokio::sync::Mutex<()>,
    /// Why the last reload was refused.
    pub reload_problem: Mutex<Option<String>>,
    pub targets: Targets,
    pub options: Options,
    pub tiers: Desk,
}

/// What a name counts for against the limit on categories, which so bounds their memory too.
pub(crate) fn weight(name: &[u8]) -> u64 {
    1 + name.len() as u64 / 1024
}

/// The core of a category. Stored data does not depend on it.
#[inline]
pub(crate) fn owner(name: &[u8], cores: usize) -> usize {
    if cores == 1 { 0 } else { ((mix(crc32fast::hash(name)) * cores as u64) >> 32) as usize }
}

/// A CRC is linear, so names that differ by a digit would fall on too few cores.
fn mix(crc: u32) -> u64 {
    u64::from(crc).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no panic under this lock")
}

/// A name as it stands in a message to people.
pub(crate) fn shown(name: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&name[..name.len().min(200)]))
}
