//! Which batches of each log are still there, and which are known to be gone.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::Path;

use roundhouse_formats::stored::batch::{BatchHeader, LogId};
use roundhouse_formats::stored::manifest::Manifest;
use roundhouse_formats::stored::{Damage, Frame};
use roundhouse_io::folder::Kind;
use roundhouse_io::{Fault, Io};

use super::Finding;
use super::scan::{files_left, scan};
use crate::recovery::replay::{NUMBER_MAX, for_each_run};

/// A segment's id and an offset in it.
type Spot = (u64, u64);

#[derive(Default)]
struct Found {
    batches: BTreeMap<u64, Spot>,
    /// The last position that is known to have been written whole.
    vouched: u64,
}

/// Batches that were durable and cannot be read.
pub(super) struct Hole {
    pub log: LogId,
    pub positions: RangeInclusive<u64>,
    pub finding: Finding,
}

pub(super) struct Logs {
    /// The last position of each. Batches after it follow a torn write, and never counted.
    last: BTreeMap<LogId, u64>,
    pub holes: Vec<Hole>,
}

/// Visits the batches of every segment, listed or not, and the spots where none can be read.
pub(super) async fn for_each_batch(
    io: &Io,
    root: &Path,
    manifest: &Manifest,
    mut visit: impl FnMut(Spot, Option<(BatchHeader, &[u8])>),
) -> Result<(), Fault> {
    for id in files_left(io, root, Kind::Segment).await? {
        // The file may have been renamed, and a reused one still holds batches of its last use.
        let mut labelled = id;
        scan(io, &Kind::Segment.path(root, id), |offset, frame| {
            match frame {
                Ok(Frame::Label(label)) if offset == 0 => labelled = label.segment,
                Ok(Frame::Batch(header, payload))
                    if header.label.store == manifest.store
                        && header.position < NUMBER_MAX
                        && [id, labelled].contains(&header.label.segment) =>
                {
                    visit((id, offset), Some((header, payload)))
                }
                _ => visit((id, offset), None),
            }
            Ok(())
        })
        .await?;
    }
    Ok(())
}

impl Logs {
    pub async fn survey(io: &Io, root: &Path, manifest: &Manifest) -> Result<Self, Fault> {
        let mut logs: BTreeMap<_, _> =
            manifest.logs.iter().map(|log| (log.id, Found::default())).collect();
        let mut unreadable = BTreeSet::new();
        for_each_batch(io, root, manifest, |spot, batch| {
            let Some((header, payload)) = batch else {
                unreadable.insert(spot);
                return;
            };
            let found = logs.entry(header.log).or_default();
            found.vouched = found.vouched.max(header.durable.min(header.position));
            if for_each_run(payload, |_, _| Ok::<_, Damage>(())).is_ok() {
                found.batches.insert(header.position, spot);
            } else {
                found.vouched = found.vouched.max(header.position);
                unreadable.insert(spot);
            }
        })
        .await?;

        let mut survey = Self { last: BTreeMap::new(), holes: Vec::new() };
        for (log, Found { batches, vouched }) in logs {
            let entry = manifest.logs.iter().find(|entry| entry.id == log);
            let last = match entry.and_then(|entry| entry.end) {
                Some(end) => end.position.clamp(1, NUMBER_MAX) - 1,
                None => (vouched..).find(|at| !batches.contains_key(&(at + 1))).unwrap_or(vouched),
            };
            survey.last.insert(log, last);
            let kept = entry.map(|entry| entry.kept_from);
            let kept = kept.map(|mark| (mark.position, (mark.segment, mark.offset)));
            let first_found = batches.first_key_value().map(|(&at, &spot)| (at, spot));
            let Some((mut next, mut before)) = kept.or(first_found) else { continue };
            let present = batches.range(next..).take_while(|(at, _)| **at <= last);
            let beyond = (last + 1, (u64::MAX, 0));
            for (position, spot) in present.map(|(&at, &spot)| (at, spot)).chain([beyond]) {
                if position > next {
                    let between = unreadable.range(before..).next().filter(|&&bad| bad < spot);
                    let (segment, offset) = between.copied().unwrap_or(before);
                    let finding = Finding {
                        file: Kind::Segment.path(root, segment).display().to_string(),
                        offset: Some(offset),
                        cause: format!("batches {next} to {} cannot be read", position - 1),
                    };
                    survey.holes.push(Hole { log, positions: next..=position - 1, finding });
                }
                (next, before) = (position + 1, spot);
            }
        }
        Ok(survey)
    }

    pub fn holds(&self, batch: &BatchHeader) -> bool {
        self.last.get(&batch.log).is_some_and(|&last| batch.position <= last)
    }
}
