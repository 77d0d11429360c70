//! The schema: an immutable value derived from the rows of the system spaces.
//!
//! Each kind of row has a `load_*` function, which records it, and a `write_*` function, which
//! checks a client's change first. A restart only loads, so it cannot refuse what was accepted.

mod access;
mod builtin;
mod catalog;
pub mod changes;
mod decode;
mod functions;
mod grants;
pub mod ids;
mod indexes;
pub mod rows;
mod sequences;
mod spaces;
mod steps;
mod users;

use std::sync::Arc;

use roundhouse_formats::definition::{SequenceDef, SpaceDef};
use roundhouse_formats::memcached::item::{self, FLUSH_SETTING, SPACES_SETTING};
use roundhouse_formats::{Result, refuse};

pub use access::{Object, ObjectKind, Right};
pub use builtin::view_source;
use catalog::{Catalog, Map};
use decode::Row;
pub use functions::Function;
pub use steps::RowWrite;
pub use users::User;

/// Every collection is persistent, so a clone shares all that it does not change.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schema {
    spaces: Catalog<Arc<SpaceDef>>,
    sequences: Catalog<SequenceDef>,
    functions: Catalog<Function>,
    users: Catalog<User>,
    grants: grants::Grants,
    /// What each user may do, directly or through roles.
    rights: Map<u32, Arc<access::Effective>>,
    /// Each space's format as it was written, with the keys that mean nothing to us.
    written_formats: Map<u32, Arc<[u8]>>,
    /// Spaces with a row in `_truncate`.
    truncated: imbl::OrdSet<u32>,
    /// Sequences with a row in `_sequence_data`.
    started: imbl::OrdSet<u32>,
    /// For each (sequence, space) in `_space_sequence`, whether it was made for that space alone.
    bindings: imbl::OrdMap<(u32, u32), bool>,
    /// `max_id` in `_schema`, from which clients number new spaces.
    max_id: u32,
    /// From `_schema` too: how many spaces hold memcached's items, and when those are to be flushed.
    item_spaces: Option<u32>,
    item_flush_ms: Option<u64>,
}

/// What a change to the schema asks of the stored data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    None,
    /// The space was created, altered or dropped, or one of its indexes or its auto-increment was.
    /// The caller compares the definitions, and checks or rebuilds the tuples.
    Space(u32),
    Truncate(u32),
    /// The sequence was created, altered or dropped.
    Sequence(u32),
    /// The sequence was set, or reset.
    SequenceValue(u32, Option<i64>),
}

type Load = fn(&mut Schema, &Row) -> Result<()>;

/// Rows refer only to rows of the spaces before theirs.
const LOAD_ORDER: [(u32, Load); 10] = [
    (ids::SCHEMA, Schema::load_setting),
    (ids::USER, Schema::load_user),
    (ids::SPACE, Schema::load_space),
    (ids::INDEX, Schema::load_index),
    (ids::TRUNCATE, Schema::load_truncate),
    (ids::SEQUENCE, Schema::load_sequence),
    (ids::SEQUENCE_DATA, Schema::load_sequence_value),
    (ids::SPACE_SEQUENCE, Schema::load_binding),
    (ids::FUNC, Schema::load_function),
    (ids::PRIV, Schema::load_grant),
];

impl Schema {
    /// The schema of a new data folder.
    pub fn builtin() -> Self {
        let rows = Self::builtin_rows();
        Self::from_rows(rows.iter().map(|(space, row)| (*space, &row[..])))
            .expect("the built-in rows are valid")
    }

    /// What a first start stores, as (system space, tuple).
    pub fn builtin_rows() -> Vec<(u32, Vec<u8>)> {
        builtin::all_rows()
    }

