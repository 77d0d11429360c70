//! Durable spaces spread over cores: where a request runs, when its reply may leave, and how the
//! spaces reach the disk and come back.

mod access;
mod backup;
mod catalog;
mod checkpoint;
mod client;
mod core;
mod expiry;
mod fronts;
mod journal;
mod lease;
pub mod meters;
pub mod offline;
mod placement;
mod recovery;
mod replica;
mod requests;
mod role;
mod schema_change;
mod settings;
mod stalled;
mod status;
mod summons;
mod upkeep;
mod window;

pub use catalog::Catalog;
pub use client::{Client, Protocol, Replies, Stretch};
pub use fronts::{ITEM_OPS, ItemCounts, Verdict};
pub use replica::{Admitted, Order};
pub use requests::NO_SPACE;
pub use role::Role;
pub use settings::{Seat, Settings, Shared};
pub use window::changes_schema;

pub use self::core::Core;
pub use access::{Access, Database, Replacement, SequenceStep, Triggers};
pub use summons::{Login, Summons};
