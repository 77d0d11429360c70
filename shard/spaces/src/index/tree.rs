//! A B+tree of tuple handles. Each entry keeps its rank, so that most comparisons read no tuple.
//!
//! A place in the tree is given as a rank and a function that says, of entries with that very rank,
//! whether they come before the place.

use arrayvec::ArrayVec;

use crate::tuples::{Handle, prefetch};

/// Makes a leaf exactly eight cache lines.
const CAPACITY: usize = 39;
const LEN_MIN: usize = CAPACITY / 3;
/// A full node shares with a neighbour that has this much room, which keeps nodes about 80% full.
const ROOM_TO_SHARE: usize = 4;

pub type Entry = (u64, Handle);

#[repr(C, align(64))]
struct Entries {
    /// `u64::MAX` past `len`, so that a search needs no bounds.
    ranks: [u64; CAPACITY],
    len: u8,
    high: [u8; CAPACITY],
    low: [u32; CAPACITY],
}

impl Entries {
    const EMPTY: Self =
        Self { ranks: [u64::MAX; CAPACITY], len: 0, high: [0; CAPACITY], low: [0; CAPACITY] };

    #[inline(always)]
    fn len(&self) -> usize {
        self.len.into()
    }

    #[inline(always)]
    fn handle(&self, at: usize) -> Handle {
        Handle(u64::from(self.high[at]) << 32 | u64::from(self.low[at]))
    }

    #[inline(always)]
    fn get(&self, at: usize) -> Entry {
        (self.ranks[at], self.handle(at))
    }

    fn last(&self) -> Entry {
        self.get(self.len() - 1)
    }

    #[inline(always)]
    fn set(&mut self, at: usize, (rank, handle): Entry) {
        (self.ranks[at], self.high[at], self.low[at]) =
            (rank, (handle.0 >> 32) as u8, handle.0 as u32);
    }

    /// Moves the entries from `from` on so that they start at `to`.
    #[inline]
    fn shift(&mut self, from: usize, to: usize) {
        let (len, new_len) = (self.len(), self.len() + to - from);
        if from < len {
            self.ranks.copy_within(from..len, to);
            self.high.copy_within(from..len, to);
            self.low.copy_within(from..len, to);
        }
        self.ranks[new_len.min(len)..len].fill(u64::MAX);
        self.len = new_len as u8;
    }

    #[inline]
    fn insert(&mut self, at: usize, entry: Entry) {
        self.shift(at, at + 1);
        self.set(at, entry);
    }

    /// Moves `count` entries, starting at `from`, to `to` in `other`.
    fn transfer(&mut self, from: usize, count: usize, other: &mut Self, to: usize) {
        other.shift(to, to + count);
        (0..count).for_each(|step| other.set(to + step, self.get(from + step)));
        self.shift(from + count, from);
    }

    /// The number of entries of a lower rank, without a branch that could be mispredicted.
    #[inline(always)]
    fn count_below(&self, rank: u64) -> usize {
        let below = |at: usize| usize::from(self.ranks[at] < rank);
        let group = 8 * (below(7) + below(15) + below(23) + below(31));
        group + (0..7).map(|step| below(group + step)).sum::<usize>()
    }

    /// The number of entries before the place.
    #[inline(always)]
    fn search(&self, rank: u64, before: &impl Fn(Handle) -> bool) -> usize {
        let mut low = self.count_below(rank);
        if low >= self.len() || self.ranks[low] != rank || !before(self.handle(low)) {
            return low;
        }
        low += 1;
        let mut high = rank.checked_add(1).map_or(self.len(), |next| self.count_below(next));
        while low < high {
            let middle = (low + high) / 2;
            (low, high) =
                if before(self.handle(middle)) { (middle + 1, high) } else { (low, middle) };
        }
        low
    }
}

#[repr(C)]
struct Inner {
    /// The last entry under each child.
    lasts: Entries,
    children: ArrayVec<Node, CAPACITY>,
}

