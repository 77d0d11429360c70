//! What transactions need of a space: undoing a write, watching for conflicts, and a private copy.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::Space;
use crate::Watch;

impl Space {
    /// The position of a write whose transaction has not committed.
    pub const PROVISIONAL: u64 = u64::MAX;

    /// Gives the provisional writes their position, or with 0 says that they were undone.
    pub fn settle(&mut self, position: u64) {
        self.pending.settle(position);
    }

    /// Makes `tuple` the one with the primary key of `key_of`, or leaves none. Nothing is checked
    /// or logged.
    pub fn force(&mut self, key_of: &[u8], tuple: Option<&[u8]>) {
        let key = self.indexes[0].order.probe_tuple(key_of);
        self.apply(&key, self.indexes[0].find(&self.tuples, &key), tuple, 0);
    }

    /// Whether some tuple has the primary key of `tuple`.
    pub fn has_key_of(&self, tuple: &[u8]) -> bool {
        self.indexes[0].find(&self.tuples, &self.indexes[0].order.probe_tuple(tuple)).is_some()
    }

    /// The key that `tuple` has in each unique index, the primary first.
    pub fn unique_keys(&self, tuple: &[u8]) -> impl Iterator<Item = (u32, Vec<u8>)> {
        let unique = self.indexes.iter().filter(|index| index.def.unique);
        unique.filter(move |index| !index.order.has_null(&index.order.probe_own_key(tuple))).map(
            move |index| {
                let mut key = Vec::new();
                index.order.pack_own_key(tuple, &mut key);
                (index.def.id, key)
            },
        )
    }

    pub fn same_primary_key(&self, a: &[u8], b: &[u8]) -> bool {
        self.indexes[0].order.compare_tuples(a, b).is_eq()
    }

    /// An empty space that checks and orders tuples as this one does.
    pub fn empty_twin(&self) -> Self {
        let mut twin = Self::new(self.def.clone(), self.stream.identity, self.limits.clone());
        twin.sequence = self.sequence.clone();
        twin
    }

    /// Sets `conflicted` when anything that is read under the watch changes, until it is dropped.
    pub fn watch(&mut self, conflicted: Arc<AtomicBool>) -> Arc<Watch> {
        let watch = Arc::new(Watch::new(conflicted));
        self.watches.retain(|watch| watch.strong_count() > 0);
        self.watches.push(Arc::downgrade(&watch));
        watch
    }

    #[cold]
    pub(super) fn tell_watches(&mut self, old: Option<crate::tuples::Handle>, new: Option<&[u8]>) {
        let changed = [old.map(|old| self.tuples.get(old)), new];
        self.watches.retain(|watch| {
            let Some(watch) = watch.upgrade() else { return false };
            changed.iter().flatten().for_each(|tuple| watch.note_write(&self.indexes, tuple));
            true
        });
    }

    /// For a change to the space as a whole.
    pub(super) fn conflict_with_all(&mut self) {
        self.watches
            .drain(..)
            .filter_map(|watch| watch.upgrade())
            .for_each(|watch| watch.conflict());
    }
}
