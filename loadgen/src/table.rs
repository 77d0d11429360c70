//! The spaces that a benchmark creates. It touches no others.

use std::ops::Range;

use anyhow::{Context, Result};
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_io::client::Client;

use crate::generator::{Lifetime, Operation};
use crate::options::{Protocol, name_of};
use crate::server::{Endpoint, Server};

const SPACE: u32 = 280;
const VSPACE: u32 = 281;
const INDEX: u32 = 288;
const VUSER: u32 = 305;
const BY_NAME: u32 = 2;
const FIRST_USER_SPACE: u32 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Index {
    Hash,
    Tree,
}

#[derive(Clone, Copy, Debug)]
pub struct TableSpec {
    pub index: Index,
    pub keys: u32,
    pub tuple_bytes: usize,
    /// Keys are dealt over this many spaces, one on each of the first shards.
    pub spaces: u32,
    /// These two are for caches.
    pub key_bytes: usize,
    pub lifetime: Lifetime,
}

#[derive(Debug)]
pub struct Table {
    pub spec: TableSpec,
    pub protocol: Protocol,
    pub spaces: Range<u32>,
    /// Where to drop the spaces in the end, on a server whose files outlast the benchmark.
    pub(crate) borrowed_from: Option<Endpoint>,
}

impl Table {
    /// Keys that a memcached has, or is to have.
    pub fn of_items(spec: TableSpec) -> Self {
        Self { spec, protocol: Protocol::Memcached, spaces: 0..0, borrowed_from: None }
    }

    /// A cache has one table, which this empties.
    pub fn empty(server: &Server, spec: TableSpec) -> Result<Self> {
        let protocol = server.protocol;
        if protocol.is_of_a_cache() {
            return server.flush().map(|()| Self {
                spec,
                protocol,
                spaces: 0..0,
                borrowed_from: None,
            });
        }
        let mut client = server.endpoint.connect()?;
        let owner = user_id(&mut client, &server.endpoint.user)?;
        let taken = client.select(VSPACE, 0, &tuple![])?;
        let taken = taken.iter().filter_map(|row| row[0].as_u64());
        let first = taken.fold(FIRST_USER_SPACE, |first, id| first.max(id as u32 + 1));
        let borrowed_from = server.is_external().then(|| server.endpoint.clone());
        let mut table = Self { spec, protocol, spaces: first..first, borrowed_from };
        for (core, id) in (first..first + spec.spaces).enumerate() {
            let name = format!("bench_{:08x}", fastrand::u32(..));
            let flags =
                Value::Map(server.is_own.then(|| option("core", core)).into_iter().collect());
            client
                .insert(SPACE, &tuple![id, owner, name, "memtx", 0, flags, tuple![]])
                .with_context(|| format!("cannot create a space on {}", server.name))?;
            table.spaces.end = id + 1;
            client.insert(INDEX, &index_row(id, 0, spec.index))?;
        }
        Ok(table)
    }

    pub fn filled(server: &Server, spec: TableSpec) -> Result<Self> {
        let table = Self::empty(server, spec)?;
        server.for_each_key(&table, Operation::Insert)?;
        Ok(table)
    }

    /// Builds a non-unique TREE over the stamps, which are in no order and change with each write.
    pub fn build_secondary_index(&self, client: &mut Client) -> Result<()> {
        for id in self.spaces.clone() {
            client.insert(INDEX, &index_row(id, 1, Index::Tree))?;
        }
        Ok(())
    }

    pub fn drop_index(&self, client: &mut Client, index: u32) -> Result<()> {
        for id in self.spaces.clone() {
            client.delete(INDEX, &tuple![id, index])?;
        }
        Ok(())
    }

    pub fn remove(&mut self, endpoint: &Endpoint) -> Result<()> {
        self.borrowed_from = None;
        let mut client = endpoint.connect_to_clean_up()?;
        self.drop_index(&mut client, 0)?;
        for id in self.spaces.clone() {
            client.delete(SPACE, &tuple![id])?;
        }
        Ok(())
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        if let Some(endpoint) = self.borrowed_from.take()
            && !self.spaces.is_empty()
            && let Err(error) = self.remove(&endpoint)
        {
            eprintln!("the space with id {} is left behind: {error:#}", self.spaces.start);
        }
    }
}

fn user_id(client: &mut Client, user: &str) -> Result<u64> {
    match user {
        "guest" => Ok(0),
        "admin" => Ok(1),
        _ => (client.select(VUSER, BY_NAME, &tuple![user])?.pop())
            .and_then(|row| row[0].as_u64())
            .with_context(|| format!("the server does not list the user {user}")),
    }
}

fn option(name: &str, value: impl Into<Value>) -> (Value, Value) {
    (name.into(), value.into())
}

/// Index `number` covers the field of that number. Only the primary one is unique.
fn index_row(space: u32, number: u32, kind: Index) -> Value {
    let options = Value::Map(vec![option("unique", number == 0)]);
    let parts = tuple![tuple![number, "unsigned"]];
    tuple![space, number, format!("by_field_{number}"), name_of(kind), options, parts]
}
