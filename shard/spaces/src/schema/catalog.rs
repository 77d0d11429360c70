//! Objects of one kind, found by number or by name.

use std::sync::Arc;

use roundhouse_formats::definition::{SequenceDef, SpaceDef};
use roundhouse_formats::{Result, refuse};

use super::{Function, User};

pub(super) type Map<K, V> =
    imbl::GenericHashMap<K, V, foldhash::fast::FixedState, imbl::shared_ptr::DefaultSharedPtr>;

pub(super) trait Entry: Clone {
    fn id(&self) -> u32;
    fn name(&self) -> &str;
    fn owner(&self) -> u32;
}

macro_rules! entries {
    ($($kind:ty),*) => {$(
        impl Entry for $kind {
            fn id(&self) -> u32 {
                self.id
            }

            fn name(&self) -> &str {
                &self.name
            }

            fn owner(&self) -> u32 {
                self.owner
            }
        }
    )*};
}

entries!(Arc<SpaceDef>, SequenceDef, Function, User);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Catalog<T> {
    by_id: Map<u32, T>,
    ids: Map<Arc<str>, u32>,
}

impl<T> Default for Catalog<T> {
    fn default() -> Self {
        Self { by_id: Map::default(), ids: Map::default() }
    }
}

impl<T: Entry> Catalog<T> {
    #[inline]
    pub fn get(&self, id: u32) -> Option<&T> {
        self.by_id.get(&id)
    }

    /// The caller must leave the name and the id alone.
    pub fn get_mut(&mut self, id: u32) -> Option<&mut T> {
        self.by_id.get_mut(&id)
    }

    pub fn named(&self, name: &str) -> Option<&T> {
        self.get(*self.ids.get(name)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.by_id.values()
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn any_owned_by(&self, user: u32) -> bool {
        self.iter().any(|entry| entry.owner() == user)
    }

    /// Adds an entry, or replaces the one with its id.
    pub fn put(&mut self, entry: T) -> Result<()> {
        if self.named(entry.name()).is_some_and(|other| other.id() != entry.id()) {
            refuse!(TUPLE_FOUND, "The name '{}' is taken", entry.name());
        }
        self.remove(entry.id());
        self.ids.insert(entry.name().into(), entry.id());
        self.by_id.insert(entry.id(), entry);
        Ok(())
    }

    pub fn remove(&mut self, id: u32) {
        if let Some(entry) = self.by_id.remove(&id) {
            self.ids.remove(entry.name());
        }
    }
}
