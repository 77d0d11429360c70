//! A member as operators see it.

use std::time::Duration;

use roundhouse_formats::replication::{Era, Id};
use roundhouse_io::process::uptime;

use crate::Hub;
use crate::hub::Phase;
use crate::roster::{Place, Replica, Roster};

pub struct ReplicaStatus {
    pub id: Id,
    pub address: String,
    /// `in-sync`, `joining`, `leaving`, `behind` or `async`.
    pub state: &'static str,
    pub is_connected: bool,
    /// What is synced here and not stored there, and the age of its oldest part.
    pub lag_bytes: u64,
    pub lag: Duration,
}

pub struct Status {
    pub id: Id,
    pub set: Id,
    pub address: String,
    /// `leader`, `candidate` or `replica`.
    pub role: &'static str,
    pub term: u32,
    /// The bytes of log that it has applied, counted from the start of the set.
    pub position: u64,
    pub leader: Option<String>,
    /// It leads and commits, or it is in touch with its leader.
    pub is_working: bool,
    pub in_sync: usize,
    /// On a replica: what its leader has synced and it has not applied, and how old that may be.
    pub lag_bytes: u64,
    pub lag: Duration,
    pub problem: Option<String>,
    pub replicas: Vec<ReplicaStatus>,
}

fn describe(roster: &Roster, own: &Era, replica: &Replica, now: Duration) -> ReplicaStatus {
    let stored = match &replica.heard {
        Some(_) if roster.has_matched(replica) => {
            own.before + roster.lanes.stored_by(replica.member.id).values().sum::<u64>()
        }
        Some((_, reached)) => reached.position(),
        None => own.before,
    };
    ReplicaStatus {
        id: replica.member.id,
        address: replica.member.address.clone(),
        state: match replica.place {
            Place::InSync => "in-sync",
            Place::Joining(_) => "joining",
            Place::Leaving(_) => "leaving",
            Place::Outside if replica.is_async => "async",
            Place::Outside => "behind",
        },
        is_connected: replica.is_connected(now),
        lag_bytes: own.position().saturating_sub(stored),
        lag: roster.lag(replica, now),
    }
}

impl Hub {
    /// `None` on a server that is in no set.
    pub fn status(&self) -> Option<Status> {
        let (is_leader, now, state) = (self.is_leader(), uptime(), self.state());
        let (own, address) = (state.current(), self.address.get().cloned().unwrap_or_default());
        let mut last = own.history.last().cloned();
        if let (Phase::Following(_), Some(era), Some(lanes)) =
            (&state.phase, &mut last, &state.lanes)
            && era.term == lanes.term
        {
            era.ends = lanes.applied();
        }
        let mut status = Status {
            id: own.member,
            set: own.set,
            address: address.clone(),
            role: "replica",
            term: own.promised,
            position: last.as_ref().map_or(0, Era::position),
            leader: own.leader,
            is_working: false,
            in_sync: 0,
            lag_bytes: 0,
            lag: Duration::ZERO,
            problem: state.problem.clone(),
            replicas: Vec::new(),
        };
        match (&state.phase, &last) {
            (Phase::Alone, _) => return None,
            (Phase::Leading(roster), Some(last)) => {
                status.role = if is_leader { "leader" } else { "candidate" };
                status.is_working = is_leader && self.store.role.check().is_ok();
                (status.leader, status.in_sync) = (Some(address), 1 + roster.in_set().count());
                status.replicas =
                    roster.replicas.values().map(|it| describe(roster, last, it, now)).collect();
            }
            (Phase::Following(Some(contact)), Some(last)) => {
                let theirs = contact.leader.history.last().unwrap_or(last);
                let reached =
                    if theirs.term == last.term { &last.ends } else { &Default::default() };
                let unheard =
                    if contact.is_connected { Duration::ZERO } else { now - contact.time };
                status.is_working = contact.is_connected;
                status.in_sync =
                    contact.leader.roster.iter().filter(|seat| seat.is_in_sync).count();
                status.lag_bytes = theirs.position().saturating_sub(last.position());
                status.lag = contact.samples.lag(now, reached).max(unheard);
            }
            _ => status.lag = now - self.began,
        }
        Some(status)
    }

    /// Whether it has found a leader, or a reason why it cannot lead.
    pub fn knows_it_does_not_lead(&self) -> bool {
        let mut state = self.state();
        state.problem.is_some() || state.contact().is_some()
    }
}
