//! Rows of `_index`.

use std::collections::{HashMap, HashSet};

use roundhouse_formats::definition::{FieldType, IndexDef, IndexKind, KeyPart, SpaceDef};
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::{Code, Result, refuse};

use super::decode::{Column, Row, Setting, settings, unsupported};
use super::spaces::check_not_builtin;
use super::{Change, Effect, ObjectKind, Right, Schema, sequences};

const INDEXES_MAX: u32 = 128;
const PARTS_MAX: usize = 255;
const FIELD_MAX: u32 = i16::MAX as u32;

impl Schema {
    pub(super) fn load_index(&mut self, row: &Row) -> Result<()> {
        let index = decode_index(row)?;
        let indexes = &mut self.space_mut(row.u32(0)?)?.indexes;
        indexes.retain(|other| other.id != index.id);
        indexes.insert(indexes.partition_point(|other| other.id < index.id), index);
        Ok(())
    }

    pub(super) fn write_index(&mut self, change: &Change) -> Result<Effect> {
        let id = change.row.u32(1)?;
        let space = self.existing_space(change.row.u32(0)?)?.clone();
        let right = match space.indexes.iter().any(|index| index.id == id) {
            _ if change.deletes => Right::DROP,
            true => Right::ALTER,
            false => Right::CREATE,
        };
        self.check_change(change.user, ObjectKind::Space, &space, right)?;
        if change.deletes && id == 0 {
            check_primary_can_go(&space)?;
        }
        check_not_builtin(&space, Code::ALTER_SPACE)?;
        if change.deletes {
            self.space_mut(space.id)?.indexes.retain(|index| index.id != id);
            return Ok(Effect::Space(space.id));
        }
        if id != 0 && space.indexes.is_empty() {
            refuse!(ALTER_SPACE, "Space '{}' needs its primary index, number 0, first", space.name);
        }
        let index = decode_index(&change.row)?;
        check_index(&space, &index)?;
        // The order decides which code a conflict gets.
        let mut indexes: Vec<_> = space.indexes.iter().filter(|other| other.id != id).collect();
        indexes.insert(if id == 0 { 0 } else { indexes.len() }, &index);
        check_types_agree(&space, indexes)?;
        self.load_index(&change.row)?;
        Ok(Effect::Space(space.id))
    }
}

fn check_primary_can_go(space: &SpaceDef) -> Result<()> {
    check_not_builtin(space, Code::LAST_DROP)?;
    if space.indexes.len() > 1 {
        refuse!(DROP_PRIMARY_KEY, "Drop the other indexes of '{}' before its primary", space.name);
    }
    if space.auto_increment.is_some() {
        refuse!(ALTER_SPACE, "Detach the sequence of '{}' before its primary index", space.name);
    }
    Ok(())
}

fn check_index(space: &SpaceDef, index: &IndexDef) -> Result<()> {
    let refuse_if = |broken: bool, code: Code, rule: &str| match broken {
        true => Err(code.because(format!("Index '{}' of '{}': {rule}", index.name, space.name))),
        false => Ok(()),
    };
    let invalid_if = |broken, rule| refuse_if(broken, Code::MODIFY_INDEX, rule);
    let (primary, hash, parts) = (index.id == 0, index.kind == IndexKind::Hash, &index.parts);
    let nullable = parts.iter().any(|part| part.nullable);
    let fields: HashSet<_> = parts.iter().map(|part| part.field).collect();
    let name_taken = space.indexes.iter().any(|old| old.name == index.name && old.id != index.id);

    refuse_if(name_taken, Code::TUPLE_FOUND, "another index has that name")?;
    invalid_if(index.id >= INDEXES_MAX, "its id must be below 128")?;
    invalid_if(primary && !index.unique, "a primary index must be unique")?;
    invalid_if(!(1..=PARTS_MAX).contains(&parts.len()), "it must have 1 to 255 parts")?;
    invalid_if(fields.iter().any(|&field| field > FIELD_MAX), "a field number is above 32767")?;
    invalid_if(fields.len() < parts.len(), "it names a field twice")?;
    refuse_if(nullable && primary, Code::NULLABLE_PRIMARY, "a primary index cannot be nullable")?;
    refuse_if(nullable && hash, Code::UNSUPPORTED, "a HASH index cannot be nullable")?;
    invalid_if(hash && !index.unique, "a HASH index must be unique")?;
    if let Some(part) = parts.iter().find(|part| !part.kind.is_indexable()) {
        let rule = format!("type '{}' cannot be indexed", part.kind.name());
        return refuse_if(true, Code::MODIFY_INDEX, &rule);
    }
    match space.auto_increment {
        Some(auto) if primary => sequences::check_field(space, index, auto.field),
        _ => Ok(()),
    }
}

