//! Reading a snapshot file.

use roundhouse_formats::stored::manifest::SnapshotEntry;
use roundhouse_formats::stored::snapshot::{ChunkHeader, SnapshotHeader, take_tuple};
use roundhouse_formats::stored::{Damage, FRAME_HEAD_BYTES, frame_bytes};
use roundhouse_io::folder::{Folder, Kind};
use roundhouse_io::stream::FileReader;
use roundhouse_io::{Fault, Io};
use roundhouse_spaces::{Limits, Loader, Space};

pub(crate) struct SnapshotReader {
    reader: FileReader,
    pub header: SnapshotHeader,
    tuples_read: u64,
    unpacked: Vec<u8>,
}

/// Verifies and decodes the next frame.
async fn read_frame<T>(
    reader: &mut FileReader,
    decode: impl FnOnce(&[u8]) -> Result<T, Damage>,
) -> Result<T, Fault> {
    let (path, offset, remaining) =
        (reader.file().path().to_owned(), reader.offset(), reader.remaining());
    let damaged = |damage| Fault::damaged(&path, offset, damage);
    let len = frame_bytes(reader.peek(FRAME_HEAD_BYTES).await?).map_err(damaged)?;
    if len as u64 > remaining {
        return Err(damaged(Damage::CutShort));
    }
    let decoded = decode(reader.peek(len).await?).map_err(damaged)?;
    reader.consume(len);
    Ok(decoded)
}

impl SnapshotReader {
    pub async fn open(io: &Io, folder: &Folder, entry: &SnapshotEntry) -> Result<Self, Fault> {
        let mut reader = FileReader::new(
            folder.open_listed(io, Kind::Snapshot, entry.id, entry.bytes).await?,
            0..entry.bytes,
        );
        let header = read_frame(&mut reader, |frame| {
            let header = SnapshotHeader::decode(frame)?;
            let expected = (header.store, header.file, header.space, header.number)
                == (folder.store, entry.id, entry.space, entry.number);
            // No tuple packs into less than this share of a byte.
            if expected && header.tuples / 256 <= entry.bytes {
                Ok(header)
            } else {
                Err(Damage::Foreign)
            }
        })
        .await?;
        Ok(Self { reader, header, tuples_read: 0, unpacked: Vec::new() })
    }

    /// Passes each tuple of the next chunk to `visit`, with whether it is in order. Returns false
    /// once all have been read.
    pub async fn next_chunk(
        &mut self,
        mut visit: impl FnMut(&[u8], bool) -> roundhouse_formats::Result<()>,
    ) -> Result<bool, Fault> {
        if self.tuples_read >= self.header.tuples {
            return Ok(false);
        }
        let offset = self.reader.offset();
        let chunk = read_frame(&mut self.reader, |frame| {
            let chunk = ChunkHeader::decode(frame, &mut self.unpacked)?;
            if (chunk.file, chunk.first) == (self.header.file, self.tuples_read) {
                Ok(chunk)
            } else {
                Err(Damage::Foreign)
            }
        })
        .await?;
        let (path, mut rest) = (self.reader.file().path(), &self.unpacked[..]);
        while !rest.is_empty() {
            let tuple =
                take_tuple(&mut rest).map_err(|damage| Fault::damaged(path, offset, damage))?;
            visit(tuple, chunk.in_order).map_err(|error| Fault::damaged(path, offset, error))?;
            self.tuples_read += 1;
        }
        Ok(true)
    }

    /// Builds the space, with its primary index only. `on_progress` hears how many bytes were read.
    pub async fn load(
        mut self,
        limits: Limits,
        mut on_progress: impl FnMut(u64),
    ) -> Result<Space, Fault> {
        let path = self.reader.file().path().to_owned();
        let invalid = |error| Fault::damaged(&path, 0, error);
        let mut loader = Loader::new(
            &self.header.outline,
            self.header.space,
            self.header.tuples as usize,
            limits,
        )
        .map_err(invalid)?;
        let mut reported = 0;
        while self.next_chunk(|tuple, in_order| loader.push(tuple, in_order)).await? {
            on_progress(
                self.reader.offset() - std::mem::replace(&mut reported, self.reader.offset()),
            );
        }
        let mut space = loader.finish().map_err(invalid)?;
        (space.stream.number, space.stream.sequences) = (self.header.number, self.header.sequences);
        Ok(space)
    }
}
