//! The bytes of files, on their way to the bucket and back.

mod chunks;
mod dirty;
mod outbox;
mod read;
mod write;

pub(crate) use chunks::{Chunks, Trouble};
pub(crate) use outbox::{Outbox, Parcel};
pub use read::{ReadAhead, Warmed};
pub use write::Allocation;
pub(crate) use write::{Urgency, Writes};

/// Less than this shares an object with other data.
pub(crate) const OWN_OBJECT_BYTES_MIN: usize = 1 << 20;
