//! Benchmarks: workloads, a generator that checks every reply, and the servers that they run on.
//! A server is known here only by its command line and its protocol.

mod disk;
mod files;
mod generator;
mod interrupt;
mod logs;
mod machine;
mod options;
mod process;
mod server;
mod session;
mod table;
mod workloads;

pub use options::Options;
pub use server::Endpoint;
pub use session::run;
