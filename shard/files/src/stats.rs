//! What `roundhouse fs stats` and the metrics show of a volume.

use roundhouse_io::bucket::Traffic;
use serde::{Deserialize, Serialize};

/// Counts run from the start of the mount.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// Now, of every kind, with those in the trash.
    pub files: u64,
    /// Now, without holes.
    pub file_bytes: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Reads from a chunk that was on this machine.
    pub cache_hits: u64,
    /// Reads from a chunk that had to be downloaded, ahead of time or not.
    pub cache_misses: u64,
    /// Now.
    pub cache_bytes: u64,
    pub cache_limit_bytes: u64,
    pub cache_evictions: u64,
    /// Chunks that failed their checksum in the cache, and were downloaded again.
    pub cache_damaged: u64,
    /// Chunks that were missing from the bucket, or failed their checksum there.
    pub bucket_damaged: u64,
    /// Now: data that waits for its upload.
    pub staged_bytes: u64,
    /// Now: changes to the metadata that the bucket lacks.
    pub unshipped_commits: u64,
    pub collected_objects: u64,
    pub compacted_bytes: u64,
    pub bucket: Traffic,
}
