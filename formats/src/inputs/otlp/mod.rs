//! OTLP logs. Each record becomes one JSON object, in the category that its service names.

mod json;
mod protobuf;

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

pub use json::to_protobuf;
use protobuf::{Fields, Value};

use super::{Rejection, Sink, malformed, put_json_string};

const DEFAULT_CATEGORY: &[u8] = b"otlp";
const DEPTH_MAX: usize = 64;

/// Reads an `ExportLogsServiceRequest`.
pub fn decode(body: &[u8], mut sink: impl Sink) -> Result<(), Rejection> {
    let (mut request, mut shared, mut message) = (Fields(body), Vec::new(), Vec::new());
    let mut clock = Clock::default();
    while let Some(resource_logs) = request.next_bytes(1)? {
        let resource = Fields(resource_logs).next_bytes(1)?.unwrap_or_default();
        let category = service_name(resource)?.unwrap_or(DEFAULT_CATEGORY);
        shared.clear();
        put_attributes(&mut shared, br#""resource":"#, resource, 1)?;
        put_text(&mut shared, br#""resource_schema_url":"#, Fields(resource_logs).next_bytes(3)?);
        let (mut scopes, resource_bytes) = (Fields(resource_logs), shared.len());
        while let Some(scope_logs) = scopes.next_bytes(2)? {
            shared.truncate(resource_bytes);
            put_scope(&mut shared, scope_logs)?;
            let mut records = Fields(scope_logs);
            while let Some(record) = records.next_bytes(2)? {
                message.clear();
                message.push(b'{');
                put_record(&mut message, record, &mut clock)?;
                message.extend_from_slice(&shared);
                close(&mut message, b'}');
                sink(category, &message)?;
            }
        }
    }
    Ok(())
}

/// A `google.rpc.Status`, the body of a failure.
pub fn encode_status(cause: &str) -> Vec<u8> {
    let mut status = Vec::new();
    protobuf::put_bytes(&mut status, 2, cause.as_bytes());
    status
}

fn service_name(resource: &[u8]) -> Result<Option<&[u8]>, Rejection> {
    let mut attributes = Fields(resource);
    while let Some(pair) = attributes.next_bytes(1)? {
        if Fields(pair).next_bytes(1)? == Some(b"service.name") {
            let value = Fields(pair).next_bytes(2)?.unwrap_or_default();
            return Ok(Fields(value).next_bytes(1)?.filter(|name| !name.is_empty()));
        }
    }
    Ok(None)
}

/// Every member is written with a comma after it, which this replaces.
#[inline]
fn close(out: &mut Vec<u8>, bracket: u8) {
    out.pop_if(|last| *last == b',');
    out.push(bracket);
}

fn put_scope(out: &mut Vec<u8>, scope_logs: &[u8]) -> Result<(), Rejection> {
    let scope = Fields(scope_logs).next_bytes(1)?.unwrap_or_default();
    put_text(out, br#""scope":"#, Fields(scope).next_bytes(1)?);
    put_text(out, br#""scope_version":"#, Fields(scope).next_bytes(2)?);
    put_text(out, br#""scope_schema_url":"#, Fields(scope_logs).next_bytes(3)?);
    put_attributes(out, br#""scope_attributes":"#, scope, 3)
}

#[inline]
fn put_record(out: &mut Vec<u8>, record: &[u8], clock: &mut Clock) -> Result<(), Rejection> {
    let (mut numbers, mut bytes) = ([0; 13], [None; 13]);
    let (mut fields, mut attributes) = (Fields(record), None);
    while let (rest, Some((number, value))) = (fields.0, fields.next()?) {
        match (number as usize, value) {
            (13.., _) => {}
            (6, _) => _ = attributes.get_or_insert(rest),
            (at, Value::Varint(value) | Value::Fixed(value)) => numbers[at] = value,
            (at, Value::Bytes(value)) => bytes[at] = Some(value),
        }
    }
    clock.put(out, br#""time":"#, numbers[1]);
    clock.put(out, br#""observed_time":"#, numbers[11]);
    put_text(out, br#""severity":"#, bytes[3]);
    put_count(out, br#""severity_number":"#, numbers[2]);
    put_text(out, br#""event_name":"#, bytes[12]);
    if let Some(body) = bytes[5] {
        out.extend_from_slice(br#""body":"#);
        put_value(out, body, 0)?;
    }
    put_attributes(out, br#""attributes":"#, attributes.unwrap_or_default(), 6)?;
    put_count(out, br#""dropped_attributes_count":"#, numbers[7]);
    put_hex(out, br#""trace_id":"#, bytes[9]);
    put_hex(out, br#""span_id":"#, bytes[10]);
    put_count(out, br#""flags":"#, numbers[8]);
    Ok(())
}

#[inline]
fn put_text(out: &mut Vec<u8>, key: &[u8], text: Option<&[u8]>) {
    if let Some(text @ [_, ..]) = text {
        out.extend_from_slice(key);
        put_json_string(out, text);
        out.push(b',');
    }
}

#[inline]
fn put_count(out: &mut Vec<u8>, key: &[u8], count: u64) {
    if count > 0 {
        out.extend_from_slice(key);
        out.extend_from_slice(itoa::Buffer::new().format(count).as_bytes());
        out.push(b',');
    }
}

#[inline]
fn put_hex(out: &mut Vec<u8>, key: &[u8], bytes: Option<&[u8]>) {
    if let Some(bytes @ [_, ..]) = bytes {
        let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
        out.extend_from_slice(key);
        out.push(b'"');
        out.extend(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
        out.extend_from_slice(b"\",");
    }
}

/// The pairs in the fields of `message` that have this number, if there are any.
#[inline]
fn put_attributes(
    out: &mut Vec<u8>,
    key: &[u8],
    message: &[u8],
    number: u64,
) -> Result<(), Rejection> {
    if Fields(message).next_bytes(number)?.is_some() {
        out.extend_from_slice(key);
        put_pairs(out, message, number, 0)?;
        out.push(b',');
    }
    Ok(())
}

fn put_pairs(
    out: &mut Vec<u8>,
    message: &[u8],
    number: u64,
    depth: usize,
) -> Result<(), Rejection> {
    let mut pairs = Fields(message);
    out.push(b'{');
    while let Some(pair) = pairs.next_bytes(number)? {
        put_json_string(out, Fields(pair).next_bytes(1)?.unwrap_or_default());
        out.push(b':');
        put_value(out, Fields(pair).next_bytes(2)?.unwrap_or_default(), depth)?;
    }
    close(out, b'}');
    Ok(())
}

/// An `AnyValue`, and a comma.
fn put_value(out: &mut Vec<u8>, any: &[u8], depth: usize) -> Result<(), Rejection> {
    if depth > DEPTH_MAX {
        return Err(malformed(format_args!("a value is nested more than {DEPTH_MAX} deep")));
    }
    let (mut fields, mut chosen) = (Fields(any), None);
    while let Some(field) = fields.next()? {
        chosen = Some(field).filter(|(number, _)| *number <= 7).or(chosen);
    }
    match chosen {
        Some((1, Value::Bytes(text))) => put_json_string(out, text),
        Some((2, Value::Varint(flag))) => {
            out.extend_from_slice(if flag == 0 { b"false" } else { b"true" })
        }
        Some((3, Value::Varint(number))) => {
            out.extend_from_slice(itoa::Buffer::new().format(number as i64).as_bytes());
        }
        Some((4, Value::Fixed(bits))) => match f64::from_bits(bits) {
            number if number.is_finite() => drop(write!(out, "{number:?}")),
            f64::INFINITY => out.extend_from_slice(br#""Infinity""#),
            f64::NEG_INFINITY => out.extend_from_slice(br#""-Infinity""#),
            _ => out.extend_from_slice(br#""NaN""#),
        },
        Some((5, Value::Bytes(array))) => {
            let mut items = Fields(array);
            out.push(b'[');
            while let Some(item) = items.next_bytes(1)? {
                put_value(out, item, depth + 1)?;
            }
            close(out, b']');
        }
        Some((6, Value::Bytes(pairs))) => put_pairs(out, pairs, 1, depth + 1)?,
        Some((7, Value::Bytes(bytes))) => {
            put_json_string(out, BASE64_STANDARD.encode(bytes).as_bytes())
        }
        _ => out.extend_from_slice(b"null"),
    }
    out.push(b',');
    Ok(())
}

/// Writes times as RFC 3339. Most share their second with the one before.
#[derive(Default)]
struct Clock {
    second: Option<u64>,
    /// Up to the decimal point.
    text: Vec<u8>,
}

impl Clock {
    #[inline]
    fn put(&mut self, out: &mut Vec<u8>, key: &[u8], unix_ns: u64) {
        const SECOND: u64 = 1_000_000_000;
        if unix_ns == 0 {
            return;
        }
        if self.second.replace(unix_ns / SECOND) != self.second {
            let time = UNIX_EPOCH + Duration::from_secs(unix_ns / SECOND);
            self.text =
                format!("\"{}", humantime::format_rfc3339_seconds(time)).replace('Z', ".").into();
        }
        out.extend_from_slice(key);
        out.extend_from_slice(&self.text);
        // The leading 1 keeps the zeros.
        out.extend_from_slice(
            &itoa::Buffer::new().format(SECOND + unix_ns % SECOND).as_bytes()[1..],
        );
        out.extend_from_slice(b"Z\",");
    }
}
