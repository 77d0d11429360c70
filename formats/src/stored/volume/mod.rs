//! Every byte of a volume: in its folder, in its cache and in its bucket.

pub mod cache;
pub mod journal;
pub mod object;
pub mod rows;
pub mod shipment;

/// Drawn at random for each volume, and kept by its restored copies.
pub type VolumeId = u128;

/// Objects are checksummed, downloaded and cached in chunks of this size.
pub const CHUNK_BYTES: usize = 256 << 10;
