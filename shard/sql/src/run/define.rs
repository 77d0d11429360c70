//! CREATE, DROP and TRUNCATE, as writes to the system spaces.

use roundhouse_formats::definition::{
    AutoIncrement, FieldDef, IndexDef, IndexKind, KeyPart, SequenceDef, SpaceDef,
};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{Reader, Value, decode, encode};
use roundhouse_formats::{Code, Result, refuse, tuple};
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::{ObjectKind, Schema, ids, rows};

use crate::plan::{column_of, table_named};
use crate::syntax::{Definition, Key, NewTable};

/// The index of `_vpriv` on the type and id of an object.
const GRANTS_BY_OBJECT: u32 = 2;

/// Returns the statement's row count.
pub fn run(data: &dyn Data, definition: &Definition) -> Result<u64> {
    if data.in_transaction() {
        refuse!(ACTIVE_TRANSACTION, "CREATE, DROP and TRUNCATE cannot run in a transaction");
    }
    let schema = data.schema();
    match definition {
        Definition::CreateTable { table, optional } => match schema.space_named(&table.name) {
            Some(_) if *optional => return Ok(0),
            Some(_) => refuse!(SPACE_EXISTS, "Table '{}' already exists", table.name),
            None => create_table(data, &schema, table)?,
        },
        Definition::DropTable { table, optional: true }
        | Definition::DropIndex { table, optional: true, .. }
            if schema.space_named(table).is_none() =>
        {
            return Ok(0);
        }
        Definition::DropTable { table, .. } => {
            drop_table(data, &schema, &*table_named(&schema, table)?)?
        }
        Definition::CreateIndex { table, name, columns, unique, optional } => {
            let table = table_named(&schema, table)?;
            match table.indexes.iter().any(|index| index.name == *name) {
                true if *optional => return Ok(0),
                true => {
                    refuse!(INDEX_EXISTS_IN_SPACE, "'{}' already has an index '{name}'", table.name)
                }
                false => {}
            }
            let id = table.indexes.last().map_or(0, |last| last.id + 1);
            let index = index_over(&table, id, name.clone(), columns, *unique)?;
            apply(data, &[Step::insert(ids::INDEX, rows::index(table.id, &index))])?;
        }
        Definition::DropIndex { table, name, optional } => {
            let table = table_named(&schema, table)?;
            match table.indexes.iter().find(|index| index.name == *name) {
                Some(index) => {
                    apply(data, &[Step::delete(ids::INDEX, rows::index(table.id, index))])?
                }
                None if *optional => return Ok(0),
                None => refuse!(NO_SUCH_INDEX_NAME, "'{}' has no index '{name}'", table.name),
            }
        }
        Definition::Truncate { table } => {
            let (tuple, ops) = (encode(&tuple![table_named(&schema, table)?.id, 1]), addition(1));
            let request = SpaceRequest {
                space: ids::TRUNCATE,
                tuple: &tuple,
                ops: &ops,
                ..Default::default()
            };
            return data.write(kind::UPSERT, &request, &mut Vec::new()).map(|()| 0);
        }
    }
    Ok(1)
}

/// The update that adds to a row's second field.
fn addition(amount: u32) -> Vec<u8> {
    encode(&tuple![tuple!["+", 1, amount]])
}

fn index_over(
    table: &SpaceDef,
    id: u32,
    name: String,
    columns: &[String],
    unique: bool,
) -> Result<IndexDef> {
    let mut parts = Vec::new();
    for column in columns {
        let at = column_of(table, column, Code::SQL_CANT_RESOLVE_FIELD)?;
        let FieldDef { kind, nullable, .. } = table.fields[at];
        let part = KeyPart { field: at as u32, kind, nullable };
        if !parts.contains(&part) {
            parts.push(part);
        }
    }
    Ok(IndexDef { id, name, kind: IndexKind::Tree, unique, parts })
}

