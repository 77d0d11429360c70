//! What Lua knows about the fiber that it runs in.

use std::cell::{Cell, OnceCell};
use std::ffi::c_int;
use std::rc::Rc;

use mlua::ffi;
use roundhouse_cores::Fibers;
use roundhouse_formats::{Code, Result};
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::ids;
use roundhouse_store::Access;

use super::limits::{self, Excess};
use super::{Runtime, Session, database, fiber, keep, release, runtime};
use crate::{Outcome, Stack, error};

const SPARE_THREADS_MAX: usize = 1024;

type Work<'a> = &'a mut dyn FnMut(Stack);

thread_local!(static WORK: Cell<*mut ()> = const { Cell::new(std::ptr::null_mut()) });

#[derive(Clone, Copy)]
pub(super) struct Thread {
    stack: Stack,
    /// Where the registry keeps it from being collected.
    place: c_int,
}

/// It lives on its fiber's stack. Each part is made when it is first needed.
pub(super) struct Context {
    access: OnceCell<Rc<Access>>,
    session: OnceCell<Rc<Session>>,
    thread: OnceCell<Thread>,
    /// Of the request that is being served.
    pub sync: u64,
    /// Lua has an object for this fiber, and so must hear of its end.
    pub is_known: Cell<bool>,
    /// Whether the time limit applies.
    pub is_limited: Cell<bool>,
    /// The limit that it has broken, until it has unwound.
    pub excess: Cell<Option<Excess>>,
}

impl Default for Context {
    #[inline]
    fn default() -> Self {
        Self {
            access: OnceCell::new(),
            session: OnceCell::new(),
            thread: OnceCell::new(),
            sync: 0,
            is_known: Cell::new(false),
            is_limited: Cell::new(true),
            excess: Cell::new(None),
        }
    }
}

impl Runtime {
    /// Lets Lua run, as part of a session's request, while the current fiber does `work`.
    #[inline]
    pub fn enter<T>(
        &self,
        access: &Rc<Access>,
        session: &Rc<Session>,
        sync: u64,
        work: impl FnOnce() -> T,
    ) -> T {
        let (access, session) = (access.clone().into(), session.clone().into());
        Context { access, session, sync, ..Context::default() }.run(|_| work())
    }
}

impl Context {
    /// The result must not be kept beyond the call from Lua that asked for it.
    #[inline]
    pub fn current<'a>() -> Result<&'a Self> {
        // SAFETY: only `run` sets the pointer, and clears it before the context is dropped.
        let context = unsafe { Fibers::local().cast::<Self>().as_ref() };
        context.ok_or_else(|| Code::PROC_LUA.because("This cannot be done outside a fiber"))
    }

    #[inline]
    pub fn run<T>(self, work: impl FnOnce(&Self) -> T) -> T {
        Fibers::set_local((&raw const self).cast());
        let (errors_before, result) = (error::last_changes(), work(&self));
        if let Some(&thread) = self.thread.get() {
            self.forgive();
            if self.is_known.get() {
                fiber::forget(&self);
            }
            if error::last_changes() != errors_before {
                error::clear_last(thread.stack);
            }
            let mut spares = runtime().spare_threads.borrow_mut();
            if spares.len() < SPARE_THREADS_MAX {
                spares.push(thread);
            } else {
                release(thread.place);
            }
        }
        Fibers::set_local(std::ptr::null());
        result
    }

    #[inline]
    pub fn access(&self) -> Result<&Rc<Access>> {
        if let Some(access) = self.access.get() {
            return Ok(access);
        }
        let access = database()?.access(ids::ADMIN, false);
        Ok(self.access.get_or_init(|| access))
    }

    /// A fiber that serves no connection has a session of its own.
    pub fn session(&self) -> &Rc<Session> {
        self.session.get_or_init(|| runtime().open_session(ids::ADMIN, None, None))
    }

    #[inline]
    pub fn stack(&self) -> Stack {
        let new = || {
            let main = runtime().main;
            // SAFETY: the registry keeps the thread for as long as it is used.
            let stack = unsafe { Stack::new(ffi::lua_newthread(main.raw())) };
            Thread { stack, place: keep(main) }
        };
        let spare = || runtime().spare_threads.borrow_mut().pop();
        self.thread.get_or_init(|| spare().unwrap_or_else(new)).stack
    }

    /// Runs `work` on an empty frame of this fiber's thread, and catches what it raises. A broken
    /// limit is an error even if Lua has caught it, and rolls back the transaction.
    #[inline]
    pub fn protect<T>(&self, work: impl FnOnce(Stack) -> Outcome<T>) -> Result<T> {
        let (stack, mut work, mut outcome) = (self.stack(), Some(work), None);
        let mut erased: Work = &mut |stack| {
            runtime().refresh(stack);
            outcome = work.take().map(|work| work(stack));
        };
        stack.get_item(ffi::LUA_REGISTRYINDEX, runtime().trampoline);
        WORK.set((&raw mut erased).cast());
        let returned = stack.try_call(0, 0);
        if let Some(excess) = self.forgive() {
            stack.pop((!returned).into());
            return Err(excess.error());
        }
        if let Some(outcome) = outcome {
            return Ok(outcome?);
        }
        let error = error::to_error(stack, -1);
        stack.pop(1);
        Err(error)
    }

    /// Lets a fiber that has broken a limit, and has unwound, run Lua again.
    #[inline]
    pub fn forgive(&self) -> Option<Excess> {
        let excess = self.excess.take()?;
        limits::recover(self.stack(), excess);
        self.roll_back();
        Some(excess)
    }

    /// Returns whether a transaction was open.
    pub fn roll_back(&self) -> bool {
        let open = self.access.get().filter(|access| access.in_transaction());
        open.inspect(|access| access.rollback()).is_some()
    }
}

pub(super) fn trampoline(stack: Stack) -> Outcome {
    let work = WORK.replace(std::ptr::null_mut()).cast::<Work>();
    // SAFETY: `protect` has just set the pointer, to a local that outlives this call.
    unsafe { work.as_mut() }.ok_or("this function is not for programs")?(stack);
    Ok(0)
}
