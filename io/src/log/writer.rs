//! Group commit: what a turn appends becomes one batch, and a few batches are written at once.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, MaybeDone, maybe_done};
use roundhouse_formats::stored::batch::{
    BATCH_HEAD_BYTES, BatchHeader, LANE_OFFSET_BYTES, LogId, SegmentLabel,
};
use roundhouse_formats::stored::manifest::Mark;
use roundhouse_perf::distribution::Distribution;

use super::segments::{Maker, Segment, Supply};
use super::tap::{Origin, Tapped};
use crate::folder::Folder;
use crate::{Access, Blocks, Fault, File, Flush, Io};

const WRITES_IN_FLIGHT_MAX: usize = 4;
/// A batch is larger only if a single append is.
const BATCH_BYTES_MAX: usize = 1 << 20;
const SEAL_AFTER_IDLE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// A batch is committed once it is synced.
    Synced,
    /// A batch is committed once the kernel has it, and is synced this often, if at all.
    Written { sync_every: Option<Duration> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NoRoom {
    /// Ask again after a later turn.
    Busy,
    /// The log cannot grow, for this reason.
    Full(String),
}

/// The position up to which replies may leave. Only the log can make one.
#[derive(Clone, Copy, Debug)]
pub struct Committed(u64);

impl Committed {
    pub fn covers(self, position: u64) -> bool {
        position <= self.0
    }

    pub fn position(self) -> u64 {
        self.0
    }
}

#[derive(Clone, Default)]
pub struct LogMeters {
    /// Of each batch but seals, before its padding.
    pub batch_bytes: Distribution,
    /// Nanoseconds from issuing a synced write, or a sync of its own, to seeing it done.
    pub sync_times: Distribution,
    /// The time during which at least one sync was under way.
    pub syncing_time: Duration,
    pub written_bytes: u64,
    /// The log cannot make its next segment.
    pub is_full: bool,
    last_sync_end: Duration,
}

impl LogMeters {
    fn note_sync(&mut self, issued: Duration, now: Duration) {
        self.sync_times.record_time(now - issued);
        self.syncing_time += now - issued.max(std::mem::replace(&mut self.last_sync_end, now));
    }
}

type Work<T> = LocalBoxFuture<'static, Result<T, Fault>>;

struct Write {
    work: MaybeDone<Work<Blocks>>,
    issued: Duration,
    /// The batch's size before its padding, and the lane's offset after it.
    bytes: usize,
    lane_end: u64,
    end: Mark,
}

pub struct Log {
    io: Io,
    folder: Arc<Folder>,
    id: LogId,
    durability: Durability,
    supply: Supply,
    /// In a replica set, a batch is committed only once its tap says so too.
    tapped: Option<Tapped>,
    /// The size of an empty batch.
    head_bytes: usize,
    /// What a log that was shut says to every append.
    refusal: Option<NoRoom>,
    /// Where the open batch will be written.
    tail: Option<(Segment, u64)>,
    open: Blocks,
    open_position: u64,
    /// The size that the open batch may reach without another look at the segment.
    open_bytes_max: usize,
    writes: VecDeque<Write>,
    spare_buffers: Vec<Blocks>,
    /// The ends of the committed and of the durable batches.
    committed: Option<Mark>,
    durable: Option<Mark>,
    /// Files with batches that were written but not synced, each with its last such position.
    unsynced: VecDeque<(File, u64)>,
    sync_wanted_to: u64,
    /// With the time of its start.
    syncing: Option<(Work<Option<Mark>>, Duration)>,
    /// The last batch with a payload, and the last that a later batch vouches for.
    last_payload: u64,
    sealed: u64,
    /// Runs while some batch is unsealed, with the open position at its start.
    timer: Option<(LocalBoxFuture<'static, ()>, u64)>,
    meters: LogMeters,
}

fn position_before(end: Option<Mark>) -> u64 {
    end.map_or(0, |mark| mark.position - 1)
}

impl Log {
    /// A log that makes its first segment, of `first_segment_bytes`, when it is first needed.
    pub fn new(
        io: Io,
        folder: Arc<Folder>,
        number: u32,
        durability: Durability,
        first_segment_bytes: u64,
    ) -> Self {
        let id = LogId { epoch: folder.epoch(), number };
        let access = if durability == Durability::Synced {
            Access::Overwrite
        } else {
            Access::OverwriteCached
        };
        let maker = Maker {
            io: io.clone(),
            folder: folder.clone(),
            log: id,
            access,
            first_bytes: first_segment_bytes,
            first_position: 1,
        };
        Self {
            io,
            folder,
            id,
            durability,
            supply: Supply::new(maker),
            tapped: None,
            head_bytes: BATCH_HEAD_BYTES,
            refusal: None,
            tail: None,
            open: Blocks::zeroed(BATCH_HEAD_BYTES),
            open_position: 1,
            open_bytes_max: 0,
            writes: VecDeque::new(),
            spare_buffers: Vec::new(),
            committed: None,
            durable: None,
            unsynced: VecDeque::new(),
            sync_wanted_to: 0,
            syncing: None,
            last_payload: 0,
            sealed: 0,
            timer: None,
            meters: LogMeters::default(),
        }
    }

    /// Refuses appends from now on, and returns whether all is committed, sealed and at rest. If
    /// not, it will be.
    pub fn shut(&mut self, refusal: NoRoom) -> bool {
        (self.refusal, self.open_bytes_max, self.supply.has_ended) = (Some(refusal), 0, true);
        self.seal() && self.supply.is_idle()
    }

    /// Goes on as a new log of the folder's present epoch, which holds part of a lane. Positions
    /// go on too, so that what has waited for an earlier one need not know.
    pub fn reopen(&mut self, origin: Origin) {
        assert!(self.shut(NoRoom::Busy), "only a log at rest is reopened");
        assert_eq!(self.durability, Durability::Synced, "only what is synced is shipped");
        self.id.epoch = self.folder.epoch();
        let maker = self.supply.maker.clone();
        self.supply =
            Supply::new(Maker { log: self.id, first_position: self.open_position, ..maker });
        self.tapped = Some(Tapped { origin, unconfirmed: VecDeque::new() });
        (self.tail, self.refusal) = (None, None);
        self.head_bytes = BATCH_HEAD_BYTES + LANE_OFFSET_BYTES;
        self.open.resize(self.head_bytes);
    }

    pub fn id(&self) -> LogId {
        self.id
    }

    /// The position of the batch that appends go to.
    #[inline]
    pub fn open_position(&self) -> u64 {
        self.open_position
    }

    /// The position of the last batch that anything was appended to.
    pub fn last_position(&self) -> u64 {
        if self.has_payload() { self.open_position } else { self.last_payload }
    }

    #[inline]
    pub fn committed(&self) -> Committed {
        Committed(position_before(self.committed))
    }

    /// Where the batches end that are both durable and committed, once there are any.
    pub fn durable_end(&self) -> Option<Mark> {
        self.safe().filter(|end| end.position > self.supply.maker.first_position)
    }

    fn safe(&self) -> Option<Mark> {
        if self.tapped.is_some() { self.committed } else { self.durable }
    }

    pub fn written_bytes(&self) -> u64 {
        self.meters.written_bytes
    }

    /// Whether the next segment cannot be made. There may still be room in the last.
    pub fn cannot_grow(&self) -> bool {
        self.supply.failure.is_some()
    }

    pub fn meters(&self) -> LogMeters {
        LogMeters { is_full: self.cannot_grow(), ..self.meters.clone() }
    }

    /// Whether all up to `position` is synced and committed. If not, it will be, whatever the durability.
    pub fn make_durable(&mut self, position: u64) -> bool {
        self.sync_wanted_to = self.sync_wanted_to.max(position);
        position <= position_before(self.safe())
    }

    /// Whether all is synced and vouched for by a seal. If not, it will be.
    pub fn seal(&mut self) -> bool {
        self.make_durable(self.last_position());
        let is_synced = self.last_position() <= position_before(self.durable);
        if is_synced && self.sealed < self.last_payload {
            self.issue();
        }
        self.make_durable(self.open_position - 1) && !self.has_payload()
    }

    fn has_payload(&self) -> bool {
        self.open.len() > self.head_bytes
    }

    /// Makes sure that appends of `bytes` in all will go into one batch, and that it has its place
    /// on the disk.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<(), NoRoom> {
        if self.open.len() + bytes <= self.open_bytes_max { Ok(()) } else { self.make_room(bytes) }
    }

    #[cold]
    fn make_room(&mut self, bytes: usize) -> Result<(), NoRoom> {
        self.refusal.clone().map_or(Ok(()), Err)?;
        if self.has_payload() {
            if self.writes.len() >= WRITES_IN_FLIGHT_MAX {
                return Err(NoRoom::Busy);
            }
            self.issue();
        }
        let needed = self.head_bytes + bytes;
        loop {
            let room = self.tail.as_ref().map_or(0, |(segment, offset)| segment.room_at(*offset));
            if needed <= room {
                self.open_bytes_max = room.min(BATCH_BYTES_MAX.max(needed));
                return Ok(());
            }
            let Some(segment) = self.supply.take() else {
                self.supply.order(needed);
                return Err(self.supply.failure.clone().map_or(NoRoom::Busy, NoRoom::Full));
            };
            let offset = segment.first_mark(self.open_position).offset;
            self.tail = Some((segment, offset));
            self.open_bytes_max = 0;
        }
    }

    /// Lets `write` append at most `bytes_max` reserved bytes to the open batch.
    #[inline]
    pub fn append(&mut self, bytes_max: usize, write: impl FnOnce(&mut Vec<u8>)) {
        self.open.append(bytes_max, write);
        assert!(self.open.len() <= self.open_bytes_max, "an append was not reserved");
    }

    /// Starts writing the open batch. An empty one is a seal.
    fn issue(&mut self) {
        let (position, durable) = (self.open_position, position_before(self.durable));
        if self.has_payload() {
            self.last_payload = position;
            self.meters.batch_bytes.record(self.open.len() as u64, 1);
        }
        let mut batch =
            std::mem::replace(&mut self.open, self.spare_buffers.pop().unwrap_or_default());
        self.open.resize(self.head_bytes);
        self.open_position += 1;
        self.open_bytes_max = 0;
        self.sealed = durable;

        let (segment, offset) = self.tail.as_mut().expect("room was reserved");
        let label = SegmentLabel { store: self.folder.store, segment: segment.entry.id };
        let (bytes, mut term, mut lane_end) = (batch.len(), 0, 0);
        if let Some(Tapped { origin, .. }) = &mut self.tapped {
            batch[BATCH_HEAD_BYTES..self.head_bytes].copy_from_slice(&origin.offset.to_le_bytes());
            origin.offset += (bytes - self.head_bytes) as u64;
            (term, lane_end) = (origin.term, origin.offset);
        }
        BatchHeader { label, log: self.id, term, position, durable }.seal(&mut batch);
        // Padding keeps the next write off a block that holds acknowledged data.
        batch.resize(batch.len().next_multiple_of(segment.entry.block_bytes as usize));
        let (start, len) = (*offset, batch.len() as u64);
        *offset += len;
        self.meters.written_bytes += len;

        let flush = if self.durability == Durability::Synced { Flush::Now } else { Flush::Later };
        if flush == Flush::Later {
            self.unsynced.pop_back_if(|(file, _)| file.path() == segment.file.path());
            self.unsynced.push_back((segment.file.clone(), position));
        }
        let work = maybe_done(segment.file.write(batch, start, flush).boxed_local());
        self.writes.push_back(Write {
            work,
            issued: self.io.now(),
            bytes,
            lane_end,
            end: Mark { position: position + 1, segment: label.segment, offset: *offset },
        });
        if *offset > segment.entry.bytes / 8 {
            self.supply.order(0);
        }
    }

    /// Ends a turn by writing what it appended, if the disk is ready for more. Returns as
    /// [`poll`](Self::poll) does; after `true` there may be more to do in another turn.
    pub fn flush(&mut self, context: &mut Context<'_>) -> Result<bool, Fault> {
        if self.has_payload() && self.writes.len() < WRITES_IN_FLIGHT_MAX {
            self.issue();
        }
        let progressed = self.poll(context)?;
        if progressed {
            context.waker().wake_by_ref();
        }
        Ok(progressed)
    }

    /// Takes note of what the disk has finished, and returns whether that was anything. After an
    /// error the kernel may have dropped the data, so the process must stop without a retry.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Result<bool, Fault> {
        Ok(self.poll_timer(context)
            | self.poll_writes(context)?
            | self.poll_sync(context)?
            | self.supply.poll(context)?)
    }

    fn poll_writes(&mut self, context: &mut Context<'_>) -> Result<bool, Fault> {
        for write in &mut self.writes {
            let _ = write.work.poll_unpin(context);
        }
        let before = self.writes.len();
        while let Some(write) =
            self.writes.pop_front_if(|write| matches!(write.work, MaybeDone::Done(_)))
        {
            let MaybeDone::Done(written) = write.work else { unreachable!("checked above") };
            let buffer = written?;
            match &mut self.tapped {
                None => self.committed = Some(write.end),
                Some(Tapped { origin, unconfirmed }) => {
                    origin.tap.synced(self.id, &buffer[self.head_bytes..write.bytes], write.end);
                    unconfirmed.push_back((write.lane_end, write.end));
                }
            }
            if buffer.capacity() <= 2 * BATCH_BYTES_MAX {
                self.spare_buffers.push(buffer);
            }
            if self.durability == Durability::Synced {
                self.durable = Some(write.end);
                self.meters.note_sync(write.issued, self.io.now());
            }
        }
        let confirmed = self.tapped.as_mut().and_then(|it| it.take_confirmed(context.waker()));
        self.committed = confirmed.or(self.committed);
        Ok(self.writes.len() < before || confirmed.is_some())
    }

    fn poll_sync(&mut self, context: &mut Context<'_>) -> Result<bool, Fault> {
        // A finished segment is synced in any mode, which bounds the open files.
        let wanted = self.sync_wanted_to > position_before(self.durable) || self.unsynced.len() > 1;
        if self.syncing.is_none() && wanted && self.committed != self.safe() {
            let (files, end): (Vec<_>, _) =
                (self.unsynced.iter().map(|(file, _)| file.clone()).collect(), self.committed);
            let sync = async move {
                futures::future::try_join_all(files.iter().map(File::sync)).await.map(|_| end)
            };
            self.syncing = Some((sync.boxed_local(), self.io.now()));
        }
        let Some((sync, issued)) = &mut self.syncing else { return Ok(false) };
        let Poll::Ready(end) = sync.poll_unpin(context) else { return Ok(false) };
        self.meters.note_sync(*issued, self.io.now());
        self.syncing = None;
        self.durable = end?;
        self.unsynced.retain(|(_, last)| *last > position_before(self.durable));
        Ok(true)
    }

    fn poll_timer(&mut self, context: &mut Context<'_>) -> bool {
        let period = match self.durability {
            Durability::Synced => Some(SEAL_AFTER_IDLE),
            Durability::Written { sync_every } => sync_every,
        };
        if let Some(period) =
            period.filter(|_| self.timer.is_none() && self.sealed < self.last_payload)
        {
            self.timer = Some((self.io.sleep(period), self.open_position));
        }
        let Some((_, position)) =
            self.timer.take_if(|(timer, _)| timer.poll_unpin(context).is_ready())
        else {
            return false;
        };
        self.make_durable(self.last_position());
        if position == self.open_position {
            self.seal();
        }
        true
    }
}
