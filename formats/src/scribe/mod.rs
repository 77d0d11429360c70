//! Scribe's protocol, its configuration file, and the files that it writes.

mod bucket;
mod conf;
pub mod fb303;
pub mod files;
mod log;
mod route;
mod scope;
mod stores;

pub use log::{Entry, LOG, LogCall, Origin, Reply, Verdict, decode_entries, encode_reply};
pub use route::{FileSink, Leaf, Route, Sink, Spool, fingerprint};
pub use stores::{Batching, NetworkStore, Stores};
