//! Transactions and savepoints.

use std::time::Duration;

use roundhouse_formats::Result;
use roundhouse_spaces::data::{Data, Savepoint};
use roundhouse_store::{Access, Replacement};

use super::triggers::call_back;
use super::{push_list, push_replacement};
use crate::runtime::with_access;
use crate::state::Module;
use crate::{Outcome, Stack};

pub const MODULE: Module = Module {
    name: c"internal.box.transactions",
    source: include_str!("transactions.lua"),
    exports: |stack| {
        stack.set_pointer(c"is_open", is_open as *const ());
        stack.set_pointer(c"try_begin", try_begin as *const ());
        stack.set_natives(&[
            (c"begin", |stack| {
                let timeout =
                    stack.number(1).and_then(|time| Duration::try_from_secs_f64(time).ok());
                run(|access| access.begin_with_timeout(timeout))
            }),
            (c"commit", |_| run(Access::commit)),
            (c"rollback", |_| {
                run(|access| {
                    access.rollback();
                    Ok(())
                })
            }),
            (c"position", |stack| {
                let Savepoint { transaction, writes } = with_access(Access::savepoint)?;
                stack.push_number(transaction as f64);
                stack.push_number(writes as f64);
                Ok(2)
            }),
            (c"rollback_to", |stack| {
                let transaction = stack.number_argument(1)? as u64;
                let writes = stack.number_argument(2)? as usize;
                run(|access| access.rollback_to(Savepoint { transaction, writes }))
            }),
            (c"listen", |stack| {
                let id = stack.number_argument(1)?;
                run(|access| {
                    access.when_transaction_is_over(move |kept, writes| finish(id, kept, writes))
                })
            }),
        ]);
    },
};

#[inline]
fn run(work: impl FnOnce(&Access) -> Result<()>) -> Outcome {
    Ok(with_access(work).map(|()| 0)?)
}

extern "C" fn is_open() -> bool {
    with_access(|access| Ok(access.in_transaction())).unwrap_or(false)
}

extern "C" fn try_begin() -> bool {
    with_access(Access::begin).is_ok()
}

/// Runs a transaction's triggers. It is too late for one of them to fail it.
fn finish(transaction: f64, committed: bool, writes: &[Replacement<'_>]) {
    let push = |stack: Stack| {
        stack.push_number(transaction);
        stack.push_bool(committed);
        push_list(stack, writes, |write| push_replacement(stack, *write));
    };
    if let Err(error) = call_back(MODULE.name, c"finish", push) {
        tracing::error!("a transaction's trigger failed: {error}");
    }
}
