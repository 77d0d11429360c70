//! What keeps the kernel's view of a shared volume true. The kernel asks again for each name in a
//! path, and is told to forget an inode that another machine has changed.

use std::rc::Rc;
use std::time::Duration;

use nix::libc;
use roundhouse_formats::fuse::reply::{Reply, opened};
use roundhouse_formats::fuse::{Header, Locking};
use roundhouse_formats::stored::volume::rows::Lock;

use super::session::Session;
use crate::{Errno, LockOwner, Result};

const FORGETTING_PERIOD: Duration = Duration::from_millis(50);

impl Session {
    /// Returns once the kernel has nothing outdated of these inodes.
    async fn forget_changes(&self, numbers: impl IntoIterator<Item = u64>) {
        let Some(mirror) = self.volume.mirror() else { return };
        let last_change = |number| Some((number, *mirror.changed.borrow().get(&number)?));
        let changes = Vec::from_iter(numbers.into_iter().filter_map(last_change));
        self.invalidate(changes.iter().map(|&(number, _)| number).collect()).await;
        for change in changes.into_iter().filter(|&it| last_change(it.0) == Some(it)) {
            mirror.changed.borrow_mut().remove(&change.0);
        }
    }

    pub(super) async fn keep_forgetting(self: Rc<Self>) {
        while let Some(mirror) = self.volume.mirror() {
            self.volume.io.sleep(FORGETTING_PERIOD).await;
            let changed = Vec::from_iter(mirror.changed.borrow().keys().copied());
            self.forget_changes(changed).await;
        }
    }

    /// `ESTALE` has the kernel look the path up again.
    pub(super) async fn open_shared(&self, number: u64, flags: u32) -> Result<Reply> {
        let stale = |errno| if errno == Errno::ENOENT { Errno::ESTALE } else { errno };
        self.volume.open(number).await.map_err(stale)?;
        self.forget_changes([number]).await;
        Ok(self.open(Reply::default(), open_flags(flags)))
    }

    pub(super) async fn release_shared(&self, number: u64, handle: u64) -> Result<()> {
        let unlocked = self.volume.unlock_all(number, LockOwner::Handle(handle)).await;
        self.volume.let_go(number, 1);
        unlocked
    }

    pub(super) async fn lock(
        &self,
        header: Header,
        number: u64,
        lock: Lock,
        how: Locking,
    ) -> Result<Reply> {
        let gives_up = || match how {
            Locking::Wait => self.was_signalled(header.unique).then_some(Errno::EINTR),
            _ => Some(Errno::EAGAIN),
        };
        match how {
            Locking::Test => return Ok(Reply::lock(self.volume.test_lock(number, lock).await?)),
            Locking::Unlock => self.volume.unlock(number, lock).await?,
            Locking::Try | Locking::Wait => {
                self.volume.lock(number, lock, gives_up).await?;
                self.forget_changes([number]).await;
            }
        }
        Ok(Reply::default())
    }
}

/// The kernel appends where it last saw the file end, so such writes must go past its cache.
pub(super) fn open_flags(flags: u32) -> u32 {
    if flags as i32 & libc::O_APPEND == 0 { 0 } else { opened::DIRECT }
}
