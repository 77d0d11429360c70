//! Making rebuilt spaces and their schema agree, so that a server accepts them.

use std::collections::BTreeMap;
use std::sync::Arc;

use roundhouse_formats::Result;
use roundhouse_formats::definition::{SpaceDef, is_system_space};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::encode;
use roundhouse_formats::tuple;
use roundhouse_spaces::schema::{Schema, ids, rows};
use roundhouse_spaces::{Journal, Space, Stream, Write};

use super::remains::Rebuilt;

struct Unlogged;

impl Journal for Unlogged {
    fn committed(&self) -> u64 {
        0
    }

    fn record(&mut self, _: &mut Stream, _: Write<'_>) -> Result<u64> {
        Ok(0)
    }
}

fn write(space: &mut Space, kind: u64, tuple: &[u8]) -> Result<()> {
    let request = SpaceRequest { tuple, ..SpaceRequest::default() };
    space.write(kind, &request, &mut Unlogged, &mut Vec::new()).map(drop)
}

impl Rebuilt {
    /// Takes on `def`, and sets aside the tuples that `judge`, its format or its indexes refuse.
    pub fn fit(&mut self, def: &Arc<SpaceDef>, judge: impl Fn(&[u8]) -> Result<()>) {
        let mut fitted = Space::new(def.clone(), self.report.identity, self.limits.clone());
        fitted.stream = self.space.stream.clone();
        for tuple in self.space.all() {
            if let Err(error) = judge(tuple).and_then(|()| write(&mut fitted, kind::INSERT, tuple))
            {
                self.report.set_aside(tuple, &error);
            }
        }
        self.space = fitted;
    }
}

/// Returns the schema of the rows that are left. `spaces` are by id, and hold every system space.
/// `rows_may_be_lost` tells a space that lost its definition from one that was dropped long ago.
pub(super) fn mend_schema(
    spaces: &mut BTreeMap<u32, Rebuilt>,
    rows_may_be_lost: bool,
    notes: &mut Vec<String>,
) -> Schema {
    for def in Schema::builtin().spaces() {
        spaces.get_mut(&def.id).into_iter().for_each(|system| system.fit(def, |_| Ok(())));
    }
    restore_builtin_rows(spaces, notes);
    if rows_may_be_lost {
        restore_definitions(spaces, notes);
    }
    loop {
        let system = spaces.iter().filter(|(id, _)| is_system_space(**id));
        let stored = system.flat_map(|(&id, found)| found.space.all().map(move |row| (id, row)));
        let mut refused = BTreeMap::<u32, BTreeMap<_, _>>::new();
        let schema = Schema::from_rows_or(stored, |id, row, error| {
            refused.entry(id).or_default().insert(row.to_vec(), error);
            Ok(())
        });
        if refused.is_empty() {
            return schema.expect("no row was refused");
        }
        for (id, rows) in refused {
            let system = spaces.get_mut(&id).expect("the rows came from it");
            system
                .fit(&system.space.def().clone(), |row| rows.get(row).cloned().map_or(Ok(()), Err));
        }
    }
}

/// Only where changes are lost, since a user may have deleted such a row on purpose.
fn restore_builtin_rows(spaces: &mut BTreeMap<u32, Rebuilt>, notes: &mut Vec<String>) {
    let mut restored = BTreeMap::<String, usize>::new();
    for (id, row) in Schema::builtin_rows() {
        let Rebuilt { space, report, .. } = spaces.get_mut(&id).expect("it is a system space");
        let incomplete = report.is_lossy() || space.stream.number == 0;
        if [ids::SPACE, ids::INDEX].contains(&id) {
            // No request can change the system spaces' own definitions.
            let _ = write(space, kind::REPLACE, &row);
        } else if incomplete && write(space, kind::INSERT, &row).is_ok() {
            *restored.entry(space.def().name.clone()).or_default() += 1;
        }
    }
    notes.extend(restored.iter().map(|(name, count)| {
        format!("{count} built-in rows of {name} are back as in a new store, with no passwords")
    }));
}

/// Snapshots and logs name each space's id and primary key, which is enough to serve it.
fn restore_definitions(spaces: &mut BTreeMap<u32, Rebuilt>, notes: &mut Vec<String>) {
    let held =
        spaces.iter().filter(|(id, found)| !is_system_space(**id) && found.space.count() > 0);
    let defs: Vec<_> = held.map(|(_, found)| SpaceDef::clone(found.space.def())).collect();
    for def in defs {
        let def = SpaceDef { name: format!("salvaged_{}", def.id), owner: ids::ADMIN, ..def };
        let mut restore = |id, key, row: Vec<u8>| {
            let system = &mut spaces.get_mut(&id).expect("it is a system space").space;
            system.get(0, &encode(&key)).is_ok_and(|found| found.is_none())
                && write(system, kind::INSERT, &row).is_ok()
        };
        if restore(ids::SPACE, tuple![def.id], rows::space(&def)) {
            notes.push(format!(
                "space {} lost its name and format, and is now {}",
                def.id, def.name
            ));
        }
        if restore(ids::INDEX, tuple![def.id, 0], rows::index(def.id, &def.indexes[0])) {
            notes.push(format!("the primary index of space {} was defined anew", def.id));
        }
    }
}
