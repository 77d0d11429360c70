//! IPROTO over TLS, with certificates made here.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::time::Duration;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::encode;
use roundhouse_formats::tuple;
use roundhouse_io::client::{Client, ClientError};
use roundhouse_io::tls::{self, Identity};
use tempfile::TempDir;

use crate::support::schema::create_space;
use crate::support::server::{PASSWORD, PATIENCE, Server, assert_succeeds, roundhouse, scratch};

const SPACE: u32 = 512;

/// A folder with `ca.pem`, and a certificate and key that it signed for `server` and for `client`.
struct Files(TempDir);

impl Files {
    fn new() -> Self {
        let (files, mut authority) = (Self(scratch()), CertificateParams::default());
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        fs::write(files.path("ca.pem"), ca.pem()).unwrap();
        for name in ["server", "client"] {
            let (subject, key) =
                (CertificateParams::new(["127.0.0.1".into()]), KeyPair::generate().unwrap());
            let pem = subject.unwrap().signed_by(&key, &ca).unwrap().pem();
            let saved = format!("\u{feff}{}\r\n", pem.replace('\n', "\r\n"));
            fs::write(files.path(&format!("{name}.pem")), saved).unwrap();
            fs::write(files.path(&format!("{name}.key")), key.serialize_pem()).unwrap();
        }
        files
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    fn try_serve(&self, certificate: &str, key: &str, more: &[&str]) -> Result<Server, String> {
        let options = ["--tls-certificate", &self.path(certificate), "--tls-key", &self.path(key)];
        Server::try_start(self.path("data").as_ref(), 2, &[&options, more].concat())
    }

    fn serve(&self, more: &[&str]) -> Server {
        self.try_serve("server.pem", "server.key", more).unwrap()
    }

    fn connect(&self, server: &Server, shown: Option<&Files>) -> Result<Client, ClientError> {
        let paths = shown.map(|files| (files.path("client.pem"), files.path("client.key")));
        let identity = paths.as_ref().map(|(certificate, key)| Identity {
            certificate: Path::new(certificate),
            key: Path::new(key),
        });
        let tls = tls::client(self.path("ca.pem").as_ref(), identity).unwrap();
        let mut client = Client::connect_tls(&server.tls_address, tls)?;
        client.set_timeout(Some(PATIENCE))?;
        client.login("admin", PASSWORD).map(|()| client)
    }
}

#[test]
fn tuples_of_every_size_pass_and_a_stop_is_clean() {
    let files = Files::new();
    let server = files.serve(&[]);
    assert_eq!(server.address, "", "no plain listener is left");
    let mut client = files.connect(&server, None).unwrap();
    create_space(&mut client, SPACE, "tree");
    for bytes in [0, 16_350, 16_384, 65_536, 3 << 20] {
        let row = tuple![1, "x".repeat(bytes)];
        assert_eq!(client.replace(SPACE, &row).unwrap(), [row]);
    }
    assert!(Files::new().connect(&server, None).is_err(), "another authority is not trusted");
    server.stop();
    assert!(client.receive().is_err());
}

#[test]
fn a_client_ca_admits_only_its_own() {
    let files = Files::new();
    let [certificate, key, ca] =
        ["server.pem", "server.key", "ca.pem"].map(|name| files.path(name));
    let config = format!("[tls]\ncertificate = {certificate:?}\nkey = {key:?}\nclient_ca = {ca:?}");
    fs::write(files.path("config"), config).unwrap();
    let server =
        Server::start(files.path("data").as_ref(), 1, &["--config", &files.path("config")]);
    assert!(files.connect(&server, None).is_err());
    assert!(files.connect(&server, Some(&Files::new())).is_err());
    files.connect(&server, Some(&files)).unwrap();
    let mut status = roundhouse();
    status.args(["status", "--tls-ca", &ca, "--server", &format!("admin@{}", server.tls_address)]);
    status.args([
        "--tls-certificate",
        &files.path("client.pem"),
        "--tls-key",
        &files.path("client.key"),
    ]);
    assert_succeeds(status.env("ROUNDHOUSE_PASSWORD", PASSWORD).output().unwrap());
}

#[test]
fn a_bad_file_is_one_line() {
    let files = Files::new();
    fs::write(files.path("cut.pem"), &fs::read(files.path("ca.pem")).unwrap()[..100]).unwrap();
    for (certificate, key, words) in [
        ("absent.pem", "server.key", "absent.pem: No such file"),
        ("cut.pem", "server.key", "cut.pem: its PEM is damaged"),
        ("server.key", "server.key", "no unencrypted certificate"),
        ("server.pem", "server.pem", "no unencrypted key"),
        ("server.pem", "client.key", "client.key: it is not the key of"),
    ] {
        let log = files.try_serve(certificate, key, &[]).err().unwrap();
        assert!(log.contains(words) && log.lines().count() == 1, "{log}");
    }
    let log = Server::try_start(files.0.path(), 1, &["--tls-listen", "127.0.0.1:0"]).err().unwrap();
    assert!(log.contains("both a certificate and a key"), "{log}");
}

#[test]
fn plain_and_stalled_clients_are_dropped_and_harm_no_one() {
    let files = Files::new();
    let server = files.serve(&["--tls-listen", "127.0.0.1:0"]);
    let mut early = files.connect(&server, None).unwrap();
    let openings: [&[u8]; 3] = [b"", b"\x16\x03\x01\x02\x00\x01", b"\x05\x82\x00\x40\x01\x01"];
    let strays = openings.map(|opening| {
        let mut socket = TcpStream::connect(&server.tls_address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(opening).unwrap();
        socket
    });
    drop(TcpStream::connect(&server.tls_address).unwrap());
    create_space(&mut files.connect(&server, None).unwrap(), SPACE, "tree");
    server.admin().insert(SPACE, &tuple![1]).unwrap();
    for mut socket in strays {
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer).unwrap();
        assert!(answer.len() < 16, "at most an alert: {answer:?}");
    }
    assert_eq!(early.select(SPACE, 0, &tuple![]).unwrap(), [tuple![1]]);
}

#[test]
fn a_client_that_does_not_read_is_held_back() {
    let files = Files::new();
    let server = files.serve(&[]);
    let mut client = files.connect(&server, None).unwrap();
    create_space(&mut client, SPACE, "tree");
    client.insert(SPACE, &tuple![1, "x".repeat(100_000)]).unwrap();
    let (key, mut selects) = (&encode(&tuple![1]), Vec::new());
    let select = SpaceRequest { space: SPACE, key, limit: 1, ..Default::default() };
    (0..1000).for_each(|sync| select.encode(kind::SELECT, sync, &mut selects));
    client.set_timeout(Some(Duration::from_millis(300))).unwrap();
    assert!(
        (0..10_000).any(|_| client.send(&selects).is_err()),
        "the server never stopped reading"
    );
    assert_eq!(files.connect(&server, None).unwrap().select(SPACE, 0, &tuple![]).unwrap().len(), 1);
    drop(client);
    server.stop();
}
