//! Reading a pack's frames, from its file, or from the bucket through the chunk cache.

use std::cell::Cell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use roundhouse_formats::search::Term;
use roundhouse_formats::stored::catalog::{Home, Pack};
use roundhouse_formats::stored::messages::Block;
use roundhouse_formats::stored::pack::{Summary, decode_page};
use roundhouse_formats::stored::volume::CHUNK_BYTES;
use roundhouse_formats::stored::{BLOCK_BYTES, Damage};
use roundhouse_io::cache::ChunkId;
use roundhouse_io::{Access, Blocks, Fault, File};

use super::Archive;
use crate::Failure;

/// Each costs a request, and a few rule out nearly all that more would.
const TERMS_MAX: usize = 8;

/// As much of `range` as the file has.
pub(super) async fn read_range(file: &File, range: Range<u64>) -> Result<Bytes, Fault> {
    let block = BLOCK_BYTES as u64;
    let start = range.start / block * block;
    let room = Blocks::zeroed((range.end.next_multiple_of(block) - start) as usize);
    let read = Bytes::from_owner(file.read(room, start).await?);
    let within = |at: u64| read.len().min((at - start) as usize);
    Ok(read.slice(within(range.start)..within(range.end)))
}

/// A frame is cached from its own start, so nothing is downloaded only to fill a chunk.
fn chunks(pack: &Pack, frame: &[u64]) -> impl Iterator<Item = (ChunkId, Range<usize>)> + use<> {
    let (mut hasher, len) = (DefaultHasher::new(), (frame[1] - frame[0]) as usize);
    (pack.place.store, frame[0]).hash(&mut hasher);
    let object = hasher.finish();
    let chunk = move |(number, at)| (ChunkId { object, number }, at..len.min(at + CHUNK_BYTES));
    (0..).zip((0..len).step_by(CHUNK_BYTES)).map(chunk)
}

/// One pack, for one reader.
pub(super) struct PackReader<'a> {
    pub archive: &'a Archive,
    pub pack: &'a Pack,
    pub downloaded_bytes: &'a Cell<u64>,
}

impl PackReader<'_> {
    async fn cached(&self, frame: &[u64]) -> Option<Bytes> {
        let cache = self.archive.cache.as_ref().filter(|_| self.pack.home == Home::Bucket)?;
        let mut parts = Vec::new();
        for (id, range) in chunks(self.pack, frame) {
            parts.push(cache.read(id, 0..range.len()).await?);
            cache.note_read(id, &(0..range.len()));
        }
        if parts.len() == 1 { parts.pop() } else { Some(parts.concat().into()) }
    }

    fn keep(&self, frame: &[u64], bytes: &Bytes) {
        let Archive { cache, may_cache, chores, .. } = self.archive;
        let Some(cache) = cache.as_ref().filter(|_| may_cache.get()) else { return };
        for (id, range) in chunks(self.pack, frame) {
            let written = cache.insert(id, bytes.slice(range), false);
            written.into_iter().for_each(|it| drop(chores.unbounded_send(it.boxed_local())));
        }
    }

    fn name(&self) -> String {
        match self.pack.home {
            Home::Bucket => format!("the object {}", self.pack.object_name()),
            home => self.archive.warm_dir(home).join(self.pack.file_name()).display().to_string(),
        }
    }

    pub async fn fetch(&self, range: Range<u64>) -> Result<Bytes, Failure> {
        let Self { archive, pack, .. } = *self;
        if pack.home != Home::Bucket {
            let path = archive.warm_dir(pack.home).join(pack.file_name());
            return Ok(
                read_range(&File::open(&archive.io, path, Access::Read).await?, range).await?
            );
        }
        let (name, what) = (pack.object_name(), format!("read {}", self.name()));
        let bytes = archive.request(&what, async |it| it.get(&name, Some(range)).await).await?;
        self.downloaded_bytes.update(|total| total + bytes.len() as u64);
        Ok(bytes)
    }

    /// Decodes consecutive frames, with one request at most.
    pub async fn frames<T>(
        &self,
        bounds: &[u64],
        decode: impl Fn(&[u8]) -> Result<T, Damage>,
    ) -> Result<Vec<T>, Failure> {
        let cached = join_all(bounds.windows(2).map(|frame| self.cached(frame))).await;
        let missed =
            cached.iter().position(Option::is_none).zip(cached.iter().rposition(Option::is_none));
        let (start, fetched) = match missed {
            Some((first, last)) => {
                (bounds[first], self.fetch(bounds[first]..bounds[last + 1]).await?)
            }
            None => (0, Bytes::new()),
        };
        let read = |(frame, cached): (&[u64], Option<Bytes>)| {
            let is_new = cached.is_none() && self.pack.home == Home::Bucket;
            let within = |at: u64| fetched.len().min((at - start) as usize);
            let bytes = cached.unwrap_or_else(|| fetched.slice(within(frame[0])..within(frame[1])));
            let decoded = decode(&bytes).map_err(|damage| {
                Failure::Disk(format!(
                    "{} is damaged at offset {}: {damage}",
                    self.name(),
                    frame[0]
                ))
            })?;
            if is_new {
                self.keep(frame, &bytes);
            }
            Ok(decoded)
        };
        bounds.windows(2).zip(cached).map(read).collect()
    }

    pub async fn summary(&self) -> Result<Summary, Failure> {
        let decode = |frame: &[u8]| {
            Some(Summary::decode(frame)?)
                .filter(|it| it.place == self.pack.place)
                .ok_or(Damage::Foreign)
        };
        let Range { start, end } = self.pack.summary;
        Ok(self.frames(&[start, end], decode).await?.remove(0))
    }

    pub async fn blocks(&self, bounds: &[u64]) -> Result<Vec<Arc<Block>>, Failure> {
        let decode = |frame: &[u8]| {
            let (head, body) = self.pack.place.open_block(frame)?;
            Ok(Arc::new(Block { head, body: body.into() }))
        };
        self.frames(bounds, decode).await
    }

    /// Whether each block may hold all of `terms`.
    pub async fn candidates(
        &self,
        summary: &Summary,
        terms: &[Term],
    ) -> Result<Vec<bool>, Failure> {
        let shape = summary.shape();
        let look_up = async |&term: &Term| {
            let decode = |frame: &[u8]| Ok(shape.look_up(term, decode_page(frame)?));
            self.frames(summary.page_bounds(shape.place(term).0), decode).await
        };
        let found = try_join_all(terms.iter().take(TERMS_MAX).map(look_up)).await?;
        Ok((0..summary.heads.len()).map(|at| found.iter().all(|it| it[0][at])).collect())
    }
}
