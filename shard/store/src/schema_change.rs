//! Writes to system spaces. They run one at a time on the first core, which borrows the space that
//! a change concerns, commits the row and its effect as one batch, and then publishes the schema.

use std::rc::Rc;
use std::sync::Arc;

use roundhouse_formats::definition::SpaceDef;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::iproto::{Header, kind};
use roundhouse_formats::msgpack::Pack;
use roundhouse_formats::stored::change::{Change, Event, SequenceState};
use roundhouse_formats::stored::snapshot::take_tuple;
use roundhouse_formats::{Code, Result, refuse};
use roundhouse_io::yield_now;
use roundhouse_spaces::schema::{Effect, Right, RowWrite, ids, view_source};
use roundhouse_spaces::{Journal, Reading, Sequence, Space, Stream, Write};

use crate::core::{FIRST, State};
use crate::journal::{LOG_BUSY, WRITE_OVERHEAD_BYTES};
use crate::placement::Place;
use crate::window::no_such_space;
use crate::{Catalog, Core};

/// Room in a batch for the events that go with a row: an outline has at most 255 parts.
const EVENT_BYTES_MAX: usize = 4096;
/// Identities below this are the ids of system spaces.
pub(crate) const FIRST_IDENTITY: u64 = 512;

/// A checked change to one row of a system space.
struct Row {
    space: u32,
    old: Option<Vec<u8>>,
    write: RowWrite,
}

/// Learns what a request would change, and stops it there.
struct DryRun(Option<Row>);

impl Journal for DryRun {
    fn committed(&self) -> u64 {
        0
    }

    fn record(&mut self, _: &mut Stream, write: Write<'_>) -> Result<u64> {
        let space = write.def.id;
        let row_write = match write.change {
            Change::Put(tuple) => RowWrite::Replace(space, tuple.into()),
            Change::Delete(key) => RowWrite::Delete(space, key.into()),
            Change::Event(_) => unreachable!("a write changes a tuple"),
        };
        self.0 = Some(Row { space, old: write.old.map(Vec::from), write: row_write });
        Err(LOG_BUSY.because(""))
    }
}

impl Row {
    fn new_tuple(&self) -> Option<&[u8]> {
        if let RowWrite::Replace(_, tuple) = &self.write { Some(tuple) } else { None }
    }
}

fn as_request(write: &RowWrite) -> (u64, SpaceRequest<'_>) {
    match write {
        RowWrite::Replace(space, tuple) => {
            (kind::REPLACE, SpaceRequest { space: *space, tuple, ..Default::default() })
        }
        RowWrite::Delete(space, key) => {
            (kind::DELETE, SpaceRequest { space: *space, key, ..Default::default() })
        }
    }
}

impl State {
    /// Stores a row with no effect on the schema.
    pub fn write_row(&mut self, write: &RowWrite) -> Result<()> {
        let (kind, request) = as_request(write);
        let space = self
            .places
            .get_mut(&request.space)
            .and_then(Place::space)
            .expect("system spaces stay on the first core");
        space.write(kind, &request, &mut self.log, &mut self.scratch).map(drop)
    }

    /// Logs an event of a space on this core, for which room was reserved.
    fn log_event(&mut self, id: u32, event: Event) {
        let space =
            self.places.get_mut(&id).and_then(Place::space).expect("the space was borrowed");
        let position = self.log.append(&mut space.stream, &Change::Event(event));
        space.hold_replies_until(position);
    }

    /// Logs a sequence's state where it outlives the spaces that draw from it.
    pub fn keep_sequence(&mut self, state: SequenceState) {
        self.log_event(ids::SEQUENCE_DATA, Event::Sequence(state));
    }
}

