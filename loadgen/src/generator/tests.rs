//! The generator against a small server that answers out of order, and can be made to misbehave.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Mutex;

use roundhouse_formats::iproto::reply::ReplyTo;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::iproto::{Header, kind, split_frame};
use roundhouse_formats::msgpack::{self, Value};
use roundhouse_formats::{Code, tuple};

use super::*;
use crate::table::{Index, TableSpec};

const KEYS: u32 = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    IgnoresUpdates,
    FindsNothing,
    Refuses,
    RepeatsReplies,
    StaysSilent,
    StallsOnce(Duration),
}

struct Mock {
    table: Table,
    tuples: Mutex<HashMap<(u32, u64), Vec<Value>>>,
}

impl Mock {
    fn filled() -> Self {
        let spec = TableSpec {
            key_bytes: 16,
            lifetime: Lifetime::Unlimited,
            index: Index::Hash,
            keys: KEYS,
            tuple_bytes: 40,
            spaces: 3,
        };
        let table =
            Table { protocol: Protocol::Iproto, spec, spaces: 600..603, borrowed_from: None };
        let mock = Self { table, tuples: Mutex::default() };
        mock.run(&Load::each_key(&mock.table, Operation::Insert), Fault::None).unwrap();
        mock
    }

    fn mixed(&self) -> Load<'_> {
        Load {
            write_percent: 50,
            distribution: Some(Distribution::Zipf),
            depth: 7,
            ..Load::each_key(&self.table, Operation::Update)
        }
    }

    /// Over three connections and two threads.
    fn run(&self, load: &Load<'_>, fault: Fault) -> Result<Outcome> {
        let allowed = machine::allowed_cpus()?;
        std::thread::scope(|scope| {
            let connect = |_| {
                let (ours, theirs) = UnixStream::pair().unwrap();
                scope.spawn(move || self.serve(theirs, fault));
                OwnedFd::from(ours)
            };
            let placement = Placement::new(&allowed, allowed.clone(), 2);
            load.run(&[(); 3].map(connect), &placement, || Ok(()))
        })
    }

    fn serve(&self, mut socket: UnixStream, fault: Fault) {
        if let Fault::StallsOnce(duration) = fault {
            std::thread::sleep(duration);
        }
        let (mut input, mut chunk) = (Vec::new(), [0; 4096]);
        while let Ok(received @ 1..) = socket.read(&mut chunk) {
            input.extend(&chunk[..received]);
            let (mut rest, mut replies) = (&input[..], Vec::new());
            while let Some((frame, after)) = split_frame(rest).unwrap() {
                replies.insert(0, self.answer(frame, fault));
                rest = after;
            }
            input = rest.to_vec();
            if replies.concat().chunks(101).any(|piece| socket.write_all(piece).is_err()) {
                return;
            }
        }
    }

    fn answer(&self, frame: &[u8], fault: Fault) -> Vec<u8> {
        let (header, body) = Header::decode(frame).unwrap();
        let request = SpaceRequest::decode(header.kind, body).unwrap();
        let fields = msgpack::decode(&[request.key, request.tuple].concat()).unwrap();
        let key = (request.space, fields[0].as_u64().unwrap());
        let mut tuples = self.tuples.lock().unwrap();
        if !request.tuple.is_empty() {
            let old = tuples.insert(key, fields.try_into().unwrap());
            assert_eq!(old.is_none(), header.kind == kind::INSERT);
        }
        let stored = tuples.get_mut(&key).unwrap();
        if header.kind == kind::UPDATE && fault != Fault::IgnoresUpdates {
            let ops = msgpack::decode(request.ops).unwrap();
            stored[1] = ops[0][2].clone();
            assert_eq!(ops, tuple![tuple!["=", 1, stored[1].clone()]]);
        }
        let (to, mut out) = (ReplyTo { sync: header.sync, schema_version: 9 }, Vec::new());
        match fault {
            Fault::StaysSilent => {}
            Fault::FindsNothing => to.data(None, &mut out),
            Fault::Refuses => to.error(&Code::MEMORY_ISSUE.because("full"), &mut out),
            _ => to.data(Some(&msgpack::encode(&stored.clone().into())), &mut out),
        }
        out.repeat(if fault == Fault::RepeatsReplies { 2 } else { 1 })
    }
}

#[test]
fn filling_stores_each_key_once_over_all_spaces() {
    let mock = Mock::filled();
    let tuples = mock.tuples.lock().unwrap();
    assert_eq!(tuples.len(), KEYS as usize);
    assert!(mock.table.spaces.clone().all(|space| tuples.keys().any(|key| key.0 == space)));
}

#[test]
fn every_pace_gets_all_its_requests_answered() {
    let mock = Mock::filled();
    for (pace, write, count) in [
        (Pace::ClosedLoop, Operation::Update, 5001),
        (Pace::Rate(1e5), Operation::Replace, 2000),
        (Pace::Bursts, Operation::Update, 100),
    ] {
        let load = Load { pace, write, until: Until::Sent(count), ..mock.mixed() };
        assert_eq!(mock.run(&load, Fault::None).unwrap().latencies.count(), u64::from(count));
    }
}

#[test]
fn each_kind_of_bad_reply_fails_the_load() {
    let mock = Mock::filled();
    for (fault, complaint) in [
        (Fault::IgnoresUpdates, "wrong reply: Update"),
        (Fault::FindsNothing, "no single tuple"),
        (Fault::Refuses, "error 2: full"),
        (Fault::RepeatsReplies, "answers no request"),
    ] {
        let error = mock.run(&mock.mixed(), fault).unwrap_err().to_string();
        assert!(error.contains(complaint), "{error}");
    }
    let impatient = Load { wait_limit: Duration::from_millis(30), ..mock.mixed() };
    let error = mock.run(&impatient, Fault::StaysSilent).unwrap_err().to_string();
    assert!(error.contains("left waiting"), "{error}");
}

#[test]
fn a_fixed_rate_charges_a_stall_to_the_requests_that_it_held_back() {
    let (mock, stall) = (Mock::filled(), Duration::from_millis(300));
    // All are due at once, and most cannot even be sent before the stall is over.
    let load = Load { pace: Pace::Rate(1e9), depth: 1, until: Until::Sent(2000), ..mock.mixed() };
    let outcome = mock.run(&load, Fault::StallsOnce(stall)).unwrap();
    assert!(outcome.latencies.quantile(0.5) > outcome.elapsed.min(stall) / 4);
}
