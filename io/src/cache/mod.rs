//! A cache of immutable chunks on the local disk: a few large files of equal slots. Its owner keeps
//! the index, and the lanes do the transfers and checksums. Any failure here is only a miss.

mod policy;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use roundhouse_formats::stored::BLOCK_BYTES;
pub use roundhouse_formats::stored::volume::cache::ChunkId;
use roundhouse_formats::stored::volume::cache::{
    BadPage, INDEX_ENTRY_BYTES, Occupant, SLOT_BYTES, pages_of,
};

use self::policy::Policy;
use crate::lanes::{Lane, Lanes};
use crate::{Access, At, Blocks, Fault, File, Flush, Io};

pub const FILES: usize = 8;
const INDEX: &str = "index";
const ENTRIES_PER_PAGE: usize = BLOCK_BYTES / INDEX_ENTRY_BYTES;
/// Up to this size a read costs less than the trip to another lane.
const LOCAL_READ_BYTES_MAX: usize = 32 << 10;
/// Chunks that come faster than the disk takes them are not cached.
const WRITES_MAX: usize = 256;
/// The cache stops growing where the disk has this much left, which is for logs and metadata.
const RESERVE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub bytes: u64,
    pub evictions: u64,
    /// Reads that found a chunk's own pages damaged.
    pub damaged: u64,
}

pub struct Cache {
    io: Io,
    lanes: Rc<Lanes>,
    dir: PathBuf,
    paths: Vec<Arc<Path>>,
    index: File,
    salt: u128,
    slots_max: usize,
    /// How many slots the disk had room for at the last look.
    slots_affordable: Cell<usize>,
    policy: RefCell<Policy>,
    writing: RefCell<HashMap<ChunkId, Bytes>>,
    /// Pages of the index that have changed.
    unsaved: RefCell<BTreeSet<usize>>,
    damaged: Cell<u64>,
}

impl Cache {
    /// Opens the cache in `dir`, whose files will never hold more than `bytes_max`. One that is
    /// larger already is emptied. `salt` tells whose chunks these are.
    pub async fn open(
        io: &Io,
        lanes: Rc<Lanes>,
        dir: PathBuf,
        bytes_max: u64,
        salt: u128,
    ) -> Result<Rc<Self>, Fault> {
        let slots_max = (bytes_max.saturating_sub(BLOCK_BYTES as u64)
            / (SLOT_BYTES + INDEX_ENTRY_BYTES) as u64)
            .min(u32::MAX.into()) as usize;
        io.make_dir(&dir).await.at("create", &dir)?;
        let found = io.list(&dir).await.at("list", &dir)?;
        let size = |name: &str| found.iter().find(|(it, _)| it == name).map(|&(_, bytes)| bytes);
        let names: Vec<_> = (0..FILES).map(|file| format!("chunks-{file}")).collect();
        let slots_needed = |(file, name): (usize, &String)| {
            let in_file = (size(name)? as usize).div_ceil(SLOT_BYTES);
            Some(in_file.checked_sub(1).map_or(0, |last| last * FILES + file + 1))
        };
        let kept = (names.iter().enumerate().map(slots_needed))
            .try_fold(0, |most, slots| Some(slots?.max(most)))
            .filter(|&slots| slots <= slots_max && size(INDEX).is_some());
        let paths: Vec<Arc<Path>> = names.iter().map(|name| dir.join(name).into()).collect();
        let access = if kept.is_some() { Access::Overwrite } else { Access::Create };
        for path in &paths {
            File::open(io, path.to_path_buf(), access).await?;
        }
        let index = File::open(io, dir.join(INDEX), access).await?;

        let (slots, mut policy) = (kept.unwrap_or(0), Policy::default());
        let saved = Blocks::zeroed(slots.div_ceil(ENTRIES_PER_PAGE) * BLOCK_BYTES);
        let saved = index.read(saved, 0).await.unwrap_or_default();
        let entries = saved.as_chunks().0;
        (0..slots).for_each(|slot| policy.grow(entries.get(slot).and_then(Occupant::decode)));
        let cache = Rc::new(Self {
            io: io.clone(),
            lanes,
            dir,
            paths,
            index,
            salt,
            slots_max,
            slots_affordable: Cell::new(0),
            policy: RefCell::new(policy),
            writing: RefCell::default(),
            unsaved: RefCell::default(),
            damaged: Cell::new(0),
        });
        cache.tend().await;
        Ok(cache)
    }

    pub fn usage(&self) -> Usage {
        let policy = self.policy.borrow();
        Usage { bytes: policy.bytes, evictions: policy.evictions, damaged: self.damaged.get() }
    }

    /// The length of a chunk that is cached.
    pub fn len_of(&self, id: ChunkId) -> Option<usize> {
        self.policy.borrow().find(id).map(|(_, occupant)| occupant.len as usize)
    }

    /// Counts a use of the chunk, wherever its bytes came from. Reading ahead is no use.
    pub fn note_read(&self, id: ChunkId, range: &Range<usize>) {
        self.policy.borrow_mut().note_read(id, range);
    }

