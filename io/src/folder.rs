//! A data folder: its lock, its manifest, and the files that the manifest lists.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::lock::Mutex as AsyncMutex;
use roundhouse_formats::stored::batch::{BatchHeader, LogId, SegmentLabel};
use roundhouse_formats::stored::manifest::{Manifest, Mark, SegmentEntry};
use roundhouse_formats::stored::{BLOCK_BYTES, Damage, StoreId};

use crate::retention::Retention;
use crate::{Access, At, Blocks, Fault, File, Flush, Io};

pub const MANIFEST: &str = "manifest";
/// In a folder while it is being filled.
const UNFINISHED: &str = "unfinished";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Segment,
    Snapshot,
}

impl Kind {
    const ALL: [Self; 2] = [Self::Segment, Self::Snapshot];

    pub fn dir(self, root: &Path) -> PathBuf {
        root.join(if self == Self::Segment { "wal" } else { "snapshots" })
    }

    pub fn path(self, root: &Path, id: u64) -> PathBuf {
        self.dir(root)
            .join(format!("{id:016x}.{}", if self == Self::Segment { "wal" } else { "snap" }))
    }
}

/// Each file that `manifest` lists, with its size.
pub fn listed_files(manifest: &Manifest) -> impl Iterator<Item = (Kind, u64, u64)> {
    let segments = manifest
        .logs
        .iter()
        .flat_map(|log| &log.segments)
        .map(|file| (Kind::Segment, file.id, file.bytes));
    segments.chain(manifest.snapshots.iter().map(|file| (Kind::Snapshot, file.id, file.bytes)))
}

/// Keeps other processes out of `root`, which is made if need be, until the result is dropped.
pub fn lock(root: &Path) -> Result<fs::File, Fault> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(root).at("create", root)?;
    let path = root.join("lock");
    let file =
        fs::File::options().create(true).append(true).mode(0o600).open(&path).at("open", &path)?;
    wait_for_lock(root, file, fs::File::try_lock)
}

/// Keeps a server out of `root` until the result is dropped, and writes nothing. A folder that was
/// never served has no lock to take.
pub fn lock_for_reading(root: &Path) -> Result<Option<fs::File>, Fault> {
    let path = root.join("lock");
    match fs::File::open(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        opened => {
            wait_for_lock(root, opened.at("open", &path)?, fs::File::try_lock_shared).map(Some)
        }
    }
}

