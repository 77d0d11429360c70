//! The logs' share of the disk. They stop early enough that spaces can still log and snapshot.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use roundhouse_io::Fault;
use tokio::sync::Notify;

use crate::Collector;

const RESERVE_BYTES_MAX: u64 = 2 << 30;
/// A message goes to the journal, to a segment or a file, and makes the journal grow ahead.
const DISK_BYTES_PER_BYTE: u64 = 3;
const ALLOWANCE_BYTES_MIN: u64 = 64 << 10;
const MEASURE_EVERY: Duration = Duration::from_secs(1);
const MEASURE_WHILE_FULL_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(crate) struct Room {
    /// What may be journaled before the disk is measured again.
    allowance: Cell<u64>,
    measure_below: Cell<u64>,
    wanted: Notify,
    pub free_bytes: Cell<u64>,
    /// What the logs can still use.
    pub left_bytes: Cell<u64>,
    shortage: RefCell<Option<String>>,
    /// Why a segment cannot be written.
    pub write_failure: RefCell<Option<String>>,
}

impl Room {
    #[inline]
    pub fn is_known(&self) -> bool {
        self.allowance.get() > 0
    }

    pub fn spend(&self, bytes: usize) {
        self.allowance.update(|left| left.saturating_sub(bytes as u64));
        if bytes > 0 && self.allowance.get() <= self.measure_below.get() {
            self.wanted.notify_one();
        }
    }
}

impl Collector {
    #[inline]
    pub(crate) fn is_out_of_room(&self) -> bool {
        self.room.shortage.borrow().is_some()
            || self.room.write_failure.borrow().is_some()
            || self.journal.borrow().cannot_grow()
    }

    pub(crate) fn why_out_of_room(&self) -> Option<String> {
        let journal = self.journal.borrow().cannot_grow().then(|| "the journal cannot grow".into());
        self.room.shortage.borrow().clone().or(self.room.write_failure.borrow().clone()).or(journal)
    }

    pub(crate) async fn measure_room(&self) {
        let (settings, room) = (&self.shared.settings, &self.room);
        let stored = self.shared.segment_bytes.load(Ordering::Relaxed)
            + self.shared.tiers.local_bytes.load(Ordering::Relaxed);
        let measured = self.io.free_bytes(&settings.root).await;
        let free = *measured.as_ref().unwrap_or(&0);
        let usual = RESERVE_BYTES_MAX.min(free.saturating_add(stored) / 4);
        let for_spaces = || usual + 2 * settings.host.spaces_bytes();
        let reserve = settings.config.disk_reserve.map_or_else(for_spaces, |size| size.0);
        let unwritten = (self.pool.used_bytes.get() * settings.cores) as u64;
        let on_disk = free.saturating_sub(reserve.saturating_add(unwritten));
        let in_limit =
            settings.config.max_disk.map_or(u64::MAX, |max| max.0.saturating_sub(stored));
        let shortage = match measured {
            Err(error) => Some(format!("cannot measure the disk: {error}")),
            Ok(_) if in_limit == 0 => {
                Some(format!("logs hold {stored} bytes, which is logs.max_disk"))
            }
            Ok(_) if on_disk == 0 => Some(format!(
                "the disk has {free} bytes free, and logs leave {reserve} for spaces (logs.disk_reserve)"
            )),
            Ok(_) => None,
        };
        match (room.shortage.replace(shortage.clone()), shortage) {
            _ if self.id() > 0 => {}
            (None, Some(cause)) => tracing::warn!("refusing log messages: {cause}"),
            (Some(_), None) => tracing::info!("taking log messages again"),
            _ => {}
        }
        let left = on_disk.min(in_limit);
        // It is never nothing, so that calls which were taken are always finished.
        let allowance =
            (left / DISK_BYTES_PER_BYTE / settings.cores as u64).max(ALLOWANCE_BYTES_MIN);
        room.allowance.set(allowance);
        room.measure_below.set(allowance / 2);
        room.free_bytes.set(free);
        room.left_bytes.set(left);
    }

    pub(crate) async fn watch_room(self: Rc<Self>) -> Result<(), Fault> {
        loop {
            let period =
                if self.is_out_of_room() { MEASURE_WHILE_FULL_EVERY } else { MEASURE_EVERY };
            self.at_most(period, self.room.wanted.notified()).await;
            self.measure_room().await;
        }
    }
}
