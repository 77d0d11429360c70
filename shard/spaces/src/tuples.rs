//! The tuple allocator: pages of equal slots, which belong to one space and move with it.

use std::collections::BTreeSet;
use std::ops::Range;

const SLOT_BITS: u32 = 12;
const PAGE_BYTES_MAX: usize = 64 << 10;
/// A class starts with small pages, so that a small space stays small.
const PAGE_BYTES_MIN: usize = 1 << 10;
/// Each length up to this has a class of its own, so its tuples need no header.
const EXACT_BYTES_MAX: usize = 128;
/// A longer tuple gets a page to itself.
const SHARED_BYTES_MAX: usize = (8 << 10) - LENGTH_BYTES;
const LENGTH_BYTES: usize = 2;
const OWN_PAGE: u16 = 0;

/// Names a tuple in 40 bits: its page, then its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u64);

impl Handle {
    pub const BITS: u32 = 40;

    #[inline]
    pub fn new(page: usize, slot: usize) -> Self {
        Self((page as u64) << SLOT_BITS | slot as u64)
    }

    #[inline]
    pub fn page(self) -> usize {
        (self.0 >> SLOT_BITS) as usize
    }

    #[inline]
    pub fn slot(self) -> usize {
        self.0 as usize % (1 << SLOT_BITS)
    }
}

/// Starts loading the cache line that holds `value`.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch<T>(value: &T) {
    // SAFETY: a prefetch has no effect that a program can observe, and every x86-64 has SSE.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(
            std::ptr::from_ref(value).cast(),
            std::arch::x86_64::_MM_HINT_T0,
        );
    }
    // SAFETY: a prefetch has no effect that a program can observe.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
}

/// The class for a tuple of `len` bytes, and the size of its slots.
#[inline]
fn class_of(len: usize) -> (u16, usize) {
    if len <= EXACT_BYTES_MAX {
        return (len as u16, len);
    }
    if len > SHARED_BYTES_MAX {
        return (OWN_PAGE, len);
    }
    // Eight classes to each doubling.
    let last_byte = len + LENGTH_BYTES - 1;
    let shift = last_byte.ilog2() as usize - 3;
    let steps = (last_byte >> shift) + 1;
    ((EXACT_BYTES_MAX + shift * 8 + steps - 40) as u16, steps << shift)
}

/// What a read needs of a page; the rest is in [`Occupancy`], off the read path's cache lines.
#[derive(Default)]
pub struct Page {
    bytes: Box<[u8]>,
    slot_bytes: u32,
    class: u16,
}

#[derive(Default)]
struct Occupancy {
    /// A set bit is a free slot.
    free: Box<[u64]>,
    /// No earlier word has a free slot.
    first_word: usize,
    slots: usize,
    used: usize,
}

#[derive(Default)]
struct Class {
    /// Pages with a free slot. Allocation takes from the first and compaction from the last.
    open: BTreeSet<u32>,
    slots: usize,
    free_slots: usize,
    slot_bytes: usize,
}

impl Class {
    fn is_sparse(&self) -> bool {
        self.free_slots * self.slot_bytes > 2 * PAGE_BYTES_MAX && self.free_slots > self.slots / 32
    }
}

#[derive(Default)]
pub struct Tuples {
    pages: Vec<Page>,
    occupancy: Vec<Occupancy>,
    unused_pages: Vec<u32>,
    classes: Vec<Class>,
    count: usize,
    payload_bytes: usize,
    allocated_bytes: usize,
    /// Some class may be worth compacting.
    sparse: bool,
}

impl Tuples {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn payload_bytes(&self) -> usize {
        self.payload_bytes
    }

    #[inline]
    pub fn allocated_bytes(&self) -> usize {
        self.allocated_bytes
    }

    #[inline(always)]
    pub fn get(&self, handle: Handle) -> &[u8] {
        let page = &self.pages[handle.page()];
        let slot =
            &page.bytes[handle.slot() * page.slot_bytes as usize..][..page.slot_bytes as usize];
        if usize::from(page.class) <= EXACT_BYTES_MAX {
            return slot;
        }
        &slot[LENGTH_BYTES..][..u16::from_le_bytes([slot[0], slot[1]]).into()]
    }