/// Of any two types given to one field, by the format or by indexes, one must contain the other.
pub(super) fn check_types_agree<'a>(
    space: &SpaceDef,
    indexes: impl IntoIterator<Item = &'a IndexDef>,
) -> Result<()> {
    let mut narrowest = HashMap::new();
    for part in indexes.into_iter().flat_map(|index| &index.parts) {
        let format = space.fields.get(part.field as usize).map_or(FieldType::Any, |def| def.kind);
        let (known, code) = match narrowest.get(&part.field) {
            Some(&kind) => (kind, Code::INDEX_PART_TYPE_MISMATCH),
            None => (format, Code::FORMAT_MISMATCH_INDEX_PART),
        };
        if !known.contains(part.kind) && !part.kind.contains(known) {
            return Err(code.because(format!(
                "Field {} of '{}' cannot be both '{}' and, in an index, '{}'",
                part.field + 1,
                space.name,
                known.name(),
                part.kind.name()
            )));
        }
        narrowest.insert(part.field, if known.contains(part.kind) { part.kind } else { known });
    }
    Ok(())
}

fn decode_index(row: &Row) -> Result<IndexDef> {
    if row.len() > 6 {
        refuse!(WRONG_INDEX_RECORD, "An index is [space id, index id, name, type, options, parts]");
    }
    let mut unique = true;
    for option in settings(row.map(4)?, Code::WRONG_INDEX_OPTIONS)? {
        match option.key {
            "unique" => unique = option.bool()?,
            "func" => option.require(option.u32()? == 0)?,
            _ => check_tuning(&option)?,
        }
    }
    let name = row.name(2, Code::MODIFY_INDEX)?;
    let kind = match row.str(3)?.to_ascii_uppercase().as_str() {
        "TREE" => IndexKind::Tree,
        "HASH" => IndexKind::Hash,
        kind @ ("RTREE" | "BITSET") => return unsupported(format!("{kind} indexes")),
        kind => refuse!(INDEX_TYPE, "There is no index type '{kind}'"),
    };
    let in_pairs = row.array(5)?.first().is_some_and(Value::is_array);
    let decode_part = if in_pairs { decode_pair_part } else { decode_map_part };
    let parts = row.array(5)?.iter().map(decode_part).collect::<Result<_>>()?;
    Ok(IndexDef { id: row.u32(1)?, name, kind, unique, parts })
}

/// Options that change no result of a memtx TREE or HASH index, in Tarantool either.
fn check_tuning(option: &Setting) -> Result<()> {
    let (integer, number) = (option.value.as_i64(), option.value.as_f64());
    let (valid, expected) = match option.key {
        "hint" => (option.value.is_bool(), "a boolean"),
        "dimension" | "range_size" | "lsn" => (integer.is_some(), "an integer"),
        "page_size" | "run_count_per_level" => (integer > Some(0), "an integer above 0"),
        "run_size_ratio" => (number > Some(1.0), "above 1"),
        "bloom_fpr" => (number > Some(0.0) && number <= Some(1.0), "above 0 and at most 1"),
        "distance" => {
            let name = option.str()?.to_ascii_lowercase();
            (name == "euclid" || name == "manhattan", "'euclid' or 'manhattan'")
        }
        _ => return Err(option.unknown()),
    };
    if valid { Ok(()) } else { Err(option.must_be(expected)) }
}

fn decode_pair_part(part: &Value) -> Result<KeyPart> {
    let field = part[0].as_u64().map(|field| field.try_into().unwrap_or(u32::MAX));
    match (field, part[1].as_str().and_then(FieldType::from_name)) {
        (Some(field), Some(kind)) => Ok(KeyPart { field, kind, nullable: false }),
        _ => refuse!(WRONG_INDEX_PARTS, "The part {part} is not [field number, field type]"),
    }
}

fn decode_map_part(part: &Value) -> Result<KeyPart> {
    let code = Code::WRONG_INDEX_OPTIONS;
    let map = part.as_map().ok_or_else(|| code.because(format!("The part {part} is not a map")))?;
    let (mut field, mut column) = (0, Column::default());
    for setting in settings(map, code)? {
        match setting.key {
            _ if column.read(&setting)? => {}
            "field" => field = setting.u32()?,
            "exclude_null" => setting.require(!setting.bool()?)?,
            "path" => return unsupported("JSON-path and multikey indexes"),
            "sort_order" => match setting.str()?.to_ascii_lowercase().as_str() {
                order @ ("asc" | "desc" | "undef") => setting.require(order != "desc")?,
                _ => return Err(setting.must_be("'asc' or 'desc'")),
            },
            _ => return Err(setting.unknown()),
        }
    }
    let kind = column.type_name.and_then(FieldType::from_name);
    let kind = kind.ok_or_else(|| code.because(format!("The part {part} has no known type")))?;
    column.check(matches!(kind, FieldType::String | FieldType::Scalar), code)?;
    Ok(KeyPart { field, kind, nullable: column.nullable })
}
