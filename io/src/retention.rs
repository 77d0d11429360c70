//! What a folder keeps and knows for the sake of replicas.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::manifest::{Manifest, Mark};

use crate::log::Overseer;

/// How far a replica has come with its copy of a lane.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mirrored {
    pub synced: Option<Mark>,
    pub applied: Option<Mark>,
}

#[derive(Default)]
pub struct Retention {
    /// How much of the newest log stays although snapshots cover it.
    pub kept_bytes: AtomicU64,
    pub overseer: OnceLock<Arc<dyn Overseer>>,
    pins: AtomicUsize,
    /// Snapshots that the manifest no longer lists, and that a pin keeps.
    doomed: Mutex<Vec<u64>>,
    mirrors: Mutex<BTreeMap<LogId, Mirrored>>,
    /// By term and lane, the furthest offset that was read back.
    reached: Mutex<BTreeMap<(u64, u32), u64>>,
}

/// While there is one, no file that the manifest has listed since is deleted or reused.
pub struct Pin(Arc<Retention>);

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.pins.fetch_sub(1, Ordering::SeqCst);
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("no panic under this lock")
}

impl Retention {
    pub fn pin(self: &Arc<Self>) -> Pin {
        self.pins.fetch_add(1, Ordering::SeqCst);
        Pin(self.clone())
    }

    pub fn defers_checkpoints(&self) -> bool {
        self.overseer.get().is_some_and(|overseer| overseer.defers_checkpoints())
    }

    /// The logs in which a replica is storing its leader's lanes.
    pub fn mirrors(&self) -> MutexGuard<'_, BTreeMap<LogId, Mirrored>> {
        locked(&self.mirrors)
    }

    pub fn reached(&self, term: u64, lane: u32) -> u64 {
        locked(&self.reached).get(&(term, lane)).copied().unwrap_or(0)
    }

    pub(crate) fn note_reached(&self, term: u64, lane: u32, offset: u64) {
        let mut reached = locked(&self.reached);
        let known = reached.entry((term, lane)).or_default();
        *known = offset.max(*known);
    }

    /// Takes the segments that nothing needs out of `manifest`. File ids grow with time.
    pub(crate) fn trim(&self, manifest: &mut Manifest) {
        let is_pinned = self.pins.load(Ordering::SeqCst) > 0;
        let mut left = if is_pinned { u64::MAX } else { self.kept_bytes.load(Ordering::Relaxed) };
        let mut covered = Vec::from_iter(manifest.logs.iter().flat_map(|log| log.covered()));
        covered.sort_by_key(|segment| std::cmp::Reverse(segment.id));
        let fitting = covered.iter().take_while(|segment| {
            left.checked_sub(segment.bytes).inspect(|rest| left = *rest).is_some()
        });
        let oldest = fitting.last().map_or(u64::MAX, |segment| segment.id);
        manifest.logs.iter_mut().for_each(|log| log.trim_before(oldest));
    }

    /// Which snapshots may be deleted, now that these are no longer listed.
    pub(crate) fn release(&self, unlisted: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut doomed = locked(&self.doomed);
        doomed.extend(unlisted);
        if self.pins.load(Ordering::SeqCst) > 0 { Vec::new() } else { doomed.split_off(0) }
    }
}
