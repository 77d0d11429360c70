//! The documented programs, under concurrent clients and through a kill.

use std::path::Path;

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_io::client::Client;

use crate::support::server::{Server, scratch, wait_until};

const CLIENTS: u64 = 4;

fn serve(example: &str, data: &Path) -> Server {
    let program = format!("{}/docs/examples/{example}.lua", env!("CARGO_MANIFEST_DIR"));
    Server::start(data, 4, &[&program])
}

fn after_kill(server: Server, example: &str, data: &Path) -> Server {
    server.kill();
    serve(example, data)
}

fn call(client: &mut Client, function: &str, arguments: Value) -> Value {
    client.call(function, &arguments).unwrap().into()
}

/// Each client takes `steps` of the numbers from 0, and all run at once.
fn concurrently(server: &Server, steps: u64, step: impl Fn(&mut Client, u64) + Sync) {
    std::thread::scope(|scope| {
        for first in (0..CLIENTS).map(|client| client * steps) {
            let (mut client, step) = (server.admin(), &step);
            scope.spawn(move || (first..first + steps).for_each(|at| step(&mut client, at)));
        }
    });
}

#[test]
fn the_fifo_loses_no_push_and_keeps_the_newest_ten() {
    let data = scratch();
    let server = serve("fifo", data.path());
    concurrently(&server, 2, |client, item| drop(call(client, "fifo_push", tuple![1, item])));
    let mut client = server.admin();
    for item in 0..25 {
        call(&mut client, "fifo_push", tuple![2, item]);
    }

    let server = after_kill(server, "fifo", data.path());
    let items = |user| -> Vec<_> {
        let reply = call(&mut server.admin(), "fifo_items", tuple![user]);
        reply[0].as_array().unwrap().iter().map(|item| item.as_u64().unwrap()).collect()
    };
    let mut raced = items(1);
    raced.sort();
    assert_eq!(raced, Vec::from_iter(0..2 * CLIENTS));
    assert_eq!(items(2), Vec::from_iter((15..25).rev()));
    assert!(items(3).is_empty());
}

#[test]
fn every_notification_is_counted_once() {
    let data = scratch();
    let server = serve("notifications", data.path());
    concurrently(&server, 25, |client, item| {
        let reply = call(client, "notify_push", tuple![1, item]);
        let (feed, unread) = (reply[0].as_array().unwrap(), reply[1].as_u64().unwrap());
        assert_eq!((feed[1].as_u64(), feed.len() as u64), (Some(item), 1 + unread.min(10)));
    });

    let server = after_kill(server, "notifications", data.path());
    for unread in [25 * CLIENTS, 0] {
        let reply = call(&mut server.admin(), "notify_read", tuple![1]);
        assert_eq!((reply[0].as_array().unwrap().len(), reply[1].as_u64()), (10, Some(unread)));
    }
}

#[test]
fn a_session_lasts_until_it_expires_or_is_closed() {
    let data = scratch();
    let server = serve("sessions", data.path());
    let token = call(&mut server.admin(), "session_open", tuple!["ada", 3600]);
    let expired = call(&mut server.admin(), "session_open", tuple!["bob", 0]);
    assert_eq!(call(&mut server.admin(), "session_get", expired), tuple![Value::Nil]);

    let server = after_kill(server, "sessions", data.path());
    let client = &mut server.admin();
    wait_until("the fiber deletes the expired session", || {
        client.eval("return box.space.sessions:len()", &tuple![]).unwrap() == [1.into()]
    });
    assert_eq!(call(client, "session_get", token.clone()), tuple!["ada"]);
    assert_eq!(call(client, "session_close", token.clone()), tuple![true]);
    assert_eq!(call(client, "session_get", token), tuple![Value::Nil]);
}

#[test]
fn transfers_conserve_the_total_whether_or_not_they_fail() {
    let data = scratch();
    let server = serve("transfer", data.path());
    let names = ["ada", "bob", "cy"];
    for name in names {
        call(&mut server.admin(), "account_open", tuple![name, 100]);
    }
    concurrently(&server, 24, |client, step| {
        let [from, to] = [step, step + 1].map(|at| names[at as usize % 3]);
        call(client, "transfer", tuple![from, to, 5]);
        for (arguments, complaint) in [
            (tuple![from, "eve", 5], "there is no account eve"),
            (tuple![from, to, 301], "has too little"),
            (tuple![from, to, -1], "above 0"),
        ] {
            let error = client.call("transfer", &arguments).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
        assert_eq!(call(client, "accounts_total", tuple![]), tuple![300]);
    });

    let server = after_kill(server, "transfer", data.path());
    assert_eq!(call(&mut server.admin(), "transfer", tuple!["ada", "cy", 100]), tuple![0, 200]);
}
