//! Writing: into memory, then into objects, then into a commit that names them.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use roundhouse_formats::stored::volume::rows::Extent;

use super::dirty::{Batch, Dirty, Unsaved};
use crate::tree::{Span, now};
use crate::{Errno, Result, Volume};

const RETRY_AFTER: Duration = Duration::from_millis(250);
const FILE_BYTES_MAX: u64 = i64::MAX as u64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    /// Large writes go through the log, unless their upload is over first.
    Now,
    AfterUpload,
}

/// What `fallocate` does to a range. A bucket has no room to reserve.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub zeroes: bool,
    pub extends: bool,
}

#[derive(Default)]
pub struct Writes {
    files: RefCell<HashMap<u64, Rc<RefCell<Dirty>>>>,
    charged_bytes: Cell<usize>,
}

impl Writes {
    fn of(&self, number: u64) -> Option<Rc<RefCell<Dirty>>> {
        self.files.borrow().get(&number).cloned()
    }

    pub fn dirty_files(&self) -> Vec<u64> {
        let mut numbers = Vec::from_iter(self.files.borrow().keys().copied());
        numbers.sort_unstable();
        numbers
    }
}

impl Volume {
    pub(crate) fn unsaved_extent(&self, number: u64) -> Option<Unsaved> {
        Some(self.writes.of(number)?.borrow().unsaved())
    }

    pub(super) fn unsaved_bytes(&self, number: u64, range: &Range<u64>) -> Vec<(u64, Bytes)> {
        self.writes.of(number).map(|dirty| dirty.borrow().patches(range)).unwrap_or_default()
    }

    pub(crate) fn staged_bytes(&self) -> u64 {
        (self.writes.charged_bytes.get() + self.outbox.logged_bytes()) as u64
    }

    /// Waits until the buffer can take `bytes` more. This is how a slow bucket slows writers.
    pub(crate) async fn make_room(&self, bytes: usize) -> Result<()> {
        let mut failure = None;
        let has_room = || {
            if self.staged_bytes() + bytes as u64 <= self.settings.buffer_size.0 {
                return true;
            }
            // Cutting makes small objects, so it is for when nothing else would free memory.
            if !self.outbox.is_uploading() {
                self.commit_older_than(Duration::ZERO);
                self.seal_pack();
                failure = self.writes.files.borrow().values().find_map(|it| it.borrow().failure);
            }
            failure.is_some()
        };
        self.await_bucket(has_room).await?;
        failure.map_or(Ok(()), Err)
    }

    pub async fn write(&self, number: u64, mut offset: u64, mut data: &[u8]) -> Result<()> {
        self.check_writable()?;
        if offset.saturating_add(data.len() as u64) > FILE_BYTES_MAX {
            return Err(Errno::EFBIG);
        }
        self.make_room(data.len()).await?;
        self.counts.borrow_mut().written_bytes += data.len() as u64;
        while !data.is_empty() {
            let file = self.writes.files.borrow_mut().entry(number).or_default().clone();
            let mut dirty = file.borrow_mut();
            let before = dirty.charged_bytes();
            let (taken, is_full) = dirty.absorb(offset, data, now(), self.outbox.object_bytes);
            self.writes.charged_bytes.update(|all| all + dirty.charged_bytes() - before);
            dirty.since.get_or_insert_with(|| self.io.now());
            drop(dirty);
            if is_full {
                self.cut(number, &file);
            }
            (offset, data) = (offset + taken as u64, &data[taken..]);
        }
        Ok(())
    }

    /// Sets all of a file's writes on their way, and returns the count of batches that covers them.
    fn cut(&self, number: u64, file: &Rc<RefCell<Dirty>>) -> u64 {
        let mut dirty = file.borrow_mut();
        dirty.cut(self.outbox.object_bytes, |data| self.send(data));
        if !std::mem::replace(&mut dirty.is_committing, true) {
            self.tasks.spawn(self.shared().commit_batches(number, file.clone()));
        }
        dirty.committed + dirty.batches.len() as u64
    }

    pub(crate) fn commit_older_than(&self, age: Duration) {
        let now = self.io.now();
        for number in self.writes.dirty_files() {
            let is_old =
                |file: &Rc<RefCell<Dirty>>| file.borrow().since.is_some_and(|it| now - it >= age);
            self.writes.of(number).filter(is_old).map(|file| self.cut(number, &file));
        }
    }