    fn place(&self, slot: u32) -> (Arc<Path>, u64) {
        (self.paths[slot as usize % FILES].clone(), (slot as usize / FILES * SLOT_BYTES) as u64)
    }

    /// Verified bytes of a chunk, if it is cached.
    pub async fn read(&self, id: ChunkId, range: Range<usize>) -> Option<Bytes> {
        let (slot, occupant) = self.policy.borrow().find(id)?;
        if range.end > occupant.len as usize {
            self.remove(id);
            return None;
        }
        if let Some(chunk) = self.writing.borrow().get(&id) {
            return Some(chunk.slice(range));
        }
        let ((path, offset), salt) = (self.place(slot), self.salt);
        let is_small = range.len() <= LOCAL_READ_BYTES_MAX;
        let job = async move |lane: Rc<Lane>| {
            let pages = pages_of(&range);
            let file = lane.file(&path).await.or(Err(BadPage::Damaged))?;
            let read = file.read_exact(Blocks::zeroed(pages.len()), offset + pages.start as u64);
            let mut buffer = read.await.or(Err(BadPage::Damaged))?;
            let joined = occupant.read_pages(salt, &range, &mut buffer)?;
            Ok(Bytes::from_owner(buffer).slice(joined))
        };
        let read: Result<_, BadPage> = match is_small {
            true => job(self.lanes.here.clone()).await,
            false => self.lanes.run(slot.into(), job).await,
        };
        // A chunk that was evicted during the read has done nothing wrong.
        if let Err(bad) = read
            && self.policy.borrow().find(id) == Some((slot, occupant))
        {
            self.damaged.update(|count| count + u64::from(bad == BadPage::Damaged));
            self.remove(id);
        }
        read.ok()
    }

    /// Takes a chunk in, if there is room. It can be read at once, and the result, which must be
    /// awaited, writes it. A chunk that `is_wanted` skips the queue for newcomers.
    pub fn insert(
        self: &Rc<Self>,
        id: ChunkId,
        chunk: Bytes,
        is_wanted: bool,
    ) -> Option<impl Future<Output = ()> + use<>> {
        let (occupant, mut policy) =
            (Occupant { id, len: chunk.len() as u32 }, self.policy.borrow_mut());
        if chunk.is_empty() || policy.find(id).is_some() || self.is_behind() {
            return None;
        }
        if !policy.has_free() && policy.slots() < self.slots_affordable.get() {
            policy.grow(None);
        }
        let slot = policy.admit(occupant, is_wanted)?;
        self.writing.borrow_mut().insert(id, chunk.clone());
        let (cache, (path, offset), salt) = (self.clone(), self.place(slot), self.salt);
        let job = async move |lane: Rc<Lane>| {
            let mut pages = Blocks::default();
            pages.append(SLOT_BYTES, |out| occupant.write_pages(salt, &chunk, out));
            lane.file(&path).await.ok()?.write(pages, offset, Flush::Later).await.ok().map(drop)
        };
        Some(async move {
            let written = cache.lanes.run(slot.into(), job).await;
            cache.writing.borrow_mut().remove(&id);
            cache.policy.borrow_mut().written(slot);
            cache.unsaved.borrow_mut().insert(slot as usize / ENTRIES_PER_PAGE);
            if written.is_none() {
                cache.remove(id);
            }
        })
    }

    /// Whether so much waits to be written that a further chunk would be turned away.
    pub fn is_behind(&self) -> bool {
        self.writing.borrow().len() >= WRITES_MAX
    }

    pub fn is_writing(&self) -> bool {
        !self.writing.borrow().is_empty()
    }

    pub fn remove(&self, id: ChunkId) {
        let slot = self.policy.borrow_mut().remove(id);
        self.unsaved.borrow_mut().extend(slot.map(|slot| slot as usize / ENTRIES_PER_PAGE));
    }

    /// Saves the index and looks at the disk's free space. Call it every second or so: a crash
    /// forgets the chunks that came after the last call.
    pub async fn tend(&self) {
        for page in self.unsaved.take() {
            let slots = page * ENTRIES_PER_PAGE..(page + 1) * ENTRIES_PER_PAGE;
            let entries: Vec<_> =
                slots.map(|slot| self.policy.borrow().occupant(slot).encode()).collect();
            let (entries, offset) = (Blocks::padded(entries.as_flattened()), page * BLOCK_BYTES);
            if self.index.write(entries, offset as u64, Flush::Later).await.is_err() {
                self.unsaved.borrow_mut().insert(page);
            }
        }
        let free = self.io.free_bytes(&self.dir).await.unwrap_or(0);
        // Half, since others are filling the disk too.
        let more = free.saturating_sub(RESERVE_BYTES) / 2 / SLOT_BYTES as u64;
        self.slots_affordable.set(self.slots_max.min(self.policy.borrow().slots() + more as usize));
    }
}