/// The definition of a new table, but for its id and owner.
fn describe(new: &NewTable) -> Result<SpaceDef> {
    let name = &new.name;
    let [primary] = new.keys.iter().filter(|key| key.primary).collect::<Vec<_>>()[..] else {
        refuse!(CREATE_SPACE, "Table '{name}' needs exactly one PRIMARY KEY")
    };
    let fields = new.columns.iter().map(|(name, kind, nullable)| FieldDef {
        name: name.clone(),
        kind: *kind,
        nullable: nullable.unwrap_or(!primary.columns.contains(name)),
    });
    let (field_count, fields) = (new.columns.len() as u32, fields.collect());
    let mut table = SpaceDef { name: name.clone(), field_count, fields, ..SpaceDef::default() };
    let mut keys = Vec::<(&Key, IndexDef)>::new();
    for key in &new.keys {
        crate::limits::check("number of keys", keys.len(), 127)?;
        let prefix = if key.primary { "pk" } else { "unique" };
        let unnamed = || format!("{prefix}_unnamed_{name}_{}", keys.len() + 1);
        let index =
            index_over(&table, 0, key.name.clone().unwrap_or_else(unnamed), &key.columns, true)?;
        if keys.iter().any(|(_, known)| known.name == index.name) {
            refuse!(CONSTRAINT_EXISTS, "Table '{name}' has two constraints named '{}'", index.name);
        }
        // An unnamed UNIQUE that repeats another key needs no index of its own.
        match keys.iter_mut().find(|(_, known)| known.parts == index.parts) {
            Some(same) if key.primary && same.0.name.is_none() => {
                same.0 = key;
                same.1.name = key.name.clone().unwrap_or(same.1.name.clone());
            }
            Some(_) if !key.primary && key.name.is_none() => {}
            _ => keys.push((key, index)),
        }
    }
    keys.sort_by_key(|(key, _)| !key.primary);
    table.indexes =
        keys.into_iter().zip(0..).map(|((_, index), id)| IndexDef { id, ..index }).collect();
    Ok(table)
}

fn create_table(data: &dyn Data, schema: &Schema, new: &NewTable) -> Result<()> {
    let mut table = SpaceDef { owner: data.user(), ..describe(new)? };
    let auto_field = new
        .auto_increment
        .as_ref()
        .map(|name| column_of(&table, name, Code::SQL_CANT_RESOLVE_FIELD));
    let auto_field = auto_field.transpose()?;
    table.id = claim_space_id(data, schema)?;
    let mut steps = vec![Step::insert(ids::SPACE, rows::space(&table))];
    steps.extend(
        table.indexes.iter().map(|index| Step::insert(ids::INDEX, rows::index(table.id, index))),
    );
    if let Some(field) = auto_field {
        // Following the table's id keeps two statements that run at once from choosing the same.
        let mut id = table.id - ids::FIRST_USER_SPACE + 1;
        while schema.sequence(id).is_some() {
            id += 1;
        }
        let (name, owner) = (table.name.clone(), table.owner);
        let sequence =
            SequenceDef { id, name, owner, step: 1, min: 0, max: i64::MAX, start: 1, cycle: false };
        let auto = AutoIncrement { sequence: id, field: field as u32 };
        steps.push(Step::insert(ids::SEQUENCE, rows::sequence(&sequence)));
        steps.push(Step::insert(ids::SPACE_SEQUENCE, rows::space_sequence(table.id, auto, true)));
    }
    apply(data, &steps)
}

/// Advances `max_id` in `_schema`, past any spaces that were made with ids of their own.
fn claim_space_id(data: &dyn Data, schema: &Schema) -> Result<u32> {
    let (key, mut amount) = (encode(&tuple!["max_id"]), 1);
    loop {
        let (ops, mut row) = (addition(amount), Vec::new());
        let request =
            SpaceRequest { space: ids::SCHEMA, key: &key, ops: &ops, ..Default::default() };
        data.write(kind::UPDATE, &request, &mut row)?;
        let Some(id) = decode(&row).ok().and_then(|row| u32::try_from(row[1].as_u64()?).ok())
        else {
            refuse!(CREATE_SPACE, "A new table needs the row 'max_id' in _schema")
        };
        let is_free = |id: &u32| *id >= ids::FIRST_USER_SPACE && schema.space(*id).is_none();
        amount = (id..=u32::MAX).take_while(|id| !is_free(id)).count() as u32;
        if amount == 0 {
            return Ok(id);
        }
    }
}

