//! Getting the chunks of uploaded objects: from memory, the cache or the bucket, and each only once
//! however many want it.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Shared, join_all, try_join_all};
use roundhouse_formats::stored::volume::object::{DIRECTORY_BYTES, Layout, ObjectId};
use roundhouse_formats::stored::volume::{CHUNK_BYTES, VolumeId};
use roundhouse_io::Io;
use roundhouse_io::bucket::{Bucket, Refusal};
use roundhouse_io::cache::{Cache, ChunkId};
use roundhouse_io::lanes::Lanes;

use crate::tasks::{Signal, Tasks};

/// No more is read ahead while this many chunks are in memory or on their way there.
const WINDOW_CHUNKS: usize = 384;
/// A chunk that was read ahead and is not wanted within this time leaves memory.
const WINDOW_TIME: Duration = Duration::from_secs(2);
const CHUNKS_PER_REQUEST: usize = 16;
const REQUESTS_MAX: usize = 64;
const LAYOUTS_MAX: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// The object is gone, which is no damage if the file has moved on to another.
    Missing,
    Damaged(String),
    Unreachable(String),
    /// It left the cache while it was read ahead.
    Evicted,
}

impl From<Refusal> for Trouble {
    fn from(refusal: Refusal) -> Self {
        if refusal == Refusal::Missing {
            Self::Missing
        } else {
            Self::Unreachable(refusal.to_string())
        }
    }
}

type Loaded = Result<Bytes, Trouble>;

#[derive(Clone)]
struct Loading {
    chunk: Shared<oneshot::Receiver<Loaded>>,
    is_download: bool,
    /// When it was loaded.
    since: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Read,
    Ahead,
    Warm,
}

pub struct Chunks {
    io: Io,
    tasks: Tasks,
    lanes: Rc<Lanes>,
    bucket: Rc<Bucket>,
    pub cache: Rc<Cache>,
    volume: VolumeId,
    window: RefCell<HashMap<ChunkId, Loading>>,
    layouts: RefCell<HashMap<ObjectId, Layout>>,
    requests: Cell<usize>,
    request_ended: Signal,
    pub hits: Cell<u64>,
    pub misses: Cell<u64>,
}

/// Each chunk that `range` of an object touches, and the part of it.
fn split(object: ObjectId, range: Range<usize>) -> impl Iterator<Item = (ChunkId, Range<usize>)> {
    (range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES)).map(move |number| {
        let start = number * CHUNK_BYTES;
        let part = range.start.saturating_sub(start)..CHUNK_BYTES.min(range.end - start);
        (ChunkId { object: object.0, number: number as u32 }, part)
    })
}

impl Chunks {
    pub fn new(
        io: &Io,
        tasks: &Tasks,
        lanes: &Rc<Lanes>,
        bucket: &Rc<Bucket>,
        cache: Rc<Cache>,
        volume: VolumeId,
    ) -> Rc<Self> {
        let (io, tasks, lanes, bucket) = (io.clone(), tasks.clone(), lanes.clone(), bucket.clone());
        let (window, layouts, requests, request_ended, hits, misses) = Default::default();
        Rc::new(Self {
            io,
            tasks,
            lanes,
            bucket,
            cache,
            volume,
            window,
            layouts,
            requests,
            request_ended,
            hits,
            misses,
        })
    }

    /// Offers the cache a chunk that has just been uploaded.
    pub fn keep(&self, id: ChunkId, chunk: Bytes) {
        self.cache.insert(id, chunk, false).into_iter().for_each(|write| self.tasks.spawn(write));
    }

    /// Drops a deleted object from the cache.
    pub fn forget(&self, object: ObjectId, bytes: usize) {
        split(object, 0..bytes).for_each(|(id, _)| self.cache.remove(id));
    }

    pub fn expire(&self) {
        let now = self.io.now();
        self.window
            .borrow_mut()
            .retain(|_, it| it.since.is_none_or(|since| now - since < WINDOW_TIME));
    }

