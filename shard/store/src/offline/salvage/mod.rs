//! Writing what can be saved of a damaged folder into a new one, as one snapshot of each space.

mod mend;
mod remains;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::stored::manifest::{Manifest, SnapshotEntry};
use roundhouse_formats::stored::snapshot::{ChunkHeader, SnapshotHeader};
use roundhouse_formats::stored::{Frame, StoreId};
use roundhouse_io::folder::{self, Folder, Kind};
use roundhouse_io::stream::FileWriter;
use roundhouse_io::{Access, At, Fault, File, Io};
use roundhouse_spaces::schema::{Schema, ids, view_source};
use roundhouse_spaces::{Limits, Space};
use serde::Serialize;

use self::remains::{Rebuilt, gather};
use super::check::note;
use super::json::{self, Passwords};
use super::logs::Logs;
use super::scan::{files_left, scan};
use super::{no_limits, no_store};
use crate::recovery::contents::newest_sequences;
use crate::recovery::replay::Replay;

const CHUNK_BYTES: usize = 64 << 10;

#[derive(Debug, Default, Serialize)]
pub struct Salvage {
    /// Whether nothing is lost, and nothing may be.
    pub complete: bool,
    /// Whether any space may lack changes after its `last_change`, or be missing altogether.
    pub ends_unknown: bool,
    pub notes: Vec<String>,
    pub spaces: Vec<SpaceReport>,
}

#[derive(Debug, Default, Serialize)]
pub struct SpaceReport {
    /// What `inspect` calls the space.
    pub identity: u64,
    /// `None` if it has no definition, and so is not in the new store.
    pub name: Option<String>,
    pub tuples: usize,
    pub last_change: u64,
    /// The first and last number of each stretch that is in no whole snapshot and no batch.
    pub lost_changes: Vec<[u64; 2]>,
    /// In the damaged snapshot that covers those. Older versions of them may have been saved.
    pub unreadable_tuples: u64,
    /// Tuples that could be read but not stored, each with the cause.
    pub set_aside: Vec<serde_json::Value>,
}

impl SpaceReport {
    pub fn is_lossy(&self) -> bool {
        !self.lost_changes.is_empty() || !self.set_aside.is_empty()
    }

    fn set_aside(&mut self, tuple: &[u8], cause: &dyn std::fmt::Display) {
        let tuple = json::tuple(tuple, Some(self.identity), Passwords::Hidden);
        self.set_aside.push(serde_json::json!({"tuple": tuple, "cause": cause.to_string()}));
    }
}

/// `to` must be empty. Needs memory for the data, the log and a second copy of the largest space.
pub async fn salvage(io: &Io, root: &Path, to: &Path) -> Result<Salvage, Fault> {
    let mut report = Salvage::default();
    let manifest = match note(&mut Vec::new(), Folder::open(io, root).await)? {
        Some(folder) => folder.ok_or_else(|| no_store(root))?.manifest().await,
        None => {
            report.ends_unknown = true;
            report.notes.push("the manifest is lost, so a missing file would go unnoticed".into());
            Manifest {
                store: commonest_store(io, root).await?,
                instance: io.random(),
                ..Manifest::default()
            }
        }
    };
    let logs = Logs::survey(io, root, &manifest).await?;
    let log_is_broken = note_broken_logs(io, root, &manifest, &logs, &mut report.notes).await?;
    report.ends_unknown |= log_is_broken;

    let limits = no_limits(&Folder::new(root, Manifest::default()));
    let mut all: BTreeMap<_, _> = Replay::new(limits.clone())
        .finish()
        .map(|system| (system.space.stream.identity, Rebuilt::new(system.space, &limits)))
        .collect();
    for (identity, remains) in gather(io, root, &manifest, &logs, &mut report.notes).await? {
        let found = all.entry(identity).or_insert_with(|| empty(identity, &limits));
        found.restore(io, remains).await?;
    }
    let spaces = settle(all, log_is_broken, &limits, &mut report);
    report.complete = !report.ends_unknown
        && report.notes.is_empty()
        && !report.spaces.iter().any(SpaceReport::is_lossy);

    let mut new =
        Manifest { store: io.random(), instance: manifest.instance, ..Manifest::default() };
    folder::make_dirs(io, to).await?;
    for (id, space) in (1..).zip(&spaces) {
        new.snapshots.push(write_snapshot(io, to, new.store, id, space).await?);
    }
    new.next_file = spaces.len() as u64 + 1;
    let dir = Kind::Snapshot.dir(to);
    io.sync_dir(&dir).await.at("sync", &dir)?;
    folder::write_manifest(io, to, &new).await?;
    Ok(report)
}

fn empty(identity: u64, limits: &Limits) -> Rebuilt {
    Rebuilt::new(Space::new(Arc::default(), identity, limits.clone()), limits)
}

/// The store that most frames in the folder name.
async fn commonest_store(io: &Io, root: &Path) -> Result<StoreId, Fault> {
    let mut votes = BTreeMap::<StoreId, u64>::new();
    for kind in [Kind::Snapshot, Kind::Segment] {
        for id in files_left(io, root, kind).await? {
            scan(io, &kind.path(root, id), |_, frame| {
                let store = match frame {
                    Ok(Frame::Batch(header, _)) => header.label.store,
                    Ok(Frame::Snapshot(header)) => header.store,
                    _ => return Ok(()),
                };
                *votes.entry(store).or_default() += 1;
                Ok(())
            })
            .await?;
        }
    }
    let commonest = votes.into_iter().max_by_key(|&(_, count)| count).map(|(store, _)| store);
    commonest.ok_or_else(|| Fault::Unusable(format!("nothing in {} can be read", root.display())))
}