    #[inline(always)]
    pub fn prefetch(&self, handle: Handle) {
        let page = &self.pages[handle.page()];
        let start = handle.slot() * page.slot_bytes as usize;
        prefetch(&page.bytes[start]);
        prefetch(&page.bytes[start + page.slot_bytes.min(128) as usize - 1]);
    }

    /// Whether `tuple` can take the place of the tuple at `handle`.
    #[inline]
    pub fn fits(&self, handle: Handle, tuple: &[u8]) -> bool {
        class_of(tuple.len())
            == (self.pages[handle.page()].class, self.pages[handle.page()].slot_bytes as usize)
    }

    #[inline]
    pub fn overwrite(&mut self, handle: Handle, tuple: &[u8]) {
        self.payload_bytes -= self.get(handle).len();
        self.fill(handle, tuple);
    }

    #[inline]
    fn fill(&mut self, handle: Handle, tuple: &[u8]) {
        let page = &mut self.pages[handle.page()];
        let mut slot = &mut page.bytes[handle.slot() * page.slot_bytes as usize..];
        if usize::from(page.class) > EXACT_BYTES_MAX {
            slot[..LENGTH_BYTES].copy_from_slice(&(tuple.len() as u16).to_le_bytes());
            slot = &mut slot[LENGTH_BYTES..];
        }
        slot[..tuple.len()].copy_from_slice(tuple);
        self.payload_bytes += tuple.len();
    }

    #[inline]
    pub fn insert(&mut self, tuple: &[u8]) -> Handle {
        let (class, slot_bytes) = class_of(tuple.len());
        let open =
            self.classes.get(usize::from(class)).and_then(|class| class.open.first().copied());
        let page = open.unwrap_or_else(|| self.add_page(class, slot_bytes));
        let (class, occupancy) =
            (&mut self.classes[usize::from(class)], &mut self.occupancy[page as usize]);
        while occupancy.free[occupancy.first_word] == 0 {
            occupancy.first_word += 1;
        }
        let word = &mut occupancy.free[occupancy.first_word];
        let slot = occupancy.first_word as u64 * 64 + u64::from(word.trailing_zeros());
        *word &= *word - 1;
        occupancy.used += 1;
        class.free_slots -= 1;
        if occupancy.used == occupancy.slots {
            class.open.remove(&page);
        }
        self.count += 1;
        let handle = Handle(u64::from(page) << SLOT_BITS | slot);
        self.fill(handle, tuple);
        handle
    }

    #[cold]
    fn add_page(&mut self, class_id: u16, slot_bytes: usize) -> u32 {
        if self.classes.len() <= class_id.into() {
            self.classes.resize_with(usize::from(class_id) + 1, Class::default);
        }
        let class = &mut self.classes[usize::from(class_id)];
        let page_bytes =
            (class.slots * slot_bytes).next_power_of_two().clamp(PAGE_BYTES_MIN, PAGE_BYTES_MAX);
        let slots = if class_id == OWN_PAGE {
            1
        } else {
            (page_bytes / slot_bytes).clamp(1, 1 << SLOT_BITS)
        };
        let id = self.unused_pages.pop().unwrap_or_else(|| {
            self.pages.push(Page::default());
            self.occupancy.push(Occupancy::default());
            self.pages.len() as u32 - 1
        });
        assert!(id < (1 << (Handle::BITS - SLOT_BITS)) - 1, "a space holds at most 2 TiB");
        let free = (0..slots)
            .step_by(64)
            .map(|first| u64::MAX >> (first + 64).saturating_sub(slots))
            .collect();
        self.pages[id as usize] = Page {
            bytes: vec![0; slots * slot_bytes].into(),
            slot_bytes: slot_bytes as u32,
            class: class_id,
        };
        self.occupancy[id as usize] = Occupancy { free, first_word: 0, slots, used: 0 };
        class.open.insert(id);
        class.slots += slots;
        class.free_slots += slots;
        class.slot_bytes = slot_bytes;
        self.allocated_bytes += footprint(slots, slot_bytes);
        id
    }