    /// Returns once the writes so far are in commits, which may not be durable yet.
    pub(crate) async fn commit_writes(&self, number: u64, urgency: Urgency) -> Result<()> {
        let Some(file) = self.writes.of(number) else { return Ok(()) };
        let count = self.cut(number, &file);
        let is_over = || file.borrow().committed >= count || file.borrow().failure.is_some();
        if urgency == Urgency::Now {
            file.borrow_mut().urgent = count;
            self.changed.notify();
            self.changed.when(is_over).await;
        } else {
            self.await_bucket(is_over).await?;
        }
        let dirty = file.borrow();
        dirty.failure.filter(|_| dirty.committed < count).map_or(Ok(()), Err)
    }

    async fn commit_batches(self: Rc<Self>, number: u64, file: Rc<RefCell<Dirty>>) {
        let next = || file.borrow().batches.front().cloned();
        while let Some(batch) = next() {
            let is_urgent = || file.borrow().urgent > file.borrow().committed;
            let outcome = self.commit_batch(number, &batch, is_urgent).await;
            // A file that is gone needs no more of its writes.
            let failure = outcome.err().filter(|&errno| errno != Errno::ENOENT);
            file.borrow_mut().failure = failure;
            self.changed.notify();
            if failure.is_some() {
                self.io.sleep(RETRY_AFTER).await;
                continue;
            }
            self.writes.charged_bytes.update(|all| all - batch.charged_bytes);
            let mut dirty = file.borrow_mut();
            dirty.batches.pop_front();
            dirty.committed += 1;
        }
        file.borrow_mut().is_committing = false;
        if file.borrow().is_clean() {
            self.writes.files.borrow_mut().remove(&number);
        }
    }

    async fn commit_batch(
        &self,
        number: u64,
        batch: &Batch,
        is_urgent: impl Fn() -> bool,
    ) -> Result<()> {
        let mut spans = Vec::new();
        for piece in &batch.pieces {
            let placed = piece.place.borrow().clone();
            let (parcel, offset) = match placed {
                None => self.pack(&piece.data).await?,
                Some(place) => place,
            };
            let extent = Extent { object: parcel.id, offset, len: piece.data.len() as u32 };
            spans.push(Span { start: piece.start, extent });
            piece.place.replace(Some((parcel, offset)));
        }
        let parcels = batch.pieces.iter().filter_map(|piece| piece.place.borrow().clone());
        for (parcel, _) in parcels {
            self.make_safe(&parcel, &is_urgent).await?;
        }
        self.transact(async |it| {
            let mut inode = it.inode(number).await?;
            for &span in &spans {
                it.map(number, &mut inode, span).await?;
            }
            batch.unsaved.apply(&mut inode);
            it.save(number, &inode);
            Ok(())
        })
        .await
    }

    /// What `close` does: returns once the file is durable for whoever mounts the volume next.
    pub async fn flush(&self, number: u64) -> Result<()> {
        let urgency = if self.settings.is_replicated { Urgency::AfterUpload } else { Urgency::Now };
        self.commit_writes(number, urgency).await?;
        self.durable().await
    }

    /// What `fsync` does: returns once the file, and every earlier commit, is in the bucket.
    pub async fn sync(&self, number: u64) -> Result<()> {
        self.commit_writes(number, Urgency::AfterUpload).await?;
        self.ship_all().await
    }

    pub async fn allocate(&self, number: u64, range: Range<u64>, how: Allocation) -> Result<()> {
        self.commit_writes(number, Urgency::Now).await?;
        if how.zeroes {
            self.unmap_most(number, &range).await?;
        }
        self.transact(async |it| {
            let (mut inode, time) = (it.inode(number).await?, now());
            if how.zeroes {
                it.unmap(number, &mut inode, range.clone()).await?;
            }
            let size = inode.size.max(if how.extends { range.end } else { 0 });
            if how.zeroes || size > inode.size {
                (inode.size, inode.modified) = (size, time);
            }
            inode.changed = time;
            it.save(number, &inode);
            Ok(())
        })
        .await
    }
}
