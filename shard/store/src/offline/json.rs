//! Stored tuples as JSON. What JSON cannot say is an object with one key that starts with `$`.

use std::collections::BTreeSet;

use roundhouse_formats::msgpack::{self, Value};
use roundhouse_spaces::schema::ids;
use serde_json::{Value as Json, json};

/// The fields of a `_user` row that hold password hashes.
const SECRET_FIELDS: [usize; 2] = [4, 5];

/// Whether password hashes are printed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Passwords {
    Hidden,
    Shown,
}

/// `space` is the identity of the tuple's space, unless damage hides that.
pub(super) fn tuple(bytes: &[u8], space: Option<u64>, passwords: Passwords) -> Json {
    let secret =
        passwords == Passwords::Hidden && space.is_none_or(|id| id == u64::from(ids::USER));
    let Ok(value) = msgpack::decode(bytes) else {
        return if secret { json!({"$hidden": true}) } else { json!({"$msgpack": hex(bytes)}) };
    };
    let mut shown = convert(&value);
    if secret && (space.is_some() || value[3].as_str() == Some("user")) {
        for at in SECRET_FIELDS {
            shown.get_mut(at).into_iter().for_each(|field| *field = json!({"$hidden": true}));
        }
    }
    shown
}

fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}

fn convert(value: &Value) -> Json {
    match value {
        Value::Nil => Json::Null,
        Value::Boolean(flag) => json!(flag),
        Value::Integer(number) => number.as_u64().map_or(json!(number.as_i64()), Json::from),
        Value::F32(number) => json!({"$f32": number.to_string()}),
        Value::F64(number) if number.is_finite() => json!(number),
        Value::F64(number) => json!({"$f64": number.to_string()}),
        Value::String(text) => {
            text.as_str().map_or_else(|| json!({"$str": hex(text.as_bytes())}), Json::from)
        }
        Value::Binary(bytes) => json!({"$bin": hex(bytes)}),
        Value::Ext(kind, bytes) => json!({"$ext": [kind, hex(bytes)]}),
        Value::Array(items) => items.iter().map(convert).collect(),
        Value::Map(pairs) => {
            let names = pairs.iter().filter_map(|(key, _)| key.as_str());
            let plain: BTreeSet<_> = names.clone().filter(|name| !name.starts_with('$')).collect();
            if plain.len() == pairs.len() {
                return names.zip(pairs.iter().map(|(_, item)| convert(item))).collect();
            }
            let pairs = pairs.iter().map(|(key, item)| vec![convert(key), convert(item)]);
            json!({"$map": pairs.collect::<Vec<_>>()})
        }
    }
}
