//! Dropping what was never acknowledged, by moving the ends of the logs before recovery reads them.

use std::path::Path;

use roundhouse_formats::replication::{Era, History, LaneId, Term};
use roundhouse_formats::stored::manifest::{LogEntry, Mark};
use roundhouse_io::folder::Folder;
use roundhouse_io::log::LogReader;
use roundhouse_io::{Fault, Io};

use crate::copy::roots;

enum Cut {
    Nowhere,
    Before(Mark),
    /// A replica may have stored several of its leader's batches as one.
    InsideABatch,
}

/// Leaves only what `history` has, and can be repeated after a crash. Returns `false` if the logs
/// cannot be cut there.
pub(crate) async fn rewind(io: &Io, data: &Path, history: &History) -> Result<bool, Fault> {
    let Some(last) = history.last() else { return Ok(false) };
    for (root, is_journal) in roots(data).into_iter().zip([false, true]) {
        let Some(folder) = Folder::open(io, &root).await? else { return Ok(false) };
        let logs = folder.manifest().await.logs;
        let mut ends = Vec::new();
        for log in &logs {
            match find_cut(io, &folder, log, is_journal, history, last).await? {
                Cut::Nowhere => {}
                Cut::Before(mark) => ends.push((log.id, mark)),
                Cut::InsideABatch => return Ok(false),
            }
        }
        let cut = folder.update(io, |manifest| {
            for log in &mut manifest.logs {
                log.end = ends.iter().find(|(id, _)| *id == log.id).map(|it| it.1).or(log.end);
            }
        });
        cut.await?;
    }
    Ok(true)
}

async fn find_cut(
    io: &Io,
    folder: &Folder,
    log: &LogEntry,
    is_journal: bool,
    history: &History,
    last: &Era,
) -> Result<Cut, Fault> {
    let kept = last.ends.get(&LaneId { is_journal, number: log.id.number }).copied().unwrap_or(0);
    let mut reader = LogReader::new(io, folder, log, log.replay_from);
    loop {
        let before = reader.end();
        let Some(batch) = reader.next().await? else { return Ok(Cut::Nowhere) };
        let Some((term, offset)) = batch.origin else { return Ok(Cut::Nowhere) };
        match offset + batch.payload.len() as u64 {
            _ if Term(term) != last.term && history.era(Term(term)).is_some() => {
                return Ok(Cut::Nowhere);
            }
            end if Term(term) == last.term && end <= kept => {}
            _ if Term(term) == last.term && offset < kept => return Ok(Cut::InsideABatch),
            _ => return Ok(Cut::Before(before)),
        }
    }
}
