//! What the kernel asks.

use crate::stored::volume::rows::{Lock, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Names the request in its reply.
    pub unique: u64,
    pub inode: u64,
    pub user: u32,
    pub group: u32,
    pub thread: u32,
}

/// What `chmod`, `chown`, `truncate` and `utimensat` ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub mode: Option<u32>,
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub size: Option<u64>,
    /// `Some(None)` is the present.
    pub accessed: Option<Option<Timestamp>>,
    pub modified: Option<Option<Timestamp>>,
    /// Clear the set-user-id and set-group-id bits.
    pub drop_privileges: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locking {
    Test,
    Try,
    Wait,
    Unlock,
}

/// Names are within the header's inode. The kernel has applied the umask to modes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operation<'a> {
    Init {
        minor: u32,
        readahead_bytes: u32,
        offered: u32,
    },
    Lookup(&'a [u8]),
    /// Inodes, each with the number of lookups that the kernel gives back. It has no reply.
    Forget(Vec<(u64, u64)>),
    /// The caller of that request got a signal. It has no reply.
    Interrupt(u64),
    GetAttributes,
    SetAttributes(Changes),
    ReadLink,
    Symlink {
        name: &'a [u8],
        target: &'a [u8],
    },
    Make {
        name: &'a [u8],
        mode: u32,
        device: u32,
    },
    MakeDirectory {
        name: &'a [u8],
        mode: u32,
    },
    /// Makes a file and opens it. `O_TMPFILE` gives it no name.
    Create {
        name: Option<&'a [u8]>,
        mode: u32,
        flags: u32,
    },
    Unlink(&'a [u8]),
    RemoveDirectory(&'a [u8]),
    Rename {
        name: &'a [u8],
        new_directory: u64,
        new_name: &'a [u8],
        flags: u32,
    },
    Link {
        name: &'a [u8],
        inode: u64,
    },
    Open {
        flags: u32,
    },
    Read {
        handle: u64,
        offset: u64,
        len: u32,
    },
    Write {
        offset: u64,
        bytes: &'a [u8],
        drop_privileges: bool,
        /// Those of the open file; none for mapped pages.
        flags: u32,
    },
    /// Each `close`, with the owner of the locks that it ends.
    Flush {
        owner: u64,
    },
    Lock(Lock, Locking),
    /// Of a file or a directory.
    Release {
        handle: u64,
    },
    /// Of a file or a directory.
    Sync,
    OpenDirectory,
    List {
        position: u64,
        bytes_max: u32,
        with_attributes: bool,
    },
    Statistics,
    SetExtended {
        name: &'a [u8],
        value: &'a [u8],
        flags: u32,
    },
    /// A `bytes_max` of 0 asks only for the length.
    GetExtended {
        name: &'a [u8],
        bytes_max: u32,
    },
    ListExtended {
        bytes_max: u32,
    },
    RemoveExtended(&'a [u8]),
    Allocate {
        offset: u64,
        len: u64,
        mode: u32,
    },
    Seek {
        offset: u64,
        whence: u32,
    },
    Control,
    /// The kernel does these itself once it is told that we do not.
    Other,
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn u32(&self, at: usize) -> Option<u32> {
        self.0.get(at..)?.first_chunk().copied().map(u32::from_ne_bytes)
    }

    fn u64(&self, at: usize) -> Option<u64> {
        self.0.get(at..)?.first_chunk().copied().map(u64::from_ne_bytes)
    }

    fn bytes(&self, at: usize, len: u32) -> Option<&'a [u8]> {
        self.0.get(at..)?.get(..len as usize)
    }

    fn name(&self, at: usize) -> Option<&'a [u8]> {
        Some(std::ffi::CStr::from_bytes_until_nul(self.0.get(at..)?).ok()?.to_bytes())
    }

    fn changes(&self) -> Option<Changes> {
        let valid = self.u32(0)?;
        let has = |bit: u32| valid & 1 << bit != 0;
        let time = |seconds, nanos| Some(Timestamp(self.u64(seconds)? as i64, self.u32(nanos)?));
        Some(Changes {
            mode: has(0).then_some(self.u32(68)?),
            user: has(1).then_some(self.u32(76)?),
            group: has(2).then_some(self.u32(80)?),
            size: has(3).then_some(self.u64(16)?),
            accessed: has(4).then_some(time(32, 56).filter(|_| !has(7))),
            modified: has(5).then_some(time(40, 60).filter(|_| !has(8))),
            drop_privileges: has(11),
        })
    }

    fn lock(&self, how: Locking) -> Option<Operation<'a>> {
        let kind = self.u32(32)?;
        let lock = Lock {
            member: 0,
            handle: self.u64(0)?,
            owner: self.u64(8)?,
            first: self.u64(16)?,
            last: self.u64(24)?,
            is_exclusive: kind == 1,
            process: self.u32(36)?,
            is_flock: self.u32(40)? & 1 != 0,
        };
        Some(Operation::Lock(
            lock,
            if kind == 2 && how != Locking::Test { Locking::Unlock } else { how },
        ))
    }

    fn rename(&self, names_at: usize, flags: u32) -> Option<Operation<'a>> {
        let name = self.name(names_at)?;
        let new_name = self.name(names_at + name.len() + 1)?;
        Some(Operation::Rename { name, new_directory: self.u64(0)?, new_name, flags })
    }
}

