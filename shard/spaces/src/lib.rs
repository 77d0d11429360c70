//! Spaces in memory, and the schema that describes them. Nothing here does I/O.

pub mod data;
mod deadlines;
mod format;
mod index;
mod key;
mod memory;
mod pending;
mod recency;
pub mod schema;
mod sequence;
mod space;
mod tuples;
mod view;
mod watch;

pub use deadlines::Clock;
pub use memory::{Garbage, Memory};
pub use sequence::Sequence;
pub use space::{Journal, Limits, Loader, Lookup, Reading, Selected, Space, Stream, Write};
pub use view::{Piece, ViewId};
pub use watch::Watch;
