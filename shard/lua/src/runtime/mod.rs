//! Lua on the first core's fibers: programs, calls, sessions, and the limits on them.
//!
//! A process has one [`Runtime`], which lasts as long as it does. Lua code runs only in fibers,
//! each on a Lua thread from a pool, so the state's main thread is never in the middle of a call.

mod call;
mod configure;
mod context;
mod events;
mod fiber;
mod limits;
mod session;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::rc::Rc;

use mlua::Lua;
use mlua::ffi::{self, lua_State};
use roundhouse_cores::{Fiber, Fibers};
use roundhouse_formats::msgpack::{self, Reader, Value};
use roundhouse_formats::{Code, Result};
use roundhouse_store::{Access, Database};

pub(crate) use self::call::push_procedure;
pub use self::configure::{Host, StoreOptions};
use self::context::{Context, Thread};
pub use self::events::{Events, Watcher};
pub use self::session::{Link, Session, has_session_triggers};
use crate::state::{self, Module};
use crate::{Options, Outcome, Stack, decode};

const MODULES: &[Module] = &[
    Module::in_lua(c"internal.call", include_str!("call.lua")),
    Module::in_lua(c"internal.cfg_options", include_str!("cfg_options.lua")),
    Module::in_lua(c"internal.channel", include_str!("channel.lua")),
    Module::in_lua(c"internal.edit_triggers", include_str!("edit_triggers.lua")),
    Module::in_lua(c"internal.program", include_str!("program.lua")),
    Module::in_lua(c"internal.trigger_list", include_str!("trigger_list.lua")),
    Module::in_lua(c"fiber", "return require('internal.fiber').public"),
    configure::CFG,
    configure::INFO,
    events::MODULE,
    fiber::MODULE,
    session::MODULE,
];

thread_local!(static RUNTIME: Cell<Option<&'static Runtime>> = const { Cell::new(None) });

pub struct Runtime {
    _lua: Lua,
    main: Stack,
    fibers: Rc<Fibers>,
    host: Rc<dyn Host>,
    /// Set once the store has recovered.
    database: OnceCell<Rc<Database>>,
    /// The version that `box.space` shows.
    schema_version: Cell<u32>,
    pub events: Events,
    /// Where the registry holds the function that protected calls go through.
    trampoline: c_int,
    spare_threads: RefCell<Vec<Thread>>,
    /// The fibers that Lua has objects for.
    known_fibers: RefCell<HashMap<u64, Rc<Fiber>>>,
    sessions: session::Sessions,
}

impl Runtime {
    /// Makes the calling thread the one that runs Lua.
    pub fn new(fibers: Rc<Fibers>, host: Rc<dyn Host>) -> mlua::Result<&'static Self> {
        let lua = state::new()?;
        crate::boxes::forget_statements();
        MODULES.iter().try_for_each(|module| state::register(&lua, module))?;
        let mut main = std::ptr::null_mut();
        // SAFETY: the state is never closed, and only calls that cannot raise are made on this
        // thread of it.
        let main = unsafe {
            lua.exec_raw::<()>((), |state| main = state)?;
            Stack::new(main)
        };
        limits::start(main, fibers.switches())?;
        main.push_native(context::trampoline);
        let runtime = Box::leak(Box::new(Self {
            _lua: lua,
            main,
            fibers,
            host,
            database: OnceCell::new(),
            schema_version: Cell::new(0),
            events: Events::default(),
            trampoline: keep(main),
            spare_threads: RefCell::default(),
            known_fibers: RefCell::default(),
            sessions: session::Sessions::default(),
        }));
        RUNTIME.set(Some(runtime));
        Ok(runtime)
    }

    /// Queues the main fiber. `program` is described in `program.lua`.
    pub fn run_program(&self, program: Value, done: impl FnOnce(Result<()>) + 'static) {
        let run = move |stack| {
            Context::current()?.is_limited.set(false);
            push_function(stack, c"internal.program", c"run");
            push_value(stack, &program)?;
            stack.call(1, 0);
            Ok(())
        };
        self.spawn(run, done);
    }

    /// Queues the triggers of `box.ctl.on_shutdown`.
    pub fn shut_down(&self, done: impl FnOnce(Result<()>) + 'static) {
        let run = |stack| {
            push_function(stack, c"internal.info", c"shut_down");
            stack.call(0, 0);
            Ok(())
        };
        self.spawn(run, done);
    }

    /// Queues telling watchers that the server has begun or ceased to lead.
    pub fn publish_role(&self) {
        let run = |stack| {
            push_function(stack, c"internal.info", c"publish");
            stack.call(0, 0);
            Ok(())
        };
        self.spawn(run, drop);
    }

    /// Queues a fiber that runs `work`, and then `done` with how that went.
    fn spawn(
        &self,
        work: impl FnOnce(Stack) -> Outcome<()> + 'static,
        done: impl FnOnce(Result<()>) + 'static,
    ) {
        let done = Rc::new(Cell::new(Some(done)));
        let finish = move |result| done.take().into_iter().zip([result]).for_each(|(f, r)| f(r));
        let finish_inside = finish.clone();
        let body = move || finish_inside(Context::default().run(|context| context.protect(work)));
        match self.fibers.create(body) {
            Ok(fiber) => self.fibers.wake(&fiber),
            Err(cause) => finish(Err(no_fiber(&cause))),
        }
    }

    /// Brings `box.space` up to date.
    #[inline]
    fn refresh(&self, stack: Stack) {
        let Some(database) = self.database.get() else { return };
        let version = database.core.schema_version();
        if self.schema_version.replace(version) != version {
            push_function(stack, c"internal.box", c"refresh");
            stack.call(0, 0);
        }
    }
}

