//! The writes that bring the schema in line with the configuration file.
//!
//! Each step depends only on the schema before it, so a start that was cut short resumes.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use roundhouse_formats::config::{
    Declarations, GrantDeclaration, ItemSpaces, Permission, SpaceDeclaration,
};
use roundhouse_formats::definition::{AutoIncrement, FieldType, IndexDef, SequenceDef, SpaceDef};
use roundhouse_formats::memcached::item;
use roundhouse_formats::msgpack::{decode, encode};
use roundhouse_formats::{Code, Result, refuse, tuple};

use super::catalog::{Catalog, Entry};
use super::ids::{self, ADMIN};
use super::{Object, ObjectKind, Right, Schema, User, rows};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RowWrite {
    /// A system space and a row.
    Replace(u32, Vec<u8>),
    /// A system space and a primary key.
    Delete(u32, Vec<u8>),
}

impl Schema {
    /// The writes to make, in order and as admin. Each has passed `apply`.
    pub fn steps(&self, declared: &Declarations) -> Result<Vec<RowWrite>> {
        let mut plan = Plan { schema: self.clone(), writes: Vec::new() };
        let reserved = declared.spaces.iter().filter_map(|space| space.id).collect();
        let items = declared.items.map_or(Ok(Vec::new()), |items| plan.items(items))?;
        for space in declared.spaces.iter().chain(&items) {
            plan.space(space, &reserved).map_err(|error| {
                error.code().because(format!("declared space '{}': {error}", space.name))
            })?;
        }
        plan.grants(&declared.grants)?;
        Ok(plan.writes)
    }
}

struct Plan {
    /// As it will be after `writes`.
    schema: Schema,
    writes: Vec<RowWrite>,
}

impl Plan {
    fn replace(&mut self, system_space: u32, row: Vec<u8>) -> Result<()> {
        (self.schema, _) = self.schema.apply(ADMIN, system_space, None, Some(&row))?;
        self.writes.push(RowWrite::Replace(system_space, row));
        Ok(())
    }

    fn delete(&mut self, system_space: u32, row: &[u8], key: Vec<u8>) -> Result<()> {
        (self.schema, _) = self.schema.apply(ADMIN, system_space, Some(row), None)?;
        self.writes.push(RowWrite::Delete(system_space, key));
        Ok(())
    }

    fn current(&self, space: u32) -> Result<Arc<SpaceDef>> {
        self.schema.existing_space(space).cloned()
    }

    /// Records the number of memcached's spaces, by which keys find theirs, and declares them.
    fn items(&mut self, wanted: ItemSpaces) -> Result<Vec<SpaceDeclaration>> {
        let count = self.schema.item_spaces.or(wanted.count).unwrap_or(wanted.usual_count);
        if let Some(other) = wanted.count.filter(|&other| other != count) {
            refuse!(CFG, "memcached's items are in {count} spaces, which cannot become {other}");
        }
        if self.schema.item_spaces.is_none() {
            let mut names = (0..count).map(item::space_name);
            if let Some(name) = names.find(|name| self.schema.space_named(name).is_some()) {
                refuse!(SPACE_EXISTS, "memcached's items need the name of space '{name}'");
            }
            self.replace(ids::SCHEMA, encode(&tuple![item::SPACES_SETTING, count]))?;
        }
        Ok((0..count).map(|number| item::declaration(number, wanted.evict)).collect())
    }

    fn space(&mut self, declared: &SpaceDeclaration, reserved: &HashSet<u32>) -> Result<()> {
        let old = match self.schema.space_named(&declared.name) {
            Some(space) => space.clone(),
            None => self.create_space(declared, reserved)?,
        };
        if declared.id.is_some_and(|id| id != old.id) {
            refuse!(ALTER_SPACE, "it exists with the id {}, which cannot change", old.id);
        }
        if declared.temporary && !old.temporary {
            refuse!(ALTER_SPACE, "making it temporary would lose its tuples");
        }
        let primary = declared.indexes.first();
        let auto_field = primary.and_then(|index| index.parts.first()).map(|part| part.field);
        let auto_field = auto_field.filter(|_| declared.auto_increment);
        if let Some(auto) = old.auto_increment
            && primary.is_some()
            && auto_field != Some(auto.field)
        {
            let row = rows::space_sequence(old.id, auto, true);
            self.delete(ids::SPACE_SEQUENCE, &row, encode(&tuple![old.id]))?;
        }
        let (schema, written) = (self.schema.clone(), self.writes.len());
        if self.reshape(&old, declared).is_err() {
            self.schema = schema;
            self.writes.truncate(written);
            self.loosen(&old, declared)?;
            self.indexes(old.id, declared)?;
            self.reshape(&old, declared)?;
        }
        match auto_field {
            Some(field) if self.current(old.id)?.auto_increment.is_none() => self.bind(&old, field),
            _ => Ok(()),
        }
    }

