//! After a restart, makes the unacknowledged calls again, with the numbers that they had.

use std::collections::HashMap;

use anyhow::{Result, bail};
use roundhouse_formats::scribe::{Entry, LogCall, Origin};
use roundhouse_formats::stored::tail::{Batch, Run};

use crate::records::{Cutter, End};
use crate::roster::Roster;
use crate::stream::{Stream, Trouble};

const ATTEMPTS_MAX: usize = 1000;

pub fn rebuild(roster: &mut Roster, batches: &[Batch]) -> Result<Vec<LogCall>> {
    let mut cutters = HashMap::new();
    for format in batches.iter().flat_map(|batch| &batch.runs).map(|run| &run.format) {
        if !cutters.contains_key(format) {
            cutters.insert(format, Cutter::new(format.clone())?);
        }
    }
    for attempt in 0..ATTEMPTS_MAX {
        roster.survey();
        // Any file may hold a log that seems missing, unless its family is settled.
        if !roster.is_settled() && attempt < ATTEMPTS_MAX / 2 {
            continue;
        }
        let mut streams: HashMap<_, _> =
            roster.streams().map(|stream| (stream.log.id, stream)).collect();
        let mut rewinds = Vec::new();
        let calls = batches.iter().map(|batch| {
            let mut call = LogCall::new(Origin { producer: Some(batch.producer), follows: false });
            for run in &batch.runs {
                let cutter = &cutters[&run.format];
                let Some(bytes) = read(run, cutter, &mut streams)? else {
                    rewinds.extend(run.spans.iter().copied());
                    continue;
                };
                let mut number = run.first;
                cutter.cut(&bytes, End::Final, |message| {
                    call.push(Entry { category: batch.category.as_bytes(), message, number });
                    number += 1;
                    true
                });
            }
            Ok(call)
        });
        let Ok(calls) = calls.collect::<Result<Vec<_>, Trouble>>() else {
            roster.families.values_mut().for_each(|family| family.needs_survey = true);
            continue;
        };
        // Should such a log turn up later, these lines are sent under new numbers.
        for span in rewinds {
            if let Some(stream) = streams.get_mut(&span.log) {
                (stream.log.offset, stream.is_dirty) = (stream.log.offset.min(span.from), true);
            }
        }
        return Ok(calls);
    }
    bail!("the followed files change too quickly to be told apart")
}

/// `None` if a log is missing. A copy may lack the last lines, and then the others keep their numbers.
fn read(
    run: &Run,
    cutter: &Cutter,
    streams: &mut HashMap<u64, &mut Stream>,
) -> Result<Option<Vec<u8>>, Trouble> {
    let mut bytes = Vec::new();
    for span in &run.spans {
        let Some(stream) = streams.get_mut(&span.log).filter(|stream| !stream.is_missing()) else {
            return Ok(None);
        };
        cutter.close_line(&mut bytes);
        let was_open = stream.source.is_some();
        let read = stream.append(span.from, (span.to - span.from) as usize, &mut bytes);
        // A gzipped file stays open, since the next span follows this one.
        stream.source.take_if(|source| !was_open && !source.is_packed());
        match read {
            Err(Trouble::Failed(_)) => return Ok(None),
            read => read?,
        }
    }
    Ok(Some(bytes))
}
