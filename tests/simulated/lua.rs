//! Lua on a simulated first core, without a process around it.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::Rc;

use futures::channel::oneshot;
use roundhouse_cores::Fibers;
use roundhouse_formats::config::Address;
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::{Result, tuple};
use roundhouse_lua::runtime::{Host, Runtime, StoreOptions};
use roundhouse_server::Shard;
use roundhouse_store::{Core, Database};

/// Its store is opened by the test, and it has no sockets.
#[derive(Default)]
struct Bare(OnceCell<Rc<Database>>);

impl Host for Bare {
    fn open(self: Rc<Self>, _: StoreOptions) -> Rc<Database> {
        self.0.get().unwrap().clone()
    }

    fn listen(&self, _: &[Address]) -> Result<Vec<Address>> {
        Ok(Vec::new())
    }

    fn log_to(&self, file: PathBuf) -> Result<()> {
        panic!("Lua asked to log to {}", file.display())
    }

    fn set_log_level(&self, _: u8) {}

    fn describe(&self) -> Value {
        map([("instance", "simulated".into()), ("connections", 0.into()), ("requests", map([]))])
    }

    fn exit(&self, status: i32) {
        panic!("Lua asked to exit with {status}")
    }
}

fn map<const N: usize>(pairs: [(&str, Value); N]) -> Value {
    Value::Map(pairs.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

pub fn first_shard(core: Rc<Core>) -> (Shard, &'static Runtime) {
    let (fibers, host) = (Fibers::new(core.io.clone()), Rc::new(Bare::default()));
    let lua = Runtime::new(fibers.clone(), host.clone()).unwrap();
    let (shard, database) = Shard::with_lua(core, fibers, lua);
    host.0.get_or_init(|| database);
    (shard, lua)
}

/// Runs `box.cfg`, once the store has recovered.
pub async fn configure(lua: &Runtime) {
    // The limits go by real time and are kept per process, so they are off.
    let defaults = map([
        ("memtx_dir", "/data".into()),
        ("memtx_memory", (1 << 30).into()),
        ("memtx_max_tuple_size", (1 << 20).into()),
        ("wal_mode", "fsync".into()),
        ("checkpoint_interval", 0.into()),
        ("lua_time_limit", 0.into()),
        ("lua_memory", 0.into()),
    ]);
    let steps = tuple![tuple!["open"]];
    let program = map([
        ("defaults", defaults),
        ("fixed", tuple![]),
        ("steps", steps),
        ("arguments", tuple![]),
        ("script_at", 0.into()),
    ]);
    let (done, finished) = oneshot::channel();
    lua.run_program(program, |result| drop(done.send(result)));
    finished.await.unwrap().unwrap();
}
