//! The spaces and grants that the file asks for.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

use super::{ItemSpaces, Mistake};
use crate::definition::{FieldDef, FieldType, IndexKind, KeyPart};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declarations {
    pub spaces: Vec<SpaceDeclaration>,
    pub grants: Vec<GrantDeclaration>,
    /// Present if the server speaks memcached.
    pub items: Option<ItemSpaces>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpaceDeclaration {
    pub name: String,
    pub id: Option<u32>,
    pub core: Option<u32>,
    pub temporary: bool,
    /// The field that holds the deadline, counted from 0.
    pub expires: Option<u32>,
    pub evicts: bool,
    /// `None` leaves the format as it is.
    pub format: Option<Vec<FieldDef>>,
    /// The first is the primary index.
    pub indexes: Vec<IndexDeclaration>,
    /// A sequence fills the first part of the primary index.
    pub auto_increment: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexDeclaration {
    pub name: String,
    pub kind: IndexKind,
    pub unique: bool,
    pub parts: Vec<KeyPart>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GrantDeclaration {
    pub user: String,
    pub rights: Vec<Permission>,
    /// `None` is everything.
    pub space: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permission {
    Read,
    Write,
    Execute,
    Create,
    Drop,
    Alter,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[space]] table")]
pub(super) struct SpaceTable {
    name: Spanned<String>,
    id: Option<u32>,
    core: Option<u32>,
    #[serde(default)]
    temporary: bool,
    expires: Option<Spanned<String>>,
    #[serde(default)]
    evict: bool,
    format: Option<Vec<FieldTable>>,
    #[serde(default)]
    index: Vec<IndexTable>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a field, such as { name = \"id\", type = \"unsigned\" }")]
struct FieldTable {
    name: Spanned<String>,
    r#type: Option<Spanned<String>>,
    #[serde(default)]
    is_nullable: bool,
    legacy_bytes: Option<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[space.index]] table")]
struct IndexTable {
    name: Spanned<String>,
    r#type: Option<Spanned<String>>,
    unique: Option<bool>,
    parts: Vec<Spanned<Part>>,
    #[serde(default)]
    auto_increment: bool,
}

/// A field's name or number, alone or in a table.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Part(PartTable);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
struct PartTable {
    field: FieldRef,
    r#type: Option<Spanned<String>>,
    is_nullable: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "expected a field's name or number")]
enum FieldRef {
    Name(String),
    Number(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[grant]] table")]
pub(super) struct GrantTable {
    user: String,
    rights: Vec<Spanned<String>>,
    space: Option<String>,
    #[serde(default)]
    everything: bool,
}

impl Declarations {
    pub(super) fn resolve(
        spaces: Vec<SpaceTable>,
        grants: Vec<Spanned<GrantTable>>,
    ) -> Result<Self, Mistake> {
        check_distinct("space", spaces.iter().map(|space| &space.name))?;
        Ok(Self {
            spaces: spaces.iter().map(space).collect::<Result<_, _>>()?,
            grants: grants.iter().map(grant).collect::<Result<_, _>>()?,
            items: None,
        })
    }
}

fn check_distinct<'a>(
    what: &str,
    mut names: impl Iterator<Item = &'a Spanned<String>>,
) -> Result<(), Mistake> {
    let mut seen = HashSet::new();
    match names.find(|name| !seen.insert(name.get_ref())) {
        Some(name) => Err((name.span(), format!("{what} `{name}` is declared twice"))),
        None => Ok(()),
    }
}

fn space(table: &SpaceTable) -> Result<SpaceDeclaration, Mistake> {
    check_distinct("field", table.format.iter().flatten().map(|field| &field.name))?;
    check_distinct("index", table.index.iter().map(|index| &index.name))?;
    if let Some(index) = table.index.iter().skip(1).find(|index| index.auto_increment) {
        return Err((index.name.span(), "only a space's first index can auto_increment".into()));
    }
    let fields = table.format.iter().flatten().map(field).collect::<Result<Vec<_>, _>>()?;
    let expires = table
        .expires
        .as_ref()
        .map(|name| field_named(&fields, name.get_ref()).map_err(|message| (name.span(), message)));
    Ok(SpaceDeclaration {
        expires: expires.transpose()?.map(|field| field as u32),
        evicts: table.evict,
        name: table.name.to_string(),
        id: table.id,
        core: table.core,
        temporary: table.temporary,
        indexes: table.index.iter().map(|table| index(table, &fields)).collect::<Result<_, _>>()?,
        format: table.format.is_some().then_some(fields),
        auto_increment: table.index.first().is_some_and(|index| index.auto_increment),
    })
}

fn field(table: &FieldTable) -> Result<FieldDef, Mistake> {
    Ok(FieldDef {
        name: table.name.to_string(),
        kind: table.r#type.as_ref().map_or(Ok(FieldType::Any), field_type)?,
        nullable: table.is_nullable,
        legacy_bytes: table.legacy_bytes,
    })
}

fn field_named(fields: &[FieldDef], name: &str) -> Result<usize, String> {
    (fields.iter().position(|field| field.name == name))
        .ok_or_else(|| format!("the space's format has no field `{name}`"))
}

fn field_type(name: &Spanned<String>) -> Result<FieldType, Mistake> {
    FieldType::from_name(name.get_ref())
        .ok_or_else(|| (name.span(), format!("`{name}` is not a field type")))
}

/// Finds a word among `choices`, in any case.
fn choose<T: Copy>(word: &Spanned<String>, choices: &[(&str, T)]) -> Result<T, Mistake> {
    let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.get_ref()));
    found.map(|(_, choice)| *choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        (word.span(), format!("`{word}` is not one of {}", names.join(", ")))
    })
}

