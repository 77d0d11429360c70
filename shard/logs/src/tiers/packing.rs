//! Making one warm pack of segments, or of smaller packs.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use roundhouse_formats::stored::catalog::{Home, Pack};
use roundhouse_formats::stored::messages::Block;
use roundhouse_formats::stored::pack::{PackWriter, squeeze};
use roundhouse_formats::stored::segment::Place;
use roundhouse_io::stream::FileWriter;
use roundhouse_io::workers::Urgency;
use roundhouse_io::{Access, At, File};

use super::Archive;
use super::sources::{Source, Stretch, Wanted};
use crate::Failure;

/// A pack's block holds this many of a segment's: 1 MiB.
const BLOCKS_JOINED: usize = 16;
const BLOCKS_MAX: usize = 1024;
/// With this, the terms of a pack take no more memory than half its size.
const BYTES_PER_TERM_MIN: u64 = 8;
/// A block that took this long had no idle CPU, and the rest of its pack does not wait for one.
const STARVED_AFTER: Duration = Duration::from_millis(500);

/// Regroups blocks, so that each group unpacks to at most `bytes_max` or is one block.
fn groups(
    blocks: impl Stream<Item = Result<Vec<Arc<Block>>, Failure>>,
    bytes_max: usize,
) -> impl Stream<Item = Result<Vec<Arc<Block>>, Failure>> {
    let state = (Box::pin(blocks.fuse()), VecDeque::<Arc<Block>>::new());
    stream::try_unfold(state, move |(mut blocks, mut waiting)| async move {
        let (mut group, mut bytes) = (Vec::new(), 0);
        loop {
            while waiting.is_empty()
                && let Some(more) = blocks.try_next().await?
            {
                waiting.extend(more);
            }
            let fits = |it: &mut Arc<Block>| {
                bytes == 0 || bytes + it.head.plain_bytes as usize <= bytes_max
            };
            let Some(block) = waiting.pop_front_if(fits) else {
                return Ok((!group.is_empty()).then_some((group, (blocks, waiting))));
            };
            bytes += block.head.plain_bytes as usize;
            group.push(block);
        }
    })
}

impl Archive {
    /// Waits until the cap allows what has been moved since `start`.
    pub(super) async fn pace(&self, start: Duration, bytes: u64) {
        let limit = self.settings().config.tiers.bandwidth.0;
        if limit > 0 {
            let due = start + Duration::from_secs_f64(bytes as f64 / limit as f64);
            self.io.sleep(due.saturating_sub(self.io.now())).await;
        }
    }

    /// Makes a durable file that no catalog lists yet, of sources with no gap between them. With
    /// `may_stop` it ends where a pack is full.
    pub(super) async fn make_pack(
        self: &Rc<Self>,
        sources: Vec<(Stretch, Source)>,
        home: Home,
        may_stop: bool,
    ) -> Result<Pack, Failure> {
        let place = Place { store: self.io.random(), segment: self.io.random() as u64 };
        let (dir, name) = (self.warm_dir(home), Pack::file_name_of(place));
        let made = async {
            let file = File::open(&self.io, dir.join(&name), Access::Create).await?;
            let pack = self.fill(FileWriter::new(file), place, sources, may_stop).await?;
            self.io.sync_dir(&dir).await.at("sync", &dir)?;
            Ok(Pack { home, ..pack })
        };
        let made = made.await;
        if made.is_err() {
            // If this fails too, the next start deletes it.
            let _ = self.io.remove(&dir.join(name)).await;
        }
        made
    }

    async fn fill(
        self: &Rc<Self>,
        mut file: FileWriter,
        place: Place,
        sources: Vec<(Stretch, Source)>,
        may_stop: bool,
    ) -> Result<Pack, Failure> {
        let (settings, Stretch { category, offsets, .. }) = (self.settings(), sources[0].0.clone());
        let (level, merge_bytes) =
            (settings.config.tiers.level, settings.config.tiers.merge_size.0);
        let wanted = Wanted::new(0..u64::MAX, Vec::new());
        let pieces = self.fetches(stream::iter(sources).map(Ok), wanted, 1).try_buffered(1);
        let (urgency, next) = (&Cell::new(Urgency::Idle), Cell::new(offsets.start));
        let squeeze = |group: Vec<Arc<Block>>| {
            let (start, first) = (Instant::now(), next.replace(group[group.len() - 1].head.end));
            let work = move || (squeeze(&group, first, level), start.elapsed());
            self.compute(urgency.get(), work).map(|(squeezed, time)| {
                if time > STARVED_AFTER {
                    urgency.set(Urgency::Soon);
                }
                Ok(squeezed?)
            })
        };
        let groups = groups(pieces.map_ok(|piece| piece.1), BLOCKS_JOINED * settings.block_bytes);
        let mut blocks = Box::pin(groups.map_ok(squeeze).try_buffered((settings.cores / 4).max(2)));
        let mut writer = PackWriter::new(place, category.to_vec(), settings.host_name.clone());
        let start = self.io.now();
        while let Some(block) = blocks.try_next().await? {
            file.append(&writer.add(block)).await?;
            self.pace(start, writer.bytes()).await;
            let size = writer.bytes().max(writer.term_count * BYTES_PER_TERM_MIN);
            if may_stop && (size >= merge_bytes || writer.summary.heads.len() == BLOCKS_MAX) {
                break;
            }
        }
        let (rest, summary, summary_at) = self.compute(urgency.get(), || writer.finish()).await;
        file.append(&rest).await?;
        Ok(Pack::new(&summary, summary_at, file.finish().await?, Home::DataFolder))
    }
}
