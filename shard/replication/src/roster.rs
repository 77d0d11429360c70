//! A leader's replicas, and whom it should wait for. Nothing here does any I/O.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use roundhouse_formats::replication::{Era, Id, Member, Offsets, Report, Seat};

use crate::lane::{Lanes, Samples, covers};

/// A replica that holds up a commit or a new term for this long is late.
const PATIENCE: Duration = Duration::from_secs(1);
/// One that is no further behind than this is waited for, so that it can catch up.
const NEAR: Duration = Duration::from_millis(200);
/// Replicas report several times in this long.
pub(crate) const CONNECTED_WITHIN: Duration = Duration::from_secs(1);
pub(crate) const FORGOTTEN_AFTER: Duration = Duration::from_secs(24 * 3600);
const REPLICAS_MAX: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Outside,
    /// It is waited for, and joins once it has all that was synced before that.
    Joining(Offsets),
    InSync,
    /// It is told that it is out, and is waited for until this time.
    Leaving(Duration),
}

pub(crate) struct Replica {
    pub member: Member,
    pub place: Place,
    pub is_async: bool,
    /// Its last report: when that came, and how far the replica was.
    pub heard: Option<(Duration, Era)>,
}

impl Replica {
    pub fn is_in_set(&self) -> bool {
        matches!(self.place, Place::InSync | Place::Leaving(_))
    }

    pub fn is_connected(&self, now: Duration) -> bool {
        self.heard.as_ref().is_some_and(|(time, _)| now < *time + CONNECTED_WITHIN)
    }
}

pub(crate) struct Roster {
    pub lanes: Arc<Lanes>,
    pub replicas: BTreeMap<Id, Replica>,
    pub samples: Samples,
    pub began: Duration,
    /// When the last review was, and until when no replica is blamed for this server's own pause.
    reviewed: Duration,
    blameless_until: Duration,
    pub version: u64,
    pub is_serving: bool,
    /// A member has stored a later term.
    pub is_deposed: bool,
    /// With etcd, late replicas are dropped down to this many members.
    pub least: Option<usize>,
    /// Members that did not answer when the term began.
    pub absent: Vec<Id>,
}

impl Roster {
    pub fn new(lanes: Arc<Lanes>, others: Vec<Member>, now: Duration) -> Self {
        let replica = |member: Member| {
            (member.id, Replica { member, place: Place::InSync, is_async: false, heard: None })
        };
        let roster = Self {
            lanes,
            replicas: others.into_iter().map(replica).collect(),
            samples: Samples::default(),
            began: now,
            reviewed: now,
            blameless_until: now,
            version: 0,
            is_serving: false,
            is_deposed: false,
            least: None,
            absent: Vec::new(),
        };
        roster.await_replicas();
        roster
    }

    fn await_replicas(&self) {
        let awaited = self.replicas.values().filter(|it| it.place != Place::Outside);
        self.lanes.await_only(&Vec::from_iter(awaited.map(|it| it.member.id)));
    }

    pub fn hear(&mut self, report: Report, now: Duration) -> Result<(), String> {
        let Report { member, is_async, promised, reached, .. } = report;
        self.is_deposed |= promised > self.lanes.term.number();
        if self.replicas.len() >= REPLICAS_MAX && !self.replicas.contains_key(&member.id) {
            self.forget(|it| !it.is_connected(now));
            if self.replicas.len() >= REPLICAS_MAX {
                return Err(format!("a leader can have {REPLICAS_MAX} replicas"));
            }
        }
        // A replica that was wiped comes back under a new id.
        self.forget(|it| {
            it.member.address == member.address
                && it.member.id != member.id
                && !it.is_connected(now)
        });
        let place = self.replicas.remove(&member.id).map_or(Place::Outside, |it| it.place);
        self.replicas
            .insert(member.id, Replica { member, place, is_async, heard: Some((now, reached)) });
        Ok(())
    }

    /// Of those that are not waited for.
    pub fn forget(&mut self, is_gone: impl Fn(&Replica) -> bool) {
        let is_gone = |_: &Id, it: &mut Replica| it.place == Place::Outside && is_gone(it);
        self.replicas.extract_if(.., is_gone).for_each(|(id, _)| self.lanes.forget(id));
    }

    pub fn seats(&self, leader: &Member) -> Vec<Seat> {
        let seat = |it: &Replica| Seat {
            member: it.member.clone(),
            is_in_sync: it.place == Place::InSync,
        };
        let own = Seat { member: leader.clone(), is_in_sync: true };
        [own].into_iter().chain(self.replicas.values().map(seat)).collect()
    }

    /// Whether it has stored this term, and so has all of the earlier ones.
    pub fn has_matched(&self, replica: &Replica) -> bool {
        replica.heard.as_ref().is_some_and(|(_, reached)| reached.term == self.lanes.term)
    }

    pub fn lag(&self, replica: &Replica, now: Duration) -> Duration {
        match self.has_matched(replica) {
            true => self.samples.lag(now, &self.lanes.stored_by(replica.member.id)),
            false => now.saturating_sub(self.began),
        }
    }

    pub fn in_set(&self) -> impl Iterator<Item = &Replica> {
        self.replicas.values().filter(|it| it.is_in_set())
    }

