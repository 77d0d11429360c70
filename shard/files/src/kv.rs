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
    /// Commits are numbered in their order. This is the number that its own would get.
    fn commit_number(&self) -> u64;
    fn get<'a>(&'a self, key: &'a Key) -> Answer<'a, Option<Vec<u8>>>;
    /// The first `limit` rows in `keys`.
    fn scan<'a>(&'a self, keys: &'a Range<Key>, limit: usize) -> Answer<'a, Vec<(Key, Vec<u8>)>>;
    /// `false` means that nothing was written, because what was read may have changed. A transaction
    /// that only reads ends with this too.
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
        let outcome = body(&mut transaction).await;
        let Transaction { session, mut writes } = transaction;
        if outcome.is_err() {
            writes.clear();
        }
        if session.commit(&writes).await? {
            return outcome;
        }
    }
}

pub(crate) fn deletions_in(writes: &Writes, keys: &Range<Key>) -> usize {
    writes.range(keys.clone()).filter(|(_, value)| value.is_none()).count()
}

/// The first `limit` rows in `keys` after `writes`. `stored` has a spare row for each deletion.
pub(crate) fn overlay(
    stored: Vec<(Key, Vec<u8>)>,
    writes: &Writes,
    keys: &Range<Key>,
    limit: usize,
) -> Vec<(Key, Vec<u8>)> {
    let written = writes.range(keys.clone());
    if written.clone().next().is_none() {
        return stored;
    }
    let mut merged: Writes = stored.into_iter().map(|(key, value)| (key, Some(value))).collect();
    merged.extend(written.map(|(key, value)| (key.clone(), value.clone())));
    merged.into_iter().filter_map(|(key, value)| Some((key, value?))).take(limit).collect()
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
    pub fn commit_number(&self) -> u64 {
        self.session.commit_number()
    }

    pub fn has_writes(&self) -> bool {
        !self.writes.is_empty()
    }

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
        let stored = self.session.scan(&keys, limit + deletions_in(&self.writes, &keys)).await?;
        Ok(overlay(stored, &self.writes, &keys, limit))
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
