//! Which object holds each range of a file, and how much of each object is still wanted.

use std::ops::Range;

use roundhouse_formats::stored::volume::rows::{Extent, Inode, Key, Table, Usage};

use crate::kv::Transaction;
use crate::{Result, Volume};

/// Up to this many, making a hole is one commit, which any database takes.
const SPANS_AT_ONCE_MAX: usize = 4096;

/// An extent and its place in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: u64,
    pub extent: Extent,
}

impl Span {
    pub fn of_row((key, extent): &(Key, Extent)) -> Self {
        Self { start: key.number() - u64::from(extent.len), extent: *extent }
    }

    pub fn end(&self) -> u64 {
        self.start + u64::from(self.extent.len)
    }

    /// Its part of the object's data.
    pub fn in_object(&self) -> Range<usize> {
        self.extent.offset as usize..(self.extent.offset + self.extent.len) as usize
    }

    pub fn within(&self, range: &Range<u64>) -> Option<Self> {
        let (start, end) = (self.start.max(range.start), self.end().min(range.end));
        (start < end).then(|| {
            let (offset, len) =
                (self.extent.offset + (start - self.start) as u32, (end - start) as u32);
            Self { start, extent: Extent { offset, len, ..self.extent } }
        })
    }

    fn key(&self, number: u64) -> Key {
        Table::Extents.numbered(number, self.end())
    }
}

impl Transaction<'_> {
    /// The first spans that end after `offset`.
    pub(crate) async fn spans_from(
        &self,
        number: u64,
        offset: u64,
        limit: usize,
    ) -> Result<Vec<Span>> {
        let from = Table::Extents.numbered(number, offset).successor();
        let rows = self.scan(from..Table::Extents.of(number).end, limit).await?;
        Ok(rows.iter().map(Span::of_row).collect())
    }

    /// The whole spans that overlap `range`.
    pub(crate) async fn spans(&self, number: u64, range: &Range<u64>) -> Result<Vec<Span>> {
        let (mut spans, mut reached, mut limit) = (Vec::new(), range.start, 2);
        while reached < range.end {
            let found = self.spans_from(number, reached, limit).await?;
            reached = found.get(limit - 1).map_or(u64::MAX, Span::end);
            spans.extend(found.into_iter().take_while(|span| span.start < range.end));
            limit = (4 * limit).min(512);
        }
        Ok(spans)
    }

    /// Makes `range` a hole.
    pub(crate) async fn unmap(
        &mut self,
        number: u64,
        inode: &mut Inode,
        range: Range<u64>,
    ) -> Result<()> {
        for span in self.spans(number, &range).await? {
            self.delete(span.key(number));
            for kept in [0..range.start, range.end..u64::MAX].iter().flat_map(|it| span.within(it))
            {
                self.put(kept.key(number), &kept.extent);
            }
            if let Some(removed) = span.within(&range) {
                self.count_use(inode, removed.extent, -1).await?;
            }
        }
        Ok(())
    }

    /// Puts `span` in place of what was there.
    pub(crate) async fn map(
        &mut self,
        number: u64,
        inode: &mut Inode,
        mut span: Span,
    ) -> Result<()> {
        self.count_use(inode, span.extent, 1).await?;
        self.unmap(number, inode, span.start..span.end()).await?;
        let before_key = Table::Extents.numbered(number, span.start);
        if let Some(before) = self.get::<Extent>(&before_key).await?
            && (before.object, before.offset + before.len)
                == (span.extent.object, span.extent.offset)
        {
            self.delete(before_key);
            span.start -= u64::from(before.len);
            span.extent = Extent { len: before.len + span.extent.len, ..before };
        }
        self.put(span.key(number), &span.extent);
        Ok(())
    }

    async fn count_use(&mut self, inode: &mut Inode, extent: Extent, sign: i32) -> Result<()> {
        let (key, change) = (Table::Objects.key(extent.object.0), sign * extent.len as i32);
        let dead_key = Table::Dead.key(extent.object.0);
        let mut usage = match self.get::<Usage>(&key).await? {
            Some(usage) => usage,
            // An object that is still being filled can die and then be used again.
            None => {
                self.delete(dead_key.clone());
                Usage::default()
            }
        };
        usage.bytes = usage.bytes.max(extent.offset + extent.len);
        usage.live = usage.live.strict_add_signed(change);
        if usage.live == 0 {
            self.delete(key);
            self.put(dead_key, &usage.bytes);
        } else {
            self.put(key, &usage);
        }
        inode.stored = inode.stored.strict_add_signed(change.into());
        self.change_totals(|all| all.bytes = all.bytes.strict_add_signed(change.into()))
            .await
            .map(drop)
    }
}

impl Volume {
    /// Makes holes in `range` until one commit can do the rest.
    pub(crate) async fn unmap_most(&self, number: u64, range: &Range<u64>) -> Result<()> {
        let step = async |it: &mut Transaction<'_>| {
            let mut inode = it.inode(number).await?;
            // A scan's cost goes by its limit, and most files have few spans.
            for limit in [2, 64, SPANS_AT_ONCE_MAX] {
                let spans = it.spans_from(number, range.start, limit).await?;
                match spans.get(limit - 1).filter(|last| last.end() < range.end) {
                    None => return Ok(false),
                    Some(last) if limit == SPANS_AT_ONCE_MAX => {
                        it.unmap(number, &mut inode, range.start..last.end()).await?
                    }
                    Some(_) => {}
                }
            }
            it.save(number, &inode);
            Ok(true)
        };
        while self.transact(step).await? {
            roundhouse_io::yield_now().await;
        }
        Ok(())
    }
}
