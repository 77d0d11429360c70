//! Rebuilding a space at start: a snapshot, then logged changes, on the primary index alone; then
//! the other indexes in bulk. Nothing is served yet, so nothing is sliced.

use std::sync::Arc;

use roundhouse_formats::definition::{IndexDef, IndexKind, SpaceDef};
use roundhouse_formats::msgpack::Reader;
use roundhouse_formats::stored::change::{Change, Event, Outline};
use roundhouse_formats::{Code, Result, refuse};

use super::write::duplicate;
use super::{Limits, Space};
use crate::index::{Index, TreeBuilder, visit_prefetched};
use crate::tuples::Handle;

fn outlined(outline: &Outline) -> Result<Arc<SpaceDef>> {
    let primary = outline.primary.clone().map(|(kind, parts)| IndexDef {
        id: 0,
        name: "primary".into(),
        kind,
        unique: true,
        parts,
    });
    let usable = |index: &IndexDef| {
        !index.parts.is_empty()
            && index.parts.iter().all(|part| part.kind.is_indexable() && !part.nullable)
    };
    if !primary.iter().all(usable) {
        refuse!(MODIFY_INDEX, "The primary key of space {} is not valid", outline.id);
    }
    Ok(Arc::new(SpaceDef {
        id: outline.id,
        name: outline.id.to_string(),
        indexes: Vec::from_iter(primary),
        ..SpaceDef::default()
    }))
}

/// Fills a space from a snapshot.
pub struct Loader {
    space: Space,
    tree: TreeBuilder,
    /// Stored tuples that are not in the index yet.
    late: Vec<Handle>,
}

impl Loader {
    /// Trusts `tuples` only as far as sizing a table, and only within reason.
    pub fn new(outline: &Outline, identity: u64, tuples: usize, limits: Limits) -> Result<Self> {
        let mut space = Space::new(outlined(outline)?, identity, limits);
        space.indexes =
            (0..space.indexes.len()).map(|at| space.new_index(&space.def, at, tuples)).collect();
        Ok(Self { space, tree: TreeBuilder::default(), late: Vec::new() })
    }

    /// `in_order` says that the tuple is expected to follow the last such one.
    #[inline]
    pub fn push(&mut self, tuple: &[u8], in_order: bool) -> Result<()> {
        let space = &mut self.space;
        space.format.check(tuple)?;
        let kind = space.index(0)?.def.kind;
        let (handle, primary) = (space.tuples.insert(tuple), &mut space.indexes[0]);
        let key = primary.order.probe_tuple(tuple);
        let follows = |(rank, last)| {
            rank < key.rank || primary.order.compare(space.tuples.get(last), &key).is_lt()
        };
        match kind {
            IndexKind::Hash if primary.find(&space.tuples, &key).is_none() => {
                primary.insert(&space.tuples, &key, handle)
            }
            IndexKind::Tree if in_order && self.tree.last().is_none_or(follows) => {
                self.tree.push((key.rank, handle))
            }
            _ => self.late.push(handle),
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Space> {
        let Self { mut space, tree, late } = self;
        if let Some(primary) = space.indexes.first_mut() {
            if primary.def.kind == IndexKind::Tree {
                primary.set_tree(tree);
            }
            for handle in late {
                let key = primary.order.probe_tuple(space.tuples.get(handle));
                if primary.find(&space.tuples, &key).is_some() {
                    return Err(duplicate(&space.def, primary, space.tuples.get(handle)));
                }
                primary.insert(&space.tuples, &key, handle);
            }
        }
        space.recharge();
        Ok(space)
    }
}

impl Space {
    /// Applies the next change of the space's stream. An error means that the log is not its own.
    #[inline]
    pub fn replay(&mut self, change: &Change<'_>) -> Result<()> {
        self.indexes.iter_mut().for_each(|primary| primary.set_roomy(true));
        self.redo(change)
    }

    /// As [`replay`](Self::replay), also for a space that is being served. Only recovery may pass
    /// a change to the space as a whole.
    #[inline]
    pub fn redo(&mut self, change: &Change<'_>) -> Result<()> {
        self.stream.number += 1;
        match change {
            Change::Put(tuple) => {
                self.format.check(tuple)?;
                let primary = self.index(0)?;
                let key = primary.order.probe_tuple(tuple);
                self.apply(&key, primary.find(&self.tuples, &key), Some(tuple), 0);
            }
            Change::Delete(key) => {
                let primary = self.index(0)?;
                let whole = Reader::new(key).array()? as usize == primary.order.own_parts();
                let key = primary.order.probe_key(key, false)?;
                let old = whole.then(|| primary.find(&self.tuples, &key)).flatten();
                self.apply(
                    &key,
                    Some(old.ok_or_else(|| {
                        Code::TUPLE_NOT_FOUND.because("A deleted tuple was never stored")
                    })?),
                    None,
                    0,
                );
            }
            Change::Event(Event::Define(outline)) => {
                self.begin_alter(outlined(outline)?);
                while !self.alter_slice()? {}
                drop(self.finish_alter());
            }
            Change::Event(Event::Truncate) => drop(self.truncate()),
            Change::Event(Event::Drop) => drop(self.redefine(Arc::default(), Vec::new())),
            Change::Event(Event::Sequence(state)) => self.stream.note_sequence(*state),
        }
        Ok(())
    }

    /// Ends recovery by taking on the whole definition.
    pub fn complete(&mut self, def: Arc<SpaceDef>) -> Result<()> {
        self.indexes.iter_mut().for_each(|primary| primary.set_roomy(false));
        let mut built = self.missing_indexes(&def);
        if !built.is_empty() {
            let all = self
                .indexes
                .first()
                .map(|primary| primary.collect_after(&self.tuples, None, false, usize::MAX));
            built
                .iter_mut()
                .try_for_each(|index| self.fill(&def, index, all.as_deref().unwrap_or_default()))?;
        }
        drop(self.redefine(def, built));
        Ok(())
    }

    /// Sorts the tuples into the index's order, which makes every insertion an append.
    fn fill(&self, def: &SpaceDef, index: &mut Index, all: &[Handle]) -> Result<()> {
        let (order, tuples) = (index.order.clone(), &self.tuples);
        let mut entries = Vec::with_capacity(all.len());
        visit_prefetched(tuples, all, |handle, tuple| {
            entries.push((order.probe_own_key(tuple).rank, handle));
            true
        });
        entries.sort_unstable_by_key(|&(rank, _)| rank);
        for tied in entries.chunk_by_mut(|a, b| a.0 == b.0).filter(|tied| tied.len() > 1) {
            tied.sort_unstable_by(|a, b| order.compare_tuples(tuples.get(a.1), tuples.get(b.1)));
            for pair in tied.windows(2).filter(|_| index.def.unique) {
                let key = order.probe_own_key(tuples.get(pair[1].1));
                if !order.has_null(&key)
                    && order.compare_values(tuples.get(pair[0].1), &key).is_eq()
                {
                    return Err(duplicate(def, index, tuples.get(pair[1].1)));
                }
            }
        }
        if index.def.kind == IndexKind::Tree {
            let mut tree = TreeBuilder::default();
            entries.into_iter().for_each(|entry| tree.push(entry));
            index.set_tree(tree);
        } else {
            let handles: Vec<_> = entries.into_iter().map(|(_, handle)| handle).collect();
            visit_prefetched(tuples, &handles, |handle, tuple| {
                index.insert(tuples, &order.probe_tuple(tuple), handle);
                true
            });
        }
        Ok(())
    }
}
