//! The mirror behind the key-value interface. A transaction reads the batches that are under way as
//! if they were made, and ends only once they are.

use std::cell::Cell;
use std::future::ready;
use std::ops::Range;

use futures::FutureExt;
use roundhouse_formats::stored::volume::rows::Key;

use super::mirror::{Mirror, State};
use crate::kv::{Answer, Metadata, Session, Writes, deletions_in, overlay};
use crate::{Errno, Result};

/// No transaction joins a batch of this size. With one more it still fits a row of any database.
const BATCH_BYTES_MAX: usize = 1 << 20;

struct MirrorSession<'a> {
    mirror: &'a Mirror,
    changes_seen: u64,
    /// Whether it has read what is not made yet.
    speculates: Cell<bool>,
}

impl Metadata for Mirror {
    fn begin(&self) -> Answer<'_, Box<dyn Session + '_>> {
        let state = self.state.borrow();
        let session: Box<dyn Session> = Box::new(MirrorSession {
            mirror: self,
            changes_seen: state.changes,
            speculates: Cell::new(false),
        });
        ready(if self.loss().is_none() { Ok(session) } else { Err(Errno::EIO) }).boxed_local()
    }
}

impl State {
    /// Oldest first.
    fn under_way(&self) -> impl DoubleEndedIterator<Item = &Writes> {
        self.offered.iter().chain([&self.open]).map(|batch| &batch.writes)
    }
}

impl Session for MirrorSession<'_> {
    fn commit_number(&self) -> u64 {
        let state = self.mirror.state.borrow();
        state.position.number + 1 + u64::from(state.offered.is_some())
    }

    fn get<'a>(&'a self, key: &'a Key) -> Answer<'a, Option<Vec<u8>>> {
        let written =
            self.mirror.state.borrow().under_way().rev().find_map(|it| it.get(key).cloned());
        self.speculates.update(|already| already || written.is_some());
        ready(Ok(written.unwrap_or_else(|| self.mirror.rows.get(key)))).boxed_local()
    }

    fn scan<'a>(&'a self, keys: &'a Range<Key>, limit: usize) -> Answer<'a, Vec<(Key, Vec<u8>)>> {
        let state = self.mirror.state.borrow();
        let written = state.under_way().flat_map(|writes| writes.range(keys.clone()));
        let written: Writes = written.map(|(key, value)| (key.clone(), value.clone())).collect();
        self.speculates.update(|already| already || !written.is_empty());
        let stored = self.mirror.rows.scan(keys, limit + deletions_in(&written, keys));
        ready(Ok(overlay(stored, &written, keys, limit))).boxed_local()
    }

    fn commit<'a>(&'a self, writes: &'a Writes) -> Answer<'a, bool> {
        self.join_batch(writes).boxed_local()
    }
}

impl MirrorSession<'_> {
    async fn join_batch(&self, writes: &Writes) -> Result<bool> {
        let mirror = self.mirror;
        if mirror.state.borrow().changes != self.changes_seen {
            return Ok(false);
        } else if writes.is_empty() && !self.speculates.get() {
            return Ok(true);
        } else if mirror.is_stalled() {
            return Err(Errno::EIO);
        } else if !writes.is_empty() && mirror.state.borrow().open.bytes >= BATCH_BYTES_MAX {
            return mirror
                .until(|state| (state.open.bytes < BATCH_BYTES_MAX).then_some(false))
                .await;
        }
        let is_made = {
            let state = &mut *mirror.state.borrow_mut();
            state.changes += u64::from(!writes.is_empty());
            for (key, value) in writes {
                state.open.bytes += 16 + key.rest.len() + value.as_ref().map_or(0, Vec::len);
                state.open.writes.insert(key.clone(), value.clone());
            }
            let newest = state.offered.as_ref().filter(|_| state.open.writes.is_empty());
            newest.unwrap_or(&state.open).is_made.clone()
        };
        mirror.asked.notify();
        mirror.until(|_| is_made.get()).await
    }
}
