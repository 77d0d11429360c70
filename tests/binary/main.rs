//! Tests of the built binary that need no privileges.

#[path = "../support/mod.rs"]
mod support;

mod backup;
mod bad_input;
mod caches;
mod checker;
mod console;
mod edit;
mod examples;
mod inputs;
mod kill;
mod limits;
mod lua_box;
mod monitoring;
mod procedures;
mod programs;
mod tls;
mod tools;