enum Node {
    Leaf(Box<Entries>),
    Inner(Box<Inner>),
}

impl Node {
    #[inline(always)]
    fn entries(&self) -> &Entries {
        match self {
            Self::Leaf(entries) => entries,
            Self::Inner(inner) => &inner.lasts,
        }
    }

    /// Loads at once the cache lines that a search would miss one after another.
    #[inline(always)]
    fn prefetch(&self) {
        self.entries().ranks.iter().step_by(8).for_each(prefetch);
        if let Self::Leaf(leaf) = self {
            [&leaf.low[0], &leaf.low[16], &leaf.low[32]].into_iter().for_each(prefetch);
        }
    }

    fn bytes(&self) -> usize {
        if matches!(self, Self::Leaf(_)) { size_of::<Entries>() } else { size_of::<Inner>() }
    }

    fn parent_of(children: impl IntoIterator<Item = Self>) -> Self {
        let mut inner = Box::new(Inner { lasts: Entries::EMPTY, children: ArrayVec::new() });
        for child in children {
            inner.lasts.insert(inner.children.len(), child.entries().last());
            inner.children.push(child);
        }
        Self::Inner(inner)
    }

    fn transfer(&mut self, from: usize, count: usize, other: &mut Self, to: usize) {
        match (self, other) {
            (Self::Leaf(source), Self::Leaf(target)) => source.transfer(from, count, target, to),
            (Self::Inner(source), Self::Inner(target)) => {
                source.lasts.transfer(from, count, &mut target.lasts, to);
                target.children.extend(source.children.drain(from..from + count));
                target.children[to..].rotate_right(count);
            }
            _ => unreachable!("siblings are at the same depth"),
        }
    }
}

impl Inner {
    fn len_of(&self, child: usize) -> usize {
        self.children[child].entries().len()
    }

    /// Moves entries between child `left` and the next, until `left` has `len` of them.
    fn balance(&mut self, left: usize, len: usize) {
        let [first, second] = &mut self.children[left..left + 2] else {
            unreachable!("two children")
        };
        let had = first.entries().len();
        if len < had {
            first.transfer(len, had - len, second, 0);
        } else {
            second.transfer(0, len - had, first, had);
        }
        self.lasts.set(left, first.entries().last());
    }

    /// Makes room in a full child, and returns the bytes that this allocated.
    fn relieve(&mut self, child: usize, appending: bool) -> usize {
        let neighbours =
            [child.wrapping_sub(1), child + 1].into_iter().filter(|&at| at < self.children.len());
        if let Some(roomy) =
            neighbours.into_iter().find(|&at| self.len_of(at) + ROOM_TO_SHARE <= CAPACITY)
        {
            self.balance(child.min(roomy), (CAPACITY + self.len_of(roomy)) / 2);
            return 0;
        }
        let sibling = match self.children[child] {
            Node::Leaf(_) => Node::Leaf(Box::new(Entries::EMPTY)),
            Node::Inner(_) => Node::parent_of([]),
        };
        self.children.insert(child + 1, sibling);
        self.lasts.insert(child + 1, self.lasts.get(child));
        // Keys that arrive in order never come back to fill the left half.
        self.balance(child, if appending { CAPACITY - 2 } else { CAPACITY / 2 });
        self.children[child].bytes()
    }

    /// Mends a child that has lost an entry, and returns the bytes that this freed.
    fn mend(&mut self, child: usize) -> usize {
        let len = self.len_of(child);
        if len > 0 {
            self.lasts.set(child, self.children[child].entries().last());
        }
        let mut emptied = child;
        if len > 0 {
            if len >= LEN_MIN || self.children.len() == 1 {
                return 0;
            }
            let left = child.min(self.children.len() - 2);
            let total = self.len_of(left) + self.len_of(left + 1);
            if total + ROOM_TO_SHARE > CAPACITY {
                self.balance(left, total / 2);
                return 0;
            }
            self.balance(left, total);
            emptied = left + 1;
        }
        self.lasts.shift(emptied + 1, emptied);
        self.children.remove(emptied).bytes()
    }
}

