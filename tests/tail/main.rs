//! `roundhouse tail`, and alerts.

#[path = "../support/server.rs"]
#[expect(dead_code, reason = "other tests use the rest")]
mod server;

mod collector;
mod delivery;
mod files;
mod mock;
mod records;
mod rotation;
mod site;
mod storm;
