//! All that the file system asks of the place where its metadata lives: ordered keys, in
//! transactions that are run again after a conflict.

use std::collections::BTreeMap;
use std::ops::Range;

use futures::future::LocalBoxFuture;
use roundhouse_formats::stored::volume::rows::{self, Key};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Errno, Result};

pub type Answer<'a, T> = LocalBoxFuture<'a, Result<T>>;

/// `None` deletes the key.
pub type Writes = BTreeMap<Key, Option<Vec<u8>>>;

pub trait Metadata {
    fn begin(&self) -> Answer<'_, Box<dyn Session + '_>>;
}

/// Its reads see one state. Dropping it is a rollback.
pub trait Session {
    fn get<'a>(&'a self, key: &'a Key) -> Answer<'a, Option<Vec<u8>>>;
    /// The first `limit` rows in `keys`.
    fn scan<'a>(&'a self, keys: &'a Range<Key>, limit: usize) -> Answer<'a, Vec<(Key, Vec<u8>)>>;
    /// `false` means that nothing was written, because what was read may have changed.
    fn commit<'a>(&'a self, writes: &'a Writes) -> Answer<'a, bool>;
}

/// Runs `body` until it commits.
pub async fn transact<T>(
    metadata: &dyn Metadata,
    body: impl AsyncFn(&mut Transaction<'_>) -> Result<T>,
) -> Result<T> {
    loop {
        let mut transaction =
            Transaction { session: metadata.begin().await?, writes: Writes::new() };
        let outcome = body(&mut transaction).await?;
        let Transaction { session, writes } = &transaction;
        if writes.is_empty() || session.commit(writes).await? {
            return Ok(outcome);
        }
    }
}

/// Sees its own writes.
pub struct Transaction<'a> {
    session: Box<dyn Session + 'a>,
    writes: Writes,
}

pub(crate) fn decode<T: DeserializeOwned>(key: &Key, value: &[u8]) -> Result<T> {
    rows::decode(value).map_err(|damage| {
        tracing::error!("the metadata at {key:x?} is damaged: {damage}");
        Errno::EIO
    })
}

impl Transaction<'_> {
    pub async fn get_bytes(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        match self.writes.get(key) {
            Some(written) => Ok(written.clone()),
            None => self.session.get(key).await,
        }
    }

    pub async fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        self.get_bytes(key).await?.map(|value| decode(key, &value)).transpose()
    }

    pub async fn scan_bytes(&self, keys: Range<Key>, limit: usize) -> Result<Vec<(Key, Vec<u8>)>> {
        let own = self.writes.range(keys.clone());
        let deleted = own.clone().filter(|(_, value)| value.is_none()).count();
        let stored = self.session.scan(&keys, limit + deleted).await?;
        if own.clone().next().is_none() {
            return Ok(stored);
        }
        let mut merged: Writes =
            stored.into_iter().map(|(key, value)| (key, Some(value))).collect();
        merged.extend(own.map(|(key, value)| (key.clone(), value.clone())));
        Ok(merged.into_iter().filter_map(|(key, value)| Some((key, value?))).take(limit).collect())
    }

    pub async fn scan<T: DeserializeOwned>(
        &self,
        keys: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        let rows = self.scan_bytes(keys, limit).await?.into_iter();
        rows.map(|(key, value)| decode(&key, &value).map(|value| (key, value))).collect()
    }

    pub fn put_bytes(&mut self, key: Key, value: Vec<u8>) {
        self.writes.insert(key, Some(value));
    }

    pub fn put(&mut self, key: Key, value: &impl Serialize) {
        self.put_bytes(key, rows::encode(value));
    }

    pub fn delete(&mut self, key: Key) {
        self.writes.insert(key, None);
    }
}
