//! Reading single tuples by a whole unique key, many at a time. Most requests are these.

use arrayvec::ArrayVec;
use roundhouse_formats::msgpack::Reader;

use super::Space;
use crate::index::WARM_MAX;

impl Space {
    /// What [`warm_across`](Self::warm_across) needs of a primary key, if it is one.
    #[inline]
    pub fn rank_of(&self, key: &[u8]) -> Option<u64> {
        self.indexes.first()?.order.probe_key(key, false).ok().map(|probe| probe.rank)
    }

    /// As [`warm`](Self::warm), for lookups by primary key that may each be in another space.
    #[inline]
    pub fn warm_across(lookups: &[(&Self, u64)]) {
        lookups.iter().for_each(|(space, rank)| space.indexes[0].prefetch(*rank));
        for lookups in lookups.chunk_by(|(a, _), (b, _)| std::ptr::eq(*a, *b)) {
            let Self { indexes, tuples, .. } = lookups[0].0;
            indexes[0].warm_prefetched(tuples, lookups.iter().map(|(_, rank)| *rank));
        }
    }

    /// Calls `answer` for each of the first keys with its tuple and the log position that a reply
    /// waits for, until that returns false. It also stops before a key that could match several
    /// tuples or is not valid, which [`select`](Self::select) deals with.
    #[inline]
    pub fn get_each<'k>(
        &mut self,
        index: u32,
        keys: impl Iterator<Item = &'k [u8]> + Clone,
        committed: u64,
        mut answer: impl FnMut(Option<&[u8]>, u64) -> bool,
    ) {
        let (moment, is_tracked) = (self.moment(), self.removes_tuples());
        let Self { indexes, tuples, pending, recency, .. } = self;
        let Some(index) = indexes.iter().find(|candidate| candidate.def.id == index) else {
            return;
        };
        let order = &*index.order;
        if order.all_parts() != order.own_parts() || !index.def.unique {
            return;
        }
        let mut ranks = ArrayVec::new();
        for key in keys.clone().take(WARM_MAX) {
            match order.probe_key(key, false) {
                Ok(probe) if Reader::new(key).array() == Ok(order.own_parts() as u32) => {
                    ranks.push(probe.rank)
                }
                _ => break,
            }
        }
        let likely = index.warm(tuples, &ranks);
        let any_pending = pending.last() > committed;
        pending.forget_through(committed);
        for (key, likely) in keys.zip(&likely[..ranks.len()]) {
            let Ok(probe) = order.probe_key(key, false) else { return };
            let mut found = match likely.map(|handle| (handle, tuples.get(handle))) {
                Some((_, other))
                    if !probe.rank_decides && order.compare_values(other, &probe).is_ne() =>
                {
                    index.find(tuples, &probe).map(|handle| (handle, tuples.get(handle)))
                }
                found => found,
            };
            if is_tracked {
                found.take_if(|(_, tuple)| moment.is_some_and(|now| now.has_expired(tuple)));
                if let (Some(recency), Some((handle, _))) = (&mut *recency, found) {
                    recency.note_read(tuples, handle);
                }
            }
            if !answer(
                found.map(|(_, tuple)| tuple),
                if any_pending { pending.of_key(order.fingerprint(&probe)) } else { 0 },
            ) {
                return;
            }
        }
    }
}
