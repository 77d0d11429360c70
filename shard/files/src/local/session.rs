//! The local space behind the key-value interface. Reads never wait, so a transaction can meet a
//! conflict only while it waits for room in the log.

use std::future::ready;
use std::ops::Range;

use futures::FutureExt;
use roundhouse_formats::stored::volume::journal::{Record, Row, Version};
use roundhouse_formats::stored::volume::rows::Key;

use super::{Local, UNSHIPPED_BYTES_MAX};
use crate::Result;
use crate::kv::{Answer, Metadata, Session, Writes};

struct LocalSession<'a> {
    local: &'a Local,
    seen: Version,
}

impl Metadata for Local {
    fn begin(&self) -> Answer<'_, Box<dyn Session + '_>> {
        let session: Box<dyn Session> =
            Box::new(LocalSession { local: self, seen: self.version() });
        ready(Ok(session)).boxed_local()
    }
}

impl Session for LocalSession<'_> {
    fn commit_number(&self) -> u64 {
        self.seen.number + 1
    }

    fn get<'a>(&'a self, key: &'a Key) -> Answer<'a, Option<Vec<u8>>> {
        ready(Ok(self.local.rows.get(key))).boxed_local()
    }

    fn scan<'a>(&'a self, keys: &'a Range<Key>, limit: usize) -> Answer<'a, Vec<(Key, Vec<u8>)>> {
        ready(Ok(self.local.rows.scan(keys, limit))).boxed_local()
    }

    fn commit<'a>(&'a self, writes: &'a Writes) -> Answer<'a, bool> {
        self.local.commit(self.seen, writes).boxed_local()
    }
}

impl Local {
    async fn commit(&self, seen: Version, writes: &Writes) -> Result<bool> {
        if writes.is_empty() {
            return Ok(true);
        }
        let mut rows = Vec::with_capacity(512);
        writes.iter().for_each(|(key, value)| Row::encode(key, value.as_deref(), &mut rows));
        let version = Version { epoch: self.epoch()?, number: seen.number + 1 };
        let record = Record::Commit(version, &rows);
        self.room(record.bytes_max()).await?;
        if self.version() != seen {
            return Ok(false);
        }
        self.append(&record);
        self.rows.apply(&rows).expect("they were just encoded");
        self.version.set(version);
        self.replay_rows.update(|count| count + writes.len() as u64);
        let mut unshipped = self.unshipped.borrow_mut();
        unshipped.take_if(|kept| kept.len() > UNSHIPPED_BYTES_MAX);
        unshipped.iter_mut().for_each(|kept| record.encode(kept));
        Ok(true)
    }
}
