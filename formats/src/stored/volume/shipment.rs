//! The metadata in a bucket: a numbered chain of shipments, the image that it goes on from, and the
//! writer's lease.

use rkyv::{Archive, Deserialize, Serialize};

use super::VolumeId;
use super::journal::Version;
use crate::stored::{Damage, append_frame, append_record, decode_record, open_frame};

const SHIPMENT_MAGIC: &[u8; 4] = b"RHsh";
const LEASE_MAGIC: &[u8; 4] = b"RHls";

pub const SHIPMENTS: &str = "shipments";
pub const IMAGES: &str = "images";
pub const LEASE: &str = "lease";

/// An image in the bucket.
#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Base {
    pub version: Version,
    /// It is split into this many objects, each of whole frames.
    pub parts: u32,
    /// The first shipment with commits that it lacks.
    pub next_index: u64,
}

/// Each index can be written once, so two writers cannot both extend the chain.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Shipment {
    pub volume: VolumeId,
    pub index: u64,
    pub writer_epoch: u64,
    /// Random, so that a writer can tell its own shipment from a rival's.
    pub nonce: u128,
    /// What the chain amounts to, up to here.
    pub version: Version,
    /// `None` until a new volume has shipped anything.
    pub base: Option<Base>,
    /// The indexes at which each writer began. They are never deleted, since a deposed writer would
    /// write there next.
    pub claims: Vec<u64>,
    /// Commits, then any more data of the one object that they may name before it is uploaded.
    pub records: Vec<u8>,
    /// That object. Any other that earlier shipments held has been uploaded.
    pub open_object: Option<u64>,
}

impl Shipment {
    pub fn name(index: u64) -> String {
        format!("{SHIPMENTS}/{index:016x}")
    }

    pub fn index_of(name: &str) -> Option<u64> {
        let index = u64::from_str_radix(name.rsplit('/').next()?, 16).ok()?;
        Some(index).filter(|&index| Self::name(index) == name)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        append_frame(SHIPMENT_MAGIC, &mut frame, |out| append_record(self, out));
        frame
    }

    pub fn decode(frame: &[u8]) -> Result<Self, Damage> {
        decode_record(open_frame(SHIPMENT_MAGIC, frame)?)
    }
}

/// The names of an image's parts begin with this, and sort as their versions do.
pub fn image_prefix(version: Version) -> String {
    format!("{IMAGES}/{:08x}-{:016x}", version.epoch, version.number)
}

pub fn image_part_name(version: Version, part: u32) -> String {
    format!("{}-{part:06x}", image_prefix(version))
}

/// Rewritten while its holder lives. Others watch it change, so no clocks need to agree.
#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    /// A host and a folder.
    pub holder: String,
    /// The store in that folder.
    pub instance: u128,
    pub nonce: u128,
    /// How long it lasts after a change; 0 once it is given up.
    pub millis: u32,
}

impl Lease {
    pub fn encode(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        append_frame(LEASE_MAGIC, &mut frame, |out| append_record(self, out));
        frame
    }

    pub fn decode(frame: &[u8]) -> Result<Self, Damage> {
        decode_record(open_frame(LEASE_MAGIC, frame)?)
    }
}