    pub fn remove(&mut self, handle: Handle) {
        self.payload_bytes -= self.get(handle).len();
        self.count -= 1;
        let id = handle.page();
        let (class, occupancy) =
            (&mut self.classes[usize::from(self.pages[id].class)], &mut self.occupancy[id]);
        if occupancy.used == occupancy.slots {
            class.open.insert(id as u32);
        }
        occupancy.free[handle.slot() / 64] |= 1 << (handle.slot() % 64);
        occupancy.first_word = occupancy.first_word.min(handle.slot() / 64);
        occupancy.used -= 1;
        class.free_slots += 1;
        if occupancy.used == 0 {
            class.open.remove(&(id as u32));
            class.slots -= occupancy.slots;
            class.free_slots -= occupancy.slots;
            self.allocated_bytes -= footprint(occupancy.slots, self.pages[id].slot_bytes as usize);
            (self.pages[id], *occupancy) = Default::default();
            self.unused_pages.push(id as u32);
        }
        self.sparse |= class.is_sparse();
    }

    #[inline]
    pub fn is_sparse(&self) -> bool {
        self.sparse
    }

    /// Up to `count` tuples that, inserted anew and then removed, bring a page closer to empty.
    pub fn stragglers(&mut self, count: usize) -> Vec<Handle> {
        let Some(&page) =
            self.classes.iter().find(|class| class.is_sparse()).and_then(|class| class.open.last())
        else {
            self.sparse = false;
            return Vec::new();
        };
        self.stored(page as usize, 0..usize::MAX).take(count).collect()
    }

    /// As [`stragglers`](Self::stragglers), from any page whose tuples fit into the others.
    pub fn of_spare_page(&self, count: usize) -> Vec<Handle> {
        let spare = self.classes.iter().filter(|class| class.open.len() > 1).find_map(|class| {
            let page = *class.open.last()? as usize;
            (class.free_slots >= self.slots(page)).then_some(page)
        });
        spare.into_iter().flat_map(|page| self.stored(page, 0..usize::MAX)).take(count).collect()
    }

    /// Pages are numbered below this. Some of them may be unused, and have no slots.
    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    #[inline]
    pub fn slots(&self, page: usize) -> usize {
        self.occupancy[page].slots
    }

    /// The tuples in those of `slots` that the page has.
    #[inline]
    pub fn stored(&self, page: usize, slots: Range<usize>) -> impl Iterator<Item = Handle> {
        let occupancy = &self.occupancy[page];
        (slots.start..slots.end.min(occupancy.slots))
            .filter(|slot| occupancy.free[slot / 64] >> (slot % 64) & 1 == 0)
            .map(move |slot| Handle::new(page, slot))
    }

    /// Frees one page of a store that is being thrown away, and returns its size.
    pub fn shed(&mut self) -> Option<usize> {
        self.occupancy.pop();
        self.pages.pop().map(|page| page.bytes.len())
    }
}

fn footprint(slots: usize, slot_bytes: usize) -> usize {
    slots * slot_bytes + slots / 8 + size_of::<(Page, Occupancy)>()
}

/// A bit per tuple, allocated a page at a time.
#[derive(Default)]
pub struct HandleSet(Vec<Vec<u64>>);

impl HandleSet {
    #[inline]
    pub fn contains(&self, handle: Handle) -> bool {
        let word = self.0.get(handle.page()).and_then(|page| page.get(handle.slot() / 64));
        word.is_some_and(|word| word >> (handle.slot() % 64) & 1 == 1)
    }

    pub fn insert(&mut self, handle: Handle) {
        self.0.resize_with(self.0.len().max(handle.page() + 1), Vec::new);
        let page = &mut self.0[handle.page()];
        page.resize(page.len().max(handle.slot() / 64 + 1), 0);
        page[handle.slot() / 64] |= 1 << (handle.slot() % 64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_class_has_one_slot_size_that_wastes_little() {
        let mut sizes = std::collections::BTreeMap::new();
        for len in 1..=SHARED_BYTES_MAX {
            let (class, slot_bytes) = class_of(len);
            let needed = if len > EXACT_BYTES_MAX { len + LENGTH_BYTES } else { len };
            assert!((needed..=needed + needed / 8).contains(&slot_bytes), "length {len}");
            assert_eq!(*sizes.entry(class).or_insert(slot_bytes), slot_bytes, "length {len}");
            assert_eq!(usize::from(class) > EXACT_BYTES_MAX, len > EXACT_BYTES_MAX);
        }
    }
}
