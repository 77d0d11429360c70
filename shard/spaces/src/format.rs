//! What a space's format and indexes together demand of a tuple.

use std::collections::BTreeMap;

use roundhouse_formats::definition::{FieldDef, FieldType, SpaceDef};
use roundhouse_formats::msgpack::{Reader, Token};
use roundhouse_formats::{Result, refuse};

/// Beyond this field, only the format can tell an update that a field is a double.
const TYPED_BY_INDEX_MAX: u32 = 1024;

#[derive(Clone, Copy, PartialEq)]
struct Rule {
    field: u32,
    kind: FieldType,
    nullable: bool,
}

pub struct Format {
    /// In order of field, without fields that may hold anything.
    rules: Vec<Rule>,
    exact_count: u32,
    /// The names and types that updates go by.
    pub fields: Vec<FieldDef>,
}

impl Format {
    pub fn new(def: &SpaceDef) -> Self {
        let declared = (0..).zip(&def.fields).map(|(field, def)| Rule {
            field,
            kind: def.kind,
            nullable: def.nullable,
        });
        let parts = def.indexes.iter().flat_map(|index| &index.parts);
        let mut rules = BTreeMap::<u32, Rule>::new();
        for rule in declared.chain(parts.map(|part| Rule {
            field: part.field,
            kind: part.kind,
            nullable: part.nullable,
        })) {
            let merged = rules.entry(rule.field).or_insert(rule);
            merged.nullable &= rule.nullable;
            if merged.kind.contains(rule.kind) {
                merged.kind = rule.kind;
            }
        }
        let mut fields = def.fields.clone();
        for rule in rules
            .values()
            .filter(|rule| rule.kind == FieldType::Double && rule.field < TYPED_BY_INDEX_MAX)
        {
            let unnamed = FieldDef::new("", FieldType::Any, true);
            fields.resize(fields.len().max(rule.field as usize + 1), unnamed);
            fields[rule.field as usize].kind = rule.kind;
        }
        let rules = rules
            .into_values()
            .filter(|rule| !rule.nullable || rule.kind != FieldType::Any)
            .collect();
        Self { rules, exact_count: def.field_count, fields }
    }

    /// Whether every tuple that `other` accepts passes this format too.
    pub fn follows_from(&self, other: &Self) -> bool {
        let follows = |rule: &Rule| {
            let known = other.rules.iter().find(|known| known.field == rule.field);
            known.is_some_and(|known| {
                rule.kind.contains(known.kind) && (rule.nullable || !known.nullable)
            })
        };
        (self.exact_count == 0 || self.exact_count == other.exact_count)
            && self.rules.iter().all(follows)
    }

    #[inline]
    pub fn check(&self, tuple: &[u8]) -> Result<()> {
        let mut reader = Reader::new(tuple);
        let count = reader.array()?;
        if self.exact_count != 0 && count != self.exact_count {
            refuse!(
                EXACT_FIELD_COUNT,
                "The tuple has {count} fields, but the space requires {}",
                self.exact_count
            );
        }
        let mut next_field = 0;
        for rule in &self.rules {
            if rule.field >= count {
                if rule.nullable {
                    continue;
                }
                refuse!(
                    FIELD_MISSING,
                    "Tuple field {} is required, but missing",
                    self.describe(rule)
                );
            }
            if rule.field > next_field {
                reader.skip((rule.field - next_field).into())?;
            }
            next_field = rule.field + 1;
            let value = reader.token()?;
            if !(rule.kind.accepts(value) || rule.nullable && value == Token::Nil) {
                refuse!(
                    FIELD_TYPE,
                    "Tuple field {} must be of type {}",
                    self.describe(rule),
                    rule.kind.name()
                );
            }
            match value {
                Token::Array(items) => reader.skip(items.into())?,
                Token::Map(pairs) => reader.skip(u64::from(pairs) * 2)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn describe(&self, rule: &Rule) -> String {
        let number = u64::from(rule.field) + 1;
        match self.fields.get(rule.field as usize) {
            Some(field) if !field.name.is_empty() => format!("{number} ({})", field.name),
            _ => number.to_string(),
        }
    }
}
