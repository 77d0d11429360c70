//! Rewriting the extents of fragmented files, and those that keep a mostly dead object alive.

use std::rc::Rc;

use bytes::Bytes;
use foldhash::HashSet;
use roundhouse_formats::stored::volume::object::ObjectId;
use roundhouse_formats::stored::volume::rows::{Extent, Table, Usage};

use crate::data::{OWN_OBJECT_BYTES_MIN, Parcel, Trouble};
use crate::tree::Span;
use crate::{Errno, Result, Volume};

/// So many small extents in a row are worth joining.
const FRAGMENTS_MIN: usize = 16;

/// Bounds the copies that wait to share an object.
const COPIES_MAX: usize = 4096;

/// Spans of a file, and the one that is to take their place.
struct Copy {
    number: u64,
    spans: Vec<Span>,
    joined: Span,
    parcel: Rc<Parcel>,
}

impl Volume {
    /// Returns how many bytes were rewritten.
    pub(super) async fn compact(&self) -> Result<u64> {
        let (mut keys, mut sparse) = (Table::Objects.all(), HashSet::default());
        while let Some(page) = self.page::<Usage>(&mut keys).await? {
            let mostly_dead = page.iter().filter(|(_, usage)| usage.live < usage.bytes / 2);
            let objects = mostly_dead.map(|(key, _)| ObjectId(key.owner()));
            sparse.extend(objects.filter(|&object| !self.outbox.is_alive(object)));
        }
        let (mut keys, mut rewritten) = (Table::Extents.all(), 0);
        let mut copies = Vec::new();
        let (mut number, mut run) = (0, Vec::<Span>::new());
        while let Some(page) = self.page::<Extent>(&mut keys).await? {
            for row in &page {
                let (owner, span) = (row.0.owner(), Span::of_row(row));
                let continues = run.first().zip(run.last()).is_some_and(|(first, last)| {
                    let fits =
                        span.end().saturating_sub(first.start) <= self.outbox.object_bytes as u64;
                    owner == number && last.end() == span.start && fits
                });
                if !continues {
                    self.copy_run(number, &std::mem::take(&mut run), &sparse, &mut copies).await?;
                    rewritten += self.commit_copies(&mut copies, false).await?;
                    number = owner;
                }
                if (span.extent.len as usize) < OWN_OBJECT_BYTES_MIN
                    || sparse.contains(&span.extent.object)
                {
                    run.push(span);
                }
            }
        }
        self.copy_run(number, &run, &sparse, &mut copies).await?;
        rewritten += self.commit_copies(&mut copies, true).await?;
        self.counts.borrow_mut().compacted_bytes += rewritten;
        Ok(rewritten)
    }

    /// `run` is neighbouring spans of one file.
    async fn copy_run(
        &self,
        number: u64,
        run: &[Span],
        sparse: &HashSet<ObjectId>,
        copies: &mut Vec<Copy>,
    ) -> Result<()> {
        let is_moved =
            |span: &Span| run.len() >= FRAGMENTS_MIN || sparse.contains(&span.extent.object);
        for part in run.chunk_by(|a, b| is_moved(a) == is_moved(b)).filter(|it| is_moved(&it[0])) {
            copies.extend(self.copy(number, part).await?);
        }
        Ok(())
    }

    async fn copy(&self, number: u64, spans: &[Span]) -> Result<Option<Copy>> {
        let range = spans[0].start..spans[spans.len() - 1].end();
        self.make_room((range.end - range.start) as usize).await?;
        let data: Bytes = match self.read_spans(spans).await {
            Ok(pieces) => {
                Vec::from_iter(pieces.iter().map(|(_, piece)| &piece[..])).concat().into()
            }
            Err((span, trouble @ Trouble::Unreachable(_))) => {
                return Err(self.report(number, span, &trouble));
            }
            // One damaged file does not hold up the others.
            Err((span, trouble)) => {
                self.report(number, span, &trouble);
                return Ok(None);
            }
        };
        let len = data.len() as u32;
        let (parcel, offset) = if data.len() < OWN_OBJECT_BYTES_MIN {
            self.pack(&data).await?
        } else {
            (self.send(data), 0)
        };
        let joined = Span { start: range.start, extent: Extent { object: parcel.id, offset, len } };
        Ok(Some(Copy { number, spans: spans.into(), joined, parcel }))
    }

    /// Unless these are the last, waits for a whole object's worth: on a shared volume a commit
    /// costs an upload. A copy of what has changed meanwhile is dropped.
    async fn commit_copies(&self, copies: &mut Vec<Copy>, is_last: bool) -> Result<u64> {
        let has_left_first =
            copies.last().is_some_and(|last| last.parcel.id != copies[0].parcel.id);
        if !is_last && !has_left_first && copies.len() < COPIES_MAX {
            return Ok(0);
        }
        let mut rewritten = 0;
        for Copy { number, spans, joined, parcel } in copies.drain(..) {
            self.make_safe(&parcel, || self.outbox.is_stalled.get()).await?;
            let replaced = self.transact(async |it| {
                let mut inode = it.inode(number).await?;
                if it.spans(number, &(joined.start..joined.end())).await? != spans {
                    return Err(Errno::ENOENT);
                }
                it.map(number, &mut inode, joined).await?;
                it.save(number, &inode);
                Ok(joined.extent.len.into())
            });
            rewritten += match replaced.await {
                Err(Errno::ENOENT) => 0,
                outcome => outcome?,
            };
        }
        Ok(rewritten)
    }
}
