//! The volume's answer to each request of the kernel.

use bytes::Bytes;
use nix::libc;
use roundhouse_formats::fuse::reply::{Reply, STATISTICS_UNIT_BYTES, opened};
use roundhouse_formats::fuse::{Header, Operation};
use roundhouse_formats::stored::volume::rows::{Inode, ROOT, kind};

use super::session::Session;
use super::sharing::open_flags;
use crate::{Allocation, Errno, LockOwner, NewInode, Rename, Result};

/// A bucket has no size, but programs want to see room.
const FREE_BYTES: u64 = 1 << 50;
const FREE_INODES: u64 = 1 << 32;
/// The least that a name takes in a listing, with and without attributes, bounds the rows to read.
const SHORTEST_NAME: &[u8] = b"a";

/// A list or a value of extended attributes, or only its length.
fn sized(value: Vec<u8>, bytes_max: u32) -> Result<Reply> {
    match bytes_max as usize {
        0 => Ok(Reply::length(value.len())),
        room if room < value.len() => Err(Errno::ERANGE),
        _ => Ok(Reply(value)),
    }
}

fn allocation(mode: i32) -> Result<Allocation> {
    let extends = mode & libc::FALLOC_FL_KEEP_SIZE == 0;
    match mode & !libc::FALLOC_FL_KEEP_SIZE {
        0 => Ok(Allocation { zeroes: false, extends }),
        libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_ZERO_RANGE => {
            Ok(Allocation { zeroes: true, extends })
        }
        _ => Err(Errno::EOPNOTSUPP),
    }
}

fn renaming(flags: u32) -> Result<Rename> {
    match flags {
        0 => Ok(Rename::Replace),
        libc::RENAME_NOREPLACE => Ok(Rename::Refuse),
        libc::RENAME_EXCHANGE => Ok(Rename::Exchange),
        _ => Err(Errno::EINVAL),
    }
}

impl Session {
    fn entry(&self, before: Reply, (number, inode): (u64, Inode)) -> Reply {
        if !self.volume.is_shared() {
            self.volume.hold(number);
        }
        before.entry(number, &inode, self.volume.is_shared())
    }

    fn inode(&self, known_as: u64) -> u64 {
        if known_as == ROOT { self.root } else { known_as }
    }

    async fn create(
        &self,
        directory: u64,
        name: Option<&[u8]>,
        new: NewInode<'_>,
        flags: u32,
    ) -> Result<Reply> {
        let (number, mut inode) = match self.volume.make(directory, name, new).await {
            // Another machine was first, so the kernel is to look again and open that file.
            Err(Errno::EEXIST) if flags as i32 & libc::O_EXCL == 0 => return Err(Errno::ESTALE),
            made => made?,
        };
        // The kernel takes one link off a file that has no name.
        inode.links = 1;
        self.volume.hold(number);
        let is_shared = self.volume.is_shared();
        let entry = Reply::default().entry(number, &inode, is_shared);
        Ok(self.open(entry, if is_shared { open_flags(flags) } else { 0 }))
    }

    pub(super) fn open(&self, before: Reply, flags: u32) -> Reply {
        self.last_handle.update(|last| last + 1);
        before.opened(self.last_handle.get(), opened::KEEP_CACHE | flags)
    }

