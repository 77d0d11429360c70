//! One category's state. Serving and recovery change it through the same two methods.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use roundhouse_formats::stored::category::{CategoryState, Cursor, Producer, Segment, Standing};
use roundhouse_formats::stored::journal::{Note, Run};
use roundhouse_formats::stored::messages::Position;
use tokio::sync::Notify;

use crate::follow::{Follower, HeldTarget};
use crate::segments::Hints;
use crate::status::Counters;
use crate::tail::{Pool, Tail};

/// Past twice this many, all but this many are forgotten, the longest silent first.
const PRODUCERS_KEPT: usize = 16384;

pub(crate) struct Category {
    pub name: Box<[u8]>,
    /// Rung when more is committed.
    pub grown: Notify,
    pub state: RefCell<State>,
}

pub(crate) struct State {
    pub segments: Vec<Segment>,
    /// The offsets that the catalog's file has packs for.
    pub packed: Vec<Range<u64>>,
    pub tail: Tail,
    /// Nothing past this is shown to a reader or a store.
    pub committed: Position,
    pub last_time: u64,
    pub standing: Standing,
    pub producers: HashMap<u128, Producer>,
    pub consumers: BTreeMap<Vec<u8>, u64>,
    /// Only recovery needs it: see [`CategoryState::as_of`].
    pub as_of: (u64, u64),

    /// What the configuration asks for. While `is_bound`, the standing says the same, and its
    /// cursors are in the order of the followers.
    pub wants_keeping: bool,
    pub followers: Vec<Rc<Follower>>,
    pub is_bound: bool,
    /// The files that cursors with an intent keep other categories out of.
    pub held: Vec<(u64, HeldTarget)>,
    pub last_followed: Duration,

    /// The tail is to be written up to here, however little that is.
    pub flush_to: u64,
    pub is_being_written: bool,
    pub hints: Hints,
    pub counters: Counters,
}

impl Category {
    pub fn new(stored: CategoryState, pool: Rc<Pool>) -> Rc<Self> {
        let state = State {
            segments: stored.segments,
            packed: Vec::new(),
            tail: Tail::new(pool, stored.stored),
            committed: stored.stored,
            last_time: stored.last_time,
            standing: stored.standing,
            producers: stored.producers.into_iter().map(|it| (it.id, it)).collect(),
            consumers: stored.consumers.into_iter().collect(),
            as_of: stored.as_of,
            wants_keeping: true,
            followers: Vec::new(),
            is_bound: false,
            held: Vec::new(),
            last_followed: Duration::ZERO,
            flush_to: 0,
            is_being_written: false,
            hints: Hints::default(),
            counters: Counters::default(),
        };
        Rc::new(Self { name: stored.name.into(), grown: Notify::new(), state: state.into() })
    }

    pub fn to_stored(&self, as_of: (u64, u64)) -> CategoryState {
        let state = self.state.borrow();
        CategoryState {
            name: self.name.to_vec(),
            as_of,
            stored: state.tail.start(),
            last_time: state.last_time,
            segments: state.segments.clone(),
            standing: state.standing.clone(),
            producers: state.producers.values().copied().collect(),
            consumers: state.consumers.clone().into_iter().collect(),
        }
    }
}

pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// The same offsets, in order and in as few ranges as can be.
pub(crate) fn merged(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        last.end = if touches { last.end.max(next.end) } else { last.end };
        touches
    });
    ranges
}

pub(crate) fn trim(kept: &mut Vec<Range<u64>>, before: u64) {
    kept.retain(|kept| kept.end > before);
    kept.iter_mut().for_each(|kept| kept.start = kept.start.max(before));
}

fn is_awaited(standing: &Standing, end: u64) -> bool {
    standing.cursors.iter().any(|cursor| cursor.position.offset < end)
}

pub(crate) fn is_needed(standing: &Standing, offsets: Range<u64>) -> bool {
    standing.kept.iter().any(|kept| overlap(kept, &offsets)) || is_awaited(standing, offsets.end)
}

impl State {
    #[inline]
    pub fn is_kept(&self) -> bool {
        self.standing.kept.last().is_some_and(|kept| kept.end == u64::MAX)
    }

    /// The oldest offset that anything needs. Readers see none before it.
    pub fn first(&self) -> u64 {
        let kept = self.standing.kept.first().map(|kept| kept.start);
        let followed = self.slowest().map(|position| position.offset);
        kept.into_iter().chain(followed).fold(self.committed.offset, u64::min)
    }

    pub fn slowest(&self) -> Option<Position> {
        self.standing.cursors.iter().map(|cursor| cursor.position).min()
    }

    pub fn cursor(&self, key: u64) -> Option<&Cursor> {
        self.standing.cursors.iter().find(|cursor| cursor.key == key)
    }

    /// `run` starts at the category's end.
    #[inline]
    pub fn append(&mut self, run: &Run<'_>) {
        let packs = self.is_kept();
        self.tail.append(run.stamp, run.count, run.entries, packs);
        self.last_time = run.stamp.time;
        self.note_producer(run);
    }

    #[inline]
    pub fn note_producer(&mut self, run: &Run<'_>) {
        let Some((id, number)) = run.producer else { return };
        let newest = Producer { id, number, end: run.first + run.count };
        let known = self.producers.entry(id).or_insert(newest);
        if known.number < number {
            *known = newest;
        }
        if self.producers.len() > 2 * PRODUCERS_KEPT {
            let mut ends: Vec<_> = self.producers.values().map(|it| it.end).collect();
            let oldest_kept = *ends.select_nth_unstable(PRODUCERS_KEPT).1;
            self.producers.retain(|_, producer| producer.end >= oldest_kept);
        }
    }

    pub fn apply(&mut self, note: Note) {
        match note {
            Note::Standing(standing) => self.standing = standing,
            Note::Cursor(cursor) => {
                if let Some(old) = self.standing.cursors.iter_mut().find(|it| it.key == cursor.key)
                {
                    *old = cursor;
                }
            }
            Note::Consumer(name, Some(offset)) => drop(self.consumers.insert(name, offset)),
            Note::Consumer(name, None) => drop(self.consumers.remove(&name)),
            Note::Attached(offsets, last_time) => {
                let mut kept = std::mem::take(&mut self.standing.kept);
                trim(&mut kept, if self.tail.end.offset == 0 { offsets.start } else { 0 });
                self.tail.skip_to(offsets.end);
                kept.push(offsets);
                (self.standing.kept, self.last_time) =
                    (merged(kept), self.last_time.max(last_time));
            }
        }
        self.tail.drop_while(|offsets| !is_needed(&self.standing, offsets));
    }

    pub fn is_spent(&self, segment: &Segment) -> bool {
        !self.keeps_hot(segment.first..segment.end) && !is_awaited(&self.standing, segment.end)
    }

    pub fn has_spent_segments(&self) -> bool {
        self.segments.iter().any(|segment| self.is_spent(segment))
    }
}
