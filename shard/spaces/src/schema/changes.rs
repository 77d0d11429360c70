//! Schema changes of several rows, as SQL and Lua make them through the data API.

use roundhouse_formats::definition::{SequenceDef, SpaceDef};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{Reader, Value, decode, encode};
use roundhouse_formats::{Result, refuse, tuple};

use super::{Schema, ids, rows};
use crate::data::Data;

/// The index of `_vpriv` on the type and id of an object.
const GRANTS_BY_OBJECT: u32 = 2;

/// One row of a system space taking the place of another.
pub struct Step {
    pub space: u32,
    pub old: Option<Vec<u8>>,
    pub new: Option<Vec<u8>>,
}

impl Step {
    pub fn insert(space: u32, row: Vec<u8>) -> Self {
        Self { space, old: None, new: Some(row) }
    }

    pub fn delete(space: u32, row: Vec<u8>) -> Self {
        Self { space, old: Some(row), new: None }
    }

    /// Returns the step that undoes this one, if it changed anything.
    fn write(&self, data: &dyn Data, schema: &Schema) -> Result<Option<Self>> {
        let (space, mut written) = (self.space, Vec::new());
        if let Some(tuple) = &self.new {
            let request_kind = if self.old.is_some() { kind::REPLACE } else { kind::INSERT };
            let request = SpaceRequest { space, tuple, ..Default::default() };
            data.write(request_kind, &request, &mut written)?;
            return Ok(Some(Self { space, old: Some(written), new: self.old.clone() }));
        }
        let fields = decode(self.old.as_deref().unwrap_or_default())?;
        let primary = &schema.existing_space(space)?.indexes[0];
        let key =
            encode(&primary.parts.iter().map(|part| fields[part.field as usize].clone()).collect());
        let request = SpaceRequest { space, key: &key, ..Default::default() };
        data.write(kind::DELETE, &request, &mut written)?;
        Ok((!written.is_empty()).then(|| Self::insert(space, written)))
    }
}

/// Tries every step on a copy of the schema first, since nothing brings back the rows of a dropped
/// primary index. If a write fails all the same, those before it are undone.
pub fn apply(data: &dyn Data, steps: &[Step]) -> Result<()> {
    let mut schema = data.schema();
    for Step { space, old, new } in steps {
        (schema, _) = schema.apply(data.user(), *space, old.as_deref(), new.as_deref())?;
    }
    let mut undo = Vec::new();
    for step in steps {
        let error = match step.write(data, &schema) {
            Ok(inverse) => {
                undo.extend(inverse);
                continue;
            }
            Err(error) => error,
        };
        return Err(
            match undo.iter().rev().try_for_each(|step| step.write(data, &schema).map(drop)) {
                Ok(()) => error,
                Err(second) => {
                    error.code().because(format!("{error}; part of the change remains: {second}"))
                }
            },
        );
    }
    Ok(())
}

/// The update that adds to a row's second field.
fn addition(amount: u32) -> Vec<u8> {
    encode(&tuple![tuple!["+", 1, amount]])
}

pub fn truncate(data: &dyn Data, space: u32) -> Result<()> {
    let (tuple, ops) = (encode(&tuple![space, 1]), addition(1));
    let request =
        SpaceRequest { space: ids::TRUNCATE, tuple: &tuple, ops: &ops, ..Default::default() };
    data.write(kind::UPSERT, &request, &mut Vec::new())
}

/// Advances `max_id` in `_schema`, past any spaces that were made with ids of their own.
pub fn claim_space_id(data: &dyn Data) -> Result<u32> {
    let (schema, key, mut amount) = (data.schema(), encode(&tuple!["max_id"]), 1);
    loop {
        let (ops, mut row) = (addition(amount), Vec::new());
        let request =
            SpaceRequest { space: ids::SCHEMA, key: &key, ops: &ops, ..Default::default() };
        data.write(kind::UPDATE, &request, &mut row)?;
        let Some(id) = decode(&row).ok().and_then(|row| u32::try_from(row[1].as_u64()?).ok())
        else {
            refuse!(CREATE_SPACE, "A new space needs the row 'max_id' in _schema")
        };
        let is_free = |id: &u32| *id >= ids::FIRST_USER_SPACE && schema.space(*id).is_none();
        amount = (id..=u32::MAX).take_while(|id| !is_free(id)).count() as u32;
        if amount == 0 {
            return Ok(id);
        }
    }
}

/// Takes away everyone's rights on an object.
pub fn revoke_all(data: &dyn Data, object_kind: &str, id: u32) -> Result<Vec<Step>> {
    let grants = select(data, ids::VPRIV, GRANTS_BY_OBJECT, tuple![object_kind, id])?;
    Ok(grants.into_iter().map(|row| Step::delete(ids::PRIV, row)).collect())
}

pub fn drop_sequence(data: &dyn Data, sequence: &SequenceDef) -> Result<Vec<Step>> {
    let mut steps = revoke_all(data, "sequence", sequence.id)?;
    steps.push(Step::delete(ids::SEQUENCE_DATA, encode(&tuple![sequence.id, 0])));
    steps.push(Step::delete(ids::SEQUENCE, rows::sequence(sequence)));
    Ok(steps)
}

/// Parts a space from its sequence, and drops one that was made for it alone.
pub fn detach_sequence(data: &dyn Data, space: u32) -> Result<Vec<Step>> {
    let (schema, mut steps) = (data.schema(), Vec::new());
    if let Some(auto) = schema.existing_space(space)?.auto_increment {
        let generated = schema.bindings.get(&(auto.sequence, space)) == Some(&true);
        steps.push(Step::delete(ids::SPACE_SEQUENCE, rows::space_sequence(space, auto, generated)));
        if generated {
            steps.extend(drop_sequence(data, schema.existing_sequence(auto.sequence)?)?);
        }
    }
    Ok(steps)
}

pub fn drop_space(data: &dyn Data, space: &SpaceDef) -> Result<Vec<Step>> {
    let mut steps = revoke_all(data, "space", space.id)?;
    steps.extend(detach_sequence(data, space.id)?);
    let indexes = space.indexes.iter().rev();
    steps.push(Step::delete(ids::TRUNCATE, encode(&tuple![space.id, 0])));
    steps.extend(indexes.map(|index| Step::delete(ids::INDEX, rows::index(space.id, index))));
    steps.push(Step::delete(ids::SPACE, rows::space(space)));
    Ok(steps)
}

fn select(data: &dyn Data, space: u32, index: u32, key: Value) -> Result<Vec<Vec<u8>>> {
    let (key, mut found) = (encode(&key), Vec::new());
    let request = SpaceRequest { space, index, key: &key, limit: u32::MAX, ..Default::default() };
    let count = data.select(&request, &mut found)?.count;
    let mut reader = Reader::new(&found);
    (0..count).map(|_| Ok(reader.value()?.to_vec())).collect()
}
