//! The files of the built-in store, which also hold what slow stores have yet to take.

mod reader;
mod writer;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;

pub(crate) use reader::{Hints, SegmentReader};
use tokio::sync::{Notify, Semaphore};

use crate::category::Category;
use crate::settings::Settings;

/// With the writers, this bounds a core's open segments.
const READS_MAX: usize = 8;

pub(crate) struct Segments {
    /// For all of this core's tails.
    pub memory_bytes_max: usize,
    to_write: RefCell<VecDeque<Rc<Category>>>,
    writers: Cell<usize>,
    is_relieving: Cell<bool>,
    /// Rung after each attempt at a write.
    pub written: Notify,
    pub reads: Semaphore,
}

impl Segments {
    pub fn new(settings: &Settings) -> Self {
        let share = settings.config.memory.0 as usize / settings.cores;
        Self {
            memory_bytes_max: share.max(settings.core_memory_bytes_min),
            to_write: RefCell::default(),
            writers: Cell::new(0),
            is_relieving: Cell::new(false),
            written: Notify::new(),
            reads: Semaphore::new(READS_MAX),
        }
    }
}

pub(crate) fn dir(root: &Path) -> PathBuf {
    root.join("segments")
}

pub(crate) fn path(root: &Path, id: u64) -> PathBuf {
    dir(root).join(format!("{id:016x}.seg"))
}

pub(crate) fn id_in(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_suffix(".seg")?, 16).ok().filter(|&id| id < 1 << 56)
}
