//! Senders, a local server and central servers.

use std::collections::HashSet;
use std::io::Write;
use std::net::TcpListener;

use fastrand::Rng;
use roundhouse_formats::scribe::{Origin, Verdict, decode_entries, encode_reply};
use roundhouse_formats::thrift::Reader;

use crate::site::{Site, as_bytes, conf, noise};
use crate::support::ledger::Ledger;
use crate::support::scribe::Sender;
use crate::support::server::{Server, wait_until};
use crate::support::{OnFailure, seeds};

const CATEGORIES: &[&str] = &["a", "b", "c"];

fn local(centrals: &[&Site], more: &str) -> Site {
    let servers = Vec::from_iter(centrals.iter().map(|site| &site.address));
    Site::with_toml(&format!(
        "{more}\n[[logs.store]]\ncategory = 'default'\ntype = 'network'\nservers = {servers:?}\n"
    ))
}

/// Kills and restarts each server in turn under load. Returns how often a message of a category
/// begins a run of messages that two central servers both hold.
fn run_chain(count: usize, seeds: std::ops::Range<u64>) -> Vec<usize> {
    let centrals = Vec::from_iter((0..count).map(|_| Site::with_toml("")));
    let local = local(&Vec::from_iter(&centrals), "");
    let sites = Vec::from_iter([&local].into_iter().chain(&centrals));
    let mut servers = Vec::from_iter(sites.iter().map(|site| Some(site.start(2))));
    let (mut ledger, mut random) =
        (Ledger::new(seeds.start, CATEGORIES), Rng::with_seed(seeds.start));
    let _failure = OnFailure(format!("RIG_SEED={}", seeds.start));
    ledger.during(&local.address, |traffic| {
        for at in seeds.map(|round| round as usize % sites.len()) {
            traffic.wait_for_oks(random.u64(50..200));
            servers[at].take().unwrap().kill();
            if at > 0 {
                traffic.wait_for_oks(random.u64(..300));
            }
            servers[at] = Some(sites[at].start(random.usize(1..=3)));
        }
    });
    let servers: Vec<Server> = servers.into_iter().flatten().collect();
    servers[0].wait_for_stores();
    let repeated_runs = |category: &&str| {
        let held = Vec::from_iter(servers[1..].iter().map(|server| server.messages(category)));
        let found = held.iter().flat_map(|part| ledger.check_part(category, part));
        ledger.check_complete(category, &found.collect());
        let elsewhere: HashSet<_> = held[1..].iter().flatten().collect();
        let repeated = Vec::from_iter(held[0].iter().map(|it| elsewhere.contains(it)));
        repeated.chunk_by(bool::eq).filter(|run| run[0]).count()
    };
    CATEGORIES.iter().map(repeated_runs).collect()
}

#[test]
fn kills_along_a_chain_to_one_central_server_lose_and_repeat_nothing() {
    assert_eq!(run_chain(1, seeds(6)), [0; 3]);
}

#[test]
fn kills_along_a_chain_to_two_repeat_only_batches_at_a_change_of_server() {
    let seeds = seeds(9);
    let kills = (seeds.end - seeds.start) as usize;
    assert!(run_chain(2, seeds).into_iter().all(|runs| runs <= kills));
}

#[test]
fn forwarding_fails_over_and_returns_to_the_preferred_server() {
    let (first, second) = (Site::with_toml(""), Site::with_toml(""));
    let local = local(&[&first, &second], "");
    let (spare, server) = (second.start(1), local.start(1));
    let mut sender = Sender::to(&server);
    sender.log("web", &["detour"]);
    server.wait_for_stores();
    assert_eq!(spare.messages("web"), [b"detour"]);
    let preferred = first.start(1);
    wait_until("the preferred server gets messages", || {
        sender.log("web", &["home"]);
        !preferred.messages("web").is_empty()
    });
}

#[test]
fn a_backlog_waits_out_an_outage_up_to_its_limit() {
    let central = Site::with_toml("");
    let local = local(&[&central], "[logs]\nmax_spool_size = '1MiB'");
    let server = local.start(2);
    let (mut sender, mut sent) =
        (Sender::to(&server), as_bytes(&[&b""[..], b"\xff\xfe\0", b"after"]));
    sent.extend(as_bytes(&noise(1, 12_000)));
    sender.log("web", &sent);
    assert_eq!(sender.try_log(&[(b"web", b"over")]), Verdict::TryLater);
    sender.log("other", &["unaffected"]);
    server.stop();

    let server = local.start(1);
    let far = central.start(1);
    server.wait_for_stores();
    assert!(far.messages("web") == sent);
    assert_eq!(Sender::to(&server).counter("scribe_overall:sent"), sent.len() as u64 + 1);
    let spent = || server.categories().iter().all(|it| it["segment_bytes"].as_u64() == Some(0));
    wait_until("the backlog's disk is given back", spent);
}

#[test]
fn a_server_that_knows_only_scribes_fields_gets_every_message_through_try_later() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let site = Site::with_scribe_conf(&conf(&format!(
        "<store> category=default type=network remote_host=localhost remote_port={port} target_write_size=1 </store>"
    )));
    let server = site.start(1);
    Sender::to(&server).log("web", &["one", "two"]);
    let (mut refusals, mut received) = (2, Vec::new());
    while received.is_empty() {
        let mut peer = Sender(listener.accept().unwrap().0);
        while let Some(frame) = received.is_empty().then(|| peer.receive().ok()).flatten() {
            let (mut call, mut messages) = (Reader(&frame[4..]), Vec::new());
            let header = call.header().unwrap();
            decode_entries(call, |entry| {
                messages.push([entry.category, entry.message].join(&b' '))
            })
            .unwrap();
            let refuses = !messages.is_empty() && refusals > 0;
            refusals -= u8::from(refuses);
            received.extend(messages.into_iter().filter(|_| !refuses));
            let verdict = if refuses { Verdict::TryLater } else { Verdict::Ok };
            peer.0.write_all(&encode_reply(header, Origin::default(), &verdict)).unwrap();
        }
    }
    server.wait_for_stores();
    assert_eq!(received, [b"web one", b"web two"]);
}
