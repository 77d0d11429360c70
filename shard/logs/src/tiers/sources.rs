//! A category's blocks in order, whichever tier has them. Reads, searches and moves all take them
//! from here.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use futures::future::{LocalBoxFuture, ready};
use futures::stream::{self, LocalBoxStream};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt};
use roundhouse_formats::search::Term;
use roundhouse_formats::stored::catalog::Pack;
use roundhouse_formats::stored::category::Segment;
use roundhouse_formats::stored::messages::{Block, BlockHead};
use roundhouse_io::workers::Urgency;

use super::Archive;
use super::packs::PackReader;
use crate::Failure;
use crate::segments::SegmentReader;
use crate::settings::{locked, owner};

/// A piece unpacks to about this many of a segment's blocks: 4 MiB.
const PIECE_BLOCKS: usize = 64;
const READ_AHEAD_BLOCKS: usize = 16;

pub(crate) enum Source {
    Pack(Pack),
    Segment(Segment),
    Tail(Vec<Arc<Block>>),
}

/// Some offsets of a category, of which the reader wants all up to `end`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stretch {
    pub category: Arc<[u8]>,
    pub offsets: Range<u64>,
    pub end: u64,
}

/// The blocks of a stretch that may hold what is wanted. They may also hold other offsets.
pub(crate) struct Piece(pub Stretch, pub Vec<Arc<Block>>);

pub(crate) type Fetch = LocalBoxFuture<'static, Result<Piece, Failure>>;

pub(crate) struct Wanted {
    pub times: Range<u64>,
    pub terms: Vec<Term>,
    /// Counted as the reading goes on.
    pub skipped_blocks: Cell<u64>,
    pub downloaded_bytes: Cell<u64>,
}

impl Wanted {
    pub fn new(times: Range<u64>, terms: Vec<Term>) -> Rc<Self> {
        Rc::new(Self { times, terms, skipped_blocks: 0.into(), downloaded_bytes: 0.into() })
    }

    fn admits(&self, head: &BlockHead, offsets: &Range<u64>) -> bool {
        head.is_within(&self.times) && head.first < offsets.end && offsets.start < head.end
    }
}

impl Source {
    fn offsets(&self) -> Range<u64> {
        match self {
            Self::Pack(pack) => pack.offsets.clone(),
            Self::Segment(segment) => segment.first..segment.end,
            Self::Tail(blocks) => (blocks.first().zip(blocks.last()))
                .map_or(0..0, |(first, last)| first.head.first..last.head.end),
        }
    }
}

impl Stretch {
    /// Takes off the offsets before `offset`.
    fn take_until(&mut self, offset: u64) -> Self {
        let offset = offset.clamp(self.offsets.start, self.offsets.end);
        let start = std::mem::replace(&mut self.offsets.start, offset);
        Self { offsets: start..offset, ..self.clone() }
    }
}

/// Gives each source the offsets that no earlier one has. Of two that start alike, the first wins.
pub(crate) fn share_out(mut whole: Stretch, mut sources: Vec<Source>) -> Vec<(Stretch, Source)> {
    sources.sort_by_key(|source| source.offsets().start);
    let shares = sources.into_iter().map(|source| {
        whole.take_until(source.offsets().start);
        (whole.take_until(source.offsets().end), source)
    });
    shares.filter(|(stretch, _)| !stretch.offsets.is_empty()).collect()
}

impl Archive {
    /// Where the committed messages at `offsets` and `times` are now.
    pub(crate) async fn sources(
        &self,
        category: Arc<[u8]>,
        offsets: Range<u64>,
        times: Range<u64>,
    ) -> Result<Vec<(Stretch, Source)>, Failure> {
        let (name, from, then) = (category.clone(), offsets.start, times.clone());
        let core = owner(&name, self.settings().cores);
        let view = self.logs.on(core, async move |core| core.view(&name, from, &then)).await?;
        // Taken second, since a segment goes only after its pack has come.
        let packs = locked(&self.desk().catalog).of(&category);
        let is_wanted = |it: &&Pack| {
            it.offsets.end > from && it.last_time >= times.start && it.first_time < times.end
        };
        let sources = (packs.iter().filter(is_wanted).cloned().map(Source::Pack))
            .chain(view.segments.into_iter().map(Source::Segment))
            .chain([Source::Tail(view.tail)]);
        let end = view.offsets.end.min(offsets.end);
        let whole = Stretch { category, offsets: view.offsets.start.min(end)..end, end };
        Ok(share_out(whole, sources.collect()))
    }

