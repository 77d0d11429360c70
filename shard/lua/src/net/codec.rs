//! IPROTO for `net.box`: requests from tables of named fields, and replies to such tables.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, c_int};

use roundhouse_formats::definition::{FieldDef, FieldType};
use roundhouse_formats::iproto::reply::Reply;
use roundhouse_formats::iproto::{Header, frame_prefix, greeting, key, kind, request, sql};
use roundhouse_formats::msgpack::{Pack, Reader};

use crate::decode::{decode, push_uint};
use crate::encode::{encode, encode_tuple, with_buffer};
use crate::{Native, Options, Outcome, Stack, error, tuple};

/// The formats of remote spaces are numbered from here, clear of the local ones.
const FIRST_FORMAT: u32 = 0x7000_0000;

pub const NATIVES: &[(&CStr, Native)] = &[
    (c"encode", encode_request),
    (c"next_frame", next_frame),
    (c"decode", decode_reply),
    (c"scramble", |stack| {
        let salt = stack.bytes_argument(2)?.try_into().ok().and_then(greeting::salt);
        let salt = salt.ok_or("the greeting has no salt")?;
        stack.return_bytes(greeting::scramble(stack.bytes_argument(1)?, &salt))
    }),
];

const KINDS: &[(&CStr, u64)] = &[
    (c"select", kind::SELECT),
    (c"call", kind::CALL),
    (c"insert", kind::INSERT),
    (c"replace", kind::REPLACE),
    (c"update", kind::UPDATE),
    (c"delete", kind::DELETE),
    (c"upsert", kind::UPSERT),
    (c"eval", kind::EVAL),
    (c"execute", kind::EXECUTE),
    (c"prepare", kind::PREPARE),
    (c"begin", kind::BEGIN),
    (c"commit", kind::COMMIT),
    (c"rollback", kind::ROLLBACK),
    (c"call_16", kind::CALL_16),
    (c"auth", kind::AUTH),
    (c"ping", kind::PING),
    (c"id", kind::ID),
    (c"watch", kind::WATCH),
    (c"unwatch", kind::UNWATCH),
];

const FIELDS: &[(&CStr, u64)] = &[
    (c"space", key::SPACE),
    (c"index", key::INDEX),
    (c"key", key::KEY),
    (c"tuple", key::TUPLE),
    (c"data", key::DATA),
    (c"limit", key::LIMIT),
    (c"offset", key::OFFSET),
    (c"iterator", key::ITERATOR),
    (c"name", key::FUNCTION),
    (c"ops", key::OPS),
    (c"index_base", key::INDEX_BASE),
    (c"expression", key::EXPRESSION),
    (c"fetch_position", key::FETCH_POSITION),
    (c"after_position", key::AFTER_POSITION),
    (c"after_tuple", key::AFTER_TUPLE),
    (c"position", key::POSITION),
    (c"user", key::USER),
    (c"version", key::VERSION),
    (c"features", key::FEATURES),
    (c"timeout", key::TIMEOUT),
    (c"isolation", key::ISOLATION),
    (c"event_key", key::EVENT_KEY),
    (c"event_data", key::EVENT_DATA),
    (c"sql", sql::TEXT),
    (c"binds", sql::BINDS),
    (c"stmt_id", sql::STATEMENT_ID),
    (c"metadata", sql::METADATA),
    (c"params", sql::BIND_METADATA),
    (c"param_count", sql::BIND_COUNT),
    (c"info", sql::INFO),
];

fn number_of(names: &[(&CStr, u64)], stack: Stack, at: c_int) -> Outcome<u64> {
    let wanted = stack.bytes_argument(at)?;
    let found = names.iter().find(|(name, _)| name.to_bytes() == wanted);
    Ok(found.ok_or("IPROTO has no such name")?.1)
}

/// Takes a kind, fields, a sync and perhaps a stream.
fn encode_request(stack: Stack) -> Outcome {
    let (kind, sync) = (number_of(KINDS, stack, 1)?, stack.number_argument(3)? as u64);
    let stream = stack.number(4).unwrap_or(0.0) as u64;
    with_buffer(|out| {
        let mut outcome = Ok(());
        request::encode_in_stream(kind, sync, stream, out, |out| outcome = encode_body(stack, out));
        outcome.and_then(|()| stack.return_bytes(out))
    })
}

