//! The log collector. A category belongs to one core, whose journal makes its messages durable.
//! Stores follow it from there, each at its own offset.

mod backup;
mod binding;
mod call;
mod category;
mod checkpoint;
mod collector;
mod follow;
mod handle;
mod intake;
pub mod offline;
mod reading;
mod recovery;
mod remote;
mod replica;
mod room;
mod scribe;
mod search;
mod segments;
mod sessions;
mod settings;
mod status;
mod tail;
pub mod text;
mod tiers;

pub use call::Call;
pub use collector::Collector;
pub use handle::{Logs, Seat};
pub use reading::{Failure, Page, Query, Start};
pub use roundhouse_formats::scribe::Verdict;
pub use scribe::Scribe;
pub use search::{Findings, SavedStatus, Search, Searching, Show};
pub use sessions::{Action, Protocol, Request, Sessions};
pub use settings::{FOLDER, Host, Settings};
pub use status::{CategoryStatus, Counters, DestinationStatus, Status};
pub use tiers::{Attach, Attached, Cost, Move, Moved, PackPin, Surroundings, Tier, TierCost};
