//! Reading a category, and the offsets that named consumers keep here.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::category::Segment;
use roundhouse_formats::stored::journal::Note;
use roundhouse_formats::stored::messages::{Block, BlockHead, Codec};
use roundhouse_io::{Fault, yield_now};

use crate::Collector;
use crate::category::Category;
use crate::segments::SegmentReader;
use crate::settings::shown;
use crate::text::Printer;
use crate::tiers::Archive;

const PAGE_BYTES_MAX: usize = 1 << 20;
const WAIT_MAX: Duration = Duration::from_secs(30);
const CONSUMERS_MAX: usize = 1024;
const CONSUMER_NAME_BYTES_MAX: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Start {
    Offset(u64),
    /// The first message that arrived at or after this many milliseconds since 1970.
    Time(u64),
    /// Where this consumer left off, or else the oldest message.
    Consumer(Vec<u8>),
    End,
}

#[derive(Clone, Debug)]
pub struct Query {
    pub category: Vec<u8>,
    pub start: Start,
    /// How long to wait if there is nothing to read yet, or no such category.
    pub wait: Duration,
}

/// The messages at `from..next` are in `blocks`, which may also hold earlier ones.
#[derive(Debug, Default)]
pub struct Page {
    pub blocks: Vec<Arc<Block>>,
    pub from: u64,
    pub next: u64,
    /// The category's end.
    pub end: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("there is no category {0}")]
    NoCategory(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Disk(String),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Disk(fault.with_advice())
    }
}

impl From<Damage> for Failure {
    fn from(damage: Damage) -> Self {
        Self::Disk(format!("a block of messages cannot be read: {damage}"))
    }
}

impl Page {
    /// Renders the messages before offset `end`.
    pub fn print(&self, end: u64, printer: &mut Printer, out: &mut Vec<u8>) -> Result<(), Damage> {
        let mut scratch = Vec::new();
        out.reserve(self.blocks.iter().map(|block| block.head.plain_bytes as usize).sum());
        for block in self.blocks.iter().filter(|block| block.head.first < end) {
            let messages =
                block.messages(&mut scratch)?.filter(|it| (self.from..end).contains(&it.offset));
            messages.for_each(|message| printer.print(message, out));
        }
        Ok(())
    }
}

impl Collector {
    /// About `bytes_max` of consecutive blocks, from the first that holds `offset` or a later one.
    /// They may hold messages that are not committed yet.
    pub(crate) async fn blocks_from(
        &self,
        category: &Category,
        offset: u64,
        bytes_max: usize,
    ) -> Result<Vec<Arc<Block>>, Fault> {
        let listed = || {
            let segments = &category.state.borrow().segments;
            segments.get(segments.partition_point(|it| it.end <= offset)).copied()
        };
        while let Some(segment) = listed() {
            let _turn = self.segments.reads.acquire().await;
            let read = self.read_segment(category, segment, offset, bytes_max).await;
            // Otherwise it was deleted meanwhile.
            if read.is_ok() || listed().is_some_and(|now| now.id == segment.id) {
                return read;
            }
        }
        let (state, mut bytes) = (category.state.borrow(), 0);
        let fits = |block: &&Arc<Block>| {
            let before = bytes;
            bytes += block.body.len();
            before < bytes_max
        };
        Ok(state.tail.from(offset).take_while(fits).cloned().collect())
    }

    /// As [`blocks_from`](Self::blocks_from), in any tier.
    async fn page_from(
        &self,
        category: &Category,
        offset: u64,
    ) -> Result<Vec<Arc<Block>>, Failure> {
        let is_in_pack = || category.state.borrow().is_next_in_pack(offset);
        if !is_in_pack() {
            let blocks = self.blocks_from(category, offset, PAGE_BYTES_MAX).await?;
            if !is_in_pack() {
                return Ok(blocks);
            }
        }
        let name = Arc::from(&*category.name);
        let read = async move |archive: Rc<Archive>| archive.first_piece(name, offset, 0).await;
        Ok(self.logs().in_archive(true, read).await?.map(|piece| piece.1).unwrap_or_default())
    }

    async fn read_segment(
        &self,
        category: &Category,
        segment: Segment,
        offset: u64,
        bytes_max: usize,
    ) -> Result<Vec<Arc<Block>>, Fault> {
        let is_past = |head: &BlockHead| head.end > offset;
        let ahead = (bytes_max + self.pool.block_bytes) as u64;
        let mut reader = SegmentReader::open(&self.io, &self.shared.folder, segment, ahead).await?;
        let hint = category.state.borrow().hints.get(segment.id, offset);
        match hint {
            Some(spot) => reader.spot = spot,
            None => reader.seek(&is_past).await?,
        }
        let (mut blocks, mut bytes, mut last) = (Vec::new(), 0, None);
        while bytes < bytes_max {
            let spot = reader.spot;
            let block = match reader.next().await {
                // What comes before damage can still be read.
                Err(_) if !blocks.is_empty() => break,
                read => read?,
            };
            let Some(block) = block else { break };
            if is_past(&block.head) {
                (bytes, last) = (bytes + block.body.len(), Some((spot, block.head.end)));
                blocks.push(Arc::new(block));
            }
            if blocks.len() % 8 == 7 {
                yield_now().await;
            }
        }
        let hints = &mut category.state.borrow_mut().hints;
        last.into_iter().for_each(|(spot, end)| hints.add(segment.id, spot, end));
        hints.add(segment.id, reader.spot, reader.spot.first + 1);
        Ok(blocks)
    }

