//! Giving memory back, a slice per turn: freeing what was dropped, and compacting sparse pages.

use std::collections::BTreeSet;

use roundhouse_spaces::{Garbage, Space};

use crate::Core;
use crate::core::State;
use crate::placement::Place;

#[derive(Default)]
pub(crate) struct Upkeep {
    pub garbage: Vec<Garbage>,
    sparse: Vec<u32>,
    /// The spaces whose tuples expire or are evicted.
    pub removing: BTreeSet<u32>,
}

impl Upkeep {
    /// Called after a space has changed.
    #[inline]
    pub fn watch(&mut self, space: &Space) {
        if space.is_sparse() && !self.sparse.contains(&space.def().id) {
            self.sparse.push(space.def().id);
        }
        if space.removes_tuples() {
            self.removing.insert(space.def().id);
        }
    }
}

impl Core {
    pub(crate) fn keep_up(&self) {
        let State { upkeep, places, .. } = &mut *self.state.borrow_mut();
        if let Some(garbage) = upkeep.garbage.last_mut() {
            if self.slice(|| garbage.shed()) {
                upkeep.garbage.pop();
            }
        } else if let Some(id) = upkeep.sparse.pop() {
            if let Some(space) = places.get_mut(&id).and_then(Place::space) {
                self.slice(|| space.compact());
                upkeep.watch(space);
            }
        } else {
            return;
        }
        self.wake();
    }
}