    pub async fn read(
        self: &Rc<Self>,
        object: ObjectId,
        range: Range<usize>,
    ) -> Result<Vec<Bytes>, Trouble> {
        for download in self.plan_downloads(object, range.clone(), Purpose::Read) {
            self.tasks.spawn(download.map(drop));
        }
        try_join_all(split(object, range).map(|(id, part)| self.read_chunk(id, part))).await
    }

    async fn read_chunk(self: &Rc<Self>, id: ChunkId, part: Range<usize>) -> Loaded {
        let (bytes, is_download) = loop {
            let loading = self.window.borrow().get(&id).cloned();
            let Some(Loading { chunk, is_download, .. }) = loading else {
                if let Some(bytes) = self.cache.read(id, part.clone()).await {
                    break (bytes, false);
                } else if !self.window.borrow().contains_key(&id) {
                    self.tasks.spawn(self.download(&[id], Purpose::Read).map(drop));
                }
                continue;
            };
            match chunk.await.unwrap_or(Err(Trouble::Evicted)) {
                Ok(chunk) if part.end <= chunk.len() => {
                    if part.end == chunk.len() {
                        self.window.borrow_mut().remove(&id);
                    }
                    break (chunk.slice(part.clone()), is_download);
                }
                Ok(_) if is_download => return Err(Trouble::Damaged("it is cut short".into())),
                Ok(_) => drop(self.window.borrow_mut().remove(&id)),
                Err(Trouble::Evicted) => {}
                Err(trouble) => return Err(trouble),
            }
        };
        self.cache.note_read(id, &part);
        if is_download { &self.misses } else { &self.hits }.update(|count| count + 1);
        Ok(bytes)
    }

    pub fn has_room_ahead(&self) -> bool {
        self.window.borrow().len() < WINDOW_CHUNKS
    }

    /// Starts to bring `range` into memory.
    pub fn read_ahead(self: &Rc<Self>, object: ObjectId, range: Range<usize>) {
        for download in self.plan_downloads(object, range.clone(), Purpose::Ahead) {
            self.tasks.spawn(download.map(drop));
        }
        for (id, _) in split(object, range).filter(|(id, _)| !self.window.borrow().contains_key(id))
        {
            let (this, len, done) = (self.clone(), self.cache.len_of(id), self.promise(id, false));
            self.tasks.spawn(async move {
                let chunk = this.cache.read(id, 0..len.unwrap_or(CHUNK_BYTES)).await;
                this.deliver(id, chunk.ok_or(Trouble::Evicted), true, done);
            });
        }
    }

    /// Brings `range` into the cache, and returns how many bytes that fetched.
    pub async fn warm(
        self: &Rc<Self>,
        object: ObjectId,
        range: Range<usize>,
    ) -> Result<u64, Trouble> {
        let downloads = self.plan_downloads(object, range, Purpose::Warm);
        join_all(downloads).await.into_iter().sum()
    }

    /// Downloads for the chunks of `range` that are nowhere here. Each must be awaited.
    fn plan_downloads(
        self: &Rc<Self>,
        object: ObjectId,
        range: Range<usize>,
        purpose: Purpose,
    ) -> Vec<impl Future<Output = Result<u64, Trouble>> + use<>> {
        let is_absent = |id: &ChunkId| {
            self.cache.len_of(*id).is_none() && !self.window.borrow().contains_key(id)
        };
        let absent: Vec<_> = split(object, range).map(|(id, _)| id).filter(is_absent).collect();
        let runs = absent.chunk_by(|a, b| a.number + 1 == b.number);
        runs.flat_map(|run| run.chunks(CHUNKS_PER_REQUEST))
            .map(|ids| self.download(ids, purpose))
            .collect()
    }

    fn promise(&self, id: ChunkId, is_download: bool) -> oneshot::Sender<Loaded> {
        let (done, chunk) = oneshot::channel();
        self.window
            .borrow_mut()
            .insert(id, Loading { chunk: chunk.shared(), is_download, since: None });
        done
    }

