//! Resolves a statement against one version of the schema.

mod access;
mod bind;
mod query;

use std::sync::Arc;

use roundhouse_formats::definition::SpaceDef;
use roundhouse_formats::{Code, Result, refuse};
use roundhouse_spaces::schema::Schema;

pub use self::access::{Access, Constraint};
use self::bind::Binder;
pub use self::query::{Grouping, Query, Rows, Select, Shortcut};
use crate::expr::Expr;
use crate::run::reply::Metadata;
use crate::syntax::{self, Conflict, Control, Definition, Parameters, Statement};

pub struct Plan {
    pub action: Action,
    pub parameters: Parameters,
    /// An estimate of the memory that the plan and its text take.
    pub bytes: usize,
}

pub enum Action {
    Query(Query, Metadata),
    Insert(Insert),
    /// Holds the new value of each column that has one.
    Update(Access, Vec<Option<Expr>>),
    Delete(Access),
    Define(Definition),
    Control(Control),
}

pub struct Insert {
    pub table: Arc<SpaceDef>,
    /// For each column, where in a row of `source` its value is.
    pub positions: Vec<Option<usize>>,
    pub source: Query,
    pub conflict: Conflict,
}

impl Plan {
    pub fn new(text: &[u8], schema: &Schema) -> Result<Self> {
        let (statement, parameters) = syntax::parse(text)?;
        let mut binder = Binder::default();
        let mut names_bytes = 0;
        let action = match statement {
            Statement::Query(ref query) => {
                let (query, names) = binder.query(query, schema)?;
                let metadata = Metadata::new(names, query.outputs());
                names_bytes = metadata.memory_bytes();
                Action::Query(query, metadata)
            }
            Statement::Insert { ref table, ref columns, ref source, conflict } => {
                let table = readable_table(schema, table)?;
                let all = || Ok((0..table.fields.len()).map(Some).collect());
                let positions =
                    columns.as_ref().map_or_else(all, |names| positions(&table, names.iter()))?;
                let (source, _) = binder.query(source, schema)?;
                let (given, wanted) = (source.outputs().len(), positions.iter().flatten().count());
                if given != wanted {
                    refuse!(SQL_INVALID, "{given} values were given for {wanted} columns");
                }
                binder.grow(positions.len())?;
                Action::Insert(Insert { table, positions, source, conflict })
            }
            Statement::Update { table: ref name, ref assignments, ref filter } => {
                let table = readable_table(schema, name)?;
                binder.table = Some((table.clone(), name));
                binder.grow(table.fields.len())?;
                let positions = positions(&table, assignments.iter().map(|(column, _)| column))?;
                let values = positions
                    .iter()
                    .map(|at| binder.bind_optional(at.map(|at| &assignments[at].1)));
                let values = values.collect::<Result<_>>()?;
                Action::Update(
                    Access::choose(table, binder.bind_optional(filter.as_ref())?, &[]),
                    values,
                )
            }
            Statement::Delete { table: ref name, ref filter } => {
                let table = readable_table(schema, name)?;
                binder.table = Some((table.clone(), name));
                Action::Delete(Access::choose(table, binder.bind_optional(filter.as_ref())?, &[]))
            }
            Statement::Define(definition) => {
                names_bytes = 16 * text.len();
                Action::Define(definition)
            }
            Statement::Control(control) => Action::Control(control),
        };
        // An index's constraints copy the filter's terms.
        let bytes = 1024 + 2 * (text.len() + binder.nodes * size_of::<Expr>()) + names_bytes;
        Ok(Self { action, parameters, bytes })
    }
}

pub fn table_named(schema: &Schema, name: &str) -> Result<Arc<SpaceDef>> {
    if let Some(table) = schema.space_named(name) {
        return Ok(table.clone());
    }
    let lower = name.to_lowercase();
    if schema.space_named(&lower).is_some() {
        refuse!(NO_SUCH_SPACE, "There is no table '{name}'; write \"{lower}\" to keep its case");
    }
    refuse!(NO_SUCH_SPACE, "There is no table '{name}'")
}

fn readable_table(schema: &Schema, name: &str) -> Result<Arc<SpaceDef>> {
    let table = table_named(schema, name)?;
    if table.fields.is_empty() || table.indexes.is_empty() {
        refuse!(UNSUPPORTED, "SQL needs space '{name}' to have a format and a primary index");
    }
    Ok(table)
}

pub fn column_of(table: &SpaceDef, name: &str, missing: Code) -> Result<usize> {
    let found = table.fields.iter().position(|field| field.name == name);
    found.ok_or_else(|| missing.because(format!("Table '{}' has no column '{name}'", table.name)))
}

/// For each column of the table, its place among `names`.
fn positions<'a>(
    table: &SpaceDef,
    names: impl Iterator<Item = &'a String>,
) -> Result<Vec<Option<usize>>> {
    let mut positions = vec![None; table.fields.len()];
    for (at, name) in names.enumerate() {
        if positions[column_of(table, name, Code::NO_SUCH_COLUMN)?].replace(at).is_some() {
            refuse!(SQL_INVALID, "Column '{name}' is named twice");
        }
    }
    Ok(positions)
}
