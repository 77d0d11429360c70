//! Syslog, plain lines, HTTP lines, `_bulk` and OTLP, from the socket to what is read back.

use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};

use base64::Engine;
use roundhouse_formats::inputs::otlp;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::server::{PASSWORD, PATIENCE, Server, scratch, wait_until};

const JSON: &str = "Content-Type: application/json";
const GZIP: &str = "Content-Encoding: gzip";

struct Collector {
    server: Server,
    folder: TempDir,
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn export(body: &str) -> Vec<u8> {
    let record = json!({"timeUnixNano": "1000000001", "body": {"stringValue": body}});
    json!({"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}).to_string().into()
}

impl Collector {
    fn start(folder: TempDir, config: &str) -> Self {
        let file = folder.path().join("config");
        std::fs::write(&file, config).unwrap();
        let options =
            ["--config", file.to_str().unwrap(), "--http", "0", "--syslog", "0", "--lines", "0"];
        Self { server: Server::start(&folder.path().join("data"), 2, &options), folder }
    }

    fn kill_and_start(self, config: &str) -> Self {
        self.server.kill();
        Self::start(self.folder, config)
    }

    fn connect(&self, protocol: &str) -> TcpStream {
        let socket = TcpStream::connect(&self.server.addresses[protocol]).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    fn send_datagram(&self, protocol: &str, bytes: &[u8]) {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.send_to(bytes, &self.server.addresses[protocol]).unwrap();
    }

    /// The status, head and body of the reply. The login is `admin`'s, unless `headers` has one.
    fn ask(&self, line: &str, headers: &[&str], body: &[u8]) -> (u16, String, String) {
        let login = base64::prelude::BASE64_STANDARD.encode(format!("admin:{PASSWORD}"));
        let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
        let head = format!(
            "{line} HTTP/1.0\r\n{headers}Authorization: Basic {login}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        let (mut socket, mut reply) = (self.connect("http"), Vec::new());
        socket.write_all(&[head.as_bytes(), body].concat()).unwrap();
        socket.read_to_end(&mut reply).unwrap();
        let reply = String::from_utf8_lossy(&reply);
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), head.into(), body.into())
    }

    fn read(&self, category: &str) -> String {
        let (status, _, body) = self.ask(&format!("GET /logs/{category}"), &[], b"");
        if status == 404 { String::new() } else { body }
    }

    #[track_caller]
    fn expect(&self, category: &str, text: &str) {
        wait_until("the lines are stored", || self.read(category).len() >= text.len());
        assert_eq!(self.read(category), text);
    }
}

#[test]
fn syslog_is_kept_whole_under_the_category_that_its_header_gives() {
    let collector = Collector::start(scratch(), "inputs.syslog_category = '{facility}.{app}'");
    let (old, new) =
        ("<38>Feb  5 10:00:00 web1 sshd[12]: in", "<38>1 - web1 sshd - - [a b=\"c\"] x\ny");
    let frames = format!("{old}\r\n{} {new}<14>cron: other\n{old}", new.len());
    collector.connect("syslog").write_all(frames.as_bytes()).unwrap();
    collector.expect("auth.sshd", &format!("{old}\n{new}\n{old}\n"));
    collector.send_datagram("syslog", b"<14>cron: by UDP\n");
    collector.send_datagram("syslog", &gzip(b"<14>cron: packed"));
    wait_until("all are stored", || collector.read("user.cron").lines().count() == 3);
    assert!(collector.read("user.cron").contains("<14>cron: by UDP\n"));
    assert!(collector.read("user.cron").contains("<14>cron: packed\n"));
}

#[test]
fn a_line_above_the_limit_is_cut_and_a_datagram_above_it_is_counted() {
    let collector = Collector::start(scratch(), "inputs.max_line_size = 16");
    collector
        .connect("lines")
        .write_all(&gzip(b"\xef\xbb\xbfa\r\n\n0123456789abcdefgh\nz"))
        .unwrap();
    collector.expect("lines", "a\n\n0123456789abcdef\ngh\nz\n");
    collector.send_datagram("lines", b"0123456789abcdefgh");
    collector.send_datagram("lines", b"one\ntwo");
    collector.expect("lines", "a\n\n0123456789abcdef\ngh\nz\none\ntwo\n");
    let metrics = collector.ask("GET /metrics", &[], b"").2;
    assert!(metrics.contains("\nroundhouse_log_dropped_datagrams_total 1\n"));
    assert!(metrics.contains("\nroundhouse_log_messages_total{category=\"lines\"} 7\n"));
}

#[test]
fn what_http_acknowledges_survives_a_kill() {
    let collector = Collector::start(scratch(), "");
    let bulk = "{\"index\":{}}\n{\"a\":1}\n{\"create\":{\"_index\":\"b\"}}\n{\"b\":2}\n{\"index\":{}}\n[3]\n";
    let protobuf = otlp::to_protobuf(&export("proto")).unwrap();
    let requests: [(_, &[_], &[u8]); 6] = [
        ("/logs/a%2Fb", &[], b"one\r\ntwo"),
        ("/logs/a%2Fb?whole=true", &[GZIP], &gzip(b"three\n3")),
        ("/logs/a%2Fb", &["Content-Type: application/x-ndjson"], b"{\"n\": 4}\n\n5\n"),
        ("/v1/logs", &[JSON], &export("json")),
        ("/v1/logs", &["Content-Type: application/x-protobuf", GZIP], &gzip(&protobuf)),
        ("/logs/_bulk", &[JSON], bulk.as_bytes()),
    ];
    let replies =
        requests.map(|(path, headers, body)| collector.ask(&format!("POST {path}"), headers, body));
    assert_eq!(replies.each_ref().map(|reply| reply.0), [200; 6]);
    let items = serde_json::from_str::<Value>(&replies[5].2).unwrap()["items"].take();
    let statuses = [&items[0]["index"], &items[1]["create"], &items[2]["index"]];
    assert_eq!(statuses.map(|item| &item["status"]), [201, 201, 400]);

    let collector = collector.kill_and_start("");
    assert_eq!(collector.read("a%2Fb"), "one\ntwo\nthree\n3\n{\"n\": 4}\n5\n");
    assert_eq!([collector.read("logs"), collector.read("b")], ["{\"a\":1}\n", "{\"b\":2}\n"]);
    let record =
        |body| format!("{{\"time\":\"1970-01-01T00:00:01.000000001Z\",\"body\":\"{body}\"}}\n");
    assert_eq!(collector.read("otlp"), record("json") + &record("proto"));
}

#[test]
fn a_bad_request_names_its_cause_and_stores_nothing() {
    let collector =
        Collector::start(scratch(), "[logs]\nmax_call_size = 4000\nmax_message_size = 100");
    let cases: [(_, &[_], &[u8], _, _); 10] = [
        ("/logs/a", &["Authorization: Basic YTpi"], b"", 401, "password"),
        ("/logs/a", &["Origin: http://other.example"], b"", 403, "another site"),
        ("/logs/a", &[JSON], b"{}\n{", 400, "line 2 is not JSON"),
        ("/logs/a", &[GZIP], b"plain", 400, "gzip data is damaged"),
        ("/logs/a", &[GZIP], &gzip(&[b'\n'; 4001]), 413, "limit of 4000 bytes"),
        ("/logs/a", &["Content-Encoding: br"], b"", 415, "gzip"),
        ("/logs/a", &[], &[b'x'; 101], 413, "max_message_size"),
        (
            "/a/_bulk",
            &[],
            b"{\"index\":{}}\n{}\n{\"index\":{}}\n",
            400,
            "no document follows line 3",
        ),
        ("/v1/logs", &[], b"", 415, "Content-Type"),
        ("/v1/logs", &["Content-Type: application/x-protobuf"], b"\x0a\x7f", 400, "protobuf"),
    ];
    for (path, headers, body, status, cause) in cases {
        let reply = collector.ask(&format!("POST {path}"), headers, body);
        assert!(reply.0 == status && reply.2.contains(cause), "{cause}: {reply:?}");
    }
    assert_eq!(collector.ask("GET /logs", &[], b"").2, "[]\n");
}

#[test]
fn each_input_holds_its_sender_back_in_its_own_way() {
    let folder = scratch();
    let (blocked, line) = (folder.path().join("blocked"), "x".repeat(999) + "\n");
    // A file in the place of the store's folder makes the backlog grow.
    std::fs::write(&blocked, "").unwrap();
    let store =
        format!("category = 'default'\ntype = 'file'\nfile_path = {blocked:?}\nadd_newlines = 1");
    let config = format!("[logs]\nmax_spool_size = 10\n[[logs.store]]\n{store}");
    let collector = Collector::start(folder, &config);
    let requests: [(_, &[u8], _); 3] = [
        ("POST /logs/lines", line.as_bytes(), 429),
        ("POST /a/_bulk", b"{\"index\":{}}\n{\"message\": \"long enough\"}\n", 429),
        ("POST /v1/logs", &export("long enough"), 503),
    ];
    for (request, body, status) in requests {
        let headers = if status == 503 { &[JSON][..] } else { &[] };
        assert_eq!(collector.ask(request, headers, body).0, 200);
        let (refused, head, _) = collector.ask(request, headers, body);
        assert!(refused == status && head.contains("retry-after: 1"), "{head}");
    }

    let (mut sender, mut sent) = (collector.connect("lines"), line.len());
    sender.set_write_timeout(Some(std::time::Duration::from_millis(300))).unwrap();
    while let Ok(len) = sender.write(&line.as_bytes()[sent % line.len()..]) {
        sent += len;
        assert!(sent < 64 << 20, "the server reads on");
    }
    drop(sender);
    std::fs::remove_file(&blocked).unwrap();
    let file = blocked.join("lines/lines_00000");
    wait_until("all lines are in the file", || {
        file.metadata().is_ok_and(|file| file.len() as usize >= sent)
    });
}

#[test]
fn a_port_with_no_login_needs_a_list_of_networks_and_tls_a_certificate() {
    for (options, cause) in [
        (["--syslog", "0.0.0.0:0"], "only with --allow"),
        (["--lines-tls", "0"], "needs --tls-certificate"),
        (["--syslog-category", "{pid}"], "may hold only"),
    ] {
        let refusal = Server::try_start(scratch().path(), 1, &options).err().unwrap();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