    fn create_space(
        &mut self,
        declared: &SpaceDeclaration,
        reserved: &HashSet<u32>,
    ) -> Result<Arc<SpaceDef>> {
        // Starting at `max_id`, not after it, finds an id that was claimed just before a crash.
        let first = self.schema.max_id.max(ids::FIRST_USER_SPACE);
        let id = declared.id.unwrap_or_else(|| free_id(&self.schema.spaces, first, reserved));
        if let Some(other) = self.schema.space(id) {
            refuse!(SPACE_EXISTS, "its id, {id}, belongs to space '{}'", other.name);
        }
        if declared.id.is_none() && id > self.schema.max_id {
            self.replace(ids::SCHEMA, rows::max_id(id))?;
        }
        let blank =
            SpaceDef { id, name: declared.name.clone(), owner: ADMIN, ..Default::default() };
        self.replace(ids::SPACE, rows::space(&as_declared(&blank, declared)))?;
        self.current(id)
    }

    fn reshape(&mut self, space: &SpaceDef, declared: &SpaceDeclaration) -> Result<()> {
        self.alter_space(&as_declared(&*self.current(space.id)?, declared))?;
        self.indexes(space.id, declared)
    }

    fn alter_space(&mut self, new: &SpaceDef) -> Result<()> {
        let old = self.current(new.id)?;
        match self.schema.written_formats.get(&new.id) {
            _ if *old == *new => Ok(()),
            Some(format) if old.fields == new.fields => {
                self.replace(ids::SPACE, rows::space_with_format(new, decode(format)?))
            }
            _ => self.replace(ids::SPACE, rows::space(new)),
        }
    }

    /// Makes way for a field to change type, which the format and the indexes cannot do at once:
    /// the changing fields become `any`, and the changing secondary indexes go until rebuilt.
    fn loosen(&mut self, old: &SpaceDef, declared: &SpaceDeclaration) -> Result<()> {
        let mut loose = SpaceDef::clone(&*self.current(old.id)?);
        for (at, field) in loose.fields.iter_mut().enumerate() {
            let stays = |format: &Vec<_>| format.get(at) == Some(&*field);
            if !declared.format.as_ref().is_none_or(stays) {
                (field.kind, field.legacy_bytes) = (FieldType::Any, None);
                loose.expires.take_if(|expires| *expires as usize == at);
            }
        }
        self.alter_space(&loose)?;
        for index in old.indexes.iter().skip(1) {
            let mut secondary = declared.indexes.iter().skip(1);
            if secondary.any(|new| new.name == index.name && new.parts != index.parts) {
                let key = encode(&tuple![old.id, index.id]);
                self.delete(ids::INDEX, &rows::index(old.id, index), key)?;
            }
        }
        Ok(())
    }

    fn indexes(&mut self, space: u32, declared: &SpaceDeclaration) -> Result<()> {
        for (position, index) in declared.indexes.iter().enumerate() {
            let existing = &self.current(space)?.indexes;
            let id = match existing.iter().find(|old| old.name == index.name) {
                _ if position == 0 => 0,
                Some(old) => old.id,
                None => {
                    existing.iter().zip(0..).take_while(|(old, id)| old.id == *id).count() as u32
                }
            };
            let (name, parts) = (index.name.clone(), index.parts.clone());
            let new = IndexDef { id, name, kind: index.kind, unique: index.unique, parts };
            if !existing.contains(&new) {
                self.replace(ids::INDEX, rows::index(space, &new))?;
            }
        }
        Ok(())
    }

