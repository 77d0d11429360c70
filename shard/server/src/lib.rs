//! Listeners, sessions, HTTP routes, and the wiring between the other parts.

mod alerts;
mod first_core;
mod http;
mod https;
mod inputs;
mod listeners;
pub mod log;
mod logs;
mod monitor;
mod mounts;
mod network;
mod password;
mod procedures;
mod replication;
mod serve;
mod session;
mod shard;

pub use http::serve_volume_metrics;
pub use inputs::LineInput;
pub use logs::{LogOptions, LogPort};
pub use monitor::LAYOUT;
pub use replication::ReplicationOptions;
pub use serve::{ADMIN_SOCKET, Options, announce, serve};
pub use session::{Front, FrontPort};
pub use shard::{Shard, Wire};
