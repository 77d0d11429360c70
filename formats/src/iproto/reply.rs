//! Replies. Some clients depend on Tarantool's fixed-width length, header and tuple count.

use super::{Header, key, kind};
use crate::error::Details;
use crate::msgpack::{Malformed, Pack, Reader};
use crate::{Code, Error, error_stack};

/// The length prefix and the header.
const HEAD_BYTES: usize = 28;
/// All that comes before the first tuple of a reply with data.
pub const DATA_HEAD_BYTES: usize = HEAD_BYTES + 7;

/// What a reply repeats of its request, and the schema that it was answered under.
#[derive(Clone, Copy, Debug)]
pub struct ReplyTo {
    pub sync: u64,
    pub schema_version: u32,
}

impl ReplyTo {
    #[inline(always)]
    fn head(self, code: u64, body_bytes: usize) -> [u8; HEAD_BYTES] {
        let mut head = *b"\xce....\x83\x00\xce....\x01\xcf........\x05\xce....";
        head[1..5].copy_from_slice(&((HEAD_BYTES - 5 + body_bytes) as u32).to_be_bytes());
        head[8..12].copy_from_slice(&(code as u32).to_be_bytes());
        head[14..22].copy_from_slice(&self.sync.to_be_bytes());
        head[24..].copy_from_slice(&self.schema_version.to_be_bytes());
        head
    }

    /// The start of a reply that `rest_bytes` follow: `count` values, then what
    /// [`pack_position`] appends if `with_position` is set.
    #[inline(always)]
    pub fn data_head(
        self,
        count: u32,
        rest_bytes: usize,
        with_position: bool,
    ) -> [u8; DATA_HEAD_BYTES] {
        let mut head = [0; DATA_HEAD_BYTES];
        head[..HEAD_BYTES]
            .copy_from_slice(&self.head(0, DATA_HEAD_BYTES - HEAD_BYTES + rest_bytes));
        head[HEAD_BYTES..][..3].copy_from_slice(&[
            0x81 + u8::from(with_position),
            key::DATA as u8,
            0xdd,
        ]);
        head[HEAD_BYTES + 3..].copy_from_slice(&count.to_be_bytes());
        head
    }

    /// A reply that holds one value, or none.
    #[inline(always)]
    pub fn data(self, value: Option<&[u8]>, out: &mut Vec<u8>) {
        let bytes = value.unwrap_or_default();
        out.pack_raw(&self.data_head(value.is_some().into(), bytes.len(), false)).pack_raw(bytes);
    }

    pub fn empty(self, out: &mut Vec<u8>) {
        self.with_body(0, &[0x80], out);
    }

    /// A value that comes ahead of a request's reply.
    pub fn push(self, value: &[u8], out: &mut Vec<u8>) {
        self.with_body(kind::PUSH, &[&[0x81, key::DATA as u8, 0x91], value].concat(), out);
    }

    /// The new value of a key that is watched.
    pub fn event(self, name: &[u8], value: Option<&[u8]>, out: &mut Vec<u8>) {
        let mut body = Vec::new();
        body.pack_map(1 + u32::from(value.is_some())).pack_uint(key::EVENT_KEY).pack_str(name);
        value.map(|value| body.pack_uint(key::EVENT_DATA).pack_raw(value));
        self.with_body(kind::EVENT, &body, out);
    }

    /// The answer to ID. The features are streams (0), transactions (1), the error extension (2),
    /// watchers (3) and pagination (4).
    pub fn features(self, out: &mut Vec<u8>) {
        let mut body = Vec::new();
        body.pack_map(3).pack_uint(key::VERSION).pack_uint(4);
        body.pack_uint(key::FEATURES).pack_array(5).pack_raw(&[0, 1, 2, 3, 4]);
        body.pack_uint(key::AUTH_TYPE).pack_str(super::greeting::AUTH_METHOD);
        self.with_body(0, &body, out);
    }

    #[cold]
    pub fn error(self, error: &Error, out: &mut Vec<u8>) {
        let code = u64::from(error.code().0);
        let mut body = Vec::new();
        body.pack_map(2).pack_uint(key::ERROR_TEXT).pack_str(error.message());
        error_stack::pack(error, body.pack_uint(key::ERROR_STACK));
        self.with_body(kind::ERROR | code, &body, out);
    }

    pub fn with_body(self, code: u64, body: &[u8], out: &mut Vec<u8>) {
        out.pack_raw(&self.head(code, body.len())).pack_raw(body);
    }
}

pub fn pack_position(position: &[u8], out: &mut Vec<u8>) {
    out.pack_uint(key::POSITION).pack_str(position);
}

/// A reply as a client reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reply<'a> {
    pub header: Header,
    /// A MessagePack array, or nothing.
    pub data: &'a [u8],
    pub position: &'a [u8],
    error_text: &'a [u8],
    error_stack: &'a [u8],
}

impl<'a> Reply<'a> {
    #[inline]
    pub fn decode(frame: &'a [u8]) -> Result<Self, Malformed> {
        let (header, body) = Header::decode(frame)?;
        let mut reply =
            Self { header, data: &[], position: &[], error_text: &[], error_stack: &[] };
        let mut reader = Reader::new(body);
        for _ in 0..if body.is_empty() { 0 } else { reader.map()? } {
            match reader.uint()? {
                key::DATA => {
                    // The deepest tuple stands one level deeper here than in a request.
                    let start = reader.rest();
                    reader = reader.skip_nested(1, crate::msgpack::DEPTH_MAX + 2)?;
                    reply.data = &start[..start.len() - reader.rest().len()];
                }
                key::POSITION => reply.position = reader.str()?,
                key::ERROR_TEXT => reply.error_text = reader.str()?,
                key::ERROR_STACK => reply.error_stack = reader.value()?,
                _ => reader.skip(1)?,
            }
        }
        Ok(reply)
    }

    #[inline]
    pub fn error(&self) -> Option<Error> {
        (self.header.kind & kind::ERROR != 0).then(|| {
            let stacked = error_stack::decode(self.error_stack).ok();
            Details {
                code: Code((self.header.kind & !kind::ERROR) as u32),
                message: String::from_utf8_lossy(self.error_text).into(),
                ..stacked.map(|error| error.details().clone()).unwrap_or_default()
            }
            .into()
        })
    }
}
