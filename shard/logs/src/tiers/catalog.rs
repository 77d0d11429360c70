//! The catalog's file and the warm packs beside it: saving, loading, checking and copying them.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use roundhouse_formats::stored::catalog::{Catalog, Home, Pack};
use roundhouse_formats::stored::pack::{Summary, TRAILER_BYTES, decode_page, decode_trailer};
use roundhouse_io::folder::{self, Setback};
use roundhouse_io::stream::{self, FileReader};
use roundhouse_io::workers::Urgency;
use roundhouse_io::{Access, At, Fault, File, Io};

use super::Archive;
use super::hot::packed_offsets;
use super::packs::read_range;
use crate::Logs;
use crate::settings::{locked, owner, shown};

const CATALOG: &str = "catalog";
const WARM: &str = "warm";

/// A catalog, and the folder of the logs that it belongs to.
pub(crate) struct Shelf {
    pub root: PathBuf,
    pub catalog: Catalog,
}

/// What waits for the catalog's file to be replaced.
#[derive(Default)]
pub(super) struct Unsaved {
    pub categories: BTreeSet<Vec<u8>>,
    pub new_bytes: u64,
    files: Vec<PathBuf>,
}

pub(super) fn warm_dir(root: &Path, catalog: &Catalog, home: Home) -> PathBuf {
    if home == Home::WarmPath { catalog.warm_path.clone().into() } else { root.join(WARM) }
}

fn own_warm_path(configured: &Path, catalog: &Catalog) -> Option<String> {
    Some(configured.join(format!("{:016x}", catalog.writers.first()?)).display().to_string())
}

/// The packs in a folder, which may be missing, with their sizes.
async fn files_in(io: &Io, dir: &Path) -> Result<HashMap<u64, (PathBuf, u64)>, Fault> {
    let names = match io.list(dir).await {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        listed => listed.at("list", dir)?,
    };
    let describe =
        |(name, bytes): (String, _)| Some((Pack::id_in(&name)?, (dir.join(name), bytes)));
    Ok(names.into_iter().filter_map(describe).collect())
}

impl Shelf {
    pub async fn open(io: &Io, root: &Path) -> Result<Self, Fault> {
        let (path, names) = (root.join(CATALOG), io.list(root).await.at("list", root)?);
        let has = |wanted| names.iter().any(|(name, _)| name == wanted);
        let catalog = if has(CATALOG) {
            let decoded = Catalog::decode(&folder::read_whole(io, &path).await?);
            decoded.map_err(|damage| Fault::damaged(&path, 0, damage))?
        } else if has(WARM) {
            // That folder is made after the first catalog, wherever packs go.
            return Err(Fault::damaged(&path, 0, "the file is missing"));
        } else {
            Catalog::default()
        };
        Ok(Self { root: root.into(), catalog })
    }

    pub fn path(&self, pack: &Pack) -> PathBuf {
        warm_dir(&self.root, &self.catalog, pack.home).join(pack.file_name())
    }

    pub fn warm_packs(&self) -> impl Iterator<Item = &Pack> {
        self.catalog.packs().filter(|pack| pack.home != Home::Bucket)
    }

    /// Returns the files that the catalog does not list, and what is wrong with those that it does.
    async fn compare(&self, io: &Io) -> Result<(Vec<PathBuf>, Vec<(u64, Fault)>), Fault> {
        let mut files = files_in(io, &self.root.join(WARM)).await?;
        if !self.catalog.warm_path.is_empty() {
            files.extend(files_in(io, self.catalog.warm_path.as_ref()).await?);
        }
        let verify = |pack: &Pack| {
            let cause = match files.remove(&pack.id()) {
                Some((_, bytes)) if bytes == pack.bytes => return None,
                Some((_, bytes)) => format!("the file has {bytes} bytes, not {}", pack.bytes),
                None => "the file is missing".into(),
            };
            Some((pack.id(), Fault::damaged(&self.path(pack), 0, cause)))
        };
        let faults = self.warm_packs().filter_map(verify).collect();
        let mut unlisted = Vec::from_iter(files.into_values().map(|(path, _)| path));
        unlisted.sort();
        Ok((unlisted, faults))
    }
}