pub struct Tree {
    root: Node,
    bytes: usize,
    /// Subtrees that [`shed`](Self::shed) has yet to free.
    debris: Vec<Node>,
}

impl Default for Tree {
    fn default() -> Self {
        Self {
            root: Node::Leaf(Box::new(Entries::EMPTY)),
            bytes: size_of::<Entries>(),
            debris: Vec::new(),
        }
    }
}

impl Tree {
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// An entry that `choices` picks, a digit for each level.
    pub fn sample(&self, mut choices: u64) -> Option<Entry> {
        let mut node = &self.root;
        loop {
            let len = node.entries().len() as u64;
            let at = choices.checked_rem(len)? as usize;
            match node {
                Node::Inner(inner) => (node, choices) = (&inner.children[at], choices / len),
                Node::Leaf(leaf) => return Some(leaf.get(at)),
            }
        }
    }

    /// The first entry at or after the place.
    #[inline(always)]
    pub fn seek(&self, rank: u64, before: impl Fn(Handle) -> bool) -> Option<Entry> {
        let mut node = &self.root;
        loop {
            let at = node.entries().search(rank, &before);
            match node {
                Node::Inner(inner) => {
                    node = inner.children.get(at)?;
                    node.prefetch();
                }
                Node::Leaf(leaf) => return (at < leaf.len()).then(|| leaf.get(at)),
            }
        }
    }

    /// Walks towards each of `ranks` a level at a time, so that their cache misses overlap, and
    /// reports the first entry that has it.
    #[inline]
    pub fn warm<const N: usize>(
        &self,
        ranks: &ArrayVec<u64, N>,
        mut found: impl FnMut(usize, Handle),
    ) {
        let mut nodes: ArrayVec<&Node, N> = ranks.iter().map(|_| &self.root).collect();
        while let Some(Node::Inner(_)) = nodes.first() {
            for (node, &rank) in nodes.iter_mut().zip(ranks) {
                let Node::Inner(inner) = node else {
                    unreachable!("all leaves are at the same depth")
                };
                *node =
                    &inner.children[inner.lasts.count_below(rank).min(inner.children.len() - 1)];
                node.prefetch();
            }
        }
        for (which, (node, &rank)) in nodes.iter().zip(ranks).enumerate() {
            let (leaf, at) = (node.entries(), node.entries().count_below(rank));
            if at < leaf.len() && leaf.ranks[at] == rank {
                found(which, leaf.handle(at));
            }
        }
    }

    /// Visits the entries from the place on, or back from it, until `visit` returns false.
    pub fn scan(
        &self,
        rank: u64,
        before: impl Fn(Handle) -> bool,
        reverse: bool,
        mut visit: impl FnMut(Entry) -> bool,
    ) {
        fn under(
            node: &Node,
            place: Option<&dyn Fn(&Entries) -> usize>,
            reverse: bool,
            visit: &mut impl FnMut(Entry) -> bool,
        ) -> bool {
            let len = node.entries().len();
            let at = place.map_or(if reverse { len } else { 0 }, |place| place(node.entries()));
            let Node::Inner(inner) = node else {
                let visit_at = |at| visit(node.entries().get(at));
                return if reverse { (0..at).rev().all(visit_at) } else { (at..len).all(visit_at) };
            };
            let descend = |child| {
                under(&inner.children[child], place.filter(|_| child == at), reverse, visit)
            };
            if reverse { (0..len.min(at + 1)).rev().all(descend) } else { (at..len).all(descend) }
        }
        under(&self.root, Some(&|entries| entries.search(rank, &before)), reverse, &mut visit);
    }

