//! Working on logs that no server has open. The folder that is read is never changed.

mod salvage;

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use roundhouse_formats::stored::category::{CategoryState, Segment};
use roundhouse_formats::stored::journal::Record;
use roundhouse_formats::stored::messages::Block;
use roundhouse_io::folder::{self, Folder, Setback};
use roundhouse_io::log::LogReader;
use roundhouse_io::{At, Fault, Io};
pub use salvage::salvage;

use crate::backup::copy_segments;
use crate::category::{Category, State};
use crate::recovery::{in_order, read_states, replay_batch, segment_sizes, verify_size};
use crate::segments::SegmentReader;
use crate::settings::FOLDER;
use crate::tail::Pool;
use crate::tiers::{self, Shelf};

const READ_BYTES: u64 = 4 << 20;

#[derive(Debug, Default)]
pub struct Verdict {
    /// The first damage in each file.
    pub damage: Vec<Fault>,
    /// Damage inside a segment stops only the readers that reach it.
    pub starts: bool,
    pub files: usize,
    pub bytes: u64,
    pub categories: usize,
    pub messages: u64,
}

/// Keeps damage in `found`. Any other fault says nothing about the data, and is passed on.
pub(crate) fn note<T>(
    found: &mut Vec<Fault>,
    result: Result<T, Fault>,
) -> Result<Option<T>, Fault> {
    match result {
        Err(damage @ Fault::Damaged { .. }) => {
            found.push(damage);
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// `None` for a data folder in which no server has collected logs.
async fn open(io: &Io, data: &Path) -> Result<Option<Folder>, Fault> {
    let has_logs = io.list(data).await.at("list", data)?.iter().any(|(name, _)| name == FOLDER);
    if has_logs { Folder::open(io, &data.join(FOLDER)).await } else { Ok(None) }
}

type States = BTreeMap<Vec<u8>, CategoryState>;

async fn read_checkpoints(
    io: &Io,
    folder: &Folder,
    damage: &mut Vec<Fault>,
) -> Result<States, Fault> {
    let mut states = States::new();
    for entry in in_order(&folder.manifest().await).0 {
        note(damage, read_states(io, folder, &entry, &mut states).await)?;
    }
    Ok(states)
}

/// Gives `apply` the records of each journal, up to its first damage.
async fn read_journals(
    io: &Io,
    folder: &Folder,
    states: States,
    damage: &mut Vec<Fault>,
    mut apply: impl FnMut(&mut State, Record<'_>, (u64, u64)) -> Result<(), String>,
) -> Result<Vec<Rc<Category>>, Fault> {
    let pool = Pool::new(64 << 10);
    let load = |(name, state)| (name, Category::new(state, pool.clone()));
    let mut categories: BTreeMap<Vec<u8>, _> = states.into_iter().map(load).collect();
    let mut each = |name: &[u8], record: Record<'_>, batch| {
        let new = || {
            Category::new(CategoryState { name: name.into(), ..Default::default() }, pool.clone())
        };
        apply(
            &mut categories.entry(name.into()).or_insert_with(new).state.borrow_mut(),
            record,
            batch,
        )
    };
    for log in in_order(&folder.manifest().await).1 {
        let mut reader = LogReader::new(io, folder, &log, log.replay_from);
        while note(damage, replay_batch(&mut reader, folder, log.id.epoch, &mut each).await)?
            == Some(true)
        {}
    }
    Ok(categories.into_values().collect())
}

fn is_whole(block: &Block, scratch: &mut Vec<u8>) -> bool {
    let count = block.messages(scratch).map(|messages| messages.count() as u64);
    count == Ok(block.head.end - block.head.first)
}

async fn read_segment(io: &Io, folder: &Folder, segment: Segment) -> Result<(), Fault> {
    let (mut reader, mut scratch) =
        (SegmentReader::open(io, folder, segment, READ_BYTES).await?, Vec::new());
    while let Some(block) = reader.next().await? {
        if !is_whole(&block, &mut scratch) {
            let cause = format!("the block of offset {} cannot be decoded", block.head.first);
            return Err(Fault::damaged(
                &crate::segments::path(folder.root(), segment.id),
                0,
                cause,
            ));
        }
    }
    Ok(())
}

/// Reads all the logs in a data folder or a backup.
pub async fn check(io: &Io, data: &Path) -> Result<Verdict, Fault> {
    let mut verdict = Verdict::default();
    let damage = &mut verdict.damage;
    let Some(folder) = note(damage, open(io, data).await)?.flatten() else {
        return Ok(Verdict { starts: damage.is_empty(), ..verdict });
    };
    for (kind, id, bytes) in folder::listed_files(&folder.manifest().await) {
        note(damage, folder.open_listed(io, kind, id, bytes).await)?;
        (verdict.files, verdict.bytes) = (verdict.files + 1, verdict.bytes.saturating_add(bytes));
    }
    note(damage, folder.leftovers(io).await)?;
    let states = read_checkpoints(io, &folder, damage).await?;
    let (sizes, mut present) = (segment_sizes(io, &folder).await?, Vec::new());
    for segment in states.values().flat_map(|state| &state.segments) {
        present.extend(note(damage, verify_size(&folder, &sizes, segment))?.map(|()| *segment));
    }
    if damage.is_empty() {
        let replay = |state: &mut State, record: Record<'_>, batch| {
            state.replay(record, batch).map(|()| state.tail.drop_while(|_| true))
        };
        for category in read_journals(io, &folder, states, damage, replay).await? {
            let state = category.state.borrow();
            verdict.categories += 1;
            verdict.messages += state.committed.offset - state.first();
        }
    }
    let mut in_packs = Vec::new();
    if let Some(shelf) = note(damage, Shelf::open(io, folder.root()).await)? {
        in_packs = tiers::check(io, &shelf, damage).await?;
        verdict.files += shelf.warm_packs().count();
        verdict.bytes += shelf.warm_packs().map(|pack| pack.bytes).sum::<u64>();
    }
    verdict.starts = damage.is_empty();
    damage.extend(in_packs);
    for segment in present {
        note(damage, read_segment(io, &folder, segment).await)?;
        (verdict.files, verdict.bytes) = (verdict.files + 1, verdict.bytes + segment.bytes);
    }
    Ok(verdict)
}

/// Copies the logs of a backup that [`check`] has passed, and returns their size.
pub async fn restore(io: &Io, backup: &Path, data: &Path) -> Result<u64, Fault> {
    let Some(folder) = open(io, backup).await? else { return Ok(0) };
    let (states, to) = (read_checkpoints(io, &folder, &mut Vec::new()).await?, data.join(FOLDER));
    let bytes = copy_segments(io, &folder, &Vec::from_iter(states.into_values()), &to).await?;
    let packs = tiers::copy(io, &Shelf::open(io, folder.root()).await?, &to).await;
    Ok(bytes
        + packs.map_err(Setback::into_fault)?
        + folder.copy(io, &folder.manifest().await, &to).await?)
}
