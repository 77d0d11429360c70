//! A space: its tuples, all its indexes, and the walks and alterations under way on it.

mod alter;
mod expire;
#[cfg(test)]
mod expire_tests;
mod get;
mod restore;
mod select;
#[cfg(test)]
mod tests;
mod transact;
mod write;

use std::sync::{Arc, Weak};

use arrayvec::ArrayVec;
use roundhouse_formats::definition::SpaceDef;
use roundhouse_formats::stored::change::{Outline, SequenceState};
use roundhouse_formats::{Result, refuse};

use self::alter::Alteration;
pub use self::restore::Loader;
use self::select::Progress;
pub use self::select::{Reading, Selected};
pub use self::write::{Journal, Write};
use crate::deadlines::{Clock, Deadlines};
use crate::format::Format;
use crate::index::{Index, WARM_MAX};
use crate::key::{Order, Probe};
use crate::pending::Pending;
use crate::recency::Recency;
use crate::tuples::{Handle, Tuples};
use crate::view::{Piece, View, ViewId};
use crate::{Garbage, Memory, Sequence, Watch};

/// How many tuples one slice of compaction moves.
const RELOCATIONS_PER_SLICE: usize = 128;

#[derive(Clone)]
pub struct Limits {
    pub memory: Arc<Memory>,
    pub tuple_bytes_max: usize,
    /// Kept from clients, so that they cannot choose keys that collide.
    pub hash_seed: u64,
    pub clock: Arc<Clock>,
}

/// A space's own history of changes, whichever logs hold it.
#[derive(Clone, Debug, Default)]
pub struct Stream {
    /// Never reused, unlike the space's id.
    pub identity: u64,
    /// The number of the last change.
    pub number: u64,
    /// The last state of each sequence that was logged here.
    pub sequences: Vec<SequenceState>,
}

impl Stream {
    pub fn note_sequence(&mut self, state: SequenceState) {
        match self.sequences.iter_mut().find(|known| known.id == state.id) {
            Some(known) => *known = state,
            None => self.sequences.push(state),
        }
    }
}

