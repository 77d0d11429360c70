//! Extended attributes.

use nix::libc::{XATTR_CREATE, XATTR_REPLACE};
use roundhouse_formats::stored::volume::rows::{Key, Table};

use super::now;
use crate::kv::Transaction;
use crate::{Errno, Result, Volume};

/// So many of the longest names fill the 64 KiB that Linux can list.
const ATTRIBUTES_MAX: u32 = 256;

/// Access control lists are among the others, and would be stored without being enforced.
fn key(number: u64, name: &[u8]) -> Result<Key> {
    let is_plain =
        ["user.", "trusted.", "security."].iter().any(|it| name.starts_with(it.as_bytes()));
    is_plain.then(|| Table::Attributes.named(number, name)).ok_or(Errno::EOPNOTSUPP)
}

impl Transaction<'_> {
    pub(super) async fn attribute_keys(&self, number: u64) -> Result<Vec<Key>> {
        let count = self.inode(number).await?.attributes as usize;
        let rows = self.scan_bytes(Table::Attributes.of(number), count).await?;
        Ok(rows.into_iter().map(|(key, _)| key).collect())
    }
}

impl Volume {
    pub async fn extended(&self, number: u64, name: &[u8]) -> Result<Vec<u8>> {
        let key = key(number, name)?;
        self.transact(async |it| it.get_bytes(&key).await?.ok_or(Errno::ENODATA)).await
    }

    pub async fn extended_names(&self, number: u64) -> Result<Vec<Vec<u8>>> {
        let keys = self.transact(async |it| it.attribute_keys(number).await).await?;
        Ok(keys.into_iter().map(|key| key.rest).collect())
    }

    /// `None` removes it. The flags are those of `setxattr`.
    pub async fn set_extended(
        &self,
        number: u64,
        name: &[u8],
        value: Option<&[u8]>,
        flags: i32,
    ) -> Result<()> {
        let key = key(number, name)?;
        self.transact(async |it| {
            let (mut inode, exists) =
                (it.inode(number).await?, it.get_bytes(&key).await?.is_some());
            inode.attributes = inode.attributes + u32::from(value.is_some()) - u32::from(exists);
            match value {
                _ if exists && flags & XATTR_CREATE != 0 => return Err(Errno::EEXIST),
                _ if !exists && (flags & XATTR_REPLACE != 0 || value.is_none()) => {
                    return Err(Errno::ENODATA);
                }
                _ if inode.attributes > ATTRIBUTES_MAX => return Err(Errno::ENOSPC),
                Some(value) => it.put_bytes(key.clone(), value.into()),
                None => it.delete(key.clone()),
            }
            inode.changed = now();
            it.save(number, &inode);
            Ok(())
        })
        .await
    }
}