pub fn no_fiber(cause: &std::io::Error) -> roundhouse_formats::Error {
    Code::MEMORY_ISSUE.because(format!("Failed to make a fiber: {cause}"))
}

#[inline]
fn runtime() -> &'static Runtime {
    RUNTIME.get().expect("the modules that need a runtime are registered by it")
}

fn database() -> Result<&'static Rc<Database>> {
    let missing = || Code::PROC_LUA.because("Please call box.cfg{} first");
    RUNTIME.get().and_then(|runtime| runtime.database.get()).ok_or_else(missing)
}

pub fn fibers() -> Rc<Fibers> {
    runtime().fibers.clone()
}

/// The running fiber's way to the data. It is an error before `box.cfg`.
pub fn access() -> Result<Rc<Access>> {
    Context::current()?.access().cloned()
}

/// As [`access`], for hot paths.
#[inline]
pub fn with_access<T>(work: impl FnOnce(&Access) -> Result<T>) -> Result<T> {
    work(Context::current()?.access()?)
}

/// The running fiber's Lua thread, for calling triggers.
pub fn current_state() -> *mut lua_State {
    Context::current().expect("triggers run in fibers").stack().raw()
}

/// Pops a value into the registry, and returns its place there.
fn keep(stack: Stack) -> c_int {
    // SAFETY: there is a value on top.
    unsafe { ffi::luaL_ref(stack.raw(), ffi::LUA_REGISTRYINDEX) }
}

fn release(place: c_int) {
    // SAFETY: `keep` gave the place, and nothing runs on the main thread.
    unsafe { ffi::luaL_unref(runtime().main.raw(), ffi::LUA_REGISTRYINDEX, place) }
}

/// Pushes a function of a built-in module.
pub(crate) fn push_function(stack: Stack, module: &CStr, name: &CStr) {
    stack.push_registered(c"_LOADED");
    if stack.get_field(-1, module) == ffi::LUA_TNIL {
        stack.pop(1);
        stack.get_field(ffi::LUA_GLOBALSINDEX, c"require");
        stack.push_bytes(module.to_bytes());
        stack.call(1, 1);
    }
    stack.get_field(-1, name);
    stack.replace(-3);
    stack.pop(1);
}

fn push_value(stack: Stack, value: &Value) -> Outcome<()> {
    decode::decode(stack, &mut Reader::new(&msgpack::encode(value)), &Options::DEFAULT)
}
