//! Reading the fields of a system row, and the maps of options inside it.

use roundhouse_formats::msgpack::{self, Value};
use roundhouse_formats::{Code, Error, Result, refuse};

use super::ids;

const NAME_BYTES_MAX: usize = 65000;
/// Decoding takes tens of bytes for each byte of a row, which the memory limit does not see.
const ROW_BYTES_MAX: usize = 1 << 20;

pub(super) struct Row(Vec<Value>);

impl Row {
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > ROW_BYTES_MAX {
            refuse!(TUPLE_TOO_LARGE, "A row of a system space can take at most 1 MiB");
        }
        match msgpack::decode(bytes)? {
            Value::Array(fields) => Ok(Self(fields)),
            _ => refuse!(TUPLE_NOT_ARRAY, "A tuple must be an array"),
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    fn typed<'a, T>(
        &'a self,
        at: usize,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<T> {
        let Some(value) = self.0.get(at) else {
            refuse!(FIELD_MISSING, "Field {} is missing", at + 1)
        };
        read(value)
            .ok_or_else(|| Code::FIELD_TYPE.because(format!("Field {} must be {expected}", at + 1)))
    }

    pub fn u32(&self, at: usize) -> Result<u32> {
        self.typed(at, "an unsigned 32-bit integer", as_u32)
    }

    pub fn i64(&self, at: usize) -> Result<i64> {
        self.typed(at, "a signed 64-bit integer", Value::as_i64)
    }

    pub fn bool(&self, at: usize) -> Result<bool> {
        self.typed(at, "a boolean", Value::as_bool)
    }

    pub fn str(&self, at: usize) -> Result<&str> {
        match self.0.get(at) {
            Some(Value::String(text)) if text.is_err() => {
                refuse!(IDENTIFIER, "Field {} is not UTF-8", at + 1)
            }
            _ => self.typed(at, "a string", Value::as_str),
        }
    }

    pub fn array(&self, at: usize) -> Result<&[Value]> {
        self.typed(at, "an array", |value| Some(&value.as_array()?[..]))
    }

    pub fn map(&self, at: usize) -> Result<&[(Value, Value)]> {
        self.typed(at, "a map", |value| Some(&value.as_map()?[..]))
    }

    pub fn name(&self, at: usize, too_long: Code) -> Result<String> {
        checked_name(self.str(at)?, too_long)
    }
}

fn as_u32(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

pub(super) fn checked_name(name: &str, too_long: Code) -> Result<String> {
    if name.len() > NAME_BYTES_MAX {
        return Err(too_long.because(format!("A name can take at most {NAME_BYTES_MAX} bytes")));
    }
    let unprintable = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{fffd}');
    if name.is_empty() || name.contains(unprintable) {
        refuse!(IDENTIFIER, "{name:?} is not a name: it must be printable and not empty");
    }
    Ok(name.to_owned())
}

pub(super) fn unsupported<T>(what: impl std::fmt::Display) -> Result<T> {
    refuse!(UNSUPPORTED, "Roundhouse does not support {what}")
}

/// One pair of a map of options.
pub(super) struct Setting<'a> {
    pub key: &'a str,
    pub value: &'a Value,
    /// What a value of the wrong type is refused with.
    code: Code,
}

pub(super) fn settings(map: &[(Value, Value)], code: Code) -> Result<Vec<Setting<'_>>> {
    let pairs = map.iter().map(|(key, value)| Some(Setting { key: key.as_str()?, value, code }));
    pairs.collect::<Option<_>>().ok_or_else(|| code.because("An option's name must be a string"))
}

impl<'a> Setting<'a> {
    pub fn must_be(&self, expected: &str) -> Error {
        self.code.because(format!("Option '{}' must be {expected}", self.key))
    }

    pub fn unknown(&self) -> Error {
        self.code.because(format!("There is no option '{}'", self.key))
    }

    pub fn bool(&self) -> Result<bool> {
        self.value.as_bool().ok_or_else(|| self.must_be("a boolean"))
    }

    pub fn u32(&self) -> Result<u32> {
        as_u32(self.value).ok_or_else(|| self.must_be("an unsigned 32-bit integer"))
    }

    pub fn str(&self) -> Result<&'a str> {
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    /// Accepts an option that we lack as long as it asks for nothing.
    pub fn require(&self, harmless: bool) -> Result<()> {
        if harmless { Ok(()) } else { unsupported(format!("{} = {}", self.key, self.value)) }
    }

    pub fn require_empty(&self) -> Result<()> {
        self.require(match self.value {
            Value::Map(pairs) => pairs.is_empty(),
            Value::Array(items) => items.is_empty(),
            other => other.is_nil(),
        })
    }
}

/// The options that a format's field and an index's part have in common.
#[derive(Default)]
pub(super) struct Column<'a> {
    pub type_name: Option<&'a str>,
    pub nullable: bool,
    nullable_action: Option<String>,
    collation: u32,
}

impl<'a> Column<'a> {
    /// Returns whether the option was one of these.
    pub fn read(&mut self, setting: &Setting<'a>) -> Result<bool> {
        match setting.key {
            "type" => self.type_name = Some(setting.str()?),
            "is_nullable" => self.nullable = setting.bool()?,
            "nullable_action" => self.nullable_action = Some(setting.str()?.to_ascii_lowercase()),
            "collation" => self.collation = setting.u32()?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub fn check(&self, takes_collation: bool, code: Code) -> Result<()> {
        match (self.nullable_action.as_deref(), self.nullable) {
            (None, _) | (Some("none"), true) | (Some("default" | "abort"), false) => {}
            (Some(action @ ("rollback" | "fail" | "ignore" | "replace")), false) => {
                return unsupported(format!("nullable_action = '{action}'"));
            }
            (Some(action), nullable) => {
                return Err(code.because(format!(
                    "nullable_action = '{action}' does not go with is_nullable = {nullable}"
                )));
            }
        }
        match self.collation {
            ids::COLLATION_NONE => Ok(()),
            _ if !takes_collation => Err(code.because("Only strings can have a collation")),
            ids::COLLATION_BINARY => Ok(()),
            other => unsupported(format!("collation {other}, only 'none' and 'binary'")),
        }
    }
}
