//! Stops a fiber that runs too long without yielding, or that takes Lua past its memory limit.
//!
//! Both set a hook, which compiled loops check too. Once it has found a fiber guilty it raises at
//! every instruction, so catching the error gets a program no further.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mlua::ffi::{self, lua_Debug, lua_State};
use nix::sys::pthread::{pthread_kill, pthread_self};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use roundhouse_formats::{Code, Error};

use super::context::Context;
use super::runtime;
use crate::{Stack, error};

const WATCH_EVERY: Duration = Duration::from_millis(100);
/// A smaller allocation is never refused, since it may be the server's own, outside any `pcall`.
const REFUSABLE_BYTES: usize = 256 << 10;

static STATE: AtomicPtr<lua_State> = AtomicPtr::new(std::ptr::null_mut());
static TIME_LIMIT_MS: AtomicU64 = AtomicU64::new(u64::MAX);
/// The count of switches at which a fiber was found to have run too long.
static OVERRUN: AtomicU64 = AtomicU64::new(0);

struct Heap {
    allocate: Cell<Option<ffi::lua_Alloc>>,
    used: Cell<usize>,
    limit: Cell<usize>,
    /// Past this, garbage is collected to see whether the limit is broken.
    alarm: Cell<usize>,
}

thread_local!(static HEAP: Heap = const {
    Heap {
        allocate: Cell::new(None),
        used: Cell::new(0),
        limit: Cell::new(usize::MAX),
        alarm: Cell::new(usize::MAX),
    }
});

unsafe extern "C-unwind" {
    /// Unlike `lua_error` it calls no handler of `xpcall`, which inside a hook could not be stopped.
    fn lj_err_throw(state: *mut lua_State, status: c_int) -> !;
}

#[derive(Clone, Copy)]
pub(super) enum Excess {
    Time,
    Memory,
}

impl Excess {
    pub fn error(self) -> Error {
        match self {
            Self::Time => Code::TIMEOUT.because(format!(
                "Stopped: the fiber ran for over {} ms without yielding (lua_time_limit)",
                TIME_LIMIT_MS.load(Relaxed)
            )),
            Self::Memory => Code::MEMORY_ISSUE.because(format!(
                "Stopped: Lua holds over {} bytes (lua_memory)",
                HEAP.with(|heap| heap.limit.get())
            )),
        }
    }
}

/// Zero turns a limit off.
pub(super) fn set(time: Duration, memory_bytes: usize) {
    let milliseconds = if time.is_zero() { u64::MAX } else { time.as_millis() as u64 };
    TIME_LIMIT_MS.store(milliseconds, Relaxed);
    HEAP.with(|heap| {
        heap.limit.set(if memory_bytes == 0 { usize::MAX } else { memory_bytes });
        heap.alarm.set(heap.limit.get());
    });
}

pub(super) fn start(main: Stack, switches: Arc<AtomicU64>) -> io::Result<()> {
    let (state, mut data) = (main.raw(), std::ptr::null_mut());
    STATE.store(state, Relaxed);
    let action =
        SigAction::new(SigHandler::Handler(on_signal), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the new allocator hands every request on to the old one, with that one's data. The
    // handler only sets a hook, which LuaJIT allows in a signal.
    HEAP.with(|heap| unsafe {
        heap.allocate.set(Some(ffi::lua_getallocf(state, &mut data)));
        let count = |what| ffi::lua_gc(state, what, 0) as usize;
        heap.used.set(count(ffi::LUA_GCCOUNT) * 1024 + count(ffi::LUA_GCCOUNTB));
        ffi::lua_setallocf(state, allocate, data);
        sigaction(Signal::SIGURG, &action)
    })?;
    let lua_thread = pthread_self();
    let watch = move || {
        let (mut last, mut since) = (0, Instant::now());
        loop {
            std::thread::sleep(WATCH_EVERY);
            let now = switches.load(Relaxed);
            if now != last || now.is_multiple_of(2) {
                (last, since) = (now, Instant::now());
            } else if since.elapsed().as_millis() >= TIME_LIMIT_MS.load(Relaxed).into() {
                OVERRUN.store(now, Relaxed);
                since = Instant::now();
                // Set from this thread, the hook would race with LuaJIT's own changes to its flags.
                pthread_kill(lua_thread, Signal::SIGURG).expect("that thread never ends");
            }
        }
    };
    std::thread::Builder::new().name("lua-watchdog".into()).spawn(watch).map(drop)
}

extern "C" fn on_signal(_: c_int) {
    // The signal is only ours on Lua's thread.
    if HEAP.with(|heap| heap.allocate.get().is_some()) {
        set_hook(Some(hook));
    }
}

fn set_hook(hook: Option<ffi::lua_Hook>) {
    // SAFETY: the state is never closed, and this may be called at any point of its thread.
    unsafe { ffi::lua_sethook(STATE.load(Relaxed), hook, ffi::LUA_MASKCOUNT, 1) };
}

unsafe extern "C" fn allocate(
    data: *mut c_void,
    block: *mut c_void,
    old: usize,
    new: usize,
) -> *mut c_void {
    HEAP.with(|heap| {
        let used = heap.used.get().saturating_sub(old).saturating_add(new);
        if used > heap.alarm.get() && new > old {
            set_hook(Some(hook));
            if new >= REFUSABLE_BYTES && used / 2 > heap.limit.get() {
                return std::ptr::null_mut();
            }
        }
        // SAFETY: `start` saved the allocator that these arguments are meant for.
        let block = unsafe { heap.allocate.get().unwrap_unchecked()(data, block, old, new) };
        if new == 0 || !block.is_null() {
            heap.used.set(used);
        }
        block
    })
}

/// Collects all garbage, and returns whether what is left is within the limit.
fn collect(stack: Stack) -> bool {
    HEAP.with(|heap| {
        heap.alarm.set(usize::MAX);
        // SAFETY: LuaJIT reports a finalizer's error without raising it.
        unsafe { ffi::lua_gc(stack.raw(), ffi::LUA_GCCOLLECT, 0) };
        let (used, limit) = (heap.used.get(), heap.limit.get());
        // Some room is always left, so that a request can still free what globals hold.
        let room = if used / 3 < limit / 2 { limit / 16 } else { REFUSABLE_BYTES };
        heap.alarm.set(limit.max(used + room));
        used <= limit
    })
}

unsafe extern "C-unwind" fn hook(state: *mut lua_State, _: *mut lua_Debug) {
    // SAFETY: Lua has called this on the running thread, with room on its stack.
    let stack = unsafe { Stack::new(state) };
    let Ok(context) = Context::current() else { return };
    let overran = || OVERRUN.load(Relaxed) == runtime().fibers.switches().load(Relaxed);
    let is_alarmed = || HEAP.with(|heap| heap.used.get() > heap.alarm.get());
    let excess = (context.excess.get())
        .or_else(|| (context.is_limited.get() && overran()).then_some(Excess::Time))
        .or_else(|| (is_alarmed() && !collect(stack)).then_some(Excess::Memory));
    let Some(excess) = excess else { return set_hook(None) };
    context.excess.set(Some(excess));
    error::push(stack, &excess.error());
    // SAFETY: the error is on top, and this frame has nothing to drop.
    unsafe { lj_err_throw(state, ffi::LUA_ERRRUN) }
}

/// Called once the fiber that broke a limit has unwound.
#[cold]
pub(super) fn recover(stack: Stack, excess: Excess) {
    OVERRUN.store(0, Relaxed);
    set_hook(None);
    tracing::warn!("{}", excess.error());
    if let Excess::Memory = excess {
        collect(stack);
    }
}
