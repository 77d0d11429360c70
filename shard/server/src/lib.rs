//! Listeners, sessions, HTTP routes, and the wiring between the other parts.

mod http;
mod network;
mod password;
mod procedures;
mod serve;
mod session;
mod shard;

pub use serve::{ADMIN_SOCKET, Options, serve};
pub use shard::{Shard, Wire};
