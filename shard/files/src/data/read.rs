//! Reading: extents, with the writes that are still in memory laid over them.

use std::cell::Cell;
use std::ops::Range;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};

use super::{Trouble, Urgency};
use crate::tree::Span;
use crate::{Errno, Result, Volume};

/// The kernel's own reads ahead may arrive this far out of order.
const SLACK_BYTES: u64 = 256 << 10;
/// So much must be read in a row before anything is read ahead.
const STREAK_BYTES_MIN: u64 = 256 << 10;
const AHEAD_BYTES_MAX: u64 = 48 << 20;
const STEP_BYTES_MAX: u64 = 4 << 20;
const WARMING_SPANS: usize = 6;

/// How one reader has been moving through a file.
#[derive(Debug, Default)]
pub struct ReadAhead {
    next: Cell<u64>,
    streak_bytes: Cell<u64>,
    /// All before this has been asked for.
    reached: Cell<u64>,
}

impl ReadAhead {
    /// What to ask for beyond `read`, if it is time.
    fn after(&self, read: &Range<u64>) -> Option<Range<u64>> {
        let len = read.end - read.start;
        if read.start.abs_diff(self.next.get()) > SLACK_BYTES.min(4 * len) {
            self.streak_bytes.set(0);
            self.reached.set(0);
        }
        self.next.set(read.end);
        let streak = self.streak_bytes.replace(self.streak_bytes.get() + len);
        let distance = (4 * streak).min(AHEAD_BYTES_MAX);
        let step = (distance / 2).max(1).next_power_of_two().min(STEP_BYTES_MAX);
        let ahead = self.reached.get().max(read.start)..(read.end + distance) / step * step;
        (streak >= STREAK_BYTES_MIN && !ahead.is_empty()).then_some(ahead)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warmed {
    pub files: u64,
    pub bytes: u64,
    pub downloaded_bytes: u64,
    /// Whether the files are more than the cache can hold.
    pub overflowed: bool,
}

impl Volume {
    /// The bytes at `offset`, in pieces; fewer than `len` only at the end of the file.
    pub async fn read(
        &self,
        number: u64,
        offset: u64,
        len: usize,
        reader: &ReadAhead,
    ) -> Result<Vec<Bytes>> {
        let mut missed = None;
        loop {
            // Taken first, so that a commit in between cannot hide a write from both.
            let end = offset.saturating_add(len as u64);
            let patches = self.unsaved_bytes(number, &(offset..end));
            let unsaved_end = self.unsaved_extent(number).map_or(0, |unsaved| unsaved.end);
            let (range, mut spans) = self
                .transact(async |it| {
                    let range =
                        offset..end.min(it.inode(number).await?.size.max(unsaved_end)).max(offset);
                    Ok((range.clone(), it.spans(number, &range).await?))
                })
                .await?;
            if let Some(ahead) = reader.after(&range) {
                reader.reached.set(self.read_ahead(number, ahead).await?);
            }
            spans = spans.iter().filter_map(|span| span.within(&range)).collect();
            spans.retain(|span| {
                !patches
                    .iter()
                    .any(|(at, data)| *at <= span.start && span.end() <= at + data.len() as u64)
            });
            match self.read_spans(&spans).await {
                Ok(stored) => {
                    self.counts.borrow_mut().read_bytes += range.end - range.start;
                    return Ok(assemble(&range, stored, patches));
                }
                // It may have been overwritten or compacted, and collected, since the lookup.
                Err((span, Trouble::Missing)) if missed.replace(span) != Some(span) => {
                    self.refresh().await?
                }
                Err((span, trouble)) => return Err(self.report(number, span, &trouble)),
            }
        }
    }

    pub(crate) fn report(&self, number: u64, span: Span, trouble: &Trouble) -> Errno {
        self.counts.borrow_mut().bucket_damaged +=
            u64::from(!matches!(trouble, Trouble::Unreachable(_)));
        let (name, address) = (span.extent.object.name(), &self.bucket.address);
        tracing::error!("inode {number} needs the object {name} in {address}, which {trouble}");
        Errno::EIO
    }

    /// The bytes of `spans`, each piece with its place in the file.
    pub(crate) async fn read_spans(
        &self,
        spans: &[Span],
    ) -> std::result::Result<Vec<(u64, Bytes)>, (Span, Trouble)> {
        let read = async |span: &Span| {
            let object = span.extent.object;
            let Some(bytes) = self.outbox.read(object, span.in_object()) else {
                return self.chunks.read(object, span.in_object()).await.map_err(|it| (*span, it));
            };
            self.chunks.hits.update(|count| count + 1);
            Ok(vec![bytes])
        };
        let mut placed = Vec::new();
        for (span, pieces) in spans.iter().zip(try_join_all(spans.iter().map(read)).await?) {
            let mut at = span.start;
            placed.extend(pieces.into_iter().map(|piece| {
                at += piece.len() as u64;
                (at - piece.len() as u64, piece)
            }));
        }
        Ok(placed)
    }

    /// Returns how far it got.
    async fn read_ahead(&self, number: u64, range: Range<u64>) -> Result<u64> {
        if !self.chunks.has_room_ahead() {
            return Ok(range.start);
        }
        let spans = self.transact(async |it| it.spans(number, &range).await).await?;
        for span in spans.iter().filter_map(|span| span.within(&range)) {
            if !self.chunks.has_room_ahead() {
                return Ok(span.start);
            } else if !self.outbox.is_alive(span.extent.object) {
                self.chunks.read_ahead(span.extent.object, span.in_object());
            }
        }
        Ok(range.end)
    }

    /// The first offset from `offset` on that is in a hole, or that is not.
    pub async fn seek(&self, number: u64, offset: u64, hole: bool) -> Result<u64> {
        self.commit_writes(number, Urgency::Now).await?;
        self.transact(async |it| {
            let (size, mut at) = (it.inode(number).await?.size, offset);
            if offset >= size {
                return Err(Errno::ENXIO);
            }
            loop {
                match it.spans_from(number, at, 1).await?.first() {
                    Some(span) if hole && span.start <= at => at = span.end(),
                    _ if hole => return Ok(at),
                    next => return next.map(|span| span.start.max(at)).ok_or(Errno::ENXIO),
                }
            }
        })
        .await
    }

    /// Loads the files at or below `path` into the cache.
    pub async fn warm(&self, path: &[u8]) -> Result<Warmed> {
        let (mut warmed, mut files) = (Warmed::default(), Vec::new());
        self.walk(&self.in_subdir(path), async |_, number| {
            files.push(number);
            Ok(())
        })
        .await?;
        // Files that were made together share objects.
        files.sort_unstable();
        files.dedup();
        let mut loading = FuturesUnordered::new();
        let load = async |number, span: Span| {
            match self.chunks.warm(span.extent.object, span.in_object()).await {
                // The file has changed meanwhile, or else a read will say what is wrong.
                Err(Trouble::Missing) => Ok(0),
                fetched => fetched.map_err(|trouble| self.report(number, span, &trouble)),
            }
        };
        let mut fetched = Vec::new();
        for &number in &files {
            let spans = self.transact(async |it| it.spans(number, &(0..u64::MAX)).await).await;
            for span in spans.unwrap_or_default() {
                warmed.bytes += u64::from(span.extent.len);
                if !self.outbox.is_alive(span.extent.object) && fetched.iter().all(Result::is_ok) {
                    loading.push(load(number, span));
                }
                if loading.len() == WARMING_SPANS {
                    let so_far = fetched.drain(..).chain(loading.next().await).sum();
                    fetched.push(so_far);
                }
            }
            roundhouse_io::yield_now().await;
        }
        fetched.extend(loading.collect::<Vec<_>>().await);
        warmed.downloaded_bytes = fetched.into_iter().sum::<Result<u64>>()?;
        let overflowed = warmed.bytes > self.chunks.cache.usage().bytes + self.staged_bytes();
        Ok(Warmed { files: files.len() as u64, overflowed, ..warmed })
    }
}

/// Fills `range` from `stored`, zeros between them, and `patches` over both.
fn assemble(
    range: &Range<u64>,
    stored: Vec<(u64, Bytes)>,
    patches: Vec<(u64, Bytes)>,
) -> Vec<Bytes> {
    let len = (range.end - range.start) as usize;
    let covered: usize = stored.iter().map(|(_, piece)| piece.len()).sum();
    if patches.is_empty() && covered == len && stored.len() <= 64 {
        return stored.into_iter().map(|(_, piece)| piece).collect();
    }
    let mut whole = vec![0; len];
    for (at, piece) in stored.into_iter().chain(patches) {
        whole[(at - range.start) as usize..][..piece.len()].copy_from_slice(&piece);
    }
    vec![whole.into()]
}
