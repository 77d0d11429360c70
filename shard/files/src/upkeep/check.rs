//! Comparing the metadata with itself and with the bucket.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::volume::CHUNK_BYTES;
use roundhouse_formats::stored::volume::journal::Row;
use roundhouse_formats::stored::volume::object::{ObjectId, stored_bytes_min};
use roundhouse_formats::stored::volume::rows::{
    self, Entry, Extent, Inode, Key, ROOT, Table, Totals, Usage, kind,
};
use serde::{Deserialize, Serialize};

use crate::data::Trouble;
use crate::local::Image;
use crate::ship::{chain, claim};
use crate::{Result, Volume};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub problems: Vec<String>,
    /// The files that need a missing or damaged object.
    pub damaged_files: Vec<String>,
    pub files: u64,
    pub objects: u64,
    pub object_bytes: u64,
    /// Objects that no file needs. They wait for collection, and are no problem.
    pub unused_objects: u64,
}

/// What the rows claim, less what other rows bear out. All of it comes to zero.
#[derive(Default)]
struct Balance {
    links: BTreeMap<u64, i64>,
    stored: BTreeMap<u64, i64>,
    live: BTreeMap<u64, i64>,
    /// Inodes without links, against their rows in the trash and among the orphans.
    nameless: BTreeMap<u64, i64>,
    inodes: i64,
    files: u64,
    objects: BTreeMap<ObjectId, u32>,
}

fn add(sums: &mut BTreeMap<u64, i64>, id: u64, amount: i64) {
    let sum = sums.entry(id).or_default();
    *sum += amount;
    if *sum == 0 {
        sums.remove(&id);
    }
}

impl Balance {
    fn add_row(&mut self, row: Row<'_>) -> std::result::Result<(), Damage> {
        let (key, value) =
            (Key { id: row.id, rest: row.rest.into() }, row.value.unwrap_or_default());
        let (id, is_in) = (key.owner(), |table: Table| table.all().contains(&key));
        if is_in(Table::Totals) {
            self.inodes += rows::decode::<Totals>(value)?.inodes as i64;
        } else if is_in(Table::Inodes) {
            let inode: Inode = rows::decode(value)?;
            let own_links =
                i64::from(inode.is_directory() && inode.links > 0) + i64::from(id == ROOT);
            add(&mut self.links, id, i64::from(inode.links) - own_links);
            add(&mut self.stored, id, inode.stored as i64);
            add(&mut self.nameless, id, (inode.links == 0).into());
            (self.inodes, self.files) = (self.inodes - 1, self.files + 1);
        } else if is_in(Table::Entries) {
            let entry: Entry = rows::decode(value)?;
            add(&mut self.links, entry.inode, -1);
            add(&mut self.links, id, -i64::from(u32::from(entry.kind) << 12 == kind::DIRECTORY));
        } else if is_in(Table::Extents) {
            let extent: Extent = rows::decode(value)?;
            add(&mut self.stored, id, -i64::from(extent.len));
            add(&mut self.live, extent.object.0, -i64::from(extent.len));
        } else if is_in(Table::Objects) {
            let usage: Usage = rows::decode(value)?;
            add(&mut self.live, id, usage.live.into());
            self.objects.insert(ObjectId(id), usage.bytes);
        } else if is_in(Table::Trash) || is_in(Table::Orphans) {
            add(&mut self.nameless, if is_in(Table::Trash) { key.number() } else { id }, -1);
        }
        Ok(())
    }

    async fn of(mut image: Image, problems: &mut Vec<String>) -> Self {
        let mut balance = Self::default();
        while let Some(piece) = image.next_rows().await {
            let damaged = Row::all(&piece.bytes)
                .filter_map(|row| row.and_then(|it| balance.add_row(it)).err());
            problems.extend(damaged.map(|damage| format!("in the metadata, {damage}")));
        }
        let Self { links, stored, live, nameless, inodes, .. } = &balance;
        let sums = [
            ("link count of inode", links),
            ("stored size of inode", stored),
            ("live size of object", live),
            ("place in the trash of inode", nameless),
        ];
        for (what, sums) in sums {
            problems
                .extend(sums.iter().map(|(id, off)| format!("the {what} {id} is off by {off}")));
        }
        problems.extend((*inodes != 0).then(|| format!("the count of inodes is off by {inodes}")));
        balance
    }
}

impl Volume {
    /// With `read_data`, every object that is in use is downloaded and verified too.
    pub async fn check(&self, read_data: bool) -> Result<Verdict> {
        let (_no_deletions, mut verdict) = (self.collecting.lock().await, Verdict::default());
        let (image, staged) = (
            Image::new(&self.rows, self.id, self.version(), Vec::new()),
            self.outbox.logged_parcels(),
        );
        let Balance { mut objects, files, .. } = Balance::of(image, &mut verdict.problems).await;
        objects
            .retain(|object, _| staged.binary_search_by_key(object, |parcel| parcel.id).is_err());
        if !self.is_shared() {
            verdict.problems.extend(self.check_chain().await.err());
        }

        let listed: BTreeMap<_, _> = self.list_objects().await?.into_iter().collect();
        let is_unused = |id: &&ObjectId| !objects.contains_key(id) && !self.outbox.is_alive(**id);
        verdict.unused_objects = listed.keys().filter(is_unused).count() as u64;
        (verdict.files, verdict.objects) = (files, objects.len() as u64);
        verdict.object_bytes = objects.keys().filter_map(|object| listed.get(object)).sum();
        let inspect = async |(&object, &bytes): (&ObjectId, &u32)| {
            if listed.get(&object).is_none_or(|&size| size < stored_bytes_min(object, bytes)) {
                return Some((object, Trouble::Missing));
            }
            let numbers = read_data.then_some(0..bytes.div_ceil(CHUNK_BYTES as u32))?;
            Some((
                object,
                self.chunks.fetch(object, numbers).await.into_iter().find_map(|it| it.err())?,
            ))
        };
        let bad = stream::iter(&objects).map(inspect).buffered(8).filter_map(std::future::ready);
        let mut bad: Vec<_> = bad.collect().await;
        // Another mount may have freed and collected some meanwhile.
        self.refresh().await?;
        bad.retain(|(object, _)| self.rows.get(&Table::Objects.key(object.0)).is_some());
        verdict
            .problems
            .extend(bad.iter().map(|(id, trouble)| format!("the object {} {trouble}", id.name())));

        let bad: BTreeSet<_> = bad.into_iter().map(|(object, _)| object).collect();
        if !bad.is_empty() {
            self.walk(b"", async |path, number| {
                let spans =
                    self.transact(async |it| it.spans(number, &(0..u64::MAX)).await).await?;
                let is_hit = spans.iter().any(|span| bad.contains(&span.extent.object));
                verdict.damaged_files.extend(is_hit.then(|| String::from_utf8_lossy(path).into()));
                Ok(())
            })
            .await?;
        }
        Ok(verdict)
    }

    /// Whether `fs restore` would work, and would find nothing that is missing here.
    async fn check_chain(&self) -> std::result::Result<(), String> {
        let head = chain::head(&self.bucket).await.map_err(|fault| fault.to_string())?;
        let head = head.ok_or("the bucket holds no metadata")?;
        chain::download(&self.bucket, &head).await.map_err(|fault| fault.to_string())?;
        let is_current = claim::is_current(&head, self.version());
        Ok(is_current
            .then_some(())
            .ok_or("the bucket holds newer metadata than this data folder")?)
    }
}
