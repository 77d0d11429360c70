//! Objects that are not in the bucket yet. No commit names bytes of one unless they are in the log
//! or uploaded. A shared volume has no log.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use roundhouse_formats::config::{Compression, Mount};
use roundhouse_formats::stored::volume::CHUNK_BYTES;
use roundhouse_formats::stored::volume::journal::{RECORD_OVERHEAD_BYTES, Record, Stage};
use roundhouse_formats::stored::volume::object::{self, OBJECT_BYTES_MAX, ObjectId};
use roundhouse_io::bucket::Refusal;
use roundhouse_io::cache::ChunkId;

use super::OWN_OBJECT_BYTES_MIN;
use crate::local::{Local, Staged};
use crate::{Errno, Result, Volume};

const STAGE_BYTES_MAX: usize = 512 << 10;
const PACKS_AT_ONCE: usize = 1;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// While one of these exists, its object is not collected.
pub struct Parcel {
    pub id: ObjectId,
    /// A pack grows until it is sealed.
    open: RefCell<Vec<u8>>,
    sealed: RefCell<Bytes>,
    is_pack: bool,
    logged: Cell<usize>,
    pub is_uploaded: Cell<bool>,
}

impl Parcel {
    fn len(&self) -> usize {
        self.open.borrow().len() + self.sealed.borrow().len()
    }

    fn bytes(&self, range: Range<usize>) -> Option<Bytes> {
        let sealed = self.sealed.borrow();
        match self.open.borrow().get(range.clone()) {
            Some(open) => Some(Bytes::copy_from_slice(open)),
            None => (range.end <= sealed.len()).then(|| sealed.slice(range)),
        }
    }

    /// Lets `using` see the record that stages `range`.
    pub fn with_record<T>(&self, range: Range<usize>, using: impl FnOnce(&Record<'_>) -> T) -> T {
        let (open, sealed) = (self.open.borrow(), self.sealed.borrow());
        let (offset, needed) =
            (range.start as u32, if self.is_pack { 0 } else { sealed.len() as u32 });
        let bytes = if sealed.is_empty() { &open[range] } else { &sealed[range] };
        using(&Record::Stage(Stage { object: self.id, offset, needed, bytes }))
    }

    pub fn logged(&self) -> usize {
        self.logged.get()
    }
}

pub struct Outbox {
    pub object_bytes: usize,
    is_compressed: bool,
    serial: Cell<u64>,
    pack: RefCell<Option<Rc<Parcel>>>,
    unsent: RefCell<BTreeMap<ObjectId, Rc<Parcel>>>,
    queue: RefCell<VecDeque<Rc<Parcel>>>,
    alive: RefCell<HashMap<ObjectId, Weak<Parcel>>>,
    logged_bytes: Cell<usize>,
    /// An upload has run out of patience, and none has succeeded since.
    pub is_stalled: Cell<bool>,
}

impl Outbox {
    pub fn new(settings: &Mount, recovered: BTreeMap<ObjectId, Staged>) -> Self {
        // An object goes out at full speed, so under a cap it holds about a second's worth.
        let per_second = Some(settings.upload_limit.0 as usize).filter(|&limit| limit > 0);
        let outbox = Self {
            object_bytes: per_second
                .map_or(OBJECT_BYTES_MAX, |it| it.clamp(OWN_OBJECT_BYTES_MIN, OBJECT_BYTES_MAX)),
            is_compressed: settings.compression != Compression::None,
            serial: Cell::new(0),
            pack: RefCell::default(),
            unsent: RefCell::default(),
            queue: RefCell::default(),
            alive: RefCell::default(),
            logged_bytes: Cell::new(0),
            is_stalled: Cell::new(false),
        };
        for (id, Staged { data, .. }) in recovered {
            let parcel = outbox.add(id, data.into(), true);
            outbox.note_logged(&parcel, parcel.len());
            outbox.queue.borrow_mut().push_back(parcel);
        }
        outbox
    }

