//! CREATE, DROP and TRUNCATE, as writes to the system spaces.

use roundhouse_formats::definition::{
    AutoIncrement, FieldDef, IndexDef, IndexKind, KeyPart, SequenceDef, SpaceDef,
};
use roundhouse_formats::{Code, Result, refuse};
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::changes::{self, Step, apply};
use roundhouse_spaces::schema::{Schema, ids, rows};

use crate::plan::{column_of, table_named};
use crate::syntax::{Definition, Key, NewTable};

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
            apply(data, &changes::drop_space(data, &*table_named(&schema, table)?)?)?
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
            return changes::truncate(data, table_named(&schema, table)?.id).map(|()| 0);
        }
    }
    Ok(1)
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
    let fields = new.columns.iter().map(|(name, kind, nullable)| {
        FieldDef::new(name, *kind, nullable.unwrap_or(!primary.columns.contains(name)))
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
    table.id = changes::claim_space_id(data)?;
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