/// Reads a warm pack's summary, with no help from a catalog.
async fn describe(io: &Io, path: PathBuf) -> Result<(Summary, Pack), Fault> {
    let file = File::open(io, path, Access::Read).await?;
    let (start, bytes) = (file.bytes().saturating_sub(TRAILER_BYTES), file.bytes());
    let at = decode_trailer(&read_range(&file, start..bytes).await?, bytes);
    let at = at.map_err(|damage| Fault::damaged(file.path(), start, damage))?;
    let summary = Summary::decode(&read_range(&file, at.clone()).await?);
    let summary = summary.map_err(|damage| Fault::damaged(file.path(), at.start, damage))?;
    let pack = Pack::new(&summary, at, bytes, Home::DataFolder);
    Ok((summary, pack))
}

async fn read_whole(io: &Io, path: PathBuf, pack: &Pack) -> Result<(), Fault> {
    let (summary, _) = describe(io, path.clone()).await?;
    let file = File::open(io, path.clone(), Access::Read).await?;
    let mut reader = FileReader::new(file, 0..pack.bytes);
    for (number, bounds) in summary.bounds.windows(2).enumerate() {
        let frame = reader.peek((bounds[1] - bounds[0]) as usize).await?;
        let (len, is_block) = (frame.len(), number < summary.heads.len());
        let read =
            if is_block { pack.place.open_block(frame).err() } else { decode_page(frame).err() };
        read.map_or(Ok(()), |damage| Err(Fault::damaged(&path, bounds[0], damage)))?;
        reader.consume(len);
    }
    Ok(())
}

/// Adds to `damage` what would stop a start, and returns the damage that would only stop readers.
pub(crate) async fn check(
    io: &Io,
    shelf: &Shelf,
    damage: &mut Vec<Fault>,
) -> Result<Vec<Fault>, Fault> {
    let (mut inside, (_, missing)) = (Vec::new(), shelf.compare(io).await?);
    for pack in shelf.warm_packs().filter(|pack| missing.iter().all(|(id, _)| *id != pack.id())) {
        crate::offline::note(&mut inside, read_whole(io, shelf.path(pack), pack).await)?;
    }
    damage.extend(missing.into_iter().map(|(_, fault)| fault));
    Ok(inside)
}

/// Copies the warm packs and the catalog into the logs' folder `to`, and returns their size.
pub(crate) async fn copy(io: &Io, shelf: &Shelf, to: &Path) -> Result<u64, Setback> {
    if shelf.catalog.packs().next().is_none() {
        return Ok(0);
    }
    let dir = to.join(WARM);
    io.make_dir(&dir).await.at("create", &dir)?;
    for pack in shelf.warm_packs() {
        let source = File::open(io, shelf.path(pack), Access::Read).await?;
        let copy = File::open(io, dir.join(pack.file_name()), Access::Create).await?;
        stream::copy(source, copy, pack.bytes).await?;
    }
    io.sync_dir(&dir).await.at("sync", &dir)?;
    folder::replace(io, to, CATALOG, &shelf.catalog.clone().into_copy().encode()).await?;
    Ok(shelf.warm_packs().map(|pack| pack.bytes).sum())
}

