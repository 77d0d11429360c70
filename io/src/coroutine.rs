//! Code that runs on a stack of its own, and so can stop in the middle of any call.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::io;
use std::ptr;

use corosensei::stack::DefaultStack;
use corosensei::{CoroutineResult, Yielder};

/// Only the pages that are used take memory.
const STACK_BYTES: usize = 1 << 20;
const SPARE_STACKS_MAX: usize = 1024;

thread_local! {
    static RUNNING: Cell<*const Yielder<(), ()>> = const { Cell::new(ptr::null()) };
    static SPARE_STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

pub struct Coroutine(corosensei::Coroutine<(), (), ()>);

impl Coroutine {
    pub fn new(body: impl FnOnce() + 'static) -> io::Result<Self> {
        let stack = SPARE_STACKS
            .with_borrow_mut(Vec::pop)
            .map_or_else(|| DefaultStack::new(STACK_BYTES), Ok)?;
        Ok(Self(corosensei::Coroutine::with_stack(stack, |yielder, ()| {
            RUNNING.set(yielder);
            body();
        })))
    }

    /// Runs it until it calls [`suspend`], and gives it back; or until it ends.
    pub fn resume(mut self) -> Option<Self> {
        let outer = RUNNING.get();
        let result = self.0.resume(());
        RUNNING.set(outer);
        if result == CoroutineResult::Yield(()) {
            return Some(self);
        }
        let stack = self.0.into_stack();
        SPARE_STACKS.with_borrow_mut(|spares| {
            spares.extend((spares.len() < SPARE_STACKS_MAX).then_some(stack))
        });
        None
    }

    /// Lets go of one that has not ended. Its frames may be another language's and cannot be
    /// unwound, so its stack and all that those own are leaked.
    pub fn abandon(self) {
        std::mem::forget(self);
    }
}

/// Returns to whoever resumed the running coroutine.
pub fn suspend() {
    let yielder = RUNNING.get();
    assert!(!yielder.is_null(), "only a coroutine can suspend");
    // SAFETY: the pointer is set only while its coroutine runs, and the yielder lives on that stack.
    unsafe { &*yielder }.suspend(());
    RUNNING.set(yielder);
}
