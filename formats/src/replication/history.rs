//! Which writes a member holds, and what it must do to follow another.
//!
//! A leader's logs are its *lanes*. What it writes to one during its term is a stream of bytes, and
//! a member holds a prefix of each such stream.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A member that is away for more terms than this is copied anew.
const ERAS_KEPT: usize = 256;

/// Names a member or a set. It is drawn at random.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub u64);

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.0)
    }
}

/// One run of one leader. It is never 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term(pub u64);

impl Term {
    /// `random` tells apart the runs of a leader that restarts with no election.
    pub fn new(number: u32, random: u32) -> Self {
        Self(u64::from(number) << 32 | u64::from(random | 1))
    }

    /// Each election or promotion takes a higher one.
    pub fn number(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaneId {
    /// Otherwise it holds the changes of spaces.
    pub is_journal: bool,
    /// As in the leader's [`LogId`](crate::stored::batch::LogId).
    pub number: u32,
}

/// A count of payload bytes for every lane of a term.
pub type Offsets = BTreeMap<LaneId, u64>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Era {
    pub term: Term,
    pub leader: Id,
    /// The bytes of all earlier eras.
    pub before: u64,
    pub ends: Offsets,
}

impl Era {
    /// The bytes of this era and of all before it.
    pub fn position(&self) -> u64 {
        self.ends.values().copied().fold(self.before, u64::saturating_add)
    }

    fn end(&self, lane: &LaneId) -> u64 {
        self.ends.get(lane).copied().unwrap_or(0)
    }

    /// The bytes that it has and `other` lacks.
    fn bytes_past(&self, other: &Self) -> u64 {
        let past = self.ends.iter().map(|(lane, end)| end.saturating_sub(other.end(lane)));
        past.fold(0, u64::saturating_add)
    }
}

/// Oldest first. Only the last era can still grow.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct History(pub Vec<Era>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Plan {
    /// The other has all that this one has.
    Resume,
    /// This one must first drop what lies past this history.
    Rewind(History),
    /// Only a new copy will do.
    Copy,
}

impl History {
    pub fn last(&self) -> Option<&Era> {
        self.0.last()
    }

    pub fn era(&self, term: Term) -> Option<&Era> {
        self.0.iter().rfind(|era| era.term == term)
    }

    /// The era of `term`, and those after it.
    pub fn since(&self, term: Term) -> Option<&[Era]> {
        Some(&self.0[self.0.iter().rposition(|era| era.term == term)?..])
    }

    /// Adds an era with nothing in it yet.
    pub fn begin(&mut self, term: Term, leader: Id, lanes: impl IntoIterator<Item = LaneId>) {
        let before = self.last().map_or(0, Era::position);
        self.0.drain(..(self.0.len() + 1).saturating_sub(ERAS_KEPT));
        self.0.push(Era {
            term,
            leader,
            before,
            ends: lanes.into_iter().map(|lane| (lane, 0)).collect(),
        });
    }

    /// `covered` is as far as this member's snapshots may reach. What they hold cannot be dropped.
    pub fn plan(&self, covered: Option<&Era>, other: &Self) -> Plan {
        let shared = |(at, era): (usize, &Era)| Some((at, other.era(era.term)?));
        let Some((at, theirs)) = self.0.iter().enumerate().rev().find_map(shared) else {
            return Plan::Copy;
        };
        let mut target = Self(self.0[..=at].to_vec());
        target.0[at].ends.iter_mut().for_each(|(lane, end)| *end = theirs.end(lane).min(*end));
        let is_dropped = |covered: &Era| match self.since(covered.term).map(<[Era]>::len) {
            Some(eras) if eras == self.0.len() - at => covered.bytes_past(&target.0[at]) > 0,
            Some(eras) => eras < self.0.len() - at,
            None => false,
        };
        match target {
            _ if target == *self => Plan::Resume,
            _ if covered.is_some_and(is_dropped) => Plan::Copy,
            _ => Plan::Rewind(target),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LANES: [LaneId; 2] =
        [LaneId { is_journal: false, number: 0 }, LaneId { is_journal: true, number: 0 }];

    /// Each byte that a member holds.
    fn bytes(history: &History) -> Vec<(u64, LaneId, u64)> {
        let of_era = |era: &Era| {
            let (term, ends) = (era.term.0, era.ends.clone());
            ends.into_iter().flat_map(move |(lane, end)| (0..end).map(move |at| (term, lane, at)))
        };
        history.0.iter().flat_map(of_era).collect()
    }

    fn prefix(history: &History, random: &mut fastrand::Rng) -> History {
        let mut prefix = History(history.0[..random.usize(1..=history.0.len())].to_vec());
        prefix.0.last_mut().unwrap().ends.values_mut().for_each(|end| *end = random.u64(..=*end));
        prefix
    }

    fn grow(history: &mut History, eras: usize, random: &mut fastrand::Rng) {
        for _ in 0..eras {
            history.begin(Term::new(1, random.u32(..)), Id(0), LANES);
            history.0.last_mut().unwrap().ends.values_mut().for_each(|end| *end = random.u64(..4));
        }
    }

    #[test]
    fn a_plan_keeps_exactly_what_both_have_and_never_cuts_into_a_snapshot() {
        for seed in 0..2000 {
            let (mut random, mut root) = (fastrand::Rng::with_seed(seed), History::default());
            grow(&mut root, 3, &mut random);
            let [own, other] = [(); 2].map(|()| {
                let mut branch = prefix(&root, &mut random);
                grow(&mut branch, random.usize(..3), &mut random);
                branch
            });
            let covered = prefix(&own, &mut random);
            let is_shared = |byte: &_| bytes(&other).contains(byte);
            let shared: Vec<_> = bytes(&own).into_iter().filter(is_shared).collect();
            match own.plan(covered.last(), &other) {
                Plan::Resume => assert_eq!(bytes(&own), shared, "seed {seed}"),
                Plan::Rewind(target) => {
                    assert!(bytes(&target).iter().all(is_shared), "seed {seed}");
                    assert_eq!(target.plan(None, &other), Plan::Resume, "seed {seed}");
                    assert_eq!(bytes(&target), shared, "seed {seed}");
                    let last = History(Vec::from_iter(covered.last().cloned()));
                    assert!(bytes(&last).iter().all(is_shared), "seed {seed}");
                }
                Plan::Copy => assert_ne!(covered.plan(None, &other), Plan::Resume, "seed {seed}"),
            }
        }
    }
}