/// The packs that are still there. Without a catalog, those in the data folder describe themselves.
pub(crate) async fn salvage(
    io: &Io,
    root: &Path,
    losses: &mut Vec<String>,
) -> Result<Shelf, Fault> {
    let mut damage = Vec::new();
    let opened = crate::offline::note(&mut damage, Shelf::open(io, root).await)?;
    let is_lost = opened.is_none();
    let mut shelf = opened.unwrap_or(Shelf { root: root.into(), catalog: Catalog::default() });
    let advice =
        "`roundhouse log attach` finds cold packs again; packs on another disk are not saved";
    losses.extend(damage.drain(..).map(|fault| format!("{fault}; {advice}")));
    let (unlisted, missing) = shelf.compare(io).await?;
    for name in Vec::from_iter(shelf.catalog.categories.keys().cloned()) {
        shelf.catalog.take(&name, |pack| missing.iter().any(|(id, _)| *id == pack.id()));
    }
    let mut found = Vec::new();
    for path in unlisted.into_iter().filter(|_| is_lost) {
        found.extend(crate::offline::note(&mut damage, describe(io, path).await)?);
    }
    // A merged pack comes after its parts, and replaces them.
    found.sort_by_key(|(_, pack)| pack.offsets.end - pack.offsets.start);
    found.into_iter().for_each(|(summary, pack)| drop(shelf.catalog.put(&summary.category, pack)));
    let inside = check(io, &shelf, &mut damage).await?;
    losses.extend(damage.iter().map(ToString::to_string));
    losses.extend(inside.iter().map(|fault| format!("{fault}; the pack is copied as it is")));
    Ok(shelf)
}

/// While there is one, no pack leaves the disk, and no segment leaves it for a newer pack.
pub struct PackPin<'a> {
    pub(crate) shelf: Shelf,
    _saving: tokio::sync::RwLockReadGuard<'a, ()>,
}

impl PackPin<'_> {
    pub const CATALOG: &'static str = CATALOG;

    /// Each warm pack's path, its path within the logs' folder of a copy, and its size.
    pub fn files(&self) -> Vec<(PathBuf, PathBuf, u64)> {
        let describe =
            |it: &Pack| (self.shelf.path(it), Path::new(WARM).join(it.file_name()), it.bytes);
        self.shelf.warm_packs().map(describe).collect()
    }

    /// The catalog of that copy.
    pub fn catalog(&self) -> Vec<u8> {
        self.shelf.catalog.clone().into_copy().encode()
    }
}

impl Logs {
    /// Take it before the rest of a copy, which then reaches at least as far as the packs.
    pub async fn pin_packs(&self) -> PackPin<'_> {
        let _saving = self.0.tiers.saving.read().await;
        PackPin { shelf: self.shelf(), _saving }
    }

    pub(crate) fn shelf(&self) -> Shelf {
        Shelf { root: self.0.folder.root().into(), catalog: locked(&self.0.tiers.catalog).clone() }
    }

    /// Runs in recovery, once the cores have their categories. Returns the files to delete.
    pub(crate) async fn load_catalog(&self, io: &Io) -> Result<Vec<PathBuf>, Fault> {
        let mut shelf = Shelf::open(io, self.0.folder.root()).await?;
        let configured = self.0.settings.config.tiers.warm_path.as_deref();
        if let Some(path) = configured.and_then(|path| own_warm_path(path, &shelf.catalog)) {
            shelf.catalog.warm_path = path;
        }
        let (unlisted, faults) = shelf.compare(io).await?;
        faults.into_iter().next().map_or(Ok(()), |(_, fault)| Err(fault))?;
        // A rename that a crash left unsynced must not be relied on, and then undone.
        io.sync_dir(&shelf.root).await.at("sync", &shelf.root)?;
        let names = shelf.catalog.categories.keys().cloned().collect();
        *locked(&self.0.tiers.catalog) = shelf.catalog.clone();
        let newer = |name: Vec<u8>| {
            let cause = format!("it has messages of {} that the journal does not", shown(&name));
            Fault::damaged(&shelf.root.join(CATALOG), 0, cause)
        };
        self.tell_cores(&shelf.catalog, names).await.map_err(newer)?;
        Ok(unlisted)
    }

    /// Lets the cores give up the segments that are in packs. Fails with a category that ends
    /// before its packs do.
    async fn tell_cores(&self, catalog: &Catalog, names: BTreeSet<Vec<u8>>) -> Result<(), Vec<u8>> {
        let local = catalog.packs().filter(|pack| pack.home == Home::DataFolder);
        self.0.tiers.local_bytes.store(local.map(|pack| pack.bytes).sum(), Ordering::Relaxed);
        for name in names {
            let packed = packed_offsets(&catalog.of(&name));
            let told = self.on(owner(&name, self.0.settings.cores), async move |core| {
                let Some(category) = core.find(&name) else { return Err(name) };
                let state = &mut *category.state.borrow_mut();
                if packed.last().is_some_and(|last| last.end > state.tail.end.offset) {
                    return Err(name);
                }
                state.packed = packed;
                Ok(())
            });
            told.await?;
        }
        Ok(())
    }
}

