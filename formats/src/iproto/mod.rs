//! Tarantool's binary protocol, for both ends of a connection.

pub mod greeting;
pub mod replication;
pub mod reply;
pub mod request;
pub mod sql;

use crate::msgpack::{Malformed, Reader};

/// Request types.
pub mod kind {
    pub const SELECT: u64 = 1;
    pub const INSERT: u64 = 2;
    pub const REPLACE: u64 = 3;
    pub const UPDATE: u64 = 4;
    pub const DELETE: u64 = 5;
    pub const CALL_16: u64 = 6;
    pub const AUTH: u64 = 7;
    pub const EVAL: u64 = 8;
    pub const UPSERT: u64 = 9;
    pub const CALL: u64 = 10;
    pub const EXECUTE: u64 = 11;
    pub const NOP: u64 = 12;
    pub const PREPARE: u64 = 13;
    pub const BEGIN: u64 = 14;
    pub const COMMIT: u64 = 15;
    pub const ROLLBACK: u64 = 16;
    pub const PING: u64 = 64;
    pub const ID: u64 = 73;
    pub const WATCH: u64 = 74;
    pub const UNWATCH: u64 = 75;
    pub const EVENT: u64 = 76;
    pub const PUSH: u64 = 128;
    /// Our own: after the reply, the connection is a link between members of a replica set.
    pub const LINK: u64 = 0x5248;
    /// Set in the type of a reply that reports an error; the low bits are its code.
    pub const ERROR: u64 = 0x8000;
}

/// Keys of the header and body maps.
pub mod key {
    pub const KIND: u64 = 0x00;
    pub const SYNC: u64 = 0x01;
    pub const SCHEMA_VERSION: u64 = 0x05;
    pub const STREAM: u64 = 0x0a;
    pub const SPACE: u64 = 0x10;
    pub const INDEX: u64 = 0x11;
    pub const LIMIT: u64 = 0x12;
    pub const OFFSET: u64 = 0x13;
    pub const ITERATOR: u64 = 0x14;
    pub const INDEX_BASE: u64 = 0x15;
    pub const FETCH_POSITION: u64 = 0x1f;
    pub const KEY: u64 = 0x20;
    pub const TUPLE: u64 = 0x21;
    pub const FUNCTION: u64 = 0x22;
    pub const USER: u64 = 0x23;
    pub const EXPRESSION: u64 = 0x27;
    pub const OPS: u64 = 0x28;
    pub const AFTER_POSITION: u64 = 0x2e;
    pub const AFTER_TUPLE: u64 = 0x2f;
    pub const DATA: u64 = 0x30;
    pub const ERROR_TEXT: u64 = 0x31;
    pub const POSITION: u64 = 0x35;
    pub const ERROR_STACK: u64 = 0x52;
    pub const VERSION: u64 = 0x54;
    pub const FEATURES: u64 = 0x55;
    pub const TIMEOUT: u64 = 0x56;
    pub const EVENT_KEY: u64 = 0x57;
    pub const EVENT_DATA: u64 = 0x58;
    pub const ISOLATION: u64 = 0x59;
    pub const AUTH_TYPE: u64 = 0x5b;
}

/// The length prefix of a frame: its own size, and the size of the header and body after it.
/// `None` asks for more bytes.
#[inline(always)]
pub fn frame_prefix(input: &[u8]) -> Result<Option<(usize, u64)>, Malformed> {
    let mut reader = Reader::new(input);
    match reader.uint() {
        Ok(len) => Ok(Some((input.len() - reader.rest().len(), len))),
        Err(Malformed::Truncated)
            if input.first().is_none_or(|marker| (0xcc..=0xd3).contains(marker)) =>
        {
            Ok(None)
        }
        Err(_) => Err(Malformed::WrongType),
    }
}

/// Splits the first whole frame off `input`: its header and body, then the remaining input.
/// `None` asks for more bytes.
#[inline(always)]
pub fn split_frame(input: &[u8]) -> Result<Option<(&[u8], &[u8])>, Malformed> {
    Ok(frame_prefix(input)?
        .and_then(|(prefix, len)| input[prefix..].split_at_checked(len as usize)))
}

/// The header of a request or a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub kind: u64,
    pub sync: u64,
    pub schema_version: u64,
    pub stream: u64,
}

impl Header {
    /// Returns the header and the body that follows it.
    #[inline(always)]
    pub fn decode(frame: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut reader = Reader::new(frame);
        let mut header = Self::default();
        for _ in 0..reader.map()? {
            match reader.uint()? {
                key::KIND => header.kind = reader.uint()?,
                key::SYNC => header.sync = reader.uint()?,
                key::SCHEMA_VERSION => header.schema_version = reader.uint()?,
                key::STREAM => header.stream = reader.uint()?,
                _ => reader.skip(1)?,
            }
        }
        Ok((header, reader.rest()))
    }
}
