//! Applying a leader's batches to the spaces of a running server.

mod order;
mod schema;

use std::rc::Rc;
use std::sync::Arc;

use futures::future::join_all;
use roundhouse_formats::stored::change::{Change, SequenceState};
use roundhouse_formats::{Code, Error, Result};
use roundhouse_spaces::Space;

pub use self::order::{Admitted, Order};
use crate::core::FIRST;
use crate::placement::Place;
use crate::recovery::replay::{take_changes, warm_for};
use crate::{Catalog, Core};

fn mismatch(cause: impl std::fmt::Display) -> Error {
    Code::WAL_IO.because(format!("the leader's log does not fit this replica's data: {cause}"))
}

fn decode<'a>(mut encoded: &'a [u8], changes: &mut Vec<Change<'a>>) -> Result<()> {
    take_changes(&mut encoded, changes).map(drop).map_err(mismatch)
}

fn redo(space: &mut Space, changes: &[Change<'_>]) -> Result<()> {
    changes.chunks(Space::WARM_MAX).try_for_each(|changes| {
        warm_for(space, changes);
        changes.iter().try_for_each(|change| space.redo(change))
    })
}

impl Catalog {
    fn adopt_sequences(&self, states: &[SequenceState]) {
        for state in states {
            self.sequences.get(&state.id).inspect(|sequence| sequence.adopt(*state));
        }
    }
}

impl Core {
    /// Applies a batch that is on this server's disk. Those of one lane come one at a time, and
    /// those of the first lane on the first core. After an error the process must stop.
    pub async fn apply(self: &Rc<Self>, order: &Order, batch: Admitted) -> Result<()> {
        let batch = Arc::new(batch);
        // Only the leader's first core runs transactions and schema changes.
        if batch.lane as usize == FIRST && (batch.parts.len() > 1 || batch.has_system_spaces()) {
            self.apply_together(&batch).await?;
        } else {
            let parts = (0..batch.parts.len()).map(|at| self.apply_part(batch.clone(), at));
            join_all(parts).await.into_iter().collect::<Result<()>>()?;
        }
        order.note_applied(&batch);
        Ok(())
    }

    /// Applies one space's share of a batch, wherever that space is.
    async fn apply_part(self: &Rc<Self>, batch: Arc<Admitted>, at: usize) -> Result<()> {
        let id = batch.parts[at].id;
        let work = move |space: &mut Space| {
            redo(space, &batch.changes_of(&batch.parts[at])?)?;
            Ok::<_, Error>(space.stream.sequences.clone())
        };
        let catalog = self.catalog();
        let visited = self.visit(id, catalog.home(id), work).await;
        let (sequences, holder) = visited.ok_or_else(|| mismatch(format!("no space {id}")))?;
        catalog.adopt_sequences(&sequences?);
        if holder == self.id() {
            self.watch_space(id);
        } else {
            self.run_on(holder, move |core| core.watch_space(id));
        }
        Ok(())
    }

    fn watch_space(&self, id: u32) {
        let state = &mut *self.state.borrow_mut();
        if let Some(space) = state.places.get_mut(&id).and_then(Place::space) {
            state.upkeep.watch(space);
        }
    }
}
