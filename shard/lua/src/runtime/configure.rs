//! What `box.cfg`, `box.info` and their kin ask of the process around them.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use roundhouse_formats::Result;
use roundhouse_formats::config::{Address, WalMode};
use roundhouse_formats::msgpack::Value;
use roundhouse_store::Database;

use super::context::Context;
use super::{database, limits, push_value, runtime};
use crate::state::Module;
use crate::{Outcome, Stack};

/// The settings that a store is opened with.
pub struct StoreOptions {
    pub data: PathBuf,
    pub listen: Vec<Address>,
    pub memory_bytes: usize,
    pub tuple_bytes_max: usize,
    pub wal_mode: WalMode,
}

/// The process that Lua runs in. Its methods are called in fibers, and may yield.
pub trait Host {
    /// Returns once the store has recovered. A failure ends the process.
    fn open(self: Rc<Self>, options: StoreOptions) -> Rc<Database>;
    /// Listens on these addresses and no others, and returns them with the ports that they got.
    fn listen(&self, addresses: &[Address]) -> Result<Vec<Address>>;
    /// Appends the log to a file from now on.
    fn log_to(&self, file: PathBuf) -> Result<()>;
    /// Takes a level as Tarantool numbers them.
    fn set_log_level(&self, level: u8);
    /// A map of `instance`, `connections` and `requests`.
    fn describe(&self) -> Value;
    /// Whether its replica set, if it is in one, lets it write.
    fn is_leader(&self) -> bool {
        true
    }
    /// Gives a member of a replica set a moment to find its role.
    fn learn_role(&self) {}
    /// A map of what `roundhouse status` says about the replica set, which is empty without one.
    fn describe_replication(&self) -> Value {
        Value::Map(Vec::new())
    }
    /// Begins to end the process.
    fn exit(&self, status: i32);
}

pub(super) const CFG: Module = Module {
    name: c"internal.cfg",
    source: include_str!("cfg.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"open", open),
            (c"listen", |stack| {
                let bound = runtime().host.listen(&addresses(stack, 1)?)?;
                push_value(stack, &bound.iter().map(ToString::to_string).collect())?;
                Ok(1)
            }),
            (c"learn_role", |_| {
                runtime().host.learn_role();
                Ok(0)
            }),
            (c"check_addresses", |stack| addresses(stack, 1).map(|_| 0)),
            (c"log_to", |stack| Ok(runtime().host.log_to(path(stack, 1)?).map(|()| 0)?)),
            (c"set_log_level", |stack| {
                runtime().host.set_log_level(stack.number_argument(1)? as u8);
                Ok(0)
            }),
            (c"set_limits", |stack| {
                limits::set(seconds(stack, 1)?, stack.number_argument(2)? as usize);
                Ok(0)
            }),
            (c"set_read_only", |stack| {
                let read_only = stack.is_true(1);
                database()?.run(async move |core| core.set_read_only(read_only).await);
                Ok(0)
            }),
            (c"set_memory", |stack| {
                database()?.core.shared.memory().set_limit(stack.number_argument(1)? as usize);
                Ok(0)
            }),
            (c"set_snapshot_interval", |stack| {
                let interval = Some(seconds(stack, 1)?).filter(|interval| !interval.is_zero());
                database()?.core.set_snapshot_interval(interval);
                Ok(0)
            }),
            (c"set_transaction_timeout", |stack| {
                database()?.transaction_timeout.set(seconds(stack, 1)?);
                Ok(0)
            }),
        ])
    },
};

pub(super) const INFO: Module = Module {
    name: c"internal.info",
    source: include_str!("info.lua"),
    exports: |stack| {
        stack.set_number(c"pid", std::process::id());
        stack.set_natives(&[
            (c"describe", |stack| push_value(stack, &runtime().host.describe()).map(|()| 1)),
            (c"is_leader", |stack| {
                push_value(stack, &runtime().host.is_leader().into()).map(|()| 1)
            }),
            (c"replication", |stack| {
                push_value(stack, &runtime().host.describe_replication()).map(|()| 1)
            }),
            (c"schema_version", |stack| stack.return_number(database()?.core.schema_version())),
            (c"memory", |stack| {
                let memory = database()?.core.shared.memory();
                stack.push_number(memory.used() as f64);
                stack.push_number(memory.limit() as f64);
                Ok(2)
            }),
            (c"snapshot", |stack| {
                database()?.snapshot()?;
                stack.return_bytes("ok")
            }),
            (c"exit", |stack| {
                Context::current()?.roll_back();
                runtime().host.exit(stack.number_argument(1)? as i32);
                loop {
                    runtime().fibers.suspend(None);
                }
            }),
        ])
    },
};

fn open(stack: Stack) -> Outcome {
    let size = |name: &CStr| stack.field(1, name, Stack::number_argument).map(|size| size as usize);
    let options = StoreOptions {
        data: path(stack, 2)?,
        listen: addresses(stack, 3)?,
        memory_bytes: size(c"memtx_memory")?,
        tuple_bytes_max: size(c"memtx_max_tuple_size")?,
        wal_mode: stack.field(1, c"wal_mode", Stack::text).unwrap_or_default().parse()?,
    };
    let database = runtime().host.clone().open(options);
    runtime().schema_version.set(database.core.schema_version());
    runtime().database.get_or_init(|| database);
    Ok(0)
}

fn path(stack: Stack, at: i32) -> Outcome<PathBuf> {
    Ok(OsStr::from_bytes(stack.bytes_argument(at)?).into())
}

/// A time longer than any process lives is cut down, so that it can be added to a clock.
fn seconds(stack: Stack, at: i32) -> Outcome<Duration> {
    Ok(Duration::from_secs_f64(stack.number_argument(at)?.max(0.0).min(u32::MAX.into())))
}

fn addresses(stack: Stack, list: i32) -> Outcome<Vec<Address>> {
    let read = |item| {
        stack.get_item(list, item as i32);
        let text = stack.text(-1).unwrap_or_default();
        stack.pop(1);
        Ok(text.parse::<Address>()?)
    };
    (1..=stack.len(list)).map(read).collect()
}
