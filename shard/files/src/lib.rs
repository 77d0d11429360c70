//! Volumes: POSIX file systems whose data lies in a bucket. [`Volume`] is the file system itself,
//! and [`mount`] serves one to the kernel.

pub mod backup;
pub mod control;
mod data;
pub mod kv;
mod local;
pub mod mount;
mod open;
mod rows;
mod shared;
mod ship;
mod stats;
mod tasks;
mod tree;
mod upkeep;
mod volume;

pub use data::{Allocation, ReadAhead, Warmed};
pub use nix::errno::Errno;
pub use open::{Setup, VOLUMES, volume_dir};
pub use shared::LockOwner;
pub use stats::Stats;
pub use tree::{NewInode, Rename, Restored, TrashItem};
pub use upkeep::{Collected, Verdict};
pub use volume::Volume;

/// What a program that uses the file system is told.
pub type Result<T> = std::result::Result<T, Errno>;
