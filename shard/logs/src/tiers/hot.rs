//! A core's side of the tiers: when its segments roll over, and what the archive is told of them.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use roundhouse_formats::config::Policy;
use roundhouse_formats::stored::catalog::Pack;
use roundhouse_formats::stored::category::Segment;
use roundhouse_formats::stored::messages::Block;

use crate::category::{Category, State, merged, overlap};
use crate::{Collector, Failure};

#[derive(Clone, Copy)]
pub(crate) struct Rollover {
    bytes: u64,
    count: u64,
    /// In milliseconds.
    age: u64,
}

impl Rollover {
    pub fn new(policy: Option<&Policy>, usual_bytes: u64) -> Self {
        Self {
            bytes: policy.and_then(|it| it.rollover_size).map_or(usual_bytes, |size| size.0),
            count: policy.and_then(|it| it.rollover_count).unwrap_or(u64::MAX),
            age: policy.map_or(u64::MAX, |it| it.rollover_age().as_millis() as u64),
        }
    }

    /// Whether the segment takes no message that arrives at `time`.
    pub fn closes(self, segment: &Segment, time: u64) -> bool {
        segment.bytes >= self.bytes
            || segment.end - segment.first >= self.count
            || time.saturating_sub(segment.first_time) >= self.age
    }
}

/// What the mover needs to know of a category. All of it is committed.
pub(super) struct Survey {
    pub name: Vec<u8>,
    pub kept: Vec<Range<u64>>,
    /// Those with kept messages that are in no pack.
    pub segments: Vec<Segment>,
    pub last_is_open: bool,
}

/// Where a category's messages are, but for its packs.
pub(crate) struct View {
    pub offsets: Range<u64>,
    pub segments: Vec<Segment>,
    pub tail: Vec<Arc<Block>>,
}

impl State {
    /// Whether the built-in store has messages here that no pack has.
    pub(crate) fn keeps_hot(&self, offsets: Range<u64>) -> bool {
        let is_packed =
            |start, end| self.packed.iter().any(|it| it.start <= start && end <= it.end);
        let mut kept = self.standing.kept.iter().filter(|kept| overlap(kept, &offsets));
        kept.any(|kept| !is_packed(kept.start.max(offsets.start), kept.end.min(offsets.end)))
    }

    /// Whether the next message from `offset` on is only in a pack.
    pub(crate) fn is_next_in_pack(&self, offset: u64) -> bool {
        let segment = self.segments.get(self.segments.partition_point(|it| it.end <= offset));
        let next_hot = segment.map_or(self.tail.start().offset, |it| it.first);
        offset < next_hot && self.packed.iter().any(|packed| overlap(packed, &(offset..next_hot)))
    }

    /// The last segment, if a message that arrives at `time` belongs in it.
    pub(crate) fn open_segment(&self, rollover: Rollover, time: u64) -> Option<Segment> {
        let is_packed = |end| self.packed.iter().any(|packed| packed.end == end);
        let is_open = |it: &Segment| {
            it.end == self.tail.start().offset && !rollover.closes(it, time) && !is_packed(it.end)
        };
        self.segments.last().copied().filter(is_open)
    }
}

pub(crate) fn packed_offsets(packs: &[Pack]) -> Vec<Range<u64>> {
    merged(packs.iter().map(|pack| pack.offsets.clone()).collect())
}

impl Collector {
    pub(crate) fn rollover(&self, name: &[u8]) -> Rollover {
        let settings = &self.shared.settings;
        Rollover::new(settings.config.policy_of(name), settings.segment_bytes)
    }

    /// Also writes out the tails that would close a segment.
    pub(super) async fn survey(self: &Rc<Self>, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<Survey> {
        let (mut surveys, now) = (Vec::new(), self.time());
        let describe = async |category: &Rc<Category>| {
            let (state, rollover) = (category.state.borrow(), self.rollover(&category.name));
            if state.packed.is_empty() && !is_wanted(&category.name) {
                return;
            }
            let open = state.open_segment(rollover, now);
            let is_hot = |it: &&Segment| {
                it.end <= state.committed.offset && state.keeps_hot(it.first..it.end)
            };
            let segments = Vec::from_iter(state.segments.iter().filter(is_hot).copied());
            surveys.push(Survey {
                name: category.name.to_vec(),
                kept: state.standing.kept.clone(),
                last_is_open: open.is_some() && open == segments.last().copied(),
                segments,
            });
            let end = state.tail.end.offset;
            let grown =
                state.tail.from(0).next().filter(|_| state.keeps_hot(0..end)).map(|block| {
                    let start = open.unwrap_or(Segment::starting_with(0, &block.head));
                    Segment { end, bytes: start.bytes + state.tail.packed_bytes as u64, ..start }
                });
            drop(state);
            if grown.is_some_and(|segment| rollover.closes(&segment, now)) {
                self.flush(category, end);
            }
        };
        self.each_category(describe).await;
        self.committed().await;
        surveys
    }

    pub(crate) fn view(&self, name: &[u8], from: u64, times: &Range<u64>) -> Result<View, Failure> {
        let category = self.existing(name)?;
        let state = category.state.borrow();
        let start =
            state.segments.partition_point(|it| it.end <= from || it.last_time < times.start);
        let segments = state.segments[start..].iter().take_while(|it| it.first_time < times.end);
        Ok(View {
            offsets: state.first().max(from)..state.committed.offset,
            segments: segments.copied().collect(),
            tail: state.tail.from(from).filter(|it| it.head.is_within(times)).cloned().collect(),
        })
    }
}
