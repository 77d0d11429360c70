//! The stores of a `scribe.conf`, and the files that they leave.

use std::fs;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use roundhouse_formats::scribe::Verdict;

use crate::site::{Site, conf, noise};
use crate::support::ledger::{CATEGORIES, Ledger, scribe_conf};
use crate::support::scribe::{Sender, files_in};
use crate::support::server::wait_until;

#[test]
fn categories_are_matched_and_files_named_as_in_scribe() {
    let site = Site::with_scribe_conf(&conf(
        "file::add_newlines=1
         <store> category=default type=file file_path=$OUT/default base_filename=unused </store>
         <store> category=exact type=file file_path=$OUT/exact base_filename=mine sub_directory=sub
           base_symlink_name=link write_category=yes </store>
         <store> category=exact type=file file_path=$OUT/copy add_newlines=0 </store>
         <store> category=ab* type=file file_path=$OUT/long </store>
         <store> category=a* type=file file_path=$OUT/short </store>
         <store> category=each type=multifile file_path=$OUT/each </store>
         <store> category=two type=multi
           <store0> type=file file_path=$OUT/first </store0>
           <store1> type=category <model> type=file file_path=$OUT/second </model> </store1> </store>",
    ));
    let server = site.start(2);
    let mut sender = Sender::to(&server);
    ["other", "exact", "abc", "each", "two"].iter().for_each(|name| sender.log(name, &["m"]));
    server.wait_for_stores();
    let expected = [
        ("default/other/other_00000", "m\n"),
        ("default/other/other_current", "m\n"),
        ("exact/sub/mine_00000", "exact\nm\n"),
        ("copy/exact_00000", "m"),
        ("short/abc/abc_00000", "m\n"),
        ("each/each/each_00000", "m"),
        ("first/two_00000", "m\n"),
        ("second/two/two_00000", "m\n"),
    ];
    expected.iter().for_each(|(name, text)| assert_eq!(site.text(name), *text, "{name}"));
    assert_eq!(
        fs::read_link(site.out("exact/sub/link_current")).unwrap().as_os_str(),
        "mine_00000"
    );
    assert!(!site.out("long").exists());
}

#[test]
fn files_rotate_by_size_and_a_restart_appends_to_the_last() {
    let site = Site::with_scribe_conf(&conf(
        "<store> category=web type=file file_path=$OUT max_size=10 target_write_size=1 </store>",
    ));
    for messages in [&["12345", "67890", "over", "abc"][..], &["def"]] {
        let server = site.start(1);
        Sender::to(&server).log("web", messages);
        server.wait_for_stores();
        server.stop();
    }
    assert_eq!(files_in(&site.out("")), [&b"1234567890over"[..], b"abcdef"]);
    assert_eq!(site.text("web_current"), "abcdef");
}

#[test]
fn buckets_and_thriftfiles_hold_scribes_bytes() {
    let site = Site::with_scribe_conf(&conf(
        "<store> category=hashed type=bucket num_buckets=4 bucket_type=key_hash remove_key=yes
           bucket_subdir=b failure_bucket=none
           <bucket> type=file file_path=$OUT/hashed add_newlines=1 </bucket> </store>
         <store> category=framed type=thriftfile file_path=$OUT/framed chunk_size=16 </store>",
    ));
    let server = site.start(2);
    let mut sender = Sender::to(&server);
    sender.log("hashed", &["a:one", "user42:two", "\u{e9}:three", "no key"]);
    sender.log("framed", &["12345", "6789"]);
    let refusal = sender.try_log(&[(b"framed", &[b'x'; 13])]);
    assert!(matches!(refusal, Verdict::Refused(cause) if cause.contains("chunk_size")));
    server.wait_for_stores();
    // The keys hash to 177670, 556066410 and 5857809.
    let buckets = ["none", "b001", "b002", "b003"].map(|it| site.all_text(&format!("hashed/{it}")));
    assert_eq!(buckets, ["no key\n", "", "three\n", "one\ntwo\n"]);
    let length = |len: u32| len.to_ne_bytes();
    let framed = [&length(5)[..], b"12345", &[0; 7], &length(4), b"6789"].concat();
    assert_eq!(fs::read(site.out("framed/framed_00000")).unwrap(), framed);
}

#[test]
fn odd_names_stay_inside_the_store_and_lose_nothing() {
    let site = Site::with_scribe_conf(&conf(
        "<store> category=default type=file file_path=$OUT/in </store>",
    ));
    let (server, long) = (site.start(2), "long".repeat(2500));
    let names = [&b"../x"[..], b"a/b", b"a%2Fb", b"..", b"/abs", b"\xff\0\n", long.as_bytes()];
    let mut sender = Sender::to(&server);
    (0..).zip(names).for_each(|(number, name)| sender.log(name, &[format!("{number}")]));
    sender.log("", &["blank"]);
    server.wait_for_stores();
    assert_eq!(fs::read_dir(site.out("")).unwrap().count(), 1);
    let folders = fs::read_dir(site.out("in")).unwrap().map(|entry| entry.unwrap().path());
    let mut found = Vec::from_iter(folders.map(|folder| files_in(&folder).concat()));
    found.sort();
    assert_eq!(found.concat(), b"0123456");
    assert_eq!(server.messages(""), [b"blank"]);
}

