//! INSERT, UPDATE and DELETE. Each finds all its rows before it writes one, so it never meets its
//! own changes.

use roundhouse_formats::definition::{IndexDef, SpaceDef};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::Pack;
use roundhouse_formats::{Code, Error, Result, refuse};

use super::Run;
use super::reply::Changes;
use super::scan::Buffers;
use super::transaction::atomically;
use crate::expr::{Expr, Scope};
use crate::limits::Budget;
use crate::plan::{Access, Insert, Query};
use crate::syntax::Conflict;
use crate::value::{Fields, Value};

fn key_values<'a>(index: &IndexDef, row: Fields<'a>) -> impl Iterator<Item = Value<'a>> {
    index.parts.iter().map(move |part| row.value(part.field as usize))
}

fn pack_key(index: &IndexDef, row: Fields) -> Vec<u8> {
    let mut key = Vec::new();
    let parts = index.parts.iter().map(|part| row.packed(part.field as usize));
    parts.fold(key.pack_array(index.parts.len() as u32), Pack::pack_raw);
    key
}

fn null_error(table: &SpaceDef, column: usize) -> Error {
    let name = &table.fields[column].name;
    Code::SQL_EXECUTE.because(format!("Column '{name}' of '{}' cannot be NULL", table.name))
}

/// A row that an UPDATE has found.
struct Edit {
    old_key: Vec<u8>,
    /// The same key, as rows are updated in its order.
    order: Vec<Value<'static>>,
    tuple: Vec<u8>,
    moves: bool,
}

