//! Reading the metadata that a bucket holds.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use roundhouse_formats::stored::volume::journal::Record;
use roundhouse_formats::stored::volume::shipment::{SHIPMENTS, Shipment, image_part_name};
use roundhouse_formats::stored::{Damage, frame_bytes};
use roundhouse_io::Fault;
use roundhouse_io::bucket::{Bucket, Refusal};

use crate::local::{Contents, ImageLoader};

pub fn refused(bucket: &Bucket, refusal: Refusal) -> Fault {
    Fault::Unusable(format!("cannot use the bucket {}: {refusal}", bucket.address))
}

pub fn damaged(bucket: &Bucket, name: &str, cause: impl std::fmt::Display) -> Fault {
    Fault::Unusable(format!("the object {name} in {} is damaged: {cause}", bucket.address))
}

async fn get(bucket: &Bucket, name: String) -> Result<(String, Bytes), Fault> {
    match bucket.get(&name, None).await {
        Ok(bytes) => Ok((name, bytes)),
        Err(Refusal::Missing) => Err(damaged(bucket, &name, "it is missing")),
        Err(refusal) => Err(refused(bucket, refusal)),
    }
}

async fn shipment(bucket: &Bucket, index: u64) -> Result<Shipment, Fault> {
    let (name, bytes) = get(bucket, Shipment::name(index)).await?;
    let own = |it: Shipment| if it.index == index { Ok(it) } else { Err(Damage::Foreign) };
    Shipment::decode(&bytes).and_then(own).map_err(|damage| damaged(bucket, &name, damage))
}

/// The last shipment, if the bucket holds a volume.
pub async fn head(bucket: &Bucket) -> Result<Option<Shipment>, Fault> {
    let names = bucket.list(SHIPMENTS).await.map_err(|refusal| refused(bucket, refusal))?;
    match names.iter().filter_map(|(name, _)| Shipment::index_of(name)).max() {
        Some(last) => shipment(bucket, last).await.map(Some),
        None => Ok(None),
    }
}

/// The volume as of `head`.
pub async fn download(bucket: &Bucket, head: &Shipment) -> Result<Contents, Fault> {
    let Some(base) = head.base else { return Ok(Contents::empty(head.volume)) };
    let parts = (0..base.parts).map(|part| get(bucket, image_part_name(base.version, part)));
    let (mut parts, mut loader) = (stream::iter(parts).buffered(4), ImageLoader::Empty);
    while let Some((name, mut frames)) = parts.try_next().await? {
        while !frames.is_empty() {
            let pushed = frame_bytes(&frames)
                .and_then(|len| loader.push(&frames.split_to(len.min(frames.len()))));
            pushed.map_err(|damage| damaged(bucket, &name, damage))?;
            roundhouse_io::yield_now().await;
        }
    }
    let is_own = |it: &Contents| (it.volume, it.version) == (head.volume, base.version);
    let loaded = loader.finish().and_then(|it| Some(it).filter(is_own).ok_or(Damage::Foreign));
    let mut contents =
        loaded.map_err(|it| damaged(bucket, &image_part_name(base.version, 0), it))?;

    let later = (base.next_index..=head.index).map(|index| shipment(bucket, index));
    let mut later = stream::iter(later).buffered(16);
    while let Some(next) = later.try_next().await? {
        contents.staged.retain(|object, _| Some(object.0) == next.open_object);
        let applied = Record::all(&next.records).try_for_each(|record| contents.apply(record?));
        let follows = (contents.volume, contents.version) == (next.volume, next.version);
        (applied.and(follows.then_some(()).ok_or(Damage::Foreign)))
            .map_err(|damage| damaged(bucket, &Shipment::name(next.index), damage))?;
    }
    Ok(contents)
}
