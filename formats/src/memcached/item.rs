//! An item as a tuple, and the spaces that hold items.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use crate::config::{IndexDeclaration, SpaceDeclaration};
use crate::definition::{FieldDef, FieldType, IndexKind, KeyPart};
use crate::msgpack::{Pack, Reader, Token};
use crate::scalar::{self, NEVER};
use crate::{Result, refuse};

/// The rows of `_schema` that say how many spaces there are, and when a delayed flush is due.
pub const SPACES_SETTING: &str = "memcached_spaces";
pub const FLUSH_SETTING: &str = "memcached_flush_ms";
pub const SPACES_MAX: u32 = 1024;
/// A larger expiry time is a date, not a number of seconds from now.
const RELATIVE_SECONDS_MAX: i64 = 30 * 24 * 3600;
/// Some clients keep a CAS value in a double.
const CAS_BITS: u32 = 52;

pub fn space_name(number: u32) -> String {
    format!("memcached_{number}")
}

/// The number of the space that holds a key. Stored data depends on it, and it is what Lua's
/// `digest.crc32(key) % spaces` gives.
#[inline]
pub fn space_number(key: &[u8], spaces: u32) -> u32 {
    !crc32c::crc32c(key) % spaces
}

pub fn declaration(number: u32, evicts: bool) -> SpaceDeclaration {
    let format = vec![
        FieldDef::new("key", FieldType::String, false),
        FieldDef::new("value", FieldType::Scalar, false),
        FieldDef::new("flags", FieldType::Unsigned, true),
        FieldDef::new("expires", FieldType::Number, true),
        FieldDef::new("version", FieldType::Unsigned, true),
    ];
    let parts = vec![KeyPart { field: 0, kind: FieldType::String, nullable: false }];
    let primary =
        IndexDeclaration { name: "primary".into(), kind: IndexKind::Hash, unique: true, parts };
    SpaceDeclaration {
        name: space_name(number),
        id: None,
        core: None,
        temporary: false,
        expires: Some(3),
        evicts,
        format: Some(format),
        indexes: vec![primary],
        auto_increment: false,
    }
}

/// When a client's expiry time falls, in milliseconds since 1970.
#[inline]
pub fn deadline_ms(exptime: i64, now_ms: u64) -> u64 {
    match exptime {
        0 => NEVER,
        ..0 => 1000,
        1..=RELATIVE_SECONDS_MAX => now_ms + exptime as u64 * 1000,
        _ => (exptime as u64).saturating_mul(1000),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item<'a> {
    pub value: &'a [u8],
    pub flags: u32,
    pub deadline_ms: u64,
    /// Tells two writes of the same value apart.
    pub version: u32,
}

impl<'a> Item<'a> {
    /// Programs may leave out all but the key and the value. If that is an integer, it is spelt
    /// into `digits`.
    #[inline(always)]
    pub fn decode(tuple: &'a [u8], digits: &'a mut itoa::Buffer) -> Result<Self> {
        let mut reader = Reader::new(tuple);
        let fields = reader.array()?;
        reader.token()?;
        let value = match reader.token()? {
            Token::Str(bytes) | Token::Bin(bytes) => bytes,
            Token::Uint(number) => digits.format(number).as_bytes(),
            Token::Negative(number) => digits.format(number).as_bytes(),
            _ => refuse!(FIELD_TYPE, "the stored value is neither a string nor an integer"),
        };
        let low_half = |token| if let Token::Uint(number) = token { number as u32 } else { 0 };
        let flags = if fields > 2 { low_half(reader.token()?) } else { 0 };
        let deadline_ms = if fields > 3 { scalar::deadline_ms(reader.token()?) } else { NEVER };
        let version = if fields > 4 { low_half(reader.token()?) } else { 0 };
        Ok(Self { value, flags, deadline_ms, version })
    }

    #[inline(always)]
    pub fn encode(&self, key: &[u8], out: &mut Vec<u8>) {
        out.reserve(key.len() + self.value.len() + 32);
        out.pack_raw(&[0x95]).pack_str(key);
        // Clients in other languages decode a string as UTF-8.
        if self.value.is_ascii() || str::from_utf8(self.value).is_ok() {
            out.pack_str(self.value);
        } else {
            rmp::encode::write_bin(out, self.value).expect("writing to a Vec cannot fail");
        }
        out.pack_uint(self.flags.into());
        match self.deadline_ms {
            NEVER => out.pack_raw(&[0]),
            ms => out.pack_raw(&[0xcb]).pack_raw(&(ms as f64 / 1000.0).to_be_bytes()),
        };
        // At one size, so that a new version fits where the old one was.
        out.pack_raw(&[0xce]).pack_raw(&self.version.to_be_bytes());
    }

    /// It covers the value, so it also changes when a program writes one and leaves the version.
    #[inline(always)]
    pub fn cas(&self) -> u64 {
        let seed = u64::from(self.version) << 32 | u64::from(self.flags);
        let hash = FixedState::default().hash_one((seed, self.value));
        (hash % (1 << CAS_BITS)).max(1)
    }

    /// The value as a counter: decimal digits, which spaces may surround.
    pub fn counter(&self) -> Option<u64> {
        let word = self.value.trim_ascii_start().split(u8::is_ascii_whitespace).next()?;
        str::from_utf8(word).ok()?.parse().ok()
    }
}