    fn add(&self, id: ObjectId, sealed: Bytes, is_pack: bool) -> Rc<Parcel> {
        let (open, logged, is_uploaded) = Default::default();
        let parcel =
            Rc::new(Parcel { id, open, sealed: sealed.into(), is_pack, logged, is_uploaded });
        self.alive.borrow_mut().insert(id, Rc::downgrade(&parcel));
        self.unsent.borrow_mut().insert(id, parcel.clone());
        parcel
    }

    fn new_id(&self, epoch: u64) -> ObjectId {
        ObjectId::new(epoch, self.serial.replace(self.serial.get() + 1), self.is_compressed)
    }

    fn note_logged(&self, parcel: &Parcel, bytes: usize) {
        parcel.logged.update(|logged| logged + bytes);
        self.logged_bytes.update(|logged| logged + bytes);
    }

    /// Data that only the log keeps safe.
    pub fn logged_bytes(&self) -> usize {
        self.logged_bytes.get()
    }

    pub fn is_alive(&self, id: ObjectId) -> bool {
        self.alive.borrow().get(&id).is_some_and(|parcel| parcel.strong_count() > 0)
    }

    pub fn read(&self, id: ObjectId, range: Range<usize>) -> Option<Bytes> {
        self.alive.borrow().get(&id)?.upgrade()?.bytes(range)
    }

    pub fn open_pack(&self) -> Option<Rc<Parcel>> {
        self.pack.borrow().clone()
    }

    pub fn is_uploading(&self) -> bool {
        self.unsent.borrow().len() > usize::from(self.pack.borrow().is_some())
    }

    /// The objects that commits may name though the bucket lacks them.
    pub fn logged_parcels(&self) -> Vec<Rc<Parcel>> {
        self.unsent.borrow().values().filter(|parcel| parcel.logged() > 0).cloned().collect()
    }

    /// What an image must hold to stand in for the log.
    pub fn frames(&self) -> Vec<Vec<u8>> {
        let frame = |parcel: Rc<Parcel>| parcel.with_record(0..parcel.logged(), |it| it.frame());
        self.logged_parcels().into_iter().map(frame).collect()
    }
}

impl Volume {
    /// Starts to upload `data` as an object of its own.
    pub(crate) fn send(&self, data: Bytes) -> Rc<Parcel> {
        let parcel = self.outbox.add(self.outbox.new_id(self.epoch), data, false);
        self.outbox.queue.borrow_mut().push_back(parcel.clone());
        self.changed.notify();
        parcel
    }

    /// Adds `data` to the shared object and to the log, and returns where it starts.
    pub(crate) async fn pack(&self, data: &[u8]) -> Result<(Rc<Parcel>, u32)> {
        if let Some(local) = self.local() {
            local.room(RECORD_OVERHEAD_BYTES + data.len()).await?;
        }
        let outbox = &self.outbox;
        if outbox.open_pack().is_some_and(|pack| pack.len() + data.len() > outbox.object_bytes) {
            self.seal_pack();
        }
        let new = || outbox.add(outbox.new_id(self.epoch), Bytes::new(), true);
        let pack = outbox.pack.borrow_mut().get_or_insert_with(new).clone();
        let start = pack.len();
        pack.open.borrow_mut().extend_from_slice(data);
        if let Some(local) = self.local() {
            pack.with_record(start..pack.len(), |record| local.append(record));
            outbox.note_logged(&pack, data.len());
        }
        Ok((pack, start as u32))
    }

    pub(crate) fn seal_pack(&self) {
        if let Some(pack) = self.outbox.pack.take() {
            pack.sealed.replace(pack.open.take().into_boxed_slice().into());
            self.outbox.queue.borrow_mut().push_front(pack);
            self.changed.notify();
        }
    }

    /// Returns once a commit may name what is in `parcel`: once that is uploaded or in the log.
    /// Large data goes into the log only if it `is_urgent`.
    pub(crate) async fn make_safe(
        &self,
        parcel: &Parcel,
        is_urgent: impl Fn() -> bool,
    ) -> Result<()> {
        match self.local() {
            Some(_) if parcel.is_pack => Ok(()),
            Some(local) => {
                self.changed.when(|| parcel.is_uploaded.get() || is_urgent()).await;
                self.log_parcel(local, parcel).await
            }
            None => self.upload_now(parcel).await,
        }
    }

