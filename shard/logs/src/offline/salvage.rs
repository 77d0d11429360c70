//! Writing every log message that can still be read into a new folder. Each keeps its offset.

use std::collections::HashSet;
use std::path::Path;

use roundhouse_formats::stored::category::{CategoryState, Segment};
use roundhouse_formats::stored::journal::Record;
use roundhouse_formats::stored::messages::Block;
use roundhouse_formats::stored::segment::{Place, SegmentHeader};
use roundhouse_io::folder::{Folder, Setback};
use roundhouse_io::stream::FileWriter;
use roundhouse_io::{Access, Blocks, Fault, File, Io};

use super::{READ_BYTES, States, is_whole, note, open, read_checkpoints, read_journals};
use crate::backup::{make_dirs, write_store};
use crate::category::{State, is_needed, merged};
use crate::recovery::{Sizes, segment_sizes};
use crate::segments::{self, SegmentReader};
use crate::settings::{FOLDER, shown};
use crate::tiers;

const SEGMENT_BYTES: u64 = 128 << 20;

/// Returns what is or may be lost, a line each.
pub async fn salvage(io: &Io, data: &Path, new_data: &Path) -> Result<Vec<String>, Fault> {
    let (mut damage, mut losses, to) = (Vec::new(), Vec::new(), new_data.join(FOLDER));
    let Some(folder) = note(&mut damage, open(io, data).await)?.flatten() else {
        return Ok(damage.iter().map(|fault| format!("no log was saved: {fault}")).collect());
    };
    let mut states = read_checkpoints(io, &folder, &mut damage).await?;
    let sizes = segment_sizes(io, &folder).await?;
    sizes.keys().for_each(|&id| folder.skip_file_id(id));
    if !damage.is_empty() {
        adopt_unlisted(io, &folder, &sizes, &mut states).await?;
    }
    let shelf = tiers::salvage(io, folder.root(), &mut losses).await?;
    for name in shelf.catalog.categories.keys() {
        states
            .entry(name.clone())
            .or_insert_with(|| CategoryState { name: name.clone(), ..Default::default() });
    }
    let replay = |state: &mut State, record: Record<'_>, batch| {
        if let Record::Run(run) = &record {
            state.tail.skip_to(run.first);
        }
        state.replay(record, batch)
    };
    let categories = read_journals(io, &folder, states, &mut damage, replay).await?;
    let later = "later messages, and the offsets of stores and consumers, may be lost";
    losses.extend(damage.iter().map(|fault| format!("{fault}; {later}")));

    make_dirs(io, &to).await?;
    let mut saved = Vec::new();
    for category in categories {
        while category.state.borrow_mut().tail.pack_before(u64::MAX) {}
        let mut state = category.to_stored((0, 0));
        let mut copy = Copy {
            io,
            folder: &folder,
            to: &to,
            name: &category.name,
            done: Vec::new(),
            open: None,
        };
        for segment in state.segments.iter().filter(|it| sizes.contains_key(&it.id)) {
            copy.add_segment(*segment).await?;
        }
        let tail = Vec::from_iter(category.state.borrow().tail.from(0).cloned());
        for block in tail {
            copy.add(&block).await?;
        }
        copy.close().await?;
        (state.segments, state.stored) = (copy.done, category.state.borrow().tail.end);
        let packs = shelf.catalog.of(&state.name);
        let found = state.segments.iter().map(|it| it.first..it.end);
        let found = merged(found.chain(packs.iter().map(|it| it.offsets.clone())).collect());
        state.stored.offset = state.stored.offset.max(found.last().map_or(0, |it| it.end));
        if state.standing.kept.is_empty() && state.standing.cursors.is_empty() {
            state.standing.kept.push(0..u64::MAX);
        }
        let ends = [0].into_iter().chain(found.iter().map(|it| it.end));
        let starts = found.iter().map(|it| it.start).chain([state.stored.offset]);
        for (first, end) in
            ends.zip(starts).filter(|(a, b)| a < b && is_needed(&state.standing, *a..*b))
        {
            losses.push(format!("log {}: lost offsets {first} to {}", shown(&state.name), end - 1));
        }
        saved.push(state);
    }
    tiers::copy(io, &shelf, &to).await.map_err(Setback::into_fault)?;
    write_store(io, &folder, saved, &to).await.map(|_| losses)
}