    /// Starts waiting for replicas that are near, and returns the replicas that the set should
    /// have, if that is a change. The change counts only after [`settle`](Self::settle).
    pub fn review(&mut self, now: Duration) -> Option<Vec<Member>> {
        self.samples.note(now, self.lanes.synced());
        if now > std::mem::replace(&mut self.reviewed, now) + PATIENCE / 2 {
            self.blameless_until = now + PATIENCE / 2;
        }
        self.forget(|it| it.heard.as_ref().is_none_or(|(time, _)| now > *time + FORGOTTEN_AFTER));
        let is_near = |it: &&Replica| {
            (it.place == Place::Outside && !it.is_async)
                && (it.is_connected(now) && self.has_matched(it) && self.lag(it, now) <= NEAR)
        };
        for id in Vec::from_iter(self.replicas.values().filter(is_near).map(|it| it.member.id)) {
            self.set_place(id, Place::Joining(Offsets::new()));
            self.await_replicas();
            // Only now is nothing more committed without it.
            self.set_place(id, Place::Joining(self.lanes.synced()));
        }

        let is_late = |it: &Replica| {
            self.lag(it, now) > PATIENCE && now >= self.blameless_until
                || it.heard.is_none() && self.absent.contains(&it.member.id)
        };
        let (mut wanted, mut has_changed) = (Vec::from_iter(self.in_set()), false);
        for replica in self.replicas.values() {
            let Place::Joining(target) = &replica.place else { continue };
            let has_caught_up = covers(&self.lanes.stored_by(replica.member.id), target);
            if has_caught_up {
                wanted.retain(|it| {
                    it.member.address != replica.member.address || it.is_connected(now)
                });
                wanted.push(replica);
            }
            has_changed |= has_caught_up || is_late(replica);
        }
        for replica in self.in_set() {
            let may_shrink = self.least.is_none_or(|least| wanted.len() >= least);
            let is_out = match replica.place {
                Place::Leaving(time) => now >= time,
                _ => replica.is_async || self.least.is_some() && is_late(replica),
            };
            if is_out && may_shrink {
                wanted.retain(|it| it.member.id != replica.member.id);
                has_changed = true;
            }
        }
        has_changed.then(|| wanted.into_iter().map(|it| it.member.clone()).collect())
    }

    pub fn set_place(&mut self, id: Id, place: Place) {
        self.replicas.get_mut(&id).expect("it is listed").place = place;
        self.version += 1;
    }

    /// Call it once the set is durably `members`. Only then does it stop waiting for any.
    pub fn settle(&mut self, members: &[Member]) {
        for Replica { member, place, .. } in self.replicas.values_mut() {
            let (was_in, is_in) = (
                matches!(place, Place::InSync | Place::Leaving(_)),
                members.iter().any(|it| it.id == member.id),
            );
            match (was_in, is_in) {
                (false, true) => tracing::info!("{} is in sync", member.address),
                (true, false) => tracing::warn!("{} is no longer in sync", member.address),
                _ => {}
            }
            if !(was_in && is_in) {
                *place = if is_in { Place::InSync } else { Place::Outside };
            }
        }
        self.version += 1;
        self.await_replicas();
    }
}

#[cfg(test)]
mod tests {
    use roundhouse_formats::replication::{LaneId, Term};
    use roundhouse_formats::stored::manifest::Mark;

    use super::*;

    const LANE: LaneId = LaneId { is_journal: false, number: 0 };

    /// Replicas fall silent and come back, and some changes to the set fail with an open outcome.
    #[test]
    fn whoever_may_be_in_the_stored_set_has_all_that_is_committed() {
        let mut changes = 0;
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let era =
                Era { term: Term::new(1, 0), leader: Id(9), before: 0, ends: [(LANE, 0)].into() };
            let (lanes, mut now) = (Lanes::new(&era, true), Duration::ZERO);
            let mut roster = Roster::new(lanes.clone(), Vec::new(), now);
            let least = random.usize(1..3);
            roster.least = Some(least);
            let (mut is_awake, mut may_be_in_set) = ([true; 3], Vec::<Member>::new());
            for _ in 0..400 {
                now += Duration::from_millis(random.u64(..100));
                let end = Mark { position: 1, segment: 1, offset: 0 };
                lanes.origin(LANE).tap.synced(Default::default(), &[0], end);
                for (id, is_awake) in (0..).zip(&mut is_awake) {
                    *is_awake ^= random.u8(..30) == 0;
                    if *is_awake {
                        let (member, reached) =
                            (Member { id: Id(id), address: id.to_string() }, era.clone());
                        let report = Report {
                            set: Id(0),
                            member,
                            is_async: false,
                            uses_etcd: true,
                            promised: 1,
                            reached,
                        };
                        roster.hear(report, now).unwrap();
                        lanes.by_id[&LANE]
                            .note_stored(Id(id), lanes.synced()[&LANE] - random.u64(..2));
                    }
                }
                let before = roster.in_set().count();
                match roster.review(now) {
                    Some(wanted) if random.bool() => may_be_in_set.extend(wanted),
                    Some(wanted) => {
                        assert!(wanted.len() >= before.min(least - 1), "seed {seed}");
                        roster.settle(&wanted);
                        (may_be_in_set, changes) = (wanted, changes + 1);
                    }
                    None => {}
                }
                for member in &may_be_in_set {
                    assert!(covers(&lanes.stored_by(member.id), &lanes.committed()), "seed {seed}");
                }
            }
        }
        assert!(changes > 500, "{changes}");
    }
}
