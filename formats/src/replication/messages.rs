//! The frames on a link between two members: a `u32` length, a kind, and that many bytes. Records
//! are MessagePack maps, so a version can add keys.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Era, History, Id, LaneId, Term};
use crate::stored::FORMAT_VERSION;

pub const FRAME_PREFIX_BYTES: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Record,
    /// A batch's payload, or a piece of a file.
    Bytes,
    /// A `u64`: the offset up to which a lane is on the replica's disk.
    Stored,
    /// A text that says why not.
    Refusal,
    /// The source no longer has the log from the offset that was asked for.
    Trimmed,
}

impl Kind {
    const ALL: [Self; 5] = [Self::Record, Self::Bytes, Self::Stored, Self::Refusal, Self::Trimmed];
}

/// Appends a frame.
pub fn frame(kind: Kind, body: &[u8], out: &mut Vec<u8>) {
    out.extend((body.len() as u32).to_le_bytes());
    out.push(kind as u8);
    out.extend_from_slice(body);
}

/// The kind and body of the first frame, or `None` if more bytes are needed.
pub fn split_frame(input: &[u8], body_bytes_max: usize) -> Result<Option<(Kind, &[u8])>, String> {
    let Some(([len @ .., kind], rest)) = input.split_first_chunk::<FRAME_PREFIX_BYTES>() else {
        return Ok(None);
    };
    match (u32::from_le_bytes(*len) as usize, Kind::ALL.get(usize::from(*kind))) {
        (_, None) => Err(format!("a frame has the unknown kind {kind}")),
        (len, _) if len > body_bytes_max => {
            Err(format!("a frame of {len} bytes is over the limit of {body_bytes_max}"))
        }
        (len, Some(kind)) => Ok(rest.get(..len).map(|body| (*kind, body))),
    }
}

pub fn encode(record: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(record).expect("writing to a Vec cannot fail")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(16);
    T::deserialize(&mut reader).map_err(|cause| format!("a record cannot be decoded: {cause}"))
}

/// The first record in each direction. The side that was called speaks first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Versions {
    pub oldest_protocol: u32,
    pub newest_protocol: u32,
}

impl Versions {
    pub const OWN: Self = Self { oldest_protocol: 1, newest_protocol: 1 };

    /// The protocol that both will speak.
    pub fn agree(self, other: Self) -> Result<u32, String> {
        let newest = self.newest_protocol.min(other.newest_protocol);
        if newest >= self.oldest_protocol.max(other.oldest_protocol) {
            return Ok(newest);
        }
        Err(format!(
            "this server speaks replication protocols {} to {}, and the other {} to {}",
            self.oldest_protocol,
            self.newest_protocol,
            other.oldest_protocol,
            other.newest_protocol
        ))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub id: Id,
    /// Where the others reach its IPROTO port.
    pub address: String,
}

/// What a replica tells its leader several times a second.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub set: Id,
    pub member: Member,
    pub is_async: bool,
    pub uses_etcd: bool,
    /// The highest term number that it has stored.
    pub promised: u32,
    /// Its last era, as far as that is on its disk.
    pub reached: Era,
}

/// Each is answered with a [`Standing`], unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Ask,
    Report(Report),
    /// Stop following and leading, and never follow a leader with a lower term number.
    Fence {
        set: Id,
        term: u32,
        candidate: Member,
    },
    /// To the leader: stop writing, so that this member can lead.
    HandOver {
        set: Id,
        to: Member,
    },
    /// The answer is followed by [`Piece`]s.
    Copy {
        uses_etcd: bool,
        is_async: bool,
    },
    /// Answered with the lane's payloads from `offset` on, for as long as the link lasts.
    Lane {
        member: Id,
        term: Term,
        lane: LaneId,
        offset: u64,
    },
}

/// A replica as its leader sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub member: Member,
    pub is_in_sync: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub set: Id,
    pub member: Member,
    pub promised: u32,
    /// It writes the last era of `history`.
    pub is_leader: bool,
    /// It leads, and its in-sync replicas have matched it.
    pub is_serving: bool,
    /// The address of the leader, as far as it knows.
    pub leader: Option<String>,
    pub history: History,
    /// As far as its snapshots may reach.
    pub covered: Option<Era>,
    /// Each time a leader changes who is in sync, this grows.
    pub roster_version: (u32, u64),
    pub roster: Vec<Seat>,
    /// The stored format that it writes.
    pub format: u32,
}

impl Standing {
    /// A program reads its own format and all older ones.
    pub fn check_can_be_followed(&self) -> Result<(), String> {
        if self.format <= FORMAT_VERSION {
            return Ok(());
        }
        Err(format!(
            "it writes format {}, which is newer than this server's {FORMAT_VERSION}; upgrade replicas first",
            self.format
        ))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Piece {
    /// Its contents follow. The path is within the data folder.
    File {
        path: String,
        bytes: u64,
    },
    End,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_programs_speak_the_newest_protocol_that_both_know() {
        let old = Versions { oldest_protocol: 1, newest_protocol: 1 };
        let new = Versions { oldest_protocol: 1, newest_protocol: 2 };
        assert_eq!((old.agree(new), new.agree(old), new.agree(new)), (Ok(1), Ok(1), Ok(2)));
        assert!(old.agree(Versions { oldest_protocol: 2, ..new }).is_err());
    }

    #[test]
    fn frames_survive_any_split_and_changed_bytes_never_panic() {
        let lane = LaneId { is_journal: true, number: 3 };
        let request = Request::Lane { member: Id(7), term: Term::new(2, 9), lane, offset: 1 << 40 };
        let mut sent = Vec::new();
        frame(Kind::Record, &encode(&request), &mut sent);
        assert!((0..sent.len()).all(|len| split_frame(&sent[..len], 1000) == Ok(None)));
        let (kind, body) = split_frame(&sent, 1000).unwrap().unwrap();
        assert_eq!((kind, decode(body)), (Kind::Record, Ok(request)));
        assert!(split_frame(&sent, 10).is_err());
        for seed in 0..3000 {
            let (mut random, mut changed) = (fastrand::Rng::with_seed(seed), sent.clone());
            changed[random.usize(..sent.len())] = random.u8(..);
            if let Ok(Some((_, body))) = split_frame(&changed, 1000) {
                drop((decode::<Request>(body), decode::<Standing>(body)));
            }
        }
    }
}
