//! Who has a shared volume mounted. Each member keeps rewriting its row; the others drop one that
//! has stopped, and with it its locks and open files. No clocks need to agree.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use foldhash::HashMap;
use roundhouse_formats::config::Mount;
use roundhouse_formats::stored::BLOCK_BYTES;
use roundhouse_formats::stored::volume::VolumeId;
use roundhouse_formats::stored::volume::object::EPOCH_MAX;
use roundhouse_formats::stored::volume::rows::{Member, Sharing, Table};
use roundhouse_io::bucket::Bucket;
use roundhouse_io::{Access, Blocks, Fault, File, Flush, Io};

use super::Mirror;
use crate::kv::{self, Transaction};
use crate::ship::chain::{self, refused};
use crate::{Errno, Result, Volume};

/// In the folder of a shared volume: a random number, by which a mount knows its own last run.
pub const MACHINE: &str = "machine";
/// In the bucket: an object whose name holds the volume and its last writer's epoch.
pub const MARKS: &str = "shared";
const MEMBERS_MAX: usize = 1024;
const BEATS_PER_LEASE: u32 = 3;
/// How far behind the others a mount is, for programs that keep a file open and take no lock.
const POLL_PERIOD: Duration = Duration::from_millis(100);

fn mark(volume: VolumeId, epoch: u64) -> String {
    format!("{MARKS}/{volume:032x}-{epoch:08x}")
}

fn read_mark(name: &str) -> Option<(VolumeId, u64)> {
    let (volume, epoch) = name.rsplit('/').next()?.split_once('-')?;
    VolumeId::from_str_radix(volume, 16).ok().zip(u64::from_str_radix(epoch, 16).ok())
}

async fn machine(io: &Io, dir: &Path) -> std::result::Result<u128, Fault> {
    if let Ok(file) = File::open(io, dir.join(MACHINE), Access::Read).await
        && let Some(number) = file.read(Blocks::zeroed(BLOCK_BYTES), 0).await?.first_chunk()
    {
        return Ok(u128::from_le_bytes(*number));
    }
    let (file, number) = (File::open(io, dir.join(MACHINE), Access::Create).await?, io.random());
    file.write(Blocks::padded(&number.to_le_bytes()), 0, Flush::Now).await.map(|_| number)
}

/// Makes this mount a member, and the volume if it is new. Returns the volume and the epoch.
pub async fn join(
    io: &Io,
    mirror: &Mirror,
    bucket: &Bucket,
    (dir, holder): (&Path, String),
    settings: &Mount,
) -> std::result::Result<(VolumeId, u64), Fault> {
    let marks = bucket.list(MARKS).await.map_err(|refusal| refused(bucket, refusal))?;
    let (marks, has_chain) =
        (Vec::from_iter(marks.into_iter().map(|it| it.0)), chain::head(bucket).await?.is_some());
    let marked = Vec::from_iter(marks.iter().filter_map(|name| read_mark(name)));
    let (machine, writes) = (machine(io, dir).await?, !settings.read_only);
    let lease_millis = settings.lease.0.as_millis() as u32;
    let own = Member { holder, machine, writes, lease_millis, ..Member::default() };
    let admit = async |it: &mut Transaction<'_>| {
        let (known, members) =
            (it.get::<Sharing>(&Table::Sharing.key(0)).await?, it.members().await?);
        let Sharing { volume, last_epoch } =
            known.unwrap_or(Sharing { volume: io.random(), last_epoch: 0 });
        // The bucket is ahead of a database that was restored from a backup.
        let epoch = marked.iter().map(|&(_, epoch)| epoch).fold(last_epoch, u64::max) + 1;
        let problem = if has_chain || marked.iter().any(|&(other, _)| other != volume) {
            format!("the bucket {} holds another volume", bucket.address)
        } else if marked.is_empty() && it.totals().await?.bytes > 0 {
            format!("the bucket {} does not hold this volume", bucket.address)
        } else if known.is_none() && !writes {
            format!("it holds no volume `{}`", settings.volume)
        } else if members.len() >= MEMBERS_MAX || epoch > EPOCH_MAX {
            "the volume has been mounted as often as its format allows".into()
        } else {
            // We hold the folder, so a member of this machine is a run that has died.
            for (dead, _) in members.iter().filter(|(_, member)| member.machine == machine) {
                it.drop_member(*dead).await?;
            }
            it.put(Table::Sharing.key(0), &Sharing { volume, last_epoch: epoch });
            it.put(Table::Members.key(epoch), &Member { seen: it.commit_number(), ..own.clone() });
            it.make_root().await?;
            return Ok(Ok((volume, epoch)));
        };
        Ok(Err(problem))
    };
    let admitted = async { mirror.refresh().await.and(kv::transact(mirror, admit).await) };
    let lost = |errno: Errno| mirror.loss().map_or_else(|| mirror.unusable(errno), Fault::Unusable);
    let (volume, epoch) = admitted.await.map_err(lost)?.map_err(|it| mirror.unusable(it))?;
    mirror.membership.replace(Some((Table::Members.key(epoch), settings.bucket_timeout.0)));
    if writes {
        bucket
            .put(&mark(volume, epoch), vec![vec![0].into()])
            .await
            .map_err(|it| refused(bucket, it))?;
        bucket.delete(&marks).await.map_err(|refusal| refused(bucket, refusal))?;
    }
    Ok((volume, epoch))
}

