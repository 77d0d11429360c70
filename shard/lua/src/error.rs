//! `box.error` objects. Each is a cdata, as programs expect, with its fields in a table beside it.

use std::cell::Cell;
use std::ffi::{CStr, c_int};

use mlua::ffi;
use roundhouse_formats::error::{CHAIN_MAX, Details};
use roundhouse_formats::{Code, Error};

use crate::Stack;
use crate::cdata::{self, Type};
use crate::state::Module;

pub(crate) const MODULE: Module = Module {
    name: c"internal.error",
    source: include_str!("error.lua"),
    exports: |stack| {
        stack.set_bytes(c"codes", include_str!("error_codes.txt"));
        stack.set_natives(&[(c"set_last", |stack| {
            stack.set_top(1);
            set_last(stack, 1);
            Ok(0)
        })]);
        stack.set_natives(&[(c"last", |stack| {
            stack.push_registered(LAST_ERRORS);
            stack.push_thread();
            stack.raw_get(-2);
            Ok(1)
        })]);
    },
};

const ERRORS: &CStr = c"roundhouse.errors";
const LAST_ERRORS: &CStr = c"roundhouse.last_errors";

thread_local!(static CHANGES: Cell<u64> = const { Cell::new(0) });

/// Pushes an error object, with its causes.
pub fn push(stack: Stack, error: &Error) {
    let details = error.details();
    match &details.cause {
        Some(cause) => push(stack, cause),
        None => stack.push_nil(),
    }
    let cause = stack.top();
    cdata::push_as(stack, Type::Error, 0u8);
    stack.push_registered(ERRORS);
    stack.push_copy(-2);
    stack.push_table(0, 8);
    stack.set_number(c"code", details.code.0);
    stack.set_bytes(c"message", &details.message);
    stack.set_bytes(c"base_type", details.class());
    if let Some(name) = &details.custom_type {
        stack.set_bytes(c"custom_type", name);
    }
    if details.errno != 0 {
        stack.set_number(c"errno", details.errno);
    }
    if let Some((file, line)) = &details.place {
        stack.set_bytes(c"file", file);
        stack.set_number(c"line", *line);
    }
    if !details.payload.is_empty() {
        stack.push_table(0, details.payload.len());
        for (name, value) in &details.payload {
            stack.push_bytes(name);
            stack.push_bytes(value);
            stack.raw_set(-3);
        }
        stack.set_field(-2, c"payload");
    }
    stack.push_copy(cause);
    stack.set_field(-2, c"prev");
    stack.raw_set(-3);
    stack.pop(1);
    stack.replace(cause);
}

/// What any raised value means to a client. One that is not an error object has code 32 and the
/// text that `tostring` gives.
pub fn to_error(stack: Stack, at: c_int) -> Error {
    let (at, top) = (stack.absolute(at), stack.top());
    let mut chain = Vec::new();
    stack.push_registered(ERRORS);
    stack.push_copy(at);
    while chain.len() < CHAIN_MAX {
        stack.raw_get(top + 1);
        if stack.kind(-1) != ffi::LUA_TTABLE {
            break;
        }
        chain.push(read_details(stack, top + 2));
        stack.get_field(-1, c"prev");
        stack.replace(-2);
    }
    let error = Error::from_chain(chain).unwrap_or_else(|| {
        stack.push_registered(c"roundhouse.tostring");
        stack.push_copy(at);
        stack.try_call(1, 1);
        let message = stack.text(-1).unwrap_or_else(|| "an error that has no text".into());
        let class = Some("LuajitError".into());
        Details { code: Code::PROC_LUA, message, class, ..Details::default() }.into()
    });
    stack.set_top(top);
    error
}

fn read_details(stack: Stack, fields: c_int) -> Details {
    let text = |name| stack.field(fields, name, Stack::text);
    let number = |name| stack.field(fields, name, Stack::number).unwrap_or(0.0) as u32;
    let mut details = Details {
        code: Code(number(c"code")),
        message: text(c"message").unwrap_or_default(),
        custom_type: text(c"custom_type"),
        errno: number(c"errno"),
        place: text(c"file").map(|file| (file, number(c"line"))),
        ..Details::default()
    };
    details.set_class(text(c"base_type").unwrap_or_default());
    if stack.get_field(fields, c"payload") == ffi::LUA_TTABLE {
        stack.push_nil();
        while stack.next(-2) {
            details.payload.extend(stack.text(-2).zip(stack.text(-1)));
            stack.pop(1);
        }
    }
    stack.pop(1);
    details
}

/// Makes the value at `at` this Lua thread's `box.error.last()`.
pub fn set_last(stack: Stack, at: c_int) {
    CHANGES.set(CHANGES.get() + 1);
    let at = stack.absolute(at);
    stack.push_registered(LAST_ERRORS);
    stack.push_thread();
    stack.push_copy(at);
    stack.raw_set(-3);
    stack.pop(1);
}

/// Goes up whenever any thread's last error is set.
#[inline]
pub fn last_changes() -> u64 {
    CHANGES.get()
}

pub fn clear_last(stack: Stack) {
    stack.push_registered(LAST_ERRORS);
    stack.push_thread();
    stack.push_nil();
    stack.raw_set(-3);
    stack.pop(1);
}