    async fn offset_at(&self, category: &Category, time: u64) -> Result<u64, Failure> {
        let (name, end) = (Arc::from(&*category.name), category.state.borrow().committed.offset);
        let find = async move |archive: Rc<Archive>| archive.offset_at(name, time).await;
        Ok(self.logs().in_archive(true, find).await?.map_or(end, |offset| offset.min(end)))
    }

    pub(crate) fn existing(&self, name: &[u8]) -> Result<Rc<Category>, Failure> {
        self.find(name).ok_or_else(|| Failure::NoCategory(shown(name)))
    }

    pub(crate) async fn read(self: &Rc<Self>, query: Query) -> Result<Page, Failure> {
        let (name, wait) = (&query.category, query.wait.min(WAIT_MAX));
        let is_awaited = self.find(name).is_none() && !wait.is_zero();
        if is_awaited {
            let made = async {
                while self.find(name).is_none() {
                    self.category_made.notified().await;
                }
            };
            self.at_most(wait, made).await;
            if self.find(name).is_none() {
                let next = if let Start::Offset(offset) = query.start { offset } else { 0 };
                return Ok(Page { from: next, next, ..Page::default() });
            }
        }
        let category = self.existing(name)?;
        let end = || category.state.borrow().committed.offset;
        let from = match query.start {
            Start::Offset(offset) => offset,
            Start::Time(time) => self.offset_at(&category, time).await?,
            Start::End if is_awaited => 0,
            Start::End => end(),
            Start::Consumer(consumer) => {
                let offset = category.state.borrow().consumers.get(&consumer).copied();
                self.committed().await;
                offset.unwrap_or(0)
            }
        };
        let first = || category.state.borrow().first().max(from);
        if first() >= end() && !wait.is_zero() {
            self.at_most(wait, category.grown.notified()).await;
        }
        let (from, end) = (first(), end());
        let mut blocks = match from < end {
            true => self.page_from(&category, from).await?,
            false => Vec::new(),
        };
        blocks.retain(|block| block.head.first < end);
        let from = blocks.first().map_or(from, |block| from.max(block.head.first));
        for block in &mut blocks {
            let BlockHead { first, codec, .. } = block.head;
            if block.head.end > end || first < from && codec == Codec::Plain {
                *block = block.part(from..end)?.into();
            }
        }
        let next = blocks.last().map_or(from.max(end), |block| block.head.end);
        Ok(Page { blocks, from, next, end })
    }

    /// With no offset, the consumer is forgotten.
    pub(crate) async fn commit_consumer(
        self: &Rc<Self>,
        name: &[u8],
        consumer: Vec<u8>,
        offset: Option<u64>,
    ) -> Result<(), Failure> {
        let category = self.existing(name)?;
        let refusal = {
            let state = category.state.borrow();
            let (end, is_new) = (state.committed.offset, !state.consumers.contains_key(&consumer));
            match offset {
                _ if !(1..=CONSUMER_NAME_BYTES_MAX).contains(&consumer.len()) => {
                    Some(format!("a consumer's name has 1 to {CONSUMER_NAME_BYTES_MAX} bytes"))
                }
                Some(offset) if offset > end => {
                    Some(format!("offset {offset} is past the end of {}, {end}", shown(name)))
                }
                Some(_) if is_new && state.consumers.len() >= CONSUMERS_MAX => {
                    Some(format!("a category can have {CONSUMERS_MAX} consumers"))
                }
                _ => None,
            }
        };
        refusal.map_or(Ok(()), |cause| Err(Failure::Invalid(cause)))?;
        self.note(&category, Note::Consumer(consumer, offset)).await.map_err(Failure::Disk)
    }

    /// Gives up the built-in store's messages before `start`, and returns that offset.
    pub(crate) async fn trim(self: &Rc<Self>, name: &[u8], start: Start) -> Result<u64, Failure> {
        let category = self.existing(name)?;
        let end = category.state.borrow().committed.offset;
        let before = match start {
            Start::Offset(offset) => offset.min(end),
            Start::Time(time) => self.offset_at(&category, time).await?,
            Start::End => end,
            Start::Consumer(_) => return Err(Failure::Invalid("give an offset or a time".into())),
        };
        let trim = || {
            let mut standing = category.state.borrow().standing.clone();
            crate::category::trim(&mut standing.kept, before);
            self.try_note(&category, &Note::Standing(standing))
        };
        self.with_room(trim).await.map_err(Failure::Disk)?;
        self.committed().await;
        self.checkpoints.request();
        self.shared.tiers.mover_is_wanted.notify_one();
        Ok(before)
    }
}
