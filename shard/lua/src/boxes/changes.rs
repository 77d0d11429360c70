//! Schema changes and sequences. In Lua a change is a list of `{space =, old =, new =}` steps.

use std::ffi::{CStr, c_int};

use roundhouse_formats::msgpack::Token;
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::changes::{self, Step};
use roundhouse_store::{Access, Replacement, SequenceStep};

use super::{id_argument, push_list, push_replacement};
use crate::decode::push_int;
use crate::encode::encode_tuple;
use crate::runtime::{push_procedure, with_access};
use crate::state::Module;
use crate::{Options, Outcome, Stack, value};

pub const MODULE: Module = Module {
    name: c"internal.box.changes",
    source: include_str!("changes.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"apply", apply),
            (c"user", |stack| stack.return_number(with_access(|access| Ok(access.user()))?)),
            (c"claim_space_id", |stack| {
                stack.return_number(with_access(|access| changes::claim_space_id(access))?)
            }),
            (c"truncate", |stack| {
                let space = id_argument(stack, 1)?;
                Ok(with_access(|access| changes::truncate(access, space)).map(|()| 0)?)
            }),
            (c"drop_space", |stack| {
                plan(stack, |data, id| changes::drop_space(data, data.schema().existing_space(id)?))
            }),
            (c"drop_sequence", |stack| {
                plan(stack, |data, id| {
                    changes::drop_sequence(data, data.schema().existing_sequence(id)?)
                })
            }),
            (c"detach_sequence", |stack| {
                plan(stack, |data, id| changes::detach_sequence(data, id))
            }),
            (c"revoke_all", |stack| {
                let kind = stack.text(2).unwrap_or_default();
                plan(stack, |data, id| changes::revoke_all(data, &kind, id))
            }),
            (c"find_procedure", |stack| {
                let name = stack.text(1).unwrap_or_default();
                let (schema, user) = with_access(|access| Ok((access.schema(), access.user())))?;
                schema.check_function(user, &name)?;
                stack.set_top(0);
                push_procedure(stack, schema.function_named(&name), name.as_bytes())?;
                Ok(stack.top())
            }),
            (c"sequence_current", |stack| step_sequence(stack, SequenceStep::Current)),
            (c"sequence_next", |stack| step_sequence(stack, SequenceStep::Next)),
            (c"sequence_reset", |stack| step_sequence(stack, SequenceStep::Reset)),
            (c"sequence_set", |stack| {
                let value = match value::scalar(stack, 2, &Options::DEFAULT) {
                    Some(Token::Negative(value)) => value,
                    Some(Token::Uint(value)) if value <= i64::MAX as u64 => value as i64,
                    _ => refuse!(ILLEGAL_PARAMS, "A sequence's value is a signed 64-bit integer"),
                };
                step_sequence(stack, SequenceStep::Set(value)).map(|_| 0)
            }),
        ]);
    },
};

/// Returns the steps that `make` finds for the id in the first argument.
fn plan(stack: Stack, make: impl FnOnce(&Access, u32) -> Result<Vec<Step>>) -> Outcome {
    let id = id_argument(stack, 1)?;
    push_list(stack, with_access(|access| make(access, id))?, |Step { space, old, new }| {
        push_replacement(stack, Replacement { space, old: old.as_deref(), new: new.as_deref() });
    });
    Ok(1)
}

fn apply(stack: Stack) -> Outcome {
    let row = |name: &CStr| {
        stack.field(2, name, |stack, at| {
            let mut row = Vec::new();
            (!stack.is_nil(at)).then(|| encode_tuple(stack, at, &mut row).map(|()| row)).transpose()
        })
    };
    let mut steps = Vec::new();
    for number in 1..=stack.len(1) {
        stack.set_top(1);
        stack.get_item(1, number as c_int);
        let space = stack.field(2, c"space", id_argument)?;
        steps.push(Step { space, old: row(c"old")?, new: row(c"new")? });
    }
    Ok(with_access(|access| changes::apply(access, &steps)).map(|()| 0)?)
}

fn step_sequence(stack: Stack, step: SequenceStep) -> Outcome {
    let id = id_argument(stack, 1)?;
    let value = with_access(|access| access.step_sequence(id, step))?;
    value.into_iter().for_each(|value| push_int(stack, value));
    Ok(value.is_some().into())
}
