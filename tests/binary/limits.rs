//! Full memory, endless updates, large spaces and clients that never read.

use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::Duration;

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::{Code, tuple};
use roundhouse_io::client::Client;

use crate::support::schema::{Request, call, create_space};
use crate::support::server::{Server, scratch, wait_until};
use crate::support::wire::tuples;
use crate::support::workload::Workload;

/// Not one of the workload's.
const SPACE: u32 = 9000;
const MEMORY: [&str; 2] = ["--memory", "32MiB"];
const MEMORY_BYTES: u64 = 32 << 20;

fn row(key: u64, bytes: usize) -> Value {
    tuple![key, key % 1000, "x".repeat(bytes)]
}

/// Pipelines a request for each key, and returns the keys of those that found no memory.
fn for_keys(client: &mut Client, keys: Range<u64>, request: impl Fn(u64) -> Request) -> Vec<u64> {
    let mut refused = Vec::new();
    for keys in Vec::from_iter(keys).chunks(100) {
        client.send(&Vec::from_iter(keys.iter().flat_map(|&key| request(key).frame(key)))).unwrap();
        for _ in keys {
            let reply = client.receive().unwrap();
            if let Some(error) = reply.error() {
                assert_eq!(error.code(), Code::MEMORY_ISSUE, "{error}");
                refused.push(reply.header.sync);
            }
        }
    }
    refused
}

/// Inserts keys from `first` on until one is refused. Returns those tried, and how many fitted.
fn fill(client: &mut Client, first: u64, bytes: usize) -> (Range<u64>, u64) {
    let insert = |key| Request::insert(SPACE, row(key, bytes));
    for end in (first + 100..first + 2 * MEMORY_BYTES / bytes as u64).step_by(100) {
        let refused = for_keys(client, end - 100..end, insert);
        if let Some(&key) = refused.first() {
            assert_eq!(client.select(SPACE, 0, &tuple![key]).unwrap(), []);
            return (first..end, end - first - refused.len() as u64);
        }
    }
    panic!("twice the memory limit was accepted");
}

#[test]
fn with_memory_full_reads_deletes_truncation_and_restart_work_and_writes_resume() {
    for kind in ["tree", "hash"] {
        let data = scratch();
        let server = Server::start(data.path(), 2, &MEMORY);
        let mut client = server.admin();
        create_space(&mut client, SPACE, kind);
        let (keys, fitted) = fill(&mut client, 0, 1000);
        assert!(fitted * 1000 > MEMORY_BYTES / 2);
        assert_eq!(client.select(SPACE, 0, &tuple![5]).unwrap(), [row(5, 1000)]);
        server.snapshot();
        server.kill();

        let server = Server::start(data.path(), 2, &MEMORY);
        let mut client = server.admin();
        assert_eq!(
            client.exchange(&Request::scan(SPACE, 0).frame(0)).unwrap().len() as u64,
            fitted
        );
        fill(&mut client, keys.end, 1000);
        assert!(
            for_keys(&mut client, 0..5000, |key| Request::delete(SPACE, tuple![key])).is_empty()
        );
        wait_until("deletes make room", || client.insert(SPACE, &row(0, 1000)).is_ok());

        fill(&mut client, 1 << 30, 1000);
        client.exchange(&Request::truncate(SPACE).frame(0)).unwrap();
        wait_until("the truncation makes room", || {
            for_keys(&mut client, 0..fitted / 2, |key| Request::replace(SPACE, row(key, 1000)))
                .is_empty()
        });
    }
}

#[test]
fn memory_freed_by_small_tuples_takes_large_ones() {
    let data = scratch();
    let server = Server::start(data.path(), 1, &MEMORY);
    let mut client = server.admin();
    create_space(&mut client, SPACE, "tree");
    let (keys, _) = fill(&mut client, 0, 200);
    // Every tenth stays, so that no slab empties by itself.
    let delete = |key| Request::delete(SPACE, tuple![if key % 10 == 0 { key + 1 } else { key }]);
    assert!(for_keys(&mut client, keys.clone(), delete).is_empty());
    let large = keys.end..keys.end + MEMORY_BYTES / 2 / 5000;
    wait_until("half of the memory is in large tuples", || {
        for_keys(&mut client, large.clone(), |key| Request::replace(SPACE, row(key, 5000)))
            .is_empty()
    });
    let kept = client.select(SPACE, 0, &tuple![]).unwrap();
    let small = keys.step_by(10).map(|key| row(key, 200)).take(1000);
    assert!(kept.into_iter().take(1000).eq(small));
}

