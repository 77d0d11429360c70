//! The system spaces, their rows, and requests made from values.

use roundhouse_formats::iproto::request::{self, NamedRequest, SpaceRequest};
use roundhouse_formats::iproto::{key, kind};
use roundhouse_formats::msgpack::{Value, encode};
use roundhouse_formats::tuple;
use roundhouse_io::client::Client;

pub const SPACES: u32 = 280;
pub const SEQUENCES: u32 = 284;
pub const INDEXES: u32 = 288;
pub const TRUNCATIONS: u32 = 330;
pub const SPACE_SEQUENCES: u32 = 340;
pub const FIRST_USER_SPACE: u32 = 512;
pub const ADMIN: u32 = 1;

/// A request that owns its parts. Those that are nil are left out.
#[derive(Clone, Debug)]
pub struct Request {
    pub kind: u64,
    pub space: u32,
    pub index: u32,
    pub iterator: u32,
    pub limit: u32,
    pub key: Value,
    pub tuple: Value,
    pub ops: Value,
}

impl Request {
    fn new(kind: u64, space: u32, key: Value, tuple: Value, ops: Value) -> Self {
        Self { kind, space, index: 0, iterator: 0, limit: 0, key, tuple, ops }
    }

    pub fn select(space: u32, index: u32, key: Value) -> Self {
        Self {
            index,
            limit: u32::MAX,
            ..Self::new(kind::SELECT, space, key, Value::Nil, Value::Nil)
        }
    }

    pub fn scan(space: u32, index: u32) -> Self {
        Self { iterator: 2, ..Self::select(space, index, tuple![]) }
    }

    pub fn insert(space: u32, tuple: Value) -> Self {
        Self::new(kind::INSERT, space, Value::Nil, tuple, Value::Nil)
    }

    pub fn replace(space: u32, tuple: Value) -> Self {
        Self { kind: kind::REPLACE, ..Self::insert(space, tuple) }
    }

    pub fn update(space: u32, key: Value, ops: Value) -> Self {
        Self::new(kind::UPDATE, space, key, Value::Nil, ops)
    }

    pub fn upsert(space: u32, tuple: Value, ops: Value) -> Self {
        Self::new(kind::UPSERT, space, Value::Nil, tuple, ops)
    }

    pub fn delete(space: u32, key: Value) -> Self {
        Self::new(kind::DELETE, space, key, Value::Nil, Value::Nil)
    }

    pub fn truncate(space: u32) -> Self {
        Self::upsert(TRUNCATIONS, tuple![space, 1], tuple![tuple!["+", 1, 1]])
    }

    pub fn create_space(space: u32, name: &str) -> Self {
        let flags = Value::Map(Vec::new());
        Self::insert(SPACES, tuple![space, ADMIN, name, "memtx", 0, flags, tuple![]])
    }

    /// An index on the unsigned field that has the same number as the index.
    pub fn create_index(space: u32, index: u32, kind: &str, unique: bool) -> Self {
        let options = Value::Map(vec![("unique".into(), unique.into())]);
        let (name, parts) = (format!("index{index}"), tuple![tuple![index, "unsigned"]]);
        Self::insert(INDEXES, tuple![space, index, name, kind, options, parts])
    }

    pub fn frame(&self, sync: u64) -> Vec<u8> {
        let [key, tuple, ops] = &[&self.key, &self.tuple, &self.ops]
            .map(|part| if part.is_nil() { Vec::new() } else { encode(part) });
        let Self { space, index, iterator, limit, .. } = *self;
        let mut frame = Vec::new();
        SpaceRequest { space, index, iterator, limit, key, tuple, ops, ..Default::default() }
            .encode(self.kind, sync, &mut frame);
        frame
    }
}

/// Makes a space whose primary index, of `kind`, is on its first field.
pub fn create_space(client: &mut Client, space: u32, kind: &str) {
    client.exchange(&Request::create_space(space, &format!("space{space}")).frame(0)).unwrap();
    client.exchange(&Request::create_index(space, 0, kind, true).frame(0)).unwrap();
}

/// The frame of a call.
pub fn call(function: &str, arguments: &Value, sync: u64) -> Vec<u8> {
    let body = NamedRequest { name: function.as_bytes(), arguments: &encode(arguments) };
    let mut frame = Vec::new();
    request::encode(kind::CALL, sync, &mut frame, |out| body.encode_body(key::FUNCTION, out));
    frame
}