    /// Takes every stored row, the built-in ones included, in any order.
    pub fn from_rows<'a>(rows: impl Iterator<Item = (u32, &'a [u8])>) -> Result<Self> {
        Self::from_rows_or(rows, |_, _, error| Err(error))
    }

    /// As [`from_rows`](Self::from_rows), but `refused` may let it go on past a row that is not valid.
    pub fn from_rows_or<'a>(
        rows: impl Iterator<Item = (u32, &'a [u8])>,
        mut refused: impl FnMut(u32, &[u8], roundhouse_formats::Error) -> Result<()>,
    ) -> Result<Self> {
        let rows: Vec<_> = rows.collect();
        let mut schema = Self::default();
        for (system_space, load) in LOAD_ORDER {
            for (_, row) in rows.iter().filter(|(space, _)| *space == system_space) {
                Row::decode(row)
                    .and_then(|row| load(&mut schema, &row))
                    .or_else(|error| refused(system_space, row, error))?;
            }
        }
        for user in schema.users.clone().iter() {
            schema.compute_rights(user.id);
        }
        Ok(schema)
    }

    /// The schema after `user` replaces the row `old` of a system space with `new`.
    pub fn apply(
        &self,
        user: u32,
        system_space: u32,
        old: Option<&[u8]>,
        new: Option<&[u8]>,
    ) -> Result<(Self, Effect)> {
        let target = self.existing_space(system_space)?;
        self.check_space(user, target, Right::WRITE)?;
        let mut next = self.clone();
        let Some(row) = new.or(old) else { return Ok((next, Effect::None)) };
        let change = Change { user, row: Row::decode(row)?, deletes: new.is_none() };
        let effect = match system_space {
            ids::SCHEMA => next.write_setting(&change),
            ids::SPACE => next.write_space(&change),
            ids::INDEX => next.write_index(&change),
            ids::TRUNCATE => next.write_truncate(&change),
            ids::SEQUENCE => next.write_sequence(&change),
            ids::SEQUENCE_DATA => next.write_sequence_value(&change),
            ids::SPACE_SEQUENCE => next.write_binding(&change),
            ids::FUNC => next.write_function(&change),
            ids::USER => next.write_user(&change),
            ids::PRIV => next.write_grant(&change),
            ids::COLLATION => decode::unsupported("changing collations"),
            _ if view_source(system_space).is_some() => {
                refuse!(VIEW_IS_READ_ONLY, "'{}' is a view and cannot be written", target.name)
            }
            _ => Ok(Effect::None),
        }?;
        Ok((next, effect))
    }

    #[inline]
    pub fn space(&self, id: u32) -> Option<&Arc<SpaceDef>> {
        self.spaces.get(id)
    }

    pub fn space_named(&self, name: &str) -> Option<&Arc<SpaceDef>> {
        self.spaces.named(name)
    }

    /// In no particular order, system spaces and views included.
    pub fn spaces(&self) -> impl Iterator<Item = &Arc<SpaceDef>> {
        self.spaces.iter()
    }

    pub fn sequence(&self, id: u32) -> Option<&SequenceDef> {
        self.sequences.get(id)
    }

    pub fn sequences(&self) -> impl Iterator<Item = &SequenceDef> {
        self.sequences.iter()
    }

    /// A user or a role.
    pub fn user(&self, id: u32) -> Option<&User> {
        self.users.get(id)
    }

    pub fn user_named(&self, name: &str) -> Option<&User> {
        self.users.named(name)
    }

    /// The id of each space of memcached's items, unless it is missing.
    pub fn item_spaces(&self) -> Vec<Option<u32>> {
        let id = |number| self.space_named(&item::space_name(number)).map(|space| space.id);
        (0..self.item_spaces.unwrap_or(0)).map(id).collect()
    }

    #[inline]
    pub fn item_flush_ms(&self) -> Option<u64> {
        self.item_flush_ms
    }

    fn load_setting(&mut self, row: &Row) -> Result<()> {
        match row.str(0)? {
            "max_id" => self.max_id = row.u32(1)?,
            SPACES_SETTING => self.item_spaces = Some(row.u32(1)?.clamp(1, item::SPACES_MAX)),
            FLUSH_SETTING => self.item_flush_ms = Some(row.i64(1)?.max(0) as u64),
            _ => {}
        }
        Ok(())
    }

    fn write_setting(&mut self, change: &Change) -> Result<Effect> {
        match change.row.str(0)? {
            "version" => return decode::unsupported("changing the version in _schema"),
            "max_id" if change.deletes => self.max_id = 0,
            SPACES_SETTING if change.deletes => self.item_spaces = None,
            FLUSH_SETTING if change.deletes => self.item_flush_ms = None,
            _ => self.load_setting(&change.row)?,
        }
        Ok(Effect::None)
    }
}

/// One write to a system space. Whether it creates or alters follows from what the schema holds.
struct Change {
    user: u32,
    /// The new row, or the deleted one.
    row: Row,
    deletes: bool,
}