/// `None` if the request is cut short.
pub fn decode(request: &[u8]) -> Option<(Header, Operation<'_>)> {
    use Operation::*;
    let (head, body) = request.split_at_checked(40)?;
    let (head, it) = (Fields(head), Fields(body));
    let (unique, inode) = (head.u64(8)?, head.u64(16)?);
    let operation = match head.u32(4)? {
        1 => Lookup(it.name(0)?),
        2 => Forget(vec![(inode, it.u64(0)?)]),
        3 => GetAttributes,
        4 => SetAttributes(it.changes()?),
        5 => ReadLink,
        6 => Symlink { name: it.name(0)?, target: it.name(it.name(0)?.len() + 1)? },
        8 => Make { name: it.name(16)?, mode: it.u32(0)?, device: it.u32(4)? },
        9 => MakeDirectory { name: it.name(8)?, mode: it.u32(0)? },
        10 => Unlink(it.name(0)?),
        11 => RemoveDirectory(it.name(0)?),
        12 => it.rename(8, 0)?,
        13 => Link { name: it.name(8)?, inode: it.u64(0)? },
        14 => Open { flags: it.u32(0)? },
        15 => Read { handle: it.u64(0)?, offset: it.u64(8)?, len: it.u32(16)? },
        16 => Write {
            offset: it.u64(8)?,
            bytes: it.bytes(40, it.u32(16)?)?,
            drop_privileges: it.u32(20)? & 4 != 0,
            flags: it.u32(32)?,
        },
        17 => Statistics,
        18 | 29 => Release { handle: it.u64(0)? },
        20 | 30 => Sync,
        21 => {
            let name = it.name(8)?;
            SetExtended { name, value: it.bytes(9 + name.len(), it.u32(0)?)?, flags: it.u32(4)? }
        }
        22 => GetExtended { name: it.name(8)?, bytes_max: it.u32(0)? },
        23 => ListExtended { bytes_max: it.u32(0)? },
        24 => RemoveExtended(it.name(0)?),
        25 => Flush { owner: it.u64(16)? },
        26 => Init { minor: it.u32(4)?, readahead_bytes: it.u32(8)?, offered: it.u32(12)? },
        27 => OpenDirectory,
        code @ (28 | 44) => {
            List { position: it.u64(8)?, bytes_max: it.u32(16)?, with_attributes: code == 44 }
        }
        31 => it.lock(Locking::Test)?,
        32 => it.lock(Locking::Try)?,
        33 => it.lock(Locking::Wait)?,
        35 => Create { name: Some(it.name(16)?), mode: it.u32(4)?, flags: it.u32(0)? },
        36 => Interrupt(it.u64(0)?),
        39 => Control,
        42 => {
            let pair = |at: usize| Some((it.u64(8 + 16 * at)?, it.u64(16 + 16 * at)?));
            Forget((0..it.u32(0)? as usize).map(pair).collect::<Option<_>>()?)
        }
        43 => Allocate { offset: it.u64(8)?, len: it.u64(16)?, mode: it.u32(24)? },
        45 => it.rename(16, it.u32(8)?)?,
        46 => Seek { offset: it.u64(8)?, whence: it.u32(16)? },
        51 => Create { name: None, mode: it.u32(4)?, flags: it.u32(0)? },
        _ => Other,
    };
    let (user, group, thread) = (head.u32(24)?, head.u32(28)?, head.u32(32)?);
    Some((Header { unique, inode, user, group, thread }, operation))
}
