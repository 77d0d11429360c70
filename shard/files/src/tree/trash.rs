//! What becomes of an inode after its last name: the trash, then the orphans, then nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use roundhouse_formats::stored::volume::rows::{Inode, Key, ROOT, Table, Trashed, kind};
use serde::{Deserialize, Serialize};

use super::names::names;
use super::{NewInode, now};
use crate::kv::Transaction;
use crate::{Errno, Result, Volume};

/// Of a longer path only the end is kept.
const PATH_BYTES_MAX: usize = 4096;
const SPANS_PER_COMMIT: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrashItem {
    pub path: String,
    pub inode: u64,
    pub is_directory: bool,
    pub bytes: u64,
    /// Seconds since 1970.
    pub deleted: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restored {
    pub paths: Vec<String>,
    /// Paths that something else has taken.
    pub skipped: Vec<String>,
    /// Inodes that changed without the kernel's knowledge.
    #[serde(skip)]
    pub changed: BTreeSet<u64>,
}

fn is_within(path: &[u8], folder: &[u8]) -> bool {
    let mut own = names(path);
    names(folder).all(|name| own.next() == Some(name))
}

impl Transaction<'_> {
    pub(super) async fn put_in_trash(&mut self, place: (u64, &[u8]), number: u64) -> Result<()> {
        let (mut directory, mut path) = (place.0, [b"/", place.1].concat());
        while directory != ROOT && path.len() < PATH_BYTES_MAX {
            let Inode { parent, text, .. } = self.inode(directory).await?;
            (directory, path) = (parent, [b"/", &text[..], &path].concat());
        }
        let deleted = now();
        self.put(Table::Trash.numbered(deleted.0 as u64, number), &Trashed { path, deleted });
        Ok(())
    }

    /// Puts an item back under `path`, and returns the inodes on the way to it.
    async fn take_from_trash(&mut self, key: &Key, path: &[u8]) -> Result<Vec<u64>> {
        self.get_bytes(key).await?.ok_or(Errno::ENOENT)?;
        let mut inode = self.inode(key.number()).await?;
        let names: Vec<_> = names(path).collect();
        let (name, folders) = names.split_last().ok_or(Errno::EINVAL)?;
        let (mut directory, mut way) = (ROOT, vec![key.number(), ROOT]);
        // No one knows who could enter a missing one before, so only the item's owner can now.
        let (mode, user, group) = (kind::DIRECTORY | 0o700, inode.user, inode.group);
        let new = NewInode { mode, user, group, ..NewInode::default() };
        for folder in folders {
            directory = self.find_or_make((directory, folder), new).await?;
            way.push(directory);
        }
        self.delete(key.clone());
        self.link((directory, name), key.number(), &mut inode).await.map(|()| way)
    }

    pub(super) fn orphan(&mut self, number: u64) {
        self.put(Table::Orphans.key(number), &self.commit_number());
    }

    /// Removes some of an orphan, and returns whether there is more to do. Every mount but the one
    /// of `epoch` must have seen that it is one, and not have it open.
    async fn reap(&mut self, number: u64, epoch: u64) -> Result<bool> {
        let Some(since) = self.get::<u64>(&Table::Orphans.key(number)).await? else {
            return Ok(false);
        };
        let mut others = self.members().await?.into_iter().filter(|&(other, _)| other != epoch);
        if others.any(|(_, member)| member.seen <= since || member.open.contains(&number)) {
            return Ok(false);
        }
        let mut inode = self.inode(number).await?;
        let limit = if inode.stored > 0 { SPANS_PER_COMMIT } else { 0 };
        let end = self.spans_from(number, 0, limit).await?.last().map_or(0, |last| last.end());
        self.unmap(number, &mut inode, 0..end).await?;
        if inode.stored > 0 && end > 0 {
            self.save(number, &Inode { mode: 0, ..inode });
            return Ok(true);
        }
        let own = [Table::Inodes.key(number), Table::Orphans.key(number)];
        self.attribute_keys(number).await?.into_iter().chain(own).for_each(|key| self.delete(key));
        self.change_totals(|totals| totals.inodes -= 1).await.map(|_| false)
    }
}

impl Volume {
    pub(super) fn has_trash(&self) -> bool {
        !self.settings.trash.0.is_zero()
    }

    /// A path as the mount shows it.
    fn shown(&self, path: &[u8]) -> String {
        let own = Vec::from_iter(names(path).skip(names(&self.in_subdir(b"")).count()));
        format!("/{}", String::from_utf8_lossy(&own.join(&b'/')))
    }

