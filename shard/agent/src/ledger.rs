//! The checkpoint's two copies, and the thread that lets no call leave before it is recorded.
//!
//! Each change is added to both copies, and they are synced in turn. So one always has every
//! change that was acted on, and the other lacks at most the last.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use roundhouse_alerts::{Alerts, Kind, Problem};
use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::tail::{Change, Checkpoint};
use roundhouse_io::plain::host_name;

use crate::follower::Event;
use crate::sender::Call;
use crate::source::{Facts, unix_ns};

const COPIES: [&str; 2] = ["checkpoint.a", "checkpoint.b"];
/// Space is taken ahead of need, so a full disk seldom stops the agent.
const FILE_BYTES_MIN: usize = 256 << 10;
const LOCK_TIME: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_millis(500);

pub struct Ledger {
    pub checkpoint: Checkpoint,
    folder: PathBuf,
    /// Locked for as long as the process lives.
    lock: File,
    /// `None` until both are written anew.
    copies: Option<[File; 2]>,
    /// The copy that is known to be intact, and so is rewritten last.
    intact: usize,
    file_bytes: usize,
    used_bytes: usize,
}

impl Ledger {
    pub fn open(folder: &Path, alerts: &Alerts) -> Result<Self> {
        let unusable = || format!("cannot use the state folder {}", folder.display());
        DirBuilder::new().recursive(true).mode(0o700).create(folder).with_context(unusable)?;
        let (lock, start) = (File::open(folder).with_context(unusable)?, Instant::now());
        while let Err(error) = lock.try_lock() {
            match error {
                TryLockError::Error(error) => return Err(error).with_context(unusable),
                _ if start.elapsed() > LOCK_TIME => {
                    bail!("another agent uses {}", folder.display())
                }
                _ => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        let (intact, mut checkpoint, is_damaged) = load(folder, alerts)?;
        let owner = format!("{} {}", host_name(), Facts::at(folder)?.id.inode);
        // The server drops a line whose number it has seen. Numbers that a lost write gave out, or
        // that a clone of this folder gives out, must never be used for other lines.
        if is_damaged || checkpoint.owner != owner {
            let mut producer = [0; 16];
            getrandom::fill(&mut producer).map_err(anyhow::Error::msg)?;
            (checkpoint.producer, checkpoint.owner) = (u128::from_le_bytes(producer), owner);
        }
        // Numbers never outrun the clock, so this passes all that an older state has forgotten.
        checkpoint.next_number = checkpoint.next_number.max(unix_ns(SystemTime::now())).max(1);
        let folder = folder.into();
        Ok(Self { checkpoint, folder, lock, copies: None, intact, file_bytes: 0, used_bytes: 0 })
    }

    /// Runs until `commits` is closed. The changes of all that are waiting share one sync.
    pub fn run(
        mut self,
        commits: Receiver<(Change, Vec<Call>)>,
        sender: Sender<Vec<Call>>,
        events: Sender<Event>,
        alerts: Alerts,
    ) {
        while let Ok(first) = commits.recv() {
            let (changes, calls): (Vec<_>, Vec<_>) =
                [first].into_iter().chain(commits.try_iter()).unzip();
            let count = changes.len();
            let frame = self.checkpoint.advance(changes);
            while let Err(error) = self.write(&frame) {
                self.copies = None;
                let cause = format!("{error}; lines wait in their files meanwhile");
                alerts.set(
                    Kind::CheckpointUnwritable,
                    vec![Problem::new(self.folder.display(), cause)],
                );
                std::thread::sleep(RETRY);
            }
            alerts.set(Kind::CheckpointUnwritable, Vec::new());
            calls
                .into_iter()
                .filter(|calls| !calls.is_empty())
                .for_each(|calls| drop(sender.send(calls)));
            let _ = events.send(Event::Recorded(count));
        }
    }

    fn write(&mut self, frame: &[u8]) -> io::Result<()> {
        let fits = self.used_bytes + frame.len() <= self.file_bytes;
        let Some(copies) = self.copies.as_ref().filter(|_| fits) else { return self.rewrite() };
        let turn = 1 - self.intact;
        copies[turn].write_all_at(frame, self.used_bytes as u64)?;
        copies[turn].sync_data()?;
        self.intact = turn;
        copies[1 - turn].write_all_at(frame, self.used_bytes as u64)?;
        self.used_bytes += frame.len();
        Ok(())
    }

    /// Writes the whole state over each copy, in place and one after the other.
    fn rewrite(&mut self) -> io::Result<()> {
        let state_bytes = self.checkpoint.encode(0).len();
        let held =
            COPIES.map(|name| self.folder.join(name).metadata().map_or(0, |file| file.len()));
        // A full disk may leave no room for more than the files have.
        let held = held[0].min(held[1]) as usize;
        let roomy = (3 * state_bytes).max(FILE_BYTES_MIN).next_power_of_two();
        let keeps_size = held >= state_bytes && (held >= roomy || self.copies.is_none());
        let file_bytes = if keeps_size { held.min(4 * roomy) } else { roomy };
        let mut image = self.checkpoint.encode(file_bytes as u64);
        image.resize(file_bytes, 0);
        let mut write = || {
            let turn = 1 - self.intact;
            let mut options = File::options();
            options.write(true).create(true).mode(0o600);
            let file = options.open(self.folder.join(COPIES[turn]))?;
            // Growing comes first, so that running out of space harms nothing that was there.
            let kept = (file.metadata()?.len() as usize).min(file_bytes);
            file.write_all_at(&image[kept..], kept as u64)?;
            file.write_all_at(&image[..kept], 0)?;
            file.set_len(file_bytes as u64)?;
            file.sync_data()?;
            self.intact = turn;
            io::Result::Ok(file)
        };
        let mut copies = [write()?, write()?];
        if self.intact == 0 {
            copies.reverse();
        }
        self.lock.sync_all()?;
        (self.copies, self.file_bytes, self.used_bytes) = (Some(copies), file_bytes, state_bytes);
        Ok(())
    }
}

/// The better copy's number and state, and whether either copy is damaged.
fn load(folder: &Path, alerts: &Alerts) -> Result<(usize, Checkpoint, bool)> {
    let mut copies = Vec::new();
    for path in COPIES.map(|name| folder.join(name)) {
        let bytes = match std::fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            read => Some(read.with_context(|| format!("cannot read {}", path.display()))?),
        };
        let copy = bytes.map(|bytes| Checkpoint::decode(&bytes));
        if let Some(Err(newer @ Damage::Newer(_))) = copy {
            bail!("cannot use {}: {newer}", path.display());
        }
        copies.push((path, copy));
    }
    let sequence = |at: usize| Some(copies[at].1.as_ref()?.as_ref().ok()?.0.sequence);
    let (best, newest) = (usize::from(sequence(1) > sequence(0)), sequence(0).max(sequence(1)));
    let mut is_damaged = false;
    for (path, copy) in &copies {
        let fault = match copy {
            // The very first write may have been cut short, and nothing was sent before it ended.
            None if newest <= Some(1) => continue,
            None => "it is missing".into(),
            Some(Err(damage)) => damage.to_string(),
            Some(Ok((_, false))) => Damage::CutShort.to_string(),
            Some(Ok((copy, _))) if Some(copy.sequence + 1) < newest => "it lacks changes".into(),
            Some(Ok(_)) => continue,
        };
        let remedy = match newest {
            Some(_) => "the best copy is used, and nothing is skipped",
            None => "no copy can be used, so every file is sent again",
        };
        alerts.report(
            Kind::CheckpointDamaged,
            Problem::new(path.display(), format!("{fault}; {remedy}")),
        );
        is_damaged = true;
    }
    let checkpoint = copies.swap_remove(best).1.and_then(Result::ok).unwrap_or_default().0;
    Ok((best, checkpoint, is_damaged))
}
