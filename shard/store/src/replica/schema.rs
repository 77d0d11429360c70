//! A batch from the leader's first core, which may hold transactions and schema changes. Its spaces
//! are borrowed, and nothing else runs while it is applied, except at a change to a whole space.

use std::rc::Rc;
use std::sync::Arc;

use roundhouse_formats::Result;
use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::stored::change::{Change, Event, SequenceState};
use roundhouse_io::yield_now;
use roundhouse_spaces::schema::{Schema, ids};
use roundhouse_spaces::{Sequence, Space};

use super::order::{Admitted, Part};
use super::{decode, mismatch, redo};
use crate::placement::Place;
use crate::schema_change::FIRST_IDENTITY;
use crate::{Catalog, Core};

/// The catalog as the batch has left it so far.
struct Draft {
    catalog: Arc<Catalog>,
    /// Rows of system spaces have changed since `catalog` was derived.
    is_outdated: bool,
    /// The spaces that were there before, and those that the batch has made.
    borrowed: Vec<u32>,
    created: Vec<u32>,
}

impl Core {
    pub(super) async fn apply_together(self: &Rc<Self>, batch: &Admitted) -> Result<()> {
        let _exclusive = match batch.has_system_spaces() {
            true => Some(self.schema_lock.lock().await),
            false => None,
        };
        let (borrowed, created) = Default::default();
        let mut draft = Draft { catalog: self.catalog(), is_outdated: false, borrowed, created };
        let is_old = |part: &&Part| part.numbers.start > 1 || part.identity < FIRST_IDENTITY;
        for part in batch.parts.iter().filter(is_old) {
            if !self.pin(part.id).await {
                return Err(mismatch(format!("no space {}", part.id)));
            }
            draft.borrowed.push(part.id);
        }
        if batch.has_system_spaces() {
            self.apply_in_turn(batch, &mut draft).await?;
        } else {
            self.between_procedures().await;
            for part in &batch.parts {
                redo(self.state.borrow_mut().space(part.id), &batch.changes_of(part)?)?;
            }
        }
        for &id in draft.borrowed.iter().chain(&draft.created) {
            draft.catalog.adopt_sequences(&self.state.borrow_mut().space(id).stream.sequences);
            self.watch_space(id);
        }
        for id in draft.borrowed {
            self.unpin(id, true).await;
        }
        for id in draft.created {
            self.unpin(id, false).await;
        }
        if draft.catalog.version != self.schema_version() {
            self.publish(Arc::unwrap_or_clone(draft.catalog)).await;
        }
        Ok(())
    }

    async fn between_procedures(&self) {
        self.until(|state| state.reserved.is_empty().then_some(())).await;
    }

    async fn apply_in_turn(&self, batch: &Admitted, draft: &mut Draft) -> Result<()> {
        let is_whole = |change: &Change<'_>| {
            matches!(change, Change::Event(Event::Define(_) | Event::Truncate | Event::Drop))
        };
        let mut changes = Vec::new();
        for (span, part) in &batch.spans {
            let part = &batch.parts[*part];
            decode(&batch.payload[span.bytes.clone()], &mut changes)?;
            for changes in changes.chunk_by(|a, b| !is_whole(a) && !is_whole(b)) {
                self.between_procedures().await;
                match changes {
                    [Change::Event(Event::Define(_))] => self.define(part, draft).await?,
                    [Change::Event(Event::Drop)] => self.forget(part.id, draft).await,
                    [Change::Event(Event::Truncate)] => {
                        let state = &mut *self.state.borrow_mut();
                        state.space(part.id).stream.number += 1;
                        let garbage = state.space(part.id).truncate();
                        state.upkeep.garbage.push(garbage);
                    }
                    _ => {
                        redo(self.state.borrow_mut().space(part.id), changes)?;
                        draft.is_outdated |= is_system_space(part.id)
                            && changes.iter().any(|change| !matches!(change, Change::Event(_)));
                    }
                }
            }
        }
        self.derive_catalog(draft)
    }

    /// Loads the schema as a restart would, which cannot refuse what the leader has accepted.
    fn derive_catalog(&self, draft: &mut Draft) -> Result<()> {
        if !std::mem::take(&mut draft.is_outdated) {
            return Ok(());
        }
        let state = &mut *self.state.borrow_mut();
        let here = state.places.values_mut().filter_map(Place::space).map(|space| &*space);
        let system = here.filter(|space| is_system_space(space.def().id));
        let schema = Schema::from_rows(
            system.flat_map(|space| space.all().map(|row| (space.def().id, row))),
        )?;
        if schema == draft.catalog.schema {
            return Ok(());
        }
        let catalog = Arc::make_mut(&mut draft.catalog);
        catalog.sequences.retain(|&id, _| schema.sequence(id).is_some());
        for def in schema.sequences() {
            let unused = SequenceState { id: def.id, ..Default::default() };
            let new = || Arc::new(Sequence::new(def.clone(), unused));
            catalog.sequences.entry(def.id).or_insert_with(new).redefine(def.clone());
        }
        catalog.adopt_sequences(&state.space(ids::SEQUENCE_DATA).stream.sequences);
        (catalog.schema, catalog.version) = (schema, catalog.version + 1);
        Ok(())
    }

    async fn define(&self, part: &Part, draft: &mut Draft) -> Result<()> {
        self.derive_catalog(draft)?;
        let def = draft.catalog.schema.space(part.id).cloned();
        let (id, def) = (part.id, def.ok_or_else(|| mismatch("a space has no definition"))?);
        let sequence = draft.catalog.sequence_of(&def);
        if draft.borrowed.contains(&id) || draft.created.contains(&id) {
            self.state.borrow_mut().space(id).begin_alter(def);
            while !self.slice(|| self.state.borrow_mut().space(id).alter_slice())? {
                yield_now().await;
            }
            self.between_procedures().await;
            let state = &mut *self.state.borrow_mut();
            let garbage = state.space(id).finish_alter();
            state.upkeep.garbage.push(garbage);
        } else {
            Arc::make_mut(&mut draft.catalog).place(&def);
            let state = &mut *self.state.borrow_mut();
            state.install(Box::new(Space::new(def, part.identity, self.shared.limits.clone())));
            state.lease_new(id, draft.catalog.home(id));
            draft.created.push(id);
        }
        let state = &mut *self.state.borrow_mut();
        let space = state.space(id);
        (space.stream.number, space.sequence) = (space.stream.number + 1, sequence);
        Ok(())
    }

    async fn forget(&self, id: u32, draft: &mut Draft) {
        draft.borrowed.retain(|&other| other != id);
        draft.created.retain(|&other| other != id);
        self.remove_space(id, draft.catalog.home(id)).await;
    }
}
