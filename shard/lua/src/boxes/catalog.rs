//! Tells Lua how the schema has changed since it last asked.

use std::cell::RefCell;
use std::sync::Arc;

use roundhouse_formats::definition::SpaceDef;
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::{Schema, rows};

use super::push_list;
use crate::runtime::{push_function, with_access};
use crate::state::Module;
use crate::tuple::{self, NO_FORMAT};
use crate::{Outcome, Stack};

pub const MODULE: Module = Module {
    name: c"internal.box.catalog",
    source: include_str!("catalog.lua"),
    exports: |stack| {
        KNOWN.take();
        stack.set_pointer(c"version", version as *const ());
        stack.set_natives(&[(c"news", news)]);
    },
};

thread_local!(static KNOWN: RefCell<Schema> = RefCell::default());

extern "C" fn version() -> i32 {
    with_access(|access| Ok(access.schema_version())).unwrap_or(0) as i32
}

/// Brings `box.space` and the like up to date.
pub fn refresh(stack: Stack) {
    push_function(stack, MODULE.name, c"refresh");
    stack.call(0, 0);
}

/// Returns the ids of the spaces that are gone, the spaces that are new or changed, and the rows of
/// all sequences and of all functions.
fn news(stack: Stack) -> Outcome {
    let schema = with_access(|access| Ok(access.schema()))?;
    let known = KNOWN.with_borrow(Schema::clone);
    let gone = known.spaces().filter(|old| schema.space(old.id).is_none());
    push_list(stack, gone, |old| {
        tuple::set_format(stack, old.id, &[]);
        stack.push_number(old.id.into());
    });
    let is_new =
        |new: &&Arc<SpaceDef>| !known.space(new.id).is_some_and(|old| Arc::ptr_eq(old, new));
    push_list(stack, schema.spaces().filter(is_new), |space| push_space(stack, space));
    let push_row = |row: Vec<u8>| tuple::push(stack, &row, NO_FORMAT);
    push_list(stack, schema.sequences().map(rows::sequence), push_row);
    push_list(stack, schema.functions().map(rows::function), push_row);
    KNOWN.set(schema);
    Ok(4)
}

/// Pushes the fields of a space's object, with a list of those of its indexes.
fn push_space(stack: Stack, space: &SpaceDef) {
    let set_flag = |name, value| {
        stack.push_bool(value);
        stack.set_field(-2, name);
    };
    tuple::set_format(stack, space.id, &space.fields);
    stack.push_table(0, 8);
    stack.set_number(c"id", space.id);
    stack.set_bytes(c"name", &space.name);
    stack.set_bytes(c"engine", rows::engine(space.id));
    stack.set_number(c"field_count", space.field_count);
    set_flag(c"temporary", space.temporary);
    set_flag(c"evict", space.evicts);
    if let Some(field) = space.expires {
        stack.set_bytes(c"expires", &space.fields[field as usize].name);
    }
    set_flag(c"enabled", !space.indexes.is_empty());
    push_list(stack, &space.indexes, |index| {
        stack.push_table(0, 8);
        stack.set_number(c"id", index.id);
        stack.set_number(c"space_id", space.id);
        stack.set_bytes(c"name", &index.name);
        stack.set_bytes(c"type", format!("{:?}", index.kind).to_uppercase());
        set_flag(c"unique", index.unique);
        if let Some(auto) = space.auto_increment.filter(|_| index.id == 0) {
            stack.set_number(c"sequence_id", auto.sequence);
            stack.set_number(c"sequence_fieldno", auto.field + 1);
        }
        push_list(stack, &index.parts, |part| {
            stack.push_table(0, 3);
            stack.set_number(c"fieldno", part.field + 1);
            stack.set_bytes(c"type", part.kind.name());
            set_flag(c"is_nullable", part.nullable);
        });
        stack.set_field(-2, c"parts");
    });
    stack.set_field(-2, c"indexes");
}
