//! Request bodies.

use std::time::Duration;

use super::{key, kind};
use crate::definition::iterator;
use crate::msgpack::{Malformed, Pack, Reader, Token};
use crate::{Code, Error, Result};

/// The body of a request to a space. Arrays stay MessagePack, checked to be well formed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpaceRequest<'a> {
    pub space: u32,
    pub index: u32,
    pub limit: u32,
    pub offset: u32,
    pub iterator: u32,
    pub index_base: u32,
    pub fetch_position: bool,
    pub key: &'a [u8],
    pub tuple: &'a [u8],
    /// The operations of an update or an upsert.
    pub ops: &'a [u8],
    /// Where a page starts; empty for the first page.
    pub after_position: &'a [u8],
    pub after_tuple: &'a [u8],
}

impl<'a> SpaceRequest<'a> {
    #[inline(always)]
    pub fn decode(request_kind: u64, body: &'a [u8]) -> Result<Self> {
        let mut request = Self::default();
        request.fill(request_kind, body).map(|()| request)
    }

    /// Decodes into a request that has only default values.
    #[inline(always)]
    pub fn fill(&mut self, request_kind: u64, body: &'a [u8]) -> Result<()> {
        let present = self.read_fields(body)?;
        let required = 1 << key::SPACE
            | match request_kind {
                kind::SELECT => 1 << key::LIMIT | 1 << key::KEY,
                kind::UPDATE => 1 << key::KEY | 1 << key::TUPLE,
                kind::DELETE => 1 << key::KEY,
                kind::UPSERT => 1 << key::TUPLE | 1 << key::OPS,
                _ => 1 << key::TUPLE,
            };
        if required & !present != 0 {
            return Err(missing_field((required & !present).trailing_zeros().into()));
        }
        if request_kind == kind::UPDATE {
            self.ops = std::mem::take(&mut self.tuple);
        }
        Ok(())
    }

    /// Whether this select asks for no more than the first tuples equal to its key.
    #[inline]
    pub fn is_get(&self) -> bool {
        let paged =
            self.fetch_position || !self.after_position.is_empty() || !self.after_tuple.is_empty();
        self.iterator == iterator::EQ && self.offset == 0 && self.limit > 0 && !paged
    }

    /// Returns a bit for each key that was present.
    #[inline(always)]
    fn read_fields(&mut self, body: &'a [u8]) -> Result<u64, Malformed> {
        if body.is_empty() {
            return Ok(0);
        }
        let mut reader = Reader::new(body);
        let mut present = 0;
        for _ in 0..reader.map()? {
            let field = reader.uint()?;
            match field {
                // A request is routed by the first, so a second would reach a space past its checks.
                key::SPACE if present & 1 << key::SPACE != 0 => return Err(Malformed::WrongType),
                key::SPACE => self.space = saturated(&mut reader)?,
                key::INDEX => self.index = saturated(&mut reader)?,
                key::LIMIT => self.limit = saturated(&mut reader)?,
                key::OFFSET => self.offset = saturated(&mut reader)?,
                key::ITERATOR => self.iterator = saturated(&mut reader)?,
                key::INDEX_BASE => self.index_base = saturated(&mut reader)?,
                key::KEY => self.key = array(&mut reader)?,
                key::TUPLE => self.tuple = array(&mut reader)?,
                key::OPS => self.ops = array(&mut reader)?,
                key::AFTER_TUPLE => self.after_tuple = array(&mut reader)?,
                key::AFTER_POSITION => self.after_position = reader.str()?,
                key::FETCH_POSITION => match reader.token()? {
                    Token::Bool(fetch) => self.fetch_position = fetch,
                    _ => return Err(Malformed::WrongType),
                },
                _ => {
                    reader.skip(1)?;
                    continue;
                }
            }
            present |= 1 << field;
        }
        if reader.rest().is_empty() { Ok(present) } else { Err(Malformed::WrongType) }
    }

    /// Appends the whole frame.
    pub fn encode(&self, request_kind: u64, sync: u64, out: &mut Vec<u8>) {
        let select = request_kind == kind::SELECT;
        let ops_key = if request_kind == kind::UPDATE { key::TUPLE } else { key::OPS };
        encode(request_kind, sync, out, |out| {
            let (head, mut pairs) = (out.len(), 0);
            out.push(0x80);
            let mut field = |out: &mut Vec<u8>, field: u64| {
                pairs += 1;
                out.push(field as u8);
            };
            for (name, value, required) in [
                (key::SPACE, self.space, true),
                (key::INDEX, self.index, false),
                (key::LIMIT, self.limit, select),
                (key::OFFSET, self.offset, false),
                (key::ITERATOR, self.iterator, false),
                (key::INDEX_BASE, self.index_base, false),
            ] {
                if required || value != 0 {
                    field(out, name);
                    out.pack_uint(value.into());
                }
            }
            for (name, array) in [
                (key::KEY, self.key),
                (key::TUPLE, self.tuple),
                (ops_key, self.ops),
                (key::AFTER_TUPLE, self.after_tuple),
            ] {
                if !array.is_empty() {
                    field(out, name);
                    out.pack_raw(array);
                }
            }
            if !self.after_position.is_empty() {
                field(out, key::AFTER_POSITION);
                out.pack_str(self.after_position);
            }
            if self.fetch_position {
                field(out, key::FETCH_POSITION);
                out.push(0xc3);
            }
            out[head] |= pairs;
        });
    }
}

