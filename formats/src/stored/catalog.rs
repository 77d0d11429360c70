//! The list of a server's packs, warm and cold.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rkyv::{Archive, Deserialize, Serialize};

use super::pack::Summary;
use super::segment::Place;
use super::{Damage, append_frame, append_record, decode_record, open_frame};

const MAGIC: &[u8; 4] = b"RHlk";

/// Names one server's folder in a bucket. Never 0.
pub type Writer = u64;

#[derive(Archive, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    DataFolder,
    WarmPath,
    Bucket,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct Pack {
    pub place: Place,
    pub offsets: Range<u64>,
    pub first_time: u64,
    pub last_time: u64,
    pub bytes: u64,
    pub summary: Range<u64>,
    pub home: Home,
    /// Whose folder has the object, or may have it if the pack is still warm. 0 before any upload.
    pub writer: Writer,
}

#[derive(Archive, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Catalog {
    /// The folders whose objects this server may delete. It uploads to the first.
    pub writers: Vec<Writer>,
    /// The folder of the packs at [`Home::WarmPath`].
    pub warm_path: String,
    /// Each category's packs are in order, and do not overlap.
    pub categories: BTreeMap<Vec<u8>, Arc<Vec<Pack>>>,
    /// The names of objects that are yet to be deleted.
    pub garbage: Vec<String>,
}

impl Pack {
    pub fn new(summary: &Summary, summary_at: Range<u64>, bytes: u64, home: Home) -> Self {
        let (first, last) = (&summary.heads[0], &summary.heads[summary.heads.len() - 1]);
        Self {
            place: summary.place,
            offsets: first.first..last.end,
            first_time: first.first_time,
            last_time: last.last_time,
            bytes,
            summary: summary_at,
            home,
            writer: 0,
        }
    }

    pub fn id(&self) -> u64 {
        self.place.segment
    }

    pub fn file_name(&self) -> String {
        Self::file_name_of(self.place)
    }

    pub fn file_name_of(place: Place) -> String {
        format!("{:016x}.pack", place.segment)
    }

    pub fn id_in(file_name: &str) -> Option<u64> {
        u64::from_str_radix(file_name.strip_suffix(".pack")?, 16).ok()
    }

    pub fn object_name(&self) -> String {
        format!("{:016x}/{}", self.writer, self.file_name())
    }
}

impl Catalog {
    pub fn encode(&self) -> Vec<u8> {
        let mut frame = Vec::new();
        append_frame(MAGIC, &mut frame, |out| append_record(self, out));
        frame
    }

    pub fn decode(file: &[u8]) -> Result<Self, Damage> {
        decode_record(open_frame(MAGIC, file)?)
    }

    pub fn packs(&self) -> impl Iterator<Item = &Pack> {
        self.categories.values().flat_map(|packs| packs.iter())
    }

    pub fn of(&self, category: &[u8]) -> Arc<Vec<Pack>> {
        self.categories.get(category).cloned().unwrap_or_default()
    }

    /// Puts `pack` in place of those that it overlaps, and returns them.
    pub fn put(&mut self, category: &[u8], pack: Pack) -> Vec<Pack> {
        let packs = Arc::make_mut(self.categories.entry(category.into()).or_default());
        let start = packs.partition_point(|it| it.offsets.end <= pack.offsets.start);
        let end = packs.partition_point(|it| it.offsets.start < pack.offsets.end);
        packs.splice(start..end, [pack]).collect()
    }

    pub fn take(&mut self, category: &[u8], is_taken: impl Fn(&Pack) -> bool) -> Vec<Pack> {
        let packs = self.categories.get_mut(category).filter(|it| it.iter().any(&is_taken));
        let take = |packs| Vec::extract_if(Arc::make_mut(packs), .., |it| is_taken(it)).collect();
        packs.map(take).unwrap_or_default()
    }

    /// For another data folder, which will hold all warm packs and may delete no object.
    pub fn into_copy(mut self) -> Self {
        for pack in self.categories.values_mut().flat_map(|packs| Arc::make_mut(packs).iter_mut()) {
            if pack.home != Home::Bucket {
                (pack.home, pack.writer) = (Home::DataFolder, 0);
            }
        }
        Self { categories: self.categories, ..Self::default() }
    }
}
