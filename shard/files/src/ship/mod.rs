//! Sending commits to the bucket, so that the bucket alone can rebuild the volume.

pub mod chain;
pub mod claim;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use roundhouse_formats::stored::volume::object::OBJECT_BYTES_MAX;
use roundhouse_formats::stored::volume::shipment::{
    Base, IMAGES, Lease, SHIPMENTS, Shipment, image_part_name, image_prefix,
};
use roundhouse_io::bucket::Refusal;

use crate::local::{Image, Local};
use crate::{Errno, Result, Volume};

/// So much new data of the open pack travels inside a shipment, which makes a small `fsync` one
/// request and lets the pack go on filling.
const INLINE_BYTES_MAX: usize = 1 << 20;
/// A new image is due once the shipments since the last cost about as much as it would.
const CHAIN_BYTES_MIN: u64 = 16 << 20;
const SHIPMENT_COST_BYTES: u64 = 16 << 10;
const ROW_BYTES: u64 = 32;

#[derive(Default)]
pub struct Shipper {
    /// The last shipment, without its records.
    pub head: RefCell<Shipment>,
    /// The number of the last commit that someone waits for.
    wanted: Cell<u64>,
    /// A shipment is due though no one waits, and the pack is to be sealed for it.
    is_due: Cell<bool>,
    /// One is due even if it is empty.
    is_forced: Cell<bool>,
    /// How much of the head's open object has been shipped.
    inlined: Cell<usize>,
    chain_bytes: Cell<u64>,
    is_imaging: Cell<bool>,
    newest_base: Cell<Option<Base>>,
    /// The base up to which older shipments and images have been deleted.
    tidied: Cell<Option<Base>>,
}

impl Shipper {
    pub fn new(head: Shipment) -> Self {
        let length = head.base.map_or(0, |base| (head.index + 1).saturating_sub(base.next_index));
        Self {
            chain_bytes: Cell::new(length * SHIPMENT_COST_BYTES),
            newest_base: Cell::new(head.base),
            head: RefCell::new(head),
            ..Self::default()
        }
    }

    pub fn shipped(&self) -> u64 {
        self.head.borrow().version.number
    }
}

impl Volume {
    /// Returns once every commit so far is in the bucket.
    pub(crate) async fn ship_all(&self) -> Result<()> {
        let Some(local) = self.local().filter(|_| !self.settings.read_only) else { return Ok(()) };
        let number = local.version().number;
        self.shipper.wanted.set(number);
        self.changed.notify();
        self.await_bucket(|| self.shipper.shipped() >= number).await
    }

    /// Has all commits and staged data sent, without waiting.
    pub(crate) fn ship_soon(&self) {
        self.shipper.is_due.set(true);
        self.changed.notify();
    }

    pub(crate) async fn ship(self: Rc<Self>, local: Rc<Local>) {
        let shipper = &self.shipper;
        loop {
            self.changed
                .when(|| shipper.wanted.get() > shipper.shipped() || shipper.is_due.get())
                .await;
            if !self.ship_once(&local).await {
                let address = &self.bucket.address;
                tracing::error!(
                    "another writer has taken over {address}, so this mount takes no more changes"
                );
                local.stop_writing();
                return self.changed.notify();
            }
        }
    }

    /// Returns whether this is still the writer.
    async fn ship_once(&self, local: &Local) -> bool {
        let (shipper, mut next) = (&self.shipper, self.shipper.head.borrow().clone());
        let (is_due, is_forced) = (shipper.is_due.take(), shipper.is_forced.take());
        let is_news = next.version != local.version();
        (next.index, next.version, next.nonce) =
            (next.index + 1, local.version(), self.io.random());
        let commits = local.take_unshipped().filter(|_| next.base.is_some());
        let is_long =
            shipper.chain_bytes.get() > CHAIN_BYTES_MIN.max(ROW_BYTES * self.rows.count());
        let wants_image = commits.is_none() || is_news && is_long && !shipper.is_imaging.get();
        let is_whole = commits.is_some();
        next.records = commits.unwrap_or_default();

        let pack = self.outbox.open_pack().filter(|_| !is_due && !wants_image);
        let from = if pack.as_ref().map(|it| it.id.0) == next.open_object {
            shipper.inlined.get()
        } else {
            0
        };
        let pack = pack.filter(|pack| pack.logged() - from <= INLINE_BYTES_MAX);
        next.open_object = pack.as_ref().map(|pack| pack.id.0);
        match pack {
            Some(pack) => {
                shipper.inlined.set(pack.logged());
                pack.with_record(from..pack.logged(), |record| record.encode(&mut next.records));
            }
            None => self.seal_pack(),
        }
        let mut parcels = self.outbox.logged_parcels();
        parcels.retain(|parcel| Some(parcel.id.0) != next.open_object);
        let imaging =
            wants_image.then(|| self.shared().upload_image(local.bare_image(), next.index + 1));

        // A bucket that got ahead of this folder would lock it out after a power cut.
        local.durable().await;
        match imaging {
            Some(imaging) if is_whole => {
                shipper.is_imaging.set(true);
                self.tasks.spawn(imaging);
            }
            Some(imaging) => imaging.await,
            None => {}
        }
        self.changed.when(|| parcels.iter().all(|parcel| parcel.is_uploaded.get())).await;
        drop(parcels);
        let old_base = std::mem::replace(&mut next.base, shipper.newest_base.get());
        if !is_news && !is_forced && next.base == old_base {
            return true;
        }
        let (name, bytes) = (Shipment::name(next.index), Bytes::from(next.encode()));
        let is_ours =
            self.insist(bytes.len(), async || self.bucket.create(&name, &bytes).await).await;
        if is_ours {
            shipper.chain_bytes.update(|all| all + SHIPMENT_COST_BYTES + bytes.len() as u64);
            shipper.head.replace(Shipment { records: Vec::new(), ..next });
        }
        is_ours
    }

