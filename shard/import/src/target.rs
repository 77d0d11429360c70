//! Pipelined writes to the Roundhouse.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};
use roundhouse_formats::definition::iterator;
use roundhouse_formats::iproto::request::{self, SpaceRequest};
use roundhouse_formats::iproto::{key, kind};
use roundhouse_formats::msgpack::{Pack, Value, encode};
use roundhouse_formats::tuple;
use roundhouse_io::client::{Client, ClientError};
use roundhouse_spaces::schema::Schema;

use crate::filter::COPIED_SPACES;

const CHUNK_BYTES: usize = 16 << 10;
// We read no replies while we send, so all that is unanswered must fit what the server takes in
// regardless. It stops at 1 MiB of unsent replies, which inserts within this window cannot reach.
const LOAD_WINDOW_BYTES: usize = 256 << 10;
// The reply to an update can have any size, and the server then buffers this much input.
const CHANGE_WINDOW_BYTES: usize = 64 << 10;
const STREAM: u64 = 1;
const TRANSACTION_SECONDS_MAX: u64 = 3600;
const LOST: &str = "the connection to the target failed";

pub struct Target {
    client: Client,
    chunk: Vec<u8>,
    chunk_requests: usize,
    /// The bytes and the number of requests of each chunk that is not answered yet.
    unanswered: VecDeque<(usize, usize)>,
    in_transaction: bool,
}

impl Target {
    pub fn new(client: Client) -> Self {
        let (chunk, unanswered) = Default::default();
        Self { client, chunk, chunk_requests: 0, unanswered, in_transaction: false }
    }

    pub fn system_rows(&mut self) -> Result<Vec<(u32, Value)>> {
        self.settle()?;
        let mut all = Vec::new();
        for space in COPIED_SPACES {
            let (key, iterator) = (&encode(&tuple![]), iterator::ALL);
            let select =
                SpaceRequest { space, key, iterator, limit: u32::MAX, ..Default::default() };
            let rows = self.client.request(kind::SELECT, &select);
            let rows = rows.context("cannot read the target's schema")?;
            all.extend(rows.into_iter().map(|row| (space, row)));
        }
        Ok(all)
    }

    /// Writes to a system space, after all that came before. The inner error is a refusal.
    pub fn change_schema(
        &mut self,
        request_kind: u64,
        request: &SpaceRequest<'_>,
    ) -> Result<roundhouse_formats::Result<()>> {
        self.commit()?;
        match self.client.request(request_kind, request) {
            Err(ClientError::Refused(error)) => Ok(Err(error)),
            other => other.map(|_| Ok(())).context(LOST),
        }
    }

    /// Queues an insert that commits by itself.
    pub fn load(&mut self, space: u32, body: &[u8]) -> Result<()> {
        self.queue(kind::INSERT, space, body)
    }

    /// Queues a write as part of the transaction that the next `commit` ends.
    pub fn change(&mut self, request_kind: u64, space: u32, body: &[u8]) -> Result<()> {
        if !std::mem::replace(&mut self.in_transaction, true) {
            let mut timeout = Vec::new();
            timeout.pack_map(1).pack_uint(key::TIMEOUT).pack_uint(TRANSACTION_SECONDS_MAX);
            self.queue(kind::BEGIN, 0, &timeout)?;
        }
        self.queue(request_kind, space, body)
    }

    /// Returns once every write is durable.
    pub fn commit(&mut self) -> Result<()> {
        // A refused write undoes only itself, so the commit must not be sent behind it.
        self.settle()?;
        if self.in_transaction {
            self.queue(kind::COMMIT, 0, &[])?;
            self.settle()?;
            self.in_transaction = false;
        }
        Ok(())
    }

    fn queue(&mut self, request_kind: u64, space: u32, body: &[u8]) -> Result<()> {
        let stream = if self.in_transaction { STREAM } else { 0 };
        if self.chunk.len() + body.len() > CHUNK_BYTES {
            self.send_chunk()?;
        }
        // The sync names the space, for the message about a refusal.
        request::encode_in_stream(request_kind, space.into(), stream, &mut self.chunk, |out| {
            out.extend_from_slice(body)
        });
        self.chunk_requests += 1;
        Ok(())
    }

    fn send_chunk(&mut self) -> Result<()> {
        let window = if self.in_transaction { CHANGE_WINDOW_BYTES } else { LOAD_WINDOW_BYTES };
        if !self.chunk.is_empty() {
            self.receive_down_to(window.saturating_sub(self.chunk.len()))?;
            self.client.send(&self.chunk).context(LOST)?;
            self.unanswered.push_back((self.chunk.len(), std::mem::take(&mut self.chunk_requests)));
            self.chunk.clear();
        }
        Ok(())
    }

    fn settle(&mut self) -> Result<()> {
        self.send_chunk()?;
        self.receive_down_to(0)
    }

    fn receive_down_to(&mut self, bytes_max: usize) -> Result<()> {
        while self.unanswered.iter().map(|(bytes, _)| bytes).sum::<usize>() > bytes_max {
            for _ in 0..self.unanswered.pop_front().map_or(0, |(_, requests)| requests) {
                let reply = self.client.receive().context(LOST)?;
                match (reply.error(), reply.header.sync) {
                    (None, _) => {}
                    (Some(error), 0) => bail!("the target refused a request: {error}"),
                    (Some(error), space) => {
                        bail!("the target refused a write to space {space}: {error}")
                    }
                }
            }
        }
        Ok(())
    }
}

pub fn schema_of(rows: &[(u32, Value)]) -> Result<Schema> {
    let rows: Vec<_> = rows.iter().map(|(space, row)| (*space, encode(row))).collect();
    Schema::from_rows(rows.iter().map(|(space, row)| (*space, &row[..])))
        .context("the target's schema is not a Roundhouse's")
}
