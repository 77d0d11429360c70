//! Directories. No call here touches an object.

use roundhouse_formats::fuse::reply::NAME_BYTES_MAX;
use roundhouse_formats::stored::volume::rows::{Entry, Inode, Key, ROOT, Table, kind};

use super::inodes::SET_GROUP;
use super::{NewInode, now};
use crate::kv::Transaction;
use crate::{Errno, Result, Volume};

const LINKS_MAX: u32 = i32::MAX as u32;

/// What to do if the new name is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rename {
    Replace,
    Refuse,
    Exchange,
}

/// A directory and a name in it.
type Place<'a> = (u64, &'a [u8]);

pub(super) fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

fn key((directory, name): Place<'_>) -> Result<Key> {
    match name {
        _ if name.len() > NAME_BYTES_MAX => Err(Errno::ENAMETOOLONG),
        b"" | b"." | b".." => Err(Errno::EINVAL),
        _ if name.iter().any(|byte| b"/\0".contains(byte)) => Err(Errno::EINVAL),
        _ => Ok(Key::entry(directory, name)),
    }
}

impl Transaction<'_> {
    pub(super) async fn find(&self, place: Place<'_>) -> Result<Option<(u64, Inode)>> {
        let Some(Entry { inode, .. }) = self.get(&key(place)?).await? else { return Ok(None) };
        Ok(Some((inode, self.inode(inode).await?)))
    }

    pub(super) async fn find_or_make(
        &mut self,
        place: Place<'_>,
        directory: NewInode<'_>,
    ) -> Result<u64> {
        if let Some((number, found)) = self.find(place).await? {
            return found.is_directory().then_some(number).ok_or(Errno::ENOTDIR);
        }
        let (number, mut made) = self.new_inode(directory).await?;
        self.link(place, number, &mut made).await.map(|()| number)
    }

    /// Notes a change to a directory, which has `subdirectories` more than before.
    async fn touch(&mut self, directory: u64, subdirectories: i32) -> Result<()> {
        let (mut inode, time) = (self.inode(directory).await?, now());
        if !inode.is_directory() {
            return Err(Errno::ENOTDIR);
        } else if inode.links == 0 {
            return Err(Errno::ENOENT);
        }
        inode.links = inode.links.saturating_add_signed(subdirectories);
        (inode.modified, inode.changed) = (time, time);
        self.save(directory, &inode);
        Ok(())
    }

    /// Gives an inode a name that is free, and saves it. Its count of links is left to the caller.
    async fn attach(&mut self, place: Place<'_>, number: u64, inode: &mut Inode) -> Result<()> {
        self.touch(place.0, inode.is_directory().into()).await?;
        self.put(key(place)?, &Entry { inode: number, kind: (inode.mode >> 12) as u8 });
        if inode.is_directory() {
            (inode.parent, inode.text) = (place.0, place.1.into());
        }
        inode.changed = now();
        self.save(number, inode);
        Ok(())
    }

    async fn detach(&mut self, place: Place<'_>, inode: &Inode) -> Result<()> {
        self.delete(key(place)?);
        self.touch(place.0, -i32::from(inode.is_directory())).await
    }

    pub(super) async fn link(
        &mut self,
        place: Place<'_>,
        number: u64,
        inode: &mut Inode,
    ) -> Result<()> {
        if self.get_bytes(&key(place)?).await?.is_some() {
            return Err(Errno::EEXIST);
        } else if inode.links == LINKS_MAX {
            return Err(Errno::EMLINK);
        }
        inode.links += if inode.is_directory() { 2 } else { 1 };
        self.attach(place, number, inode).await
    }

    /// Takes away a name of a directory or of something else, as `is_directory` expects.
    async fn unlink(&mut self, place: Place<'_>, is_directory: bool, to_trash: bool) -> Result<()> {
        let (number, mut inode) = self.find(place).await?.ok_or(Errno::ENOENT)?;
        if inode.is_directory() != is_directory {
            return Err(if is_directory { Errno::ENOTDIR } else { Errno::EISDIR });
        } else if is_directory && !self.scan_bytes(Table::Entries.of(number), 1).await?.is_empty() {
            return Err(Errno::ENOTEMPTY);
        }
        self.detach(place, &inode).await?;
        inode.links = if is_directory { 0 } else { inode.links - 1 };
        inode.changed = now();
        self.save(number, &inode);
        if inode.links == 0 && to_trash {
            self.put_in_trash(place, number).await?;
        } else if inode.links == 0 {
            self.orphan(number);
        }
        Ok(())
    }

    /// Refuses to move a directory into itself.
    async fn check_move(&self, number: u64, inode: &Inode, mut to: u64) -> Result<()> {
        while inode.is_directory() && to != inode.parent && to != ROOT {
            if to == number {
                return Err(Errno::EINVAL);
            }
            to = Some(self.inode(to).await?)
                .filter(Inode::is_directory)
                .ok_or(Errno::ENOTDIR)?
                .parent;
        }
        Ok(())
    }
}

