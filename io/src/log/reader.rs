//! Reading a log back, and telling a torn write at its end from damage to durable batches.

use roundhouse_formats::stored::batch::{BATCH_HEAD_BYTES, BatchHeader, SegmentLabel};
use roundhouse_formats::stored::manifest::{LogEntry, Mark, SegmentEntry};
use roundhouse_formats::stored::{BLOCK_BYTES, Damage, frame_bytes};

use crate::folder::{Folder, Kind};
use crate::stream::FileReader;
use crate::{Blocks, Fault, Io};

pub struct Batch<'a> {
    /// Where the batch starts.
    pub mark: Mark,
    pub payload: &'a [u8],
    /// In a replica set: the leader's term, and the payload's offset in its lane.
    pub origin: Option<(u64, u64)>,
}

pub struct LogReader<'a> {
    io: &'a Io,
    folder: &'a Folder,
    log: &'a LogEntry,
    /// Where the batches read so far end.
    end: Mark,
    /// The segment being read, and those after it.
    segments: &'a [SegmentEntry],
    reader: Option<FileReader>,
    /// The length of the batch that was last returned, which the reader still holds.
    returned_bytes: usize,
}

/// A verified batch at the reader's offset.
struct Found {
    header: BatchHeader,
    bytes: usize,
    padded_bytes: usize,
}

impl<'a> LogReader<'a> {
    pub fn new(io: &'a Io, folder: &'a Folder, log: &'a LogEntry, from: Mark) -> Self {
        let segments =
            &log.segments[log.segments.partition_point(|segment| segment.id < from.segment)..];
        Self { io, folder, log, end: from, segments, reader: None, returned_bytes: 0 }
    }

    /// Where the batches read so far end. After a fault, all before this is sound.
    pub fn end(&self) -> Mark {
        self.end
    }

    /// The next batch, or `None` at the true end of the log.
    pub async fn next(&mut self) -> Result<Option<Batch<'_>>, Fault> {
        if self.log.end.is_some_and(|end| end.position <= self.end.position) {
            return Ok(None);
        }
        if let Some(reader) = &mut self.reader {
            reader.consume(std::mem::take(&mut self.returned_bytes));
        }
        // The batch is at the end of those before, or else first in a later segment.
        let mut suspect = (self.end.segment, self.end.offset, Damage::CutShort);
        let all = self.segments;
        while let Some(segment) = self.segments.first() {
            let offset = self.reader().await?.offset();
            match self.probe().await? {
                Ok(found) if found.header.position == self.end.position => {
                    let mark = Mark { position: self.end.position, segment: segment.id, offset };
                    self.end = Mark {
                        position: mark.position + 1,
                        offset: offset + found.padded_bytes as u64,
                        ..mark
                    };
                    self.returned_bytes = found.padded_bytes;
                    let (retention, header) = (&self.folder.retention, found.header);
                    let batch = self.reader().await?.peek(found.bytes).await?;
                    let payload = &batch[header.head_bytes()..];
                    let origin = header.lane_offset(batch).map(|offset| (header.term, offset));
                    if let Some((term, offset)) = origin {
                        let end = offset.saturating_add(payload.len() as u64);
                        retention.note_reached(term, header.log.number, end);
                    }
                    return Ok(Some(Batch { mark, payload, origin }));
                }
                Err(Some(damage)) if suspect.2 == Damage::CutShort => {
                    suspect = (segment.id, offset, damage)
                }
                _ => {}
            }
            self.skip_segment();
        }
        self.segments = all;
        if self.log.end.is_some() || self.later_batch_vouches().await? {
            let (segment, offset, damage) = suspect;
            let cause = format!("batch {} was durable, but {damage}", self.end.position);
            return Err(Fault::damaged(&self.folder.path(Kind::Segment, segment), offset, cause));
        }
        Ok(None)
    }

    fn skip_segment(&mut self) {
        self.segments = &self.segments[1..];
        self.reader = None;
    }

    /// Whether any block after the end starts a batch that was issued once the missing batch was
    /// durable.
    async fn later_batch_vouches(&mut self) -> Result<bool, Fault> {
        while !self.segments.is_empty() {
            while self.reader().await?.remaining() > 0 {
                if self.probe().await?.is_ok_and(|found| found.header.durable >= self.end.position)
                {
                    return Ok(true);
                }
                let reader = self.reader().await?;
                let len = reader.peek(BLOCK_BYTES).await?.len();
                reader.consume(len);
            }
            self.skip_segment();
        }
        Ok(false)
    }

    /// Looks for a batch at the reader's offset. `Err(None)` means that none was ever begun there.
    async fn probe(&mut self) -> Result<Result<Found, Option<Damage>>, Fault> {
        let (segment, log, position) = (self.segments[0], self.log.id, self.end.position);
        let label = SegmentLabel { store: self.folder.store, segment: segment.id };
        let reader = self.reader().await?;
        let head = reader.peek(BATCH_HEAD_BYTES).await?;
        let (Some(claimed), Ok(bytes)) = (BatchHeader::peek(head), frame_bytes(head)) else {
            return Ok(Err(None));
        };
        if claimed.label != label || claimed.log != log {
            return Ok(Err((claimed.position == position
                && (claimed.label == label || claimed.log == log))
                .then_some(Damage::Checksum)));
        }
        let padded_bytes = bytes.next_multiple_of(segment.block_bytes as usize);
        if padded_bytes as u64 > reader.remaining() {
            return Ok(Err(Some(Damage::Checksum)));
        }
        let opened = BatchHeader::open(reader.peek(padded_bytes).await?);
        Ok(opened.map(|(header, _)| Found { header, bytes, padded_bytes }).map_err(Some))
    }

    /// The reader of the first of `segments`, opened and checked on first use.
    async fn reader(&mut self) -> Result<&mut FileReader, Fault> {
        if self.reader.is_none() {
            let segment = self.segments[0];
            let file =
                self.folder.open_listed(self.io, Kind::Segment, segment.id, segment.bytes).await?;
            let label = SegmentLabel { store: self.folder.store, segment: segment.id };
            label
                .verify(&file.read(Blocks::zeroed(BLOCK_BYTES), 0).await?)
                .map_err(|damage| Fault::damaged(file.path(), 0, damage))?;
            if self.log.end.is_none() {
                // After a crash of the process alone, what is read here may be only in a cache.
                file.sync().await?;
            }
            let start = if segment.id == self.end.segment {
                self.end.offset
            } else {
                segment.block_bytes.into()
            };
            let end = self
                .log
                .end
                .filter(|end| end.segment == segment.id)
                .map_or(segment.bytes, |end| end.offset);
            self.reader = Some(FileReader::new(file, start..end));
        }
        Ok(self.reader.as_mut().expect("opened above"))
    }
}
