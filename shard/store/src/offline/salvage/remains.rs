//! What a folder's files still hold of each space, and the state that this adds up to.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use roundhouse_formats::stored::change::{Change, Event, Outline};
use roundhouse_formats::stored::manifest::Manifest;
use roundhouse_formats::stored::snapshot::{SnapshotHeader, take_tuple};
use roundhouse_formats::stored::{Damage, Frame};
use roundhouse_io::folder::Kind;
use roundhouse_io::{Fault, Io};
use roundhouse_spaces::{Limits, Loader, Space};

use super::SpaceReport;
use crate::offline::logs::{Logs, for_each_batch};
use crate::offline::scan::{files_left, scan};
use crate::recovery::replay::{NUMBER_MAX, for_each_run, take_changes};

struct Snapshot {
    /// `None` if the file is missing.
    path: Option<PathBuf>,
    id: u64,
    number: u64,
    header: Option<SnapshotHeader>,
    readable_tuples: u64,
}

impl Snapshot {
    fn is_whole(&self) -> bool {
        self.header.as_ref().is_some_and(|header| header.tuples == self.readable_tuples)
    }

    /// Returns the header, if that can be read.
    async fn read(
        &self,
        io: &Io,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<Option<SnapshotHeader>, Fault> {
        let (mut header, mut next) = (None, 0);
        let Some(path) = &self.path else { return Ok(None) };
        scan(io, path, |offset, frame| {
            match frame {
                Ok(Frame::Snapshot(found)) if offset == 0 => header = Some(found),
                Ok(Frame::Chunk(chunk, mut tuples))
                    if chunk.file == header.as_ref().map_or(self.id, |header| header.file)
                        && chunk.first >= next =>
                {
                    next = chunk.first;
                    while let Ok(tuple) = take_tuple(&mut tuples) {
                        visit(tuple);
                        next = next.saturating_add(1);
                    }
                }
                _ => {}
            }
            Ok(())
        })
        .await?;
        Ok(header)
    }
}

#[derive(Default)]
pub(super) struct Remains {
    /// The newest whole one, if there is any, and the damaged ones after it.
    snapshots: Vec<Snapshot>,
    /// Encoded changes, by the number of the first.
    runs: BTreeMap<u64, Vec<u8>>,
}

/// By the identity of the space. Files that cannot be told to belong to any are named in `notes`.
pub(super) async fn gather(
    io: &Io,
    root: &Path,
    manifest: &Manifest,
    logs: &Logs,
    notes: &mut Vec<String>,
) -> Result<BTreeMap<u64, Remains>, Fault> {
    let mut all = BTreeMap::<u64, Remains>::new();
    let mut listed: BTreeMap<_, _> =
        manifest.snapshots.iter().map(|entry| (entry.id, (entry.space, entry.number))).collect();
    let unread = |path, id, number| Snapshot { path, id, number, header: None, readable_tuples: 0 };
    for id in files_left(io, root, Kind::Snapshot).await? {
        let path = Kind::Snapshot.path(root, id);
        let (file, mut readable_tuples) = (unread(Some(path.clone()), id, 0), 0);
        let header = file.read(io, |_| readable_tuples += 1).await?;
        let named = header.as_ref().map(|header| (header.space, header.number));
        let entry = listed.get(&header.as_ref().map_or(id, |header| header.file)).copied();
        let foreign = header.as_ref().is_some_and(|header| header.store != manifest.store)
            || entry.zip(named).is_some_and(|(entry, named)| entry != named);
        match named.or(entry).filter(|&(space, number)| !foreign && space.max(number) < NUMBER_MAX) {
            Some((space, number)) => {
                listed.remove(&header.as_ref().map_or(id, |header| header.file));
                let snapshot = Snapshot { number, header, readable_tuples, ..file };
                all.entry(space).or_default().snapshots.push(snapshot);
            }
            None => notes.push(format!(
                "{} belongs to no known space, so its {readable_tuples} readable tuples are left out",
                path.display()
            )),
        }
    }
    for (id, (space, number)) in listed {
        if space.max(number) < NUMBER_MAX {
            all.entry(space).or_default().snapshots.push(unread(None, id, number));
        }
    }
    for Remains { snapshots, .. } in all.values_mut() {
        snapshots.sort_by_key(|snapshot| (snapshot.number, snapshot.is_whole()));
        snapshots.drain(..snapshots.iter().rposition(Snapshot::is_whole).unwrap_or(0));
    }

    for_each_batch(io, root, manifest, |_, batch| {
        let Some((_, payload)) = batch.filter(|(header, _)| logs.holds(header)) else { return };
        // The survey has counted a batch that does not decode as a hole.
        let _ = for_each_run(payload, |run, changes| {
            let remains = all.entry(run.space).or_default();
            let base = remains.snapshots.first().filter(|snapshot| snapshot.is_whole());
            if run.first + changes.len() as u64 > base.map_or(0, |base| base.number) + 1 {
                let mut encoded = Vec::new();
                changes.iter().for_each(|change| change.encode(&mut encoded));
                remains.runs.insert(run.first, encoded);
            }
            Ok::<_, Damage>(())
        });
    })
    .await?;
    all.retain(|&identity, _| identity < NUMBER_MAX);
    Ok(all)
}

/// A space with its primary index only.
pub(super) struct Rebuilt {
    pub space: Space,
    pub report: SpaceReport,
    pub dropped: bool,
    pub limits: Limits,
}

impl Rebuilt {
    pub fn new(space: Space, limits: &Limits) -> Self {
        let report = SpaceReport { identity: space.stream.identity, ..SpaceReport::default() };
        Self { space, report, dropped: false, limits: limits.clone() }
    }