    fn deliver(&self, id: ChunkId, loaded: Loaded, stays: bool, done: oneshot::Sender<Loaded>) {
        let mut window = self.window.borrow_mut();
        match window.get_mut(&id) {
            Some(loading) if stays && loaded.is_ok() => loading.since = Some(self.io.now()),
            _ => drop(window.remove(&id)),
        }
        drop(done.send(loaded));
    }

    /// One request for neighbouring chunks.
    fn download(
        self: &Rc<Self>,
        ids: &[ChunkId],
        purpose: Purpose,
    ) -> impl Future<Output = Result<u64, Trouble>> + use<> {
        let (object, numbers) =
            (ObjectId(ids[0].object), ids[0].number..ids[0].number + ids.len() as u32);
        let promised: Vec<_> = ids.iter().map(|&id| (id, self.promise(id, true))).collect();
        let this = self.clone();
        async move {
            let (mut outcome, mut writes) = (Ok(0), Vec::new());
            for ((id, done), loaded) in promised.into_iter().zip(this.fetch(object, numbers).await)
            {
                let chunk = loaded.clone().ok();
                let write =
                    chunk.and_then(|it| this.cache.insert(id, it, purpose == Purpose::Warm));
                let stays = purpose == Purpose::Ahead || write.is_none() && this.has_room_ahead();
                outcome = outcome.and_then(|bytes| Ok(bytes + loaded.clone()?.len() as u64));
                this.deliver(id, loaded, stays, done);
                writes.extend(write);
            }
            join_all(writes).await;
            outcome
        }
    }

    /// Reads and verifies chunks in the bucket itself.
    pub async fn fetch(&self, object: ObjectId, numbers: Range<u32>) -> Vec<Loaded> {
        self.request_ended.when(|| self.requests.get() < REQUESTS_MAX).await;
        self.requests.update(|count| count + 1);
        let fetched = async {
            let layout = self.layout(object).await?;
            let bytes =
                self.bucket.get(&object.name(), Some(layout.range(numbers.clone()))).await?;
            let (lane, numbers) = (
                object.0 / 2 + u64::from(numbers.start) / CHUNKS_PER_REQUEST as u64,
                numbers.clone(),
            );
            Ok(self.lanes.run(lane, async move |_| layout.decode(numbers, &bytes)).await)
        };
        let fetched: Result<Vec<_>, Trouble> = fetched.await;
        self.requests.update(|count| count - 1);
        self.request_ended.notify();
        match fetched {
            Ok(chunks) => chunks.into_iter().map(|it| it.map_err(damaged)).collect(),
            Err(trouble) => vec![Err(trouble); numbers.len()],
        }
    }

    async fn layout(&self, object: ObjectId) -> Result<Layout, Trouble> {
        if !object.is_compressed() {
            return Ok(Layout::plain(self.volume, object));
        } else if let Some(layout) = self.layouts.borrow().get(&object) {
            return Ok(layout.clone());
        }
        let start = self.bucket.get(&object.name(), Some(0..DIRECTORY_BYTES as u64)).await?;
        let layout = Layout::compressed(self.volume, object, &start).map_err(damaged)?;
        let mut layouts = self.layouts.borrow_mut();
        if layouts.len() == LAYOUTS_MAX {
            layouts.clear();
        }
        Ok(layouts.entry(object).or_insert(layout).clone())
    }
}

fn damaged(damage: roundhouse_formats::stored::Damage) -> Trouble {
    Trouble::Damaged(damage.to_string())
}

impl std::fmt::Display for Trouble {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Missing | Self::Evicted => out.write_str("is missing or cut short"),
            Self::Damaged(cause) => write!(out, "is damaged: {cause}"),
            Self::Unreachable(cause) => write!(out, "cannot be read: {cause}"),
        }
    }
}