impl Core {
    /// Runs a request for which [`changes_schema`](crate::changes_schema) holds, on the first core,
    /// and returns the tuples to answer with.
    pub async fn change_schema(
        self: &Rc<Self>,
        user: u32,
        header: &Header,
        body: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        // A change that waits for a replica goes on without its caller.
        let (header, body) = (*header, body.to_vec());
        let change = async move |core: Rc<Self>| core.change_alone(user, &header, &body).await;
        self.unless_stalled(self.call(FIRST, change)).await
    }

    async fn change_alone(
        self: &Rc<Self>,
        user: u32,
        header: &Header,
        body: &[u8],
    ) -> Result<Vec<Vec<u8>>> {
        let request = SpaceRequest::decode(header.kind, body)?;
        let _exclusive = self.schema_lock.lock().await;
        self.catalog().check_version(header, &self.shared)?;
        let result = self.run_on_system_space(user, header.kind, &request).await;
        let position = self.state.borrow().log.writer.last_position();
        self.durable(position).await;
        result
    }

    /// Makes a schema change of the server's own, as `user`.
    pub async fn write_schema(self: &Rc<Self>, user: u32, write: &RowWrite) -> Result<()> {
        let (kind, request) = as_request(write);
        let _exclusive = self.schema_lock.lock().await;
        self.run_on_system_space(user, kind, &request).await.map(drop)
    }

    async fn run_on_system_space(
        self: &Rc<Self>,
        user: u32,
        request_kind: u64,
        request: &SpaceRequest<'_>,
    ) -> Result<Vec<Vec<u8>>> {
        assert_eq!(self.id(), FIRST, "the schema belongs to the first core");
        let catalog = self.catalog();
        let def =
            catalog.schema.space(request.space).ok_or_else(|| no_such_space(request.space))?;
        catalog.schema.check_space(
            user,
            def,
            if request_kind == kind::SELECT { Right::READ } else { Right::WRITE },
        )?;
        if view_source(def.id).is_some() {
            refuse!(VIEW_IS_READ_ONLY, "View '{}' is read-only", def.name);
        }
        if def.id == ids::SEQUENCE_DATA {
            self.store_sequence_values(&catalog).await?;
        }
        if request_kind == kind::SELECT {
            return self.select_rows(request);
        }
        catalog.check_writable(def)?;
        let mut dry_run = DryRun(None);
        let tried = self
            .state
            .borrow_mut()
            .space(def.id)
            .write(request_kind, request, &mut dry_run, &mut Vec::new())
            .map(drop);
        let Some(row) = dry_run.0 else { return tried.map(|()| Vec::new()) };
        if (def.id, request_kind) == (ids::TRUNCATE, kind::INSERT) {
            // As in Tarantool, where that is how a copy of the row arrives.
            self.commit(&row.write, |_| Ok(()), |_| {}).await?;
        } else {
            self.apply_row(user, &catalog, &row).await?;
        }
        let answer =
            row.new_tuple().or(row.old.as_deref()).filter(|_| request_kind != kind::UPSERT);
        Ok(Vec::from_iter(answer.map(Vec::from)))
    }

    fn select_rows(&self, request: &SpaceRequest<'_>) -> Result<Vec<Vec<u8>>> {
        let mut tuples = Vec::new();
        let reading = Reading { reader: u64::MAX, committed: 0, visible: None, watch: None };
        self.state.borrow_mut().space(request.space).select_whole(
            request,
            &reading,
            &mut tuples,
        )?;
        let mut rest = &tuples[..];
        Ok(std::iter::from_fn(|| take_tuple(&mut rest).ok().map(Vec::from)).collect())
    }

    pub(crate) async fn refresh_sequence_data(&self) -> Result<()> {
        let _exclusive = self.schema_lock.lock().await;
        self.store_sequence_values(&self.catalog()).await
    }

