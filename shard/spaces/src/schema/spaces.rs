//! Rows of `_space` and `_truncate`.

use std::collections::HashSet;
use std::sync::Arc;

use roundhouse_formats::definition::{FieldDef, FieldType, SpaceDef, is_system_space};
use roundhouse_formats::msgpack::{Pack, Value};
use roundhouse_formats::{Code, Result, refuse};

use super::decode::{Column, Row, Setting, checked_name, settings, unsupported};
use super::{Change, Effect, Object, ObjectKind, Right, Schema, indexes, view_source};

const SPACE_ID_MAX: u32 = i32::MAX as u32;

impl Schema {
    pub fn existing_space(&self, id: u32) -> Result<&Arc<SpaceDef>> {
        self.space(id).ok_or_else(|| no_such_space(id))
    }

    pub(super) fn space_mut(&mut self, id: u32) -> Result<&mut SpaceDef> {
        self.spaces.get_mut(id).map(Arc::make_mut).ok_or_else(|| no_such_space(id))
    }

    pub(super) fn load_space(&mut self, row: &Row) -> Result<()> {
        self.put_space(decode_space(row, Code::CREATE_SPACE)?, row)
    }

    fn put_space(&mut self, space: SpaceDef, row: &Row) -> Result<()> {
        let (fields, mut format) = (row.array(6)?, Vec::new());
        fields.iter().fold(format.pack_array(fields.len() as u32), Pack::pack_value);
        self.written_formats.insert(space.id, format.into());
        self.spaces.put(Arc::new(space))
    }

    pub(super) fn write_space(&mut self, change: &Change) -> Result<Effect> {
        let id = change.row.u32(0)?;
        match self.space(id).cloned() {
            None if change.deletes => return Err(no_such_space(id)),
            None => self.create_space(change)?,
            Some(old) if change.deletes => self.drop_space(change.user, &old)?,
            Some(old) => self.alter_space(change, &old)?,
        }
        Ok(Effect::Space(id))
    }

    fn create_space(&mut self, change: &Change) -> Result<()> {
        let space = Arc::new(decode_space(&change.row, Code::CREATE_SPACE)?);
        self.check_change(change.user, ObjectKind::Space, &space, Right::CREATE)?;
        if is_system_space(space.id) || space.id > SPACE_ID_MAX {
            refuse!(
                CREATE_SPACE,
                "Space '{}' needs an id below 256, or from 512 to {SPACE_ID_MAX}",
                space.name
            );
        }
        self.put_space(Arc::unwrap_or_clone(space), &change.row)
    }

    fn alter_space(&mut self, change: &Change, old: &Arc<SpaceDef>) -> Result<()> {
        let mut space = decode_space(&change.row, Code::ALTER_SPACE)?;
        self.check_change(change.user, ObjectKind::Space, old, Right::ALTER)?;
        check_not_builtin(old, Code::ALTER_SPACE)?;
        space.auto_increment = old.auto_increment;
        space.indexes = old.indexes.clone();
        indexes::check_types_agree(&space, &space.indexes)?;
        self.put_space(space, &change.row)
    }

    fn drop_space(&mut self, user: u32, space: &Arc<SpaceDef>) -> Result<()> {
        self.check_change(user, ObjectKind::Space, space, Right::DROP)?;
        check_not_builtin(space, Code::DROP_SPACE)?;
        check_unused(
            Code::DROP_SPACE,
            &space.name,
            &[
                (!space.indexes.is_empty(), "indexes"),
                (self.grants.any_on(Object::one(ObjectKind::Space, space.id)), "grants"),
                (self.truncated.contains(&space.id), "a row in _truncate"),
            ],
        )?;
        self.spaces.remove(space.id);
        self.written_formats.remove(&space.id);
        Ok(())
    }

    pub(super) fn load_truncate(&mut self, row: &Row) -> Result<()> {
        self.truncated.insert(row.u32(0)?);
        Ok(())
    }

    pub(super) fn write_truncate(&mut self, change: &Change) -> Result<Effect> {
        let space = self.existing_space(change.row.u32(0)?)?.clone();
        check_not_builtin(&space, Code::TRUNCATE_SYSTEM_SPACE)?;
        // Everyone may write to `_truncate`, so the rights on the space are what counts.
        let may_write = self.check_space(change.user, &space, Right::WRITE);
        if change.deletes {
            may_write.or_else(|_| self.check_space(change.user, &space, Right::DROP))?;
            self.truncated.remove(&space.id);
            return Ok(Effect::None);
        }
        may_write?;
        self.load_truncate(&change.row)?;
        Ok(Effect::Truncate(space.id))
    }
}

fn no_such_space(id: u32) -> roundhouse_formats::Error {
    Code::NO_SUCH_SPACE.because(format!("There is no space {id}"))
}

pub(super) fn check_not_builtin(space: &SpaceDef, code: Code) -> Result<()> {
    if is_system_space(space.id) {
        return Err(code.because(format!("System space '{}' cannot be changed", space.name)));
    }
    Ok(())
}

