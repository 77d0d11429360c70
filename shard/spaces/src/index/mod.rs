//! An index: a table of handles, and the order that gives them meaning.

mod hash;
mod tree;

use std::sync::Arc;

use arrayvec::ArrayVec;
use roundhouse_formats::definition::{IndexDef, IndexKind};

use self::hash::HashTable;
use self::tree::Tree;
pub use self::tree::TreeBuilder;
use crate::key::{Order, Probe};
use crate::tuples::{Handle, Tuples};

/// How many lookups overlap their cache misses.
pub const WARM_MAX: usize = 32;
/// How far ahead of a walk its tuples are fetched.
const PREFETCH_DISTANCE: usize = 12;

enum Table {
    Tree(Tree),
    Hash(HashTable),
}

pub struct Index {
    pub def: IndexDef,
    pub order: Arc<Order>,
    table: Table,
}

/// Where a walk starts and which way it goes.
#[derive(Clone, Copy)]
pub struct Start<'a> {
    /// `None` starts at the end of the index.
    pub probe: Option<&'a Probe<'a>>,
    /// Whether tuples equal to the probe are included.
    pub inclusive: bool,
    pub reverse: bool,
}

/// Calls `visit` with each handle and its tuple, fetched ahead of time, until it returns false.
#[inline]
pub fn visit_prefetched<'t>(
    tuples: &'t Tuples,
    handles: &[Handle],
    mut visit: impl FnMut(Handle, &'t [u8]) -> bool,
) -> bool {
    handles.iter().take(PREFETCH_DISTANCE).for_each(|&handle| tuples.prefetch(handle));
    handles.iter().enumerate().all(|(at, &handle)| {
        if let Some(&ahead) = handles.get(at + PREFETCH_DISTANCE) {
            tuples.prefetch(ahead);
        }
        visit(handle, tuples.get(handle))
    })
}

impl Index {
    /// An empty index that is about to get `expected` tuples.
    pub fn new(def: &IndexDef, order: Order, expected: usize) -> Self {
        let table = match def.kind {
            IndexKind::Tree => Table::Tree(Tree::default()),
            IndexKind::Hash => Table::Hash(HashTable::new(expected)),
        };
        Self { def: def.clone(), order: Arc::new(order), table }
    }

    /// See [`HashTable::set_roomy`].
    #[inline]
    pub fn set_roomy(&mut self, roomy: bool) {
        if let Table::Hash(table) = &mut self.table {
            table.set_roomy(roomy);
        }
    }

    pub fn set_tree(&mut self, builder: TreeBuilder) {
        self.table = Table::Tree(builder.finish());
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        match &self.table {
            Table::Tree(tree) => tree.bytes(),
            Table::Hash(table) => table.bytes(),
        }
    }

