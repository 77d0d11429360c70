//! Lua on the first core's fibers.

use std::cell::OnceCell;
use std::rc::Rc;

use mlua::ffi::lua_State;
use roundhouse_cores::Fibers;
use roundhouse_formats::{Result, refuse};
use roundhouse_store::{Access, Database};

struct Context {
    fibers: Rc<Fibers>,
    database: Option<Rc<Database>>,
    access: OnceCell<Rc<Access>>,
    thread: *mut lua_State,
    user: u32,
}

fn context<'a>() -> &'a Context {
    // SAFETY: a fiber's pointer is null, or to a context that outlives its Lua code.
    unsafe { Fibers::local().cast::<Context>().as_ref() }.expect("Lua runs in a fiber")
}

fn own_access<'a>() -> Result<&'a Rc<Access>> {
    let context = context();
    let Some(database) = &context.database else { refuse!(PROC_LUA, "Call box.cfg{{}} first") };
    Ok(context.access.get_or_init(|| database.access(context.user, false)))
}

pub fn fibers() -> Rc<Fibers> {
    context().fibers.clone()
}

/// The running fiber's way to the data. It is an error before `box.cfg`.
pub fn access() -> Result<Rc<Access>> {
    own_access().cloned()
}

/// As [`access`], for hot paths.
#[inline]
pub fn with_access<T>(work: impl FnOnce(&Access) -> Result<T>) -> Result<T> {
    work(own_access()?)
}

/// The running fiber's Lua thread, for calling triggers.
pub fn current_state() -> *mut lua_State {
    context().thread
}
