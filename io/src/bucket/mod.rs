//! A client for an object store, with retries, counters and a cap on uploads.

mod remote;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::LocalBoxFuture;

pub use self::remote::{connect, connect_at};
use crate::Io;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_MAX: Duration = Duration::from_secs(3);
const COMPLAINT_PERIOD: Duration = Duration::from_secs(30);
/// The most names that S3 deletes in one request.
const DELETIONS_MAX: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("there is no such object")]
    Missing,
    #[error("the object exists already")]
    Exists,
    /// The keys or the address are wrong, so that trying again at once is no use.
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    Failed(String),
}

pub type Attempt<T> = LocalBoxFuture<'static, Result<T, Refusal>>;

/// One attempt at each request. A write that has succeeded is whole and durable.
pub trait Objects {
    fn put(&self, name: &str, parts: Vec<Bytes>, only_if_new: bool) -> Attempt<()>;
    /// A range may end past the object's end.
    fn get(&self, name: &str, range: Option<Range<u64>>) -> Attempt<Bytes>;
    /// The names and sizes of all objects in and below a folder.
    fn list(&self, folder: &str) -> Attempt<Vec<(String, u64)>>;
    /// An absent object is no error.
    fn delete(&self, names: Vec<String>) -> Attempt<()>;
}

/// Every attempt counts as a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Requests {
    pub count: u64,
    pub errors: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Traffic {
    pub put: Requests,
    pub get: Requests,
    pub list: Requests,
    pub delete: Requests,
}

impl Traffic {
    pub fn by_kind(&self) -> [(&'static str, Requests); 4] {
        [("put", self.put), ("get", self.get), ("list", self.list), ("delete", self.delete)]
    }
}

pub struct Bucket {
    io: Io,
    objects: Rc<dyn Objects>,
    pub address: String,
    traffic: RefCell<Traffic>,
    /// How long a request is tried before it fails.
    patience: Cell<Duration>,
    /// Bytes a second, or 0.
    upload_limit: u64,
    /// When the uploads so far will have used up their share of time.
    uploads_paid_at: Cell<Duration>,
    complained_at: Cell<Option<Duration>>,
}

impl Bucket {
    pub fn new(io: &Io, objects: Rc<dyn Objects>, address: String, upload_limit: u64) -> Self {
        Self {
            io: io.clone(),
            objects,
            address,
            traffic: RefCell::default(),
            patience: Cell::new(Duration::from_secs(5)),
            upload_limit,
            uploads_paid_at: Cell::default(),
            complained_at: Cell::new(None),
        }
    }

    /// It is a few seconds at first, so that a wrong address is soon reported.
    pub fn set_patience(&self, patience: Duration) {
        self.patience.set(patience);
    }

    pub fn traffic(&self) -> Traffic {
        *self.traffic.borrow()
    }

    async fn persist<T>(
        &self,
        kind: fn(&mut Traffic) -> &mut Requests,
        bytes: impl Fn(&T) -> usize,
        attempt: impl Fn() -> Attempt<T>,
    ) -> Result<T, Refusal> {
        let (start, mut pause) = (self.io.now(), FIRST_PAUSE);
        loop {
            kind(&mut self.traffic.borrow_mut()).count += 1;
            let refusal = match attempt().await {
                Err(refusal @ (Refusal::Denied(_) | Refusal::Failed(_))) => refusal,
                answer => {
                    kind(&mut self.traffic.borrow_mut()).bytes +=
                        answer.as_ref().map_or(0, bytes) as u64;
                    return answer;
                }
            };
            kind(&mut self.traffic.borrow_mut()).errors += 1;
            let now = self.io.now();
            if now - start >= self.patience.get() || matches!(refusal, Refusal::Denied(_)) {
                return Err(refusal);
            }
            if self.complained_at.get().is_none_or(|last| now - last > COMPLAINT_PERIOD) {
                self.complained_at.set(Some(now));
                tracing::warn!(
                    "a request to {} failed and is tried again: {refusal}",
                    self.address
                );
            }

            self.io.sleep(pause / 2 + pause * u32::from(self.io.random() as u8) / 512).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }

    /// Waits until the cap allows `bytes` more. Whatever is uploaded without asking is not capped.
    pub async fn pace(&self, bytes: usize) {
        if self.upload_limit > 0 {
            let (now, share) = (self.io.now(), bytes as f64 / self.upload_limit as f64);
            let paid_at = self.uploads_paid_at.get().max(now) + Duration::from_secs_f64(share);
            self.uploads_paid_at.set(paid_at);
            self.io.sleep(paid_at - now).await;
        }
    }

    pub async fn put(&self, name: &str, parts: Vec<Bytes>) -> Result<(), Refusal> {
        let bytes = parts.iter().map(Bytes::len).sum();
        let attempt = || self.objects.put(name, parts.clone(), false);
        self.persist(|all| &mut all.put, |()| bytes, attempt).await
    }

    /// Fails if the name is taken, even by an earlier attempt whose answer was lost.
    pub async fn put_if_absent(&self, name: &str, bytes: &Bytes) -> Result<(), Refusal> {
        let attempt = || self.objects.put(name, vec![bytes.clone()], true);
        self.persist(|all| &mut all.put, |()| bytes.len(), attempt).await
    }

    /// Makes the object, unless it exists with other contents than these.
    pub async fn create(&self, name: &str, bytes: &Bytes) -> Result<(), Refusal> {
        match self.put_if_absent(name, bytes).await {
            Err(Refusal::Exists) => match self.get(name, None).await {
                Ok(found) if found == bytes => Ok(()),
                Ok(_) => Err(Refusal::Exists),
                // S3 also says that a name is taken while another write to it is under way.
                Err(Refusal::Missing) => Err(Refusal::Failed(format!("{name} is being written"))),
                Err(refusal) => Err(refusal),
            },
            answer => answer,
        }
    }

    pub async fn get(&self, name: &str, range: Option<Range<u64>>) -> Result<Bytes, Refusal> {
        self.persist(|all| &mut all.get, Bytes::len, || self.objects.get(name, range.clone())).await
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<(String, u64)>, Refusal> {
        self.persist(|all| &mut all.list, |_| 0, || self.objects.list(folder)).await
    }

    pub async fn delete(&self, names: &[String]) -> Result<(), Refusal> {
        for names in names.chunks(DELETIONS_MAX) {
            self.persist(|all| &mut all.delete, |()| 0, || self.objects.delete(names.into()))
                .await?;
        }
        Ok(())
    }
}
