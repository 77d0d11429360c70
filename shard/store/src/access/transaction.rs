//! Transactions. A plain one changes spaces in place and may not yield, so no one sees it before
//! it commits. An interactive one changes private overlays, and becomes a plain one to commit.

use std::cell::RefMut;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::stored::change::{Change, SequenceState};
use roundhouse_formats::{Code, Error, Result, refuse};
use roundhouse_spaces::data::Savepoint;
use roundhouse_spaces::{Journal, Space, Stream, Write};

use super::overlay::Overlay;
use super::{Access, Replacement};
use crate::core::State;
use crate::journal::WRITE_OVERHEAD_BYTES;
use crate::placement::Place;

/// A transaction is one batch, which the log and recovery hold in memory.
const TRANSACTION_BYTES_MAX: usize = 1 << 30;

#[derive(Clone)]
struct Recorded {
    space: u32,
    old: Option<Range<usize>>,
    /// The new tuple, or the key of a deleted one.
    change: Range<usize>,
    deletes: bool,
    sequence: Option<SequenceState>,
}

/// The writes of a transaction, with what undoes them.
#[derive(Clone, Default)]
pub(super) struct Writes {
    recorded: Vec<Recorded>,
    bytes: Vec<u8>,
    /// What the space's own list of pending keys is told.
    position: u64,
    pub committed: u64,
}

impl Writes {
    pub fn len(&self) -> usize {
        self.recorded.len()
    }

    fn keep(&mut self, bytes: &[u8]) -> Range<usize> {
        self.bytes.extend_from_slice(bytes);
        self.bytes.len() - bytes.len()..self.bytes.len()
    }

    pub fn get(&self, at: usize) -> Option<Replacement<'_>> {
        let write = self.recorded.get(at)?;
        let old = write.old.clone().map(|old| &self.bytes[old]);
        Some(Replacement {
            space: write.space,
            old,
            new: (!write.deletes).then(|| &self.bytes[write.change.clone()]),
        })
    }

    /// Takes back the writes after the first `kept`, last first.
    fn undo(&mut self, kept: usize, mut force: impl FnMut(Replacement<'_>)) {
        (kept..self.len()).rev().filter_map(|at| self.get(at)).for_each(&mut force);
        self.bytes.truncate(self.recorded[..kept].last().map_or(0, |last| last.change.end));
        self.recorded.truncate(kept);
    }
}

impl Journal for Writes {
    fn committed(&self) -> u64 {
        self.committed
    }

    fn record(&mut self, _: &mut Stream, write: Write<'_>) -> Result<u64> {
        let (Change::Put(bytes) | Change::Delete(bytes)) = write.change else {
            unreachable!("a write changes a tuple")
        };
        if self.bytes.len() + bytes.len() + self.len() * WRITE_OVERHEAD_BYTES
            > TRANSACTION_BYTES_MAX
        {
            refuse!(MEMORY_ISSUE, "A transaction may hold at most {TRANSACTION_BYTES_MAX} bytes");
        }
        let (old, change) = (write.old.map(|old| self.keep(old)), self.keep(bytes));
        let deletes = matches!(write.change, Change::Delete(_));
        self.recorded.push(Recorded {
            space: write.def.id,
            old,
            change,
            deletes,
            sequence: write.sequence,
        });
        Ok(self.position)
    }
}

pub(super) struct Interactive {
    pub overlays: BTreeMap<u32, Overlay>,
    conflicted: Arc<AtomicBool>,
    deadline: Duration,
}

pub(super) struct Transaction {
    id: u64,
    pub writes: Writes,
    pub interactive: Option<Interactive>,
    /// Why it was rolled back behind its owner's back. All that follows in it fails with this.
    aborted: Option<Error>,
    when_over: Vec<Listener>,
}

