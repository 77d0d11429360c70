//! Making inodes, and reading and changing what `stat` shows.

use std::time::{SystemTime, UNIX_EPOCH};

use roundhouse_formats::fuse::Changes;
use roundhouse_formats::stored::volume::rows::{Inode, ROOT, Table, Timestamp, Totals, kind};

use crate::data::Urgency;
use crate::kv::Transaction;
use crate::{Errno, Result, Volume};

const SET_USER: u32 = 0o4000;
pub(super) const SET_GROUP: u32 = 0o2000;
const GROUP_EXECUTES: u32 = 0o010;
const DIRECTORY_BYTES: u64 = 4096;

pub(crate) fn now() -> Timestamp {
    let since = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Timestamp(since.as_secs() as i64, since.subsec_nanos())
}

#[derive(Clone, Copy, Debug, Default)]
pub struct NewInode<'a> {
    /// With its kind.
    pub mode: u32,
    pub user: u32,
    pub group: u32,
    pub device: u32,
    /// Of a symbolic link.
    pub target: &'a [u8],
}

impl NewInode<'_> {
    /// One that belongs to this process's user.
    pub(super) fn own_directory() -> Self {
        let (user, group) = (nix::unistd::geteuid().into(), nix::unistd::getegid().into());
        Self { mode: kind::DIRECTORY | 0o755, user, group, ..Self::default() }
    }
}

impl Transaction<'_> {
    pub(crate) async fn inode(&self, number: u64) -> Result<Inode> {
        self.get(&Table::Inodes.key(number)).await?.ok_or(Errno::ENOENT)
    }

    pub(crate) fn save(&mut self, number: u64, inode: &Inode) {
        self.put(Table::Inodes.key(number), inode);
    }

    pub(crate) async fn totals(&self) -> Result<Totals> {
        Ok(self.get(&Table::Totals.key(0)).await?.unwrap_or_default())
    }

    pub(crate) async fn change_totals(&mut self, edit: impl FnOnce(&mut Totals)) -> Result<Totals> {
        let mut totals = self.totals().await?;
        edit(&mut totals);
        self.put(Table::Totals.key(0), &totals);
        Ok(totals)
    }

    /// Makes the root, unless the volume has one. It writes in either case.
    pub(crate) async fn make_root(&mut self) -> Result<()> {
        if self.change_totals(|_| {}).await?.last_inode == 0 {
            let (_, mut root) = self.new_inode(NewInode::own_directory()).await?;
            (root.links, root.parent) = (2, ROOT);
            self.save(ROOT, &root);
        }
        Ok(())
    }

    /// An inode without links, which is not saved yet. Numbers are never used twice.
    pub(crate) async fn new_inode(&mut self, new: NewInode<'_>) -> Result<(u64, Inode)> {
        let NewInode { mode, user, group, device, target } = new;
        let count = |totals: &mut Totals| {
            totals.last_inode += 1;
            totals.inodes += 1;
        };
        let (number, time) = (self.change_totals(count).await?.last_inode, now());
        let is_directory = mode & kind::MASK == kind::DIRECTORY;
        let size = if is_directory { DIRECTORY_BYTES } else { target.len() as u64 };
        let (accessed, modified, changed, text) = (time, time, time, target.into());
        let inode = Inode { mode, user, group, device, size, text, ..Inode::default() };
        Ok((number, Inode { accessed, modified, changed, ..inode }))
    }
}

impl Volume {
    /// With the size and times of writes that are still in memory.
    pub async fn attributes(&self, number: u64) -> Result<Inode> {
        // Taken first, so that a commit in between cannot hide a write from both.
        let unsaved = self.unsaved_extent(number);
        let mut inode = self.transact(async |it| it.inode(number).await).await?;
        unsaved.inspect(|unsaved| unsaved.show_in(&mut inode));
        Ok(inode)
    }

    pub async fn totals(&self) -> Result<Totals> {
        self.transact(async |it| it.totals().await).await
    }

    pub async fn change(&self, number: u64, changes: Changes) -> Result<Inode> {
        if changes.size.is_some() || changes.modified.is_some() {
            self.commit_writes(number, Urgency::Now).await?;
        }
        if let Some(size) = changes.size {
            self.unmap_most(number, &(size..u64::MAX)).await?;
        }
        self.transact(async |it| {
            let (mut inode, time) = (it.inode(number).await?, now());
            if changes.drop_privileges {
                // Without the right to execute, the group's bit grants nothing.
                inode.mode &=
                    !(SET_USER | (SET_GROUP * u32::from(inode.mode & GROUP_EXECUTES != 0)));
            }
            if let Some(mode) = changes.mode {
                inode.mode = inode.kind() | mode & !kind::MASK;
            }
            if let Some(size) = changes.size {
                match inode.kind() {
                    kind::FILE => it.unmap(number, &mut inode, size..u64::MAX).await?,
                    kind::DIRECTORY => return Err(Errno::EISDIR),
                    _ => return Err(Errno::EINVAL),
                }
                (inode.size, inode.modified) = (size, time);
            }
            inode.user = changes.user.unwrap_or(inode.user);
            inode.group = changes.group.unwrap_or(inode.group);
            inode.accessed = changes.accessed.map_or(inode.accessed, |to| to.unwrap_or(time));
            inode.modified = changes.modified.map_or(inode.modified, |to| to.unwrap_or(time));
            inode.changed = time;
            it.save(number, &inode);
            Ok(())
        })
        .await?;
        self.attributes(number).await
    }

    /// What a write by an ordinary user does to the mode. Returns whether that changed it.
    pub async fn drop_privileges(&self, number: u64) -> Result<bool> {
        let mode = self.attributes(number).await?.mode;
        let changes = Changes { drop_privileges: true, ..Changes::default() };
        Ok(mode & (SET_USER | SET_GROUP) != 0 && self.change(number, changes).await?.mode != mode)
    }
}
