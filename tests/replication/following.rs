//! Joining, following and resuming.

use std::sync::atomic::{AtomicU64, Ordering};

use roundhouse_formats::tuple;
use roundhouse_io::client::{Client, ClientError};

use crate::node::{Node, leader};
use crate::support::server::{assert_succeeds, wait_until};

const BANK: &str = "
    for _, name in ipairs({'left', 'right', 'plain'}) do
        box.schema.space.create(name):create_index('primary')
        box.space[name]:insert{0, 0}
    end
    box.space.plain:create_index('value', {parts = {2, 'integer'}, unique = false})
    function transfer(amount)
        box.atomic(function()
            box.space.left:update(0, {{'-', 2, amount}})
            box.space.right:update(0, {{'+', 2, amount}})
        end)
    end";
const BALANCE: &str = "return box.space.left:get(0)[2] + box.space.right:get(0)[2]";

/// Transactions across cores, between plain writes that send their spaces home again.
fn bank(steps: &AtomicU64) -> impl Fn(&mut Client, u64) + Sync {
    |client, number| {
        match number / 100 % 4 {
            0 => client.call("transfer", &tuple![number]),
            _ if number % 7 == 0 => client.delete(515, &tuple![1 + number % 50]),
            _ => client.replace(513 + (number % 3) as u32, &tuple![1 + number % 50, number]),
        }
        .unwrap();
        steps.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn replicas_with_other_cores_join_under_load_and_never_show_half_a_transaction() {
    let (leader, steps) = (leader(3, "[snapshot]\nwal_size = \"1MiB\""), AtomicU64::new(0));
    leader.eval(BANK);
    let go_on = |replica: &Node| {
        let goal = steps.load(Ordering::Relaxed) + 300;
        wait_until("the load goes on", || {
            assert_eq!(replica.eval(BALANCE), 0.into());
            steps.load(Ordering::Relaxed) > goal
        });
    };
    let [mut one, mut four] = leader.under_load(bank(&steps), || {
        let one = Node::new(1, "").replica_of(&leader).started();
        let mut four = Node::new(4, "[snapshot]\nwal_size = \"256KiB\"")
            .replica_of(&leader)
            .with(&["--async"])
            .started();
        for cores in [2, 4] {
            go_on(&four);
            four.kill();
            go_on(&one);
            four.cores = cores;
            four.start();
        }
        assert!(!four.server().log().contains("copying"), "it resumes");
        [one, four]
    });
    for replica in [&mut one, &mut four] {
        replica.assert_becomes_like(&leader);
        let backup = replica.folder.path().join("backup");
        assert_succeeds(replica.command(&["backup", backup.to_str().unwrap()]));
        assert_succeeds(crate::support::server::run("check", &backup, None));
        replica.stop();
        assert_succeeds(replica.command(&["check"]));
    }
}

#[test]
fn every_kind_of_schema_change_arrives_live_and_from_the_log() {
    let leader = leader(2, "");
    let live = Node::new(3, "").replica_of(&leader).started();
    let mut late = Node::new(2, "").replica_of(&leader).with(&["--async"]).started();
    late.stop();
    for step in [
        "for i = 1, 2000 do box.space.s:insert{i, i % 7, 'x' .. i} if i == 1 then box.begin() end end box.commit()",
        "box.space.s:create_index('text', {type = 'hash', parts = {3, 'string'}})",
        "box.space.s:format{{'id', 'unsigned'}} box.space.s:rename('t')",
        "box.schema.space.create('n'):create_index('primary', {sequence = true}) box.space.n:insert{box.NULL}",
        "box.schema.sequence.create('q'):next() box.sequence.q:next() box.space.n:insert{box.NULL}",
        "box.schema.space.create('scratch', {temporary = true}):create_index('primary')",
        "box.schema.user.create('ann', {password = 'secret'}) box.schema.user.grant('ann', 'read', 'space', 't')",
        "box.space.n:truncate() box.space.t.index.text:drop() box.space.t:delete(5)",
        "box.schema.space.create('d', {id = 601}):create_index('primary') box.space.d:insert{1} box.space.d:drop()",
        "box.schema.space.create('e', {id = 601}):create_index('primary') box.space.e:insert{2}",
        "box.execute([[CREATE TABLE q (a INT PRIMARY KEY)]]) box.execute([[INSERT INTO q VALUES (4)]])",
    ] {
        leader.eval(step);
        live.assert_becomes_like(&leader);
    }
    late.start();
    late.assert_becomes_like(&leader);

    let mut ann = live.server().guest();
    ann.login("ann", "secret").unwrap();
    assert_eq!(ann.select(512, 0, &tuple![7]).unwrap(), [tuple![7, 0, "x7"]]);
    assert_eq!(live.eval("box.space.scratch:insert{1} return box.sequence.q:current()"), 2.into());
    for write in [
        "box.space.t:insert{1}",
        "box.space.t:delete(5)",
        "box.sequence.q:next()",
        "box.space.t:drop()",
    ] {
        let Err(ClientError::Refused(error)) = live.try_eval(write) else { panic!("{write}") };
        assert_eq!(error.code().0, 7, "{write}: {error}");
        assert!(error.message().contains(&leader.address()), "{error}");
    }
    assert_eq!(
        live.eval("return {box.info.ro, box.info.replication[2].upstream.status}"),
        tuple![true, "follow"]
    );
    assert_eq!(live.eval("return box.info.lsn"), leader.eval("return box.info.vclock[1]"));

    live.wait_in_sync(2);
    assert_succeeds(live.command(&["promote"]));
    assert_eq!(
        live.eval("return {box.sequence.q:next(), box.space.n:insert{box.NULL}[1]}"),
        tuple![3, 3]
    );
    [&leader, &late].iter().for_each(|other| other.assert_becomes_like(&live));
}

#[test]
fn a_dead_replica_pins_no_log_and_is_copied_anew_when_it_returns() {
    let leader = leader(1, "[replication]\nkeep = \"1MiB\"");
    let mut replica = Node::new(1, "").replica_of(&leader).with(&["--async"]).started();
    replica.kill();
    for _ in 0..8 {
        leader.eval("for i = 1, 4 do box.space.s:replace{i, require('digest').urandom(2 ^ 18)} end box.snapshot()");
    }
    // What a copy has pinned is let go at the latest by a restart.
    let mut leader = leader;
    leader.stop();
    leader.start();
    leader.eval("for i = 1, 2 do box.space.s:replace{i} box.snapshot() end");
    assert!(leader.status()["wal_bytes"].as_u64().unwrap() < 4 << 20);
    replica.start();
    replica.assert_becomes_like(&leader);
    assert!(replica.server().log().contains("too far behind"));
}
