//! Logins, TLS, and what cannot be in a set.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use roundhouse_formats::iproto::{kind, request};
use roundhouse_formats::replication::{Kind, Versions, encode, frame};

use crate::node::{Node, leader};
use crate::support::server::{assert_succeeds, roundhouse, scratch, wait_until};

/// Starts a server that never gets to join, and waits until its log says why.
fn assert_cannot_join(source: &str, why: &str) {
    let folder = scratch();
    let log = folder.path().join("log");
    let mut command = roundhouse();
    command.args([
        "serve",
        "--listen",
        "off",
        "--http",
        "off",
        "--scribe",
        "off",
        "--replica-of",
        source,
    ]);
    command.arg("--data").arg(folder.path().join("data")).stdout(Stdio::null());
    let mut process = command.stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
    wait_until("it gives a reason", || fs::read_to_string(&log).unwrap().ends_with('\n'));
    process.kill().and_then(|()| process.wait()).unwrap();
    let log = fs::read_to_string(&log).unwrap();
    assert!(log.contains(why) && !log.contains("secret"), "{log}");
}

#[test]
fn a_replica_needs_a_password_and_the_right_to_read_and_write_all() {
    let leader = leader(1, "");
    leader.eval("box.schema.user.create('r', {password = 'secret'}) box.schema.user.grant('r', 'read', 'universe')");
    assert_cannot_join(&format!("r:no secret@{}", leader.address()), "password is wrong");
    assert_cannot_join(&format!("r:secret@{}", leader.address()), "denied");
    assert!(leader.status()["role"].is_nil());
    leader.eval("box.schema.user.grant('r', 'write', 'universe')");
    let replica =
        Node::new(1, "").with(&["--replica-of", &format!("r:secret@{}", leader.address())]);
    replica.started().assert_becomes_like(&leader);
}

#[test]
fn what_cannot_be_replicated_is_refused_by_name() {
    let mut unsynced = Node::new(1, "wal_mode = \"write\"").started();
    assert_cannot_join(&unsynced.address(), "wal_mode");
    unsynced.stop();
    let leader = leader(1, "");
    assert!(unsynced.replica_of(&leader).try_start().unwrap_err().contains("wal_mode"));

    let mut in_folder =
        Node::new(1, "[[mount]]\npath = \"nowhere\"\nvolume = \"photos\"").replica_of(&leader);
    assert!(in_folder.try_start().unwrap_err().contains("photos"));
    let mut has_data = crate::node::leader(1, "");
    has_data.stop();
    assert!(has_data.replica_of(&leader).try_start().unwrap_err().contains("empty data folder"));
    assert!(Node::new(1, "").with(&["--async"]).try_start().unwrap_err().contains("--replica-of"));
    assert!(
        Node::new(1, "")
            .with(&["--etcd", "ftp://x"])
            .try_start()
            .unwrap_err()
            .contains("not an address of etcd")
    );
}

#[test]
fn a_replica_keeps_its_data_when_its_leader_comes_back_empty() {
    let mut leader = leader(1, "");
    let replica = Node::new(1, "").replica_of(&leader).started();
    leader.eval("box.space.s:insert{1}");
    replica.wait_for_position_of(&leader);
    leader.kill();
    fs::remove_dir_all(leader.data()).unwrap();
    leader.start();
    replica.wait_for("it refuses", |status| {
        status["problem"].to_string().contains("another replica set")
    });
    assert_eq!(replica.eval("return box.space.s:count()"), 1.into());
}

#[test]
fn members_speak_tls_and_show_their_own_certificates() {
    let (mut leader, mut replica, files) = (Node::new(2, ""), Node::new(1, ""), scratch());
    let signed =
        rcgen::generate_simple_self_signed([leader.host.clone(), replica.host.clone()]).unwrap();
    let (certificate, key) = (files.path().join("certificate.pem"), files.path().join("key.pem"));
    fs::write(&certificate, signed.cert.pem()).unwrap();
    fs::write(&key, signed.signing_key.serialize_pem()).unwrap();
    let config = format!(
        "[tls]\ncertificate = {certificate:?}\nkey = {key:?}\nclient_ca = {certificate:?}\n[replication]\ntls_ca = {certificate:?}"
    );
    [&leader, &replica]
        .iter()
        .for_each(|it| fs::write(it.folder.path().join("config.toml"), &config).unwrap());
    leader.start();
    leader.eval("box.schema.space.create('s'):create_index('primary')");
    replica = replica.replica_of(&leader).started();
    replica.wait_in_sync(2);
    leader.eval("for i = 1, 3 do box.space.s:insert{i, require('digest').urandom(3e6)} end");
    assert_succeeds(replica.command(&["promote"]));
    replica.eval("box.space.s:delete(1)");
    leader.assert_becomes_like(&replica);
}

#[test]
fn a_link_that_sends_nonsense_is_closed_and_harms_nothing() {
    let leader = leader(1, "");
    let versions = |versions: Versions, then: &[u8]| {
        let mut bytes = Vec::new();
        frame(Kind::Record, &encode(&versions), &mut bytes);
        [&bytes, then].concat()
    };
    for (sent, why) in [
        (versions(Versions { oldest_protocol: 9, newest_protocol: 9 }, &[]), "protocols"),
        (versions(Versions::OWN, &[0xff, 0xff, 0xff, 0x7f, 0]), "over the limit"),
        (versions(Versions::OWN, &[1, 0, 0, 0, 77, 0]), "unknown kind"),
        (versions(Versions::OWN, &[1, 0, 0, 0, 0, 0xc1]), "cannot be decoded"),
    ] {
        let (mut client, mut link) = (leader.server().admin(), Vec::new());
        request::encode(kind::LINK, 0, &mut link, |body| body.push(0x80));
        let mut socket = TcpStream::from({
            client.send(&link).unwrap();
            client.into_socket()
        });
        let mut heard = Vec::new();
        wait_until("the server says its versions", || {
            let mut byte = [0];
            socket.read_exact(&mut byte).unwrap();
            heard.extend(byte);
            heard.ends_with(&encode(&Versions::OWN))
        });
        socket.write_all(&sent).unwrap();
        socket.read_to_end(&mut heard).unwrap();
        assert!(String::from_utf8_lossy(&heard).contains(why), "{why}");
    }
    leader.eval("box.space.s:insert{1}");
}