type Listener = Box<dyn FnOnce(bool, &[Replacement<'_>])>;

fn tell(listeners: Vec<Listener>, committed: bool, writes: &Writes) {
    if !listeners.is_empty() {
        let writes = Vec::from_iter((0..writes.len()).filter_map(|at| writes.get(at)));
        listeners.into_iter().rev().for_each(|listener| listener(committed, &writes));
    }
}

impl Transaction {
    /// Fails if the transaction cannot go on.
    pub fn check(&mut self, now: impl FnOnce() -> Duration) -> Result<()> {
        if let (None, Some(interactive)) = (&self.aborted, &self.interactive) {
            self.aborted = if interactive.conflicted.load(Ordering::SeqCst) {
                Some(Code::TRANSACTION_CONFLICT.because("Transaction has been aborted by conflict"))
            } else {
                (now() >= interactive.deadline).then(|| {
                    Code::TRANSACTION_TIMEOUT.because("Transaction has been aborted by timeout")
                })
            };
            if self.aborted.is_some() {
                (self.interactive, self.writes) = Default::default();
            }
        }
        self.aborted.clone().map_or(Ok(()), Err)
    }
}

impl Access {
    /// `timeout` is for an interactive transaction.
    pub fn begin_with_timeout(&self, timeout: Option<Duration>) -> Result<()> {
        if self.transaction.borrow().is_some() {
            refuse!(
                ACTIVE_TRANSACTION,
                "Operation is not permitted when there is an active transaction"
            );
        }
        let interactive = self.interactive.then(|| {
            let timeout = timeout.unwrap_or(self.database.transaction_timeout.get());
            Interactive {
                overlays: BTreeMap::new(),
                conflicted: Arc::default(),
                deadline: self.now().saturating_add(timeout),
            }
        });
        self.open_transaction(interactive);
        Ok(())
    }

    pub(super) fn open_transaction(&self, interactive: Option<Interactive>) {
        let id = self.database.last_transaction.get() + 1;
        self.database.last_transaction.set(id);
        let writes = Writes {
            position: if interactive.is_some() { 0 } else { Space::PROVISIONAL },
            ..Writes::default()
        };
        self.transaction.replace(Some(Transaction {
            id,
            writes,
            interactive,
            aborted: None,
            when_over: Vec::new(),
        }));
    }

    fn now(&self) -> Duration {
        self.database.core.io.now()
    }

    /// The transaction, unless there is none or it was aborted.
    pub(super) fn live_transaction(&self) -> Result<RefMut<'_, Transaction>> {
        let none = |_| Code::NO_TRANSACTION.because("No active transaction");
        let mut transaction =
            RefMut::filter_map(self.transaction.borrow_mut(), Option::as_mut).map_err(none)?;
        transaction.check(|| self.now())?;
        Ok(transaction)
    }

    /// How long the interactive transaction may still stay open. One whose time is up is aborted,
    /// which frees all that it holds.
    pub fn transaction_time_left(&self) -> Option<Duration> {
        Some(
            self.live_transaction().ok()?.interactive.as_ref()?.deadline.saturating_sub(self.now()),
        )
    }

    /// The private view of a space that was entered, if an interactive transaction is open.
    #[inline]
    pub(super) fn overlay(&self, id: u32) -> Result<Option<RefMut<'_, Overlay>>> {
        if !self.interactive || self.transaction.borrow().is_none() || is_system_space(id) {
            return Ok(None);
        }
        let overlay = RefMut::filter_map(self.live_transaction()?, |transaction| {
            let Interactive { overlays, conflicted, .. } = transaction.interactive.as_mut()?;
            Some(
                overlays
                    .entry(id)
                    .or_insert_with(|| Overlay::new(self.state().space(id), conflicted.clone())),
            )
        });
        Ok(overlay.ok())
    }

    /// Calls `listener` once the open transaction is over, with whether it committed and its writes.
    pub fn when_transaction_is_over(
        &self,
        listener: impl FnOnce(bool, &[Replacement<'_>]) + 'static,
    ) -> Result<()> {
        self.live_transaction()?.when_over.push(Box::new(listener));
        Ok(())
    }

    pub(super) fn make_savepoint(&self) -> Result<Savepoint> {
        self.live_transaction().map(|transaction| Savepoint {
            transaction: transaction.id,
            writes: transaction.writes.len(),
        })
    }

    pub(super) fn undo_to(&self, savepoint: Savepoint) -> Result<()> {
        let mut transaction = self.live_transaction()?;
        if savepoint.transaction != transaction.id || savepoint.writes > transaction.writes.len() {
            refuse!(
                NO_SUCH_SAVEPOINT,
                "Can not rollback to savepoint: the savepoint does not exist"
            );
        }
        self.undo(&mut transaction, savepoint.writes);
        Ok(())
    }

    fn undo(&self, Transaction { writes, interactive, .. }: &mut Transaction, kept: usize) {
        let state = &mut *self.state();
        writes.undo(kept, |Replacement { space, old, new }| {
            let key_of = old.or(new).expect("a write has a tuple");
            match interactive {
                Some(interactive) => interactive
                    .overlays
                    .get_mut(&space)
                    .expect("it was written")
                    .undo(key_of, old, new),
                None => state.space(space).force(key_of, old),
            }
        });
        if kept == 0 {
            self.settle(state, 0);
        }
    }

    /// Replaces the provisional position in every space that may have it.
    fn settle(&self, state: &mut State, position: u64) {
        for id in self.touched.borrow().iter() {
            let space = state.places.get_mut(id).and_then(Place::space).expect("it was entered");
            if space.last_position() == Space::PROVISIONAL {
                space.settle(position);
                self.saw(space.last_position());
                state.upkeep.watch(space);
            }
        }
    }

    /// The fiber is about to yield, after touching a space.
    pub(super) fn interrupt_transaction(&self) {
        if self
            .transaction
            .borrow()
            .as_ref()
            .is_some_and(|transaction| transaction.interactive.is_none())
        {
            self.abort_transaction(
                Code::TRANSACTION_YIELD.because("Transaction has been aborted by a fiber yield"),
            );
        }
    }

    pub(super) fn abort_transaction(&self, cause: Error) {
        if let Some(transaction) = self
            .transaction
            .borrow_mut()
            .as_mut()
            .filter(|transaction| transaction.aborted.is_none())
        {
            self.undo(transaction, 0);
            (transaction.interactive, transaction.aborted) = (None, Some(cause));
        }
    }

    pub(super) fn roll_back_transaction(&self) {
        if let Some(mut transaction) = self.transaction.take() {
            let undone = (!transaction.when_over.is_empty()).then(|| transaction.writes.clone());
            self.undo(&mut transaction, 0);
            tell(transaction.when_over, false, &undone.unwrap_or_default());
        }
    }

    pub(super) fn commit_transaction(&self) -> Result<()> {
        if self.transaction.borrow().is_none() {
            return Ok(());
        }
        let position = self
            .leave_overlays()
            .and_then(|()| self.log_writes())
            .inspect_err(|_| self.roll_back_transaction())?;
        let transaction = self.transaction.take().expect("it is open");
        if let Some(position) = position {
            self.await_commit(position)?;
        }
        tell(transaction.when_over, true, &transaction.writes);
        Ok(())
    }

    /// Turns an interactive transaction into a plain one, by making its writes again in the spaces
    /// themselves, unless something that it read has changed.
    fn leave_overlays(&self) -> Result<()> {
        let spaces: Vec<_> = match self.transaction.borrow_mut().as_mut().expect("it is open") {
            // What it read was all there at its last statement, so a later conflict does not matter.
            transaction if transaction.writes.len() == 0 => {
                return transaction.aborted.clone().map_or(Ok(()), Err);
            }
            Transaction { interactive: Some(interactive), .. } => {
                interactive.overlays.keys().copied().collect()
            }
            _ => return Ok(()),
        };
        // With all of them here, no write can slip in after the check.
        let entered = spaces.into_iter().try_for_each(|id| self.enter(id));
        let transaction = &mut *self.live_transaction()?;
        entered?;
        let private = std::mem::replace(
            &mut transaction.writes,
            Writes { position: Space::PROVISIONAL, ..Writes::default() },
        );
        transaction.interactive = None;
        let (state, mut scratch) = (&mut *self.state(), Vec::new());
        private.recorded.iter().try_for_each(|write| {
            let (space, bytes) = (write.space, &private.bytes[write.change.clone()]);
            let (request_kind, request) = match write.deletes {
                true => (kind::DELETE, SpaceRequest { space, key: bytes, ..Default::default() }),
                false => {
                    (kind::REPLACE, SpaceRequest { space, tuple: bytes, ..Default::default() })
                }
            };
            state
                .space(space)
                .write(request_kind, &request, &mut transaction.writes, &mut scratch)
                .map(drop)
        })
    }

    /// Appends the writes to the log as part of one batch, and returns its position.
    fn log_writes(&self) -> Result<Option<u64>> {
        let bytes = match &self.transaction.borrow().as_ref().expect("it is open").writes {
            writes if writes.len() == 0 => return Ok(None),
            writes => writes
                .recorded
                .iter()
                .map(|write| write.change.len() + 2 * WRITE_OVERHEAD_BYTES)
                .sum(),
        };
        self.with_log_room(|state| state.log.reserve(bytes))?;
        let (transaction, state) = (self.live_transaction()?, &mut *self.state());
        let mut position = 0;
        for write in &transaction.writes.recorded {
            let space =
                state.places.get_mut(&write.space).and_then(Place::space).expect("it was entered");
            let bytes = &transaction.writes.bytes[write.change.clone()];
            let change = if write.deletes { Change::Delete(bytes) } else { Change::Put(bytes) };
            let temporary = space.def().temporary;
            position = position.max(state.log.append_write(
                &mut space.stream,
                temporary,
                &change,
                write.sequence,
            ));
        }
        self.settle(state, position);
        Ok(Some(position))
    }
}