    /// Each fetch starts when it is first polled. Together they cover every stretch, in order.
    /// The indexes of `ahead` packs are read at once.
    pub(crate) fn fetches(
        self: &Rc<Self>,
        sources: impl Stream<Item = Result<(Stretch, Source), Failure>> + 'static,
        wanted: Rc<Wanted>,
        ahead: usize,
    ) -> LocalBoxStream<'static, Result<Fetch, Failure>> {
        let this = self.clone();
        let plan = move |(stretch, source)| {
            let (this, wanted) = (this.clone(), wanted.clone());
            async move {
                Ok(match source {
                    Source::Pack(pack) => {
                        let fetches = this.plan_pack(pack.into(), stretch, wanted).await?;
                        stream::iter(fetches).map(Ok).boxed_local()
                    }
                    Source::Segment(segment) => this.walk_segment(segment, stretch, wanted),
                    Source::Tail(blocks) => {
                        let pieces = this.split_tail(&blocks, stretch).into_iter();
                        stream::iter(pieces).map(|it| Ok(ready(Ok(it)).boxed_local())).boxed_local()
                    }
                })
            }
        };
        sources.map_ok(plan).try_buffered(ahead).try_flatten().boxed_local()
    }

    fn split_tail(&self, blocks: &[Arc<Block>], mut left: Stretch) -> Vec<Piece> {
        let piece = |blocks: &[Arc<Block>]| {
            Piece(left.take_until(blocks[blocks.len() - 1].head.end), blocks.into())
        };
        blocks.chunks(PIECE_BLOCKS).map(piece).filter(|it| !it.0.offsets.is_empty()).collect()
    }

    async fn plan_pack(
        self: Rc<Self>,
        pack: Rc<Pack>,
        mut left: Stretch,
        wanted: Rc<Wanted>,
    ) -> Result<Vec<Fetch>, Failure> {
        let reader =
            PackReader { archive: &self, pack: &pack, downloaded_bytes: &wanted.downloaded_bytes };
        let summary = reader.summary().await?;
        let candidates = reader.candidates(&summary, &wanted.terms).await?;
        // Neighbours share a request.
        let (mut groups, mut plain_bytes) = (Vec::<Range<usize>>::new(), 0);
        let heads = summary.heads.iter().enumerate();
        for (at, head) in heads.filter(|(_, head)| wanted.admits(head, &left.offsets)) {
            plain_bytes += head.plain_bytes as usize;
            let has_room = plain_bytes <= PIECE_BLOCKS * self.settings().block_bytes;
            match groups.last_mut().filter(|last| last.end == at && has_room) {
                _ if !candidates[at] => wanted.skipped_blocks.update(|count| count + 1),
                Some(last) => last.end += 1,
                None => {
                    groups.push(at..at + 1);
                    plain_bytes = head.plain_bytes as usize;
                }
            }
        }
        let fetch = |group: Range<usize>| {
            let stretch = left.take_until(summary.heads[group.end - 1].end);
            let (this, pack, wanted) = (self.clone(), pack.clone(), wanted.clone());
            let bounds = summary.bounds[group.start..=group.end].to_vec();
            Box::pin(async move {
                let downloaded_bytes = &wanted.downloaded_bytes;
                let reader = PackReader { archive: &this, pack: &pack, downloaded_bytes };
                Ok(Piece(stretch, reader.blocks(&bounds).await?))
            }) as Fetch
        };
        let mut fetches = Vec::from_iter(groups.into_iter().map(fetch));
        if !left.offsets.is_empty() {
            fetches.push(ready(Ok(Piece(left, Vec::new()))).boxed_local());
        }
        Ok(fetches)
    }

    fn walk_segment(
        self: Rc<Self>,
        segment: Segment,
        stretch: Stretch,
        wanted: Rc<Wanted>,
    ) -> LocalBoxStream<'static, Result<Fetch, Failure>> {
        let step = move |(reader, mut left): (Option<SegmentReader>, Stretch)| {
            let (this, wanted) = (self.clone(), wanted.clone());
            async move {
                if left.offsets.is_empty() {
                    return Ok(None);
                }
                let (block_bytes, offsets) = (this.settings().block_bytes, left.offsets.clone());
                let is_past =
                    |it: &BlockHead| it.end > offsets.start && it.last_time >= wanted.times.start;
                let mut reader = match reader {
                    Some(reader) => reader,
                    None => {
                        let (folder, ahead) =
                            (&this.logs.0.folder, READ_AHEAD_BLOCKS * block_bytes);
                        let mut new =
                            SegmentReader::open(&this.io, folder, segment, ahead as u64).await?;
                        if offsets.start > segment.first || wanted.times.start > segment.first_time
                        {
                            new.seek(is_past).await?;
                        }
                        new
                    }
                };
                let (mut blocks, mut plain_bytes, mut reached) = (Vec::new(), 0, offsets.start);
                while plain_bytes < PIECE_BLOCKS * block_bytes && reached < offsets.end {
                    match reader.next().await? {
                        Some(block) if !is_past(&block.head) => {}
                        Some(block) if wanted.admits(&block.head, &offsets) => {
                            plain_bytes += block.head.plain_bytes as usize;
                            reached = block.head.end;
                            blocks.push(Arc::new(block));
                        }
                        _ => reached = offsets.end,
                    }
                }
                let piece = Piece(left.take_until(reached), blocks);
                Ok(Some((ready(Ok(piece)).boxed_local(), (Some(reader), left))))
            }
        };
        stream::try_unfold((None, stretch), step).boxed_local()
    }

    /// The first blocks with a message at or after both `offset` and `time`, if there are any.
    pub(crate) async fn first_piece(
        self: &Rc<Self>,
        category: Arc<[u8]>,
        offset: u64,
        time: u64,
    ) -> Result<Option<Piece>, Failure> {
        let attempt = async || {
            let sources = self.sources(category.clone(), offset..u64::MAX, time..u64::MAX).await?;
            let wanted = Wanted::new(time..u64::MAX, Vec::new());
            let pieces = self.fetches(stream::iter(sources).map(Ok), wanted, 1).try_buffered(1);
            pieces.try_filter(|piece| ready(!piece.1.is_empty())).try_next().await
        };
        // The first attempt may have met a file that a move has just deleted.
        match attempt().await {
            Err(Failure::Disk(_)) => attempt().await,
            read => read,
        }
    }

    /// That of the first message which arrived at or after `time`.
    pub(crate) async fn offset_at(
        self: &Rc<Self>,
        category: Arc<[u8]>,
        time: u64,
    ) -> Result<Option<u64>, Failure> {
        let Some(Piece(_, blocks)) = self.first_piece(category, 0, time).await? else {
            return Ok(None);
        };
        let find = move || {
            let mut scratch = Vec::new();
            let found = blocks[0].messages(&mut scratch)?.find(|it| it.stamp.time >= time);
            Ok(found.map(|message| message.offset))
        };
        self.compute(Urgency::Soon, find).await
    }
}
