//! The data API for fibers on the first core: any space, wherever it lives, and transactions over
//! any of them.
//!
//! Between two yields a fiber is atomic. It borrows each space that it touches, and while it waits
//! for one, no other fiber runs and the spaces that it has touched take no requests.

mod fronts;
mod overlay;
mod statement;
mod transaction;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use futures::channel::oneshot;
use futures::future::{Either, select};
use roundhouse_cores::{Fiber, Fibers, Yielding};
use roundhouse_formats::definition::{is_system_space, iterator};
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::{Code, Error, Result, refuse};
use roundhouse_io::folder::Setback;
use roundhouse_spaces::data::{Data, Found, Savepoint};
use roundhouse_spaces::schema::{Schema, ids, view_source};
use roundhouse_spaces::{Lookup, Reading, Space, ViewId, Watch};

pub use self::statement::{Replacement, SequenceStep, Triggers};
use self::transaction::Transaction;
use crate::Core;
use crate::core::State;
use crate::journal::LOG_BUSY;
use crate::placement::Place;
use crate::window::{check_iterator, no_such_space};

/// A borrow takes one sync, so this is reached only when a disk or a core is stuck.
const BORROW_TIME_MAX: Duration = Duration::from_secs(10);
/// No client has this id, and a fiber's select ends before any other begins.
const FIBER_VIEW: ViewId = u64::MAX - 2;

/// What all fibers share.
pub struct Database {
    pub core: Rc<Core>,
    pub fibers: Rc<Fibers>,
    /// How long an interactive transaction may stay open, unless it says otherwise.
    pub transaction_timeout: Cell<Duration>,
    triggers: RefCell<HashMap<u32, Rc<dyn Triggers>>>,
    /// Fibers that wait for the log to commit a position, in its order.
    committing: RefCell<VecDeque<(u64, Rc<Fiber>)>>,
    seen: Cell<u64>,
    last_transaction: Cell<u64>,
    /// The space and index of the last select of one key.
    last_lookup: Cell<(u32, u32)>,
    scratch: RefCell<Vec<u8>>,
}

impl Database {
    pub fn new(core: Rc<Core>, fibers: Rc<Fibers>) -> Rc<Self> {
        Rc::new(Self {
            core,
            fibers,
            transaction_timeout: Cell::new(Duration::from_secs(60)),
            triggers: RefCell::default(),
            committing: RefCell::default(),
            seen: Cell::new(0),
            last_transaction: Cell::new(0),
            last_lookup: Cell::default(),
            scratch: RefCell::default(),
        })
    }

    /// For one fiber at a time. In an `interactive` one, transactions may yield.
    pub fn access(self: &Rc<Self>, user: u32, interactive: bool) -> Rc<Access> {
        Rc::new_cyclic(|this| Access {
            this: this.clone(),
            database: self.clone(),
            user: Cell::new(user),
            interactive,
            touched: RefCell::default(),
            transaction: RefCell::default(),
            trigger_depth: Cell::new(0),
            seen: Cell::new(0),
        })
    }

    /// The last log position that any fiber has seen. Lua's fibers share their variables, so a
    /// reply from any of them waits for this.
    pub fn seen(&self) -> u64 {
        self.seen.get()
    }

    /// Overlaps the cache misses of statements that may look up `keys` where the last one did.
    pub fn warm<'a>(&self, keys: impl Iterator<Item = &'a [u8]>) {
        let (space, index) = self.last_lookup.get();
        if let Some(Place::Here(space)) = self.core.state.borrow().places.get(&space) {
            space.warm(index, keys.map(Lookup::Key));
        }
    }

    /// Wakes the fibers whose commits are done. Call it on every turn.
    pub fn poll(&self) {
        let committed = self.core.state.borrow().log.writer.committed();
        let mut committing = self.committing.borrow_mut();
        let is_stalled = self.core.shared.role.check_not_stalled().is_err();
        while let Some((_, fiber)) =
            committing.pop_front_if(|(position, _)| is_stalled || committed.covers(*position))
        {
            self.fibers.wake(&fiber);
        }
    }

    /// Runs `task` among the core's own tasks, which unlike fibers are polled on every turn.
    fn spawn<T: 'static>(
        &self,
        task: impl AsyncFnOnce(Rc<Core>) -> T + 'static,
    ) -> impl Future<Output = T> {
        let (core, (sender, receiver)) = (self.core.clone(), oneshot::channel());
        self.core.spawn(async move {
            drop(sender.send(task(core).await));
            Ok(())
        });
        self.core.wake();
        async { receiver.await.expect("tasks outlive fibers") }
    }

    /// Yields until a checkpoint has been taken.
    pub fn snapshot(&self) -> Result<()> {
        self.run(async |core| core.checkpoint().await).map_err(|setback| self.report(setback))
    }

    /// Yields until a backup has been made, and returns its size. `rest` copies what is not in
    /// spaces into the same folder.
    pub fn backup(
        &self,
        folder: PathBuf,
        rest: impl AsyncFnOnce(&Rc<Core>, &std::path::Path) -> std::result::Result<u64, Setback>
        + 'static,
    ) -> Result<u64> {
        let backup = async move |core: Rc<Core>| {
            let copy = async { Ok(core.backup(&folder).await? + rest(&core, &folder).await?) };
            roundhouse_io::folder::fill(&core.io, &folder, copy).await
        };
        self.run(backup).map_err(|setback| self.report(setback))
    }

    fn report(&self, setback: Setback) -> Error {
        let error = Code::WAL_IO.because(setback.to_string());
        if let Setback::Fatal(fault) = setback {
            self.core.spawn(async { Err(fault) });
        }
        error
    }

    /// Yields until `task` is done.
    pub fn run<T: 'static>(&self, task: impl AsyncFnOnce(Rc<Core>) -> T + 'static) -> T {
        self.fibers.block_on(self.spawn(task))
    }
}