/// Gives the segments of a lost checkpoint to the categories that their headers name.
async fn adopt_unlisted(
    io: &Io,
    folder: &Folder,
    sizes: &Sizes,
    states: &mut States,
) -> Result<(), Fault> {
    let listed: HashSet<_> = states.values().flat_map(|it| &it.segments).map(|it| it.id).collect();
    let mut unlisted: Vec<_> = sizes.iter().filter(|(id, _)| !listed.contains(id)).collect();
    unlisted.sort();
    for (&id, &bytes) in unlisted {
        let file = File::open(io, segments::path(folder.root(), id), Access::Read).await?;
        let Ok(header) = SegmentHeader::decode(&file.read(Blocks::zeroed(32 << 10), 0).await?)
        else {
            continue;
        };
        let new = || CategoryState { name: header.category.clone(), ..Default::default() };
        let state = states.entry(header.category.clone()).or_insert_with(new);
        state.segments.push(Segment {
            id,
            first: 0,
            end: u64::MAX,
            first_time: 0,
            last_time: 0,
            bytes,
        });
    }
    Ok(())
}

/// The new segments of one category.
struct Copy<'a> {
    io: &'a Io,
    folder: &'a Folder,
    to: &'a Path,
    name: &'a [u8],
    done: Vec<Segment>,
    open: Option<(Segment, FileWriter)>,
}

impl Copy<'_> {
    async fn add_segment(&mut self, segment: Segment) -> Result<(), Fault> {
        let mut reader = SegmentReader::open(self.io, self.folder, segment, READ_BYTES).await?;
        let mut scratch = Vec::new();
        loop {
            match note(&mut Vec::new(), reader.next().await)? {
                Some(Some(block)) if is_whole(&block, &mut scratch) => self.add(&block).await?,
                Some(Some(_)) => {}
                None if reader.skip_damage().await? => {}
                _ => return Ok(()),
            }
        }
    }

    async fn add(&mut self, block: &Block) -> Result<(), Fault> {
        let last = self.open.as_ref().map(|(segment, _)| segment).or(self.done.last());
        let (end, is_full) = last.map_or((0, false), |it| (it.end, it.bytes >= SEGMENT_BYTES));
        if block.head.end <= end {
            return Ok(());
        }
        let part =
            (block.head.first < end).then(|| block.part(end..u64::MAX).expect("it was read"));
        let (block, mut frames) = (part.as_ref().unwrap_or(block), Vec::new());
        if block.head.first > end || is_full {
            self.close().await?;
        }
        let place = |id| Place { store: self.folder.store, segment: id };
        if self.open.is_none() {
            let id = self.folder.new_file_id();
            let file = File::open(self.io, segments::path(self.to, id), Access::Create).await?;
            SegmentHeader { place: place(id), category: self.name.into() }.append(&mut frames);
            self.open = Some((Segment::starting_with(id, &block.head), FileWriter::new(file)));
        }
        let (segment, writer) = self.open.as_mut().expect("opened above");
        place(segment.id).append_block(block, &mut frames);
        (segment.end, segment.last_time) = (block.head.end, block.head.last_time);
        segment.bytes += frames.len() as u64;
        writer.append(&frames).await
    }

    async fn close(&mut self) -> Result<(), Fault> {
        if let Some((segment, writer)) = self.open.take() {
            self.done.push(Segment { bytes: writer.finish().await?, ..segment });
        }
        Ok(())
    }
}
