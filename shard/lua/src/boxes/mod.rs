//! The `box` data API: spaces, indexes, the schema, transactions and SQL. Each Lua file is a shim
//! over the running fiber's [`Access`](roundhouse_store::Access).

mod catalog;
mod changes;
mod compiled;
mod data;
mod sql;
mod transactions;
mod triggers;

use std::ffi::c_int;

use roundhouse_store::Replacement;
pub(crate) use sql::forget_statements;
pub use sql::statements;

use crate::state::Module;
use crate::{Outcome, Stack, tuple};

pub(crate) const ALL: &[Module] = &[
    Module::in_lua(c"internal.box", include_str!("install.lua")),
    Module::in_lua(c"internal.box.check", include_str!("check.lua")),
    Module::in_lua(c"internal.box.functions", include_str!("functions.lua")),
    Module::in_lua(c"internal.box.indexes", include_str!("indexes.lua")),
    Module::in_lua(c"internal.box.sequences", include_str!("sequences.lua")),
    Module::in_lua(c"internal.box.spaces", include_str!("spaces.lua")),
    Module::in_lua(c"internal.box.users", include_str!("users.lua")),
    catalog::MODULE,
    changes::MODULE,
    data::MODULE,
    sql::MODULE,
    transactions::MODULE,
    triggers::MODULE,
];

fn id_argument(stack: Stack, at: c_int) -> Outcome<u32> {
    stack.number_argument(at).map(|id| id as u32)
}

/// A space's tuples have its id as their format.
#[inline]
fn push_optional(stack: Stack, bytes: Option<&[u8]>, space: u32) {
    match bytes {
        Some(bytes) => tuple::push(stack, bytes, space),
        None => stack.push_nil(),
    }
}

/// Pushes an array of what `push` makes of each item.
fn push_list<T>(stack: Stack, items: impl IntoIterator<Item = T>, mut push: impl FnMut(T)) {
    stack.push_table(0, 0);
    for (number, item) in (1..).zip(items) {
        push(item);
        stack.set_item(-2, number);
    }
}

/// Pushes `{space =, old =, new =}`.
fn push_replacement(stack: Stack, Replacement { space, old, new }: Replacement<'_>) {
    stack.push_table(0, 3);
    stack.set_number(c"space", space);
    for (name, tuple) in [(c"old", old), (c"new", new)] {
        push_optional(stack, tuple, space);
        stack.set_field(-2, name);
    }
}