    /// Brings the rows of `_sequence_data` up to date.
    async fn store_sequence_values(&self, catalog: &Catalog) -> Result<()> {
        for sequence in catalog.sequences.values().filter(|_| self.shared.role.check().is_ok()) {
            let current @ SequenceState { id, value: Some(value), .. } = sequence.state() else {
                continue;
            };
            let (mut key, mut row) = (Vec::new(), Vec::new());
            key.pack_array(1).pack_uint(id.into());
            row.pack_array(2).pack_uint(id.into()).pack_int(value);
            if self.state.borrow_mut().space(ids::SEQUENCE_DATA).get(0, &key)? != Some(&row) {
                self.commit(
                    &RowWrite::Replace(ids::SEQUENCE_DATA, row),
                    |_| Ok(()),
                    |state| state.keep_sequence(current),
                )
                .await?;
            }
        }
        Ok(())
    }

    /// Once the log has room and `check` passes, logs a row and its `effect` in one batch. Returns
    /// when that is durable.
    async fn commit(
        &self,
        write: &RowWrite,
        mut check: impl FnMut(&mut State) -> Result<()>,
        effect: impl FnOnce(&mut State),
    ) -> Result<()> {
        let (RowWrite::Replace(_, bytes) | RowWrite::Delete(_, bytes)) = write;
        let room = bytes.len() + 4 * WRITE_OVERHEAD_BYTES + EVENT_BYTES_MAX;
        // No schema change lands in the middle of a procedure.
        self.until(|state| state.reserved.is_empty().then(|| state.log.try_reserve(room))?).await?;
        let position = {
            let state = &mut *self.state.borrow_mut();
            check(state)?;
            state.write_row(write)?;
            effect(state);
            state.log.writer.last_position()
        };
        self.durable(position).await;
        Ok(())
    }

    async fn apply_row(self: &Rc<Self>, user: u32, current: &Catalog, row: &Row) -> Result<()> {
        let (schema, effect) =
            current.schema.apply(user, row.space, row.old.as_deref(), row.new_tuple())?;
        let mut next = Catalog::clone(current);
        next.schema = schema;
        next.version +=
            u32::from(!matches!(effect, Effect::Truncate(_) | Effect::SequenceValue(..)));
        match effect {
            Effect::None => self.commit(&row.write, |_| Ok(()), |_| {}).await?,
            Effect::Space(id) => match (current.schema.space(id), next.schema.space(id).cloned()) {
                (None, Some(def)) => self.create_space(&mut next, def, row).await?,
                (Some(old), Some(def)) => {
                    self.with_space(id, self.alter_space(&next, old, def, row)).await?
                }
                (_, None) => self.drop_space(id, current.home(id), row).await?,
            },
            Effect::Truncate(id) => self.with_space(id, self.truncate_space(id, row)).await?,
            Effect::Sequence(id) => self.change_sequence(&mut next, id, row).await?,
            Effect::SequenceValue(id, value) => {
                let set = |state: &mut State| {
                    current
                        .sequences
                        .get(&id)
                        .into_iter()
                        .for_each(|sequence| state.keep_sequence(sequence.set(value)))
                };
                self.commit(&row.write, |_| Ok(()), set).await?;
            }
        }
        self.publish(next).await;
        Ok(())
    }

    async fn create_space(&self, next: &mut Catalog, def: Arc<SpaceDef>, row: &Row) -> Result<()> {
        let id = def.id;
        next.place(&def);
        let home = next.home(id);
        self.commit(
            &row.write,
            |_| Ok(()),
            |state| {
                // The rows of `_space` are numbered for ever, so no identity comes twice.
                let identity = FIRST_IDENTITY + state.space(ids::SPACE).stream.number;
                let space = Space::new(def, identity, self.shared.limits.clone());
                let outline = space.outline();
                state.install(Box::new(space));
                state.lease_new(id, home);
                state.log_event(id, Event::Define(outline));
            },
        )
        .await?;
        self.unpin(id, false).await;
        Ok(())
    }

