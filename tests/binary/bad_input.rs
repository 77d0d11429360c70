//! A bad request gets an error or a closed connection, and a bad start gets one clear line.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use roundhouse_formats::iproto::{kind, request};
use roundhouse_formats::{Code, tuple};
use roundhouse_io::client::{Client, ClientError};

use crate::support::schema::{Request, create_space};
use crate::support::server::{Server, scratch};
use crate::support::workload::Workload;
use crate::support::{OnFailure, seeds};

/// Not one of the workload's.
const SPACE: u32 = 9000;

fn frame(kind: u64, body: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    request::encode(kind, 1, &mut frame, |out| out.extend(body));
    frame
}

/// An insert of `[1, field]`, where the field is given as raw bytes.
fn insert_raw(field: &[u8]) -> Vec<u8> {
    let [high, low] = (SPACE as u16).to_be_bytes();
    frame(kind::INSERT, &[&[0x82, 0x10, 0xcd, high, low, 0x21, 0x92, 1], field].concat())
}

/// The error that `bytes` get, or `None` if the connection is closed.
fn refusal(client: &mut Client, bytes: &[u8]) -> Option<Code> {
    match client.exchange(bytes) {
        Err(ClientError::Refused(error)) => Some(error.code()),
        Err(ClientError::Connection(end)) if end.kind() != ErrorKind::WouldBlock => None,
        other => panic!("{other:?}"),
    }
}

/// Runs `misbehave` beside the workload, which must not notice.
fn harms_no_one(misbehave: impl FnOnce(&Server)) {
    let (data, mut workload) = (scratch(), Workload::new(0, 3));
    let server = workload.during(Server::start(data.path(), 2, &[]), |server, load| {
        create_space(&mut server.admin(), SPACE, "tree");
        misbehave(&server);
        load.wait_for_replies(100);
        server
    });
    workload.run(server, 1).stop();
    workload.verify(&Server::start(data.path(), 1, &[]));
}

#[test]
fn a_malformed_request_gets_its_error_and_the_connection_lives() {
    harms_no_one(|server| {
        let mut client = server.admin();
        let nested = [vec![0x91; 100_000], vec![0]].concat();
        for (at, (bytes, code)) in [
            (frame(kind::SELECT, &[0x01]), Code::INVALID_MSGPACK),
            (frame(kind::SELECT, &[0x82, 0x10, 0x01]), Code::INVALID_MSGPACK),
            (frame(kind::SELECT, &[0x80]), Code::MISSING_REQUEST_FIELD),
            (frame(200, &[0x80]), Code::UNKNOWN_REQUEST_TYPE),
            (vec![0x01, 0x90], Code::INVALID_MSGPACK),
            (insert_raw(&[0xc1]), Code::INVALID_MSGPACK),
            (insert_raw(&[0xdd, 0xff, 0xff, 0xff, 0xff]), Code::INVALID_MSGPACK),
            (insert_raw(&[0xdb, 0xff, 0xff, 0xff, 0xff]), Code::INVALID_MSGPACK),
            (insert_raw(&nested), Code::INVALID_MSGPACK),
        ]
        .iter()
        .enumerate()
        {
            assert_eq!(refusal(&mut client, bytes), Some(*code), "case {at}");
            assert_eq!(client.select(SPACE, 0, &tuple![]).unwrap(), []);
        }
    });
}

#[test]
fn a_bad_or_oversized_length_is_refused_without_waiting_for_the_rest() {
    harms_no_one(|server| {
        let lengths: [&[u8]; 4] =
            [b"\xce\xff\xff\xff\xff", &[0xcf; 9], b"\xa1x", b"\xc1GET / HTTP/1.1\r\n\r\n"];
        for length in lengths {
            let mut client = server.guest();
            if refusal(&mut client, length).is_some() {
                assert_eq!(refusal(&mut client, &[]), None, "{length:?}");
            }
        }
    });
}

#[test]
fn mutated_and_unfinished_requests_harm_no_one() {
    harms_no_one(|server| {
        let ops = tuple![tuple!["+", 1, 1], tuple![":", 2, 1, 1, "x"], tuple!["#", -1, 1]];
        let sound = [
            Request::replace(SPACE, tuple![1, 2, "text", tuple![1.5]]),
            Request::update(SPACE, tuple![1], ops.clone()),
            Request::upsert(SPACE, tuple![2, 2, "text"], ops),
            Request::select(SPACE, 0, tuple![1]),
        ];
        for seed in seeds(100) {
            let _failure = OnFailure(format!("RIG_SEED={seed}"));
            let mut random = fastrand::Rng::with_seed(seed);
            let mut bytes = Vec::new();
            for request in sound.iter().cycle().take(40) {
                let mut frame = request.frame(0);
                // The length, the header and the space stay, so that the damage is looked at.
                let at = random.usize(15..frame.len());
                frame[at] = random.choice([random.clone().u8(..), 0xdc, 0xff, 0xc7]).unwrap();
                bytes.extend(frame);
            }
            bytes.truncate(bytes.len() - random.usize(..20));
            let mut socket = TcpStream::from(server.admin().into_socket());
            socket.write_all(&bytes).unwrap();
            if seed % 2 == 0 {
                socket.shutdown(Shutdown::Write).unwrap();
                socket.read_to_end(&mut Vec::new()).unwrap();
            }
        }
    });
}

#[test]
fn a_start_that_cannot_work_gets_one_line_naming_the_cause() {
    let (busy, free) = (scratch(), scratch());
    let server = Server::start(busy.path(), 1, &[]);
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = holder.local_addr().unwrap().to_string();
    let config = free.path().join("typo.toml");
    std::fs::write(&config, "\nwal_mod = 'none'\n").unwrap();
    let cases: [(_, &[&str], &str); 8] = [
        (&busy, &[], "locked"),
        (&free, &["--listen", &taken], &taken),
        (&free, &["--listen", &server.address], &server.address),
        (&free, &["--http", &taken], &taken),
        (&free, &["--cores", "100000"], "100000"),
        (&free, &["--memory", "plenty"], "plenty"),
        (&free, &["--wal-mode", "sometimes"], "sometimes"),
        (&free, &["--config", config.to_str().unwrap()], "wal_mod"),
    ];
    for (data, options, cause) in cases {
        // An open Scribe port announces who can reach it.
        let options = [options, &["--scribe", "off"]].concat();
        let log = Server::try_start(data.path(), 1, &options).err().expect(cause);
        // The parser of the command line adds a hint after a blank line.
        let message = log.split("\n\n").next().unwrap();
        assert!(message.lines().count() == 1 && message.contains(cause), "{options:?}: {log}");
    }
    server.stop();
}
