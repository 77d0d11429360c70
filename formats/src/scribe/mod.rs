//! Scribe's protocol, its configuration file, and the files that it writes.

mod log;

pub use log::{Entry, LOG, LogCall, Origin, Reply, Verdict, decode_entries, encode_reply};