    async fn alter_space(
        &self,
        next: &Catalog,
        old: &SpaceDef,
        def: Arc<SpaceDef>,
        row: &Row,
    ) -> Result<()> {
        let (id, home, sequence) = (def.id, next.home(def.id), next.sequence_of(&def));
        if def.core != old.core && self.shared.progress().is_none() {
            tracing::warn!("space '{}' stays on core {home} until the next start", def.name);
        }
        let switches_logging = def.temporary != old.temporary;
        let check = |state: &mut State| {
            let space = state.space(id);
            if switches_logging && space.count() > 0 {
                return Err(Code::ALTER_SPACE
                    .because(format!("Space '{}' must be empty to change `temporary`", old.name)));
            }
            self.slice(|| space.continue_alter())
        };
        let finish = |state: &mut State| {
            let space = state.places.get_mut(&id).and_then(Place::space).expect("it was borrowed");
            let (garbage, outline) = (space.finish_alter(), space.outline());
            state.upkeep.watch(space);
            let detached = std::mem::replace(&mut space.sequence, sequence);
            state.upkeep.garbage.push(garbage);
            state.log_event(id, Event::Define(outline));
            detached.into_iter().for_each(|sequence| state.keep_sequence(sequence.state()));
        };
        self.state.borrow_mut().space(id).begin_alter(def);
        let altered = async {
            while !check(&mut self.state.borrow_mut())? {
                yield_now().await;
            }
            self.commit(&row.write, |state| check(state).map(drop), finish).await
        };
        let result = altered.await;
        if result.is_err() {
            let state = &mut *self.state.borrow_mut();
            let garbage = state.space(id).cancel_alter();
            state.upkeep.garbage.push(garbage);
        }
        result
    }

    /// Runs `change` with a space borrowed.
    async fn with_space(&self, id: u32, change: impl Future<Output = Result<()>>) -> Result<()> {
        assert!(self.pin(id).await, "the schema lists only spaces that exist");
        let result = change.await;
        self.unpin(id, false).await;
        result
    }

    async fn truncate_space(&self, id: u32, row: &Row) -> Result<()> {
        let truncate = |state: &mut State| {
            let garbage = state.space(id).truncate();
            state.upkeep.garbage.push(garbage);
            state.log_event(id, Event::Truncate);
        };
        self.commit(&row.write, |_| Ok(()), truncate).await
    }

    /// A space is dropped only after its indexes, so it is empty.
    async fn drop_space(&self, id: u32, home: usize, row: &Row) -> Result<()> {
        self.with_space(id, async {
            self.commit(&row.write, |_| Ok(()), |state| state.log_event(id, Event::Drop)).await?;
            self.remove_space(id, home).await;
            Ok(())
        })
        .await
    }

    /// The space is on this core.
    pub(crate) async fn remove_space(&self, id: u32, home: usize) {
        self.release(id, None).await;
        self.state.borrow_mut().leases.remove(&id);
        self.call(home, async move |core| drop(core.state.borrow_mut().places.remove(&id))).await;
    }

    async fn change_sequence(&self, next: &mut Catalog, id: u32, row: &Row) -> Result<()> {
        let (def, sequences) = (next.schema.sequence(id).cloned(), &mut next.sequences);
        self.commit(
            &row.write,
            |_| Ok(()),
            |state| match (def, sequences.get(&id)) {
                (Some(def), Some(sequence)) => sequence.redefine(def),
                (Some(def), None) => {
                    // Its versions go on from those of any earlier sequence with this id.
                    let known = state
                        .space(ids::SEQUENCE_DATA)
                        .stream
                        .sequences
                        .iter()
                        .find(|known| known.id == id)
                        .copied();
                    let sequence = Sequence::new(
                        def,
                        known.unwrap_or(SequenceState { id, ..Default::default() }),
                    );
                    state.keep_sequence(sequence.set(None));
                    sequences.insert(id, Arc::new(sequence));
                }
                (None, _) => drop(sequences.remove(&id)),
            },
        )
        .await
    }
}