    /// Applies snapshots and changes in the order of their numbers.
    pub async fn restore(&mut self, io: &Io, remains: Remains) -> Result<(), Fault> {
        let Remains { snapshots, mut runs } = remains;
        for snapshot in snapshots {
            if !snapshot.is_whole() {
                let later = runs.split_off(&(snapshot.number + 1));
                self.apply_runs(std::mem::replace(&mut runs, later));
                self.skip_to(snapshot.number);
                // An older snapshot and the log have made up for it.
                if self.report.lost_changes.is_empty() {
                    continue;
                }
            }
            self.overlay(io, &snapshot).await?;
        }
        self.apply_runs(runs);
        Ok(())
    }

    async fn overlay(&mut self, io: &Io, snapshot: &Snapshot) -> Result<(), Fault> {
        // A run may have gone past it, and what that did must stand.
        if self.space.stream.number > snapshot.number {
            return Ok(());
        }
        if let Some(header) = &snapshot.header {
            self.define(&header.outline);
            header.sequences.iter().for_each(|state| self.space.stream.note_sequence(*state));
            self.report.unreadable_tuples = header.tuples.saturating_sub(snapshot.readable_tuples);
        }
        snapshot.read(io, |tuple| self.put(tuple)).await?;
        self.space.stream.number = snapshot.number;
        Ok(())
    }

    fn apply_runs(&mut self, runs: BTreeMap<u64, Vec<u8>>) {
        let mut changes = Vec::new();
        for (first, encoded) in &runs {
            take_changes(&mut &encoded[..], &mut changes).expect("encoded while gathering");
            self.skip_to(first - 1);
            for (number, change) in (*first..).zip(&changes) {
                if number > self.space.stream.number {
                    self.apply(change);
                    self.space.stream.number = number;
                }
            }
        }
    }

    fn skip_to(&mut self, number: u64) {
        if number > self.space.stream.number {
            self.report.lost_changes.push([self.space.stream.number + 1, number]);
            self.space.stream.number = number;
        }
    }

    fn apply(&mut self, change: &Change<'_>) {
        match change {
            Change::Put(tuple) => self.put(tuple),
            Change::Event(Event::Define(outline)) => self.define(outline),
            // Only a delete can fail, of a tuple that is lost anyway.
            _ => drop(self.space.replay(change)),
        }
        self.dropped |= *change == Change::Event(Event::Drop);
    }

    fn put(&mut self, tuple: &[u8]) {
        if let Err(error) = self.space.replay(&Change::Put(tuple)) {
            self.report.set_aside(tuple, &error);
        }
    }

    /// Unlike an alteration, this goes on past tuples that do not fit.
    fn define(&mut self, outline: &Outline) {
        if *outline == self.space.outline() {
            return;
        }
        let empty = Loader::new(outline, self.report.identity, 0, self.limits.clone());
        let Ok(mut empty) = empty.and_then(Loader::finish) else { return };
        empty.stream = self.space.stream.clone();
        let old = std::mem::replace(&mut self.space, empty);
        if outline.primary.is_some() {
            old.all().for_each(|tuple| self.put(tuple));
        }
    }
}
