//! The bodies of EXECUTE and PREPARE, and the keys of their replies.

use crate::msgpack::{Malformed, Reader};
use crate::{Result, refuse};

pub const METADATA: u64 = 0x32;
pub const BIND_METADATA: u64 = 0x33;
pub const BIND_COUNT: u64 = 0x34;
pub const TEXT: u64 = 0x40;
pub const BINDS: u64 = 0x41;
pub const INFO: u64 = 0x42;
pub const STATEMENT_ID: u64 = 0x43;

/// Keys of an entry of [`METADATA`] or [`BIND_METADATA`].
pub const FIELD_NAME: u64 = 0;
pub const FIELD_TYPE: u64 = 1;

/// Keys of [`INFO`].
pub const ROW_COUNT: u64 = 0;
pub const AUTOINCREMENT_IDS: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source<'a> {
    Text(&'a [u8]),
    Prepared(u32),
}

/// A PREPARE that names a prepared statement asks to forget it, and its reply has an empty body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SqlRequest<'a> {
    pub statement: Source<'a>,
    /// Well-formed MessagePack, and an empty array if the request has none.
    pub binds: &'a [u8],
}

impl<'a> SqlRequest<'a> {
    #[inline]
    pub fn decode(body: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(body);
        let (mut text, mut id, mut binds) = (None, None, &[0x90][..]);
        for _ in 0..if body.is_empty() { 0 } else { reader.map()? } {
            match reader.uint()? {
                TEXT => text = Some(reader.str()?),
                STATEMENT_ID => {
                    id = Some(reader.uint()?.try_into().map_err(|_| Malformed::WrongType)?);
                }
                BINDS => binds = reader.value()?,
                _ => reader.skip(1)?,
            }
        }
        let statement = match (text, id) {
            _ if !reader.rest().is_empty() => return Err(Malformed::WrongType.into()),
            (Some(text), None) => Source::Text(text),
            (None, Some(id)) => Source::Prepared(id),
            (None, None) => refuse!(MISSING_REQUEST_FIELD, "SQL needs a text or a statement id"),
            _ => refuse!(INVALID_MSGPACK, "SQL takes a text or a statement id, not both"),
        };
        Ok(Self { statement, binds })
    }
}