fn drop_table(data: &dyn Data, schema: &Schema, table: &SpaceDef) -> Result<()> {
    let revoke_all = |kind: ObjectKind, id: u32| -> Result<Vec<Step>> {
        let grants = select(data, ids::VPRIV, GRANTS_BY_OBJECT, tuple![kind.name(), id])?;
        Ok(grants.into_iter().map(|row| Step::delete(ids::PRIV, row)).collect())
    };
    let mut steps = revoke_all(ObjectKind::Space, table.id)?;
    if let Some(sequence) = table.auto_increment.and_then(|auto| schema.sequence(auto.sequence)) {
        for binding in select(data, ids::VSPACE_SEQUENCE, 0, tuple![table.id])? {
            let generated = decode(&binding)?[2].as_bool() == Some(true);
            steps.push(Step::delete(ids::SPACE_SEQUENCE, binding));
            if generated {
                steps.extend(revoke_all(ObjectKind::Sequence, sequence.id)?);
                steps.push(Step::delete(ids::SEQUENCE_DATA, encode(&tuple![sequence.id, 0])));
                steps.push(Step::delete(ids::SEQUENCE, rows::sequence(sequence)));
            }
        }
    }
    steps.push(Step::delete(ids::TRUNCATE, encode(&tuple![table.id, 0])));
    steps.extend(
        table
            .indexes
            .iter()
            .rev()
            .map(|index| Step::delete(ids::INDEX, rows::index(table.id, index))),
    );
    steps.push(Step::delete(ids::SPACE, rows::space(table)));
    apply(data, &steps)
}

fn select(data: &dyn Data, space: u32, index: u32, key: Value) -> Result<Vec<Vec<u8>>> {
    let (key, mut found) = (encode(&key), Vec::new());
    let request = SpaceRequest { space, index, key: &key, limit: u32::MAX, ..Default::default() };
    let count = data.select(&request, &mut found)?.count;
    let mut reader = Reader::new(&found);
    (0..count).map(|_| Ok(reader.value()?.to_vec())).collect()
}

/// A row to add to a system space or to take from it.
struct Step {
    space: u32,
    row: Vec<u8>,
    inserts: bool,
}

impl Step {
    fn insert(space: u32, row: Vec<u8>) -> Self {
        Self { space, row, inserts: true }
    }

    fn delete(space: u32, row: Vec<u8>) -> Self {
        Self { space, row, inserts: false }
    }

    /// Returns the step that undoes this one, if it changed anything.
    fn write(&self, data: &dyn Data, schema: &Schema) -> Result<Option<Self>> {
        let Self { space, ref row, inserts } = *self;
        let (fields, mut written) = (decode(row)?, Vec::new());
        let primary = &schema.space(space).expect("system spaces always exist").indexes[0];
        let key =
            encode(&primary.parts.iter().map(|part| fields[part.field as usize].clone()).collect());
        let (request, key, tuple) = if inserts {
            (kind::INSERT, &[][..], &row[..])
        } else {
            (kind::DELETE, &key[..], &[][..])
        };
        data.write(
            request,
            &SpaceRequest { space, key, tuple, ..Default::default() },
            &mut written,
        )?;
        Ok((!written.is_empty()).then_some(Self { space, row: written, inserts: !inserts }))
    }
}

/// Tries every step on a copy of the schema first, since nothing brings back the rows of a dropped
/// primary index. If a write fails all the same, those before it are undone.
fn apply(data: &dyn Data, steps: &[Step]) -> Result<()> {
    let mut schema = data.schema();
    for Step { space, row, inserts } in steps {
        let (old, new) = if *inserts { (None, Some(&row[..])) } else { (Some(&row[..]), None) };
        (schema, _) = schema.apply(data.user(), *space, old, new)?;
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
