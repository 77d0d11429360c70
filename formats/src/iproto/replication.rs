//! What an anonymous replica and a Tarantool say to each other.

use std::collections::BTreeMap;
use std::fmt;

use super::{key, request};
use crate::msgpack::{self, Malformed, Pack, Reader};

/// A heartbeat, an acknowledgement, or an answer that holds a vclock.
pub const OK: u64 = 0;
/// Takes back transactions that waited for a quorum.
pub const SYNCHRONOUS_ROLLBACK: u64 = 41;
const SUBSCRIBE: u64 = 66;
const VOTE: u64 = 68;
const FETCH_SNAPSHOT: u64 = 69;

const REPLICA: u64 = 0x02;
const LSN: u64 = 0x03;
const TIMESTAMP: u64 = 0x04;
const SERVER_VERSION: u64 = 0x06;
const TRANSACTION: u64 = 0x08;
const FLAGS: u64 = 0x09;
const INSTANCE_UUID: u64 = 0x24;
const REPLICA_SET_UUID: u64 = 0x25;
const VCLOCK: u64 = 0x26;
const BALLOT: u64 = 0x29;
const ANONYMOUS: u64 = 0x50;
const BALLOT_VCLOCK: u64 = 0x02;
const COMMIT_FLAG: u64 = 1;
/// 2.6.0. A source sends a replica of this version no election messages.
const OWN_VERSION: u64 = 0x02_06_00;

/// For each member of a replica set, the number of its last change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Vclock(BTreeMap<u64, u64>);

impl Vclock {
    /// Member 0 counts changes to local spaces, which are never sent.
    pub fn advance(&mut self, replica: u64, lsn: u64) {
        if replica != 0 && lsn > self.get(replica) {
            self.0.insert(replica, lsn);
        }
    }

    fn get(&self, replica: u64) -> u64 {
        self.0.get(&replica).copied().unwrap_or(0)
    }

    /// How many of the changes in `other` this lacks.
    pub fn behind(&self, other: &Self) -> u64 {
        let lacking = other.0.iter().map(|(&replica, lsn)| lsn.saturating_sub(self.get(replica)));
        lacking.fold(0, u64::saturating_add)
    }

    fn decode(map: &[u8]) -> Result<Self, Malformed> {
        let (mut reader, mut vclock) = (Reader::new(map), Self::default());
        for _ in 0..reader.map()? {
            vclock.advance(reader.uint()?, reader.uint()?);
        }
        Ok(vclock)
    }

    fn pack_pair(&self, out: &mut Vec<u8>) {
        out.pack_uint(VCLOCK).pack_map(self.0.len() as u32);
        for (&replica, &lsn) in &self.0 {
            out.pack_uint(replica).pack_uint(lsn);
        }
    }
}

impl fmt::Display for Vclock {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_map().entries(&self.0).finish()
    }
}

/// A frame from the source. The body of a change is that of the request which makes it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Row<'a> {
    pub kind: u64,
    pub replica: u64,
    pub lsn: u64,
    /// Seconds since 1970, by the source's clock.
    pub time: f64,
    pub ends_transaction: bool,
    pub body: &'a [u8],
}

impl<'a> Row<'a> {
    pub fn decode(frame: &'a [u8]) -> Result<Self, Malformed> {
        let (mut reader, mut row) = (Reader::new(frame), Self::default());
        let (mut alone, mut flags) = (true, 0);
        for _ in 0..reader.map()? {
            match reader.uint()? {
                key::KIND => row.kind = reader.uint()?,
                REPLICA => row.replica = reader.uint()?,
                LSN => row.lsn = reader.uint()?,
                FLAGS => flags = reader.uint()?,
                TIMESTAMP => {
                    let time = msgpack::decode(reader.value()?)?;
                    row.time = time.as_f64().ok_or(Malformed::WrongType)?;
                }
                other => {
                    alone &= other != TRANSACTION;
                    reader.skip(1)?;
                }
            }
        }
        Ok(Self { ends_transaction: alone || flags & COMMIT_FLAG != 0, body: reader.rest(), ..row })
    }

    /// Of the frames around a snapshot, and of the answer to [`subscribe`].
    pub fn vclock(&self) -> Result<Vclock, Malformed> {
        Vclock::decode(field(self.body, VCLOCK)?)
    }

    /// Of the answer to [`subscribe`].
    pub fn replica_set(&self) -> Result<&'a [u8], Malformed> {
        Reader::new(field(self.body, REPLICA_SET_UUID)?).str()
    }

    /// Of the answer to [`vote`].
    pub fn ballot_vclock(&self) -> Result<Vclock, Malformed> {
        Vclock::decode(field(field(self.body, BALLOT)?, BALLOT_VCLOCK)?)
    }
}

fn field(map: &[u8], wanted: u64) -> Result<&[u8], Malformed> {
    let mut reader = Reader::new(map);
    for _ in 0..reader.map()? {
        let (name, value) = (reader.uint()?, reader.value()?);
        if name == wanted {
            return Ok(value);
        }
    }
    Err(Malformed::WrongType)
}

fn frame(kind: u64, write_body: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut frame = Vec::new();
    request::encode(kind, 0, &mut frame, write_body);
    frame
}

/// Answered with the snapshot's vclock, an insert for each of its rows (system spaces first), and
/// another vclock.
pub fn fetch_snapshot() -> Vec<u8> {
    frame(FETCH_SNAPSHOT, |_| {})
}

/// Answered with the source's present vclock.
pub fn vote() -> Vec<u8> {
    frame(VOTE, |_| {})
}

/// Answered with the source's vclock, and then every change after `from`, and heartbeats.
pub fn subscribe(instance_uuid: &str, from: &Vclock) -> Vec<u8> {
    frame(SUBSCRIBE, |out| {
        out.pack_map(4).pack_uint(INSTANCE_UUID).pack_str(instance_uuid);
        out.pack_uint(SERVER_VERSION).pack_uint(OWN_VERSION);
        from.pack_pair(out.pack_uint(ANONYMOUS).pack_value(&true.into()));
    })
}

/// A source drops a replica that stops sending these.
pub fn acknowledgement(applied: &Vclock) -> Vec<u8> {
    frame(OK, |out| applied.pack_pair(out.pack_map(1)))
}
