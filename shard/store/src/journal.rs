//! Writing spaces' changes into this core's log.

use roundhouse_formats::iproto::request::SpaceRequest;
use std::sync::Arc;

use roundhouse_formats::stored::change::{Change, ENTRY_OVERHEAD_BYTES, Event, Run, SequenceState};
use roundhouse_formats::{Code, Error, Result};
use roundhouse_io::Io;
use roundhouse_io::log::{Durability, Log, NoRoom};
use roundhouse_spaces::{Journal, Space, Stream, Write};

use crate::{Role, Shared};

/// Never reaches a client: the request waits and is run again.
pub(crate) const LOG_BUSY: Code = Code(u32::MAX);

/// The most that a write adds to its tuple or key: a run, a sequence's state, and their framing.
pub(crate) const WRITE_OVERHEAD_BYTES: usize = 4 * ENTRY_OVERHEAD_BYTES;

pub(crate) struct SpaceLog {
    pub writer: Log,
    enabled: bool,
    role: Arc<Role>,
    /// How many reasons there are to take no writes, such as a backup fixing its cut.
    pub pauses: u32,
    /// The batch and the space of the last change, and the number that would continue its run.
    run: (u64, Run),
    pub reported_bytes: u64,
    /// The size of the last reservation that failed.
    pub refused_bytes: usize,
}

impl SpaceLog {
    pub fn new(io: &Io, shared: &Shared, core: usize) -> Self {
        let settings = &shared.settings;
        let durability = settings.durability.unwrap_or(Durability::Synced);
        Self {
            writer: Log::new(
                io.clone(),
                shared.folder.clone(),
                core as u32,
                durability,
                settings.first_segment_bytes,
            ),
            enabled: settings.durability.is_some(),
            role: shared.role.clone(),
            pauses: 0,
            run: (0, Run { space: 0, first: 0 }),
            reported_bytes: 0,
            refused_bytes: 0,
        }
    }

    /// Makes sure that changes of `bytes` in all will commit together.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        match (self.pauses, self.enabled) {
            (0, true) => self.writer.reserve(bytes),
            (0, false) => Ok(()),
            _ => Err(NoRoom::Busy),
        }
        .map_err(|no_room| {
            self.refused_bytes = bytes;
            refusal(no_room, &self.role)
        })
    }

    /// As [`reserve`](Self::reserve), but `None` while the log is busy.
    pub fn try_reserve(&mut self, bytes: usize) -> Option<Result<()>> {
        Some(self.reserve(bytes))
            .filter(|reserved| !reserved.as_ref().is_err_and(|error| error.code() == LOG_BUSY))
    }

    /// Runs a write that is a transaction by itself, and returns the tuple to answer with.
    #[inline(always)]
    pub fn write<'a>(
        &mut self,
        space: &mut Space,
        kind: u64,
        request: &SpaceRequest<'a>,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Option<&'a [u8]>> {
        if space.sequence.is_some() {
            // A request that had to wait after drawing a number would waste it.
            self.reserve(request.tuple.len() + 2 * WRITE_OVERHEAD_BYTES)?;
        }
        space.write(kind, request, self, scratch)
    }

    /// Logs a write for which there is room, and returns its position, or 0 if nothing was logged.
    #[inline]
    pub fn append_write(
        &mut self,
        stream: &mut Stream,
        temporary: bool,
        change: &Change<'_>,
        sequence: Option<SequenceState>,
    ) -> u64 {
        let position =
            sequence.map_or(0, |state| self.append(stream, &Change::Event(Event::Sequence(state))));
        if temporary { position } else { self.append(stream, change) }
    }

    /// Numbers a change for which there is room, logs it, and returns its position.
    #[inline]
    pub fn append(&mut self, stream: &mut Stream, change: &Change<'_>) -> u64 {
        stream.number += 1;
        if let Change::Event(Event::Sequence(state)) = change {
            stream.note_sequence(*state);
        }
        if !self.enabled {
            return 0;
        }
        let (position, run) =
            (self.writer.open_position(), Run { space: stream.identity, first: stream.number });
        let continues =
            std::mem::replace(&mut self.run, (position, Run { first: run.first + 1, ..run }))
                == (position, run);
        self.writer.append(change.bytes_max() + ENTRY_OVERHEAD_BYTES, |out| {
            if !continues {
                run.encode(out);
            }
            change.encode(out);
        });
        position
    }
}

#[cold]
fn refusal(no_room: NoRoom, role: &Role) -> Error {
    match no_room {
        NoRoom::Busy => LOG_BUSY.because(""),
        NoRoom::Full(cause) => role
            .check()
            .err()
            .unwrap_or_else(|| Code::WAL_IO.because(format!("Failed to write to disk: {cause}"))),
    }
}

impl Journal for SpaceLog {
    #[inline]
    fn committed(&self) -> u64 {
        self.writer.committed().position()
    }

    #[inline]
    fn is_final(&self) -> bool {
        true
    }

    #[inline]
    fn record(&mut self, stream: &mut Stream, write: Write<'_>) -> Result<u64> {
        if write.def.temporary && write.sequence.is_none() {
            return Ok(0);
        }
        self.reserve(write.change.bytes_max() + WRITE_OVERHEAD_BYTES)?;
        Ok(self.append_write(stream, write.def.temporary, &write.change, write.sequence))
    }
}
