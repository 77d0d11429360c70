//! The metadata as a stream of frames, for the local disk and for the bucket alike.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::snapshot::ChunkHeader;
use roundhouse_formats::stored::volume::VolumeId;
use roundhouse_formats::stored::volume::journal::{ImageHeader, Record, Row, Version};
use roundhouse_io::yield_now;
use roundhouse_spaces::{Loader, Piece, Space, ViewId};

use super::Contents;
use crate::rows::Rows;

/// The rows as they were at one moment, while commits go on.
pub struct Image {
    pub header: ImageHeader,
    space: Rc<RefCell<Space>>,
    view: ViewId,
    /// `None` until the header has been given.
    rows_given: Option<u64>,
    records: std::vec::IntoIter<Vec<u8>>,
}

impl Image {
    /// `records` are frames.
    pub fn new(
        Rows(space): &Rows,
        volume: VolumeId,
        version: Version,
        records: Vec<Vec<u8>>,
    ) -> Self {
        // View 0 is for scans.
        static NEXT_VIEW: AtomicU64 = AtomicU64::new(1);
        let view = NEXT_VIEW.fetch_add(1, Ordering::Relaxed);
        space.borrow_mut().freeze(view);
        let rows = space.borrow().count() as u64;
        let header = ImageHeader { volume, version, rows, records: records.len() as u64 };
        Self { header, space: space.clone(), view, rows_given: None, records: records.into_iter() }
    }

    /// Some more rows, in no set order.
    pub async fn next_rows(&mut self) -> Option<Piece> {
        let given = self.rows_given.get_or_insert(0);
        while *given < self.header.rows {
            yield_now().await;
            let piece = self.space.borrow_mut().read_frozen(self.view);
            let piece = piece.expect("a view gives all that it counted");
            if piece.count > 0 {
                *given += piece.count;
                return Some(piece);
            }
        }
        None
    }

    pub async fn next_frame(&mut self) -> Option<Vec<u8>> {
        let mut frame = Vec::new();
        let Some(first) = self.rows_given else {
            self.rows_given = Some(0);
            self.header.encode(&mut frame);
            return Some(frame);
        };
        let Some(Piece { bytes, in_order, .. }) = self.next_rows().await else {
            return self.records.next();
        };
        let file = self.header.version.number;
        ChunkHeader { file, first, tuple_bytes: bytes.len() as u32, in_order }
            .encode(&bytes, &mut frame);
        Some(frame)
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        self.space.borrow_mut().close_view(self.view);
    }
}

/// Takes an image's frames in turn.
#[derive(Default)]
pub enum ImageLoader {
    #[default]
    Empty,
    Rows {
        header: ImageHeader,
        loader: Box<Loader>,
        loaded: u64,
    },
    Records {
        contents: Contents,
        left: u64,
    },
}

impl ImageLoader {
    pub fn push(&mut self, frame: &[u8]) -> Result<(), Damage> {
        match self {
            Self::Empty => {
                let header = ImageHeader::decode(frame)?;
                *self = Self::Rows { header, loader: Box::new(Rows::loader()), loaded: 0 };
            }
            Self::Rows { header, loader, loaded } => {
                let mut rows = Vec::new();
                let chunk = ChunkHeader::decode(frame, &mut rows)?;
                if (chunk.file, chunk.first) != (header.version.number, *loaded) {
                    return Err(Damage::Foreign);
                }
                for row in Row::all(&rows) {
                    let row = row.ok().filter(|row| row.value.is_some());
                    let pushed = row.and_then(|row| loader.push(row.tuple, chunk.in_order).ok());
                    *loaded += pushed.map(|()| 1).ok_or(Damage::Undecodable)?;
                }
            }
            Self::Records { contents, left } => {
                *left = left.checked_sub(1).ok_or(Damage::Foreign)?;
                contents.apply(Record::decode_frame(frame)?)?;
            }
        }
        *self = match std::mem::take(self) {
            Self::Rows { header, loader, loaded } if loaded == header.rows => {
                let space = loader.finish().or(Err(Damage::Undecodable))?;
                let contents = Contents::of(header.volume, header.version, space.into());
                Self::Records { contents, left: header.records }
            }
            other => other,
        };
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        matches!(self, Self::Records { left: 0, .. })
    }

    pub fn finish(self) -> Result<Contents, Damage> {
        match self {
            Self::Records { contents, left: 0 } => Ok(contents),
            _ => Err(Damage::CutShort),
        }
    }
}