/// Returns whether batches that no snapshot covers are, or may be, lost.
async fn note_broken_logs(
    io: &Io,
    root: &Path,
    manifest: &Manifest,
    logs: &Logs,
    notes: &mut Vec<String>,
) -> Result<bool, Fault> {
    let mut findings = Vec::new();
    let folder = Folder::new(root, Manifest::default());
    // Nothing says how far an open log went in a file that is gone or cut.
    for log in manifest.logs.iter().filter(|log| log.end.is_none()) {
        for file in log.segments.iter().filter(|file| file.id >= log.replay_from.segment) {
            note(&mut findings, folder.open_listed(io, Kind::Segment, file.id, file.bytes).await)?;
        }
    }
    for hole in &logs.holes {
        let entry = manifest.logs.iter().find(|log| log.id == hole.log);
        if entry.is_none_or(|log| *hole.positions.end() >= log.replay_from.position) {
            findings.push(hole.finding.clone());
        }
    }
    notes.extend(findings.iter().map(ToString::to_string));
    Ok(!findings.is_empty())
}

/// Returns the spaces of the mended schema, and reports on those and on any that it lacks.
fn settle(
    all: BTreeMap<u64, Rebuilt>,
    log_is_broken: bool,
    limits: &Limits,
    report: &mut Salvage,
) -> Vec<Space> {
    let sequences = newest_sequences(all.values().map(|found| &found.space));
    let mut last_identity = all.keys().copied().fold(ids::FIRST_USER_SPACE.into(), u64::max);
    let builtin = Schema::builtin();
    let (mut by_id, mut undefined) = (BTreeMap::new(), Vec::new());
    for (identity, found) in all {
        let id = found.space.def().id;
        if identity < u64::from(ids::FIRST_USER_SPACE) {
            if builtin.space(identity as u32).is_some() && view_source(identity as u32).is_none() {
                by_id.insert(identity as u32, found);
            }
        } else if found.dropped {
        } else if is_system_space(id) || found.space.def().name.is_empty() {
            undefined.push(found);
        } else {
            // Of two spaces with one id, the earlier was dropped.
            by_id.insert(id, found);
        }
    }
    let lossy = |(&id, found): (&u32, &Rebuilt)| is_system_space(id) && found.report.is_lossy();
    let rows_may_be_lost = log_is_broken || by_id.iter().any(lossy);
    let schema = mend::mend_schema(&mut by_id, rows_may_be_lost, &mut report.notes);

    let mut defs: Vec<_> = schema.spaces().filter(|def| view_source(def.id).is_none()).collect();
    defs.sort_by_key(|def| def.id);
    let mut spaces = Vec::new();
    for def in defs {
        let mut found = by_id.remove(&def.id).unwrap_or_else(|| {
            report
                .notes
                .push(format!("no data was found for space {}, which is now empty", def.name));
            last_identity += 1;
            empty(last_identity, limits)
        });
        found.fit(def, |_| Ok(()));
        let Rebuilt { space, report: own, .. } = found;
        let (name, tuples, last_change) =
            (Some(def.name.clone()), space.count(), space.stream.number);
        report.spaces.push(SpaceReport { name, tuples, last_change, ..own });
        spaces.push(space);
    }
    for space in &mut spaces {
        // New identities are drawn from the number of `_space`, and 0 means never defined.
        let least = if space.def().id == ids::SPACE { last_identity } else { 1 };
        space.stream.number = space.stream.number.max(least);
        if space.def().id == ids::SEQUENCE_DATA {
            space.stream.sequences = sequences.values().copied().collect();
        }
    }
    undefined.extend(by_id.into_values().filter(|_| rows_may_be_lost));
    for Rebuilt { space, report: mut own, .. } in undefined {
        space.all().for_each(|tuple| own.set_aside(tuple, &"Its space has no definition"));
        report.spaces.push(SpaceReport { last_change: space.stream.number, ..own });
    }
    spaces
}

async fn write_snapshot(
    io: &Io,
    root: &Path,
    store: StoreId,
    file: u64,
    space: &Space,
) -> Result<SnapshotEntry, Fault> {
    let path = Kind::Snapshot.path(root, file);
    let mut writer = FileWriter::new(File::open(io, path, Access::Create).await?);
    let (identity, number, mut frame) = (space.stream.identity, space.stream.number, Vec::new());
    let (outline, sequences) = (space.outline(), space.stream.sequences.clone());
    let tuples = space.count() as u64;
    SnapshotHeader { store, file, space: identity, number, outline, sequences, tuples }
        .encode(&mut frame);
    let (mut piece, mut first) = (Vec::new(), 0);
    for (count, tuple) in (1..).zip(space.all()) {
        piece.extend_from_slice(tuple);
        if piece.len() >= CHUNK_BYTES || count == tuples {
            let chunk =
                ChunkHeader { file, first, tuple_bytes: piece.len() as u32, in_order: true };
            chunk.encode(&std::mem::take(&mut piece), &mut frame);
            writer.append(&std::mem::take(&mut frame)).await?;
            first = count;
        }
    }
    writer.append(&frame).await?;
    let (bytes, tuple_bytes) = (writer.finish().await?, space.tuple_bytes() as u64);
    Ok(SnapshotEntry { id: file, bytes, space: identity, number, tuple_bytes })
}
