//! The agent and real servers together.

use std::path::Path;

use crate::mock::Webhook;
use crate::server::{Server, roundhouse, scratch, wait_until};
use crate::site::{Site, text};

fn stored(data: &Path) -> String {
    let output = roundhouse().args(["log", "read", "app", "--data"]).arg(data).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn kills_of_either_side_lose_and_repeat_nothing() {
    let folder = scratch();
    let (data, socket) = (folder.path().join("data"), folder.path().join("scribe"));
    let socket = socket.to_str().unwrap();
    let start = || Server::start(&data, 2, &["--scribe", socket]);
    let (mut site, mut server) = (Site::new(&["app.log", "--to", socket]), start());
    site.start();
    for round in 0..6 {
        site.append("app.log", text(round * 20_000..(round + 1) * 20_000));
        wait_until("some of it is stored", || stored(&data).lines().count() > round * 20_000);
        if round % 2 == 0 {
            site.kill();
            site.start();
        } else {
            server.kill();
            server = start();
        }
    }
    site.kill();
    site.run_once();
    assert!(stored(&data) == text(0..120_000));
}

#[test]
fn a_relay_posts_one_alert_and_one_recovery_for_its_next_hop() {
    let (mut site, webhook, folder) = (Site::new(&["app.log"]), Webhook::start(), scratch());
    let (host, port) = site.collector.address.split_once(':').unwrap();
    let store = format!("type = 'network'\nremote_host = '{host}'\nremote_port = {port}");
    site.append("../relay.toml", format!("[[logs.store]]\ncategory = 'default'\n{store}"));
    site.collector.state().is_down = true;
    let config = site.path("../relay.toml");
    let options = ["--config", config.to_str().unwrap(), "--alert-webhook", &webhook.url];
    let relay =
        Server::start(folder.path(), 1, &[&options[..], &["--alert-delay", "300ms"]].concat());
    site.options.extend(["--to".into(), relay.scribe.clone()]);
    site.append("app.log", text(0..100));
    site.run_once();
    wait_until("the alert arrives", || !webhook.heard().is_empty());
    site.collector.state().is_down = false;
    site.await_count(100);
    wait_until("the recovery notice arrives", || webhook.heard().len() > 1);
    assert_eq!(webhook.heard(), ["destination_down raised", "destination_down recovered"]);
    assert_eq!(webhook.posts()[0]["role"], "server");
}