    async fn upload_image(self: Rc<Self>, mut image: Image, next_index: u64) {
        let (shipper, version) = (&self.shipper, image.header.version);
        shipper.chain_bytes.set(0);
        let (mut parts, mut frames) = (0, Vec::new());
        loop {
            let frame = image.next_frame().await;
            let is_last = frame.is_none();
            frames.extend(frame.map(Bytes::from));
            let bytes = frames.iter().map(Bytes::len).sum();
            if bytes >= OBJECT_BYTES_MAX || is_last && bytes > 0 {
                let (name, part) = (image_part_name(version, parts), std::mem::take(&mut frames));
                self.insist(bytes, async || self.bucket.put(&name, part.clone()).await).await;
                parts += 1;
            }
            if is_last {
                break;
            }
        }
        if shipper.newest_base.get().is_none_or(|known| known.next_index < next_index) {
            shipper.newest_base.set(Some(Base { version, parts, next_index }));
        }
        shipper.is_imaging.set(false);
    }

    /// Deletes the shipments and images that the head no longer needs.
    pub(crate) async fn tidy_chain(&self) -> Result<()> {
        let head = self.shipper.head.borrow().clone();
        let Some(base) = head.base.filter(|_| self.shipper.tidied.get() != head.base) else {
            return Ok(());
        };
        let is_spent = |name: &String| match Shipment::index_of(name) {
            Some(index) => index < base.next_index.min(head.index) && !head.claims.contains(&index),
            None => name.starts_with(IMAGES) && *name < image_prefix(base.version),
        };
        for folder in [SHIPMENTS, IMAGES] {
            let names = self.bucket.list(folder).await.map_err(|it| self.complain(it))?;
            let spent: Vec<_> = names.into_iter().map(|(name, _)| name).filter(is_spent).collect();
            self.bucket.delete(&spent).await.map_err(|it| self.complain(it))?;
        }
        self.shipper.tidied.set(head.base);
        Ok(())
    }

    pub(crate) fn complain(&self, refusal: Refusal) -> Errno {
        tracing::warn!("{}", chain::refused(&self.bucket, refusal));
        Errno::EIO
    }

    /// Renews the lease until the volume closes, and then gives it up.
    pub(crate) async fn keep_lease(self: Rc<Self>, local: Rc<Local>, lease: Lease) {
        let (lasts, mut renewed) = (Duration::from_millis(lease.millis.into()), self.io.now());
        let closing = || self.changed.when(|| self.is_closing.get());
        while crate::tasks::unless(closing(), self.io.sleep(lasts / 3)).await.is_some() {
            // Another may have taken over, which only a shipment can show.
            if self.io.now() - renewed > lasts {
                let index = self.shipper.head.borrow().index;
                self.shipper.is_forced.set(true);
                self.ship_soon();
                let _ = self.await_bucket(|| self.shipper.head.borrow().index > index).await;
            }
            if local.epoch().is_err() {
                return;
            } else if claim::renew(&self.io, &self.bucket, &lease).await.is_ok() {
                renewed = self.io.now();
            }
        }
        if local.epoch().is_ok() {
            // If this fails, the next writer waits for the lease to run out.
            let _ = claim::renew(&self.io, &self.bucket, &Lease { millis: 0, ..lease }).await;
        }
    }
}