fn index(table: &IndexTable, fields: &[FieldDef]) -> Result<IndexDeclaration, Mistake> {
    let kinds = [("tree", IndexKind::Tree), ("hash", IndexKind::Hash)];
    if table.parts.is_empty() {
        return Err((table.name.span(), format!("index `{}` has no parts", table.name)));
    }
    Ok(IndexDeclaration {
        name: table.name.to_string(),
        kind: table.r#type.as_ref().map_or(Ok(IndexKind::Tree), |kind| choose(kind, &kinds))?,
        unique: table.unique.unwrap_or(true),
        parts: table.parts.iter().map(|written| part(written, fields)).collect::<Result<_, _>>()?,
    })
}

fn part(written: &Spanned<Part>, fields: &[FieldDef]) -> Result<KeyPart, Mistake> {
    let Part(table) = written.get_ref();
    let field = match &table.field {
        FieldRef::Name(name) => field_named(fields, name),
        FieldRef::Number(number @ 1..=0xffff_ffff) => Ok(*number as usize - 1),
        FieldRef::Number(number) => Err(format!("there is no field {number}: they count from 1")),
    }
    .map_err(|message| (written.span(), message))?;
    let format = fields.get(field);
    let inherited = format.map(|field| field.kind).filter(|&kind| kind != FieldType::Any);
    Ok(KeyPart {
        field: field as u32,
        kind: table
            .r#type
            .as_ref()
            .map_or(Ok(inherited.unwrap_or(FieldType::Scalar)), field_type)?,
        nullable: table.is_nullable.unwrap_or(format.is_some_and(|field| field.nullable)),
    })
}

fn grant(written: &Spanned<GrantTable>) -> Result<GrantDeclaration, Mistake> {
    let table = written.get_ref();
    if table.space.is_some() == table.everything {
        let message = "a grant takes either space = \"NAME\" or everything = true";
        return Err((written.span(), message.into()));
    }
    let rights = [
        ("read", Permission::Read),
        ("write", Permission::Write),
        ("execute", Permission::Execute),
        ("create", Permission::Create),
        ("drop", Permission::Drop),
        ("alter", Permission::Alter),
    ];
    Ok(GrantDeclaration {
        user: table.user.clone(),
        rights: table.rights.iter().map(|word| choose(word, &rights)).collect::<Result<_, _>>()?,
        space: table.space.clone(),
    })
}

// An untagged enum would hide a misspelt key in the table behind "no variant matched".
impl<'de> Deserialize<'de> for Part {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(PartVisitor)
    }
}

struct PartVisitor;

impl From<FieldRef> for Part {
    fn from(field: FieldRef) -> Self {
        Self(PartTable { field, r#type: None, is_nullable: None })
    }
}

impl<'de> de::Visitor<'de> for PartVisitor {
    type Value = Part;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a field's name, its number, or { field = 1, type = \"unsigned\" }")
    }

    fn visit_str<E>(self, name: &str) -> Result<Part, E> {
        Ok(FieldRef::Name(name.into()).into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Part, E> {
        Ok(FieldRef::Number(number).into())
    }

    fn visit_map<M: de::MapAccess<'de>>(self, table: M) -> Result<Part, M::Error> {
        PartTable::deserialize(de::value::MapAccessDeserializer::new(table)).map(Part)
    }
}
