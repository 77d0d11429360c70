//! Reading a block's keys: inheritance, the forms of values, and a word about each key left over.

use std::cell::RefCell;
use std::time::Duration;

use super::conf::{Block, Key};
use crate::config::{ConfigError, Size, Time, nearest_key};

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Whatever Scribe would run is run, with warnings.
    Scribe,
    /// Sizes and times take units, and every doubt is an error.
    Toml,
}

pub(super) struct Scope<'a> {
    pub block: &'a Block,
    /// The store's type, as it stands before `::` in an inherited key.
    pub kind: &'a str,
    pub outer: Option<&'a Scope<'a>>,
    pub dialect: Dialect,
    pub warnings: &'a RefCell<Vec<ConfigError>>,
    /// The keys that were looked for, from which a misspelt one gets its suggestion.
    pub known: RefCell<Vec<&'static str>>,
}

/// As C's `strtoul`: `0x` is hex, a leading `0` octal, and what follows the digits is left.
fn leading_number(text: &str, is_decimal: bool) -> (u64, &str) {
    let (radix, digits) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        _ if is_decimal => (10, text),
        Some(hex) => (16, hex),
        None => (if text.starts_with('0') { 8 } else { 10 }, text),
    };
    let len = digits.find(|digit: char| !digit.is_digit(radix)).unwrap_or(digits.len());
    let too_large = if len == 0 { 0 } else { u64::MAX };
    (u64::from_str_radix(&digits[..len], radix).unwrap_or(too_large), &digits[len..])
}

impl<'a> Scope<'a> {
    pub fn inner<'b>(&'b self, block: &'b Block, kind: &'b str) -> Scope<'b> {
        let Self { dialect, warnings, .. } = *self;
        Scope { block, kind, outer: Some(self), dialect, warnings, known: RefCell::default() }
    }

    pub fn key(&self, name: &'static str) -> Option<&'a Key> {
        self.known.borrow_mut().push(name);
        let inherited = format!("{}::{name}", self.kind);
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        (self.block.key(name)).or_else(|| scopes.find_map(|scope| scope.block.key(&inherited)))
    }

    pub fn text(&self, name: &'static str) -> Option<&'a str> {
        self.key(name).map(|key| key.value.as_str()).filter(|value| !value.is_empty())
    }

    /// An error at the key's line, or else at the block's.
    pub fn error(&self, name: &'static str, cause: impl AsRef<str>) -> ConfigError {
        ConfigError::new(self.key(name).map_or(self.block.line, |key| key.line), cause)
    }

    pub fn warn(&self, line: usize, cause: impl AsRef<str>) {
        self.warnings.borrow_mut().push(ConfigError::new(line, cause));
    }

    /// Something that Scribe would let pass. `outcome` says what is done about it.
    pub fn doubt(&self, line: usize, cause: &str, outcome: &str) -> Result<()> {
        if self.dialect == Dialect::Toml {
            return Err(ConfigError::new(line, cause));
        }
        self.warn(line, format!("{cause}; {outcome}"));
        Ok(())
    }

    pub fn without_effect(&self, names: &[&'static str], why: &str) {
        for key in names.iter().filter_map(|name| self.key(name)) {
            self.warn(key.line, format!("`{}` has no effect: {why}", key.name));
        }
    }

    pub fn refuse(&self, names: &[&'static str], why: &str) -> Result<()> {
        match names.iter().find(|name| self.text(name).is_some()) {
            Some(name) => Err(self.error(name, format!("`{name}` is not supported: {why}"))),
            None => Ok(()),
        }
    }

    pub fn flag(&self, name: &'static str, default: bool) -> Result<bool> {
        let Some(Key { value, line, .. }) = self.key(name) else { return Ok(default) };
        let is_on = match value.to_ascii_lowercase().as_str() {
            "yes" => return Ok(true),
            "no" => return Ok(false),
            _ => ["new_thread_per_category", "must_succeed"].contains(&name),
        };
        let outcome = if is_on { "it counts as yes" } else { "it counts as no" };
        self.doubt(*line, &format!("`{name}` takes yes or no, not `{value}`"), outcome)?;
        Ok(is_on)
    }

    /// A flag that Scribe reads as a number.
    pub fn numeric_flag(&self, name: &'static str) -> Result<bool> {
        match self.text(name) {
            Some("yes" | "no") if self.dialect == Dialect::Toml => self.flag(name, false),
            _ => Ok(self.number(name)?.is_some_and(|number| number > 0)),
        }
    }

    pub fn number(&self, name: &'static str) -> Result<Option<u64>> {
        let Some(Key { value, line, .. }) = self.key(name) else { return Ok(None) };
        let is_decimal = ["max_queue_size", "target_write_size"].contains(&name);
        let (number, rest) = leading_number(value, is_decimal || self.dialect == Dialect::Toml);
        if !rest.is_empty() || value.is_empty() {
            let cause = format!("`{name}` takes a whole number, not `{value}`");
            self.doubt(*line, &cause, &format!("it counts as {number}, as in Scribe"))?;
        }
        Ok(Some(number))
    }

    pub fn size(&self, name: &'static str) -> Result<Option<u64>> {
        match self.text(name).filter(|_| self.dialect == Dialect::Toml) {
            Some(text) => Ok(Some(text.parse::<Size>().map_err(|why| self.error(name, why))?.0)),
            None => self.number(name),
        }
    }

    /// A bare number counts in `unit`.
    pub fn time(&self, name: &'static str, unit: Duration) -> Result<Option<Duration>> {
        match self.text(name) {
            Some(text) if self.dialect == Dialect::Toml && text.parse::<u64>().is_err() => {
                Ok(Some(text.parse::<Time>().map_err(|why| self.error(name, why))?.0))
            }
            _ => Ok(self.number(name)?.map(|count| unit * count.min(u32::MAX.into()) as u32)),
        }
    }

    /// Speaks of every key and block that nothing has read.
    pub fn finish(&self) -> Result<()> {
        for Key { name, line, .. } in self.block.keys.iter().filter(|key| !key.is_used.get()) {
            let place = match self.kind {
                "" => "at the top level".into(),
                kind => format!("in a {kind} store"),
            };
            let cause = match nearest_key(name, self.known.borrow().iter().copied()) {
                Some(nearest) if !name.contains("::") => {
                    format!("unknown key `{name}` {place}; the nearest known key is `{nearest}`")
                }
                _ => format!("no store here reads the key `{name}`"),
            };
            self.doubt(*line, &cause, "it is skipped")?;
        }
        for Block { name, line, .. } in self.block.blocks.iter().filter(|it| !it.is_used.get()) {
            self.doubt(*line, &format!("the block `{name}` has no use here"), "it is skipped")?;
        }
        Ok(())
    }
}
