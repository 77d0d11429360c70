//! Turns OTLP's JSON form into its protobuf form as it is parsed, so that one decoder serves both.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::protobuf::{BYTES, FIXED32, FIXED64, VARINT, put_bytes, put_key, put_varint};
use crate::inputs::http::without_bom;
use crate::inputs::{Rejection, malformed};

/// A length is written before it is known, as a varint of this size.
const LENGTH_BYTES: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Type {
    Text,
    Hex,
    Base64,
    Flag,
    Integer,
    Severity,
    Time,
    Bits,
    Double,
    Request,
    ResourceLogs,
    Resource,
    ScopeLogs,
    Scope,
    Record,
    Pair,
    Any,
    Array,
    Pairs,
}

impl Type {
    /// The number and type of a message's field, named in camel case or in snake case.
    fn field(self, name: &str) -> Option<(u8, Type)> {
        use Type::*;
        Some(match (self, &*name.replace('_', "").to_ascii_lowercase()) {
            (Request, "resourcelogs") => (1, ResourceLogs),
            (ResourceLogs, "resource") => (1, Resource),
            (ResourceLogs, "scopelogs") => (2, ScopeLogs),
            (ResourceLogs | ScopeLogs, "schemaurl") => (3, Text),
            (Resource, "attributes") | (Pairs, "values") => (1, Pair),
            (ScopeLogs, "scope") => (1, Scope),
            (ScopeLogs, "logrecords") => (2, Record),
            (Scope, "name") | (Pair, "key") | (Any, "stringvalue") => (1, Text),
            (Scope, "version") => (2, Text),
            (Scope, "attributes") => (3, Pair),
            (Record, "timeunixnano") => (1, Time),
            (Record, "severitynumber") => (2, Severity),
            (Record, "severitytext") => (3, Text),
            (Record, "body") => (5, Any),
            (Record, "attributes") => (6, Pair),
            (Record, "droppedattributescount") => (7, Integer),
            (Record, "flags") => (8, Bits),
            (Record, "traceid") => (9, Hex),
            (Record, "spanid") => (10, Hex),
            (Record, "observedtimeunixnano") => (11, Time),
            (Record, "eventname") => (12, Text),
            (Pair, "value") => (2, Any),
            (Any, "boolvalue") => (2, Flag),
            (Any, "intvalue") => (3, Integer),
            (Any, "doublevalue") => (4, Double),
            (Any, "arrayvalue") => (5, Array),
            (Any, "kvlistvalue") => (6, Pairs),
            (Any, "bytesvalue") => (7, Base64),
            (Array, "values") => (1, Any),
            _ => return None,
        })
    }

    fn is_message(self) -> bool {
        self as u8 >= Self::Request as u8
    }
}

pub fn to_protobuf(json: &[u8]) -> Result<Vec<u8>, Rejection> {
    let mut parser = serde_json::Deserializer::from_slice(without_bom(json));
    let mut out = Vec::new();
    let parsed = parser.deserialize_map(Field { out: &mut out, number: 0, kind: Type::Request });
    parsed
        .and_then(|()| parser.end())
        .map_err(|error| malformed(format_args!("the body is not OTLP's JSON: {error}")))?;
    Ok(out)
}

struct Field<'a> {
    out: &'a mut Vec<u8>,
    number: u8,
    kind: Type,
}

impl Field<'_> {
    fn mismatch<E: Error>(&self) -> E {
        E::custom(format_args!("expected {}", self as &dyn serde::de::Expected))
    }

    fn put_number<E: Error>(self, bits: u64) -> Result<(), E> {
        let (wire_type, len) = match self.kind {
            Type::Flag | Type::Integer | Type::Severity => (VARINT, 0),
            Type::Time | Type::Double => (FIXED64, 8),
            Type::Bits => (FIXED32, 4),
            _ => return Err(self.mismatch()),
        };
        put_key(self.out, self.number, wire_type);
        match len {
            0 => put_varint(self.out, bits),
            _ => self.out.extend_from_slice(&bits.to_le_bytes()[..len]),
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Field<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Field<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self.kind {
            kind if kind.is_message() => "an object",
            Type::Text => "a string",
            Type::Hex => "hex digits",
            Type::Base64 => "base64",
            Type::Flag => "true or false",
            Type::Double => "a number",
            _ => "a whole number",
        })
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        if self.kind == Type::Flag { self.put_number(flag.into()) } else { Err(self.mismatch()) }
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        if self.kind == Type::Double {
            self.visit_f64(number as f64)
        } else {
            self.put_number(number)
        }
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        match self.kind {
            Type::Integer => self.put_number(number as u64),
            Type::Double => self.visit_f64(number as f64),
            _ => Err(self.mismatch()),
        }
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        match self.kind {
            Type::Double => self.put_number(number.to_bits()),
            _ if number.fract() != 0.0 => Err(self.mismatch()),
            _ if number < 0.0 => self.visit_i64(number as i64),
            _ => self.put_number(number as u64),
        }
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        let bytes = match self.kind {
            Type::Text => Some(text.as_bytes().to_vec()),
            Type::Hex => from_hex(text),
            Type::Base64 => BASE64_STANDARD.decode(text).ok(),
            kind => {
                let bits = match kind {
                    Type::Double => text.parse().ok().map(f64::to_bits),
                    Type::Integer => text.parse::<i64>().ok().map(|number| number as u64),
                    Type::Severity => text.parse().ok().or_else(|| severity_named(text)),
                    _ => text.parse().ok(),
                };
                let bits = bits.ok_or_else(|| self.mismatch())?;
                return self.put_number(bits);
            }
        };
        let bytes = bytes.ok_or_else(|| self.mismatch())?;
        put_bytes(self.out, self.number, &bytes);
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        if !self.kind.is_message() {
            return Err(self.mismatch());
        }
        let Self { out, number, kind } = self;
        while items.next_element_seed(Field { out, number, kind })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        if !self.kind.is_message() {
            return Err(self.mismatch());
        }
        let (out, is_nested) = (self.out, self.kind != Type::Request);
        if is_nested {
            put_key(out, self.number, BYTES);
            out.extend([0; LENGTH_BYTES]);
        }
        let start = out.len();
        while let Some(name) = members.next_key::<String>()? {
            match self.kind.field(&name) {
                Some((number, kind)) => members.next_value_seed(Field { out, number, kind })?,
                None => drop(members.next_value::<IgnoredAny>()?),
            }
        }
        let len = out.len() - start;
        for at in (0..LENGTH_BYTES).filter(|_| is_nested) {
            let more = if at + 1 < LENGTH_BYTES { 0x80 } else { 0 };
            out[start - LENGTH_BYTES + at] = (len >> (7 * at)) as u8 & 0x7f | more;
        }
        Ok(())
    }
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16).map(|digit| digit as u8);
    text.as_bytes()
        .chunks(2)
        .map(|pair| Some(digit(&pair[0])? << 4 | digit(pair.get(1)?)?))
        .collect()
}

/// The number of a name such as `SEVERITY_NUMBER_WARN2`.
fn severity_named(name: &str) -> Option<u64> {
    let name = name.strip_prefix("SEVERITY_NUMBER_")?;
    let level = name.trim_end_matches(['2', '3', '4']);
    let rank =
        ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"].iter().position(|&it| it == level);
    let step = name[level.len()..].parse::<u8>().unwrap_or(1);
    Some(rank.map_or(0, |rank| 4 * rank as u64 + u64::from(step)))
}
