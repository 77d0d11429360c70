//! What the `fiber` module needs of the scheduler.

use std::rc::Rc;
use std::time::Duration;

use mlua::ffi;
use roundhouse_cores::Fiber;

use super::context::Context;
use super::{keep, no_fiber, push_function, release, runtime};
use crate::state::Module;
use crate::{Outcome, Stack, error};

pub(super) const MODULE: Module = Module {
    name: c"internal.fiber",
    source: include_str!("fiber.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"id", own_id),
            (c"new", new),
            (c"suspend", suspend),
            (c"start", |stack| {
                let fiber = known(stack)?;
                switch(stack, || runtime().fibers.start(fiber))
            }),
            (c"wake", |stack| {
                runtime().fibers.wake(&known(stack)?);
                Ok(0)
            }),
        ])
    },
};

fn running() -> Rc<Fiber> {
    runtime().fibers.current().expect("a context belongs to a fiber")
}

fn known(stack: Stack) -> Outcome<Rc<Fiber>> {
    let id = stack.number_argument(1)? as u64;
    Ok(runtime().known_fibers.borrow().get(&id).ok_or("the fiber is dead")?.clone())
}

fn own_id(stack: Stack) -> Outcome {
    let (context, fiber) = (Context::current()?, running());
    let id = fiber.id();
    if !context.is_known.replace(true) {
        runtime().known_fibers.borrow_mut().insert(id, fiber);
    }
    stack.return_number(id as f64)
}

/// Makes a fiber for a function, which is given no arguments and returns none.
fn new(stack: Stack) -> Outcome {
    stack.set_top(1);
    let body = keep(stack);
    let run = move |context: &Context| {
        context.is_known.set(true);
        let result = context.protect(|stack| {
            stack.get_item(ffi::LUA_REGISTRYINDEX, body);
            stack.call(0, 0);
            Ok(())
        });
        release(body);
        if context.roll_back() {
            tracing::warn!("a fiber ended inside a transaction, which was rolled back");
        }
        // The body catches every error but a broken limit.
        if let Err(error) = result {
            tell_of_end(context, |stack| error::push(stack, &error));
        }
    };
    let fiber = runtime().fibers.create(move || Context::default().run(run)).map_err(|cause| {
        release(body);
        no_fiber(&cause)
    })?;
    runtime().known_fibers.borrow_mut().insert(fiber.id(), fiber.clone());
    stack.return_number(fiber.id() as f64)
}

/// Yields until the fiber is woken or so many seconds have passed, and returns whether it was woken.
fn suspend(stack: Stack) -> Outcome {
    let (fibers, mut woken) = (&runtime().fibers, false);
    switch(stack, || match stack.number(1) {
        Some(..=0.0) => fibers.yield_now(),
        seconds => {
            woken = fibers.suspend(seconds.and_then(|s| Duration::try_from_secs_f64(s).ok()))
        }
    })?;
    stack.push_bool(woken);
    Ok(1)
}

fn switch(stack: Stack, away: impl FnOnce()) -> Outcome {
    Context::current()?;
    away();
    runtime().refresh(stack);
    Ok(0)
}

pub(super) fn forget(context: &Context) {
    tell_of_end(context, Stack::push_nil);
    runtime().known_fibers.borrow_mut().remove(&running().id());
}

fn tell_of_end(context: &Context, push_error: impl FnOnce(Stack)) {
    let told = context.protect(|stack| {
        push_function(stack, c"internal.fiber", c"bury");
        push_error(stack);
        stack.call(1, 0);
        Ok(())
    });
    told.unwrap_or_else(|error| tracing::error!("{error}"));
}
