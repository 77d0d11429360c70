//! Synchronous commit, shrinking the set, and `roundhouse promote`.

use std::sync::Mutex;

use nix::sys::signal::Signal;
use roundhouse_formats::tuple;
use roundhouse_io::client::ClientError;

use crate::node::{Node, leader};
use crate::support::server::{assert_succeeds, wait_until};

const IMPATIENT: &str = "[replication]\ntimeout = \"300ms\"";

fn pair(config: &str) -> (Node, Node) {
    let leader = leader(2, config);
    let replica = Node::new(2, config).replica_of(&leader).started();
    replica.wait_in_sync(2);
    (leader, replica)
}

#[track_caller]
fn assert_times_out<T: std::fmt::Debug>(reply: Result<T, ClientError>, replica: &Node) {
    let Err(ClientError::Refused(error)) = reply else { panic!("{reply:?}") };
    assert_eq!(error.code().0, 216, "{error}");
    assert!(error.message().contains(&format!("roundhouse replicas remove {}", replica.address())));
}

#[test]
fn writes_time_out_until_an_operator_removes_the_replica_which_then_is_not_promoted() {
    let (mut leader, replica) = pair("[replication]\ntimeout = \"2s\"");
    let mut client = leader.server().admin();
    client.insert(512, &tuple![1]).unwrap();
    replica.server().signal(Signal::SIGSTOP);
    std::thread::scope(|scope| {
        scope.spawn(|| assert_times_out(leader.try_eval("box.space.s:insert{3}"), &replica));
        scope.spawn(|| assert_times_out(leader.try_eval("box.schema.user.create('u')"), &replica));
        assert_times_out(client.insert(512, &tuple![2]), &replica);
    });
    assert_times_out(client.select(512, 0, &tuple![2]), &replica);
    assert_times_out(client.insert(512, &tuple![4]), &replica);
    assert_eq!(client.select(512, 0, &tuple![1]).unwrap(), [tuple![1]]);
    assert!(leader.status()["replicas"][0]["lag_bytes"].as_u64().unwrap() > 0);

    assert!(leader.refuses(&["replicas", "remove", "nobody:1"]).contains("there is no replica"));
    assert_succeeds(leader.command(&["replicas", "remove", &replica.address()]));
    wait_until("writes resume", || client.replace(512, &tuple![5]).is_ok());
    leader.kill();
    replica.server().signal(Signal::SIGCONT);
    assert!(replica.refuses(&["promote"]).contains("may lack acknowledged writes"));
    assert_succeeds(replica.command(&["promote", "--force"]));
    assert_eq!(replica.eval("return box.space.s:insert{6}"), tuple![6]);
    leader.start();
    leader.assert_becomes_like(&replica);
}

#[test]
fn a_switchover_under_load_loses_nothing_and_goes_back() {
    let (first, second) = pair("");
    let third = Node::new(1, "").replica_of(&first).started();
    let nodes = [&first, &second, &third];
    let acknowledged = Mutex::new(Vec::new());
    for (round, (from, to)) in [(0, 1), (1, 2), (2, 0)].into_iter().enumerate() {
        nodes[to].wait_in_sync(3);
        let write = |client: &mut roundhouse_io::client::Client, number| {
            let key = (round as u64) << 32 | number;
            match client.insert(512, &tuple![key]) {
                Ok(_) => acknowledged.lock().unwrap().push(tuple![key]),
                Err(ClientError::Refused(error)) => assert_eq!(error.code().0, 7, "{error}"),
                Err(error) => panic!("{error}"),
            }
        };
        nodes[from].under_load(write, || {
            let goal = acknowledged.lock().unwrap().len() + 50;
            wait_until("the load runs", || acknowledged.lock().unwrap().len() > goal);
            assert_succeeds(nodes[to].command(&["promote"]));
        });
        let leads = nodes.map(|node| node.server().request("GET", "/leader", "").0 == 200);
        assert_eq!(leads, [0, 1, 2].map(|at| at == to));
    }
    let mut acknowledged = acknowledged.into_inner().unwrap();
    acknowledged.sort_by_key(|tuple| tuple[0].as_u64());
    assert_eq!(first.server().admin().select(512, 0, &tuple![]).unwrap(), acknowledged);
    [&second, &third].iter().for_each(|other| other.assert_becomes_like(&first));
    assert!(nodes.iter().all(|node| !node.server().log().contains("starting over")));
}

#[test]
fn a_deposed_leader_drops_what_was_never_acknowledged_without_a_new_copy() {
    let (mut old, mut new) = pair(IMPATIENT);
    wait_until("a write is acknowledged", || old.try_eval("box.space.s:replace{1}").is_ok());
    new.kill();
    assert_times_out(old.server().admin().insert(512, &tuple![2, "lost"]), &new);
    old.kill();
    new.start();
    assert!(new.refuses(&["promote"]).contains("cannot be asked"));
    assert_succeeds(new.command(&["promote", "--force"]));
    new.eval("box.space.s:insert{3}");
    old.start();
    old.assert_becomes_like(&new);
    assert_eq!(old.eval("return box.space.s:select()"), tuple![tuple![1], tuple![3]]);
    let log = old.server().log();
    assert!(log.contains("must drop writes") && !log.contains("copying"), "{log}");
}

#[test]
fn only_an_in_sync_replica_of_a_dead_leader_is_promoted_unforced() {
    let (mut leader, replica) = pair("");
    let lazy = Node::new(1, "").replica_of(&leader).with(&["--async"]).started();
    assert!(lazy.refuses(&["promote"]).contains("asynchronous"));
    leader.eval("box.space.s:insert{1}");
    wait_until("the members know of each other", || {
        leader.status()["replicas"][1].is_map()
            && std::fs::read(replica.data().join("replication"))
                .unwrap()
                .windows(lazy.host.len() + 1)
                .any(|it| it == format!("{}:", lazy.host).as_bytes())
    });
    leader.kill();
    assert!(lazy.refuses(&["promote"]).contains("asynchronous"));
    assert_succeeds(replica.command(&["promote"]));
    assert_eq!(replica.eval("box.space.s:insert{2} return box.space.s:count()"), 2.into());
    lazy.assert_becomes_like(&replica);
}

#[test]
fn a_restarted_leader_waits_for_its_set_and_a_wiped_replica_takes_its_old_place() {
    let (mut leader, mut replica) = pair("");
    leader.eval("box.space.s:insert{1}");
    replica.kill();
    leader.stop();
    leader.start();
    let refusal = leader.try_eval("box.space.s:insert{2}").unwrap_err().to_string();
    assert!(refusal.contains("read-only") && refusal.contains("replicas remove"), "{refusal}");
    std::fs::remove_dir_all(replica.data()).unwrap();
    replica.start();
    leader.wait_in_sync(2);
    leader.eval("box.space.s:insert{2}");
    replica.assert_becomes_like(&leader);
}