/// What a request is about to look up.
#[derive(Clone, Copy)]
pub enum Lookup<'a> {
    Key(&'a [u8]),
    Tuple(&'a [u8]),
}

struct OpenView {
    id: ViewId,
    view: View,
    /// What a long select has gathered so far.
    progress: Progress,
}

pub struct Space {
    def: Arc<SpaceDef>,
    pub stream: Stream,
    /// Feeds the field that the definition's `auto_increment` names.
    pub sequence: Option<Arc<Sequence>>,
    /// Writes must go through a procedure, which runs its triggers.
    pub has_triggers: bool,
    /// How many plain requests it has served since the start.
    pub requests: u64,
    /// How many tuples it has removed by itself since the start.
    pub expired: u64,
    pub evicted: u64,
    format: Format,
    tuples: Tuples,
    /// In order of id, so the primary index is first.
    indexes: Vec<Index>,
    pending: Pending,
    /// Present if its tuples expire, and if it evicts.
    deadlines: Option<Deadlines>,
    recency: Option<Recency>,
    views: Vec<OpenView>,
    watches: Vec<Weak<Watch>>,
    alteration: Option<Box<Alteration>>,
    limits: Limits,
    charged_bytes: usize,
}

impl Space {
    /// How many lookups [`warm`](Self::warm) takes at once.
    pub const WARM_MAX: usize = WARM_MAX;

    pub fn new(def: Arc<SpaceDef>, identity: u64, limits: Limits) -> Self {
        let mut space = Self {
            format: Format::new(&def),
            def,
            stream: Stream { identity, ..Stream::default() },
            sequence: None,
            has_triggers: false,
            requests: 0,
            expired: 0,
            evicted: 0,
            deadlines: None,
            recency: None,
            tuples: Tuples::default(),
            indexes: Vec::new(),
            pending: Pending::default(),
            views: Vec::new(),
            watches: Vec::new(),
            alteration: None,
            limits,
            charged_bytes: 0,
        };
        drop(space.truncate());
        space
    }

    #[inline]
    pub fn def(&self) -> &Arc<SpaceDef> {
        &self.def
    }

    pub fn index_bytes(&self, index: u32) -> roundhouse_formats::Result<usize> {
        self.index(index).map(Index::bytes)
    }

    /// Nothing if the space is empty, or if the tuple that `seed` picks has expired.
    pub fn sample(&self, index: u32, seed: u64) -> roundhouse_formats::Result<Option<&[u8]>> {
        Ok(self
            .index(index)?
            .sample(seed)
            .filter(|&it| self.is_live(it))
            .map(|it| self.tuples.get(it)))
    }

    pub fn outline(&self) -> Outline {
        Outline {
            id: self.def.id,
            primary: self.def.indexes.first().map(|index| (index.kind, index.parts.clone())),
        }
    }

    /// The number of stored tuples, with those that have expired.
    pub fn count(&self) -> usize {
        self.tuples.count()
    }

    /// The size of the tuples alone.
    pub fn tuple_bytes(&self) -> usize {
        self.tuples.payload_bytes()
    }

    /// What counts against the memory limit.
    pub fn memory_bytes(&self) -> usize {
        self.charged_bytes
    }

    /// The log position of the last change, which a reply to a write waits for.
    #[inline]
    pub fn last_position(&self) -> u64 {
        self.pending.last()
    }

    /// Makes every reply wait for `position`, after a change to the space as a whole.
    pub fn hold_replies_until(&mut self, position: u64) {
        self.pending.touch_all(position);
    }

    /// Forgets positions, which mean nothing in another core's log. All must be committed.
    pub fn leave_log(&mut self) {
        self.pending = Pending::default();
    }

    fn new_index(&self, def: &SpaceDef, at: usize, expected: usize) -> Index {
        let seed = self.limits.hash_seed.wrapping_add(self.stream.identity << 8);
        Index::new(&def.indexes[at], Order::new(&def.indexes[at], &def.indexes[0], seed), expected)
    }

    #[inline(always)]
    fn index(&self, id: u32) -> Result<&Index> {
        match self.indexes.iter().find(|index| index.def.id == id) {
            Some(index) => Ok(index),
            None => {
                refuse!(NO_SUCH_INDEX_ID, "No index #{id} is defined in space '{}'", self.def.name)
            }
        }
    }

    /// Overlaps the cache misses of lookups that are about to be made in an index.
    #[inline]
    pub fn warm<'a>(&self, index: u32, lookups: impl Iterator<Item = Lookup<'a>>) {
        let Some(index) = self.indexes.iter().find(|candidate| candidate.def.id == index) else {
            return;
        };
        let mut ranks = ArrayVec::new();
        for lookup in lookups.take(WARM_MAX) {
            match lookup {
                Lookup::Key(key) => {
                    ranks.extend(index.order.probe_key(key, true).ok().map(|probe| probe.rank))
                }
                Lookup::Tuple(tuple) => ranks.push(index.order.probe_own_key(tuple).rank),
            }
        }
        index.warm(&self.tuples, &ranks);
    }

    /// Stores `new` in place of `old`, with no check. `key` is their primary key, and `position`
    /// is where the log holds the change, or 0.
    #[inline]
    fn apply(&mut self, key: &Probe<'_>, old: Option<Handle>, new: Option<&[u8]>, position: u64) {
        if !self.watches.is_empty() {
            self.tell_watches(old, new);
        }
        let in_place = old.filter(|&old| new.is_some_and(|new| self.tuples.fits(old, new)));
        let new = new.map(|tuple| (in_place.unwrap_or_else(|| self.tuples.insert(tuple)), tuple));
        if let (Some(recency), Some((new, _))) = (&mut self.recency, new) {
            recency.note_write(&self.tuples, new, old.is_some());
        }
        self.exchange(key, old, new, position);
    }

    #[inline]
    fn exchange(
        &mut self,
        key: &Probe<'_>,
        old: Option<Handle>,
        new: Option<(Handle, &[u8])>,
        position: u64,
    ) {
        let Self { tuples, indexes, pending, .. } = self;
        for open in &mut self.views {
            open.view.note_change(tuples, old, new.map(|(handle, _)| handle));
        }
        let mut touch = |index: u32, order: &Order, probe: &Probe<'_>| {
            if position > 0 {
                pending.touch(position, index, probe.rank, order.fingerprint(probe));
            }
        };
        let (primary, secondaries) =
            indexes.split_first_mut().expect("only a space with an index has tuples");
        touch(0, &primary.order, key);
        match (old, new) {
            (Some(old), Some((new, _))) => primary.repoint(tuples, key, old, new),
            (Some(old), None) => primary.remove(tuples, key, old),
            (None, Some((new, _))) => primary.insert(tuples, key, new),
            (None, None) => {}
        }
        for index in secondaries {
            let id = index.def.id;
            index.exchange(tuples, old, new, |order, probe| touch(id, order, probe));
        }
        if let (Some(deadlines), Some((handle, tuple))) = (&mut self.deadlines, new) {
            deadlines.note(handle, tuple);
        }
        if let Some(alteration) = &mut self.alteration {
            alteration.note_change(&primary.order, key, tuples, old, new);
        }
        match (old, new) {
            (Some(old), Some((new, tuple))) if old == new => tuples.overwrite(old, tuple),
            (Some(old), _) => tuples.remove(old),
            (None, _) => {}
        }
        self.recharge();
    }

    #[inline]
    fn recharge(&mut self) {
        let building = self.alteration.iter().flat_map(|alteration| &alteration.built);
        let bytes = self.tuples.allocated_bytes()
            + self.indexes.iter().chain(building).map(Index::bytes).sum::<usize>();
        if bytes != self.charged_bytes {
            self.charge(bytes);
        }
    }

    fn charge(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.charged_bytes, bytes);
        self.limits.memory.recharge(before, bytes, self.recency.is_some());
    }

    /// Starts to keep track of deadlines and use as the definition asks, where that has changed or
    /// the tuples are gone. Returns what it kept before.
    fn track_anew(&mut self) -> Garbage {
        let (is_empty, mut garbage) = (self.count() == 0, Garbage::default());
        if is_empty || self.deadlines.as_ref().map(|kept| kept.field) != self.def.expires {
            let new = self.def.expires.map(|field| Deadlines::new(field, &self.tuples));
            garbage.deadlines = std::mem::replace(&mut self.deadlines, new);
        }
        if self.recency.is_some() != self.def.evicts || is_empty && self.def.evicts {
            self.charge(0);
            let new = self.def.evicts.then(Recency::default);
            garbage.recency = std::mem::replace(&mut self.recency, new);
        }
        garbage
    }

    /// Empties the space, and closes its views.
    pub fn truncate(&mut self) -> Garbage {
        let empty =
            (0..self.def.indexes.len()).map(|at| self.new_index(&self.def, at, 0)).collect();
        let garbage = Garbage {
            tuples: std::mem::take(&mut self.tuples),
            indexes: std::mem::replace(&mut self.indexes, empty),
            ..self.track_anew()
        };
        self.views.clear();
        self.conflict_with_all();
        self.recharge();
        garbage
    }

    /// Whether deletes have left pages that [`compact`](Self::compact) could free.
    #[inline]
    pub fn is_sparse(&self) -> bool {
        self.tuples.is_sparse()
    }

    /// Moves one slice of tuples out of sparse pages, so that tuples of any size can use the memory.
    pub fn compact(&mut self) {
        let handles = self.tuples.stragglers(RELOCATIONS_PER_SLICE / self.indexes.len().max(1) + 1);
        self.relocate(handles);
    }

    fn relocate(&mut self, handles: Vec<Handle>) {
        let mut tuple = Vec::new();
        for old in handles {
            self.tuples.get(old).clone_into(&mut tuple);
            let new = self.tuples.insert(&tuple);
            if let Some(recency) = &mut self.recency {
                recency.note_move(&self.tuples, old, new);
            }
            self.exchange(
                &self.indexes[0].order.probe_tuple(&tuple),
                Some(old),
                Some((new, &tuple)),
                0,
            );
        }
    }

    /// Freezes the tuples as they are now, to be read with [`read_frozen`](Self::read_frozen).
    pub fn freeze(&mut self, id: ViewId) {
        self.views.extend(self.indexes.first().map(|primary| OpenView {
            id,
            view: View::unordered(primary),
            progress: Progress::default(),
        }));
    }

    /// The next frozen tuples, possibly none yet; or `None` if a schema change has closed the view.
    pub fn read_frozen(&mut self, id: ViewId) -> Option<Piece> {
        let view = &mut self.views.iter_mut().find(|open| open.id == id)?.view;
        if let Some(piece) = view.displaced.as_mut()?.pop_front_if(|piece| piece.is_full()) {
            return Some(piece);
        }
        let mut piece = Piece { bytes: Vec::with_capacity(Piece::BYTES), count: 0, in_order: true };
        let steps = (Piece::BYTES * self.tuples.count() / self.tuples.payload_bytes().max(1))
            .clamp(1, 1536);
        let over = view.advance(&self.indexes[0], &self.tuples, steps, |tuple| {
            piece.push(tuple);
            !piece.is_full()
        });
        if over && piece.count == 0 { view.displaced.as_mut()?.pop_front() } else { Some(piece) }
    }

    /// Ends a frozen read, or a long select that will not be resumed.
    #[inline]
    pub fn close_view(&mut self, id: ViewId) {
        self.views.retain(|open| open.id != id);
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        self.charge(0);
    }
}
