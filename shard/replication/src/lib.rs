//! Replica sets. A leader ships what each of its logs has synced, and commits once its in-sync
//! replicas have that too. A replica stores each such lane in a log of its own, and applies it.

mod answer;
mod copy;
mod election;
mod follow;
mod hub;
mod inbound;
mod lane;
mod lead;
mod link;
mod mirror;
mod prepare;
mod promote;
mod rewind;
mod roster;
mod settings;
mod ship;
mod status;
mod supervisor;
mod trouble;

pub use hub::{Hub, MEMBERSHIP};
pub use inbound::{Fencing, Links};
pub use prepare::prepare;
pub use settings::{Login, Settings};
pub use status::{ReplicaStatus, Status};
pub use supervisor::{Host, Supervisor};
