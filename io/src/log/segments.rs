//! Getting a log's next segment ready before it is needed.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use roundhouse_formats::stored::batch::{LogId, SegmentLabel};
use roundhouse_formats::stored::manifest::{LogEntry, Mark, SegmentEntry};

use crate::folder::{Folder, Kind, Setback};
use crate::stream::WRITE_BYTES;
use crate::{Access, At, Blocks, Fault, File, Flush, Io};

/// Each segment is twice the size of the one before, so that a small store takes little disk.
const GROWTH: u64 = 2;
/// How many times larger than the first a segment can grow.
const GROWTH_MAX: u64 = 128;
/// Room for the label and a seal on a device with the largest blocks.
const OVERHEAD_BYTES: u64 = 192 << 10;
const RETRY_AFTER: Duration = Duration::from_millis(250);

pub(super) struct Segment {
    pub entry: SegmentEntry,
    pub file: File,
}

impl Segment {
    pub fn first_mark(&self, position: u64) -> Mark {
        Mark { position, segment: self.entry.id, offset: self.entry.block_bytes.into() }
    }

    /// The size of the largest batch that can start at `offset` and leave a block for a seal.
    pub fn room_at(&self, offset: u64) -> usize {
        self.entry.bytes.saturating_sub(offset + u64::from(self.entry.block_bytes)) as usize
    }
}

#[derive(Clone)]
pub(super) struct Maker {
    pub io: Io,
    pub folder: Arc<Folder>,
    pub log: LogId,
    pub access: Access,
    pub first_bytes: u64,
    pub first_position: u64,
}

pub(super) struct Supply {
    pub maker: Maker,
    /// No more segments are begun.
    pub has_ended: bool,
    next_bytes: u64,
    ready: Option<Segment>,
    making: Option<LocalBoxFuture<'static, Result<Segment, Setback>>>,
    /// The largest batch that is waiting for a segment.
    needed_bytes: u64,
    /// Why the last attempt failed, until one succeeds.
    pub failure: Option<String>,
}

impl Supply {
    pub fn new(maker: Maker) -> Self {
        Self {
            next_bytes: maker.first_bytes,
            maker,
            has_ended: false,
            ready: None,
            making: None,
            needed_bytes: 0,
            failure: None,
        }
    }

    /// Starts on a segment that holds a batch of `batch_bytes`, unless one is ready or under way.
    pub fn order(&mut self, batch_bytes: usize) {
        self.needed_bytes = self.needed_bytes.max(batch_bytes as u64);
        if self.ready.is_some() || self.making.is_some() || self.has_ended {
            return;
        }
        let needed = std::mem::take(&mut self.needed_bytes);
        let fits_first = needed <= self.maker.first_bytes / 4;
        let least =
            if fits_first { 0 } else { (needed + OVERHEAD_BYTES).next_multiple_of(64 << 10) };
        let (maker, bytes, retrying) =
            (self.maker.clone(), self.next_bytes.max(least), self.failure.is_some());
        self.making = Some(
            async move {
                if retrying {
                    maker.io.sleep(RETRY_AFTER).await;
                }
                let smallest = maker.first_bytes.max(least);
                match maker.make(bytes).await {
                    Err(Setback::Harmless(_)) if smallest < bytes => maker.make(smallest).await,
                    made => made,
                }
            }
            .boxed_local(),
        );
    }

    pub fn is_idle(&self) -> bool {
        self.making.is_none()
    }

    pub fn take(&mut self) -> Option<Segment> {
        self.ready.take()
    }

    /// Returns whether an attempt has just ended.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Result<bool, Fault> {
        let Some(Poll::Ready(made)) = self.making.as_mut().map(|making| making.poll_unpin(context))
        else {
            return Ok(false);
        };
        self.making = None;
        match made {
            Ok(segment) => {
                if self.failure.take().is_some() {
                    tracing::info!("the log can grow again");
                }
                self.next_bytes =
                    (segment.entry.bytes * GROWTH).min(self.maker.first_bytes * GROWTH_MAX);
                self.ready = Some(segment);
            }
            Err(Setback::Harmless(fault)) => {
                if self.failure.replace(fault.to_string()).is_none() {
                    tracing::warn!(
                        "the log cannot grow, and will refuse writes once it is full: {fault}"
                    );
                }
                self.next_bytes = self.maker.first_bytes;
                self.order(0);
            }
            Err(Setback::Fatal(fault)) => return Err(fault),
        }
        Ok(true)
    }
}

impl Maker {
    async fn make(&self, bytes: u64) -> Result<Segment, Setback> {
        let id = self.folder.new_file_id();
        let made = self.make_listed(id, bytes).await;
        if let Err(Setback::Harmless(_)) = made {
            self.folder.discard(&self.io, Kind::Segment, id).await;
            self.folder.drop_spares(&self.io).await;
        }
        made
    }

    async fn make_listed(&self, id: u64, bytes: u64) -> Result<Segment, Setback> {
        let Self { io, folder, .. } = self;
        let path = folder.path(Kind::Segment, id);
        let (file, bytes) = match folder.take_spare(bytes) {
            Some(spare) => {
                io.rename(&folder.path(Kind::Segment, spare.id), &path)
                    .await
                    .at("create", &path)?;
                (File::open(io, path.clone(), Access::Overwrite).await?, spare.bytes)
            }
            None => (self.make_zeroed(id, bytes).await?, bytes),
        };
        let label = SegmentLabel { store: folder.store, segment: id };
        file.write(Blocks::padded(&label.encode()), 0, Flush::Later).await?;
        file.sync().await?;
        let dir = Kind::Segment.dir(folder.root());
        io.sync_dir(&dir).await.at("sync", &dir)?;

        let entry = SegmentEntry { id, bytes, block_bytes: file.block_bytes() };
        let segment = Segment { entry, file: File::open(io, path, self.access).await? };
        let start = segment.first_mark(self.first_position);
        folder
            .update(io, |manifest| match manifest.logs.iter_mut().find(|log| log.id == self.log) {
                Some(log) => log.segments.push(entry),
                None => manifest.logs.push(LogEntry {
                    id: self.log,
                    segments: vec![entry],
                    kept_from: start,
                    replay_from: start,
                    end: None,
                }),
            })
            .await?;
        Ok(segment)
    }

    /// Writes every block, so that a commit never waits for the file system to allocate one, and
    /// never finds the disk full.
    async fn make_zeroed(&self, id: u64, bytes: u64) -> Result<File, Fault> {
        let path = self.folder.path(Kind::Segment, id);
        // Leave the manifest room to be rewritten.
        if self.io.free_bytes(self.folder.root()).await.at("create", &path)?
            < bytes + self.first_bytes
        {
            return Err(std::io::Error::from(nix::errno::Errno::ENOSPC)).at("create", &path);
        }
        let file = File::open(&self.io, path, Access::Create).await?;
        let mut zeros = Blocks::default();
        for offset in (0..bytes).step_by(WRITE_BYTES) {
            zeros.resize(WRITE_BYTES.min((bytes - offset) as usize));
            zeros = file.write(zeros, offset, Flush::Later).await?;
        }
        Ok(file)
    }
}
