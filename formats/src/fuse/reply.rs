//! What the kernel is told.

use super::TRANSFER_BYTES_MAX;
use crate::stored::volume::rows::{Inode, Lock};

/// Every change passes through the kernel, or it is told, so what it has cached never goes stale.
const CACHED_SECONDS: u64 = 365 * 24 * 3600;
/// What programs take as the best size for a transfer.
const PREFERRED_BYTES: u32 = 128 << 10;
pub const STATISTICS_UNIT_BYTES: u64 = 4096;
pub const NAME_BYTES_MAX: usize = 255;
const ENTRY_BYTES: usize = 128;

/// Flags in the reply to an open.
pub mod opened {
    pub const DIRECT: u32 = 1;
    pub const KEEP_CACHE: u32 = 1 << 1;
    pub const CACHE_LISTING: u32 = 1 << 3;
    pub const NO_FLUSH: u32 = 1 << 5;
}

const ASYNC_READ: u32 = 1;
const WE_KEEP_RANGE_LOCKS: u32 = 1 << 1;
const BIG_WRITES: u32 = 1 << 5;
const WE_KEEP_FILE_LOCKS: u32 = 1 << 10;
const LIST_WITH_ATTRIBUTES: u32 = 1 << 13;
const ATTRIBUTES_ONLY_WHEN_USED: u32 = 1 << 14;
const ASYNC_DIRECT_IO: u32 = 1 << 15;
const PARALLEL_LOOKUPS: u32 = 1 << 18;
const MAX_PAGES: u32 = 1 << 22;
const CACHE_SYMLINKS: u32 = 1 << 23;
/// Spares each write a request for the file's capabilities.
const WE_DROP_PRIVILEGES: u32 = 1 << 28;

/// The body of a reply.
#[derive(Default)]
pub struct Reply(pub Vec<u8>);

/// What goes before a body of `body_bytes`. `errno` is 0 for success.
pub fn header(unique: u64, errno: i32, body_bytes: usize) -> Vec<u8> {
    Reply::default().words([16 + body_bytes as u32, -errno as u32]).longs([unique]).0
}

/// A message that makes the kernel drop the attributes and contents that it has cached.
pub fn invalidation(inode: u64) -> Vec<u8> {
    Reply::default().words([40, 2]).longs([0, inode, 0, 0]).0
}

impl Reply {
    fn words<const N: usize>(mut self, words: [u32; N]) -> Self {
        self.0.extend_from_slice(words.map(u32::to_ne_bytes).as_flattened());
        self
    }

    fn longs<const N: usize>(mut self, longs: [u64; N]) -> Self {
        self.0.extend_from_slice(longs.map(u64::to_ne_bytes).as_flattened());
        self
    }

    pub fn init(minor: u32, readahead_bytes: u32, offered: u32, is_shared: bool) -> Self {
        let by_kind = match is_shared {
            true => WE_KEEP_RANGE_LOCKS | WE_KEEP_FILE_LOCKS,
            false => LIST_WITH_ATTRIBUTES | ATTRIBUTES_ONLY_WHEN_USED,
        };
        let wanted = ASYNC_READ
            | BIG_WRITES
            | by_kind
            | ASYNC_DIRECT_IO
            | PARALLEL_LOOKUPS
            | MAX_PAGES
            | CACHE_SYMLINKS
            | WE_DROP_PRIVILEGES;
        let halves = |a: u16, b: u16| {
            let ([a0, a1], [b0, b1]) = (a.to_ne_bytes(), b.to_ne_bytes());
            u32::from_ne_bytes([a0, a1, b0, b1])
        };
        let (background_max, congested_at, time_grain_nanos) = (256, 192, 1);
        Self::default()
            .words([7, minor.min(38), readahead_bytes, wanted & offered])
            .words([halves(background_max, congested_at), TRANSFER_BYTES_MAX as u32])
            .words([time_grain_nanos, halves((TRANSFER_BYTES_MAX / 4096) as u16, 0)])
            .words([0; 8])
    }

    fn inode(self, number: u64, inode: &Inode) -> Self {
        let times = [inode.accessed, inode.modified, inode.changed];
        self.longs([number, inode.size, inode.stored.div_ceil(512)])
            .longs(times.map(|time| time.0 as u64))
            .words(times.map(|time| time.1))
            .words([inode.mode, inode.links, inode.user, inode.group])
            .words([inode.device, PREFERRED_BYTES, 0])
    }

    pub fn attributes(number: u64, inode: &Inode) -> Self {
        Self(Vec::with_capacity(ENTRY_BYTES)).longs([CACHED_SECONDS, 0]).inode(number, inode)
    }

    /// The kernel counts each of these as a lookup. It asks again each time for a name that is
    /// `shared`, and so has new attributes too.
    pub fn entry(mut self, number: u64, inode: &Inode, is_shared: bool) -> Self {
        self.0.reserve(ENTRY_BYTES);
        let name_seconds = if is_shared { 0 } else { CACHED_SECONDS };
        self.longs([number, 0, name_seconds, CACHED_SECONDS, 0]).inode(number, inode)
    }

    /// In a listing with attributes, stands in for an entry.
    pub fn no_entry(self) -> Self {
        self.longs([0; ENTRY_BYTES / 8])
    }

    pub fn opened(self, handle: u64, flags: u32) -> Self {
        self.longs([handle]).words([flags, 0])
    }

    /// The length of a write, or of extended attributes.
    pub fn length(bytes: usize) -> Self {
        Self::default().words([bytes as u32, 0])
    }

    /// The lock that is in the way, if any is.
    pub fn lock(found: Option<Lock>) -> Self {
        let (kind, it) = found.map_or((2, Lock::default()), |it| (it.is_exclusive.into(), it));
        Self::default().longs([it.first, it.last]).words([kind, it.process])
    }

    pub fn offset(offset: u64) -> Self {
        Self::default().longs([offset])
    }

    /// Blocks are [`STATISTICS_UNIT_BYTES`] each.
    pub fn statistics(used_blocks: u64, free_blocks: u64, inodes: u64, free_inodes: u64) -> Self {
        let unit = STATISTICS_UNIT_BYTES as u32;
        Self::default()
            .longs([used_blocks + free_blocks, free_blocks, free_blocks])
            .longs([inodes + free_inodes, free_inodes])
            .words([unit, NAME_BYTES_MAX as u32, unit])
            .words([0; 7])
    }

    /// How much a name adds to a listing.
    pub fn listed_bytes(name: &[u8], with_attributes: bool) -> usize {
        24 + name.len().next_multiple_of(8) + if with_attributes { ENTRY_BYTES } else { 0 }
    }

    /// A name in a listing, which would go on from `position`.
    pub fn listed(self, inode: u64, kind: u8, position: u64, name: &[u8]) -> Self {
        let mut reply = self.longs([inode, position]).words([name.len() as u32, kind.into()]);
        reply.0.extend(name);
        reply.0.resize(reply.0.len().next_multiple_of(8), 0);
        reply
    }
}