#[test]
fn a_whole_select_an_index_build_and_a_snapshot_are_right_beside_other_work() {
    const ROWS: u64 = 100_000;
    let (data, mut workload) = (scratch(), Workload::new(0, 3));
    let server = Server::start(data.path(), 1, &[]);
    let (mut client, mut writer) = (server.admin(), server.admin());
    create_space(&mut client, SPACE, "tree");
    for_keys(&mut client, 0..ROWS, |key| Request::insert(SPACE, row(key, 10)));
    let server = workload.during(server, |server, _| {
        let requests = [
            Request::scan(SPACE, 0).frame(0),
            Request::create_index(SPACE, 1, "tree", false).frame(0),
            call("box.snapshot", &tuple![], 0),
        ];
        for (round, request) in (0..).zip(requests) {
            client.send(&request).unwrap();
            let ends = round * 500..(round + 1) * 500;
            for_keys(&mut writer, ends, |key| Request::delete(SPACE, tuple![ROWS - 1 - key]));
            let found = tuples(&client.receive().unwrap());
            if round == 0 {
                let count = found.len() as u64;
                assert!(
                    count >= ROWS - 500 && found.into_iter().eq((0..count).map(|it| row(it, 10)))
                );
            }
        }
        server
    });
    let mut rows: Vec<_> = (0..ROWS - 1500).map(|key| row(key, 10)).collect();
    rows.sort_by_key(|row| row[1].as_u64());
    assert!(client.select(SPACE, 1, &tuple![]).unwrap() == rows);
    server.kill();
    let server = Server::start(data.path(), 2, &[]);
    assert!(server.admin().select(SPACE, 1, &tuple![]).unwrap() == rows);
    workload.verify(&server);
}

#[test]
fn a_client_that_never_reads_is_paused() {
    let data = scratch();
    let server = Server::start(data.path(), 2, &[]);
    let mut client = server.admin();
    for space in [SPACE, SPACE + 1] {
        create_space(&mut client, space, "tree");
        client.insert(space, &row(1, 100_000)).unwrap();
    }
    let before = server.resident_bytes();
    // One of the spaces is on the connection's core, and the other is not.
    for space in [SPACE, SPACE + 1] {
        let selects = Request::select(space, 0, tuple![1]).frame(0).repeat(1000);
        let mut deaf = TcpStream::from(server.admin().into_socket());
        deaf.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
        let blocked = (0..5000).find_map(|_| {
            assert!(server.resident_bytes() < before + (256 << 20), "replies pile up");
            deaf.write_all(&selects).err()
        });
        assert_eq!(blocked.map(|error| error.kind()), Some(ErrorKind::WouldBlock));
        assert!(server.resident_bytes() < before + (256 << 20), "replies pile up");
        assert_eq!(client.select(space, 0, &tuple![1]).unwrap(), [row(1, 100_000)]);
        // It takes a connection's turn, so that the next deaf client is on the same core.
        server.guest();
    }
    server.stop();
}

#[test]
fn disk_use_stays_bounded_under_endless_updates() {
    let data = scratch();
    let config = data.path().join("settings.toml");
    std::fs::write(&config, "[snapshot]\nwal_size = '2MiB'\n").unwrap();
    let server = Server::start(data.path(), 2, &["--config", config.to_str().unwrap()]);
    let mut client = server.admin();
    // A space that is never written again must not keep the log alive.
    create_space(&mut client, SPACE + 1, "tree");
    client.insert(SPACE + 1, &row(1, 10)).unwrap();
    create_space(&mut client, SPACE, "hash");
    let mut peak_bytes = 0;
    for _ in 0..100 {
        for_keys(&mut client, 0..2000, |key| Request::replace(SPACE, row(key % 100, 2000)));
        let files =
            ["wal", "snapshots"].map(|dir| std::fs::read_dir(data.path().join(dir)).unwrap());
        let sizes = files.into_iter().flatten().filter_map(|file| file.ok()?.metadata().ok());
        peak_bytes = peak_bytes.max(sizes.map(|file| file.len()).sum());
    }
    assert!(peak_bytes < 200 << 20, "{peak_bytes} bytes on disk for 400 MB of updates");
    server.kill();
    let server = Server::start(data.path(), 1, &[]);
    assert_eq!(server.admin().select(SPACE + 1, 0, &tuple![]).unwrap(), [row(1, 10)]);
}
