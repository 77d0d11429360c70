//! A frozen read view: a walk over an index as it was, while writes go on.
//!
//! Nothing is copied up front. A tuple that the walk has yet to reach is copied when it is
//! overwritten or deleted, and tuples that are new since the freeze are skipped.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use crate::index::{Index, visit_prefetched};
use crate::key::Order;
use crate::tuples::{Handle, HandleSet, Tuples};

/// Chosen by whoever opens the view, and unique among a space's open views.
pub type ViewId = u64;

/// Tuples back to back: about as many as one slice of background work can handle.
#[derive(Default)]
pub struct Piece {
    pub bytes: Vec<u8>,
    pub count: u64,
    /// Whether they continue a run in the order of the index.
    pub in_order: bool,
}

impl Piece {
    pub(crate) const BYTES: usize = 48 << 10;

    #[inline]
    pub(crate) fn push(&mut self, tuple: &[u8]) {
        self.bytes.extend_from_slice(tuple);
        self.count += 1;
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.bytes.len() >= Self::BYTES
    }
}

/// A tuple that left the index before the walk came to it.
struct Preserved {
    tuple: Box<[u8]>,
    order: Arc<Order>,
    reverse: bool,
}

impl Preserved {
    fn comes_before(&self, tuple: &[u8]) -> bool {
        is_later(&self.order, self.reverse, tuple, &self.tuple)
    }
}

fn is_later(order: &Order, reverse: bool, tuple: &[u8], than: &[u8]) -> bool {
    order.compare(tuple, &order.probe_tuple(than))
        == if reverse { Ordering::Less } else { Ordering::Greater }
}

impl Ord for Preserved {
    /// The heap's greatest is the one that the walk meets first. No two have the same key.
    fn cmp(&self, other: &Self) -> Ordering {
        if self.comes_before(&other.tuple) { Ordering::Greater } else { Ordering::Less }
    }
}

impl PartialOrd for Preserved {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Preserved {
    fn eq(&self, other: &Self) -> bool {
        self.tuple == other.tuple
    }
}

impl Eq for Preserved {}

pub struct View {
    pub order: Arc<Order>,
    reverse: bool,
    /// The last tuple that the walk has passed.
    cursor: Option<Vec<u8>>,
    newcomers: HandleSet,
    preserved: BinaryHeap<Preserved>,
    /// For a reader that takes tuples in any order: what would be in `preserved`, in pieces that
    /// each hold tuples back to back. It can take them at any time, so the view needs little memory.
    pub displaced: Option<VecDeque<Piece>>,
}

impl View {
    pub fn ordered(index: &Index, reverse: bool, after: Option<Vec<u8>>) -> Self {
        let order = index.order.clone();
        Self {
            order,
            reverse,
            cursor: after,
            newcomers: HandleSet::default(),
            preserved: BinaryHeap::new(),
            displaced: None,
        }
    }

    pub fn unordered(index: &Index) -> Self {
        Self { displaced: Some(Default::default()), ..Self::ordered(index, false, None) }
    }

    /// Called before the space changes. `new` may be the same handle as `old`.
    pub fn note_change(&mut self, tuples: &Tuples, old: Option<Handle>, new: Option<Handle>) {
        if let Some(old) =
            old.filter(|&old| !self.newcomers.contains(old)).map(|old| tuples.get(old))
            && self
                .cursor
                .as_ref()
                .is_none_or(|cursor| is_later(&self.order, self.reverse, old, cursor))
        {
            match &mut self.displaced {
                Some(pieces) => {
                    if pieces.back().is_none_or(Piece::is_full) {
                        pieces.push_back(Piece::default());
                    }
                    pieces.back_mut().expect("one was added").push(old);
                }
                None => self.preserved.push(Preserved {
                    tuple: old.into(),
                    order: self.order.clone(),
                    reverse: self.reverse,
                }),
            }
        }
        if let Some(new) = new {
            self.newcomers.insert(new);
        }
    }

    /// Takes up to `steps` steps, or until `visit` returns false. Returns whether the walk is over.
    pub fn advance(
        &mut self,
        index: &Index,
        tuples: &Tuples,
        steps: usize,
        mut visit: impl FnMut(&[u8]) -> bool,
    ) -> bool {
        let handles = index.collect_after(tuples, self.cursor.as_deref(), self.reverse, steps);
        let (mut last_live, mut steps_left) = (None, steps);
        let Self { preserved, cursor, newcomers, .. } = self;
        // Visits the preserved tuples before `live`, then `live`. With none, all that are preserved.
        let mut step = |live: Option<(Handle, &[u8])>, last_live: &mut Option<Handle>| {
            while preserved.peek().is_some_and(|next| {
                live.is_none_or(|(handle, tuple)| {
                    // A newcomer may have the very key of a preserved tuple, which must not be left behind.
                    next.comes_before(tuple)
                        || newcomers.contains(handle)
                            && !is_later(&next.order, next.reverse, &next.tuple, tuple)
                })
            }) {
                let tuple = preserved.pop().expect("just seen").tuple;
                let wanted = visit(&tuple);
                (*cursor, *last_live) = (Some(tuple.into()), None);
                steps_left -= 1;
                if !wanted || steps_left == 0 {
                    return false;
                }
            }
            live.is_none_or(|(handle, tuple)| {
                *last_live = Some(handle);
                newcomers.contains(handle) || visit(tuple)
            })
        };
        let over = visit_prefetched(tuples, &handles, |handle, tuple| {
            step(Some((handle, tuple)), &mut last_live)
        }) && handles.len() < steps
            && step(None, &mut last_live);
        if let Some(handle) = last_live {
            self.cursor = Some(tuples.get(handle).to_vec());
        }
        over
    }
}
