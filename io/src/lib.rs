//! Everything that talks to the kernel. Nothing here knows what a stored record means.

mod blocks;
pub mod bucket;
pub mod cache;
pub mod client;
pub mod connection;
pub mod coroutine;
pub mod database;
pub mod datagram;
pub mod etcd;
pub mod executor;
mod fault;
pub mod folder;
pub mod fuse;
pub mod host;
pub mod lanes;
pub mod listener;
pub mod log;
pub mod pipeline;
pub mod plain;
mod platform;
pub mod process;
pub mod retention;
pub mod ring;
pub mod scribe;
pub mod side;
pub mod sim;
pub mod socket;
pub mod stream;
pub mod tls;
pub mod workers;

pub use blocks::Blocks;
pub use fault::{At, Fault};
pub use platform::{Access, File, FileOps, Flush, Io, Op, Platform, yield_now};
