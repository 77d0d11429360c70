//! The metadata of a volume, as ordered keys and their values.

use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};

use super::VolumeId;
use super::object::ObjectId;
use crate::stored::Damage;

pub const ROOT: u64 = 1;
/// Positions in a listing below this stand for its start, `.` and `..`.
pub const FIRST_POSITION: u64 = 3;
const ID_BITS: u32 = 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// [`Totals`].
    Totals,
    /// An [`Inode`] by its number.
    Inodes,
    /// An [`Entry`] by its directory, then its position and name.
    Entries,
    /// An [`Extent`] by its inode, then the offset at which it ends.
    Extents,
    /// The bytes of an extended attribute by its inode, then its name.
    Attributes,
    /// The [`Usage`] of each object that some extent points into.
    Objects,
    /// The size of each object that none does, until it is deleted from the bucket.
    Dead,
    /// [`Trashed`] by the second of the deletion, then the inode.
    Trash,
    /// Inodes without a name, which are removed once no one holds them. Each has the number of the
    /// commit that put it here.
    Orphans,
    /// [`Sharing`]. Only a shared volume has this and the next two.
    Sharing,
    /// A [`Member`] by its epoch.
    Members,
    /// The list of an inode's [`Lock`]s.
    Locks,
}

/// Keys sort by `id`, then by the bytes of `rest`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub id: u64,
    pub rest: Vec<u8>,
}

impl Table {
    pub fn key(self, id: u64) -> Key {
        self.named(id, &[])
    }

    pub fn named(self, id: u64, rest: &[u8]) -> Key {
        Key { id: ((self as u64) << ID_BITS) + id, rest: rest.into() }
    }

    pub fn numbered(self, id: u64, number: u64) -> Key {
        self.named(id, &number.to_be_bytes())
    }

    pub fn all(self) -> Range<Key> {
        self.key(0)..self.key(1 << ID_BITS)
    }

    pub fn of(self, id: u64) -> Range<Key> {
        self.key(id)..self.key(id + 1)
    }
}

impl Key {
    /// Entries are in the order of a hash, so that a position in a listing stays valid while other
    /// names come and go.
    pub fn entry(directory: u64, name: &[u8]) -> Self {
        let hash = u64::from_be_bytes(*Sha1::digest(name).first_chunk().expect("20 bytes"));
        let mut key = Table::Entries.numbered(directory, (hash >> 1).max(FIRST_POSITION));
        key.rest.extend(name);
        key
    }

    /// The id that the key was made from.
    pub fn owner(&self) -> u64 {
        self.id % (1 << ID_BITS)
    }

    /// The number of a [`Table::numbered`] key, or an entry's position.
    pub fn number(&self) -> u64 {
        self.rest.first_chunk().copied().map_or(0, u64::from_be_bytes)
    }

    pub fn entry_name(&self) -> &[u8] {
        self.rest.get(8..).unwrap_or_default()
    }

    /// Bytes that sort as the keys do.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.id.to_be_bytes()[..], &self.rest].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Damage> {
        let (id, rest) = bytes.split_first_chunk().ok_or(Damage::CutShort)?;
        Ok(Self { id: u64::from_be_bytes(*id), rest: rest.into() })
    }

    /// The least key after this one.
    pub fn successor(&self) -> Self {
        Self { id: self.id, rest: [&self.rest[..], &[0]].concat() }
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(value).expect("rows hold only numbers and lists")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Damage> {
    rmp_serde::from_slice(bytes).map_err(|_| Damage::Undecodable)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub last_inode: u64,
    pub inodes: u64,
    /// The length of all extents.
    pub bytes: u64,
}

/// Seconds since 1970, and nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub i64, pub u32);

/// The top four bits of a mode, as Linux numbers them.
pub mod kind {
    pub const MASK: u32 = 0o170_000;
    pub const DIRECTORY: u32 = 0o040_000;
    pub const FILE: u32 = 0o100_000;
    pub const SYMLINK: u32 = 0o120_000;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inode {
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub links: u32,
    pub size: u64,
    /// The size without holes.
    pub stored: u64,
    pub accessed: Timestamp,
    pub modified: Timestamp,
    pub changed: Timestamp,
    pub device: u32,
    /// Of a directory.
    pub parent: u64,
    /// A directory's name, or a symbolic link's target.
    pub text: Vec<u8>,
    /// How many extended attributes it has.
    pub attributes: u32,
}

impl Inode {
    pub fn kind(&self) -> u32 {
        self.mode & kind::MASK
    }

    /// An orphan that has lost some of its extents has no mode.
    pub fn is_being_removed(&self) -> bool {
        self.mode == 0
    }

    pub fn is_directory(&self) -> bool {
        self.kind() == kind::DIRECTORY
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub inode: u64,
    /// The top four bits of its mode.
    pub kind: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub object: ObjectId,
    /// Where it starts in the object's data.
    pub offset: u32,
    pub len: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The furthest that any extent has reached into it.
    pub bytes: u32,
    pub live: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trashed {
    /// From the root, with a leading slash.
    pub path: Vec<u8>,
    pub deleted: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharing {
    pub volume: VolumeId,
    /// Each mount takes the next.
    pub last_epoch: u64,
}

/// A mount of a shared volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// A host and a folder.
    pub holder: String,
    /// The random number in that folder.
    pub machine: u128,
    pub writes: bool,
    /// How long it lasts after a change.
    pub lease_millis: u32,
    /// The commit that wrote this row.
    pub seen: u64,
    /// The orphans that it then had open.
    pub open: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    /// The epoch of its holder's mount.
    pub member: u64,
    /// What that kernel calls the holder, and the open file that it was taken through.
    pub owner: u64,
    pub handle: u64,
    pub process: u32,
    /// Those of `flock` and of `fcntl` never meet.
    pub is_flock: bool,
    pub is_exclusive: bool,
    /// Both bytes are in it.
    pub first: u64,
    pub last: u64,
}
