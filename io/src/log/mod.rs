//! A write-ahead log with group commit: a chain of zeroed segments that batches are written over.

mod reader;
mod segments;
mod writer;

pub use reader::{Batch, LogReader};
pub use writer::{Committed, Durability, Log, LogMeters, NoRoom};
