//! Rehearses the source's schema on a copy of the target's, so that all that stands in the way is
//! known before the first write.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::msgpack::{Value, encode};
use roundhouse_formats::{Code, refuse, tuple};
use roundhouse_spaces::schema::{Schema, ids::*};

use crate::filter::{COPIED_SPACES, Filter, describe, is_sql_space, key_of, number};
use crate::target::schema_of;

/// A write to a system space of the target.
pub struct Step {
    pub kind: u64,
    pub space: u32,
    pub row: Value,
}

impl Step {
    /// Other indexes are built from the loaded tuples. Sequences come later so that the tuples do
    /// not move them, and grants so that no user meets a half-filled space.
    pub fn precedes_tuples(&self) -> bool {
        [USER, SPACE, TRUNCATE].contains(&self.space)
            || self.space == INDEX && number(&self.row[1]) == Some(0)
    }
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The target's, after the steps.
    pub schema: Schema,
    /// What is left out, and why.
    pub unsupported: Vec<String>,
    clashes: Vec<String>,
}

type ByKey<'a> = HashMap<(u32, Vec<u8>), &'a Value>;

fn by_key(rows: &[(u32, Value)]) -> ByKey<'_> {
    rows.iter().map(|(space, row)| ((*space, encode(&key_of(*space, row))), row)).collect()
}

/// The schema after a new row.
pub fn rehearse(schema: &Schema, space: u32, row: &Value) -> roundhouse_formats::Result<Schema> {
    if is_sql_space(space) {
        refuse!(UNSUPPORTED, "Roundhouse does not support SQL's triggers and constraints");
    }
    Ok(schema.apply(ADMIN, space, None, Some(&encode(row)))?.0)
}

impl Plan {
    pub fn new(
        mut source: Vec<(u32, Value)>,
        target: &[(u32, Value)],
        filter: &mut Filter,
    ) -> Result<Self> {
        let mut plan = Self { schema: schema_of(target)?, ..Self::default() };
        let (held, builtin) = (by_key(target), Schema::builtin_rows());
        let is_default = |space: u32, row: &Value| builtin.contains(&(space, encode(row)));
        let defaults = target.iter().filter(|(space, row)| *space == PRIV && is_default(PRIV, row));
        let revocations = revocations(&by_key(&source), defaults.map(|(_, grant)| grant));

        let order = |space: u32| COPIED_SPACES.iter().position(|copied| *copied == space);
        source.sort_by_key(|(space, _)| order(*space).unwrap_or(usize::MAX));
        for (space, row) in source {
            let Some(row) = filter.translate(space, row) else { continue };
            match held.get(&(space, encode(&key_of(space, &row)))) {
                None => plan.add(Step { kind: kind::INSERT, space, row }, filter),
                Some(&old) if [SCHEMA, PRIV].contains(&space) && *old == row => {}
                Some(&old) if space == SCHEMA && row[0].as_str() == Some("max_id") => {
                    if row[1].as_u64() > old[1].as_u64() {
                        plan.add(Step { kind: kind::REPLACE, space, row }, filter);
                    }
                }
                Some(&old) if is_default(space, old) => {
                    plan.add(Step { kind: kind::REPLACE, space, row }, filter)
                }
                Some(&old) => {
                    let [new, old] = [&row, old].map(|row| describe(space, row, &plan.schema));
                    plan.clashes.push(format!("{new}: its id is taken by {old}"));
                    filter.omit(space, &key_of(space, &row));
                }
            }
        }
        plan.steps.extend(revocations);
        plan.check(filter).map(|()| plan)
    }

    fn add(&mut self, step: Step, filter: &mut Filter) {
        match rehearse(&self.schema, step.space, &step.row) {
            Ok(schema) => {
                self.schema = schema;
                self.steps.push(step);
            }
            Err(error) => {
                let clashes = error.code() == Code::TUPLE_FOUND;
                let list = if clashes { &mut self.clashes } else { &mut self.unsupported };
                list.push(format!("{}: {error}", describe(step.space, &step.row, &self.schema)));
                filter.omit(step.space, &key_of(step.space, &step.row));
            }
        }
    }

    fn check(&self, filter: &Filter) -> Result<()> {
        let mut obstacles = String::new();
        if !self.clashes.is_empty() {
            obstacles += "\nThese clash with what the target holds:\n  ";
            obstacles += &self.clashes.join("\n  ");
        }
        if !self.unsupported.is_empty() && !filter.options.skip_unsupported {
            obstacles +=
                "\nThese cannot be copied (see --skip-unsupported and --vinyl-as-memtx):\n  ";
            obstacles += &self.unsupported.join("\n  ");
        }
        ensure!(obstacles.is_empty(), "nothing was imported.{obstacles}");
        Ok(())
    }
}

/// Takes from `guest` and `public` the default grants that the source has taken from them.
fn revocations<'a>(source: &ByKey<'_>, defaults: impl Iterator<Item = &'a Value>) -> Vec<Step> {
    let has = |space: u32, key: Value| source.contains_key(&(space, encode(&key)));
    let revoked = defaults.filter(|grant| {
        let known = grant[2].as_str() != Some("space") || has(SPACE, tuple![grant[3].clone()]);
        matches!(number(&grant[1]), Some(GUEST | PUBLIC))
            && known
            && !has(PRIV, key_of(PRIV, grant))
    });
    revoked.map(|grant| Step { kind: kind::DELETE, space: PRIV, row: grant.clone() }).collect()
}
