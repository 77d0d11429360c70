//! Finding a place in a lane among the logs that hold parts of it.

use roundhouse_formats::stored::BLOCK_BYTES;
use roundhouse_formats::stored::batch::BatchHeader;
use roundhouse_formats::stored::manifest::{LogEntry, Mark};

use crate::folder::{Folder, Kind};
use crate::{Blocks, Fault, Io};

/// The last segment of `logs` that starts at or before `offset` in a lane of `term`. A log with no
/// `end` is passed over.
pub async fn seek<'a>(
    io: &Io,
    folder: &Folder,
    logs: &'a [LogEntry],
    (term, lane): (u64, u32),
    offset: u64,
) -> Result<Option<(&'a LogEntry, Mark)>, Fault> {
    let mut logs = Vec::from_iter(logs.iter().filter(|log| log.id.number == lane));
    logs.sort_by_key(|log| std::cmp::Reverse(log.id));
    for log in logs {
        let Some(end) = log.end else { continue };
        for segment in log.segments.iter().rev().filter(|segment| segment.id <= end.segment) {
            let file = folder.open_listed(io, Kind::Segment, segment.id, segment.bytes).await?;
            let start = segment.block_bytes.into();
            let block = file.read(Blocks::zeroed(BLOCK_BYTES), start).await?;
            let is_own = |first: &BatchHeader| {
                (first.label.segment, first.log) == (segment.id, log.id)
                    && first.position < end.position
            };
            let Some(first) = BatchHeader::peek(&block).filter(is_own) else { continue };
            if first.term != term {
                break;
            }
            if first.lane_offset(&block).is_some_and(|first| first <= offset) {
                let mark = Mark { position: first.position, segment: segment.id, offset: start };
                return Ok(Some((log, mark)));
            }
        }
    }
    Ok(None)
}