    pub(super) async fn answer(
        &self,
        header: Header,
        operation: Operation<'_>,
    ) -> Result<Vec<Bytes>> {
        use Operation::*;
        let (volume, Header { user, group, .. }) = (&self.volume, header);
        let (number, is_shared) = (self.inode(header.inode), volume.is_shared());
        let (none, new) = (Reply::default(), NewInode { user, group, ..NewInode::default() });
        let make = async |name, new| {
            Ok(self.entry(Reply::default(), volume.make(number, name, new).await?))
        };
        let reply = match operation {
            Init { minor, readahead_bytes, offered } => {
                Reply::init(minor, readahead_bytes, offered, is_shared)
            }
            Lookup(name) => {
                volume.refresh().await?;
                self.entry(none, volume.lookup(number, name).await?)
            }
            GetAttributes => Reply::attributes(number, &volume.attributes(number).await?),
            SetAttributes(changes) => {
                Reply::attributes(number, &volume.change(number, changes).await?)
            }
            ReadLink => Reply(volume.attributes(number).await?.text),
            Symlink { name, target } => {
                make(Some(name), NewInode { mode: kind::SYMLINK | 0o777, target, ..new }).await?
            }
            Make { name, mode, device } => {
                make(Some(name), NewInode { mode, device, ..new }).await?
            }
            MakeDirectory { name, mode } => {
                make(Some(name), NewInode { mode: kind::DIRECTORY | mode, ..new }).await?
            }
            Create { name, mode, flags } => {
                self.create(number, name, NewInode { mode, ..new }, flags).await?
            }
            Unlink(name) => volume.unlink(number, name).await.map(|()| none)?,
            RemoveDirectory(name) => volume.remove_directory(number, name).await.map(|()| none)?,
            Rename { name, new_directory, new_name, flags } => {
                volume
                    .rename((number, name), (self.inode(new_directory), new_name), renaming(flags)?)
                    .await?;
                none
            }
            Link { name, inode } => {
                self.entry(none, (inode, volume.link(inode, number, name).await?))
            }
            Open { flags } if is_shared => self.open_shared(number, flags).await?,
            OpenDirectory if is_shared => self.open_shared(number, 0).await?,
            Open { flags } if flags as i32 & libc::O_ACCMODE == libc::O_RDONLY => {
                self.open(none, opened::NO_FLUSH)
            }
            Open { .. } => self.open(none, 0),
            Read { handle, offset, len } => {
                let reader = self.readers.borrow_mut().entry(handle).or_default().clone();
                return volume.read(number, offset, len as usize, &reader).await;
            }
            Write { mut offset, bytes, drop_privileges, flags } => {
                if is_shared && open_flags(flags) == opened::DIRECT {
                    offset = volume.attributes(number).await?.size;
                }
                if drop_privileges {
                    volume.drop_privileges(number).await?;
                }
                volume.write(number, offset, bytes).await.map(|()| Reply::length(bytes.len()))?
            }
            Flush { owner } => {
                volume.flush(number).await?;
                if is_shared {
                    volume.unlock_all(number, LockOwner::Process(owner)).await?;
                }
                none
            }
            Lock(lock, how) => self.lock(header, number, lock, how).await?,
            Release { handle } => {
                self.readers.borrow_mut().remove(&handle);
                // Mapped pages can be written after the last `close`.
                let is_dirty = volume.unsaved_extent(number).is_some();
                let flushed = if is_dirty { volume.flush(number).await } else { Ok(()) };
                if is_shared {
                    self.release_shared(number, handle).await?;
                }
                flushed.map(|()| none)?
            }
            Sync => volume.sync(number).await.map(|()| none)?,
            OpenDirectory => self.open(none, opened::CACHE_LISTING),
            List { position, bytes_max, with_attributes } => {
                self.list(number, position, bytes_max as usize, with_attributes).await?
            }
            Statistics => {
                let totals = volume.totals().await?;
                let [used, free] =
                    [totals.bytes, FREE_BYTES].map(|it| it.div_ceil(STATISTICS_UNIT_BYTES));
                Reply::statistics(used, free, totals.inodes, FREE_INODES)
            }
            SetExtended { name, value, flags } => {
                volume.set_extended(number, name, Some(value), flags as i32).await.map(|()| none)?
            }
            RemoveExtended(name) => {
                volume.set_extended(number, name, None, 0).await.map(|()| none)?
            }
            GetExtended { name, bytes_max } => {
                sized(volume.extended(number, name).await?, bytes_max)?
            }
            ListExtended { bytes_max } => {
                let names = volume.extended_names(number).await?.into_iter();
                let visible = names.filter(|name| user == 0 || !name.starts_with(b"trusted."));
                sized(visible.flat_map(|name| name.into_iter().chain([0])).collect(), bytes_max)?
            }
            Allocate { offset, len, mode } => {
                volume
                    .allocate(number, offset..offset.saturating_add(len), allocation(mode as i32)?)
                    .await?;
                none
            }
            Seek { offset, whence } => {
                Reply::offset(volume.seek(number, offset, whence as i32 == libc::SEEK_HOLE).await?)
            }
            Control => return Err(Errno::ENOTTY),
            Forget(_) | Interrupt(_) | Other => return Err(Errno::ENOSYS),
        };
        Ok(vec![reply.0.into()])
    }

    async fn list(
        &self,
        directory: u64,
        position: u64,
        bytes_max: usize,
        with_attributes: bool,
    ) -> Result<Reply> {
        let (volume, mut reply) = (&self.volume, Reply(Vec::with_capacity(bytes_max)));
        let parent = if directory == self.root {
            directory
        } else {
            volume.attributes(directory).await?.parent
        };
        let dots = [(directory, 1, "."), (parent, 2, "..")];
        for (number, next, name) in dots.into_iter().filter(|&(_, next, _)| next > position) {
            reply = if with_attributes { reply.no_entry() } else { reply };
            reply = reply.listed(number, (kind::DIRECTORY >> 12) as u8, next, name.as_bytes());
        }
        let limit = bytes_max / Reply::listed_bytes(SHORTEST_NAME, with_attributes);
        for (key, entry) in volume.list(directory, position, limit).await? {
            if reply.0.len() + Reply::listed_bytes(key.entry_name(), with_attributes) > bytes_max {
                break;
            } else if with_attributes {
                reply = match volume.attributes(entry.inode).await {
                    Ok(inode) => self.entry(reply, (entry.inode, inode)),
                    Err(_) => reply.no_entry(),
                };
            }
            reply = reply.listed(entry.inode, entry.kind, key.number(), key.entry_name());
        }
        Ok(reply)
    }
}
