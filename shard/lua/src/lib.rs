//! LuaJIT as Tarantool's programs know it. The logic is Rust; each Lua file beside it is a shim.
//!
//! - [`state::new`] makes a state. A built-in module is a [`state::Module`]: a Lua file that gets,
//!   as `...`, a table that Rust filled. [`state::register`] adds one, to load at its first `require`.
//! - Rust that Lua calls is a [`Native`]: a plain function over a [`Stack`], run as a raw
//!   `lua_CFunction`. No `mlua` lock or frame is live in it, so it may call Lua code that switches
//!   fibers, which an `mlua` callback never may. An `Err` is raised: a `roundhouse_formats::Error`
//!   as a `box.error` object, a string as a string. Lua's errors unwind through it, running `Drop`.
//! - Calling a `Native` ends a compiled trace. A hot path instead exports an `extern "C"` function
//!   with [`Stack::set_pointer`] and calls it through `ffi.cast`; such a function must not touch the
//!   Lua state. `tuple.rs` and `tuple.lua` are the example.
//! - [`encode::encode`] appends a Lua value as MessagePack and [`decode::decode`] pushes one.
//!   [`encode::with_buffer`] lends a buffer to encode into.
//! - [`tuple::push`] makes a tuple, [`tuple::bytes`] reads one, and [`tuple::set_format`] names its
//!   fields. In Lua, `require('internal.tuple').from_bytes(pointer, size, format)` stays compiled.
//! - [`error::push`] and [`error::to_error`] convert errors. `box.error.last()` is kept per Lua
//!   thread, so a fiber that is reused calls [`error::clear_last`].
//!
//! Any allocation in Lua may run a finalizer, so hold no `RefCell` borrow while pushing a value.

// This crate is the Lua boundary.
#![allow(unsafe_code)]

pub mod boxes;
pub mod cdata;
pub mod console;
pub mod decode;
pub mod encode;
pub mod error;
mod modules;
mod net;
pub mod options;
pub mod runtime;
mod stack;
pub mod state;
pub mod tuple;
mod value;

pub use mlua;
pub use options::Options;
pub use stack::{Failure, Native, Outcome, Stack};