/// No request has more than the 15 fields that fit the first byte of a map.
fn encode_body(stack: Stack, out: &mut Vec<u8>) -> Outcome<()> {
    let head = out.len();
    out.pack_map(0);
    stack.push_nil();
    while stack.next(2) {
        let field = number_of(FIELDS, stack, -2)?;
        out[head] += 1;
        out.pack_uint(field);
        match field {
            key::KEY | key::TUPLE | key::OPS | key::AFTER_TUPLE => encode_tuple(stack, -1, out)?,
            _ => encode(stack, -1, &Options::DEFAULT, out)?,
        }
        stack.pop(1);
    }
    Ok(())
}

/// Takes a socket. If a whole frame has come, returns it with its kind, sync and schema version.
fn next_frame(stack: Stack) -> Outcome {
    let open = super::socket::open(stack)?;
    let mut input = open.input.borrow_mut();
    let Some((prefix, len)) = frame_prefix(input.rest())? else { return Ok(0) };
    if ((input.rest().len() - prefix) as u64) < len {
        return Ok(0);
    }
    let frame = input.take(prefix + len as usize);
    drop(input);
    let (header, _) = Header::decode(&frame[prefix..])?;
    stack.push_bytes(&frame[prefix..]);
    stack.push_bytes(match header.kind {
        kind::EVENT => "event",
        kind::PUSH => "push",
        _ => "reply",
    });
    push_uint(stack, header.sync);
    push_uint(stack, header.schema_version);
    Ok(4)
}

/// Takes a frame, and a format if its data are tuples. Returns its fields, or `nil` and its error.
fn decode_reply(stack: Stack) -> Outcome {
    let (frame, format) = (stack.bytes_argument(1)?, stack.number(2));
    let (header, body) = Header::decode(frame)?;
    if header.kind & kind::ERROR != 0
        && let Some(refusal) = Reply::decode(frame)?.error()
    {
        stack.push_nil();
        error::push(stack, &refusal);
        return Ok(2);
    }
    let mut reader = Reader::new(body);
    stack.push_table(0, 1);
    for _ in 0..if body.is_empty() { 0 } else { reader.map()? } {
        // Checking the value whole first bounds every count in it by its size.
        let (field, mut value) = (reader.uint()?, Reader::new(reader.value()?));
        let Some((name, _)) = FIELDS.iter().find(|(_, known)| *known == field) else { continue };
        match format {
            Some(format) if field == key::DATA => push_tuples(stack, value, format as u32)?,
            _ => decode(stack, &mut value, &Options::DEFAULT)?,
        }
        stack.set_field(-2, name);
    }
    Ok(1)
}

fn push_tuples(stack: Stack, mut array: Reader, format: u32) -> Outcome<()> {
    let count = array.array()?;
    stack.push_table(count as usize, 0);
    for number in 1..=count {
        array.clone().array()?;
        tuple::push(stack, array.value()?, format);
        stack.set_item(-2, number as c_int);
    }
    Ok(())
}

/// Takes a list of field names, and returns the number of a format that has them. Equal lists share
/// one, since tuples may outlive their connection.
pub fn format_of(stack: Stack) -> Outcome {
    thread_local!(static KNOWN: RefCell<HashMap<Vec<String>, u32>> = RefCell::default());
    let name = |number| {
        stack.get_item(1, number as c_int);
        let name = stack.text(-1).unwrap_or_default();
        stack.pop(1);
        name
    };
    let names: Vec<_> = (1..=stack.len(1)).map(name).collect();
    let field = |name: &String| FieldDef::new(name, FieldType::Any, true);
    let fields: Vec<_> = names.iter().map(field).collect();
    let format = KNOWN.with_borrow_mut(|known| {
        let next = FIRST_FORMAT + known.len() as u32;
        *known.entry(names).or_insert(next)
    });
    tuple::set_format(stack, format, &fields);
    stack.return_number(format)
}
