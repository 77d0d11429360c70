//! `flock` and `fcntl` locks across machines. On other volumes the kernel keeps them.

use std::time::Duration;

use roundhouse_formats::stored::volume::rows::{Key, Lock, Table};

use crate::data::Urgency;
use crate::kv::Transaction;
use crate::{Errno, Result, Volume};

const LOCKS_PER_FILE_MAX: usize = 4096;
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const PAUSE_MAX: Duration = Duration::from_millis(50);

/// Whose locks a `close` gives up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockOwner {
    /// Any close ends a process's `fcntl` locks on that file.
    Process(u64),
    /// The last ends all that were taken through that open file.
    Handle(u64),
}

fn is_same_holder(a: &Lock, b: &Lock) -> bool {
    (a.member, a.owner, a.is_flock) == (b.member, b.owner, b.is_flock)
}

fn conflict(locks: &[Lock], wanted: &Lock) -> Option<Lock> {
    let clashes = |it: &&Lock| {
        let overlaps =
            it.is_flock == wanted.is_flock && it.first <= wanted.last && wanted.first <= it.last;
        overlaps && (it.is_exclusive || wanted.is_exclusive) && !is_same_holder(it, wanted)
    };
    locks.iter().find(clashes).copied()
}

/// Takes the range of `new` out of its holder's locks, and unless it `unlocks`, adds it.
fn replace(locks: &[Lock], mut new: Lock, unlocks: bool) -> Vec<Lock> {
    let (mut result, (first, last)) = (Vec::new(), (new.first, new.last));
    for &old in locks {
        let touches = old.first <= last.saturating_add(1) && first <= old.last.saturating_add(1);
        if !is_same_holder(&old, &new) || !touches {
            result.push(old);
        } else if !unlocks && old.is_exclusive == new.is_exclusive {
            (new.first, new.last) = (new.first.min(old.first), new.last.max(old.last));
        } else {
            result.extend((old.first < first).then(|| Lock { last: first - 1, ..old }));
            result.extend((old.last > last).then(|| Lock { first: last + 1, ..old }));
        }
    }
    result.extend((!unlocks).then_some(new));
    result
}

impl Transaction<'_> {
    async fn locks(&self, number: u64) -> Result<Vec<Lock>> {
        Ok(self.get(&Table::Locks.key(number)).await?.unwrap_or_default())
    }

    fn change_locks(&mut self, key: Key, old: &[Lock], new: Vec<Lock>) {
        match &new[..] {
            same if same == old => {}
            [] => self.delete(key),
            _ => self.put(key, &new),
        }
    }

    pub(super) async fn drop_locks_of(&mut self, member: u64) -> Result<()> {
        let mut keys = Table::Locks.all();
        while let page @ [.., (last, _)] = &self.scan::<Vec<Lock>>(keys.clone(), 256).await?[..] {
            keys.start = last.successor();
            for (key, locks) in page {
                let others = locks.iter().copied().filter(|lock| lock.member != member);
                self.change_locks(key.clone(), locks, others.collect());
            }
        }
        Ok(())
    }
}

impl Volume {
    /// A lock that would keep `wanted` out. If another machine has it, it names no process.
    pub async fn test_lock(&self, number: u64, wanted: Lock) -> Result<Option<Lock>> {
        self.refresh().await?;
        let locks = self.transact(async |it| it.locks(number).await).await?;
        let found = conflict(&locks, &Lock { member: self.epoch, ..wanted });
        Ok(found
            .map(|it| Lock { process: if it.member == self.epoch { it.process } else { 0 }, ..it }))
    }

    /// Whoever gets a lock sees all that its last holder wrote to the file. While another has it,
    /// this waits until `gives_up` has a reason.
    pub async fn lock(
        &self,
        number: u64,
        lock: Lock,
        gives_up: impl Fn() -> Option<Errno>,
    ) -> Result<()> {
        if !lock.is_exclusive {
            self.commit_writes(number, Urgency::Now).await?;
        }
        let mut pause = Duration::ZERO;
        while !self.change_lock(number, lock, false).await? {
            // A commit shows that the copy was up to date, but a refusal does not.
            if !pause.is_zero() {
                gives_up().map_or(Ok(()), Err)?;
                self.io.sleep(pause).await;
            }
            pause = (2 * pause).clamp(FIRST_PAUSE, PAUSE_MAX);
            self.refresh().await?;
        }
        Ok(())
    }

    pub async fn unlock(&self, number: u64, lock: Lock) -> Result<()> {
        self.commit_writes(number, Urgency::Now).await?;
        self.change_lock(number, lock, true).await.map(drop)
    }

    /// Returns `false` if another's lock is in the way.
    async fn change_lock(&self, number: u64, lock: Lock, unlocks: bool) -> Result<bool> {
        let lock = Lock { member: self.epoch, ..lock };
        self.transact_always(async |it| {
            let old = it.locks(number).await?;
            let new = replace(&old, lock, unlocks);
            if !unlocks && conflict(&old, &lock).is_some() {
                return Ok(false);
            } else if new.len() > LOCKS_PER_FILE_MAX {
                return Err(Errno::ENOLCK);
            }
            it.change_locks(Table::Locks.key(number), &old, new);
            Ok(true)
        })
        .await
    }

    pub async fn unlock_all(&self, number: u64, owner: LockOwner) -> Result<()> {
        let stays = |lock: &Lock| match owner {
            _ if lock.member != self.epoch => true,
            LockOwner::Process(process) => lock.is_flock || lock.owner != process,
            LockOwner::Handle(handle) => lock.handle != handle,
        };
        self.transact_always(async |it| {
            let old = it.locks(number).await?;
            it.change_locks(
                Table::Locks.key(number),
                &old,
                old.iter().copied().filter(stays).collect(),
            );
            Ok(())
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_split_and_join_as_if_each_byte_had_its_own_lock() {
        let (mut random, mut locks) = (fastrand::Rng::with_seed(0), Vec::new());
        let mut model = [[None; 24]; 3];
        for _ in 0..20_000 {
            let (owner, first, is_exclusive) =
                (random.usize(..3), random.usize(..24), random.u8(..4) == 0);
            let (last, unlocks) = (random.usize(first..24), random.bool());
            let (owner_id, range) = (owner as u64, first..=last);
            let lock = Lock {
                owner: owner_id,
                first: first as u64,
                last: last as u64,
                is_exclusive,
                ..Lock::default()
            };
            let mut rivals =
                (0..3).filter(|&it| it != owner).flat_map(|it| &model[it][range.clone()]);
            let is_refused = rivals.any(|held| held.is_some_and(|it| it || is_exclusive));
            assert_eq!(conflict(&locks, &lock).is_some(), is_refused);
            if unlocks || !is_refused {
                locks = replace(&locks, lock, unlocks);
                model[owner][range].fill((!unlocks).then_some(is_exclusive));
            }
            let runs = model.iter().flat_map(|bytes| bytes.chunk_by(PartialEq::eq));
            assert_eq!(locks.len(), runs.filter(|run| run[0].is_some()).count());
        }
    }
}
