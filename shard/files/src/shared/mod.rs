//! Volumes that several machines mount at once. Their metadata lives in a database, and each mount
//! keeps a copy of it in step.

mod locks;
mod members;
mod mirror;
mod session;

pub use locks::LockOwner;
pub(crate) use members::{MACHINE, MARKS, join};
pub(crate) use mirror::Mirror;
