//! Ending the server under load. The page cache survives, so this tests recovery but not syncs.

use fastrand::Rng;
use roundhouse_formats::tuple;

use crate::support::schema::{FIRST_USER_SPACE as SPACE, Request, call, create_space};
use crate::support::server::{Server, assert_succeeds, run, scratch};
use crate::support::workload::Workload;
use crate::support::{OnFailure, seeds};

/// Ends one store again and again, each time on another number of cores.
fn survives(rounds: u64, options: &[&str], end: fn(Server)) {
    let (data, seeds) = (scratch(), seeds(rounds));
    let (mut workload, mut random) = (Workload::new(seeds.start, 6), Rng::with_seed(seeds.start));
    for round in seeds.clone() {
        let _failure = OnFailure(format!("RIG_SEED={}, round {round}", seeds.start));
        let server = Server::start(data.path(), [1, 4, 2, 3][round as usize % 4], options);
        workload.verify(&server);
        workload.during(server, |server, load| {
            load.wait_for_replies(random.u64(1..2000));
            let mut admin = server.admin();
            if random.u8(..3) == 0 {
                // Not awaited, so that some rounds end in the middle of it.
                admin.send(&call("box.snapshot", &tuple![], 0)).unwrap();
                load.wait_for_replies(random.u64(..1000));
            }
            end(server);
        });
    }
    assert_succeeds(run("check", data.path(), None));
    workload.verify(&Server::start(data.path(), 2, options));
    assert_eq!(workload.refused, 0);
}

#[test]
fn sigkill_loses_nothing_acknowledged() {
    survives(8, &[], Server::kill);
}

#[test]
fn sigkill_loses_nothing_that_the_kernel_was_given() {
    survives(4, &["--wal-mode", "write"], Server::kill);
}

#[test]
fn sigterm_under_load_exits_cleanly() {
    survives(4, &[], Server::stop);
}

#[test]
fn sigterm_answers_every_write_that_it_accepted() {
    for mode in ["fsync", "write"] {
        let data = scratch();
        let server = Server::start(data.path(), 3, &["--wal-mode", mode]);
        let mut client = server.admin();
        create_space(&mut client, SPACE, "tree");
        let inserts = (0..2000).flat_map(|key| Request::insert(SPACE, tuple![key]).frame(key));
        client.send(&inserts.collect::<Vec<_>>()).unwrap();
        let mut acknowledged = Vec::new();
        let mut receive = || {
            let reply = client.receive().ok()?;
            acknowledged.extend(reply.error().is_none().then_some(reply.header.sync));
            Some(())
        };
        receive().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| server.stop());
            while receive().is_some() {}
        });
        acknowledged.sort();
        let stored =
            Server::start(data.path(), 1, &[]).admin().select(SPACE, 0, &tuple![]).unwrap();
        let stored: Vec<_> = stored.iter().map(|tuple| tuple[0].as_u64().unwrap()).collect();
        assert!(stored == acknowledged, "{} stored, {} answered", stored.len(), acknowledged.len());
    }
}

#[test]
fn without_a_log_a_snapshot_is_what_survives() {
    let (data, options) = (scratch(), ["--wal-mode", "none"]);
    let mut workload = Workload::new(0, 6);
    let server = workload.run(Server::start(data.path(), 3, &options), 2000);
    server.snapshot();
    server.kill();
    // The log takes over from that snapshot.
    let server = Server::start(data.path(), 2, &[]);
    workload.verify(&server);
    workload.run(server, 500).kill();
    workload.verify(&Server::start(data.path(), 1, &options));
}