/// Refuses to drop something while one of `uses` holds.
pub(super) fn check_unused(code: Code, name: &str, uses: &[(bool, &str)]) -> Result<()> {
    match uses.iter().find(|(holds, _)| *holds) {
        Some((_, what)) => Err(code.because(format!("Cannot drop '{name}' while it has {what}"))),
        None => Ok(()),
    }
}

fn decode_space(row: &Row, code: Code) -> Result<SpaceDef> {
    let mut space = SpaceDef {
        name: row.name(2, code)?,
        id: row.u32(0)?,
        owner: row.u32(1)?,
        field_count: row.u32(4)?,
        ..SpaceDef::default()
    };
    let engine = row.name(3, code)?;
    for (at, field) in row.array(6)?.iter().enumerate() {
        space.fields.push(decode_field(field, code).map_err(|error| {
            error.code().because(format!("{error} (field {} of '{}')", at + 1, space.name))
        })?);
    }
    if (1..space.fields.len()).contains(&(space.field_count as usize)) {
        return Err(code.because(format!("The format of '{}' exceeds its field count", space.name)));
    }
    decode_flags(row, &mut space)?;
    let mut names = HashSet::new();
    if let Some(field) = space.fields.iter().find(|field| !names.insert(&field.name)) {
        refuse!(SPACE_FIELD_IS_DUPLICATE, "'{}' has two fields named '{}'", space.name, field.name);
    }
    match engine.as_str() {
        "memtx" => Ok(space),
        "sysview" if view_source(space.id).is_some() => Ok(space),
        "vinyl" | "sysview" | "blackhole" | "service" => {
            unsupported(format!("the engine '{engine}', only 'memtx'"))
        }
        _ => refuse!(NO_SUCH_ENGINE, "There is no engine '{engine}'"),
    }
}

fn decode_flags(row: &Row, space: &mut SpaceDef) -> Result<()> {
    for flag in settings(row.map(5)?, Code::WRONG_SPACE_OPTIONS)? {
        match flag.key {
            "temporary" => space.temporary = flag.bool()?,
            "core" => space.core = Some(flag.u32()?),
            "expires" => space.expires = Some(deadline_field(&flag, &space.fields)?),
            "evict" => space.evicts = flag.bool()?,
            "group_id" => match flag.u32()? {
                group @ 2.. => refuse!(NO_SUCH_GROUP, "There is no replication group {group}"),
                group => flag.require(group == 0)?,
            },
            "is_local" | "is_sync" | "view" | "defer_deletes" => flag.require(!flag.bool()?)?,
            "sql" | "checks" | "constraint" | "foreign_key" | "upgrade" => flag.require_empty()?,
            _ => return Err(flag.unknown()),
        }
    }
    Ok(())
}

/// The format vouches for its type, so no write can give a tuple a deadline that means nothing.
fn deadline_field(flag: &Setting<'_>, fields: &[FieldDef]) -> Result<u32> {
    let name = flag.str()?;
    let is_time = |kind| FieldType::Number.contains(kind) || kind == FieldType::Datetime;
    let field = fields.iter().position(|field| field.name == name && is_time(field.kind));
    let wanted = format!("a number or datetime field of the format, which '{name}' is not");
    field.map(|field| field as u32).ok_or_else(|| flag.must_be(&wanted))
}

fn decode_field(field: &Value, code: Code) -> Result<FieldDef> {
    let map = field.as_map().filter(|map| map.iter().all(|(key, _)| key.is_str()));
    let map = map.ok_or_else(|| code.because("A field must be a map with string keys"))?;
    let (mut name, mut column, mut legacy_bytes) = (None, Column::default(), None);
    for setting in settings(map, Code::WRONG_SPACE_FORMAT)? {
        match setting.key {
            _ if column.read(&setting)? => {}
            "name" => name = Some(setting.str()?).filter(|name| !name.is_empty()),
            "legacy_bytes" => match setting.u32() {
                Ok(bytes @ (1 | 2 | 4 | 8)) => legacy_bytes = Some(bytes as u8),
                _ => return Err(setting.must_be("1, 2, 4 or 8")),
            },
            "compression" => setting.require(setting.str()? == "none")?,
            "default" | "default_func" => setting.require(setting.value.is_nil())?,
            "constraint" | "foreign_key" => setting.require_empty()?,
            // Programs keep notes of their own in a format.
            _ => {}
        }
    }
    let name = checked_name(name.ok_or_else(|| code.because("A field needs a name"))?, code)?;
    let type_name = column.type_name.unwrap_or("any");
    let kind = FieldType::from_name(type_name)
        .ok_or_else(|| code.because(format!("There is no field type '{type_name}'")))?;
    column.check(matches!(kind, FieldType::String | FieldType::Scalar | FieldType::Any), code)?;
    if legacy_bytes.is_some() && !FieldType::Integer.contains(kind) {
        return Err(code.because("Only unsigned and integer fields can have legacy_bytes"));
    }
    Ok(FieldDef { name, kind, nullable: column.nullable, legacy_bytes })
}