impl Transaction<'_> {
    /// By epoch. A volume that is not shared has none.
    pub(crate) async fn members(&self) -> Result<Vec<(u64, Member)>> {
        let (mut keys, mut members) = (Table::Members.all(), Vec::new());
        while let page @ [.., (last, _)] = &self.scan::<Member>(keys.clone(), 8).await?[..] {
            keys.start = last.successor();
            members.extend(page.iter().map(|(key, member)| (key.owner(), member.clone())));
        }
        Ok(members)
    }

    /// Whether the writer of that epoch has been, and can commit nothing more.
    pub(crate) async fn has_left(&self, epoch: u64) -> Result<bool> {
        let sharing = self.get::<Sharing>(&Table::Sharing.key(0)).await?;
        Ok(sharing.is_some_and(|it| epoch <= it.last_epoch)
            && self.get_bytes(&Table::Members.key(epoch)).await?.is_none())
    }

    async fn drop_member(&mut self, epoch: u64) -> Result<()> {
        self.delete(Table::Members.key(epoch));
        self.drop_locks_of(epoch).await
    }
}

impl Volume {
    /// Returns once this mount knows of all that the others have done so far.
    pub async fn refresh(&self) -> Result<()> {
        match self.mirror() {
            Some(mirror) => mirror.refresh().await,
            None => Ok(()),
        }
    }

    /// [Holds](Self::hold) an inode of a shared volume, as it is after all closes so far.
    pub async fn open(&self, number: u64) -> Result<()> {
        self.refresh().await?;
        let was_in_use = self.is_in_use(number);
        self.hold(number);
        let keep = async |it: &mut Transaction<'_>| {
            if it.inode(number).await?.is_being_removed() {
                return Err(Errno::ENOENT);
            } else if !was_in_use && it.get_bytes(&Table::Orphans.key(number)).await?.is_some() {
                // It lost its name after the lookup, and our row may have said that we do not need it.
                self.renew(it).await?;
            }
            Ok(())
        };
        self.transact_always(keep).await.inspect_err(|_| self.let_go(number, 1))
    }

    async fn renew(&self, it: &mut Transaction<'_>) -> Result<()> {
        let (key, mut open) = (Table::Members.key(self.epoch), Vec::new());
        let member: Member = it.get(&key).await?.ok_or(Errno::EIO)?;
        let held = Vec::from_iter(self.holds.borrow().keys().copied());
        for number in held {
            open.extend(it.get_bytes(&Table::Orphans.key(number)).await?.map(|_| number));
        }
        it.put(key, &Member { seen: it.commit_number(), open, ..member });
        Ok(())
    }

    pub(crate) async fn follow_others(self: Rc<Self>) {
        loop {
            self.io.sleep(POLL_PERIOD).await;
            // The database's failures are in the log already.
            let _ = self.refresh().await;
        }
    }

    /// Silence counts only while the database answers us, so its outage drops no one.
    pub(crate) async fn stay_a_member(self: Rc<Self>, mirror: Rc<Mirror>) {
        let period = self.settings.lease.0 / BEATS_PER_LEASE;
        let mut silences = HashMap::<(u64, u64), Duration>::default();
        loop {
            let failures = mirror.state.borrow().failures;
            self.io.sleep(period).await;
            let start = self.io.now();
            // After an outage everyone gets a whole lease to come back.
            let is_steady =
                || mirror.state.borrow().failures == failures && self.io.now() - start < period;
            let beat = async |it: &mut Transaction<'_>| {
                let (mut silent, mut dropped) = (HashMap::default(), Vec::new());
                self.renew(it).await?;
                for (epoch, member) in it.members().await? {
                    let silence = silences
                        .get(&(epoch, member.seen))
                        .filter(|_| is_steady())
                        .map_or(Duration::ZERO, |it| *it + period);
                    silent.insert((epoch, member.seen), silence);
                    if silence >= Duration::from_millis(member.lease_millis.into()) {
                        it.drop_member(epoch).await?;
                        dropped.push(member.holder);
                    }
                }
                Ok((silent, dropped))
            };
            let (silent, dropped) = self.transact_always(beat).await.unwrap_or_default();
            silences = silent;
            for holder in dropped {
                tracing::warn!(
                    "{} has been silent for its lease, and loses its locks and open files",
                    holder.escape_debug()
                );
            }
        }
    }

    pub(crate) async fn leave(&self) -> Result<()> {
        self.mirror().map(|mirror| mirror.membership.take());
        self.transact_always(async |it| it.drop_member(self.epoch).await).await
    }

    /// Whether it falls to this mount to compact and sweep, which one is enough for.
    pub(crate) async fn is_steward(&self) -> Result<bool> {
        let members = self.transact(async |it| it.members().await).await?;
        Ok(members
            .iter()
            .find(|(_, member)| member.writes)
            .is_none_or(|&(first, _)| first == self.epoch))
    }
}
