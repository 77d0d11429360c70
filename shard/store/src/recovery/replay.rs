//! Applying logged changes in each space's own order, whichever logs hold them and whichever cores
//! read those.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::{Arc, Mutex, MutexGuard};

use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::change::{Change, Entry, Event, Run};
use roundhouse_formats::stored::manifest::{LogEntry, Mark};
use roundhouse_io::folder::{Folder, Kind};
use roundhouse_io::log::LogReader;
use roundhouse_io::{Fault, Io};
use roundhouse_spaces::schema::{Schema, view_source};
use roundhouse_spaces::{Limits, Lookup, Space};

/// No space gets this far, and sums of numbers below it cannot overflow.
pub(crate) const NUMBER_MAX: u64 = 1 << 58;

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
pub(crate) fn take_changes<'a>(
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

/// Passes each run in the payload of a batch to `visit`, with its changes.
pub(crate) fn for_each_run<E: From<Damage>>(
    mut payload: &[u8],
    mut visit: impl FnMut(Run, &[Change<'_>]) -> Result<(), E>,
) -> Result<(), E> {
    let mut changes = Vec::new();
    let mut next_run = take_changes(&mut payload, &mut changes)?;
    if !changes.is_empty() {
        return Err(Damage::Undecodable.into());
    }
    while let Some(run) = next_run {
        if !(1..NUMBER_MAX).contains(&run.first) {
            return Err(Damage::Undecodable.into());
        }
        next_run = take_changes(&mut payload, &mut changes)?;
        visit(run, &changes)?;
    }
    Ok(())
}

/// Overlaps the cache misses of changes that are about to be applied.
#[inline]
pub(crate) fn warm_for(space: &Space, changes: &[Change<'_>]) {
    let lookups = || {
        changes.iter().filter_map(|change| match change {
            Change::Put(tuple) => Some(Lookup::Tuple(tuple)),
            Change::Delete(key) => Some(Lookup::Key(key)),
            Change::Event(_) => None,
        })
    };
    space.warm(0, lookups());
    for index in space.def().indexes.iter().skip(1) {
        space.warm(index.id, lookups().filter(|lookup| matches!(lookup, Lookup::Tuple(_))));
    }
}

impl Replay {
    /// Starts with the system spaces, empty: no log defines them.
    pub fn new(limits: Limits) -> Self {
        let replay = Self { spaces: Mutex::default(), limits };
        for def in Schema::builtin().spaces().filter(|def| view_source(def.id).is_none()) {
            let mut primary_only = (**def).clone();
            primary_only.indexes.truncate(1);
            replay.add(Space::new(Arc::new(primary_only), def.id.into(), replay.limits.clone()));
        }
        replay
    }

    /// Starts from `space`, in place of any earlier one of its identity.
    pub fn add(&self, space: Space) {
        locked(&self.spaces).insert(space.stream.identity, rebuilding(space));
    }

    /// Applies what the newest snapshots may lack, and returns where the log ends. `on_progress`
    /// hears how many bytes were read.
    pub async fn apply_log(
        &self,
        io: &Io,
        folder: &Folder,
        log: &LogEntry,
        mut on_progress: impl FnMut(u64),
    ) -> Result<Mark, Fault> {
        let mut reader = LogReader::new(io, folder, log, log.replay_from);
        while let Some(batch) = reader.next().await? {
            let mark = batch.mark;
            self.apply_batch(batch.payload).map_err(|cause| {
                Fault::damaged(&folder.path(Kind::Segment, mark.segment), mark.offset, cause)
            })?;
            on_progress(reader.end().offset - mark.offset);
        }
        Ok(reader.end())
    }

    fn apply_batch(&self, payload: &[u8]) -> Result<(), Box<dyn Error>> {
        for_each_run(payload, |run, changes| {
            let new = || rebuilding(Space::new(Arc::default(), run.space, self.limits.clone()));
            let target = locked(&self.spaces).entry(run.space).or_insert_with(new).clone();
            Ok(locked(&target).apply_run(run.first, changes)?)
        })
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
            warm_for(&self.space, changes);
            for change in changes {
                self.space.replay(change)?;
                self.dropped |= matches!(change, Change::Event(Event::Drop));
            }
        }
        Ok(())
    }
}
