//! The local space behind the key-value interface. Reads never wait, so a transaction can meet a
//! conflict only while it waits for room in the log.

use std::future::ready;
use std::ops::Range;

use futures::FutureExt;
use roundhouse_formats::definition::iterator;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::stored::volume::journal::{Record, Row, Version};
use roundhouse_formats::stored::volume::rows::Key;
use roundhouse_spaces::Reading;

use super::contents::apply_rows;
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

fn packed(key: &Key) -> Vec<u8> {
    let mut packed = Vec::with_capacity(key.rest.len() + 16);
    Row::encode(key, None, &mut packed);
    packed
}

fn stored_rows(tuples: &[u8]) -> impl Iterator<Item = (u64, &[u8], &[u8])> {
    Row::all(tuples).flatten().filter_map(|row| Some((row.id, row.rest, row.value?)))
}

impl Session for LocalSession<'_> {
    fn get<'a>(&'a self, key: &'a Key) -> Answer<'a, Option<Vec<u8>>> {
        let space = self.local.space.borrow();
        let tuple = space.get(0, &packed(key)).expect("the key fits the index");
        let value = tuple.and_then(|tuple| Some(stored_rows(tuple).next()?.2.to_vec()));
        ready(Ok(value)).boxed_local()
    }

    fn scan<'a>(&'a self, keys: &'a Range<Key>, limit: usize) -> Answer<'a, Vec<(Key, Vec<u8>)>> {
        let (key, limit, mut tuples) = (&packed(&keys.start), limit as u32, Vec::new());
        let request = SpaceRequest { key, limit, iterator: iterator::GE, ..Default::default() };
        let reading = Reading { reader: 0, committed: 0, visible: None, watch: None };
        let mut space = self.local.space.borrow_mut();
        space.select_whole(&request, &reading, &mut tuples).expect("the key fits the index");
        let rows = stored_rows(&tuples)
            .take_while(|&(id, rest, _)| (id, rest) < (keys.end.id, &keys.end.rest[..]))
            .map(|(id, rest, value)| (Key { id, rest: rest.into() }, value.into()));
        ready(Ok(rows.collect())).boxed_local()
    }

    fn commit<'a>(&'a self, writes: &'a Writes) -> Answer<'a, bool> {
        self.local.commit(self.seen, writes).boxed_local()
    }
}

impl Local {
    async fn commit(&self, seen: Version, writes: &Writes) -> Result<bool> {
        let mut rows = Vec::with_capacity(512);
        writes.iter().for_each(|(key, value)| Row::encode(key, value.as_deref(), &mut rows));
        let version = Version { epoch: self.epoch()?, number: seen.number + 1 };
        let record = Record::Commit(version, &rows);
        self.room(record.bytes_max()).await?;
        if self.version() != seen {
            return Ok(false);
        }
        self.append(&record);
        apply_rows(&mut self.space.borrow_mut(), &rows).expect("they were just encoded");
        self.version.set(version);
        self.replay_rows.update(|count| count + writes.len() as u64);
        let mut unshipped = self.unshipped.borrow_mut();
        unshipped.take_if(|kept| kept.len() > UNSHIPPED_BYTES_MAX);
        unshipped.iter_mut().for_each(|kept| record.encode(kept));
        Ok(true)
    }

    /// Gives back memory that deleted rows have left in sparse pages.
    pub async fn shrink(&self) {
        while self.space.borrow().is_sparse() {
            self.space.borrow_mut().compact();
            roundhouse_io::yield_now().await;
        }
    }
}
