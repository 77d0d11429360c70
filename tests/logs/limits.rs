//! Each stated limit refuses the sender, and drops nothing that was taken.

use std::io::Read;

use nix::sys::resource::{Resource, setrlimit};
use roundhouse_formats::scribe::Verdict;
use roundhouse_formats::tuple;

use crate::site::{Site, conf, noise};
use crate::support::schema::create_space;
use crate::support::scribe::Sender;
use crate::support::server::wait_until;

#[track_caller]
fn assert_refused(verdict: Verdict, key: &str) {
    assert!(matches!(&verdict, Verdict::Refused(cause) if cause.contains(key)), "{verdict:?}");
}

#[test]
fn a_call_over_a_limit_is_refused_whole_and_by_name() {
    let site = Site::with_toml(
        "[logs]\nmax_message_size = '1KiB'\nmax_call_size = '10KiB'\nmax_categories = 3\n",
    );
    let server = site.start(3);
    let (mut sender, full) = (Sender::to(&server), [b'x'; 1024]);
    sender.log("a", &[full; 9]);
    assert_refused(
        sender.try_log(&[(b"a", b"small"), (b"b", &[0; 1025])]),
        "logs.max_message_size",
    );
    assert_refused(sender.try_log(&[(&b"a"[..], &full[..]); 5000]), "logs.max_call_size");
    let names = [b"a", b"b", b"c", b"d"].map(|name| (&name[..], &b"new"[..]));
    assert_refused(sender.try_log(&names), "logs.max_categories");
    assert_eq!(sender.try_log(&names[..3]), Verdict::Ok);
    assert_eq!(server.messages("a").len(), 10);
    assert_eq!(server.categories().len(), 3);
}

#[test]
fn the_rate_and_the_connections_are_limited_as_in_scribe() {
    let site = Site::with_scribe_conf(&conf("max_msg_per_second=10 max_conn=1"));
    let server = site.start(1);
    let (mut sender, mut taken) = (Sender::to(&server), 0);
    while sender.try_log(&[(&b"web"[..], &b"m"[..]); 5]) == Verdict::Ok {
        taken += 5;
    }
    // A call with more than half the limit is not counted.
    sender.log("web", &["m"; 6]);
    assert_eq!(sender.counter("scribe_overall:denied for rate"), 1);
    assert_eq!(server.messages("web").len(), taken + 6);
    assert_eq!(Sender::to(&server).0.read(&mut [0]).unwrap_or(0), 0);
}

#[test]
fn logs_that_fill_their_share_leave_tuples_working_and_resume_after_a_trim() {
    let site = Site::with_toml("[logs]\nmax_disk = '1MiB'\n");
    let (server, lines) = (site.start(1), noise(1, 1000));
    let entries = Vec::from_iter(lines.iter().map(|line| (&b"flood"[..], line.as_bytes())));
    let (mut sender, mut taken) = (Sender::to(&server), 0);
    while sender.try_log(&entries) == Verdict::Ok {
        taken += lines.len();
        assert!(taken < 500_000, "nothing stops the flood");
    }
    assert!(sender.ask("getStatusDetails", &[]).as_str().unwrap().contains("logs.max_disk"));
    let mut admin = server.admin();
    create_space(&mut admin, 600, "tree");
    admin.insert(600, &tuple![1]).unwrap();
    server.snapshot();
    assert_eq!(server.messages("flood").len(), taken);
    site.log(&["trim", "flood", "--before", "end"]);
    wait_until("calls are taken again", || sender.try_log(&entries[..1]) == Verdict::Ok);
}

#[test]
fn ten_thousand_categories_need_few_descriptors() {
    // Servers inherit it, and no other test here needs more.
    setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
    let site =
        Site::with_toml("[[logs.store]]\ncategory = 'c1*'\ntype = 'file'\nfile_path = '$OUT'\n");
    let names = Vec::from_iter((0..10_000).map(|number| format!("c{number}")));
    let server = site.start(2);
    for names in names.chunks(500) {
        let entries = Vec::from_iter(names.iter().map(|name| (name.as_bytes(), name.as_bytes())));
        assert_eq!(Sender::to(&server).try_log(&entries), Verdict::Ok);
    }
    server.wait_for_stores();
    server.stop();
    let server = site.start(3);
    assert_eq!(server.categories().len(), names.len());
    for name in names.iter().step_by(97) {
        match name.starts_with("c1") {
            true => assert_eq!(site.all_text(name), *name),
            false => assert_eq!(server.messages(name), [name.as_bytes()]),
        }
    }
    assert!(!server.log().contains("WARN"), "{}", server.log());
}
