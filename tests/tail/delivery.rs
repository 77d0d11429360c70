//! Servers that fail, a checkpoint that is damaged, and the alerts for both.

use std::fs;

use crate::mock::Collector;
use crate::server::wait_until;
use crate::site::{Site, numbered, text};

#[test]
fn stored_but_unacknowledged_lines_are_not_stored_twice() {
    let mut site = Site::new(&["*.log"]);
    site.append("app.log", text(0..100_000));
    site.collector.state().is_mute = true;
    site.start();
    site.await_count(1);
    site.kill();
    site.rename("app.log", "app.log.1");
    site.gzip("app.log.1");
    site.append("app.log", text(100_000..100_100));
    site.collector.state().is_mute = false;
    site.finish_with(&numbered(0..100_100));
}

#[test]
fn refusals_keep_the_order_with_roundhouse_and_with_scribe() {
    for is_scribe in [false, true] {
        let mut site = Site::new(&["app.log"]);
        site.collector.state().is_scribe = is_scribe;
        site.collector.state().refuses_every = Some(3);
        site.append("app.log", text(0..200_000));
        site.finish_with(&numbered(0..200_000));
    }
}

#[test]
fn a_refused_category_holds_up_no_other() {
    let mut site = Site::new(&["*.log", "--category", "{name}"]);
    site.collector.state().refused_category = Some("full");
    site.append("full.log", text(100..400_000));
    site.start();
    wait_until("the refusal is reported", || !site.webhook.heard().is_empty());
    site.append("other.log", text(0..100));
    site.await_count(100);
    site.collector.state().refused_category = None;
    site.finish_with(&numbered(0..400_000));
}

#[test]
fn it_fails_over_and_returns_with_one_alert_and_one_recovery() {
    let (mut site, spare) = (Site::new(&["app.log"]), Collector::start());
    site.options.extend(["--to".into(), format!("{},{}", site.collector.address, spare.address)]);
    site.collector.state().is_down = true;
    site.append("app.log", text(100..200));
    site.start();
    wait_until("the alert arrives", || !site.webhook.heard().is_empty() && spare.count() == 100);
    site.stop();
    site.start();
    site.collector.state().is_down = false;
    wait_until("the recovery notice arrives", || site.webhook.heard().len() > 1);
    site.append("app.log", text(0..100));
    site.finish_with(&numbered(0..100));
    assert_eq!(spare.texts(), numbered(100..200));
    assert_eq!(site.webhook.heard(), ["destination_down raised", "destination_down recovered"]);
    assert_eq!(site.webhook.posts()[0]["problems"][0]["name"], site.collector.address);
}

#[test]
fn a_running_agent_returns_to_the_preferred_server() {
    let (mut site, spare) = (Site::new(&["app.log"]), Collector::start());
    site.options.extend(["--to".into(), format!("{},{}", site.collector.address, spare.address)]);
    site.append("app.log", text(0..100));
    site.start();
    site.await_count(100);
    site.collector.state().is_down = true;
    wait_until("the alert arrives", || !site.webhook.heard().is_empty());
    site.append("app.log", "meanwhile\n");
    wait_until("the spare has the line", || spare.texts().contains(&"meanwhile".into()));
    site.collector.state().is_down = false;
    wait_until("the recovery notice arrives", || site.webhook.heard().len() > 1);
    site.append("app.log", text(100..200));
    site.finish_with(&numbered(0..200));
}

#[test]
fn a_damaged_copy_of_the_checkpoint_is_reported_and_the_other_used() {
    let harms: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.fill(0),
        |bytes| bytes.truncate(40),
        |bytes| bytes.truncate(100_000),
        |bytes| bytes[30] ^= 1,
    ];
    for (harm, name) in harms.iter().zip(["a", "b", "a", "b"]) {
        let mut site = Site::new(&["app.log"]);
        site.append("app.log", text(0..100));
        site.run_once();
        let path = site.path(&format!("../state/checkpoint.{name}"));
        let mut bytes = fs::read(&path).unwrap();
        harm(&mut bytes);
        fs::write(path, bytes).unwrap();
        site.append("app.log", text(100..200));
        site.finish_with(&numbered(0..200));
        assert_eq!(site.webhook.heard(), ["checkpoint_damaged happened"]);
    }
}

#[test]
fn an_old_or_unusable_checkpoint_repeats_lines_and_skips_none() {
    for is_zeroed in [false, true] {
        let mut site = Site::new(&["app.log"]);
        site.append("app.log", text(0..100));
        site.run_once();
        let paths = ["a", "b"].map(|name| site.path(&format!("../state/checkpoint.{name}")));
        let old = if is_zeroed { vec![0; 4096] } else { fs::read(&paths[0]).unwrap() };
        site.append("app.log", text(100..200));
        site.run_once();
        paths.iter().for_each(|path| fs::write(path, &old).unwrap());
        site.append("app.log", text(200..300));
        site.finish_with(
            &[numbered(0..200), numbered(if is_zeroed { 0 } else { 100 }..300)].concat(),
        );
    }
}

#[test]
fn a_copied_state_folder_is_another_producer() {
    let mut site = Site::new(&["*.log"]);
    site.append("a.log", text(0..100));
    site.start();
    site.await_count(100);
    let mut clone = Site::new(&["*.log", "--to", &site.collector.address]);
    for name in ["../state/checkpoint.a", "../state/checkpoint.b"] {
        clone.append(name, fs::read(site.path(name)).unwrap());
    }
    clone.append("b.log", text(100..200));
    clone.run_once();
    site.append("a.log", text(200..300));
    site.finish_with(&numbered(0..300));
}

#[test]
fn a_second_agent_is_kept_out_of_the_state_folder() {
    let mut site = Site::new(&["app.log"]);
    site.append("app.log", text(0..1));
    site.start();
    site.await_count(1);
    assert_eq!(site.command().status().unwrap().code(), Some(1));
    assert!(site.log().contains("another agent uses"));
}