    /// Those that come while earlier packs are on their way share the next.
    async fn upload_now(&self, parcel: &Parcel) -> Result<()> {
        let packs = || self.outbox.unsent.borrow().values().filter(|it| it.is_pack).count();
        self.await_bucket(|| {
            if !parcel.open.borrow().is_empty() && packs() <= PACKS_AT_ONCE {
                self.seal_pack();
            }
            parcel.is_uploaded.get()
        })
        .await
    }

    async fn log_parcel(&self, local: &Local, parcel: &Parcel) -> Result<()> {
        while !parcel.is_uploaded.get() && parcel.logged() < parcel.len() {
            let range = parcel.logged()..parcel.len().min(parcel.logged() + STAGE_BYTES_MAX);
            local.room(parcel.with_record(range.clone(), |it| it.bytes_max())).await?;
            if !parcel.is_uploaded.get() {
                parcel.with_record(range.clone(), |record| local.append(record));
                self.outbox.note_logged(parcel, range.len());
            }
        }
        Ok(())
    }

    /// Waits until `is_done`, but not for a bucket that has been failing for too long.
    pub(crate) async fn await_bucket(&self, mut is_done: impl FnMut() -> bool) -> Result<()> {
        let is_hopeless = || self.outbox.is_stalled.get() || self.check_writable().is_err();
        let outcome =
            || is_done().then_some(Ok(())).or_else(|| is_hopeless().then_some(Err(Errno::EIO)));
        self.changed.until(outcome).await
    }

    /// Repeats an upload until the bucket takes it, or has the name already.
    pub(crate) async fn insist(
        &self,
        bytes: usize,
        upload: impl AsyncFn() -> std::result::Result<(), Refusal>,
    ) -> bool {
        self.bucket.pace(bytes).await;
        loop {
            let outcome = upload().await;
            let failure = outcome.as_ref().err().filter(|&refusal| *refusal != Refusal::Exists);
            let was_stalled = self.outbox.is_stalled.replace(failure.is_some());
            self.changed.notify();
            let Some(refusal) = failure else { return outcome.is_ok() };
            if !was_stalled {
                let address = &self.bucket.address;
                tracing::error!(
                    "cannot upload to {address}, so calls that wait for it fail: {refusal}"
                );
            }
            self.io.sleep(RETRY_AFTER).await;
        }
    }

    /// One of the tasks that empty the queue.
    pub(crate) async fn upload_parcels(self: Rc<Self>) {
        let outbox = &self.outbox;
        loop {
            let parcel = self.changed.until(|| outbox.queue.borrow_mut().pop_front()).await;
            let (volume, id, data) = (self.id, parcel.id, parcel.sealed.borrow().clone());
            let copy = data.clone();
            let parts =
                self.lanes.run(id.0 >> 1, async move |_| object::encode(volume, id, &copy)).await;
            let (name, bytes) = (id.name(), parts.iter().map(Bytes::len).sum());
            self.insist(bytes, async || self.bucket.put(&name, parts.clone()).await).await;

            // While a writer is ahead of the bucket, the disk and the CPUs are better spent on that.
            if parcel.is_pack || self.staged_bytes() < self.settings.buffer_size.0 / 2 {
                for (number, chunk) in (0..).zip(data.chunks(CHUNK_BYTES)) {
                    self.chunks.keep(ChunkId { object: id.0, number }, data.slice_ref(chunk));
                }
            }
            parcel.is_uploaded.set(true);
            outbox.unsent.borrow_mut().remove(&id);
            outbox.logged_bytes.update(|bytes| bytes - parcel.logged());
            self.changed.notify();
            let (was_logged, record) = (parcel.logged() > 0, Record::Uploaded(id));
            drop(parcel);
            outbox.alive.borrow_mut().retain(|_, parcel| parcel.strong_count() > 0);
            // Without this record, the next start only uploads the object again.
            if let Some(local) = self.local().filter(|_| was_logged)
                && local.room(record.bytes_max()).await.is_ok()
            {
                local.append(&record);
            }
        }
    }
}
