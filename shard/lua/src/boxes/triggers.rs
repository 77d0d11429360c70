//! Calls a space's Lua triggers, whoever writes to it.

use std::ffi::CStr;
use std::rc::Rc;

use roundhouse_formats::Result;
use roundhouse_store::{Access, Replacement, Triggers};

use super::{id_argument, push_optional};
use crate::runtime::{current_state, push_function, with_access};
use crate::state::Module;
use crate::{Stack, error, tuple};

pub const MODULE: Module = Module {
    name: c"internal.box.triggers",
    source: include_str!("triggers.lua"),
    exports: |stack| {
        stack.set_natives(&[(c"set_wanted", |stack| {
            let space = id_argument(stack, 1)?;
            let triggers = stack.is_true(2).then(|| Rc::new(InLua) as _);
            Ok(with_access(|access| access.set_triggers(space, triggers)).map(|()| 0)?)
        })]);
    },
};

/// Calls a module's function on the running fiber's thread, with the arguments that `push` adds,
/// and returns the tuple that it returns, if any.
pub fn call_back(module: &CStr, name: &CStr, push: impl FnOnce(Stack)) -> Result<Option<Vec<u8>>> {
    // SAFETY: the thread lasts as long as its fiber, and the call is protected.
    let stack = unsafe { Stack::new(current_state()) };
    let top = stack.top();
    stack.reserve(16)?;
    push_function(stack, module, name);
    push(stack);
    let result = match stack.try_call(stack.top() - top - 1, 1) {
        true => Ok(tuple::bytes(stack, -1).map(<[u8]>::to_vec)),
        false => Err(error::to_error(stack, -1)),
    };
    stack.set_top(top);
    result
}

struct InLua;

fn fire(name: &CStr, request_kind: u64, change: Replacement<'_>) -> Result<Option<Vec<u8>>> {
    call_back(MODULE.name, name, |stack| {
        stack.push_number(change.space.into());
        stack.push_number(request_kind as f64);
        push_optional(stack, change.old, change.space);
        push_optional(stack, change.new, change.space);
    })
}

impl Triggers for InLua {
    fn before_replace(
        &self,
        _: &Rc<Access>,
        request_kind: u64,
        change: Replacement<'_>,
    ) -> Result<Option<Vec<u8>>> {
        fire(c"before_replace", request_kind, change)
    }

    fn on_replace(&self, _: &Rc<Access>, request_kind: u64, change: Replacement<'_>) -> Result<()> {
        fire(c"on_replace", request_kind, change).map(drop)
    }
}
