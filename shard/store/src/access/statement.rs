//! One write from a fiber, with the space's triggers around it.

use std::rc::Rc;

use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::iproto::{kind, split_frame};
use roundhouse_formats::{Code, Result, refuse};
use roundhouse_spaces::data::Data;
use roundhouse_spaces::{Journal, Space, Stream, Write};

use super::Access;
use super::transaction::Transaction;
use crate::core::State;
use crate::journal::{LOG_BUSY, WRITE_OVERHEAD_BYTES};
use crate::placement::Place;

const TRIGGER_DEPTH_MAX: u32 = 8;

/// One tuple taking the place of another.
#[derive(Clone, Copy, Debug)]
pub struct Replacement<'a> {
    pub space: u32,
    pub old: Option<&'a [u8]>,
    pub new: Option<&'a [u8]>,
}

/// They run in the writer's fiber and transaction. An error fails the write.
pub trait Triggers {
    /// Returns the tuple to store, or `None` to leave none.
    fn before_replace(
        &self,
        access: &Rc<Access>,
        request_kind: u64,
        change: Replacement<'_>,
    ) -> Result<Option<Vec<u8>>>;
    fn on_replace(
        &self,
        access: &Rc<Access>,
        request_kind: u64,
        change: Replacement<'_>,
    ) -> Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub enum SequenceStep {
    Current,
    Next,
    Set(i64),
    Reset,
}

/// Learns which tuples a request would exchange, before it is checked against other tuples, and
/// stops it there.
#[derive(Default)]
struct Plan {
    old: Option<Vec<u8>>,
    new: Option<Vec<u8>>,
}

impl Journal for Plan {
    fn committed(&self) -> u64 {
        0
    }

    fn preview(&mut self, old: Option<&[u8]>, new: Option<&[u8]>) -> Result<()> {
        (self.old, self.new) = (old.map(Vec::from), new.map(Vec::from));
        Err(LOG_BUSY.because(""))
    }

    fn record(&mut self, _: &mut Stream, _: Write<'_>) -> Result<u64> {
        unreachable!("every write is previewed first")
    }
}

impl Access {
    pub(super) fn run_statement(
        &self,
        request_kind: u64,
        request: &SpaceRequest<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        if is_system_space(request.space) {
            return self.change_schema(request_kind, request, out);
        }
        self.enter(request.space)?;
        let has_triggers = {
            let State { catalog, places, .. } = &mut *self.state();
            let space =
                places.get_mut(&request.space).and_then(Place::space).expect("it was entered");
            catalog.check_write(self.user(), space.def())?;
            self.saw(space.last_position());
            space.has_triggers
        };
        let alone = !self.in_transaction();
        if alone && !has_triggers {
            return self.write_and_commit(request_kind, request, out);
        }
        if alone {
            self.open_transaction(None);
        }
        let (start, start_bytes) = (self.make_savepoint()?, out.len());
        let triggers = has_triggers
            .then(|| self.database.triggers.borrow().get(&request.space).cloned())
            .flatten();
        let result = match self.overlay(request.space)?.is_some() || triggers.is_some() {
            true => self.write_in_steps(request_kind, request, triggers.as_deref(), out),
            false => self.apply(request_kind, request, out),
        };
        match result {
            Ok(()) if alone => self.commit_transaction(),
            Err(_) if alone => {
                Err(result.unwrap_err()).inspect_err(|_| self.roll_back_transaction())
            }
            Err(error) => self.undo_to(start).and(Err(error)),
            Ok(()) => Ok(()),
        }
        .inspect_err(|_| out.truncate(start_bytes))
    }

    /// A transaction of one write needs no undo.
    #[inline]
    fn write_and_commit(
        &self,
        request_kind: u64,
        request: &SpaceRequest<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let (changed, position) =
            self.with_log_room(|State { places, log, scratch, upkeep, .. }| {
                let space =
                    places.get_mut(&request.space).and_then(Place::space).expect("it was entered");
                let tuple = log.write(space, request_kind, request, scratch)?;
                out.extend_from_slice(tuple.unwrap_or_default());
                upkeep.watch(space);
                Ok((tuple.is_some() || request_kind == kind::UPSERT, space.last_position()))
            })?;
        // As in Tarantool, a write that logs nothing does not yield.
        if changed && !self.state().space(request.space).def().temporary {
            self.await_commit(position)?;
        }
        Ok(())
    }