/// One fiber's way to the data. See [`Data`].
pub struct Access {
    this: Weak<Self>,
    pub database: Rc<Database>,
    user: Cell<u32>,
    interactive: bool,
    /// The spaces used since the last yield. Nothing else changes them, and they stay on this core.
    touched: RefCell<Vec<u32>>,
    transaction: RefCell<Option<Transaction>>,
    trigger_depth: Cell<u32>,
    seen: Cell<u64>,
}

impl Yielding for Access {
    fn before_yield(&self) {
        self.interrupt_transaction();
        self.touched.borrow_mut().clear();
    }
}

impl Access {
    pub fn set_user(&self, user: u32) {
        self.user.set(user);
    }

    /// The last log position that this fiber has seen, which its reply waits for.
    pub fn seen(&self) -> u64 {
        self.seen.get()
    }

    #[inline]
    fn saw(&self, position: u64) {
        if position > self.seen.get() && position != Space::PROVISIONAL {
            self.seen.set(position);
            self.database.seen.update(|seen| seen.max(position));
        }
    }

    #[inline]
    fn state(&self) -> std::cell::RefMut<'_, State> {
        self.database.core.state.borrow_mut()
    }

    /// Makes a space usable until the next yield.
    #[inline]
    fn enter(&self, id: u32) -> Result<()> {
        if self.touched.borrow().contains(&id) { Ok(()) } else { self.enter_anew(id) }
    }

    fn enter_anew(&self, id: u32) -> Result<()> {
        while !self.state().claim(id) {
            let borrow = self.database.spawn(async move |core| {
                let exists = core.pin(id).await;
                core.unpin(id, true).await;
                exists
            });
            match self.block(select(pin!(borrow), self.database.core.io.sleep(BORROW_TIME_MAX))) {
                Either::Left((true, _)) => {}
                Either::Left((false, _)) => return Err(no_such_space(id)),
                Either::Right(_) => refuse!(
                    TIMEOUT,
                    "Timeout exceeded while waiting for space {id} to come from its core"
                ),
            }
        }
        self.touch(id);
        Ok(())
    }

    fn touch(&self, id: u32) {
        let mut touched = self.touched.borrow_mut();
        if touched.is_empty() {
            self.database.fibers.at_next_yield(self.this.upgrade().expect("it is in use"));
        }
        touched.push(id);
    }

    /// Whether a read of the space is sure not to leave this fiber's stack, as code that LuaJIT's
    /// FFI called never may.
    #[inline]
    pub fn reads_at_once(&self, id: u32) -> bool {
        if is_system_space(id) {
            return false;
        }
        if self.touched.borrow().contains(&id) {
            return true;
        }
        let is_here = self.state().claim(id);
        if is_here {
            self.touch(id);
        }
        is_here
    }

    /// Waits without yielding.
    fn block<T>(&self, future: impl Future<Output = T>) -> T {
        let touched = self.touched.borrow().clone();
        touched.iter().for_each(|&id| self.state().detain(id));
        self.state().reserved = touched;
        let output = self.database.fibers.block_all_on(future);
        let state = &mut *self.state();
        for id in std::mem::take(&mut state.reserved) {
            let Some(Place::Leaving(space)) = state.places.remove(&id) else {
                unreachable!("it was reserved")
            };
            state.places.insert(id, Place::Here(space));
        }
        self.database.core.wake();
        output
    }

    /// Repeats `attempt`, without yielding, for as long as it finds the log busy.
    #[inline]
    fn with_log_room<T>(&self, mut attempt: impl FnMut(&mut State) -> Result<T>) -> Result<T> {
        loop {
            let result = attempt(&mut self.state());
            if !result.as_ref().is_err_and(|error| error.code() == LOG_BUSY) {
                return result;
            }
            let bytes = self.state().log.refused_bytes;
            self.block(self.database.spawn(async move |core| core.log_room(bytes).await))?;
        }
    }

    /// Yields until the log has committed `position`. After an error it still may.
    fn await_commit(&self, position: u64) -> Result<()> {
        self.saw(position);
        let Database { fibers, committing, .. } = &*self.database;
        let is_committed = || self.state().log.writer.committed().covers(position);
        if is_committed() {
            fibers.yield_now();
            return Ok(());
        }
        let fiber = fibers.current().expect("only a fiber commits");
        let at = committing.borrow().partition_point(|(earlier, _)| *earlier <= position);
        committing.borrow_mut().insert(at, (position, fiber));
        loop {
            fibers.suspend(None);
            if is_committed() {
                return Ok(());
            }
            self.database.core.shared.role.check_not_stalled()?;
        }
    }

    /// Calls `found` with the tuple that has a whole key of a unique index. This is what a select
    /// of that key does, without a copy.
    #[inline]
    pub fn get<T>(
        &self,
        space: u32,
        index: u32,
        key: &[u8],
        found: impl FnOnce(Option<&[u8]>) -> T,
    ) -> Result<T> {
        if self.interactive || is_system_space(space) {
            let (source, mut tuple) = (view_source(space).unwrap_or(space), Vec::new());
            let count = self
                .select(
                    &SpaceRequest { space, index, key, limit: 1, ..Default::default() },
                    &mut tuple,
                )?
                .count;
            self.state().space(source).get(index, key)?;
            return Ok(found(Some(&tuple[..]).filter(|_| count > 0)));
        }
        self.enter(space)?;
        let State { catalog, places, log, .. } = &mut *self.state();
        let space = places.get_mut(&space).and_then(Place::space).expect("it was entered");
        catalog.check_read(self.user(), space.def(), None)?;
        let (tuple, seen) = space.get_seen(index, key, log.writer.committed().position())?;
        let result = found(tuple);
        self.saw(if seen == Space::PROVISIONAL { 0 } else { seen });
        Ok(result)
    }

    /// Selects from a space that was entered, as it stands outside interactive transactions.
    fn select_stored(
        &self,
        request: &SpaceRequest<'_>,
        view: Option<u32>,
        watch: Option<&Watch>,
        out: &mut Vec<u8>,
    ) -> Result<Found> {
        let State { catalog, places, log, .. } = &mut *self.state();
        let space = places.get_mut(&request.space).and_then(Place::space).expect("it was entered");
        catalog.check_read(self.user(), space.def(), view)?;
        let visible = |row: &[u8]| catalog.schema.is_visible(self.user(), request.space, row);
        let committed = log.writer.committed().position();
        let mut gotten = None;
        if request.is_get() && view.is_none() && watch.is_none() {
            space.get_each(
                request.index,
                std::iter::once(request.key),
                committed,
                |tuple, seen| {
                    out.extend_from_slice(tuple.unwrap_or_default());
                    self.saw(seen);
                    gotten
                        .replace(Found { count: tuple.is_some().into(), position: None })
                        .is_none()
                },
            );
        }
        if let Some(found) = gotten {
            self.database.last_lookup.set((request.space, request.index));
            return Ok(found);
        }
        let reading =
            Reading { reader: FIBER_VIEW, committed, visible: view.map(|_| &visible as _), watch };
        let selected = space.select_whole(request, &reading, out);
        self.saw(selected.as_ref().map_or(space.last_position(), |selected| selected.seen));
        selected.map(|selected| Found { count: selected.count, position: selected.position })
    }

    /// The size of a space's tuples.
    pub fn tuple_bytes(&self, space: u32) -> Result<u64> {
        self.count(space)?;
        Ok(self.state().space(view_source(space).unwrap_or(space)).tuple_bytes() as u64)
    }

    /// The memory that an index takes.
    pub fn index_bytes(&self, space: u32, index: u32) -> Result<u64> {
        self.count(space)?;
        Ok(self.state().space(view_source(space).unwrap_or(space)).index_bytes(index)? as u64)
    }

    /// Appends a tuple that `seed` picks, unless the space is empty.
    pub fn sample(&self, space: u32, index: u32, seed: u64, out: &mut Vec<u8>) -> Result<()> {
        let count = self.count(space)?;
        if !is_system_space(space)
            && self.overlay(space)?.is_none()
            && let Some(tuple) = self.state().space(space).sample(index, seed)?
        {
            out.extend_from_slice(tuple);
            return Ok(());
        }
        // Only a select knows which tuples this reader sees.
        let (offset, iterator) = (seed.checked_rem(count).unwrap_or(0) as u32, iterator::ALL);
        let all = SpaceRequest { space, index, key: &[0x90], iterator, ..Default::default() };
        self.select(&SpaceRequest { offset, limit: 1, ..all }, out).map(drop)
    }

    /// Has `triggers` called around each write to a space, from any client, or stops that. The
    /// space stays on this core meanwhile.
    pub fn set_triggers(&self, space: u32, triggers: Option<Rc<dyn Triggers>>) -> Result<()> {
        if is_system_space(space) {
            refuse!(UNSUPPORTED, "Roundhouse does not support triggers on system spaces");
        }
        self.enter(space)?;
        let state = &mut *self.state();
        let wanted = triggers.is_some();
        if std::mem::replace(&mut state.space(space).has_triggers, wanted) != wanted {
            state.set_pinned(space, wanted);
        }
        let replaced = match triggers {
            Some(triggers) => self.database.triggers.borrow_mut().insert(space, triggers),
            None => self.database.triggers.borrow_mut().remove(&space),
        };
        drop(replaced);
        Ok(())
    }
}

