//! Changing a space's definition while it serves requests: the tuples are checked and new indexes
//! built a slice at a time, and writes behind that point are applied to both.

use std::sync::Arc;

use arrayvec::ArrayVec;
use roundhouse_formats::definition::SpaceDef;
use roundhouse_formats::{Error, Result};

use super::Space;
use super::write::duplicate;
use crate::Garbage;
use crate::format::Format;
use crate::index::{Index, WARM_MAX, visit_prefetched};
use crate::key::{Order, Probe};
use crate::tuples::{Handle, Tuples};

const TUPLES_PER_SLICE: usize = 384;

enum Covered {
    /// The tuples up to this one, in primary key order.
    Through(Option<Vec<u8>>),
    All,
}

pub(super) struct Alteration {
    def: Arc<SpaceDef>,
    format: Format,
    /// The indexes of `def` that the space does not have yet.
    pub built: Vec<Index>,
    covered: Covered,
    failure: Option<Error>,
}

impl Alteration {
    fn exchange(
        &mut self,
        tuples: &Tuples,
        old: Option<Handle>,
        new: Option<(Handle, &[u8])>,
    ) -> Result<()> {
        if let Some((_, tuple)) = new {
            self.format.check(tuple)?;
            if let Some(index) = self.built.iter().find(|index| index.conflicts(tuples, tuple, old))
            {
                return Err(duplicate(&self.def, index, tuple));
            }
        }
        self.built.iter_mut().for_each(|index| index.exchange(tuples, old, new, |_, _| {}));
        Ok(())
    }

    /// A write that the new definition would refuse succeeds, and the alteration fails.
    pub fn note_change(
        &mut self,
        primary: &Order,
        key: &Probe<'_>,
        tuples: &Tuples,
        old: Option<Handle>,
        new: Option<(Handle, &[u8])>,
    ) {
        let covered = match &self.covered {
            Covered::Through(last) => {
                last.as_ref().is_some_and(|last| primary.compare(last, key).is_ge())
            }
            Covered::All => true,
        };
        if covered && self.failure.is_none() {
            self.failure = self.exchange(tuples, old, new).err();
        }
    }

    fn cover_slice(&mut self, primary: &Index, tuples: &Tuples) -> Result<()> {
        let Covered::Through(last) = &self.covered else { return Ok(()) };
        let handles = primary.collect_after(tuples, last.as_deref(), false, TUPLES_PER_SLICE);
        for group in handles.chunks(WARM_MAX) {
            for index in &self.built {
                let mut ranks = ArrayVec::new();
                visit_prefetched(tuples, group, |_, tuple| {
                    ranks.try_push(index.order.probe_own_key(tuple).rank).is_ok()
                });
                index.warm(tuples, &ranks);
            }
            group.iter().try_for_each(|&handle| {
                self.exchange(tuples, None, Some((handle, tuples.get(handle))))
            })?;
        }
        self.covered = match handles.get(TUPLES_PER_SLICE - 1) {
            Some(&last) => Covered::Through(Some(tuples.get(last).to_vec())),
            None => Covered::All,
        };
        Ok(())
    }
}

impl Space {
    /// The indexes of `def` that differ from the space's, empty.
    pub(super) fn missing_indexes(&self, def: &SpaceDef) -> Vec<Index> {
        let serves = |old: &Index, new: &Index| {
            (old.def.id, old.def.unique) == (new.def.id, new.def.unique)
                && old.order.sorts_as(&new.order)
        };
        let missing = (0..def.indexes.len()).filter(|&at| {
            let new = self.new_index(def, at, 0);
            !self.indexes.iter().any(|old| serves(old, &new))
        });
        missing.map(|at| self.new_index(def, at, self.count())).collect()
    }

    pub fn begin_alter(&mut self, def: Arc<SpaceDef>) {
        let (format, built) = (Format::new(&def), self.missing_indexes(&def));
        let nothing_to_check =
            def.indexes.is_empty() || built.is_empty() && format.follows_from(&self.format);
        let covered = if nothing_to_check || self.indexes.is_empty() {
            Covered::All
        } else {
            Covered::Through(None)
        };
        self.alteration = Some(Box::new(Alteration { def, format, built, covered, failure: None }));
    }

    /// Does one slice of the work, and returns whether the alteration can be finished right now.
    pub fn continue_alter(&mut self) -> Result<bool> {
        let building =
            self.alteration.as_ref().is_some_and(|alteration| !alteration.built.is_empty());
        if building && self.count() > 0 {
            self.limits.memory.admit(TUPLES_PER_SLICE * size_of::<(u64, Handle)>())?;
        }
        self.alter_slice()
    }

    /// As [`continue_alter`](Self::continue_alter), whatever the memory limit.
    pub fn alter_slice(&mut self) -> Result<bool> {
        let alteration = self.alteration.as_mut().expect("an alteration was begun");
        if let (None, Some(primary)) = (&alteration.failure, self.indexes.first()) {
            alteration.failure = alteration.cover_slice(primary, &self.tuples).err();
        }
        let outcome =
            alteration.failure.clone().map_or(Ok(matches!(alteration.covered, Covered::All)), Err);
        self.recharge();
        outcome
    }

    pub fn cancel_alter(&mut self) -> Garbage {
        let indexes = self.alteration.take().map_or_else(Vec::new, |alteration| alteration.built);
        self.recharge();
        Garbage { indexes, ..Garbage::default() }
    }

    pub fn finish_alter(&mut self) -> Garbage {
        let Alteration { def, built, .. } =
            *self.alteration.take().expect("an alteration was begun");
        self.redefine(def, built)
    }

    /// Takes on `def`, with the indexes in `built` in place of its own. Dropping the primary index
    /// drops the tuples.
    pub(super) fn redefine(&mut self, def: Arc<SpaceDef>, mut built: Vec<Index>) -> Garbage {
        let mut unused = std::mem::take(&mut self.indexes);
        for wanted in &def.indexes {
            let take = |indexes: &mut Vec<Index>| {
                Some(
                    indexes
                        .swap_remove(indexes.iter().position(|index| index.def.id == wanted.id)?),
                )
            };
            let mut index = take(&mut built)
                .or_else(|| take(&mut unused))
                .expect("each index was kept or built");
            index.def = wanted.clone();
            self.indexes.push(index);
        }
        let tuples = if def.indexes.is_empty() {
            std::mem::take(&mut self.tuples)
        } else {
            Tuples::default()
        };
        (self.format, self.def) = (Format::new(&def), def);
        self.close_orphaned_views();
        self.conflict_with_all();
        let garbage = Garbage { tuples, indexes: unused, ..self.track_anew() };
        self.recharge();
        garbage
    }
}