    /// Runs `work` on the space that the open transaction writes to.
    fn with_target<T>(
        &self,
        id: u32,
        work: impl FnOnce(&mut Space, &mut super::transaction::Writes) -> Result<T>,
    ) -> Result<T> {
        let (mut transaction, state) = (self.live_transaction()?, &mut *self.state());
        let Transaction { writes, interactive, .. } = &mut *transaction;
        writes.committed = state.log.writer.committed().position();
        let Some(overlay) =
            interactive.as_mut().and_then(|interactive| interactive.overlays.get_mut(&id))
        else {
            return work(state.space(id), writes);
        };
        let before = writes.len();
        let result = work(&mut overlay.twin, writes);
        for write in (before..).map_while(|at| writes.get(at)) {
            overlay.note_write(state.space(id), write);
        }
        result
    }

    fn apply(
        &self,
        request_kind: u64,
        request: &SpaceRequest<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        self.with_target(request.space, |space, writes| {
            out.extend_from_slice(
                space
                    .write(request_kind, request, writes, &mut self.database.scratch.borrow_mut())?
                    .unwrap_or_default(),
            );
            Ok(())
        })
    }

    /// Works out the new tuple first, which triggers want to see and an overlay has to prepare for.
    fn write_in_steps(
        &self,
        request_kind: u64,
        request: &SpaceRequest<'_>,
        triggers: Option<&dyn Triggers>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let id = request.space;
        match self.overlay(id)? {
            Some(mut overlay) if request.tuple.is_empty() => {
                overlay.fetch(self, request.index, request.key)
            }
            Some(mut overlay) => overlay.fetch_rivals(self, request.tuple),
            None => {}
        }
        let mut plan = Plan::default();
        match self.with_target(id, |space, _| {
            space.write(request_kind, request, &mut plan, &mut Vec::new()).map(drop)
        }) {
            Err(error) if error.code() == LOG_BUSY => {}
            nothing_to_do => return nothing_to_do,
        }
        let planned = Replacement { space: id, old: plan.old.as_deref(), new: plan.new.as_deref() };
        let chosen = match triggers {
            Some(triggers) => {
                self.fire(id, |access| triggers.before_replace(access, request_kind, planned))?
            }
            None => plan.new.clone(),
        };
        let overruled = chosen != plan.new;
        if overruled && chosen == plan.old {
            out.extend_from_slice(
                planned.old.filter(|_| request_kind != kind::UPSERT).unwrap_or_default(),
            );
            return Ok(());
        }
        if let (Some(mut overlay), Some(new)) = (self.overlay(id)?, &chosen) {
            overlay.fetch_rivals(self, new);
        }
        let key = self.with_target(id, |space, _| match (planned.old, &chosen) {
            (Some(old), Some(new)) if overruled && !space.same_primary_key(old, new) => {
                refuse!(
                    CANT_UPDATE_PRIMARY_KEY,
                    "A trigger may not change the primary key of space '{}'",
                    space.def().name
                )
            }
            (old, _) => Ok(old.and_then(|old| space.unique_keys(old).next()).unwrap_or_default().1),
        })?;
        let (final_kind, final_request) = match &chosen {
            None => (kind::DELETE, SpaceRequest { space: id, key: &key, ..Default::default() }),
            Some(_) if !overruled && request.tuple.is_empty() => (request_kind, *request),
            Some(tuple) => {
                let inserts = request_kind == kind::INSERT && (!overruled || planned.old.is_none());
                (
                    if inserts { kind::INSERT } else { kind::REPLACE },
                    SpaceRequest { space: id, tuple, ..Default::default() },
                )
            }
        };
        let (at, mut unwanted) = (self.make_savepoint()?.writes, Vec::new());
        self.apply(
            final_kind,
            &final_request,
            if request_kind == kind::UPSERT { &mut unwanted } else { out },
        )?;
        // Deletes of expired tuples that were in its way may come first.
        let last = self.make_savepoint()?.writes.saturating_sub(1).max(at);
        let made = self
            .live_transaction()?
            .writes
            .get(last)
            .map(|made| (made.old.map(Vec::from), made.new.map(Vec::from)));
        if let (Some(triggers), Some((old, new))) = (triggers, made) {
            let made = Replacement { space: id, old: old.as_deref(), new: new.as_deref() };
            self.fire(id, |access| triggers.on_replace(access, request_kind, made))?;
        }
        Ok(())
    }

