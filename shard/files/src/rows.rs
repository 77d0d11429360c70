//! A volume's metadata in memory: one space on this core.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use roundhouse_formats::definition::{FieldType, IndexKind, KeyPart, iterator};
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::stored::Damage;
use roundhouse_formats::stored::change::Outline;
use roundhouse_formats::stored::volume::journal::Row;
use roundhouse_formats::stored::volume::rows::Key;
use roundhouse_spaces::{Limits, Loader, Memory, Reading, Space};

#[derive(Clone)]
pub struct Rows(pub Rc<RefCell<Space>>);

impl Default for Rows {
    fn default() -> Self {
        Self::loader().finish().expect("it holds nothing").into()
    }
}

impl From<Space> for Rows {
    fn from(space: Space) -> Self {
        Self(Rc::new(space.into()))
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

impl Rows {
    pub fn loader() -> Loader {
        let part = |field, kind| KeyPart { field, kind, nullable: false };
        let parts = vec![part(0, FieldType::Unsigned), part(1, FieldType::String)];
        let memory = Arc::new(Memory::new(usize::MAX));
        let limits =
            Limits { memory, tuple_bytes_max: usize::MAX, hash_seed: 0, clock: Default::default() };
        Loader::new(&Outline { id: 0, primary: Some((IndexKind::Tree, parts)) }, 0, 0, limits)
            .expect("the key is valid")
    }

    pub fn count(&self) -> u64 {
        self.0.borrow().count() as u64
    }

    pub fn get(&self, key: &Key) -> Option<Vec<u8>> {
        let space = self.0.borrow();
        let tuple = space.get(0, &packed(key)).expect("the key fits the index")?;
        Some(stored_rows(tuple).next()?.2.to_vec())
    }

    pub fn scan(&self, keys: &Range<Key>, limit: usize) -> Vec<(Key, Vec<u8>)> {
        let (key, limit, mut tuples) = (&packed(&keys.start), limit as u32, Vec::new());
        let request = SpaceRequest { key, limit, iterator: iterator::GE, ..Default::default() };
        let reading = Reading { reader: 0, committed: 0, visible: None, watch: None };
        let mut space = self.0.borrow_mut();
        space.select_whole(&request, &reading, &mut tuples).expect("the key fits the index");
        stored_rows(&tuples)
            .take_while(|&(id, rest, _)| (id, rest) < (keys.end.id, &keys.end.rest[..]))
            .map(|(id, rest, value)| (Key { id, rest: rest.into() }, value.into()))
            .collect()
    }

    /// `rows` are encoded back to back.
    pub fn apply(&self, rows: &[u8]) -> Result<(), Damage> {
        let mut space = self.0.borrow_mut();
        Row::all(rows).try_for_each(|row| {
            row.map(|row| space.force(row.tuple, row.value.and(Some(row.tuple))))
        })
    }

    /// Gives back memory that deleted rows have left in sparse pages.
    pub async fn shrink(&self) {
        while self.0.borrow().is_sparse() {
            self.0.borrow_mut().compact();
            roundhouse_io::yield_now().await;
        }
    }
}
