//! From replayed spaces to a schema and the spaces that it defines.

use std::collections::BTreeMap;
use std::sync::Arc;

use roundhouse_formats::definition::{SpaceDef, is_system_space};
use roundhouse_formats::stored::change::SequenceState;
use roundhouse_io::Fault;
use roundhouse_spaces::Space;
use roundhouse_spaces::schema::{Schema, view_source};

use super::replay::Rebuilding;
use super::unusable;

pub(crate) struct Contents {
    pub schema: Schema,
    /// How many changes the system spaces have had.
    pub changes: u64,
    pub sequences: BTreeMap<u32, SequenceState>,
    /// Each still has its primary index only.
    pub spaces: Vec<(Arc<SpaceDef>, Space)>,
}

/// The current state of each sequence, whichever of `spaces` logged it.
pub(crate) fn newest_sequences<'a>(
    spaces: impl Iterator<Item = &'a Space>,
) -> BTreeMap<u32, SequenceState> {
    let mut sequences = BTreeMap::<u32, SequenceState>::new();
    for state in spaces.flat_map(|space| &space.stream.sequences) {
        let newest = sequences.entry(state.id).or_insert(*state);
        *newest = std::cmp::max_by_key(*newest, *state, |state| state.version);
    }
    sequences
}

impl Contents {
    /// Fails unless the schema is valid and each of its spaces has had every change.
    pub fn of(rebuilt: Vec<Rebuilding>) -> Result<Self, Fault> {
        let sequences = newest_sequences(rebuilt.iter().map(|found| &found.space));
        // A space that was never defined here is one whose start the snapshots had no need to keep.
        let defined = rebuilt
            .into_iter()
            .filter(|found| found.space.stream.number > 0 || is_system_space(found.space.def().id));
        let mut by_id: BTreeMap<_, _> = defined
            .filter(|found| !found.dropped)
            .map(|found| (found.space.def().id, found))
            .collect();

        let system = || {
            by_id.values().map(|found| &found.space).filter(|space| is_system_space(space.def().id))
        };
        let changes: u64 = system().map(|space| space.stream.number).sum();
        let rows = || system().flat_map(|space| space.all().map(|row| (space.def().id, row)));
        let schema = if changes == 0 { Ok(Schema::builtin()) } else { Schema::from_rows(rows()) };
        let schema =
            schema.map_err(|error| unusable(format!("the stored schema is not valid: {error}")))?;

        let mut spaces = Vec::new();
        for def in schema.spaces().filter(|def| view_source(def.id).is_none()) {
            let missing = |number| {
                unusable(format!(
                    "change {number} of space '{}' is in no snapshot or log",
                    def.name
                ))
            };
            let Rebuilding { space, early, .. } =
                by_id.remove(&def.id).ok_or_else(|| missing(1))?;
            if !early.is_empty() {
                return Err(missing(space.stream.number + 1));
            }
            spaces.push((def.clone(), space));
        }
        Ok(Self { schema, changes, sequences, spaces })
    }
}