#[test]
fn spools_that_scribe_left_are_replayed_first_and_once() {
    let site = Site::with_scribe_conf(&conf(
        "<store> category=default type=buffer
           <primary> type=file file_path=$OUT/final add_newlines=1 </primary>
           <secondary> type=file file_path=$OUT/spool </secondary> </store>",
    ));
    let record = |text: &str| [&(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    fs::create_dir_all(site.out("spool/web")).unwrap();
    fs::write(site.out("spool/web/web_00002"), ["a", "", "b"].map(record).concat()).unwrap();
    fs::write(site.out("spool/web/web_00010"), &["c", "cut short"].map(record).concat()[..12])
        .unwrap();
    let server = site.start(2);
    wait_until("the spools are gone", || files_in(&site.out("spool/web")).is_empty());
    Sender::to(&server).log("web", &["new"]);
    assert_eq!(Sender::to(&server).counter("scribe_overall:bytes lost"), 7);
    server.kill();
    site.start(1).wait_for_stores();
    assert_eq!(site.all_text("final/web"), "a\n\nb\nc\nnew\n");
}

#[test]
fn a_hung_or_failing_path_stalls_only_its_own_category() {
    let store = |name| {
        format!("<store> category={name} type=file file_path=$OUT/{name} add_newlines=1 </store> ")
    };
    let text =
        "max_queue_size=100000 ".to_owned() + &["hung", "failing", "fine"].map(store).concat();
    let site = Site::with_scribe_conf(&conf(&text));
    fs::create_dir_all(site.out("hung")).unwrap();
    // Opening a FIFO waits for a reader.
    nix::unistd::mkfifo(&site.out("hung/hung_00000"), Mode::S_IRWXU).unwrap();
    fs::write(site.out("failing"), "in the way").unwrap();
    let (server, lines) = (site.start(1), noise(1, 1100));
    let mut sender = Sender::to(&server);
    for name in ["hung", "failing"] {
        sender.log(name, &lines);
        assert_eq!(
            sender.try_log(&[(b"fine", b"refused too"), (name.as_bytes(), b"x")]),
            Verdict::TryLater
        );
        assert_eq!(sender.counter(&format!("{name}:denied for queue size")), 1);
    }
    sender.log("fine", &["taken"]);
    wait_until("the other file is written", || site.all_text("fine") == "taken\n");
    wait_until("the status warns", || sender.ask("getStatus", &[]) == 5.into());
    assert!(sender.ask("getStatusDetails", &[]).as_str().unwrap().contains("failing"));

    let whole = lines.join("\n") + "\n";
    fs::remove_file(site.out("failing")).unwrap();
    wait_until("the failing store catches up", || site.all_text("failing") == whole);
    server.stop();
    fs::remove_file(site.out("hung/hung_00000")).unwrap();
    site.start(2).wait_for_stores();
    assert_eq!(site.all_text("hung"), whole);
}

#[test]
fn a_secondary_that_is_not_replayed_takes_what_the_primary_cannot() {
    let site = Site::with_scribe_conf(&conf(
        "<store> category=web type=buffer replay_buffer=no target_write_size=1
           <primary> type=file file_path=$OUT/primary </primary>
           <secondary> type=file file_path=$OUT/secondary </secondary> </store>",
    ));
    fs::create_dir_all(site.out("")).unwrap();
    fs::write(site.out("primary"), "in the way").unwrap();
    let server = site.start(1);
    Sender::to(&server).log("web", &["early"]);
    server.wait_for_stores();
    assert_eq!(site.all_text("secondary"), "early");
    fs::remove_file(site.out("primary")).unwrap();
    wait_until("the primary is used again", || {
        Sender::to(&server).log("web", &["."]);
        site.all_text("primary").starts_with('.')
    });
}

#[test]
fn reloads_under_load_lose_nothing_and_a_bad_file_changes_nothing() {
    let (text, mut ledger) = (scribe_conf("$OUT"), Ledger::new(2, CATEGORIES));
    let site = Site::with_scribe_conf(&text);
    let server = site.start(3);
    let reload = |text: &str, outcome: &str| {
        let before = server.log().matches(outcome).count();
        site.configure(text);
        server.signal(Signal::SIGHUP);
        wait_until("the reload ends", || server.log().matches(outcome).count() > before);
    };
    let status = || Sender::to(&server).ask("getStatus", &[]);
    ledger.during(&site.address, |traffic| {
        for round in 0..4 {
            traffic.wait_for_oks(40);
            reload(&format!("check_interval={round}\n{text}"), "reloaded the log stores");
        }
        reload(&conf("<store> category=both type=tape </store>"), "the reload changed nothing");
        traffic.wait_for_oks(40);
    });
    assert_eq!(status(), 5.into());
    ledger.verify(&server, &site.out(""));

    reload(
        &conf("<store> category=kept type=file file_path=$OUT/moved </store>"),
        "reloaded the log stores",
    );
    assert_eq!(status(), 2.into());
    Sender::to(&server).log("kept", &["new"]);
    server.wait_for_stores();
    assert_eq!(site.all_text("moved"), "new");
}

#[test]
fn a_configuration_is_answered_line_by_line() {
    let site = Site::with_scribe_conf(
        "\u{feff}<store>\r\ncategory = web\r\ntype=file\r\nfile_path=$OUT\r\nmax_sise=5\r\n</store>\r\n",
    );
    let log = site.start(1).log();
    assert!(log.contains("line 5") && log.contains("`max_size`"), "{log}");
    for key in ["type=file fs_type=hdfs", "type=network smc_service=scribe"] {
        site.configure(&conf(&format!("<store> category=web {key} </store>")));
        let (refusal, name) =
            (site.try_start(1).err().unwrap(), key.split([' ', '=']).nth(2).unwrap());
        assert!(refusal.contains("line 4") && refusal.contains(name), "{refusal}");
    }
}
