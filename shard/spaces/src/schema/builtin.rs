//! The system spaces, users and grants that every data folder starts with.

use roundhouse_formats::definition::{FieldDef, FieldType, IndexDef, IndexKind, KeyPart, SpaceDef};
use roundhouse_formats::iproto::greeting::password_hash;
use roundhouse_formats::msgpack::{Value, encode};
use roundhouse_formats::tuple;

use super::ids::*;
use super::{Object, ObjectKind, Right, User, rows};

/// Each view, and the space that it filters.
const VIEWS: [(u32, u32); 8] = [
    (VCOLLATION, COLLATION),
    (VSPACE, SPACE),
    (VSEQUENCE, SEQUENCE),
    (VINDEX, INDEX),
    (VFUNC, FUNC),
    (VUSER, USER),
    (VPRIV, PRIV),
    (VSPACE_SEQUENCE, SPACE_SEQUENCE),
];

/// The system space whose rows a view shows.
pub fn view_source(view_id: u32) -> Option<u32> {
    VIEWS.iter().find(|(view, _)| *view == view_id).map(|(_, source)| *source)
}

/// Id, name, whether it is unique, and fields.
type Index = (u32, &'static str, bool, &'static [u32]);

const BY_ID: Index = (0, "primary", true, &[0]);
const OWNED: &[Index] = &[BY_ID, (1, "owner", false, &[1]), (2, "name", true, &[2])];

/// Id, name, fields as `name:type` with `?` for nullable, and indexes.
const SPACES: [(u32, &str, &str, &[Index]); 11] = [
    (SCHEMA, "schema", "key:str value:any?", &[BY_ID]),
    (
        COLLATION,
        "collation",
        "id:num name:str owner:num type:str locale:str opts:map",
        &[BY_ID, (1, "name", true, &[1])],
    ),
    (
        SPACE,
        "space",
        "id:num owner:num name:str engine:str field_count:num flags:map format:array",
        OWNED,
    ),
    (
        SEQUENCE,
        "sequence",
        "id:num owner:num name:str step:integer min:integer max:integer start:integer \
         cache:integer cycle:boolean",
        OWNED,
    ),
    (SEQUENCE_DATA, "sequence_data", "id:num value:integer", &[BY_ID]),
    (
        INDEX,
        "index",
        "id:num iid:num name:str type:str opts:map parts:array",
        &[(0, "primary", true, &[0, 1]), (2, "name", true, &[0, 2])],
    ),
    (
        FUNC,
        "func",
        "id:num owner:num name:str setuid:num language:str body:str routine_type:str \
         param_list:array returns:str aggregate:str sql_data_access:str is_deterministic:boolean \
         is_sandboxed:boolean is_null_call:boolean exports:array opts:map comment:str created:str \
         last_altered:str",
        OWNED,
    ),
    // Clients written before Tarantool 2.11 leave out the last two fields.
    (
        USER,
        "user",
        "id:num owner:num name:str type:str auth:map auth_history:array? last_modified:num?",
        OWNED,
    ),
    (
        PRIV,
        "priv",
        "grantor:num grantee:num object_type:str object_id:scalar privilege:num",
        &[
            (0, "primary", true, &[1, 2, 3]),
            (1, "owner", false, &[0]),
            (2, "object", false, &[2, 3]),
        ],
    ),
    (TRUNCATE, "truncate", "id:num count:num", &[BY_ID]),
    (
        SPACE_SEQUENCE,
        "space_sequence",
        "id:num sequence_id:num is_generated:boolean field:num path:str",
        &[BY_ID, (1, "sequence", false, &[1])],
    ),
];

pub(super) fn all_rows() -> Vec<(u32, Vec<u8>)> {
    let mut all = vec![
        (SCHEMA, rows::max_id(FIRST_USER_SPACE - 1)),
        (SCHEMA, encode(&tuple!["version", 2, 11, 0])),
    ];
    for (id, name) in [(COLLATION_NONE, "none"), (COLLATION_BINARY, "binary")] {
        all.push((COLLATION, encode(&tuple![id, name, ADMIN, "BINARY", "", Value::Map(vec![])])));
    }
    for (id, name, fields, indexes) in SPACES {
        let view = VIEWS.iter().find(|(_, source)| *source == id);
        let view = view.map(|(view, _)| (*view, format!("_v{name}")));
        for (id, name) in [(id, format!("_{name}"))].into_iter().chain(view) {
            let fields = fields.split(' ').map(field).collect();
            let space = SpaceDef { id, name, owner: ADMIN, fields, ..SpaceDef::default() };
            all.push((SPACE, rows::space(&space)));
            all.extend(indexes.iter().map(|shape| (INDEX, rows::index(id, &index(&space, shape)))));
        }
    }
    all.extend(users().map(|user| (USER, rows::user(&user))));
    all.extend(grants().map(|(to, on, rights)| (PRIV, rows::grant(ADMIN, to, on, rights))));
    all
}

fn field(text: &str) -> FieldDef {
    let (name, kind) = text.trim_end_matches('?').split_once(':').expect("a field is name:type");
    let kind = FieldType::from_name(kind).expect("a built-in field has a known type");
    FieldDef::new(name, kind, text.ends_with('?'))
}

fn index(space: &SpaceDef, &(id, name, unique, fields): &Index) -> IndexDef {
    let part =
        |&field: &u32| KeyPart { field, kind: space.fields[field as usize].kind, nullable: false };
    let kind = if space.id == SEQUENCE_DATA { IndexKind::Hash } else { IndexKind::Tree };
    IndexDef { id, name: name.into(), kind, unique, parts: fields.iter().map(part).collect() }
}

fn users() -> impl Iterator<Item = User> {
    let names = ["guest", "admin", "public", "replication", "super"];
    [GUEST, ADMIN, PUBLIC, REPLICATION, SUPER].into_iter().zip(names).map(|(id, name)| User {
        id,
        owner: ADMIN,
        name: name.into(),
        is_role: id > ADMIN,
        password_hash: (id == GUEST).then(|| password_hash(b"")),
    })
}

fn grants() -> impl Iterator<Item = (u32, Object, Right)> {
    let views = VIEWS.map(|(view, _)| (PUBLIC, Object::one(ObjectKind::Space, view), Right::READ));
    views.into_iter().chain([
        (PUBLIC, Object::one(ObjectKind::Space, TRUNCATE), Right::WRITE),
        (GUEST, Object::one(ObjectKind::Role, PUBLIC), Right::EXECUTE),
        (GUEST, Object::UNIVERSE, Right::SESSION | Right::USAGE),
        (ADMIN, Object::UNIVERSE, Right::all()),
        (REPLICATION, Object::UNIVERSE, Right::READ),
        (SUPER, Object::UNIVERSE, Right::all()),
    ])
}
