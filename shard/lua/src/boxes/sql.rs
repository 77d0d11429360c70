//! SQL from Lua. Each function takes a session's id and a statement, as its text or its id.

use std::cell::RefCell;
use std::ffi::c_int;
use std::rc::Rc;

use roundhouse_formats::iproto::key;
use roundhouse_formats::msgpack::Reader;
use roundhouse_sql::{Source, Statements};

use super::id_argument;
use crate::decode::decode;
use crate::encode::{encode_tuple, with_buffer};
use crate::runtime::with_access;
use crate::state::Module;
use crate::tuple::{self, NO_FORMAT};
use crate::{Options, Outcome, Stack};

pub const MODULE: Module = Module {
    name: c"internal.box.sql",
    source: include_str!("sql.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"execute", execute),
            (c"prepare", prepare),
            (c"unprepare", |stack| {
                statements().unprepare(stack.number_argument(1)? as u64, id_argument(stack, 2)?)?;
                Ok(0)
            }),
        ]);
    },
};

thread_local!(static STATEMENTS: RefCell<Rc<Statements>> = RefCell::default());

/// This thread's SQL state, so that Lua and IPROTO know the same prepared statements.
pub fn statements() -> Rc<Statements> {
    STATEMENTS.with_borrow(Rc::clone)
}

/// Starts afresh, for a new Lua state: plans are cached by the version of one store's schema.
pub(crate) fn forget_statements() {
    STATEMENTS.take();
}

fn execute(stack: Stack) -> Outcome {
    let session = stack.number_argument(1)? as u64;
    let source = match stack.bytes(2) {
        Some(text) => Source::Text(text),
        None => Source::Prepared(id_argument(stack, 2)?),
    };
    with_buffer(|binds| {
        encode_tuple(stack, 3, binds)?;
        with_buffer(|body| {
            with_access(|access| statements().execute(access, session, source, binds, body))?;
            return_body(stack, body)
        })
    })
}

fn prepare(stack: Stack) -> Outcome {
    let (session, text) = (stack.number_argument(1)? as u64, stack.bytes_argument(2)?);
    with_buffer(|body| {
        with_access(|access| statements().prepare(access, session, text, body))?;
        return_body(stack, body)
    })
}

/// Returns the body of a reply as a table by IPROTO's keys, with its rows as tuples.
fn return_body(stack: Stack, body: &[u8]) -> Outcome {
    let mut reader = Reader::new(body);
    let pairs = reader.map()?;
    stack.push_table(0, pairs as usize);
    for _ in 0..pairs {
        let name = reader.uint()?;
        if name == key::DATA {
            let rows = reader.array()?;
            stack.push_table(rows as usize, 0);
            for number in 1..=rows {
                tuple::push(stack, reader.value()?, NO_FORMAT);
                stack.set_item(-2, number as c_int);
            }
        } else {
            decode(stack, &mut reader, &Options::DEFAULT)?;
        }
        stack.set_item(-2, name as c_int);
    }
    Ok(1)
}