impl Data for Access {
    #[inline]
    fn user(&self) -> u32 {
        self.user.get()
    }

    fn schema_version(&self) -> u32 {
        self.state().catalog.version
    }

    fn schema(&self) -> Schema {
        self.state().catalog.schema.clone()
    }

    fn select(&self, request: &SpaceRequest<'_>, out: &mut Vec<u8>) -> Result<Found> {
        check_iterator(request)?;
        if is_system_space(request.space) {
            if request.space == ids::SEQUENCE_DATA && !self.in_transaction() {
                self.database.run(async |core| core.refresh_sequence_data().await)?;
            }
            let (source, view) = view_source(request.space)
                .map_or((request.space, None), |source| (source, Some(request.space)));
            self.enter(source)?;
            return self.select_stored(
                &SpaceRequest { space: source, ..*request },
                view,
                None,
                out,
            );
        }
        self.enter(request.space)?;
        match self.overlay(request.space)? {
            Some(mut overlay) => overlay.select(self, request, out),
            None => self.select_stored(request, None, None, out),
        }
    }

    #[inline]
    fn write(&self, kind: u64, request: &SpaceRequest<'_>, out: &mut Vec<u8>) -> Result<()> {
        self.run_statement(kind, request, out)
    }

    fn count(&self, id: u32) -> Result<u64> {
        if view_source(id).is_some() {
            let all =
                SpaceRequest { space: id, key: &[0x90], limit: u32::MAX, ..Default::default() };
            return Ok(self.select(&all, &mut Vec::new())?.count.into());
        }
        self.enter(id)?;
        let change = self.overlay(id)?.map_or(0, |overlay| overlay.change_in_count());
        let state = &mut *self.state();
        let def = state.space(id).def().clone();
        state.catalog.check_read(self.user(), &def, None)?;
        self.saw(state.space(id).last_position());
        Ok((state.space(id).live_count() as u64).saturating_add_signed(change))
    }

    fn in_transaction(&self) -> bool {
        self.transaction.borrow().is_some()
    }

    fn begin(&self) -> Result<()> {
        self.begin_with_timeout(None)
    }

    fn commit(&self) -> Result<()> {
        if self.trigger_depth.get() > 0 {
            return Err(Code::COMMIT_IN_SUB_STMT.because("A trigger cannot commit"));
        }
        self.commit_transaction()
    }

    fn rollback(&self) {
        if self.trigger_depth.get() > 0 {
            // The statement that fired the trigger still needs its transaction.
            return self.abort_transaction(
                Code::ROLLBACK_IN_SUB_STMT.because("A trigger cannot roll back"),
            );
        }
        self.roll_back_transaction();
    }

    fn savepoint(&self) -> Result<Savepoint> {
        self.make_savepoint()
    }

    fn rollback_to(&self, savepoint: Savepoint) -> Result<()> {
        self.undo_to(savepoint)
    }
}
