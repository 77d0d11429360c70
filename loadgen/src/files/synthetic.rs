//! Metadata and a cache index for far more data than a benchmark could write.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use roundhouse_formats::stored::BLOCK_BYTES;
use roundhouse_formats::stored::volume::CHUNK_BYTES;
use roundhouse_formats::stored::volume::cache::{ChunkId, INDEX_ENTRY_BYTES, Occupant, SLOT_BYTES};
use roundhouse_formats::stored::volume::object::{OBJECT_BYTES_MAX, ObjectId};
use roundhouse_formats::stored::volume::rows::{
    self, Extent, Inode, Key, Table, Totals, Usage, kind,
};
use roundhouse_io::database::{Commit, Database, Outcome, Position, Row};
use roundhouse_io::{cache, side};

const ROWS_PER_COMMIT: usize = 20_000;

/// Of the first mount, and beyond any that it wrote.
fn object(number: u64) -> ObjectId {
    ObjectId::new(1, (1 << 24) + number, false)
}

/// Gives each file that is one hole an extent and an object for every 8 MiB. No bucket has those
/// objects. The volume must be unmounted, as the journal learns nothing of this.
pub fn fill_holes(database: &dyn Database) -> Result<()> {
    let (runtime, mut stored) = (side::runtime(), Vec::<Row>::new());
    let last = |stored: &[Row]| stored.last().map(|(key, _)| key.clone()).unwrap_or_default();
    while let page @ [_, ..] = &runtime.block_on(database.rows_after(last(&stored)))?[..] {
        stored.extend_from_slice(page);
    }
    let (mut puts, mut objects, len) = (Vec::new(), 0, OBJECT_BYTES_MAX as u32);
    for (bytes, value) in &stored {
        let key = Key::from_bytes(bytes)?;
        let inode = Table::Inodes.all().contains(&key).then(|| rows::decode::<Inode>(value));
        let Some(inode) = inode.transpose()?.filter(|it| it.kind() == kind::FILE && it.stored == 0)
        else {
            continue;
        };
        for end in (1..=inode.size / u64::from(len)).map(|count| count * u64::from(len)) {
            let extent = Extent { object: object(objects), offset: 0, len };
            puts.push((
                Table::Extents.numbered(key.owner(), end).to_bytes(),
                rows::encode(&extent),
            ));
            puts.push((
                Table::Objects.key(extent.object.0).to_bytes(),
                rows::encode(&Usage { bytes: len, live: len }),
            ));
            objects += 1;
        }
        puts.push((bytes.clone(), rows::encode(&Inode { stored: inode.size, ..inode })));
    }
    let totals: Totals = rows::decode(&stored[0].1)?;
    let bytes = totals.bytes + objects * u64::from(len);
    puts.push((stored[0].0.clone(), rows::encode(&Totals { bytes, ..totals })));

    let exchange = |seen, commit| runtime.block_on(database.exchange(seen, commit));
    let Outcome::Found { mut newest, .. } = exchange(Position::default(), None)? else {
        bail!("the journal is unreadable")
    };
    for puts in puts.chunks(ROWS_PER_COMMIT) {
        crate::interrupt::check()?;
        let tag = Vec::from(fastrand::u128(..).to_le_bytes());
        let commit = Commit {
            tag: tag.clone(),
            record: Vec::new(),
            puts: puts.into(),
            deletions: Vec::new(),
        };
        exchange(newest.clone(), Some(Arc::new(commit)))?;
        newest = Position { number: newest.number + 1, tag };
    }
    Ok(())
}

/// Makes the cache in `dir` look full of those objects' chunks, in files that are all hole.
pub fn fill_cache(dir: &Path, bytes: u64) -> Result<()> {
    let slots = (bytes - BLOCK_BYTES as u64) / (SLOT_BYTES + INDEX_ENTRY_BYTES) as u64;
    let (per_file, per_object) =
        (slots / cache::FILES as u64, (OBJECT_BYTES_MAX / CHUNK_BYTES) as u64);
    for file in 0..cache::FILES {
        File::create(dir.join(format!("chunks-{file}")))?.set_len(per_file * SLOT_BYTES as u64)?;
    }
    let entry = |slot: u64| {
        let id =
            ChunkId { object: object(slot / per_object).0, number: (slot % per_object) as u32 };
        Occupant { id, len: CHUNK_BYTES as u32 }.encode()
    };
    let index = Vec::from_iter((0..per_file * cache::FILES as u64).map(entry));
    Ok(fs::write(dir.join("index"), index.as_flattened())?)
}