    fn bind(&mut self, space: &SpaceDef, field: u32) -> Result<()> {
        let name = format!("{}_seq", space.name);
        let sequence = match self.schema.sequences.named(&name) {
            Some(sequence) => sequence.id,
            None => {
                let first = self.schema.sequences.len() as u32 + 1;
                let id = free_id(&self.schema.sequences, first, &HashSet::new());
                let (owner, max) = (space.owner, i64::MAX);
                let new =
                    SequenceDef { id, name, owner, step: 1, min: 1, max, start: 1, cycle: false };
                self.replace(ids::SEQUENCE, rows::sequence(&new))?;
                id
            }
        };
        let row = rows::space_sequence(space.id, AutoIncrement { sequence, field }, true);
        self.replace(ids::SPACE_SEQUENCE, row)
    }

    fn grants(&mut self, declared: &[GrantDeclaration]) -> Result<()> {
        let mut wanted = BTreeMap::<_, Right>::new();
        for grant in declared {
            let rights: Right = grant.rights.iter().map(right).collect();
            let user = self.user(&grant.user)?;
            let Some(name) = &grant.space else {
                *wanted.entry((user, Object::UNIVERSE)).or_default() |= rights;
                continue;
            };
            let space = self.schema.space_named(name).ok_or_else(|| {
                Code::NO_SUCH_SPACE.because(format!("declared grant: there is no space '{name}'"))
            })?;
            *wanted.entry((user, Object::one(ObjectKind::Space, space.id))).or_default() |= rights;
            // An insert that takes a number from the sequence needs it too.
            if let Some(auto) = space.auto_increment {
                let sequence = Object::one(ObjectKind::Sequence, auto.sequence);
                *wanted.entry((user, sequence)).or_default() |=
                    rights & (Right::READ | Right::WRITE);
            }
        }
        let unnameable = !(Right::READ | Right::WRITE | Right::EXECUTE)
            - (Right::CREATE | Right::DROP | Right::ALTER);
        for ((user, object), rights) in wanted {
            let kept = self.schema.grants.rights(user, object) & unnameable;
            self.set_rights(user, object, rights | kept)?;
        }
        Ok(())
    }

    /// Finds or creates a user. One with no password yet is given what a login needs.
    fn user(&mut self, name: &str) -> Result<u32> {
        let user = match self.schema.user_named(name) {
            Some(user) => user.clone(),
            None => {
                let id = free_id(&self.schema.users, ids::FIRST_USER, &HashSet::new());
                let name = name.to_owned();
                let user = User { id, owner: ADMIN, name, is_role: false, password_hash: None };
                self.replace(ids::USER, rows::user(&user))?;
                user
            }
        };
        if user.id >= ids::FIRST_USER && !user.is_role && user.password_hash.is_none() {
            for (object, rights) in [
                (Object::one(ObjectKind::Role, ids::PUBLIC), Right::EXECUTE),
                (Object::UNIVERSE, Right::SESSION | Right::USAGE),
            ] {
                let held = self.schema.grants.rights(user.id, object);
                self.set_rights(user.id, object, held | rights)?;
            }
        }
        Ok(user.id)
    }

    fn set_rights(&mut self, user: u32, object: Object, rights: Right) -> Result<()> {
        let held = self.schema.grants.rights(user, object);
        if held == rights {
            Ok(())
        } else if rights.is_empty() {
            let row = rows::grant(ADMIN, user, object, held);
            self.delete(ids::PRIV, &row, rows::grant_key(user, object))
        } else {
            self.replace(ids::PRIV, rows::grant(ADMIN, user, object, rights))
        }
    }
}

fn as_declared(old: &SpaceDef, declared: &SpaceDeclaration) -> SpaceDef {
    let fields = declared.format.as_ref().unwrap_or(&old.fields).clone();
    let SpaceDeclaration { core, temporary, expires, evicts, .. } = *declared;
    SpaceDef { fields, core, temporary, expires, evicts, ..old.clone() }
}

fn free_id(catalog: &Catalog<impl Entry>, first: u32, reserved: &HashSet<u32>) -> u32 {
    let is_free = |id: &u32| catalog.get(*id).is_none() && !reserved.contains(id);
    (first..=u32::MAX).chain(0..first).find(is_free).expect("fewer than 2^32 ids are taken")
}

fn right(permission: &Permission) -> Right {
    match permission {
        Permission::Read => Right::READ,
        Permission::Write => Right::WRITE,
        Permission::Execute => Right::EXECUTE,
        Permission::Create => Right::CREATE,
        Permission::Drop => Right::DROP,
        Permission::Alter => Right::ALTER,
    }
}
