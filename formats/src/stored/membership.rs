//! The file in which a member of a replica set keeps its place in the set.

use serde::{Deserialize, Serialize};

use super::{Damage, append_frame, open_frame};
use crate::replication::{self, Era, History, Id, Member};

const MAGIC: &[u8; 4] = b"RHrs";

/// What a member must do to its folder before it next opens it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Repair {
    /// Cut the logs back to the history.
    Rewind,
    /// Replace all with a copy of the leader.
    Copy,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub set: Id,
    pub member: Id,
    /// It follows no leader with a lower term number.
    pub promised: u32,
    /// The logs may hold more of the last era than this says.
    pub history: History,
    /// As far as the snapshots may reach.
    pub covered: Option<Era>,
    pub repair: Option<Repair>,
    pub uses_etcd: bool,
    /// Without etcd, on the leader: the in-sync set, with itself.
    pub in_sync: Option<Vec<Member>>,
    /// On a replica: the address of its leader.
    pub leader: Option<String>,
    /// The addresses of the other members, in sync or not.
    pub others: Vec<String>,
}

impl Membership {
    pub fn encode(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        append_frame(MAGIC, &mut frame, |out| out.extend(replication::encode(self)));
        frame
    }

    pub fn decode(file: &[u8]) -> Result<Self, Damage> {
        replication::decode(open_frame(MAGIC, file)?).map_err(|_| Damage::Undecodable)
    }
}
