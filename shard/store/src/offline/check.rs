//! Verifying a data folder: a start's own steps, and then the files that a start does not read.

use std::fmt;
use std::path::Path;

use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::manifest::{LogEntry, Manifest, SnapshotEntry};
use roundhouse_io::folder::{Folder, Kind, listed_files};
use roundhouse_io::log::LogReader;
use roundhouse_io::{Fault, Io};
use serde::Serialize;

use super::logs::Logs;
use super::{no_limits, no_store};
use crate::recovery::contents::Contents;
use crate::recovery::replay::{Replay, for_each_run};
use crate::recovery::snapshot::SnapshotReader;
use crate::recovery::unusable;

/// Damage to a file, or to the folder as a whole if there is no offset.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub file: String,
    pub offset: Option<u64>,
    pub cause: String,
}

impl Finding {
    pub fn of(fault: Fault) -> Option<Self> {
        let Fault::Damaged { path, offset, cause } = fault else { return None };
        Some(Self { file: path.display().to_string(), offset: Some(offset), cause })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = self.offset.map(|offset| format!(" at offset {offset}")).unwrap_or_default();
        write!(out, "{} is damaged{at}: {}", self.file, self.cause)
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Verdict {
    /// The first damage in each file, and each later stretch of a log that cannot be read.
    pub damage: Vec<Finding>,
    /// Whether a server would start. Damage to the older snapshots or their log does not stop it.
    pub starts: bool,
    pub files: usize,
    pub bytes: u64,
    /// These two leave out system spaces, and are 0 unless a server would start.
    pub spaces: usize,
    pub tuples: usize,
    /// For whoever checks the logs.
    pub log_categories: usize,
    pub log_messages: u64,
    /// For whoever checks the volumes.
    pub volumes: usize,
}

/// Keeps damage in `findings`. Any other fault, such as a file that may not be opened, says nothing
/// about the data and is passed on.
pub(super) fn note<T>(
    findings: &mut Vec<Finding>,
    result: Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    match result {
        Err(damage @ Fault::Damaged { .. }) => {
            let is_new = |found: &Finding| !findings.iter().any(|known| known.file == found.file);
            findings.extend(Finding::of(damage).filter(is_new));
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// Needs as much memory as a server with this data does.
pub async fn check(io: &Io, root: &Path) -> Result<Verdict, Fault> {
    let mut verdict = Verdict::default();
    let Some(folder) = note(&mut verdict.damage, Folder::open(io, root).await)? else {
        return Ok(verdict);
    };
    let folder = folder.ok_or_else(|| no_store(root))?;
    let manifest = folder.manifest().await;
    for (kind, id, bytes) in listed_files(&manifest) {
        note(&mut verdict.damage, folder.open_listed(io, kind, id, bytes).await)?;
        verdict.files += 1;
        verdict.bytes = verdict.bytes.saturating_add(bytes);
    }
    note(&mut verdict.damage, folder.leftovers(io).await)?;
    if verdict.damage.is_empty() {
        match rehearse_start(io, &folder, &manifest, &mut verdict).await {
            Err(Fault::Unusable(cause)) => verdict.damage.push(Finding {
                file: root.display().to_string(),
                offset: None,
                cause,
            }),
            started => verdict.starts = note(&mut verdict.damage, started)?.is_some(),
        }
    }

    let loaded = if verdict.starts { manifest.newest_snapshots() } else { Vec::new() };
    for entry in manifest.snapshots.iter().filter(|entry| !loaded.contains(entry)) {
        note(&mut verdict.damage, read_snapshot(io, &folder, entry).await)?;
    }
    for log in &manifest.logs {
        let end = if verdict.starts { Some(log.replay_from) } else { log.end };
        let unread = LogEntry { end, ..log.clone() };
        note(&mut verdict.damage, read_log(io, &folder, &unread).await)?;
    }
    if !verdict.damage.is_empty() {
        let holes = Logs::survey(io, root, &manifest).await?.holes.into_iter();
        let listed = holes.filter(|hole| manifest.logs.iter().any(|log| log.id == hole.log));
        verdict.damage.extend(listed.map(|hole| hole.finding));
    }
    verdict.damage.sort();
    verdict.damage.dedup_by(|a, b| (&a.file, a.offset) == (&b.file, b.offset));
    Ok(verdict)
}

async fn rehearse_start(
    io: &Io,
    folder: &Folder,
    manifest: &Manifest,
    verdict: &mut Verdict,
) -> Result<(), Fault> {
    let limits = no_limits(folder);
    let replay = Replay::new(limits.clone());
    for entry in manifest.newest_snapshots() {
        replay
            .add(SnapshotReader::open(io, folder, &entry).await?.load(limits.clone(), drop).await?);
    }
    let mut logs = Vec::from_iter(&manifest.logs);
    logs.sort_by_key(|log| log.id);
    for log in logs {
        replay.apply_log(io, folder, log, drop).await?;
    }
    let mut counts = Vec::new();
    for (def, mut space) in Contents::of(replay.finish().collect())?.spaces {
        space.complete(def).map_err(unusable)?;
        counts.extend((!is_system_space(space.def().id)).then(|| space.count()));
    }
    (verdict.spaces, verdict.tuples) = (counts.len(), counts.iter().sum());
    Ok(())
}

async fn read_snapshot(io: &Io, folder: &Folder, entry: &SnapshotEntry) -> Result<(), Fault> {
    let mut reader = SnapshotReader::open(io, folder, entry).await?;
    while reader.next_chunk(|_, _| Ok(())).await? {}
    Ok(())
}

async fn read_log(io: &Io, folder: &Folder, log: &LogEntry) -> Result<(), Fault> {
    let mut reader = LogReader::new(io, folder, log, log.kept_from);
    while let Some(batch) = reader.next().await? {
        for_each_run(batch.payload, |_, _| Ok(())).map_err(|damage: Damage| {
            Fault::damaged(
                &folder.path(Kind::Segment, batch.mark.segment),
                batch.mark.offset,
                damage,
            )
        })?;
    }
    Ok(())
}
