//! Scribe's bytes, and fb303.

use std::io::{Read, Write};

use roundhouse_formats::scribe::{Entry, LogCall, Origin, Reply, Verdict};

use crate::site::{Site, as_bytes, conf};
use crate::support::scribe::{Sender, log_call};
use crate::support::server::{Server, scratch, wait_until};

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    (0..digits.len() / 2)
        .map(|at| u8::from_str_radix(&digits[2 * at..][..2], 16).unwrap())
        .collect()
}

#[test]
fn a_call_is_answered_in_its_own_header_form_with_scribes_bytes() {
    let site = Site::with_toml("");
    let server = site.start(2);
    let entries = "0f0001 0c 00000001 0b0001 00000003 776562 0b0002 00000006 68656c6c6f0a 00 00";
    let forms = [
        ("0000002d 00000003 4c6f67 01 00000000", "00000014 00000003 4c6f67 02 00000000"),
        (
            "00000030 80010001 00000003 4c6f67 00000009",
            "00000017 80010002 00000003 4c6f67 00000009",
        ),
    ];
    let mut sender = Sender::to(&server);
    for (call, reply) in forms {
        for byte in hex(&format!("{call} {entries}")) {
            sender.0.write_all(&[byte]).unwrap();
        }
        assert_eq!(sender.receive().unwrap(), hex(&format!("{reply} 080000 00000000 00")));
    }
    assert_eq!(sender.try_log(&[]), Verdict::Ok);
    assert_eq!(server.messages("web"), [b"hello\n"; 2]);
}

#[test]
fn pipelined_calls_keep_their_order_across_cores() {
    let site = Site::with_toml("");
    let (server, names) = (site.start(3), ["a", "b", "c", "d", "e"]);
    let (mut sender, mut sent) = (Sender::to(&server), names.map(|_| Vec::new()));
    let mut random = fastrand::Rng::with_seed(1);
    for number in 0..500 {
        let (message, chosen) = (format!("{number}"), random.choose_multiple(0..5, 1 + number % 3));
        let entries = chosen.iter().map(|&at| (names[at].as_bytes(), message.as_bytes()));
        sender.0.write_all(&log_call(&Vec::from_iter(entries))).unwrap();
        chosen.into_iter().for_each(|at| sent[at].push(message.clone()));
    }
    // A query waits its turn too.
    sender.tell("getName", &[]);
    for _ in 0..500 {
        assert_eq!(Reply::decode(&sender.receive().unwrap()).unwrap().verdict, Verdict::Ok);
    }
    assert!(sender.receive().unwrap().ends_with(b"Scribe\0"));
    names
        .iter()
        .zip(sent)
        .for_each(|(name, sent)| assert_eq!(server.messages(name), as_bytes(&sent)));
}

#[test]
fn a_producers_retry_is_stored_once_even_after_a_crash() {
    let call = |numbers: std::ops::Range<u64>| {
        let mut call = LogCall::new(Origin { producer: Some(5), follows: false });
        for number in numbers {
            call.push(Entry { category: b"web", message: &[b'0' + number as u8], number });
        }
        call.finish()
    };
    let site = Site::with_toml("");
    for (numbers, end) in
        [(1..4, Server::kill as fn(Server)), (1..5, Server::stop), (3..7, Server::kill)]
    {
        let server = site.start(numbers.end as usize % 3 + 1);
        let reply = Reply::decode(&Sender::to(&server).exchange(&call(numbers)).unwrap()).unwrap();
        assert_eq!(reply, Reply { verdict: Verdict::Ok, counts_once: true });
        end(server);
    }
    assert_eq!(site.start(1).messages("web").concat(), b"123456");
}

#[test]
fn bad_calls_get_an_exception_and_other_protocols_a_closed_connection() {
    let site = Site::with_toml("");
    let server = site.start(1);
    let mut sender = Sender::to(&server);
    assert!(sender.ask("getMapping", &["web"]).as_str().unwrap().contains("no method"));
    // The list claims two entries, and has one.
    let mut short = log_call(&[(b"web", b"half")]);
    short[23] = 2;
    let reply = Reply::decode(&sender.exchange(&short).unwrap()).unwrap();
    assert!(matches!(reply.verdict, Verdict::Refused(cause) if cause.contains("ends too early")));
    sender.log("web", &["whole"]);
    assert_eq!(server.messages("web"), [b"whole"]);

    sender.0.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    assert_eq!(sender.0.read(&mut [0]).unwrap_or(0), 0);
}

#[test]
fn fb303_tells_names_counters_and_options() {
    let site = Site::with_scribe_conf(&conf("<store> category=junk* type=null </store>"));
    let server = site.start(2);
    let mut sender = Sender::to(&server);
    assert_eq!(
        sender.try_log(&[(b"web", b"1"), (b"web", b"2"), (b"junk1", b"3"), (b"", b"4")]),
        Verdict::Ok
    );
    wait_until("junk is counted", || sender.counter("junk1:ignored") == 1);
    let counters = [
        "web:received good",
        "scribe_overall:received good",
        "scribe_overall:received blank category",
        "none",
    ];
    assert_eq!(counters.map(|name| sender.counter(name)), [2, 3, 1, 0]);
    let texts = ["getName", "getVersion", "getStatusDetails", "getCpuProfile"];
    assert_eq!(
        texts.map(|method| sender.ask(method, &[])),
        ["Scribe", "2.2", "", ""].map(Into::into)
    );
    assert_eq!(sender.ask("getStatus", &[]), 2.into());
    assert!(sender.ask("aliveSince", &[]).as_u64().unwrap() > 1_700_000_000);
    assert!(sender.ask("setOption", &["colour", "red"]).is_nil());
    assert_eq!(
        ["colour", "size"].map(|name| sender.ask("getOption", &[name])),
        ["red".into(), "".into()]
    );
}

#[test]
fn fb303_stops_the_server_only_if_the_configuration_allows_it() {
    let site = Site::with_toml("");
    let server = site.start(1);
    let mut sender = Sender::to(&server);
    sender.tell("shutdown", &[]);
    sender.tell("reinitialize", &[]);
    sender.log("web", &["still here"]);
    assert!(server.log().contains("logs.fb303_control"));
    server.stop();

    site.configure("[logs]\nfb303_control = true\n");
    let server = site.start(1);
    let mut sender = Sender::to(&server);
    site.configure("[logs]\nfb303_control = true\n[[logs.store]]\ncategory = 'web'\ntype = 'file'\nfile_path = '$OUT'\n");
    sender.tell("reinitialize", &[]);
    assert_eq!(sender.ask("getStatus", &[]), 2.into());
    sender.log("web", &["filed"]);
    sender.tell("shutdown", &[]);
    wait_until("the port closes", || Sender::try_connect(&site.address).is_err());
    server.stop();
    assert_eq!(site.start(1).messages("web")[0], b"still here");
    wait_until("the file is written", || site.all_text("") == "filed");
}

#[test]
fn the_port_leaves_loopback_only_with_allowed_networks() {
    let folder = scratch();
    assert!(Server::start(folder.path(), 1, &[]).log().contains("remote senders cannot connect"));
    let refusal = Server::try_start(folder.path(), 1, &["--scribe", "0.0.0.0:0"]).err().unwrap();
    assert!(refusal.contains("--allow"), "{refusal}");
}