impl Run<'_> {
    /// Leaves the stored tuple in `stored`.
    fn put(
        &self,
        request: u64,
        table: &SpaceDef,
        tuple: &[u8],
        stored: &mut Vec<u8>,
    ) -> Result<()> {
        stored.clear();
        self.data.write(
            request,
            &SpaceRequest { space: table.id, tuple, ..Default::default() },
            stored,
        )
    }

    /// Returns how many rows had the key.
    fn remove(&self, table: &SpaceDef, index: u32, key: &[u8]) -> Result<u64> {
        let (request, mut old) =
            (SpaceRequest { space: table.id, index, key, ..Default::default() }, Vec::new());
        self.data.write(kind::DELETE, &request, &mut old)?;
        Ok((!old.is_empty()).into())
    }

    pub(super) fn insert(&self, insert: &Insert, buffers: &mut Buffers) -> Result<Changes> {
        let mut insert_all = || {
            let (mut rows, mut spans, mut changes) = (Vec::new(), Vec::new(), Changes::default());
            let count = self.query(&insert.source, buffers, &mut rows)?;
            let mut rest = &rows[..];
            for _ in 0..count {
                let row = Fields::split(rest, &mut spans)?;
                rest = &rest[row.bytes.len()..];
                self.insert_row(insert, row, &mut changes)?;
            }
            Ok(changes)
        };
        let one_row = matches!(&insert.source, Query::Values(rows) if rows.len() == 1);
        let may_evict = insert.conflict == Conflict::Replace && insert.table.indexes.len() > 1;
        if one_row && !may_evict { insert_all() } else { atomically(self.data, insert_all) }
    }

    /// Deletes what a REPLACE conflicts with in secondary indexes, and returns how many rows it
    /// displaces in all.
    fn make_room(&self, table: &SpaceDef, new: Fields) -> Result<u64> {
        let mut displaced = 0;
        for index in table.indexes.iter().rev().filter(|index| index.unique) {
            if key_values(index, new).any(|value| value.is_null()) {
                continue;
            }
            let key = &pack_key(index, new);
            displaced += if index.id == 0 {
                let request = SpaceRequest { space: table.id, key, limit: 1, ..Default::default() };
                self.data.select(&request, &mut Vec::new())?.count.into()
            } else {
                self.remove(table, index.id, key)?
            };
        }
        Ok(displaced)
    }

    fn insert_row(&self, insert: &Insert, row: Fields, changes: &mut Changes) -> Result<()> {
        let Insert { table, positions, conflict, .. } = insert;
        let value = |column: usize| positions[column].map_or(Value::Null, |at| row.value(at));
        let auto = table.auto_increment.map(|auto| auto.field as usize);
        let generated = auto.filter(|&auto| auto < positions.len() && value(auto).is_null());
        let lacks =
            |&at: &usize| !table.fields[at].nullable && Some(at) != auto && value(at).is_null();
        if let Some(column) = (0..positions.len()).find(lacks) {
            return if *conflict == Conflict::Ignore {
                Ok(())
            } else {
                Err(null_error(table, column))
            };
        }
        let (mut tuple, mut stored, mut spans) = (Vec::new(), Vec::new(), Vec::new());
        tuple.pack_array(positions.len() as u32);
        for (at, field) in table.fields.iter().enumerate() {
            value(at).assign(field.kind)?.pack(&mut tuple);
        }
        if *conflict == Conflict::Replace {
            changes.rows += self.make_room(table, Fields::split(&tuple, &mut spans)?)?;
        }
        let request = if *conflict == Conflict::Replace { kind::REPLACE } else { kind::INSERT };
        match self.put(request, table, &tuple, &mut stored) {
            Err(error) if *conflict == Conflict::Ignore && error.code() == Code::TUPLE_FOUND => {
                return Ok(());
            }
            outcome => outcome?,
        }
        changes.rows += 1;
        // A trigger may have skipped the write.
        if let Some(auto) = generated.filter(|_| !stored.is_empty())
            && let Value::Int(id) = Fields::split(&stored, &mut spans)?.value(auto)
        {
            changes.generated_ids.push(id as i64);
        }
        Ok(())
    }

    pub(super) fn update(
        &self,
        access: &Access,
        values: &[Option<Expr>],
        buffers: &mut Buffers,
    ) -> Result<Changes> {
        let table = &access.table;
        atomically(self.data, || {
            let (mut edits, mut budget, mut stored) = (Vec::new(), Budget::default(), Vec::new());
            self.scan(access, usize::MAX, buffers, &mut |scope| {
                edits.push(edit(table, values, scope, &mut budget)?);
                Ok(true)
            })?;
            edits.sort_by(|a, b| a.order.cmp(&b.order));
            // All old keys go first, so that one row may take the key of another.
            for edit in edits.iter().filter(|edit| edit.moves) {
                self.remove(table, 0, &edit.old_key)?;
            }
            for edit in &edits {
                let request = if edit.moves { kind::INSERT } else { kind::REPLACE };
                self.put(request, table, &edit.tuple, &mut stored)?;
            }
            Ok(Changes::of(edits.len() as u64))
        })
    }

    pub(super) fn delete(&self, access: &Access, buffers: &mut Buffers) -> Result<Changes> {
        atomically(self.data, || {
            let (mut keys, mut budget) = (Vec::new(), Budget::default());
            self.scan(access, usize::MAX, buffers, &mut |scope| {
                let key = pack_key(&access.table.indexes[0], scope.row);
                budget.charge(size_of_val(&key) + key.len())?;
                keys.push(key);
                Ok(true)
            })?;
            keys.iter()
                .map(|key| self.remove(&access.table, 0, key))
                .sum::<Result<_>>()
                .map(Changes::of)
        })
    }
}

/// Fields beyond the format are kept.
fn edit(
    table: &SpaceDef,
    values: &[Option<Expr>],
    scope: &Scope,
    budget: &mut Budget,
) -> Result<Edit> {
    let (old, primary) = (scope.row, &table.indexes[0]);
    let count =
        old.spans.len().max(values.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    let (mut tuple, mut moves) = (Vec::new(), false);
    tuple.pack_array(count as u32);
    for at in 0..count {
        let Some(Some(expr)) = values.get(at) else {
            tuple.pack_raw(old.packed(at));
            continue;
        };
        let value = expr.evaluate(scope)?.assign(table.fields[at].kind)?;
        if value.is_null() && table.auto_increment.is_some_and(|auto| auto.field as usize == at) {
            refuse!(FIELD_TYPE, "UPDATE cannot set '{}' to NULL", table.fields[at].name);
        }
        if value.is_null() && !table.fields[at].nullable {
            return Err(null_error(table, at));
        }
        budget.charge(value.memory_bytes())?;
        moves |=
            primary.parts.iter().any(|part| part.field as usize == at) && value != old.value(at);
        value.pack(&mut tuple);
    }
    let old_key = pack_key(primary, old);
    budget.charge(size_of::<Edit>() + old.bytes.len() + 2 * old_key.len())?;
    let order = key_values(primary, old).map(Value::into_owned).collect();
    Ok(Edit { old_key, order, tuple, moves })
}
