//! What is known of a log category besides its messages, and the file that a checkpoint puts it in.

use std::ops::Range;

use rkyv::{Archive, Deserialize, Serialize};

use super::messages::{BlockHead, Position};
use super::segment::Place;
use super::{Damage, append_frame, append_record, decode_record, frame_bytes, open_frame};

const HEADER_MAGIC: &[u8; 4] = b"RHlc";
const CATEGORY_MAGIC: &[u8; 4] = b"RHly";

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    pub id: u64,
    pub first: u64,
    pub end: u64,
    pub first_time: u64,
    pub last_time: u64,
    /// The file may be longer, but the rest does not count.
    pub bytes: u64,
}

impl Segment {
    /// An empty one, whose first block will be `head`.
    pub fn starting_with(id: u64, &BlockHead { first, first_time, .. }: &BlockHead) -> Self {
        Self { id, first, end: first, first_time, last_time: first_time, bytes: 0 }
    }
}

/// A write to a Scribe-style file that has begun. After a crash it is undone and made again.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Intent {
    pub folder: String,
    pub base: String,
    pub file: String,
    /// Where the write goes in the file.
    pub bytes: Range<u64>,
    /// The file that a rotation makes after the write.
    pub next_file: Option<String>,
}

/// How far one store has followed the category.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub key: u64,
    pub position: Position,
    pub intent: Option<Intent>,
}

/// Messages from `first` on arrived in one run of the server, and are forwarded under its id. So
/// a restored or copied data folder never gives a new message the number of an old one.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Life {
    pub first: u64,
    pub id: u128,
}

/// Who needs the category's messages. The others are deleted.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// The offsets that belong to the built-in store. While it takes new ones, the last range ends
    /// at `u64::MAX`.
    pub kept: Vec<Range<u64>>,
    pub cursors: Vec<Cursor>,
    pub lives: Vec<Life>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Producer {
    pub id: u128,
    /// The highest number that was stored, and the category's end just after.
    pub number: u64,
    pub end: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct CategoryState {
    pub name: Vec<u8>,
    /// The epoch and position of the first journal batch whose notes may be missing here.
    pub as_of: (u64, u64),
    /// Messages from here on are only in the journal.
    pub stored: Position,
    pub last_time: u64,
    pub segments: Vec<Segment>,
    pub standing: Standing,
    pub producers: Vec<Producer>,
    pub consumers: Vec<(Vec<u8>, u64)>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct CheckpointHeader {
    pub place: Place,
    pub categories: u64,
}

impl CategoryState {
    pub fn append(&self, out: &mut Vec<u8>) {
        append_frame(CATEGORY_MAGIC, out, |out| append_record(self, out));
    }

    /// Reads back what [`append`](Self::append) has just written.
    pub fn decode_all(mut frames: &[u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let frame = frames.split_off(..frame_bytes(frames).ok()?)?;
            Some(
                open_frame(CATEGORY_MAGIC, frame).and_then(decode_record).expect("it is in memory"),
            )
        })
    }

    fn is_plausible(&self) -> bool {
        let is_sound = |it: &Segment| it.first < it.end && it.bytes.is_multiple_of(4096);
        self.stored.offset.max(self.stored.bytes) < 1 << 62
            && self.segments.iter().all(|it| is_sound(it) && it.end <= self.stored.offset)
            && self.segments.is_sorted_by(|a, b| a.end <= b.first)
    }
}

impl CheckpointHeader {
    pub fn encode(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        append_frame(HEADER_MAGIC, &mut frame, |out| append_record(self, out));
        frame
    }

    /// Reads a whole checkpoint. Damage comes with its offset.
    pub fn decode_file(place: Place, file: &[u8]) -> Result<Vec<CategoryState>, (usize, Damage)> {
        let mut at = 0;
        let mut next = |magic| {
            let (start, input) = (at, &file[at..]);
            let body = open_frame(magic, input).map_err(|damage| (start, damage))?;
            at += frame_bytes(input).expect("the frame is whole");
            Ok((start, body))
        };
        let header: Self = decode_record(next(HEADER_MAGIC)?.1).map_err(|damage| (0, damage))?;
        if header.place != place {
            return Err((0, Damage::Foreign));
        }
        let category = |_| {
            let (start, body) = next(CATEGORY_MAGIC)?;
            let state = decode_record(body).ok().filter(CategoryState::is_plausible);
            state.ok_or((start, Damage::Undecodable))
        };
        (0..header.categories).map(category).collect()
    }
}
