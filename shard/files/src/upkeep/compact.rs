//! Rewriting the extents of fragmented files, and those that keep a mostly dead object alive.

use bytes::Bytes;
use foldhash::HashSet;
use roundhouse_formats::stored::volume::object::ObjectId;
use roundhouse_formats::stored::volume::rows::{Extent, Table, Usage};

use crate::data::{OWN_OBJECT_BYTES_MIN, Trouble};
use crate::tree::Span;
use crate::{Errno, Result, Volume};

/// So many small extents in a row are worth joining.
const FRAGMENTS_MIN: usize = 16;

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
                    rewritten +=
                        self.compact_run(number, &std::mem::take(&mut run), &sparse).await?;
                    number = owner;
                }
                if (span.extent.len as usize) < OWN_OBJECT_BYTES_MIN
                    || sparse.contains(&span.extent.object)
                {
                    run.push(span);
                }
            }
        }
        rewritten += self.compact_run(number, &run, &sparse).await?;
        self.counts.borrow_mut().compacted_bytes += rewritten;
        Ok(rewritten)
    }

    /// `run` is neighbouring spans of one file.
    async fn compact_run(
        &self,
        number: u64,
        run: &[Span],
        sparse: &HashSet<ObjectId>,
    ) -> Result<u64> {
        if run.len() >= FRAGMENTS_MIN {
            return self.rewrite(number, run).await;
        }
        let (is_sparse, mut rewritten) = (|span: &Span| sparse.contains(&span.extent.object), 0);
        for part in run.chunk_by(|a, b| is_sparse(a) == is_sparse(b)).filter(|it| is_sparse(&it[0]))
        {
            rewritten += self.rewrite(number, part).await?;
        }
        Ok(rewritten)
    }

    /// Joins `spans` into one, unless the file changes there meanwhile.
    async fn rewrite(&self, number: u64, spans: &[Span]) -> Result<u64> {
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
                return Ok(0);
            }
        };
        let len = data.len() as u32;
        let (parcel, offset) = if data.len() < OWN_OBJECT_BYTES_MIN {
            self.pack(&data).await?
        } else {
            let parcel = self.send(data);
            self.await_bucket(|| parcel.is_uploaded.get()).await?;
            (parcel, 0)
        };
        let joined = Span { start: range.start, extent: Extent { object: parcel.id, offset, len } };
        let replaced = self.transact(async |it| {
            let mut inode = it.inode(number).await?;
            if it.spans(number, &range).await? != spans {
                return Err(Errno::ENOENT);
            }
            it.map(number, &mut inode, joined).await?;
            it.save(number, &inode);
            Ok(len.into())
        });
        match replaced.await {
            Err(Errno::ENOENT) => Ok(0),
            outcome => outcome,
        }
    }
}