fn wait_for_lock(
    root: &Path,
    file: fs::File,
    try_lock: fn(&fs::File) -> Result<(), fs::TryLockError>,
) -> Result<fs::File, Fault> {
    // A ring can hold the descriptors of a dead process for a moment.
    for _ in 0..400 {
        match try_lock(&file) {
            Ok(()) => return Ok(file),
            Err(fs::TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
            Err(fs::TryLockError::Error(cause)) => return Err(cause).at("lock", root),
        }
    }
    Err(Fault::Unusable(format!("the data folder {} is locked by another process", root.display())))
}

/// Why a change to the folder did not happen.
#[derive(Debug, thiserror::Error)]
pub enum Setback {
    /// Nothing that matters was touched, as when the disk is full. It can be tried again.
    #[error(transparent)]
    Harmless(#[from] Fault),
    /// What the disk holds is unknown, so the process must stop.
    #[error(transparent)]
    Fatal(Fault),
}

impl Setback {
    /// For a caller that stops either way.
    pub fn into_fault(self) -> Fault {
        let (Self::Harmless(fault) | Self::Fatal(fault)) = self;
        fault
    }
}

/// Shared by all cores; each uses it through its own [`Io`].
pub struct Folder {
    root: PathBuf,
    pub store: StoreId,
    pub instance: u128,
    pub retention: Arc<Retention>,
    epoch: AtomicU64,
    next_file: AtomicU64,
    manifest: AsyncMutex<Manifest>,
    /// Trimmed segments. Their blocks are written already, which saves zeroing new ones.
    spares: Mutex<Vec<SegmentEntry>>,
}

impl Folder {
    /// Reads the manifest, and changes nothing. `None` means that no store was ever made here.
    pub async fn open(io: &Io, root: &Path) -> Result<Option<Self>, Fault> {
        let path = root.join(MANIFEST);
        let names = io.list(root).await.at("list", root)?;
        if names.iter().any(|(name, _)| name == UNFINISHED) {
            let root = root.display();
            return Err(Fault::Unusable(format!("{root} is a copy that was never finished")));
        }
        if let Some((name, _)) =
            names.iter().find(|(name, _)| name.ends_with(".xlog") || name.ends_with(".snap"))
        {
            let root = root.display();
            return Err(Fault::Unusable(format!(
                "{root} holds Tarantool's file {name}, which Roundhouse cannot read; serve another data folder, and fill it with `roundhouse import` from a running Tarantool"
            )));
        }
        if !names.iter().any(|(name, _)| name == MANIFEST) {
            for kind in Kind::ALL {
                if names.iter().any(|(name, _)| root.join(name) == kind.dir(root))
                    && !files_of(io, root, kind).await?.is_empty()
                {
                    return Err(Fault::damaged(
                        &path,
                        0,
                        "the file is missing, but the folder holds data",
                    ));
                }
            }
            return Ok(None);
        }
        match Manifest::decode(&read_whole(io, &path).await?) {
            Ok(manifest) => Ok(Some(Self::new(root, manifest))),
            Err(newer @ Damage::Newer(_)) => {
                Err(Fault::Unusable(format!("{}: {newer}", path.display())))
            }
            Err(damage) => Err(Fault::damaged(&path, 0, damage)),
        }
    }

    /// The store that `manifest` describes, whatever the folder's own manifest says.
    pub fn new(root: &Path, manifest: Manifest) -> Self {
        Self {
            root: root.into(),
            store: manifest.store,
            instance: manifest.instance,
            retention: Arc::default(),
            epoch: AtomicU64::new(manifest.epoch + 1),
            next_file: AtomicU64::new(manifest.next_file),
            manifest: AsyncMutex::new(manifest),
            spares: Mutex::default(),
        }
    }

    /// Makes an empty store in a folder that holds none.
    pub async fn create(io: &Io, root: &Path) -> Result<Self, Fault> {
        let manifest = Manifest {
            store: io.random(),
            instance: io.random(),
            next_file: 1,
            ..Manifest::default()
        };
        make_dirs(io, root).await?;
        write_manifest(io, root, &manifest).await.map_err(Fault::from)?;
        Ok(Self::new(root, manifest))
    }

    /// That of new logs. It reaches the disk with the next manifest, before any log can use it.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::SeqCst)
    }

    /// Begins a new epoch in a running server. Every log must be at rest and applied, and `ends`
    /// has those with batches that have no end yet. The next update saves this.
    pub async fn next_epoch(&self, ends: &[(LogId, Mark)]) {
        let mut manifest = self.manifest.lock().await;
        for log in manifest.logs.iter_mut().filter(|log| log.end.is_none()) {
            let end = ends.iter().find(|(id, _)| *id == log.id);
            log.end = Some(end.map_or(log.replay_from, |(_, end)| *end));
        }
        self.retention.mirrors().clear();
        self.epoch.fetch_add(1, Ordering::SeqCst);
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, kind: Kind, id: u64) -> PathBuf {
        kind.path(&self.root, id)
    }

    pub fn new_file_id(&self) -> u64 {
        self.next_file.fetch_add(1, Ordering::Relaxed)
    }

    /// Keeps new files off an id that a crash left on the disk.
    pub fn skip_file_id(&self, id: u64) {
        self.next_file.fetch_max(id + 1, Ordering::Relaxed);
    }

    pub async fn manifest(&self) -> Manifest {
        self.manifest.lock().await.clone()
    }

    /// The manifest, and what `look` sees while that is the current one.
    pub async fn manifest_with<T>(&self, look: impl FnOnce() -> T) -> (Manifest, T) {
        let manifest = self.manifest.lock().await;
        (manifest.clone(), look())
    }

    /// Opens a listed file, and checks that it has its listed size.
    pub async fn open_listed(
        &self,
        io: &Io,
        kind: Kind,
        id: u64,
        bytes: u64,
    ) -> Result<File, Fault> {
        let path = self.path(kind, id);
        match File::open(io, path.clone(), Access::Read).await {
            Err(Fault::Io { cause, .. }) if cause.kind() == std::io::ErrorKind::NotFound => {
                Err(Fault::damaged(&path, 0, "the file is missing"))
            }
            Ok(file) if file.bytes() != bytes => Err(Fault::damaged(
                &path,
                file.bytes().min(bytes),
                format!("the file has {} bytes, not {bytes}", file.bytes()),
            )),
            opened => opened,
        }
    }

    /// The files that the manifest does not list: drafts, spares, and what a crash kept from being
    /// deleted. Fails if one of them shows that the manifest is an outdated copy.
    pub async fn leftovers(&self, io: &Io) -> Result<Vec<PathBuf>, Fault> {
        let manifest = self.manifest().await;
        let listed: BTreeSet<_> = listed_files(&manifest).map(|(kind, id, _)| (kind, id)).collect();
        let mut leftovers = Vec::new();
        for kind in Kind::ALL {
            for id in files_of(io, &self.root, kind)
                .await?
                .into_iter()
                .filter(|&id| !listed.contains(&(kind, id)))
            {
                if kind == Kind::Segment && self.holds_unlisted_batch(io, &manifest, id).await? {
                    let cause = format!("it is older than {}", self.path(kind, id).display());
                    return Err(Fault::damaged(&self.root.join(MANIFEST), 0, cause));
                }
                leftovers.push(self.path(kind, id));
            }
        }
        Ok(leftovers)
    }

    async fn holds_unlisted_batch(
        &self,
        io: &Io,
        manifest: &Manifest,
        segment: u64,
    ) -> Result<bool, Fault> {
        let file = File::open(io, self.path(Kind::Segment, segment), Access::Read).await?;
        let first = file.read(Blocks::zeroed(BLOCK_BYTES), file.block_bytes().into()).await?;
        let Some(batch) = BatchHeader::peek(&first).filter(|batch| batch.label.segment == segment)
        else {
            return Ok(false);
        };
        Ok(batch.label != SegmentLabel { store: self.store, segment }
            || match manifest.logs.iter().find(|log| log.id == batch.log) {
                Some(log) => log.end.is_none() && segment > log.kept_from.segment,
                None => batch.log.epoch >= manifest.epoch,
            })
    }

    /// Ends recovery: makes the names that it found durable, deletes `leftovers`, and lets `edit`
    /// note what it learned. That is saved with the next update, so a full disk can still be read.
    pub async fn settle(
        &self,
        io: &Io,
        leftovers: Vec<PathBuf>,
        edit: impl FnOnce(&mut Manifest),
    ) -> Result<(), Fault> {
        io.sync_dir(&self.root).await.at("sync", &self.root)?;
        for path in leftovers {
            io.remove(&path).await.at("remove", &path)?;
        }
        // A removed draft that came back could otherwise be taken for a new file of the same name.
        for dir in Kind::ALL.map(|kind| kind.dir(&self.root)) {
            io.sync_dir(&dir).await.at("sync", &dir)?;
        }
        edit(&mut *self.manifest.lock().await);
        Ok(())
    }

    /// An [`update`](Self::update) that lists new snapshots.
    pub async fn publish(&self, io: &Io, edit: impl FnOnce(&mut Manifest)) -> Result<(), Setback> {
        if let Some(overseer) = self.retention.overseer.get() {
            overseer.before_checkpoint(io).await?;
        }
        self.update(io, edit).await
    }

    /// Durably changes the manifest, then retires the files that it no longer needs. Files that
    /// `edit` adds must be durable, names included.
    pub async fn update(&self, io: &Io, edit: impl FnOnce(&mut Manifest)) -> Result<(), Setback> {
        let mut current = self.manifest.lock().await;
        let mut next = Manifest {
            epoch: self.epoch(),
            next_file: self.next_file.load(Ordering::Relaxed),
            ..current.clone()
        };
        edit(&mut next);
        self.retention.trim(&mut next);
        next.logs.retain(|log| !log.segments.is_empty() || log.id.epoch == next.epoch);
        write_manifest(io, &self.root, &next).await?;
        let kept: BTreeSet<_> = listed_files(&next).map(|(kind, id, _)| (kind, id)).collect();
        let previous = std::mem::replace(&mut *current, next);
        drop(current);

        let segments = previous.logs.iter().flat_map(|log| &log.segments);
        let trimmed: Vec<_> = segments
            .filter(|segment| !kept.contains(&(Kind::Segment, segment.id)))
            .copied()
            .collect();
        if !trimmed.is_empty() {
            // Spares that found no use since the last trim are more than the logs need.
            self.drop_spares(io).await;
            self.spares.lock().expect("no panic under this lock").extend(trimmed);
        }
        let snapshots = previous.snapshots.iter().map(|snapshot| snapshot.id);
        for id in
            self.retention.release(snapshots.filter(|&id| !kept.contains(&(Kind::Snapshot, id))))
        {
            self.discard(io, Kind::Snapshot, id).await;
        }
        Ok(())
    }

    /// Deletes a file that is not listed. If that fails, the next start deletes it.
    pub async fn discard(&self, io: &Io, kind: Kind, id: u64) {
        let path = self.path(kind, id);
        if let Err(error) = io.remove(&path).await
            && error.kind() != std::io::ErrorKind::NotFound
        {
            tracing::warn!("cannot remove {}: {error}", path.display());
        }
    }

    /// Copies the files that `manifest` lists into `to`, and returns their size.
    pub async fn copy(&self, io: &Io, manifest: &Manifest, to: &Path) -> Result<u64, Fault> {
        make_dirs(io, to).await?;
        let mut total = 0;
        for (kind, id, bytes) in listed_files(manifest) {
            let source = File::open(io, self.path(kind, id), Access::Read).await?;
            let copy = File::open(io, kind.path(to, id), Access::Create).await?;
            crate::stream::copy(source, copy, bytes).await?;
            total += bytes;
        }
        for dir in Kind::ALL.map(|kind| kind.dir(to)) {
            io.sync_dir(&dir).await.at("sync", &dir)?;
        }
        write_manifest(io, to, manifest).await?;
        Ok(total)
    }

    /// The smallest spare of at least `bytes`.
    pub(crate) fn take_spare(&self, bytes: u64) -> Option<SegmentEntry> {
        let mut spares = self.spares.lock().expect("no panic under this lock");
        let (at, _) = spares
            .iter()
            .enumerate()
            .filter(|(_, spare)| spare.bytes >= bytes)
            .min_by_key(|(_, spare)| spare.bytes)?;
        Some(spares.swap_remove(at))
    }

    pub async fn drop_spares(&self, io: &Io) {
        while let Some(spare) = self.take_spare(0) {
            self.discard(io, Kind::Segment, spare.id).await;
        }
    }
}

impl From<Setback> for Fault {
    fn from(setback: Setback) -> Self {
        let (Setback::Harmless(fault) | Setback::Fatal(fault)) = setback;
        fault
    }
}

/// The ids of the files of one kind, listed or not.
pub async fn files_of(io: &Io, root: &Path, kind: Kind) -> Result<Vec<u64>, Fault> {
    let dir = kind.dir(root);
    let id_of = |name: &str| {
        u64::from_str_radix(name.get(..16)?, 16)
            .ok()
            .filter(|&id| kind.path(root, id) == dir.join(name))
    };
    Ok(io.list(&dir).await.at("list", &dir)?.iter().filter_map(|(name, _)| id_of(name)).collect())
}

/// Lets `copy` fill the empty folder `to`, which cannot be opened unless all of that succeeds.
pub async fn fill<T, E: From<Fault>>(
    io: &Io,
    to: &Path,
    copy: impl Future<Output = Result<T, E>>,
) -> Result<T, E> {
    io.make_dir(to).await.at("create", to)?;
    let names = io.list(to).await.at("list", to)?;
    if names.iter().any(|(name, _)| !["lock", "lost+found"].contains(&name.as_str())) {
        return Err(Fault::Unusable(format!("{} is not empty", to.display())).into());
    }
    let mark = File::open(io, to.join(UNFINISHED), Access::Create).await?;
    io.sync_dir(to).await.at("sync", to)?;
    let copied = copy.await?;
    io.remove(mark.path()).await.at("remove", mark.path())?;
    io.sync_dir(to).await.at("sync", to)?;
    Ok(copied)
}

/// Durably makes `root` and the folders inside it.
pub async fn make_dirs(io: &Io, root: &Path) -> Result<(), Fault> {
    for dir in Kind::ALL.map(|kind| kind.dir(root)) {
        io.make_dir(&dir).await.at("create", &dir)?;
    }
    make_durable_dir(io, root).await
}

/// Makes a folder and its missing parents, with all that is in it, survive a power cut.
pub async fn make_durable_dir(io: &Io, root: &Path) -> Result<(), Fault> {
    io.make_dir(root).await.at("create", root)?;
    io.sync_dir(root).await.at("sync", root)?;
    // Any of them may be new. One that cannot be opened was not made by this user.
    for parent in
        root.ancestors().skip(1).map(|dir| if dir == Path::new("") { Path::new(".") } else { dir })
    {
        match io.sync_dir(parent).await {
            Err(error)
                if matches!(
                    error.kind(),
                    std::io::ErrorKind::PermissionDenied | std::io::ErrorKind::InvalidInput
                ) =>
            {
                break;
            }
            synced => synced.at("sync", parent)?,
        }
    }
    Ok(())
}

pub async fn write_manifest(io: &Io, root: &Path, manifest: &Manifest) -> Result<(), Setback> {
    replace(io, root, MANIFEST, &manifest.encode()).await
}

pub async fn read_whole(io: &Io, path: &Path) -> Result<Blocks, Fault> {
    let file = File::open(io, path.into(), Access::Read).await?;
    file.read(Blocks::zeroed((file.bytes() as usize).next_multiple_of(BLOCK_BYTES)), 0).await
}

/// Durably replaces a small file in `root`, whole or not at all.
pub async fn replace(io: &Io, root: &Path, name: &str, bytes: &[u8]) -> Result<(), Setback> {
    let (draft, path) = (root.join(format!("{name}.draft")), root.join(name));
    let file = File::open(io, draft.clone(), Access::Create).await?;
    file.write(Blocks::padded(bytes), 0, Flush::Later).await?;
    file.sync().await?;
    match io.rename(&draft, &path).await {
        Err(full) if full.kind() == std::io::ErrorKind::StorageFull => {
            Err(full).at("rename", &draft)?
        }
        renamed => renamed.at("rename", &draft).map_err(Setback::Fatal)?,
    }
    // Until the folder is synced, a power cut can undo the rename. The caller is about to rely on
    // the new list.
    io.sync_dir(root).await.at("sync", root).map_err(Setback::Fatal)
}
