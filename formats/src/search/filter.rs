//! Words, phrases, regular expressions and JSON fields, all of which a message must match.

use regex::bytes::{Regex, RegexBuilder};
use serde_json::Value;

use super::terms::{Term, is_in_word, text_terms};
use crate::stored::messages::{Message, Messages};

const CONDITIONS_MAX: usize = 64;
const CONDITION_BYTES_MAX: usize = 4096;
const COMPILED_BYTES_MAX: usize = 4 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conditions {
    /// Each is a word or a phrase, in any case.
    pub words: Vec<String>,
    pub regexes: Vec<String>,
    /// Each is `PATH=VALUE`.
    pub fields: Vec<String>,
}

#[derive(Clone)]
struct Field {
    path: String,
    value: String,
    /// The value as it stands in a message with no escapes.
    as_words: Regex,
}

#[derive(Clone)]
pub struct Filter {
    /// Every message that passes has a match of this, which is sought in whole blocks.
    lead: Option<Regex>,
    patterns: Vec<Regex>,
    fields: Vec<Field>,
    /// Every message that passes has all of these.
    pub terms: Vec<Term>,
}

fn compile(pattern: &str) -> Result<Regex, String> {
    RegexBuilder::new(pattern).size_limit(COMPILED_BYTES_MAX).build().map_err(|error| {
        let cause = error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
        format!("`{pattern}` is not a usable regular expression: {cause}")
    })
}

fn in_any_case(text: &str) -> String {
    // Unicode would equate `k` and `s` with the Kelvin sign and the long s, which terms do not.
    let pattern = |char: char| match regex::escape(char.encode_utf8(&mut [0; 4])) {
        escaped if char.is_ascii() => format!("(?i-u:{escaped})"),
        escaped if ['\u{212a}', '\u{17f}'].contains(&char) => escaped,
        escaped => format!("(?i:{escaped})"),
    };
    text.chars().map(pattern).collect()
}

fn as_words(text: &str) -> Result<Regex, String> {
    let edge = |byte: Option<u8>| if byte.is_some_and(is_in_word) { r"(?-u:\b)" } else { "" };
    let (start, end) = (edge(text.bytes().next()), edge(text.bytes().last()));
    compile(&format!("{start}{}{end}", in_any_case(text)))
}

impl Field {
    fn parse(condition: &str) -> Result<Self, String> {
        let (path, value) = (condition.split_once('=').filter(|(path, _)| !path.is_empty()))
            .ok_or_else(|| format!("`{condition}` is not a field: write PATH=VALUE"))?;
        Ok(Self { path: path.into(), value: value.into(), as_words: as_words(value)? })
    }

    /// A dot in the path steps into an object, or is part of a key. Any item of an array will do.
    fn is_in(&self, value: &Value, path: Option<&str>, is_written_out: bool) -> bool {
        match (value, path) {
            (Value::Array(items), _) => items.iter().any(|it| self.is_in(it, path, is_written_out)),
            (Value::Object(fields), Some(path)) => fields.iter().any(|(key, inner)| {
                let rest = path.strip_prefix(key.as_str());
                rest == Some("") && self.is_in(inner, None, is_written_out)
                    || (rest.and_then(|rest| rest.strip_prefix('.')))
                        .is_some_and(|rest| self.is_in(inner, Some(rest), is_written_out))
            }),
            (_, Some(_)) | (Value::Object(_), None) => false,
            (Value::String(text), None) => *text == self.value,
            (plain, None) => {
                is_written_out && self.value.parse().is_ok_and(|it: Value| it == *plain)
            }
        }
    }
}

impl Filter {
    pub fn new(Conditions { words, regexes, fields }: &Conditions) -> Result<Self, String> {
        let all = || words.iter().chain(regexes).chain(fields);
        if all().count() > CONDITIONS_MAX || all().any(|it| it.len() > CONDITION_BYTES_MAX) {
            return Err(format!(
                "a search can have {CONDITIONS_MAX} conditions of {CONDITION_BYTES_MAX} bytes each"
            ));
        }
        let fields: Vec<_> = fields.iter().map(|it| Field::parse(it)).collect::<Result<_, _>>()?;
        let mut terms = Vec::new();
        for text in words.iter().chain(fields.iter().map(|field| &field.value)) {
            text_terms(text.as_bytes(), &mut |term| terms.push(term));
        }
        let by_word = words.iter().max_by_key(|word| word.len()).map(|word| in_any_case(word));
        let by_field = fields.iter().map(|field| &field.value).max_by_key(|value| value.len());
        let by_field = by_field.map(|value| format!(r"{}|\\", regex::escape(value)));
        let patterns =
            words.iter().map(|it| as_words(it)).chain(regexes.iter().map(|it| compile(it)));
        Ok(Self {
            lead: by_word.or(by_field).as_deref().map(compile).transpose()?,
            patterns: patterns.collect::<Result<_, _>>()?,
            fields,
            terms,
        })
    }

    pub fn passes(&self, message: &[u8]) -> bool {
        let line = message.strip_suffix(b"\n").unwrap_or(message);
        let has_fields = |value: Value| {
            self.fields
                .iter()
                .all(|it| it.is_in(&value, Some(&it.path), it.as_words.is_match(line)))
        };
        self.patterns.iter().all(|pattern| pattern.is_match(line))
            && (self.fields.is_empty() || serde_json::from_slice(message).is_ok_and(has_fields))
    }

    /// Gives `each` the messages that pass, of those for which `is_wanted` holds.
    pub fn scan<'a>(
        &self,
        mut messages: Messages<'a>,
        is_wanted: impl Fn(&Message<'_>) -> bool,
        mut each: impl FnMut(Message<'a>),
    ) {
        let (entries, mut next_lead) = (messages.rest, None);
        while let Some(message) = messages.next() {
            if let Some(lead) = &self.lead {
                let end = entries.len() - messages.rest.len();
                let start = end - message.bytes.len();
                if next_lead.is_none_or(|at| at < start) {
                    let Some(found) = lead.find_at(entries, start) else { return };
                    next_lead = Some(found.start());
                }
                if next_lead > Some(end) {
                    continue;
                }
            }
            if is_wanted(&message) && self.passes(message.bytes) {
                each(message);
            }
        }
    }
}
