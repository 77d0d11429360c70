//! What an interactive transaction has read of one space, so that a write to any of it is noticed
//! at once, on whichever core the space is.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashSet;

use crate::index::Index;

/// With more ranges than this, any write counts as a conflict, which keeps writes cheap.
const RANGES_MAX: usize = 256;

/// What a select could have seen. It errs towards too much.
pub(crate) enum Footprint {
    /// The tuples with this fingerprint of a whole key.
    Key(u64),
    Ranks(u32, RangeInclusive<u64>),
}

#[derive(Default)]
struct Reads {
    keys: HashSet<u64>,
    ranges: Vec<(u32, RangeInclusive<u64>)>,
}

pub struct Watch {
    /// Shared by all the watches of one transaction.
    conflicted: Arc<AtomicBool>,
    reads: Mutex<Reads>,
}

impl Watch {
    pub(crate) fn new(conflicted: Arc<AtomicBool>) -> Self {
        Self { conflicted, reads: Mutex::default() }
    }

    pub(crate) fn note_read(&self, footprint: &Footprint) {
        let reads = &mut *self.reads.lock().expect("no panic under this lock");
        match footprint {
            Footprint::Key(fingerprint) => drop(reads.keys.insert(*fingerprint)),
            Footprint::Ranks(index, ranks) if reads.ranges.len() <= RANGES_MAX => {
                reads.ranges.push((*index, ranks.clone()))
            }
            Footprint::Ranks(..) => {}
        }
    }

    pub fn note_read_of_all(&self) {
        self.note_read(&Footprint::Ranks(0, 0..=u64::MAX));
    }

    /// `tuple` is about to be stored or removed.
    pub(crate) fn note_write(&self, indexes: &[Index], tuple: &[u8]) {
        let reads = self.reads.lock().expect("no panic under this lock");
        let was_read = |index: &Index| {
            let key = index.order.probe_own_key(tuple);
            let covers = |(id, ranks): &(u32, RangeInclusive<u64>)| {
                *id == index.def.id && ranks.contains(&key.rank)
            };
            reads.keys.contains(&index.order.fingerprint(&key)) || reads.ranges.iter().any(covers)
        };
        if reads.ranges.len() > RANGES_MAX || indexes.iter().any(was_read) {
            self.conflict();
        }
    }

    pub(crate) fn conflict(&self) {
        self.conflicted.store(true, Ordering::SeqCst);
    }
}
