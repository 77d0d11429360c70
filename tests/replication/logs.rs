//! Categories, with their backlogs, producers and consumers.

use roundhouse_formats::scribe::{Entry, LogCall, Origin, Reply, Verdict};
use roundhouse_formats::tuple;

use crate::node::Node;
use crate::support::scribe::Sender;
use crate::support::server::{assert_succeeds, wait_until};

const CATEGORIES: [&str; 5] = ["a", "b", "c", "d", "relayed"];

/// Message `number` of one producer, to every category.
fn send(to: &Node, number: u64) -> Verdict {
    let mut call = LogCall::new(Origin { producer: Some(7), follows: false });
    let message = &message(number);
    CATEGORIES.iter().for_each(|it| call.push(Entry { category: it.as_bytes(), message, number }));
    Reply::decode(&Sender::to(to.server()).exchange(&call.finish()).unwrap()).unwrap().verdict
}

fn message(number: u64) -> Vec<u8> {
    format!("{number:>3000}").into()
}

#[test]
fn a_new_leader_has_the_messages_the_consumers_and_the_backlog_and_repeats_nothing() {
    let mut next_hop = Node::new(1, "");
    let config = format!(
        "[[logs.store]]\ncategory = \"relayed\"\ntype = \"network\"\nremote_host = \"{}\"\nremote_port = 11463\n",
        next_hop.host
    );
    let mut old = Node::new(2, &config).started();
    (1..=30).for_each(|number| assert_eq!(send(&old, number), Verdict::Ok));
    old.stop();
    old.start();
    (31..=40).for_each(|number| assert_eq!(send(&old, number), Verdict::Ok));
    let mut new = Node::new(3, &config).replica_of(&old).started();
    new.wait_in_sync(2);
    (41..=60).for_each(|number| assert_eq!(send(&old, number), Verdict::Ok));
    new.stop();
    new.cores = 2;
    new.start();
    (61..=70).for_each(|number| assert_eq!(send(&old, number), Verdict::Ok));
    let commit = |node: &Node| {
        node.server().admin().call("roundhouse.log.commit", &tuple!["a", "reader", 12])
    };
    commit(&old).unwrap();
    new.wait_for_position_of(&old);
    assert_eq!(new.server().messages("c"), Vec::from_iter((1..=70).map(message)));
    assert_eq!(send(&new, 71), Verdict::TryLater);
    assert!(commit(&new).unwrap_err().to_string().contains("read-only"));

    old.kill();
    next_hop.start();
    assert_succeeds(new.command(&["promote"]));
    wait_until("it takes messages", || send(&new, 70) == Verdict::Ok);
    assert_eq!(send(&new, 71), Verdict::Ok);
    new.server().wait_for_stores();
    let all = Vec::from_iter((1..=71).map(message));
    assert_eq!(next_hop.server().messages("relayed"), all);
    old.start();
    old.wait_for_position_of(&new);
    for node in [&old, &new] {
        assert_eq!(node.server().messages("b"), all);
        let categories = node.server().categories();
        let of = |name: &str| categories.iter().find(|it| it["category"] == name.into()).unwrap();
        assert_eq!(
            (&of("a")["consumers"]["reader"], &of("relayed")["backlog"]),
            (&12.into(), &0.into())
        );
    }
    old.stop();
    assert_succeeds(old.command(&["check"]));
}

#[test]
fn a_replica_joins_with_the_warm_and_cold_tiers() {
    let bucket = crate::support::server::scratch();
    let config = format!("[logs.tiers]\nbucket = 'file://{}'\n", bucket.path().display());
    let mut old = Node::new(2, &config).started();
    for (number, tier) in [(1, "cold"), (2, "warm")] {
        assert_eq!(send(&old, number), Verdict::Ok);
        assert_succeeds(old.command(&["log", "move", "--to", tier]));
    }
    // The stop frees the segments that were moved.
    old.stop();
    old.start();
    let new = Node::new(3, &config).replica_of(&old).started();
    new.wait_in_sync(2);
    assert_eq!(send(&old, 3), Verdict::Ok);
    wait_until("the replica has all", || new.server().messages("a") == [1, 2, 3].map(message));
}
