//! The blocks and keys of a `scribe.conf`, or of the same stores in TOML, before they mean anything.

use std::cell::Cell;

use toml::de::{DeTable, DeValue};

use crate::config::ConfigError;

const DEPTH_MAX: usize = 32;

#[derive(Debug)]
pub(super) struct Key {
    pub name: String,
    pub value: String,
    pub line: usize,
    pub is_used: Cell<bool>,
}

#[derive(Debug, Default)]
pub(super) struct Block {
    pub name: String,
    pub line: usize,
    pub keys: Vec<Key>,
    pub blocks: Vec<Block>,
    pub is_used: Cell<bool>,
}

impl Block {
    fn add_key(&mut self, name: &str, value: &str, line: usize) {
        let name = name.trim().to_ascii_lowercase();
        self.keys.push(Key { name, value: value.into(), line, is_used: false.into() });
    }

    /// The last duplicate wins.
    pub fn key(&self, name: &str) -> Option<&Key> {
        let same = self.keys.iter().filter(|key| key.name == name);
        same.inspect(|key| key.is_used.set(true)).last()
    }

    pub fn block(&self, name: &str) -> Option<&Self> {
        self.blocks.iter().rfind(|block| block.name == name).inspect(|it| it.is_used.set(true))
    }

    pub fn parse(text: &str, warnings: &mut Vec<ConfigError>) -> Result<Self, ConfigError> {
        let mut open = vec![Self { line: 1, ..Self::default() }];
        let close = |open: &mut Vec<Self>| {
            let closed = open.pop().expect("the caller saw two");
            open.last_mut().expect("the caller saw two").blocks.push(closed);
        };
        for (line, content) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let content = content.split('#').next().unwrap_or_default().trim();
            let mut skip = |why: &str| warnings.push(ConfigError::new(line, why));
            if content.contains(['\r', '\0']) {
                let cause = "save the file as UTF-8, with lines that end in LF or CRLF";
                return Err(ConfigError::new(line, cause));
            } else if content.starts_with("</") {
                if open.len() > 1 { close(&mut open) } else { skip("this closes no block") }
            } else if let Some(rest) = content.strip_prefix('<') {
                let Some((name, after)) = rest.split_once('>') else {
                    return Err(ConfigError::new(line, "the name of this block has no `>`"));
                };
                if !after.is_empty() {
                    skip("the text after `>` is skipped");
                }
                if open.len() > DEPTH_MAX {
                    let cause = format!("blocks are nested more than {DEPTH_MAX} deep");
                    return Err(ConfigError::new(line, cause));
                }
                let name = name.trim().to_ascii_lowercase();
                open.push(Self { name, line, ..Self::default() });
            } else if let Some((name, value)) = content.split_once('=') {
                open.last_mut().expect("the top stays open").add_key(name, value.trim(), line);
            } else if !content.is_empty() {
                skip("this line has no `=`, and is skipped");
            }
        }
        while open.len() > 1 {
            close(&mut open);
        }
        Ok(open.swap_remove(0))
    }

    /// A table becomes a block, and an array of tables several. `line_ends` are offsets in the file.
    pub fn from_toml(name: &str, at: usize, table: &DeTable<'_>, line_ends: &[usize]) -> Self {
        let line_of = |offset| 1 + line_ends.partition_point(|&end| end < offset);
        let mut block = Self { name: name.into(), line: line_of(at), ..Self::default() };
        for (name, value) in table {
            let items = value.get_ref().as_array().map_or(std::slice::from_ref(value), |it| it);
            let mut words = Vec::new();
            for item in items {
                match item.get_ref() {
                    DeValue::Table(inner) => {
                        let at = item.span().start;
                        block.blocks.push(Self::from_toml(name.get_ref(), at, inner, line_ends));
                    }
                    other => words.push(as_text(other)),
                }
            }
            if !words.is_empty() {
                block.add_key(name.get_ref(), &words.join(" "), line_of(name.span().start));
            }
        }
        block
    }
}

fn as_text(value: &DeValue<'_>) -> String {
    match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Boolean(flag) => if *flag { "yes" } else { "no" }.into(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        DeValue::Float(number) => number.to_string(),
        other => other.type_str().into(),
    }
}
