//! Builds the rows of system spaces from definitions.

use base64::prelude::{BASE64_STANDARD, Engine};
use roundhouse_formats::definition::{
    AutoIncrement, FieldDef, IndexDef, IndexKind, KeyPart, SequenceDef, SpaceDef, is_system_space,
};
use roundhouse_formats::iproto::greeting::AUTH_METHOD;
use roundhouse_formats::msgpack::{Value, encode};
use roundhouse_formats::tuple;

use super::{Function, Object, Right, User, view_source};

/// A map of the pairs that have a value.
fn map<const N: usize>(pairs: [(&str, Option<Value>); N]) -> Value {
    Value::Map(pairs.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect())
}

fn flag(set: bool) -> Option<Value> {
    set.then_some(true.into())
}

/// For `_space`. Indexes and the auto-increment have rows of their own.
pub fn space(space: &SpaceDef) -> Vec<u8> {
    space_with_format(space, space.fields.iter().map(field).collect())
}

/// Like [`space`], for a format that holds more than `space.fields` does.
pub fn space_with_format(space: &SpaceDef, format: Value) -> Vec<u8> {
    let engine = engine(space.id);
    let flags = map([
        ("temporary", flag(space.temporary)),
        ("core", space.core.map(Value::from)),
        ("expires", space.expires.map(|field| space.fields[field as usize].name.as_str().into())),
        ("evict", flag(space.evicts)),
    ]);
    encode(&tuple![space.id, space.owner, &*space.name, engine, space.field_count, flags, format])
}

pub fn engine(space: u32) -> &'static str {
    if view_source(space).is_some() { "sysview" } else { "memtx" }
}

fn field(field: &FieldDef) -> Value {
    map([
        ("name", Some(field.name.as_str().into())),
        ("type", Some(field.kind.name().into())),
        ("is_nullable", flag(field.nullable)),
        ("legacy_bytes", field.legacy_bytes.map(Value::from)),
    ])
}

/// For `_index`.
pub fn index(space: u32, index: &IndexDef) -> Vec<u8> {
    let kind = match index.kind {
        IndexKind::Hash => "hash",
        IndexKind::Tree => "tree",
    };
    let options = map([("unique", Some(index.unique.into()))]);
    // Clients know the system spaces' parts as pairs.
    let spell = if is_system_space(space) { pair_part } else { map_part };
    let parts: Value = index.parts.iter().map(spell).collect();
    encode(&tuple![space, index.id, &*index.name, kind, options, parts])
}

fn pair_part(part: &KeyPart) -> Value {
    tuple![part.field, part.kind.name()]
}

fn map_part(part: &KeyPart) -> Value {
    map([
        ("field", Some(part.field.into())),
        ("type", Some(part.kind.name().into())),
        ("is_nullable", flag(part.nullable)),
    ])
}

/// For `_sequence`.
pub fn sequence(sequence: &SequenceDef) -> Vec<u8> {
    let SequenceDef { id, owner, ref name, step, min, max, start, cycle } = *sequence;
    encode(&tuple![id, owner, name.as_str(), step, min, max, start, 0, cycle])
}

/// For `_space_sequence`. A `generated` sequence serves this space alone.
pub fn space_sequence(space: u32, auto: AutoIncrement, generated: bool) -> Vec<u8> {
    encode(&tuple![space, auto.sequence, generated, auto.field, ""])
}

/// For `_user`.
pub fn user(user: &User) -> Vec<u8> {
    let kind = user.kind().name();
    let hash = user.password_hash.map(|hash| BASE64_STANDARD.encode(hash).into());
    encode(&tuple![user.id, user.owner, &*user.name, kind, map([(AUTH_METHOD, hash)]), tuple![], 0])
}

/// For `_func`.
#[rustfmt::skip]
pub fn function(function: &Function) -> Vec<u8> {
    encode(&tuple![
        function.id, function.owner, &*function.name, u8::from(function.setuid), "LUA",
        &*function.body, "function", tuple![], "any", "none", "none", false, function.is_sandboxed,
        true, tuple!["LUA"], map([]), "", "", "",
    ])
}

/// For `_priv`.
pub fn grant(grantor: u32, grantee: u32, object: Object, rights: Right) -> Vec<u8> {
    encode(&tuple![grantor, grantee, object.kind.name(), object_id(object), rights.bits()])
}

/// The primary key of a row of `_priv`.
pub fn grant_key(grantee: u32, object: Object) -> Vec<u8> {
    encode(&tuple![grantee, object.kind.name(), object_id(object)])
}

fn object_id(object: Object) -> Value {
    match object.id {
        Some(id) => id.into(),
        None if object == Object::UNIVERSE => 0.into(),
        None => "".into(),
    }
}

/// For `_schema`: the highest space id handed out.
pub fn max_id(id: u32) -> Vec<u8> {
    encode(&tuple!["max_id", id])
}
