//! The data API over spaces in memory, with no log.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{decode, encode};
use roundhouse_formats::stored::change::{Change, SequenceState};
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::data::{Data, Found, Savepoint};
use roundhouse_spaces::schema::{Effect, Schema, ids, view_source};
use roundhouse_spaces::{Journal, Limits, Memory, Reading, Sequence, Space, Stream, Write};

/// A space, and a tuple before and after a write.
type Written = (u32, Option<Vec<u8>>, Option<Vec<u8>>);

#[derive(Default)]
pub struct InMemory {
    schema: RefCell<Schema>,
    version: Cell<u32>,
    spaces: RefCell<HashMap<u32, Space>>,
    transaction: RefCell<Option<Vec<Written>>>,
    transactions: Cell<u64>,
    pub rows_read: Cell<u32>,
    /// Writes to this space fail.
    pub broken_space: Cell<u32>,
}

struct Recorder(Option<Written>);

impl Journal for Recorder {
    fn committed(&self) -> u64 {
        0
    }

    fn record(&mut self, _: &mut Stream, write: Write<'_>) -> Result<u64> {
        let new = if let Change::Put(new) = write.change { Some(new.to_vec()) } else { None };
        self.0 = Some((write.def.id, write.old.map(<[u8]>::to_vec), new));
        Ok(0)
    }
}

impl InMemory {
    pub fn new() -> Self {
        let (data, schema) = (Self::default(), Schema::builtin());
        schema.spaces().for_each(|space| data.define(&schema, space.id).unwrap());
        data.schema.replace(schema);
        for (space, tuple) in &Schema::builtin_rows() {
            let request = SpaceRequest { space: *space, tuple, ..Default::default() };
            data.store(kind::INSERT, &request, &mut Vec::new()).unwrap();
        }
        data
    }

    fn define(&self, schema: &Schema, id: u32) -> Result<()> {
        let mut spaces = self.spaces.borrow_mut();
        let Some(def) = schema.space(id) else {
            spaces.remove(&id);
            return Ok(());
        };
        let limits = Limits {
            memory: Memory::new(1 << 30).into(),
            tuple_bytes_max: 1 << 20,
            hash_seed: 1,
            clock: Default::default(),
        };
        let space = spaces.entry(id).or_insert_with(|| Space::new(def.clone(), id.into(), limits));
        space.begin_alter(def.clone());
        while !space.continue_alter().inspect_err(|_| drop(space.cancel_alter()))? {}
        drop(space.finish_alter());
        if let (Some(auto), None) = (def.auto_increment, &space.sequence) {
            let state = SequenceState { id: auto.sequence, version: 0, value: None };
            space.sequence =
                Some(Arc::new(Sequence::new(schema.sequence(state.id).unwrap().clone(), state)));
        }
        Ok(())
    }

    fn store(
        &self,
        kind: u64,
        request: &SpaceRequest,
        out: &mut Vec<u8>,
    ) -> Result<Option<Written>> {
        let (mut recorder, mut scratch) = (Recorder(None), Vec::new());
        let mut spaces = self.spaces.borrow_mut();
        let space = spaces.get_mut(&request.space).unwrap();
        out.extend(space.write(kind, request, &mut recorder, &mut scratch)?.unwrap_or_default());
        Ok(recorder.0)
    }

    fn undo(&self, (space, old, new): &Written) {
        let (space, out) = (*space, &mut Vec::new());
        if let Some(tuple) = old {
            self.store(kind::REPLACE, &SpaceRequest { space, tuple, ..Default::default() }, out)
                .unwrap();
        } else {
            let (new, schema) = (decode(new.as_ref().unwrap()).unwrap(), self.schema());
            let parts = schema.space(space).unwrap().indexes[0].parts.iter();
            let key = &encode(&parts.map(|part| new[part.field as usize].clone()).collect());
            self.store(kind::DELETE, &SpaceRequest { space, key, ..Default::default() }, out)
                .unwrap();
        }
    }

    fn change_schema(&self, (space, old, new): &Written) -> Result<()> {
        let (next, effect) =
            self.schema().apply(self.user(), *space, old.as_deref(), new.as_deref())?;
        match effect {
            Effect::Space(id) => self.define(&next, id)?,
            Effect::Truncate(id) => drop(self.spaces.borrow_mut().get_mut(&id).unwrap().truncate()),
            _ => {}
        }
        self.schema.replace(next);
        self.version.update(|version| version + 1);
        Ok(())
    }
}

impl Data for InMemory {
    fn user(&self) -> u32 {
        ids::ADMIN
    }

    fn schema_version(&self) -> u32 {
        self.version.get()
    }

    fn schema(&self) -> Schema {
        self.schema.borrow().clone()
    }

    fn select(&self, request: &SpaceRequest<'_>, out: &mut Vec<u8>) -> Result<Found> {
        let mut spaces = self.spaces.borrow_mut();
        let space = spaces.get_mut(&view_source(request.space).unwrap_or(request.space)).unwrap();
        let reading = Reading { reader: 0, committed: 0, watch: None, visible: None };
        loop {
            if let Some(selected) = space.select(request, &reading, out)? {
                out.extend(selected.more.concat());
                self.rows_read.update(|rows| rows + selected.count);
                return Ok(Found { count: selected.count, position: selected.position });
            }
        }
    }

    fn write(&self, kind: u64, request: &SpaceRequest<'_>, out: &mut Vec<u8>) -> Result<()> {
        if request.space == self.broken_space.get() {
            refuse!(WAL_IO, "The disk is full");
        }
        let Some(written) = self.store(kind, request, out)? else { return Ok(()) };
        if is_system_space(request.space) {
            assert!(!self.in_transaction());
            return self.change_schema(&written).inspect_err(|_| self.undo(&written));
        }
        if let Some(writes) = &mut *self.transaction.borrow_mut() {
            writes.push(written);
        }
        Ok(())
    }

    fn count(&self, space: u32) -> Result<u64> {
        Ok(self.spaces.borrow()[&space].count() as u64)
    }

    fn in_transaction(&self) -> bool {
        self.transaction.borrow().is_some()
    }

    fn begin(&self) -> Result<()> {
        assert!(self.transaction.replace(Some(Vec::new())).is_none());
        self.transactions.update(|count| count + 1);
        Ok(())
    }

    fn commit(&self) -> Result<()> {
        assert!(self.transaction.take().is_some());
        Ok(())
    }

    fn rollback(&self) {
        self.transaction.take().unwrap().iter().rev().for_each(|written| self.undo(written));
    }

    fn savepoint(&self) -> Result<Savepoint> {
        let writes = self.transaction.borrow().as_ref().unwrap().len();
        Ok(Savepoint { transaction: self.transactions.get(), writes })
    }

    fn rollback_to(&self, savepoint: Savepoint) -> Result<()> {
        let undone = self.transaction.borrow_mut().as_mut().unwrap().split_off(savepoint.writes);
        undone.iter().rev().for_each(|written| self.undo(written));
        Ok(())
    }
}