impl Archive {
    pub(super) fn warm_dir(&self, home: Home) -> PathBuf {
        warm_dir(self.logs.0.folder.root(), &locked(&self.desk().catalog), home)
    }

    pub(super) fn writer(&self) -> Option<u64> {
        locked(&self.desk().catalog).writers.first().copied()
    }

    /// Gives the server its name in the bucket, and its folders, before it makes its first pack.
    pub(super) async fn prepare(&self, unsaved: &mut Unsaved) -> Result<Home, Setback> {
        let configured = self.settings().config.tiers.warm_path.as_deref();
        let home = if configured.is_some() { Home::WarmPath } else { Home::DataFolder };
        if self.is_prepared.get() {
            return Ok(home);
        }
        if self.writer().is_none() {
            let catalog = &mut *locked(&self.desk().catalog);
            catalog.writers.push(self.io.random() as u64 | 1);
            catalog.warm_path =
                configured.and_then(|it| own_warm_path(it, catalog)).unwrap_or_default();
        }
        self.save(unsaved).await?;
        for dir in [Home::DataFolder, home].map(|home| self.warm_dir(home)) {
            folder::make_durable_dir(&self.io, &dir).await?;
        }
        self.is_prepared.set(true);
        Ok(home)
    }

    /// Changes a category's packs. `edit` returns those that it has taken out.
    pub(super) fn change(
        &self,
        unsaved: &mut Unsaved,
        name: &[u8],
        edit: impl FnOnce(&mut Catalog) -> Vec<Pack>,
    ) {
        let catalog = &mut *locked(&self.desk().catalog);
        for old in edit(catalog) {
            let packs = catalog.of(name);
            let at = packs.partition_point(|it| it.offsets.start < old.offsets.start);
            let same = packs.get(at).filter(|it| it.id() == old.id());
            if old.home != Home::Bucket && same.is_none_or(|it| it.home != old.home) {
                let dir = warm_dir(self.logs.0.folder.root(), catalog, old.home);
                unsaved.files.push(dir.join(old.file_name()));
            }
            if same.is_none() && catalog.writers.contains(&old.writer) {
                catalog.garbage.push(old.object_name());
            }
        }
        unsaved.categories.insert(name.into());
    }

    /// Replaces the catalog's file, and then gives up what only the old one needed.
    pub(super) async fn save(&self, unsaved: &mut Unsaved) -> Result<(), Setback> {
        let _alone = self.desk().saving.write().await;
        let Shelf { root, catalog } = self.logs.shelf();
        let encode = move || (catalog.encode(), catalog);
        let (bytes, catalog) = self.compute(Urgency::Soon, encode).await;
        folder::replace(&self.io, &root, CATALOG, &bytes).await?;
        let Unsaved { categories, files, .. } = std::mem::take(unsaved);
        self.logs.tell_cores(&catalog, categories).await.expect("packs hold committed messages");
        for path in files {
            // If this fails, the next start deletes it.
            self.io
                .remove(&path)
                .await
                .at("remove", &path)
                .unwrap_or_else(|it| tracing::warn!("{it}"));
        }
        Ok(())
    }
}
