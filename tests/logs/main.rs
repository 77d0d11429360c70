//! The log collector: on the simulated disk, and through the built binary.

#[path = "../support/mod.rs"]
mod support;

mod crashes;
mod forwarding;
mod limits;
mod machine;
mod protocol;
mod reading;
mod simulated;
mod site;
mod stores;
mod tools;
