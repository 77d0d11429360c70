//! The records of a data folder, or of one of its files, as JSON lines.

use std::io::Write;
use std::path::Path;

use roundhouse_formats::stored::batch::LogId;
use roundhouse_formats::stored::change::{Change, Event, Outline, SequenceState};
use roundhouse_formats::stored::manifest::{Manifest, Mark};
use roundhouse_formats::stored::snapshot::take_tuple;
use roundhouse_formats::stored::{Damage, Frame};
use roundhouse_io::folder::{Kind, MANIFEST};
use roundhouse_io::{At, Fault, Io};
use serde_json::{Value as Json, json};

use super::json::{self, Passwords};
use super::no_store;
use super::scan::{files_left, scan};
use crate::recovery::replay::for_each_run;

/// Prints the manifest, then the snapshots, then the segments, whichever are there.
pub async fn inspect_folder(
    io: &Io,
    root: &Path,
    passwords: Passwords,
    out: &mut impl Write,
) -> Result<(), Fault> {
    let names = io.list(root).await.at("list", root)?;
    let manifest = names.iter().filter(|(name, _)| name == MANIFEST);
    let mut paths: Vec<_> = manifest.map(|(name, _)| root.join(name)).collect();
    for kind in [Kind::Snapshot, Kind::Segment] {
        paths.extend(files_left(io, root, kind).await?.into_iter().map(|id| kind.path(root, id)));
    }
    if paths.is_empty() {
        return Err(no_store(root));
    }
    for path in paths {
        inspect_file(io, &path, passwords, out).await?;
    }
    Ok(())
}

pub async fn inspect_file(
    io: &Io,
    path: &Path,
    passwords: Passwords,
    out: &mut impl Write,
) -> Result<(), Fault> {
    let mut file = Inspection { passwords, segment: None, space: None };
    let name = path.display().to_string();
    scan(io, path, |offset, frame| {
        let mut records = Vec::new();
        let described = frame
            .and_then(|frame| file.describe(frame, &mut records).map_err(|why| why.to_string()));
        records.extend(described.err().map(|cause| json!({"type": "unreadable", "cause": cause})));
        for mut record in records {
            (record["file"], record["offset"]) = (json!(name), json!(offset));
            writeln!(out, "{record}").at("print", path)?;
        }
        Ok(())
    })
    .await
}

/// What a file's first frame says about the rest.
struct Inspection {
    passwords: Passwords,
    segment: Option<u64>,
    space: Option<u64>,
}

impl Inspection {
    fn describe(&mut self, frame: Frame<'_>, records: &mut Vec<Json>) -> Result<(), Damage> {
        match frame {
            Frame::Manifest(found) => records.push(manifest(&found)),
            Frame::Label(label) => {
                self.segment = Some(label.segment);
                records.push(json!({"type": "segment", "id": label.segment}));
            }
            Frame::Batch(header, _)
                if self.segment.is_some_and(|id| id != header.label.segment) =>
            {
                records.push(json!({"type": "stale_batch", "segment": header.label.segment}));
            }
            Frame::Batch(header, payload) => {
                records.push(json!({
                    "type": "batch", "log": log_id(header.log), "term": header.term,
                    "position": header.position, "durable": header.durable,
                }));
                return for_each_run(payload, |run, changes| {
                    for (number, change) in (run.first..).zip(changes) {
                        let mut record = self.change(run.space, change);
                        (record["space"], record["number"]) = (json!(run.space), json!(number));
                        records.push(record);
                    }
                    Ok(())
                });
            }
            Frame::Snapshot(header) => {
                self.space = Some(header.space);
                records.push(json!({
                    "type": "snapshot", "id": header.file, "space": header.space,
                    "number": header.number, "tuples": header.tuples,
                    "outline": outline(&header.outline),
                    "sequences": header.sequences.iter().map(sequence).collect::<Json>(),
                }));
            }
            Frame::Chunk(chunk, mut tuples) => {
                records.push(
                    json!({"type": "chunk", "first": chunk.first, "in_order": chunk.in_order}),
                );
                while !tuples.is_empty() {
                    let tuple = json::tuple(take_tuple(&mut tuples)?, self.space, self.passwords);
                    records.push(json!({"type": "tuple", "space": self.space, "tuple": tuple}));
                }
            }
        }
        Ok(())
    }

    fn change(&self, space: u64, change: &Change<'_>) -> Json {
        let show = |array: &[u8]| json::tuple(array, Some(space), self.passwords);
        match change {
            Change::Put(tuple) => json!({"type": "put", "tuple": show(tuple)}),
            Change::Delete(key) => json!({"type": "delete", "key": show(key)}),
            Change::Event(Event::Define(new)) => json!({"type": "define", "outline": outline(new)}),
            Change::Event(Event::Truncate) => json!({"type": "truncate"}),
            Change::Event(Event::Drop) => json!({"type": "drop"}),
            Change::Event(Event::Sequence(state)) => {
                json!({"type": "sequence", "sequence": sequence(state)})
            }
        }
    }
}

fn log_id(id: LogId) -> Json {
    json!({"epoch": id.epoch, "number": id.number})
}

fn sequence(state: &SequenceState) -> Json {
    json!({"id": state.id, "version": state.version, "value": state.value})
}

fn outline(outline: &Outline) -> Json {
    let primary = outline.primary.as_ref().map(|(kind, parts)| {
        let parts: Json = parts.iter().map(|part| json!([part.field, part.kind.name()])).collect();
        json!({"kind": format!("{kind:?}").to_lowercase(), "parts": parts})
    });
    json!({"id": outline.id, "primary": primary})
}

/// Leaves out the store's id, which clients must not learn.
fn manifest(manifest: &Manifest) -> Json {
    let mark =
        |at: Mark| json!({"position": at.position, "segment": at.segment, "offset": at.offset});
    let logs = manifest.logs.iter().map(|log| {
        let segments = log.segments.iter().map(|file| json!({"id": file.id, "bytes": file.bytes}));
        json!({
            "log": log_id(log.id), "segments": segments.collect::<Json>(),
            "kept_from": mark(log.kept_from), "replay_from": mark(log.replay_from),
            "end": log.end.map(mark),
        })
    });
    let snapshots = manifest.snapshots.iter().map(|file| {
        json!({"id": file.id, "bytes": file.bytes, "space": file.space, "number": file.number})
    });
    json!({
        "type": "manifest", "epoch": manifest.epoch, "next_file": manifest.next_file,
        "logs": logs.collect::<Json>(), "snapshots": snapshots.collect::<Json>(),
    })
}
