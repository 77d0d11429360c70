//! `roundhouse log`, and the same over HTTP.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::site::{Site, noise};
use crate::support::scribe::Sender;
use crate::support::server::{Server, roundhouse};

fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

#[test]
fn a_category_is_read_from_any_offset_or_time_in_memory_and_on_disk() {
    let (site, lines) = (Site::with_toml(""), noise(1, 20_000));
    let mut server = site.start(2);
    for part in lines.chunks(2500) {
        Sender::to(&server).log("web", part);
        std::thread::sleep(Duration::from_millis(3));
    }
    for _ in 0..2 {
        assert!(site.log(&["read", "web"]).lines().eq(&lines));
        for from in [1, 7777, 19_999, 20_000, 30_000] {
            let text = site.log(&["read", "web", "--from", &from.to_string(), "--limit", "3"]);
            assert!(text.lines().eq(lines.iter().skip(from).take(3)), "from {from}");
        }
        let at = |from: &str| {
            json(&site.log(&["read", "web", "--from", from, "--limit", "1", "--json"]))
        };
        for offset in [2500, 12_500, 17_500] {
            assert_eq!(at(at(&offset.to_string())["time"].as_str().unwrap())["offset"], offset);
        }
        assert_eq!(at("1h")["message"], lines[0]);
        server.stop();
        server = site.start(1);
    }
    let missing = site.try_log(&["read", "nothing"]);
    assert!(!missing.status.success() && missing.stderr.ends_with(b"no category \"nothing\"\n"));
}

#[test]
fn lines_are_sent_as_people_save_them_and_other_bytes_as_they_are() {
    let site = Site::with_toml("");
    let server = site.start(1);
    for arguments in [&["lines"][..], &["whole", "--whole"]] {
        let mut command = roundhouse();
        command.args(["log", "send", "--data"]).arg(site.path("data")).args(arguments);
        let mut send = command.stdin(Stdio::piped()).spawn().unwrap();
        send.stdin.take().unwrap().write_all(b"\xef\xbb\xbfone\r\n\xfftwo\nlast").unwrap();
        assert!(send.wait().unwrap().success());
    }
    assert_eq!(server.messages("lines"), [&b"one"[..], b"\xfftwo", b"last"]);
    assert_eq!(server.messages("whole"), [b"\xef\xbb\xbfone\r\n\xfftwo\nlast"]);
    let second = json(&site.log(&["read", "lines", "--from", "1", "--limit", "1", "--json"]));
    assert_eq!(second["base64"], "/3R3bw==");
}

#[test]
fn each_consumer_resumes_where_it_left_off_and_a_follower_waits() {
    let site = Site::with_toml("");
    let server = site.start(2);
    let mut command = roundhouse();
    command.args(["log", "read", "web", "--follow", "--data"]).arg(site.path("data"));
    let mut follower = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut followed = BufReader::new(follower.stdout.take().unwrap()).lines();
    for message in ["1", "2", "3"] {
        site.log(&["send", "web", message]);
        assert_eq!(followed.next().unwrap().unwrap(), message);
    }
    assert_eq!(site.log(&["read", "web", "--consumer", "batch", "--limit", "2"]), "1\n2\n");
    assert_eq!(site.log(&["read", "web", "--consumer", "live"]), "1\n2\n3\n");
    server.kill();
    assert!(!follower.wait().unwrap().success());

    let _server = site.start(3);
    site.log(&["send", "web", "4"]);
    assert_eq!(site.log(&["read", "web", "--consumer", "batch"]), "3\n4\n");
    site.log(&["forget", "web", "batch"]);
    assert_eq!(json(&site.log(&["list", "--json"]))[0]["consumers"], json(r#"{"live": 3}"#));
    site.log(&["trim", "web", "--before", "2"]);
    assert_eq!(site.log(&["read", "web"]), "3\n4\n");
}

#[test]
fn http_sends_reads_lists_and_keeps_offsets_behind_a_login() {
    let site = Site::with_toml("");
    let server = site.start(2);
    let ask = |method, path: &str, body| Server::request(&server, method, path, body);
    assert_eq!(ask("POST", "/logs/a%2Fb", "one\ntwo\nthree\n").0 / 100, 2);
    assert_eq!(ask("GET", "/logs/a%2Fb?from=1&limit=1", ""), (200, "two\n".into()));
    assert_eq!(ask("PUT", "/logs/a%2Fb/consumers/job", "2").0, 204);
    assert_eq!(json(&ask("GET", "/logs/a%2Fb?consumer=job&json=true", "").1)["message"], "three");
    assert_eq!(json(&ask("GET", "/logs", "").1)[0]["category"], "a/b");
    let mistakes = [
        ("GET", "/logs/none", ""),
        ("GET", "/logs/a%2Fb?from=soon", ""),
        ("PUT", "/logs/a%2Fb/consumers/job", "9"),
    ];
    assert_eq!(mistakes.map(|(method, path, body)| ask(method, path, body).0), [404, 400, 400]);
    assert_eq!(json(&ask("DELETE", "/logs/a%2Fb?before=1", "").1)["before"], 1);

    let mut followed = server.begin_request("GET", "/logs/a%2Fb?from=end&follow=true", "").lines();
    followed.find(|line| line.as_ref().unwrap().is_empty());
    Sender::to(&server).log("a/b", &["four"]);
    assert_eq!(followed.next().unwrap().unwrap(), "four");

    for path in ["/logs", "/logs/a%2Fb"] {
        let mut guest = std::net::TcpStream::connect(&server.http).unwrap();
        write!(guest, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        assert!(BufReader::new(guest).lines().next().unwrap().unwrap().contains("401"));
    }
}
