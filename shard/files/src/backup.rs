//! The volumes' part in `roundhouse backup`, `restore` and `check`. A copy has the metadata, the
//! data that is not uploaded yet, and the objects if they lie in the volume's own folder. A shared
//! volume has nothing here but a cache.

use std::path::Path;

use futures::{StreamExt, TryStreamExt, stream};
use roundhouse_formats::config::{BucketUrl, Mount, VolumeName};
use roundhouse_formats::stored::volume::object;
use roundhouse_formats::stored::volume::shipment::{IMAGES, SHIPMENTS, Shipment};
use roundhouse_io::socket::off_core;
use roundhouse_io::{At, Fault, Io, folder};

use crate::control::{self, Request, on_core};
use crate::local::{self, Image};
use crate::open::{OBJECTS, connect};
use crate::ship::chain::refused;
use crate::{VOLUMES, Volume, volume_dir};

/// The volumes in a data folder.
fn names(data: &Path) -> Result<Vec<VolumeName>, Fault> {
    let dir = data.join(VOLUMES);
    let entries = match std::fs::read_dir(&dir) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed.and_then(Iterator::collect::<Result<Vec<_>, _>>).at("list", &dir)?,
    };
    let made = entries.iter().filter(|entry| entry.path().join(local::META).exists());
    let mut names: Vec<VolumeName> =
        made.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    names.sort_by_key(ToString::to_string);
    Ok(names)
}

/// Copies every volume of the data folder `from`, mounted or not, into the data folder `to`, and
/// returns the size of the copies.
pub async fn copy_volumes(from: &Path, to: &Path) -> Result<u64, Fault> {
    let (names, source, target) = (names(from)?, from.to_owned(), to.to_owned());
    if names.is_empty() {
        return Ok(0);
    }
    off_core(move || Ok(copy_each(names, &source, &target))).await.at("copy", from)?
}

fn copy_each(names: Vec<VolumeName>, from: &Path, to: &Path) -> Result<u64, Fault> {
    let copy = |name: VolumeName| {
        let (from, to) = (volume_dir(from, &name), volume_dir(to, &name));
        let to = std::path::absolute(&to).at("find", &to)?;
        if let Some(bytes) = control::ask_mounted(&from, &Request::Backup(to.clone()))? {
            return Ok(bytes);
        }
        let _lock = folder::lock_for_reading(&from)?;
        on_core(&from, async |io| {
            let contents = local::recover(io, &from).await?.contents;
            let own_objects = contents.remembered.bucket.is_none().then_some(from.as_path());
            copy_volume(io, contents.image(), own_objects, u64::MAX, &to).await
        })
    };
    names.into_iter().map(copy).sum()
}

/// Whether the data folder has volumes and was never served.
pub fn holds_only_volumes(data: &Path) -> bool {
    let others = std::fs::read_dir(data).into_iter().flatten().flatten();
    others
        .map(|it| it.file_name())
        .all(|name| [VOLUMES, "lock", "lost+found"].iter().any(|it| name == *it))
        && names(data).is_ok_and(|names| !names.is_empty())
}

/// Verifies the local files of every volume, and returns how many there are and their damage.
pub async fn check_volumes(io: &Io, data: &Path) -> Result<(usize, Vec<Fault>), Fault> {
    let (names, mut damage) = (names(data)?, Vec::new());
    for dir in names.iter().map(|name| volume_dir(data, name)) {
        let _lock = folder::lock_for_reading(&dir)?;
        match local::recover(io, &dir).await {
            Err(fault @ Fault::Damaged { .. }) => damage.push(fault),
            outcome => drop(outcome?),
        }
    }
    Ok((names.len(), damage))
}

impl Volume {
    /// Copies the volume as it is now into the folder `to`.
    pub async fn backup(&self, to: &Path) -> Result<u64, Fault> {
        let Some(local) = self.local() else { return Ok(0) };
        let _no_deletions = self.collecting.lock().await;
        let (image, last_index) =
            (local.image(self.outbox.frames()), self.shipper.head.borrow().index);
        let dir = local.folder.root().parent().filter(|_| self.settings.bucket.is_none());
        copy_volume(&self.io, image, dir, last_index, to).await
    }
}

/// Shipments after `last_index` are left out, since the copy could not write behind them.
async fn copy_volume(
    io: &Io,
    image: Image,
    own_objects: Option<&Path>,
    last_index: u64,
    to: &Path,
) -> Result<u64, Fault> {
    io.make_dir(to).await.at("create", to)?;
    if local::has_metadata(io, to).await? {
        return Err(Fault::Unusable(format!("{} is not empty", to.display())));
    }
    let mut bytes = 0;
    if let Some(from) = own_objects {
        io.make_dir(&to.join(OBJECTS)).await.at("create", to)?;
        let open =
            |dir: &Path| connect(io, &BucketUrl::Folder(dir.join(OBJECTS)), &Mount::default());
        let (source, target) = (open(from)?, open(to)?);
        let copy = async |(name, bytes): (String, u64)| {
            if Shipment::index_of(&name).is_some_and(|index| index > last_index) {
                return Ok(0);
            }
            let object = source.get(&name, None).await.map_err(|it| refused(&source, it))?;
            target.put(&name, vec![object]).await.map(|()| bytes).map_err(|it| refused(&target, it))
        };
        for folder in [object::FOLDER, IMAGES, SHIPMENTS] {
            let names = source.list(folder).await.map_err(|refusal| refused(&source, refusal))?;
            let copies = stream::iter(names).map(copy).buffer_unordered(4);
            bytes += copies.try_fold(0, async |all, bytes| Ok(all + bytes)).await?;
        }
    }
    // The metadata comes last, so an unfinished copy is never taken for a volume.
    Ok(bytes + local::install(io, to, image).await?)
}
