//! The log collector: on the simulated disk, and through the built binary.

#[path = "../support/mod.rs"]
mod support;

mod crashes;
mod forwarding;
mod lifecycle;
mod limits;
mod machine;
mod protocol;
mod reading;
mod searching;
mod simulated;
mod site;
mod stores;
mod tools;