    /// What was deleted within the last `age` and has a path that is `wanted`, oldest first.
    async fn trashed(
        &self,
        age: Option<Duration>,
        wanted: impl Fn(&[u8]) -> bool,
    ) -> Result<Vec<(Key, Trashed, Inode)>> {
        let since = age.map_or(0, |age| (now().0 as u64).saturating_sub(age.as_secs()));
        let (mut keys, mut items) = (Table::Trash.key(since)..Table::Trash.all().end, Vec::new());
        while let Some(page) = self.page::<Trashed>(&mut keys).await? {
            for (key, trashed) in page.into_iter().filter(|(_, it)| wanted(&it.path)) {
                if let Ok(inode) = self.attributes(key.number()).await {
                    items.push((key, trashed, inode));
                }
            }
        }
        items.sort_by_key(|(_, trashed, _)| trashed.deleted);
        Ok(items)
    }

    pub async fn list_trash(&self, path: &[u8], age: Option<Duration>) -> Result<Vec<TrashItem>> {
        let path = &self.in_subdir(path);
        let describe = |(key, trashed, inode): (Key, Trashed, Inode)| TrashItem {
            path: self.shown(&trashed.path),
            inode: key.number(),
            is_directory: inode.is_directory(),
            bytes: if inode.is_directory() { 0 } else { inode.size },
            deleted: trashed.deleted.0,
        };
        Ok(self.trashed(age, |it| is_within(it, path)).await?.into_iter().map(describe).collect())
    }

    /// Brings back the newest version of all that was at or below `path`, and the directories above
    /// it. If a file has taken `path` itself, the old one gets a name beside it.
    pub async fn restore_trash(&self, path: &[u8], age: Option<Duration>) -> Result<Restored> {
        let path = &self.in_subdir(path);
        let items = self.trashed(age, |it| is_within(it, path) || is_within(path, it)).await?;
        let mut restored = Restored::default();
        if !items.iter().any(|(_, trashed, _)| is_within(&trashed.path, path)) {
            return Ok(restored);
        }
        let newest: BTreeMap<_, _> = (items.into_iter())
            .filter(|(_, trashed, inode)| inode.is_directory() || is_within(&trashed.path, path))
            .map(|(key, trashed, inode)| (trashed.path, (key, inode.is_directory())))
            .collect();
        for (mut to, (key, is_directory)) in newest {
            if !is_directory && is_within(path, &to) && self.resolve(&to).await.is_ok() {
                to.extend(format!(".restored-{}", key.number()).bytes());
            }
            match self.transact(async |it| it.take_from_trash(&key, &to).await).await {
                Ok(changed) => {
                    restored.changed.extend(changed);
                    restored.paths.push(self.shown(&to));
                }
                Err(Errno::EEXIST) if is_directory => {}
                Err(Errno::EEXIST | Errno::ENOTDIR | Errno::ENOENT | Errno::ENAMETOOLONG) => {
                    restored.skipped.push(self.shown(&to));
                }
                Err(errno) => return Err(errno),
            }
            roundhouse_io::yield_now().await;
        }
        self.durable().await.map(|()| restored)
    }

    /// Gives up what was deleted within the subdir more than `age` ago, and returns how many items
    /// that was.
    pub async fn empty_trash(&self, age: Duration) -> Result<u64> {
        let second = (now().0 as u64).saturating_sub(age.as_secs()) + u64::from(age.is_zero());
        let (mut keys, mut count) = (Table::Trash.all().start..Table::Trash.key(second), 0);
        let subdir = self.in_subdir(b"");
        while let Some(page) = self.page::<Trashed>(&mut keys).await? {
            let expire = async |it: &mut Transaction<'_>| {
                let mut expired = 0;
                for (key, _) in page.iter().filter(|(_, it)| is_within(&it.path, &subdir)) {
                    if it.get_bytes(key).await?.is_some() {
                        it.orphan(key.number());
                        it.delete(key.clone());
                        expired += 1;
                    }
                }
                Ok(expired)
            };
            count += self.transact(expire).await?;
        }
        Ok(count)
    }

    /// Removes the orphans that no one holds.
    pub(crate) async fn reap_orphans(&self) -> Result<()> {
        let mut keys = Table::Orphans.all();
        while let Some(page) = self.page::<u64>(&mut keys).await? {
            for number in page.iter().map(|(key, _)| key.owner()) {
                let step = async |it: &mut Transaction<'_>| {
                    Ok(!self.is_in_use(number) && it.reap(number, self.epoch).await?)
                };
                while self.transact(step).await? {
                    roundhouse_io::yield_now().await;
                }
                roundhouse_io::yield_now().await;
            }
        }
        Ok(())
    }
}
