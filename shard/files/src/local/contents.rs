//! What a volume's folder holds: an image, and the log since.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use roundhouse_formats::stored::manifest::{Manifest, Mark, SnapshotEntry};
use roundhouse_formats::stored::volume::VolumeId;
use roundhouse_formats::stored::volume::journal::{Record, Remembered, Stage, Version};
use roundhouse_formats::stored::volume::object::ObjectId;
use roundhouse_formats::stored::volume::rows;
use roundhouse_formats::stored::{Damage, FRAME_HEAD_BYTES, frame_bytes};
use roundhouse_io::folder::{self, Folder, Kind};
use roundhouse_io::log::LogReader;
use roundhouse_io::stream::{FileReader, FileWriter};
use roundhouse_io::{Access, At, Fault, File, Io};

use super::{Image, ImageLoader};
use crate::rows::Rows;

pub const META: &str = "meta";
const META_DRAFT: &str = "meta.draft";

#[derive(Default)]
pub struct Staged {
    pub needed: u32,
    pub data: Vec<u8>,
}

pub struct Contents {
    pub volume: VolumeId,
    pub version: Version,
    pub rows: Rows,
    pub staged: BTreeMap<ObjectId, Staged>,
    pub remembered: Remembered,
}

/// A folder that has been read and not changed.
pub struct Recovered {
    pub contents: Contents,
    pub folder: Folder,
    pub(super) log_ends: Vec<Mark>,
    pub(super) leftovers: Vec<PathBuf>,
}

impl Contents {
    pub fn empty(volume: VolumeId) -> Self {
        Self::of(volume, Version::default(), Rows::default())
    }

    pub(super) fn of(volume: VolumeId, version: Version, rows: Rows) -> Self {
        let (staged, remembered) = Default::default();
        Self { volume, version, rows, staged, remembered }
    }

    /// A log may begin with records that the image has seen already.
    pub fn apply(&mut self, record: Record<'_>) -> Result<(), Damage> {
        match record {
            Record::Commit(version, _) if version.number <= self.version.number => {}
            Record::Commit(version, rows) if version.number == self.version.number + 1 => {
                self.rows.apply(rows)?;
                self.version = version;
            }
            Record::Commit(..) => return Err(Damage::Foreign),
            Record::Stage(Stage { object, offset, needed, bytes }) => {
                if self.staged.get(&object).map_or(0, |it| it.data.len()) == offset as usize {
                    let staged = self.staged.entry(object).or_default();
                    staged.needed = needed;
                    staged.data.extend(bytes);
                }
            }
            Record::Uploaded(object) => drop(self.staged.remove(&object)),
            Record::Settings(settings) => self.remembered = rows::decode(settings)?,
        }
        Ok(())
    }

    pub fn image(&self) -> Image {
        let stage = |(&object, staged): (_, &Staged)| {
            Record::Stage(Stage { object, offset: 0, needed: staged.needed, bytes: &staged.data })
                .frame()
        };
        let settings = Record::Settings(&rows::encode(&self.remembered)).frame();
        let records = self.staged.iter().map(stage).chain([settings]).collect();
        Image::new(&self.rows, self.volume, self.version, records)
    }
}

pub async fn has_metadata(io: &Io, dir: &Path) -> Result<bool, Fault> {
    Ok(io.list(dir).await.at("list", dir)?.iter().any(|(name, _)| name == META))
}

/// Reads and verifies the metadata of the volume in `dir`.
pub async fn recover(io: &Io, dir: &Path) -> Result<Recovered, Fault> {
    let root = dir.join(META);
    let missing = || Fault::damaged(&root.join(folder::MANIFEST), 0, "it lists no image");
    let folder = Folder::open(io, &root).await?.ok_or_else(missing)?;
    let manifest = folder.manifest().await;
    let leftovers = folder.leftovers(io).await?;
    let image = manifest.snapshots.last().ok_or_else(missing)?;
    let mut contents = load_image(io, &folder, image).await?;
    let mut log_ends = Vec::new();
    for log in &manifest.logs {
        let mut reader = LogReader::new(io, &folder, log, log.replay_from);
        while let Some(batch) = reader.next().await? {
            let applied = Record::all(batch.payload).try_for_each(|record| contents.apply(record?));
            let Mark { segment, offset, .. } = batch.mark;
            applied
                .map_err(|it| Fault::damaged(&folder.path(Kind::Segment, segment), offset, it))?;
        }
        log_ends.push(reader.end());
    }
    contents.staged.retain(|_, staged| staged.data.len() >= staged.needed as usize);
    Ok(Recovered { contents, folder, log_ends, leftovers })
}

async fn load_image(io: &Io, folder: &Folder, entry: &SnapshotEntry) -> Result<Contents, Fault> {
    let file = folder.open_listed(io, Kind::Snapshot, entry.id, entry.bytes).await?;
    let (mut reader, mut loader) =
        (FileReader::new(file.clone(), 0..entry.bytes), ImageLoader::Empty);
    while !loader.is_complete() {
        let offset = reader.offset();
        let damaged = |damage| Fault::damaged(file.path(), offset, damage);
        let len = frame_bytes(reader.peek(FRAME_HEAD_BYTES).await?).map_err(damaged)?;
        loader.push(reader.peek(len).await?).map_err(damaged)?;
        reader.consume(len);
    }
    let own = loader.finish().ok().filter(|contents| contents.version.number == entry.number);
    own.ok_or_else(|| Fault::damaged(file.path(), 0, Damage::Foreign))
}

/// Writes a durable file, which the manifest has yet to list.
pub(super) async fn save_image(
    io: &Io,
    folder: &Folder,
    id: u64,
    mut image: Image,
) -> Result<SnapshotEntry, Fault> {
    let file = File::open(io, folder.path(Kind::Snapshot, id), Access::Create).await?;
    let mut writer = FileWriter::new(file);
    while let Some(frame) = image.next_frame().await {
        writer.append(&frame).await?;
    }
    let (bytes, dir) = (writer.finish().await?, Kind::Snapshot.dir(folder.root()));
    io.sync_dir(&dir).await.at("sync", &dir)?;
    Ok(SnapshotEntry { id, bytes, space: 0, number: image.header.version.number, tuple_bytes: 0 })
}

/// Gives `dir` the metadata in `image`, in place of any that it has: all of it or, after a crash,
/// none.
pub async fn install(io: &Io, dir: &Path, image: Image) -> Result<u64, Fault> {
    let (draft, root) = (dir.join(META_DRAFT), dir.join(META));
    if has_metadata(io, dir).await? {
        io.rename(&root, &draft).await.at("rename", &root)?;
        io.sync_dir(dir).await.at("sync", dir)?;
    }
    folder::make_dirs(io, &draft).await?;
    for kind in [Kind::Segment, Kind::Snapshot] {
        for id in folder::files_of(io, &draft, kind).await? {
            io.remove(&kind.path(&draft, id)).await.at("empty", &draft)?;
        }
        io.sync_dir(&kind.dir(&draft)).await.at("sync", &draft)?;
    }
    let (store, instance) = (io.random(), io.random());
    let folder =
        Folder::new(&draft, Manifest { store, instance, next_file: 1, ..Manifest::default() });
    let entry = save_image(io, &folder, folder.new_file_id(), image).await?;
    folder.update(io, |manifest| manifest.snapshots = vec![entry]).await?;
    io.rename(&draft, &root).await.at("rename", &draft)?;
    io.sync_dir(dir).await.at("sync", dir)?;
    Ok(entry.bytes)
}
