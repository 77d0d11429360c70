//! Applying logged changes in each space's own order, whichever logs hold them and whichever cores
//! read those.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::change::{Change, Entry, Event, Run};
use roundhouse_spaces::{Limits, Lookup, Space};

/// A space being rebuilt.
pub(crate) struct Rebuilding {
    pub space: Space,
    pub dropped: bool,
    /// Encoded changes that were read before their predecessors, by their first number. A space
    /// that was dropped before a checkpoint may never get those.
    pub early: BTreeMap<u64, Vec<u8>>,
}

/// The spaces by identity. Each log mostly holds its own spaces, so the locks are rarely contended.
pub(crate) struct Replay {
    spaces: Mutex<BTreeMap<u64, Arc<Mutex<Rebuilding>>>>,
    limits: Limits,
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

fn rebuilding(space: Space) -> Arc<Mutex<Rebuilding>> {
    Arc::new(Mutex::new(Rebuilding { space, dropped: false, early: BTreeMap::new() }))
}

/// Takes the changes before the next run off `payload`.
fn take_changes<'a>(
    payload: &mut &'a [u8],
    changes: &mut Vec<Change<'a>>,
) -> Result<Option<Run>, Damage> {
    changes.clear();
    while !payload.is_empty() {
        match Entry::take(payload)? {
            Entry::Change(change) => changes.push(change),
            Entry::Run(run) => return Ok(Some(run)),
        }
    }
    Ok(None)
}

impl Replay {
    pub fn new(limits: Limits) -> Self {
        Self { spaces: Mutex::default(), limits }
    }

    /// Starts from `space`, in place of any earlier one of its identity.
    pub fn add(&self, space: Space) {
        locked(&self.spaces).insert(space.stream.identity, rebuilding(space));
    }

    pub fn apply_batch(&self, mut payload: &[u8]) -> Result<(), String> {
        let mut changes = Vec::new();
        let mut next_run =
            take_changes(&mut payload, &mut changes).map_err(|damage| damage.to_string())?;
        if !changes.is_empty() {
            return Err(Damage::Undecodable.to_string());
        }
        while let Some(run) = next_run {
            next_run =
                take_changes(&mut payload, &mut changes).map_err(|damage| damage.to_string())?;
            let new = || rebuilding(Space::new(Arc::default(), run.space, self.limits.clone()));
            let target = locked(&self.spaces).entry(run.space).or_insert_with(new).clone();
            locked(&target).apply_run(run.first, &changes).map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    /// In order of identity. No batch may be being applied.
    pub fn finish(&self) -> impl Iterator<Item = Rebuilding> + use<> {
        let spaces = std::mem::take(&mut *locked(&self.spaces)).into_values();
        spaces.map(|space| {
            Arc::into_inner(space)
                .and_then(|space| space.into_inner().ok())
                .expect("replay is over")
        })
    }
}

impl Rebuilding {
    fn apply_run(&mut self, first: u64, changes: &[Change<'_>]) -> roundhouse_formats::Result<()> {
        if first > self.space.stream.number + 1 {
            let encoded = self.early.entry(first).or_default();
            changes.iter().for_each(|change| change.encode(encoded));
            return Ok(());
        }
        self.apply_in_order(first, changes)?;
        while let Some(next) =
            self.early.first_entry().filter(|next| *next.key() <= self.space.stream.number + 1)
        {
            let (first, encoded) = next.remove_entry();
            let mut changes = Vec::new();
            take_changes(&mut &encoded[..], &mut changes).expect("encoded just above");
            self.apply_in_order(first, &changes)?;
        }
        Ok(())
    }

    fn apply_in_order(
        &mut self,
        first: u64,
        changes: &[Change<'_>],
    ) -> roundhouse_formats::Result<()> {
        let in_snapshot = (self.space.stream.number + 1 - first) as usize;
        for changes in changes.get(in_snapshot..).unwrap_or_default().chunks(Space::WARM_MAX) {
            let lookups = changes.iter().filter_map(|change| match change {
                Change::Put(tuple) => Some(Lookup::Tuple(tuple)),
                Change::Delete(key) => Some(Lookup::Key(key)),
                Change::Event(_) => None,
            });
            self.space.warm(0, lookups);
            for change in changes {
                self.space.replay(change)?;
                self.dropped |= matches!(change, Change::Event(Event::Drop));
            }
        }
        Ok(())
    }
}
