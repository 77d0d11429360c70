//! A write-ahead log with group commit: a chain of zeroed segments that batches are written over.

mod reader;
mod seek;
mod segments;
mod tap;
mod writer;

pub use reader::{Batch, LogReader};
pub use seek::seek;
pub use tap::{Origin, Overseer, Tap};
pub use writer::{Committed, Durability, Log, LogMeters, NoRoom};
