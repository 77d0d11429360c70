//! `box.session`: who a fiber works for.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicBool, Ordering};

use mlua::ffi;
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::{Right, ids};

use super::context::Context;
use super::{Runtime, database, keep, push_function, release, runtime};
use crate::state::Module;
use crate::{Options, Outcome, Stack, encode};

static HAS_TRIGGERS: AtomicBool = AtomicBool::new(false);

/// Whether a program has set a session trigger, so that connections and logins must wait for Lua.
pub fn has_session_triggers() -> bool {
    HAS_TRIGGERS.load(Ordering::SeqCst)
}

/// The way from a session back to its connection.
pub trait Link {
    /// Sends a value ahead of a request's reply. It may yield.
    fn push(&self, sync: u64, value: &[u8]) -> Result<()>;
    fn set_user(&self, user: u32);
}

pub struct Session {
    pub id: u64,
    pub user: Cell<u32>,
    /// Whether an error object that is returned travels as one, or as its message.
    pub takes_error_objects: Cell<bool>,
    peer: Option<String>,
    link: Option<Box<dyn Link>>,
    /// Where the registry holds the table that Lua keeps for it.
    state: OnceCell<c_int>,
}

#[derive(Default)]
pub(super) struct Sessions {
    open: RefCell<HashMap<u64, Weak<Session>>>,
    last_id: Cell<u64>,
}

impl Drop for Session {
    fn drop(&mut self) {
        runtime().sessions.open.borrow_mut().remove(&self.id);
        self.state.take().into_iter().for_each(release);
    }
}

impl Runtime {
    pub fn open_session(
        &self,
        user: u32,
        peer: Option<String>,
        link: Option<Box<dyn Link>>,
    ) -> Rc<Session> {
        self.sessions.last_id.update(|id| id + 1);
        let (id, user) = (self.sessions.last_id.get(), user.into());
        let (takes_error_objects, state) = Default::default();
        let session = Rc::new(Session { id, user, takes_error_objects, peer, link, state });
        self.sessions.open.borrow_mut().insert(id, Rc::downgrade(&session));
        session
    }

    /// Runs the triggers of `on_connect`. This and the next two belong inside [`Runtime::enter`].
    pub fn connected(&self) -> Result<()> {
        run_triggers(c"connected", |_| {})
    }

    pub fn tried_login(&self, name: &[u8], succeeded: bool) -> Result<()> {
        run_triggers(c"tried_login", |stack| {
            stack.push_bytes(name);
            stack.push_bool(succeeded);
        })
    }

    pub fn disconnected(&self) -> Result<()> {
        run_triggers(c"disconnected", |_| {})
    }

    /// After this the session does not exist, although its requests may still be running.
    pub fn close_session(&self, session: &Session) {
        self.sessions.open.borrow_mut().remove(&session.id);
    }
}

fn run_triggers(name: &CStr, push_arguments: impl FnOnce(Stack)) -> Result<()> {
    let context = Context::current()?;
    let result = context.protect(|stack| {
        push_function(stack, c"internal.session", name);
        push_arguments(stack);
        stack.call(stack.top() - 1, 0);
        Ok(())
    });
    context.roll_back();
    result
}

pub(super) const MODULE: Module = Module {
    name: c"internal.session",
    source: include_str!("session.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"id", |stack| stack.return_number(own()?.id as f64)),
            (c"uid", |stack| stack.return_number(own()?.user.get())),
            (c"sync", |stack| {
                crate::decode::push_uint(stack, Context::current()?.sync);
                Ok(1)
            }),
            (c"euid", |stack| {
                let access = Context::current()?.access();
                stack.return_number(access.map_or(ids::ADMIN, |access| access.user()))
            }),
            (c"expect_triggers", |_| {
                HAS_TRIGGERS.store(true, Ordering::SeqCst);
                Ok(0)
            }),
            (c"describe", describe),
            (c"state", state),
            (c"find_user", find_user),
            (c"set_user", set_user),
            (c"push", push),
        ])
    },
};

fn own<'a>() -> Result<&'a Rc<Session>> {
    Ok(Context::current()?.session())
}

/// Whether the session with this id, or else the fiber's own, has a connection; and its peer.
/// Nothing if there is no such session.
fn describe(stack: Stack) -> Outcome {
    let found = match stack.number(1) {
        Some(id) => runtime().sessions.open.borrow().get(&(id as u64)).and_then(Weak::upgrade),
        None => Some(own()?.clone()),
    };
    let Some(session) = found else { return Ok(0) };
    stack.push_bool(session.link.is_some());
    session.peer.iter().for_each(|peer| stack.push_bytes(peer));
    Ok(1 + c_int::from(session.peer.is_some()))
}

fn state(stack: Stack) -> Outcome {
    let session = own()?;
    if session.state.get().is_none() {
        stack.push_table(0, 1);
        session.state.set(keep(stack)).unwrap_or_else(release);
    }
    session.state.get().into_iter().for_each(|&at| stack.get_item(ffi::LUA_REGISTRYINDEX, at));
    Ok(1)
}

/// The id and the name of the user with this id or name. With a second argument, it must be one
/// that may have a session.
fn find_user(stack: Stack) -> Outcome {
    let schema = &database()?.core.catalog().schema;
    let (user, given) = match stack.number(1) {
        Some(id) => (schema.user(id as u32), id.to_string()),
        None => {
            let name = String::from_utf8_lossy(stack.bytes_argument(1)?);
            (schema.user_named(&name), name.into())
        }
    };
    let Some(user) = user.filter(|user| !user.is_role) else {
        refuse!(NO_SUCH_USER, "There is no user '{given}'")
    };
    if stack.is_true(2) {
        schema.check_universe(user.id, Right::SESSION)?;
    }
    stack.push_number(user.id.into());
    stack.push_bytes(&user.name);
    Ok(2)
}

/// Sets the fiber's effective user, and with a second argument the session's user too.
fn set_user(stack: Stack) -> Outcome {
    let (user, context) = (stack.number_argument(1)? as u32, Context::current()?);
    context.access()?.set_user(user);
    if stack.is_true(2) {
        context.session().user.set(user);
        context.session().link.iter().for_each(|link| link.set_user(user));
    }
    Ok(0)
}

fn push(stack: Stack) -> Outcome {
    let (context, mut value) = (Context::current()?, Vec::new());
    let session = context.session();
    let Some(link) = &session.link else {
        refuse!(UNSUPPORTED, "A session without a connection does not support push()")
    };
    let error_as_extension = session.takes_error_objects.get();
    encode::encode(stack, 1, &Options { error_as_extension, ..Options::DEFAULT }, &mut value)?;
    link.push(stack.number(2).map_or(context.sync, |sync| sync as u64), &value)?;
    Ok(0)
}
