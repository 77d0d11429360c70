//! Becoming a bucket's one writer. The lease is good manners, and keeps a second writer out. Safety
//! rests on the chain of shipments alone.

use std::time::Duration;

use bytes::Bytes;
use roundhouse_formats::stored::volume::VolumeId;
use roundhouse_formats::stored::volume::journal::Version;
use roundhouse_formats::stored::volume::object::EPOCH_MAX;
use roundhouse_formats::stored::volume::shipment::{LEASE, Lease, Shipment};
use roundhouse_io::bucket::{Bucket, Refusal};
use roundhouse_io::{Fault, Io};

use super::chain::{self, refused};

/// A deposed writer that sleeps through more mounts than this could miss that it was deposed.
const CLAIMS_KEPT: usize = 256;
const ATTEMPTS_MAX: usize = 3;

pub async fn renew(io: &Io, bucket: &Bucket, lease: &Lease) -> Result<(), Refusal> {
    bucket.put(LEASE, vec![Lease { nonce: io.random(), ..lease.clone() }.encode().into()]).await
}

async fn read_lease(bucket: &Bucket) -> Result<Option<Lease>, Fault> {
    match bucket.get(LEASE, None).await {
        // A damaged one would keep everyone out for ever.
        Ok(bytes) => Ok(Lease::decode(&bytes).ok().filter(|lease| lease.millis > 0)),
        Err(Refusal::Missing) => Ok(None),
        Err(refusal) => Err(refused(bucket, refusal)),
    }
}

/// Returns once no other writer is alive. Our own lease is a dead run's, as we hold its folder.
async fn wait_for_turn(io: &Io, bucket: &Bucket, own: &Lease) -> Result<(), Fault> {
    let is_other = |it: &Lease| (&it.holder, it.instance) != (&own.holder, own.instance);
    let Some(first) = read_lease(bucket).await?.filter(is_other) else { return Ok(()) };
    let (lasts, holder) = (Duration::from_millis(first.millis.into()), first.holder.escape_debug());
    tracing::info!("waiting {lasts:?} to see whether {holder} still writes to the bucket");
    for _ in 0..15 {
        io.sleep(lasts / 15).await;
        match read_lease(bucket).await? {
            None => break,
            Some(now) if now == first => {}
            Some(now) => {
                let (address, holder) = (&bucket.address, now.holder.escape_debug());
                return Err(Fault::Unusable(format!(
                    "the bucket {address} has a writer already, {holder}, and takes no second one"
                )));
            }
        }
    }
    Ok(())
}

/// Fails unless the bucket holds this volume, or the volume is new and the bucket holds none.
pub fn check_volume(
    bucket: &Bucket,
    head: Option<&Shipment>,
    volume: VolumeId,
    version: Version,
) -> Result<(), Fault> {
    let problem = match head {
        None if version.epoch > 0 => {
            "holds no volume, but this data folder has used a bucket before"
        }
        Some(head) if head.volume != volume => "holds another volume than this data folder",
        _ => return Ok(()),
    };
    Err(Fault::Unusable(format!("the bucket {} {problem}", bucket.address)))
}

/// Whether metadata at `version` holds all that was ever shipped. Every writer's first shipment
/// has a commit of its own epoch, so a later epoch in the bucket means that another went on.
pub fn is_current(head: &Shipment, version: Version) -> bool {
    (head.version.epoch..=head.writer_epoch).contains(&version.epoch)
        && head.version.number <= version.number
}

/// Wins the next epoch, and returns the shipment that did so. `head` is a recent reading.
pub async fn claim(
    io: &Io,
    bucket: &Bucket,
    mut head: Option<Shipment>,
    (volume, version): (VolumeId, Version),
    lease: &Lease,
    waits_for_turn: bool,
) -> Result<Shipment, Fault> {
    let address = &bucket.address;
    let unusable = |problem: &str| Err(Fault::Unusable(format!("the bucket {address} {problem}")));
    for _ in 0..ATTEMPTS_MAX {
        check_volume(bucket, head.as_ref(), volume, version)?;
        let mut claim = head.unwrap_or(Shipment { volume, ..Shipment::default() });
        if !is_current(&claim, version) {
            return unusable(
                "holds newer metadata than this data folder, which therefore cannot be its writer; mount with --read-only, or run `roundhouse fs restore` into a new data folder",
            );
        } else if claim.writer_epoch >= EPOCH_MAX {
            return unusable("has been mounted as often as its format allows");
        }
        if waits_for_turn {
            wait_for_turn(io, bucket, lease).await?;
        }
        (claim.index, claim.writer_epoch) = (claim.index + 1, claim.writer_epoch + 1);
        (claim.nonce, claim.records) = (io.random(), Vec::new());
        claim.claims.drain(..claim.claims.len().saturating_sub(CLAIMS_KEPT));
        claim.claims.push(claim.index);
        let (name, bytes) = (Shipment::name(claim.index), Bytes::from(claim.encode()));
        match bucket.create(&name, &bytes).await {
            // A rival, or the last request of a killed run.
            Err(Refusal::Exists) => {}
            Err(refusal) => return Err(refused(bucket, refusal)),
            Ok(()) if bucket.put_if_absent(&name, &bytes).await.is_ok() => {
                return unusable(
                    "ignores conditional writes, so it cannot keep a second writer out",
                );
            }
            Ok(()) => {
                // A writer that went on meanwhile may have deleted the shipment at our index.
                if chain::head(bucket).await?.as_ref() == Some(&claim) {
                    renew(io, bucket, lease).await.map_err(|refusal| refused(bucket, refusal))?;
                    return Ok(claim);
                }
            }
        }
        head = chain::head(bucket).await?;
    }
    unusable("is being claimed by another writer")
}