#[inline(always)]
fn saturated(reader: &mut Reader<'_>) -> Result<u32, Malformed> {
    Ok(reader.uint()?.try_into().unwrap_or(u32::MAX))
}

#[inline(always)]
fn array<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Malformed> {
    let start = reader.rest();
    // Most keys are one integer.
    if let [0x91, 0..=0x7f | 0xcc..=0xcf, ..] = start {
        reader.take(1)?;
        reader.uint()?;
        return Ok(&start[..start.len() - reader.rest().len()]);
    }
    reader.clone().array()?;
    reader.value()
}

/// Finds the space that a body names without reading further, which is all that routing needs.
#[inline(always)]
pub fn space_of(body: &[u8]) -> Option<u32> {
    let mut reader = Reader::new(body);
    for _ in 0..reader.map().ok()? {
        if reader.uint().ok()? == key::SPACE {
            return saturated(&mut reader).ok();
        }
        reader.skip(1).ok()?;
    }
    None
}

/// The body of a request that names something and passes it an array: a call or a login.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamedRequest<'a> {
    pub name: &'a [u8],
    pub arguments: &'a [u8],
}

impl<'a> NamedRequest<'a> {
    pub fn decode(name_key: u64, body: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(body);
        let (mut name, mut arguments) = (None, &[0x90][..]);
        for _ in 0..if body.is_empty() { 0 } else { reader.map()? } {
            match reader.uint()? {
                key::TUPLE => arguments = array(&mut reader)?,
                field if field == name_key => name = Some(reader.str()?),
                _ => reader.skip(1)?,
            }
        }
        Ok(Self { name: name.ok_or_else(|| missing_field(name_key))?, arguments })
    }

    pub fn encode_body(&self, name_key: u64, out: &mut Vec<u8>) {
        out.pack_map(2)
            .pack_uint(name_key)
            .pack_str(self.name)
            .pack_uint(key::TUPLE)
            .pack_raw(self.arguments);
    }
}

/// The value of one key of a body.
pub fn body_field(body: &[u8], wanted: u64) -> Result<Option<&[u8]>> {
    let (mut reader, mut found) = (Reader::new(body), None);
    for _ in 0..if body.is_empty() { 0 } else { reader.map()? } {
        let (field, value) = (reader.uint()?, reader.value()?);
        found = (field == wanted).then_some(value).or(found);
    }
    Ok(found)
}

/// The timeout in the body of a BEGIN. Its isolation level is not read: every one is met.
pub fn begin_timeout(body: &[u8]) -> Result<Option<Duration>> {
    let (mut reader, mut timeout) = (Reader::new(body), None);
    for _ in 0..if body.is_empty() { 0 } else { reader.map()? } {
        let (field, value) = (reader.uint()?, reader.value()?);
        if field == key::TIMEOUT {
            let seconds = crate::msgpack::decode(value)?.as_f64().filter(|seconds| *seconds >= 0.0);
            let seconds = seconds.ok_or_else(|| {
                Code::ILLEGAL_PARAMS.because("Illegal parameters, timeout must be a number above 0")
            })?;
            timeout = (seconds > 0.0)
                .then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
        }
    }
    Ok(timeout)
}

#[cold]
fn missing_field(field: u64) -> Error {
    let name = match field {
        key::SPACE => "space id",
        key::LIMIT => "limit",
        key::KEY => "key",
        key::TUPLE => "tuple",
        key::OPS => "operations",
        key::USER => "user name",
        key::FUNCTION => "function name",
        _ => "expression",
    };
    Code::MISSING_REQUEST_FIELD.because(format!("Missing mandatory field '{name}' in request"))
}

/// Appends a frame whose body `write_body` appends.
#[inline]
pub fn encode(
    request_kind: u64,
    sync: u64,
    out: &mut Vec<u8>,
    write_body: impl FnOnce(&mut Vec<u8>),
) {
    encode_in_stream(request_kind, sync, 0, out, write_body);
}

/// Like [`encode`]. Stream 0 is no stream.
#[inline]
pub fn encode_in_stream(
    request_kind: u64,
    sync: u64,
    stream: u64,
    out: &mut Vec<u8>,
    write_body: impl FnOnce(&mut Vec<u8>),
) {
    let (start, map) = (out.len(), 0x82 + u8::from(stream != 0));
    out.pack_raw(&[0xce, 0, 0, 0, 0, map, key::KIND as u8]).pack_uint(request_kind);
    out.pack_uint(key::SYNC).pack_uint(sync);
    if stream != 0 {
        out.pack_uint(key::STREAM).pack_uint(stream);
    }
    write_body(out);
    let len = (out.len() - start - 5) as u32;
    out[start + 1..start + 5].copy_from_slice(&len.to_be_bytes());
}
