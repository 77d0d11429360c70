//! A pack: consecutive messages of one category, compressed hard and indexed. It is a file while it
//! is warm, and the same bytes are an object once it is cold.
//!
//! Its frames are blocks, the pages of its index, and a summary. Zeros then fill the last disk block
//! up to a trailer, which says where the summary is.

use std::ops::Range;
use std::sync::Arc;

use rkyv::{Archive, Deserialize, Serialize};

use super::index::{self, Shape};
use super::messages::{Block, BlockHead, Codec};
use super::segment::Place;
use super::{
    BLOCK_BYTES, Damage, FRAME_HEAD_BYTES, append_frame, append_record, decode_record, open_frame,
};
use crate::search::{Term, message_terms};

const PAGE_MAGIC: &[u8; 4] = b"RHli";
const SUMMARY_MAGIC: &[u8; 4] = b"RHlp";
const TRAILER_MAGIC: &[u8; 4] = b"RHlt";
pub const TRAILER_BYTES: u64 = FRAME_HEAD_BYTES as u64 + 16;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub place: Place,
    pub category: Vec<u8>,
    /// The machine that made the pack.
    pub host: String,
    pub heads: Vec<BlockHead>,
    /// Where each block starts, then each page, and then the summary.
    pub bounds: Vec<u64>,
}

/// A block that is ready for a pack, and its terms.
pub struct Squeezed(pub Block, pub Vec<Term>);

/// Joins consecutive blocks into one, from `offset` on.
pub fn squeeze(blocks: &[Arc<Block>], offset: u64, level: i32) -> Result<Squeezed, Damage> {
    let (mut joined, mut scratch) = (Block::empty(offset), Vec::new());
    for block in blocks {
        let part = (block.head.first < offset).then(|| block.part(offset..u64::MAX)).transpose()?;
        let block = part.as_ref().unwrap_or(block);
        if block.head.first != joined.head.end {
            return Err(Damage::Undecodable);
        }
        if joined.body.is_empty() {
            joined.head.first_time = block.head.first_time;
        }
        joined.head.last_time = block.head.last_time;
        joined.extend(None, block.head.end - block.head.first, block.messages(&mut scratch)?.rest);
    }
    // Most terms are repeats, which a small table catches before they have to be sorted.
    let (mut terms, mut recent, mut count) = (Vec::new(), vec![u64::MAX; 4096], 0);
    let mut note = |term: Term| {
        if std::mem::replace(&mut recent[term as usize % 4096], term.into()) != u64::from(term) {
            terms.push(term);
        }
    };
    for message in joined.messages(&mut scratch)? {
        message_terms(message.bytes, &mut note);
        count += 1;
    }
    if count != joined.head.end - offset {
        return Err(Damage::Undecodable);
    }
    terms.sort_unstable();
    terms.dedup();
    terms.shrink_to_fit();
    let body = zstd::bulk::compress(&joined.body, level).expect("the level is valid");
    Ok(Squeezed(Block { head: BlockHead { codec: Codec::Zstd, ..joined.head }, body }, terms))
}

pub struct PackWriter {
    pub summary: Summary,
    terms: Vec<Vec<Term>>,
    pub term_count: u64,
}

impl PackWriter {
    pub fn new(place: Place, category: Vec<u8>, host: String) -> Self {
        let summary = Summary { place, category, host, heads: Vec::new(), bounds: vec![0] };
        Self { summary, terms: Vec::new(), term_count: 0 }
    }

    /// How much has been returned so far.
    pub fn bytes(&self) -> u64 {
        self.summary.bounds[self.summary.bounds.len() - 1]
    }

    /// Returns the pack's next bytes.
    pub fn add(&mut self, Squeezed(block, terms): Squeezed) -> Vec<u8> {
        let mut frame = Vec::new();
        self.summary.place.append_block(&block, &mut frame);
        self.summary.bounds.push(self.bytes() + frame.len() as u64);
        self.summary.heads.push(block.head);
        self.term_count += terms.len() as u64;
        self.terms.push(terms);
        frame
    }

    /// Returns the rest of a pack that has a block, and where its summary is.
    pub fn finish(mut self) -> (Vec<u8>, Summary, Range<u64>) {
        let (start, mut out) = (self.bytes(), Vec::new());
        index::build(&self.terms, |page| {
            append_frame(PAGE_MAGIC, &mut out, |out| out.extend_from_slice(page));
            self.summary.bounds.push(start + out.len() as u64);
        });
        append_frame(SUMMARY_MAGIC, &mut out, |out| append_record(&self.summary, out));
        let summary = self.bytes()..start + out.len() as u64;
        let bytes = (summary.end + TRAILER_BYTES).next_multiple_of(BLOCK_BYTES as u64);
        out.resize((bytes - TRAILER_BYTES - start) as usize, 0);
        append_frame(TRAILER_MAGIC, &mut out, |out| append_record(&summary, out));
        (out, self.summary, summary)
    }
}

/// Where the summary is, from a pack's last [`TRAILER_BYTES`].
pub fn decode_trailer(frame: &[u8], pack_bytes: u64) -> Result<Range<u64>, Damage> {
    let at: Range<u64> = decode_record(open_frame(TRAILER_MAGIC, frame)?)?;
    (at.start < at.end && at.end < pack_bytes).then_some(at).ok_or(Damage::Undecodable)
}

pub fn decode_page(frame: &[u8]) -> Result<&[u8], Damage> {
    open_frame(PAGE_MAGIC, frame)
}

impl Summary {
    pub fn decode(frame: &[u8]) -> Result<Self, Damage> {
        let it: Self = decode_record(open_frame(SUMMARY_MAGIC, frame)?)?;
        let is_sound = (1..it.bounds.len().saturating_sub(1)).contains(&it.heads.len())
            && it.bounds.is_sorted_by(|a, b| a < b)
            && it.heads.iter().all(|head| head.first < head.end && head.end < 1 << 62)
            && it.heads.is_sorted_by(|a, b| a.end == b.first);
        is_sound.then_some(it).ok_or(Damage::Undecodable)
    }

    pub fn shape(&self) -> Shape {
        let blocks = self.heads.len() as u64;
        Shape { blocks, pages: self.bounds.len() as u64 - 1 - blocks }
    }

    /// The start and the end of a page's frame.
    pub fn page_bounds(&self, page: u64) -> &[u64] {
        &self.bounds[self.heads.len() + page as usize..][..2]
    }
}
