//! Names, inodes and extents, written once against the key-value interface. The kernel has checked
//! permissions by the time a call arrives here.

mod attributes;
mod extents;
mod inodes;
mod names;
mod trash;

pub(crate) use extents::Span;
pub use inodes::NewInode;
pub(crate) use inodes::now;
pub use names::Rename;
pub use trash::{Restored, TrashItem};
