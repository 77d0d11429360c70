//! The checkpoint of `roundhouse tail`: a frame with the whole state, then frames of changes.

use std::collections::BTreeMap;

use rkyv::{Archive, Deserialize, Serialize};

use super::{Damage, append_frame, append_record, decode_record, frame_bytes, open_frame};

const WHOLE_MAGIC: &[u8; 4] = b"RHtw";
const CHANGE_MAGIC: &[u8; 4] = b"RHtc";
/// No file is this long, and no counter gets this far.
const COUNT_MAX: u64 = 1 << 62;

/// Tells a file from a later one on the same inode, where the file system records births.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
    pub born_ns: u64,
}

/// Samples of a log's bytes from `start` to `end`.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Fingerprint {
    /// Past the hole that a truncation leaves under a writer that does not append.
    pub start: u64,
    pub end: u64,
    pub head: Vec<u8>,
    /// Checksums at doubling distances, which judge a copy that is shorter than `end`.
    pub rungs: Vec<u32>,
    /// The checksum of the bytes just before `end`.
    pub anchor: u32,
}

/// One run of bytes, whichever file holds it by now.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Log {
    pub id: u64,
    /// The path of the live file that it is, or was rotated from.
    pub family: Vec<u8>,
    /// The path that a pattern matched: the family's, or a link to it.
    pub origin: Vec<u8>,
    pub path: Vec<u8>,
    pub file: FileId,
    /// The size of the file, if it is gzipped.
    pub packed_bytes: Option<u64>,
    pub print: Fingerprint,
    /// All before this is acknowledged, or is part of a [`Batch`].
    pub offset: u64,
    /// `u64::MAX` for a gzipped file that has not been read to its end.
    pub size: u64,
    /// In Unix seconds. Set once no file holds it, and any loss has been reported.
    pub missing_since: Option<u64>,
}

/// All that decides where one message ends and the next begins.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Format {
    pub encoding: Option<String>,
    pub pattern: Option<String>,
    /// The pattern marks the first line of a record, rather than the others.
    pub marks_start: bool,
    pub bytes_max: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub log: u64,
    pub from: u64,
    pub to: u64,
}

/// The messages in these spans are numbered from `first`.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub first: u64,
    pub format: Format,
    pub spans: Vec<Span>,
}

/// A call that may have been sent, and is not known to be stored.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub id: u64,
    pub producer: u128,
    pub category: String,
    pub runs: Vec<Run>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub next_number: u64,
    pub logs: Vec<Log>,
    pub forgotten: Vec<u64>,
    pub batches: Vec<Batch>,
    pub acknowledged: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    /// Counts the writes.
    pub sequence: u64,
    pub producer: u128,
    /// The machine and folder that the producer belongs to.
    pub owner: String,
    pub next_number: u64,
    pub logs: BTreeMap<u64, Log>,
    pub batches: BTreeMap<u64, Batch>,
}

#[derive(Archive, Serialize, Deserialize)]
struct Whole {
    sequence: u64,
    file_bytes: u64,
    producer: u128,
    owner: String,
    state: Change,
}

#[derive(Archive, Serialize, Deserialize)]
struct Changes {
    sequence: u64,
    changes: Vec<Change>,
}

impl Checkpoint {
    fn apply(&mut self, change: Change) {
        self.next_number = change.next_number;
        self.logs.extend(change.logs.into_iter().map(|log| (log.id, log)));
        self.batches.extend(change.batches.into_iter().map(|batch| (batch.id, batch)));
        change.forgotten.iter().for_each(|id| drop(self.logs.remove(id)));
        change.acknowledged.iter().for_each(|id| drop(self.batches.remove(id)));
    }

    /// Applies the changes, and returns the frame that records them.
    pub fn advance(&mut self, changes: Vec<Change>) -> Vec<u8> {
        self.sequence += 1;
        let (mut frame, record) = (Vec::new(), Changes { sequence: self.sequence, changes });
        append_frame(CHANGE_MAGIC, &mut frame, |out| append_record(&record, out));
        record.changes.into_iter().for_each(|change| self.apply(change));
        frame
    }

    /// The first frame of a file that is `file_bytes` long.
    pub fn encode(&self, file_bytes: u64) -> Vec<u8> {
        let state = Change {
            next_number: self.next_number,
            logs: self.logs.values().cloned().collect(),
            batches: self.batches.values().cloned().collect(),
            ..Change::default()
        };
        let (sequence, producer, owner) = (self.sequence, self.producer, self.owner.clone());
        let whole = Whole { sequence, file_bytes, producer, owner, state };
        let mut frame = Vec::new();
        append_frame(WHOLE_MAGIC, &mut frame, |out| append_record(&whole, out));
        frame
    }

    /// The state after the last intact frame, and whether the file has its full length.
    pub fn decode(file: &[u8]) -> Result<(Self, bool), Damage> {
        let Whole { sequence, file_bytes, producer, owner, state } =
            decode_record(open_frame(WHOLE_MAGIC, file)?)?;
        let mut checkpoint = Self { sequence, producer, owner, ..Self::default() };
        checkpoint.apply(state);
        let mut rest = &file[frame_bytes(file)?..];
        while let Ok(next) = open_frame(CHANGE_MAGIC, rest).and_then(decode_record::<Changes>)
            && next.sequence == checkpoint.sequence.wrapping_add(1)
        {
            checkpoint.sequence = next.sequence;
            next.changes.into_iter().for_each(|change| checkpoint.apply(change));
            rest = &rest[frame_bytes(rest)?..];
        }
        let is_whole = file.len() as u64 >= file_bytes;
        checkpoint.is_plausible().then_some((checkpoint, is_whole)).ok_or(Damage::Undecodable)
    }

    fn is_plausible(&self) -> bool {
        let log = |log: &Log| {
            log.print.start <= log.print.end
                && [log.id, log.offset, log.print.end].iter().all(|&count| count < COUNT_MAX)
        };
        let span = |span: &Span| span.from <= span.to && span.to - span.from < 1 << 30;
        let runs = self.batches.values().flat_map(|batch| &batch.runs);
        self.sequence < COUNT_MAX
            && self.logs.values().all(log)
            && runs.flat_map(|run| &run.spans).all(span)
    }
}
