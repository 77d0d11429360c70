//! The messages of Linux's FUSE protocol, version 7.38, in the machine's own byte order.

pub mod reply;
mod request;

pub use request::{Changes, Header, Locking, Operation, decode};

/// The most data in one read or write.
pub const TRANSFER_BYTES_MAX: usize = 1 << 20;
/// The kernel hands requests only to a buffer that any of them would fit.
pub const REQUEST_BYTES_MAX: usize = TRANSFER_BYTES_MAX + 4096;