    fn fire<T>(&self, space: u32, trigger: impl FnOnce(&Rc<Self>) -> Result<T>) -> Result<T> {
        if self.trigger_depth.get() == TRIGGER_DEPTH_MAX {
            refuse!(SUB_STMT_MAX, "Triggers may nest at most {TRIGGER_DEPTH_MAX} deep");
        }
        self.trigger_depth.update(|depth| depth + 1);
        let result = trigger(&self.this.upgrade().expect("it is in use"));
        self.trigger_depth.update(|depth| depth - 1);
        // The trigger may have yielded.
        let result = result?;
        self.enter(space)?;
        self.live_transaction().map(|_| result)
    }

    fn change_schema(
        &self,
        request_kind: u64,
        request: &SpaceRequest<'_>,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        if self.in_transaction() {
            let has_written = self.live_transaction()?.writes.len() > 0;
            if has_written || self.interactive || self.trigger_depth.get() > 0 {
                refuse!(
                    UNSUPPORTED,
                    "Roundhouse does not support schema changes in a stream's transaction, in a \
                     trigger, or after a transaction's first write"
                );
            }
            // Set aside, so that the yield does not abort it.
            let transaction = self.transaction.take();
            let result = self.change_schema(request_kind, request, out);
            self.transaction.replace(transaction);
            return result;
        }
        let (user, mut frame) = (self.user(), Vec::new());
        request.encode(request_kind, 0, &mut frame);
        let tuples = self.database.run(async move |core| {
            let (content, _) = split_frame(&frame)?.expect("just encoded");
            let (header, body) = roundhouse_formats::iproto::Header::decode(content)?;
            core.change_schema(user, &header, body).await
        })?;
        out.extend(tuples.concat());
        Ok(())
    }

    /// Reads or moves a sequence, and returns its value. No rollback undoes this.
    pub fn step_sequence(&self, id: u32, step: SequenceStep) -> Result<Option<i64>> {
        let catalog = self.database.core.catalog();
        let (Some(def), Some(sequence)) = (catalog.schema.sequence(id), catalog.sequences.get(&id))
        else {
            return Err(Code::NO_SUCH_SEQUENCE.because(format!("Sequence '{id}' does not exist")));
        };
        catalog.schema.check_sequence(self.user(), def)?;
        match self.database.core.shared.role.check() {
            Err(_) if matches!(step, SequenceStep::Current) => return Ok(sequence.state().value),
            checked => checked?,
        }
        let (value, position) = self.with_log_room(|state| {
            state.log.reserve(WRITE_OVERHEAD_BYTES)?;
            // Even a value that is only read is logged, since the insert that drew it may be lost.
            let reached = match step {
                SequenceStep::Current => sequence.state(),
                SequenceStep::Next => sequence.next()?.1,
                SequenceStep::Set(value) => sequence.set(Some(value)),
                SequenceStep::Reset => sequence.set(None),
            };
            state.keep_sequence(reached);
            Ok((reached.value, state.log.writer.last_position()))
        })?;
        self.saw(position);
        if !self.in_transaction() && !matches!(step, SequenceStep::Current) {
            self.await_commit(position)?;
        }
        Ok(value)
    }
}