impl Volume {
    pub async fn lookup(&self, directory: u64, name: &[u8]) -> Result<(u64, Inode)> {
        let key = key((directory, name))?;
        let entry = self.transact(async |it| it.get::<Entry>(&key).await).await?;
        let number = entry.ok_or(Errno::ENOENT)?.inode;
        Ok((number, self.attributes(number).await?))
    }

    /// Follows a path from the root, but no symbolic link.
    pub async fn resolve(&self, path: &[u8]) -> Result<u64> {
        let mut number = ROOT;
        for name in names(path) {
            number = self.lookup(number, name).await?.0;
        }
        Ok(number)
    }

    /// The directory that the mount shows, which is made if need be.
    pub(crate) async fn make_subdir(&self) -> Result<u64> {
        let path = self.in_subdir(b"");
        self.transact(async |it| {
            let mut directory = ROOT;
            for name in names(&path) {
                directory = it.find_or_make((directory, name), NewInode::own_directory()).await?;
            }
            Ok(directory)
        })
        .await
    }

    /// Without a name, the inode lasts as long as it is [held](Self::hold).
    pub async fn make(
        &self,
        directory: u64,
        name: Option<&[u8]>,
        new: NewInode<'_>,
    ) -> Result<(u64, Inode)> {
        self.transact(async |it| {
            let (parent, (number, mut inode)) =
                (it.inode(directory).await?, it.new_inode(new).await?);
            if parent.mode & SET_GROUP != 0 {
                inode.group = parent.group;
                inode.mode |= if inode.is_directory() { SET_GROUP } else { 0 };
            }
            if let Some(name) = name {
                it.link((directory, name), number, &mut inode).await?;
            } else {
                it.save(number, &inode);
                it.orphan(number);
            }
            Ok((number, inode))
        })
        .await
    }

    pub async fn link(&self, number: u64, directory: u64, name: &[u8]) -> Result<Inode> {
        self.transact(async |it| {
            let (mut inode, orphan) = (it.inode(number).await?, Table::Orphans.key(number));
            if inode.is_directory() {
                return Err(Errno::EPERM);
            } else if inode.links == 0 {
                it.get_bytes(&orphan).await?.ok_or(Errno::ENOENT)?;
                it.delete(orphan);
            }
            it.link((directory, name), number, &mut inode).await
        })
        .await?;
        self.attributes(number).await
    }

    pub async fn unlink(&self, directory: u64, name: &[u8]) -> Result<()> {
        self.transact(async |it| it.unlink((directory, name), false, self.has_trash()).await).await
    }

    pub async fn remove_directory(&self, directory: u64, name: &[u8]) -> Result<()> {
        self.transact(async |it| it.unlink((directory, name), true, self.has_trash()).await).await
    }

    /// Returns once it is durable, since that is how programs publish a closed file.
    pub async fn rename(&self, from: Place<'_>, to: Place<'_>, how: Rename) -> Result<()> {
        self.transact(async |it| {
            let (number, mut inode) = it.find(from).await?.ok_or(Errno::ENOENT)?;
            it.check_move(number, &inode, to.0).await?;
            match (it.find(to).await?, how) {
                (Some(_), Rename::Refuse) => return Err(Errno::EEXIST),
                (None, Rename::Exchange) => return Err(Errno::ENOENT),
                (Some((same, _)), _) if same == number => return Ok(()),
                (Some((other_number, mut other)), Rename::Exchange) => {
                    it.check_move(other_number, &other, from.0).await?;
                    it.detach(to, &other).await?;
                    it.detach(from, &inode).await?;
                    it.attach(from, other_number, &mut other).await?;
                }
                (taken, _) => {
                    if taken.is_some() {
                        it.unlink(to, inode.is_directory(), self.has_trash()).await?;
                    }
                    it.detach(from, &inode).await?;
                }
            }
            it.attach(to, number, &mut inode).await
        })
        .await?;
        self.durable().await
    }

    /// The first entries after `position`, which is 0 or some earlier entry's [`Key::number`].
    pub async fn list(
        &self,
        directory: u64,
        position: u64,
        limit: usize,
    ) -> Result<Vec<(Key, Entry)>> {
        let from = Table::Entries.numbered(directory, position.saturating_add(1));
        let keys = from..Table::Entries.of(directory).end;
        self.transact(async |it| it.scan(keys.clone(), limit).await).await
    }

    /// Visits each regular file at or below `path`.
    pub(crate) async fn walk(
        &self,
        path: &[u8],
        mut visit: impl AsyncFnMut(&[u8], u64) -> Result<()>,
    ) -> Result<()> {
        let number = self.resolve(path).await?;
        let mut pending = vec![(path.to_vec(), number, self.attributes(number).await?.kind())];
        while let Some((path, number, kind)) = pending.pop() {
            if kind == kind::FILE {
                visit(&path, number).await?;
            }
            let mut keys = Table::Entries.of(number);
            while kind == kind::DIRECTORY
                && let Some(page) = self.page::<Entry>(&mut keys).await?
            {
                pending.extend(page.into_iter().map(|(key, entry)| {
                    let path = [&path[..], b"/", key.entry_name()].concat();
                    (path, entry.inode, u32::from(entry.kind) << 12)
                }));
            }
        }
        Ok(())
    }
}