    #[inline]
    pub fn insert(&mut self, entry: Entry, before: impl Fn(Handle) -> bool) {
        if self.root.entries().len() == CAPACITY {
            self.root = Node::parent_of([std::mem::replace(&mut self.root, Self::default().root)]);
            self.bytes += self.root.bytes();
        }
        let mut node = &mut self.root;
        loop {
            let mut at = node.entries().search(entry.0, &before);
            let inner = match node {
                Node::Leaf(leaf) => return leaf.insert(at, entry),
                Node::Inner(inner) => inner,
            };
            let last = inner.children.len() - 1;
            if inner.len_of(at.min(last)) == CAPACITY {
                self.bytes += inner.relieve(at.min(last), at > last);
                at = inner.lasts.search(entry.0, &before);
            }
            if at == inner.children.len() {
                at -= 1;
                inner.lasts.set(at, entry);
            }
            node = &mut inner.children[at];
        }
    }

    /// Points the entry at the place to `new`.
    #[inline]
    pub fn repoint(&mut self, (rank, old): Entry, before: impl Fn(Handle) -> bool, new: Handle) {
        let mut node = &mut self.root;
        loop {
            let at = node.entries().search(rank, &before);
            match node {
                Node::Leaf(leaf) => {
                    assert_eq!(leaf.handle(at), old, "the entry is in the tree");
                    return leaf.set(at, (rank, new));
                }
                Node::Inner(inner) => {
                    if inner.lasts.handle(at) == old {
                        inner.lasts.set(at, (rank, new));
                    }
                    node = &mut inner.children[at];
                }
            }
        }
    }

    /// Removes the entry at the place.
    pub fn remove(&mut self, entry: Entry, before: impl Fn(Handle) -> bool) {
        fn under(node: &mut Node, entry: Entry, before: &impl Fn(Handle) -> bool) -> usize {
            let at = node.entries().search(entry.0, before);
            match node {
                Node::Inner(inner) => {
                    under(&mut inner.children[at], entry, before) + inner.mend(at)
                }
                Node::Leaf(leaf) => {
                    assert_eq!(leaf.get(at), entry, "the entry is in the tree");
                    leaf.shift(at + 1, at);
                    0
                }
            }
        }
        self.bytes -= under(&mut self.root, entry, &before);
        while let Node::Inner(root) = &mut self.root
            && root.children.len() == 1
        {
            self.root = root.children.remove(0);
            self.bytes -= size_of::<Inner>();
        }
    }

    /// Frees a few nodes of a tree that is being thrown away, and returns their size.
    pub fn shed(&mut self) -> Option<usize> {
        if let Node::Inner(root) = &mut self.root {
            self.debris.extend(root.children.drain(..));
        }
        let mut node = self.debris.pop()?;
        if let Node::Inner(inner) = &mut node {
            self.debris.extend(inner.children.drain(..));
        }
        Some(node.bytes())
    }
}

/// Builds a tree from entries in order, without a search or a split.
#[derive(Default)]
pub struct TreeBuilder {
    leaves: Vec<Node>,
}

impl TreeBuilder {
    #[inline]
    pub fn last(&self) -> Option<Entry> {
        self.leaves.last().map(|leaf| leaf.entries().last())
    }

    #[inline]
    pub fn push(&mut self, entry: Entry) {
        match self.leaves.last_mut() {
            // One place is left, so that the first insert after a restart splits nothing.
            Some(Node::Leaf(leaf)) if leaf.len() < CAPACITY - 1 => leaf.insert(leaf.len(), entry),
            _ => {
                self.leaves.push(Node::Leaf(Box::new(Entries::EMPTY)));
                self.push(entry);
            }
        }
    }

    pub fn finish(self) -> Tree {
        let (mut level, mut bytes) = (self.leaves, 0);
        loop {
            bytes += level.iter().map(Node::bytes).sum::<usize>();
            if level.len() <= 1 {
                return level.pop().map_or_else(Tree::default, |root| Tree {
                    root,
                    bytes,
                    debris: Vec::new(),
                });
            }
            let (parents, mut children) = (level.len().div_ceil(CAPACITY - 1), level.into_iter());
            level = (0..parents)
                .map(|_| Node::parent_of(children.by_ref().take(CAPACITY - 1)))
                .collect();
        }
    }
}
