//! The list of files that must exist in a data folder.

use rkyv::{Archive, Deserialize, Serialize};

use super::batch::LogId;
use super::{BLOCK_BYTES, Damage, StoreId, append_frame, append_record, decode_record, open_frame};

pub(super) const MAGIC: &[u8; 4] = b"RHmf";
/// No size or counter gets this far.
const COUNT_MAX: u64 = 1 << 56;

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    pub store: StoreId,
    /// The UUID that clients see.
    pub instance: u128,
    pub epoch: u64,
    /// Segments and snapshots are named by numbers that are never listed twice.
    pub next_file: u64,
    pub logs: Vec<LogEntry>,
    /// Oldest first. A space has at most two.
    pub snapshots: Vec<SnapshotEntry>,
}

/// The place in a log where the batch numbered `position` is written, unless it did not fit there
/// and starts the next segment.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub position: u64,
    pub segment: u64,
    pub offset: u64,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct LogEntry {
    pub id: LogId,
    pub segments: Vec<SegmentEntry>,
    /// The older snapshots cover all before this.
    pub kept_from: Mark,
    /// The newest snapshots cover all before this.
    pub replay_from: Mark,
    /// Known once the log is no longer written.
    pub end: Option<Mark>,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentEntry {
    pub id: u64,
    pub bytes: u64,
    /// The label and each batch are padded to a multiple of this.
    pub block_bytes: u32,
}

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct SnapshotEntry {
    pub id: u64,
    pub bytes: u64,
    /// The identity of the space.
    pub space: u64,
    /// The number of the last change that it holds.
    pub number: u64,
    /// The size of its tuples before compression.
    pub tuple_bytes: u64,
}

impl Manifest {
    pub fn encode(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        append_frame(MAGIC, &mut frame, |out| append_record(self, out));
        frame
    }

    pub fn decode(file: &[u8]) -> Result<Self, Damage> {
        let manifest: Self = decode_record(open_frame(MAGIC, file)?)?;
        if manifest.is_plausible() { Ok(manifest) } else { Err(Damage::Undecodable) }
    }

    /// Whether readers can count on from its numbers, and read at its offsets.
    fn is_plausible(&self) -> bool {
        let small = |number: u64| number < COUNT_MAX;
        let aligned = |bytes: u64| small(bytes) && bytes.is_multiple_of(BLOCK_BYTES as u64);
        let listed = |id, bytes| id < self.next_file && aligned(bytes);
        let log = |log: &LogEntry| {
            let mut marks = [log.kept_from, log.replay_from].into_iter().chain(log.end);
            log.id.epoch <= self.epoch
                && marks
                    .all(|mark| mark.position > 0 && small(mark.position) && aligned(mark.offset))
                && log.segments.iter().all(|file| {
                    listed(file.id, file.bytes)
                        && file.block_bytes > 0
                        && aligned(file.block_bytes.into())
                })
        };
        let snapshot =
            |file: &SnapshotEntry| listed(file.id, file.bytes) && small(file.tuple_bytes);
        small(self.epoch)
            && small(self.next_file)
            && self.logs.iter().all(log)
            && self.snapshots.iter().all(snapshot)
    }

    /// Leaves only the log that a copy has to replay. `end_of` says where one with no end stops.
    pub fn cut_logs(&mut self, end_of: impl Fn(LogId) -> Option<Mark>) {
        for log in &mut self.logs {
            let end = log.end.or(end_of(log.id)).unwrap_or(log.replay_from);
            (log.kept_from, log.end) = (log.replay_from, Some(end));
            log.trim();
            let last = log.segments.iter_mut().filter(|segment| segment.id == end.segment);
            last.for_each(|last| last.bytes = end.offset);
        }
        self.logs.retain(|log| !log.segments.is_empty());
    }

    /// The newest snapshot of each space.
    pub fn newest_snapshots(&self) -> Vec<SnapshotEntry> {
        let newest: std::collections::BTreeMap<_, _> =
            self.snapshots.iter().map(|entry| (entry.space, *entry)).collect();
        newest.into_values().collect()
    }
}

impl LogEntry {
    /// Forgets the segments that lie wholly outside `kept_from..end`.
    pub fn trim(&mut self) {
        self.trim_before(u64::MAX);
    }

    /// As [`trim`](Self::trim), but covered segments stay from the id `oldest` on.
    pub fn trim_before(&mut self, oldest: u64) {
        let first = self.covered().last().map_or(0, |last| oldest.min(last.id + 1));
        let wanted = first..=self.end.map_or(u64::MAX, |end| end.segment);
        self.segments.retain(|segment| wanted.contains(&segment.id));
    }

    /// The segments that recovery does not need, because snapshots cover them.
    pub fn covered(&self) -> &[SegmentEntry] {
        let needed = match self.end {
            Some(end) if end.position <= self.kept_from.position => end.segment.saturating_add(1),
            _ => self.kept_from.segment,
        };
        &self.segments[..self.segments.partition_point(|segment| segment.id < needed)]
    }

    /// Roughly how much recovery has to read.
    pub fn replay_bytes(&self) -> u64 {
        let last = self.end.map_or(u64::MAX, |end| end.segment);
        let whole = self
            .segments
            .iter()
            .filter(|segment| (self.replay_from.segment..last).contains(&segment.id));
        let bytes =
            whole.map(|segment| segment.bytes).sum::<u64>() + self.end.map_or(0, |end| end.offset);
        bytes.saturating_sub(self.replay_from.offset)
    }
}