    /// Says of an entry of the probe's rank whether it comes before the probe.
    #[inline(always)]
    fn before<'a>(
        order: &'a Order,
        tuples: &'a Tuples,
        probe: &'a Probe<'_>,
        if_equal: bool,
    ) -> impl Fn(Handle) -> bool + 'a {
        move |handle| match probe.rank_decides {
            true => if_equal,
            false => Self::is_before(order, tuples.get(handle), probe, if_equal),
        }
    }

    #[inline(never)]
    fn is_before(order: &Order, tuple: &[u8], probe: &Probe<'_>, if_equal: bool) -> bool {
        let standing = order.compare(tuple, probe);
        standing.is_lt() || if_equal && standing.is_eq()
    }

    /// The first tuple that matches `probe`.
    #[inline(always)]
    pub fn find(&self, tuples: &Tuples, probe: &Probe<'_>) -> Option<Handle> {
        let matches = |handle| {
            probe.rank_decides || self.order.compare_values(tuples.get(handle), probe).is_eq()
        };
        match &self.table {
            Table::Hash(table) => table.find(probe.rank, matches),
            Table::Tree(tree) => {
                let (rank, handle) =
                    tree.seek(probe.rank, Self::before(&self.order, tuples, probe, false))?;
                (rank == probe.rank && matches(handle)).then_some(handle)
            }
        }
    }

    /// Brings into the cache what lookups of these ranks will read. Returns the likely match of
    /// each: with none, no tuple has that rank.
    #[inline]
    pub fn warm(
        &self,
        tuples: &Tuples,
        ranks: &ArrayVec<u64, WARM_MAX>,
    ) -> [Option<Handle>; WARM_MAX] {
        let mut likely = [None; WARM_MAX];
        let mut found = |which: usize, handle| {
            tuples.prefetch(handle);
            likely[which] = Some(handle);
        };
        match &self.table {
            Table::Tree(tree) => tree.warm(ranks, found),
            Table::Hash(table) => {
                ranks.iter().for_each(|&rank| table.prefetch(rank));
                for (which, &rank) in ranks.iter().enumerate() {
                    table.find(rank, |_| true).into_iter().for_each(|handle| found(which, handle));
                }
            }
        }
        likely
    }

    /// The first half of [`warm`](Self::warm), where that can be done a rank at a time.
    #[inline(always)]
    pub fn prefetch(&self, rank: u64) {
        if let Table::Hash(table) = &self.table {
            table.prefetch(rank);
        }
    }

    /// The other half.
    #[inline(always)]
    pub fn warm_prefetched(&self, tuples: &Tuples, ranks: impl Iterator<Item = u64>) {
        match &self.table {
            Table::Tree(_) => drop(self.warm(tuples, &ranks.collect())),
            Table::Hash(table) => ranks
                .filter_map(|rank| table.find(rank, |_| true))
                .for_each(|handle| tuples.prefetch(handle)),
        }
    }

    /// Some tuple. Every one can come up, but not quite equally often.
    pub fn sample(&self, seed: u64) -> Option<Handle> {
        let spread = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        match &self.table {
            Table::Tree(tree) => tree.sample(spread).map(|(_, handle)| handle),
            Table::Hash(table) => [spread, 0].into_iter().find_map(|from| {
                let mut found = None;
                table.scan(from, |_| false, |handle| found.replace(handle).is_some());
                found
            }),
        }
    }

    /// Up to `count` tuples from `start` on. A TREE stops early where the rank leaves `only_rank`.
    pub fn collect(
        &self,
        tuples: &Tuples,
        start: Start<'_>,
        only_rank: Option<u64>,
        count: usize,
    ) -> Vec<Handle> {
        let mut handles =
            Vec::with_capacity(count.min(if only_rank.is_some() { 16 } else { 1024 }));
        let mut take = |handle| {
            handles.push(handle);
            handles.len() < count
        };
        let rank = start.probe.map_or(if start.reverse { u64::MAX } else { 0 }, |probe| probe.rank);
        let before = |handle| match start.probe {
            Some(probe) => {
                Self::before(&self.order, tuples, probe, start.inclusive == start.reverse)(handle)
            }
            None => start.reverse,
        };
        match &self.table {
            Table::Hash(table) => table.scan(rank, before, take),
            Table::Tree(tree) => {
                tree.scan(rank, before, start.reverse, |(rank, handle)| {
                    only_rank.is_none_or(|only| only == rank) && take(handle)
                });
            }
        }
        handles
    }

    /// Up to `count` tuples that follow the tuple `after`, which need not be in the index.
    pub fn collect_after(
        &self,
        tuples: &Tuples,
        after: Option<&[u8]>,
        reverse: bool,
        count: usize,
    ) -> Vec<Handle> {
        let probe = after.map(|tuple| self.order.probe_tuple(tuple));
        self.collect(
            tuples,
            Start { probe: probe.as_ref(), inclusive: false, reverse },
            None,
            count,
        )
    }

    /// Whether a tuple other than `own` has the key of `tuple`, where that is not allowed.
    #[inline]
    pub fn conflicts(&self, tuples: &Tuples, tuple: &[u8], own: Option<Handle>) -> bool {
        if !self.def.unique {
            return false;
        }
        let key = self.order.probe_own_key(tuple);
        let unchanged =
            own.is_some_and(|own| self.order.compare_values(tuples.get(own), &key).is_eq());
        !unchanged && !self.order.has_null(&key) && self.find(tuples, &key).is_some()
    }

    /// `probe` stands for the tuple, which is not read through `handle`.
    #[inline]
    pub fn insert(&mut self, tuples: &Tuples, probe: &Probe<'_>, handle: Handle) {
        let (order, before) = (&self.order, Self::before(&self.order, tuples, probe, false));
        match &mut self.table {
            Table::Tree(tree) => tree.insert((probe.rank, handle), before),
            Table::Hash(table) => table.insert(probe.rank, handle, before, |words| {
                let (handles, mut words) =
                    (words.iter().map(|&word| Handle(word)).collect::<Vec<_>>(), words.iter_mut());
                visit_prefetched(tuples, &handles, |_, tuple| {
                    words.next().map(|word| *word = order.probe_tuple(tuple).rank).is_some()
                });
            }),
        }
    }

    #[inline]
    pub fn repoint(&mut self, tuples: &Tuples, probe: &Probe<'_>, old: Handle, new: Handle) {
        match &mut self.table {
            _ if old == new => {}
            Table::Tree(tree) => tree.repoint(
                (probe.rank, old),
                Self::before(&self.order, tuples, probe, false),
                new,
            ),
            Table::Hash(table) => table.repoint(probe.rank, old, new),
        }
    }

    #[inline]
    pub fn remove(&mut self, tuples: &Tuples, probe: &Probe<'_>, handle: Handle) {
        match &mut self.table {
            Table::Tree(tree) => {
                tree.remove((probe.rank, handle), Self::before(&self.order, tuples, probe, false))
            }
            Table::Hash(table) => table.remove(probe.rank, handle),
        }
    }

    /// Takes out `old`, whose tuple must still be stored, and puts in `new`. Reports each key that
    /// this touches.
    pub fn exchange(
        &mut self,
        tuples: &Tuples,
        old: Option<Handle>,
        new: Option<(Handle, &[u8])>,
        mut touched: impl FnMut(&Order, &Probe<'_>),
    ) {
        let new = new.map(|(handle, tuple)| (handle, self.order.probe_tuple(tuple)));
        if let Some((_, probe)) = &new {
            touched(&self.order, probe);
        }
        if let Some(old) = old {
            if let Some((new, probe)) = &new
                && self.order.compare_values(tuples.get(old), probe).is_eq()
            {
                return self.repoint(tuples, probe, old, *new);
            }
            let probe = self.order.probe_tuple(tuples.get(old));
            touched(&self.order, &probe);
            self.remove(tuples, &probe, old);
        }
        if let Some((handle, probe)) = &new {
            self.insert(tuples, probe, *handle);
        }
    }

    /// Frees a little of an index that is being thrown away, and returns how much.
    pub fn shed(&mut self) -> Option<usize> {
        match &mut self.table {
            Table::Tree(tree) => tree.shed(),
            Table::Hash(table) => table.shed(),
        }
    }
}
