//! Metrics, the dashboard's guard, readiness, the JSON log, and the files that are made for operators.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use roundhouse_formats::config::Config;
use roundhouse_formats::tuple;
use roundhouse_server::LAYOUT;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::schema::{call, create_space};
use crate::support::server::{
    PATIENCE, Server, assert_succeeds, core_list, roundhouse, run, scratch, wait_until,
};

struct Watched {
    server: Server,
    folder: TempDir,
}

impl Watched {
    fn start(config: &str) -> Self {
        let folder = scratch();
        let [data, file, http] = ["data", "config", "http"].map(|name| folder.path().join(name));
        fs::write(&file, config).unwrap();
        let options = ["--config", file.to_str().unwrap(), "--http", http.to_str().unwrap()];
        Self { server: Server::start(&data, 3, &options), folder }
    }

    fn get(&self, path: &str, headers: &[&str]) -> (u16, String) {
        let mut socket = UnixStream::connect(self.folder.path().join("http")).unwrap();
        let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
        write!(socket, "GET {path} HTTP/1.0\r\n{headers}\r\n").unwrap();
        let mut reply = String::new();
        socket.read_to_string(&mut reply).unwrap();
        (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
    }

    fn metrics(&self) -> BTreeMap<String, f64> {
        let (_, text) = self.get("/metrics", &[]);
        let series = text.lines().filter(|line| !line.starts_with('#'));
        let pairs = series.map(|line| line.rsplit_once(' ').unwrap());
        pairs
            .map(|(name, value)| (name.replace("roundhouse_", ""), value.parse().unwrap()))
            .collect()
    }
}

#[test]
fn every_request_is_counted_once_whichever_way_it_takes() {
    let watched = Watched::start("");
    let mut clients = [(); 3].map(|()| watched.server.admin());
    [600, 601, 602].into_iter().for_each(|space| create_space(&mut clients[0], space, "tree"));
    clients[0].eval("box.space[602]:on_replace(function() end)", &tuple![]).unwrap();
    let before = watched.metrics();
    for (key, client) in clients.iter_mut().enumerate() {
        for space in [600, 601, 602] {
            client.insert(space, &tuple![key]).unwrap();
            client.insert(space, &tuple![key]).unwrap_err();
            client.select(space, 0, &tuple![key]).unwrap();
            client.select(space, 0, &tuple![]).unwrap();
        }
        client.select(999, 0, &tuple![]).unwrap_err();
        client.login("admin", "wrong").unwrap_err();
        client.eval("require('fiber').sleep(0.03)", &tuple![]).unwrap();
        client.send(&call("missing", &tuple![], 1).repeat(50)).unwrap();
        (0..50).for_each(|_| drop(client.receive_frame().unwrap().to_vec()));
    }
    let after = watched.metrics();
    let grown = |name: String| after[&name] - before[&name];
    let expected = [
        ("insert", 18, 9),
        ("select", 21, 3),
        ("auth", 3, 3),
        ("eval", 3, 0),
        ("call", 150, 150),
        ("delete", 0, 0),
    ];
    for (operation, requests, errors) in expected {
        let counted = ["requests_total", "request_duration_seconds_count", "request_errors_total"]
            .map(|name| grown(format!("{name}{{operation=\"{operation}\"}}")));
        assert_eq!(counted, [requests, requests, errors].map(f64::from), "{operation}");
    }
    assert!(grown("request_duration_seconds_sum{operation=\"eval\"}".into()) >= 0.09);
    let of_space = |metric: &str| {
        let series =
            after.iter().filter(|(name, _)| name.starts_with(&format!("space_{metric}{{")));
        Vec::from_iter(series.map(|(_, value)| *value))
    };
    assert_eq!(of_space("tuples"), [3.0; 3]);
    assert_eq!(
        (of_space("core"), of_space("borrowed")),
        (vec![0.0, 1.0, 0.0], vec![0.0, 0.0, 1.0])
    );
    assert!(grown("wal_sync_duration_seconds_count{core=\"1\"}".into()) >= 3.0);
    assert_eq!(grown("wal_batch_bytes_count{core=\"1\"}".into()), 3.0);
}

#[test]
fn many_spaces_make_few_series_that_still_add_up() {
    let watched = Watched::start("wal_mode = 'none'");
    let make = "for n = 1, 130 do
        local space = box.schema.space.create('s' .. n) space:create_index('key') space:insert{n}
    end";
    watched.server.admin().eval(make, &tuple![]).unwrap();
    // A space that is on its way home is on no core for a moment.
    wait_until("all spaces are counted", || {
        let metrics = watched.metrics();
        let tuples =
            Vec::from_iter(metrics.iter().filter(|(name, _)| name.starts_with("space_tuples")));
        assert!(tuples.len() <= 101);
        tuples.iter().map(|(_, count)| **count).sum::<f64>() == 130.0
    });
}

#[test]
fn a_stuck_core_is_reported_and_holds_up_no_scrape() {
    let watched = Watched::start("[lua]\ntime_limit = 0");
    let (release, mut client) = (watched.folder.path().join("release"), watched.server.admin());
    std::thread::scope(|scope| {
        let arguments = tuple![release.to_str().unwrap()];
        scope.spawn(move || client.eval("while not io.open(...) do end", &arguments).unwrap());
        wait_until("the core is missed", || {
            watched.metrics()["core_unresponsive_seconds{core=\"0\"}"] > 0.0
        });
        fs::write(&release, "").unwrap();
    });
    wait_until("the core is back", || {
        watched.metrics()["core_unresponsive_seconds{core=\"0\"}"] == 0.0
    });
    assert!(watched.metrics()["core_stalls_total{core=\"0\"}"] >= 1.0);
}

#[test]
fn the_age_of_the_backup_is_kept_on_disk() {
    let watched = Watched::start("");
    let (data, two_days) = (watched.folder.path().join("data"), Duration::from_secs(172_800));
    for (file, backup) in [("lock", "first"), ("last-backup", "second")] {
        fs::File::open(data.join(file))
            .unwrap()
            .set_modified(SystemTime::now() - two_days)
            .unwrap();
        assert!(watched.metrics()["backup_age_seconds"] >= two_days.as_secs_f64());
        assert_succeeds(run("backup", &data, Some(&watched.folder.path().join(backup))));
        assert!(watched.metrics()["backup_age_seconds"] < PATIENCE.as_secs_f64());
    }
}

#[test]
fn other_sites_get_nothing_from_the_dashboard() {
    let watched = Watched::start("http_hosts = ['DB.example.org']");
    let cases: [(&[&str], u16, u16); 12] = [
        (&["Host: 127.0.0.1:3380"], 200, 200),
        (&["Host: [::1]:3380", "Origin: http://[::1]:3380"], 200, 200),
        (&["Host: LocalHost"], 200, 200),
        (&["Host: db.example.org:8443"], 200, 200),
        (&["Host: 127.0.0.1:3380", "Origin: https://db.example.org"], 200, 200),
        (&["Host: other.example"], 403, 200),
        (&["Host: localhost.other.example"], 403, 200),
        (&["Host: not a name"], 403, 200),
        (&["Host: other.example", "Origin: http://other.example"], 403, 403),
        (&["Host: 127.0.0.1:3380", "Origin: http://other.example"], 403, 403),
        (&["Host: 127.0.0.1:3380", "Origin: http://127.0.0.1:8000"], 403, 403),
        (&["Host: 127.0.0.1:3380", "Origin: null"], 403, 403),
    ];
    for (headers, dashboard, open) in cases {
        let paths = ["/", "/dashboard/dashboard.js", "/dashboard/spaces/5m", "/metrics", "/ready"];
        let statuses = paths.map(|path| watched.get(path, headers).0);
        assert_eq!(statuses, [dashboard, dashboard, dashboard, open, open], "{headers:?}");
    }
    assert_eq!(watched.get("/dashboard/nothing/5m", &[]).0, 404);
    assert_eq!(watched.get("/dashboard/cores/1y", &[]).0, 400);
}

#[test]
fn systemd_hears_of_readiness_and_the_log_can_be_json() {
    let folder = scratch();
    let socket = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&socket).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let serve = || {
        let mut command = roundhouse();
        command.args(["serve", "--cores", &core_list(1), "--listen", "off", "--http", "off"]);
        command.args(["--log-format", "json"]).current_dir(&folder).env("NOTIFY_SOCKET", &socket);
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let hear = || {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap_or(0);
        String::from_utf8_lossy(&message[..length]).trim().to_owned()
    };
    let log = |server: std::process::Child| -> Vec<Value> {
        let text = String::from_utf8(server.wait_with_output().unwrap().stderr).unwrap();
        text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    };
    let (server, first) = (serve(), hear());
    let (status, refused) =
        (run("status", &folder.path().join("roundhouse-data"), None), serve().wait_with_output());
    nix::sys::signal::kill(
        nix::unistd::Pid::from_raw(server.id() as i32),
        nix::sys::signal::SIGTERM,
    )
    .unwrap();
    assert_eq!([first, hear()], ["READY=1", "STOPPING=1"]);
    assert_succeeds(status);
    let refused: Value = serde_json::from_slice(&refused.unwrap().stderr).unwrap();
    assert!(refused["level"] == "ERROR" && refused["message"].as_str().unwrap().contains("locked"));
    assert!(log(server).iter().any(|line| line["message"] == "ready" && line["cores"] == 1));
}

fn docs(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("docs").join(name)
}

#[test]
fn the_files_for_operators_match_the_server() {
    let read = |name| fs::read_to_string(docs(name)).unwrap();
    for (kind, file) in [("grafana", "deploy/grafana.json"), ("alerts", "deploy/alerts.yml")] {
        let made = roundhouse().args(["generate", kind]).output().unwrap().stdout;
        assert!(made == read(file).as_bytes(), "run: roundhouse generate {kind} > docs/{file}");
    }
    let runbook = read("runbook.md");
    for alert in LAYOUT.rules.iter().map(|rule| rule.alert).chain(["RoundhouseDown"]) {
        assert!(runbook.contains(&format!("\n## {alert}\n")), "the runbook lacks {alert}");
    }
    let packaged = read("deploy/roundhouse.toml");
    assert_eq!(Config::parse(&packaged).unwrap().data, Some("/var/lib/roundhouse".into()));
    let switched_on = packaged
        .lines()
        .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line));
    let all = Config::parse(&Vec::from_iter(switched_on).join("\n")).unwrap();
    assert_eq!((all.snapshot, all.lua), (Config::default().snapshot, Config::default().lua));
}

#[test]
fn the_doctor_times_the_disk_leaves_nothing_and_says_what_to_fix() {
    let folder = scratch();
    let doctor = |data: &Path| {
        let mut command = std::process::Command::new("sh");
        command.args([
            "-c",
            r#"ulimit -n 1000 && exec "$@""#,
            "-",
            env!("CARGO_BIN_EXE_roundhouse"),
        ]);
        let output = command.args(["doctor", "--json", "--data"]).arg(data).output().unwrap();
        let findings: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        let by_name =
            findings.into_iter().map(|found| (found["check"].as_str().unwrap().to_owned(), found));
        (output.status.success(), BTreeMap::from_iter(by_name))
    };
    let (is_fit, findings) = doctor(&folder.path().join("not/yet/made"));
    assert!(is_fit && findings["io_uring"]["status"] == "ok", "{findings:?}");
    assert!(findings["sync time"]["found"].as_str().unwrap().contains("for a synced write"));
    assert!(findings["open files"]["fix"].as_str().unwrap().contains("LimitNOFILE"));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    fs::write(folder.path().join("file"), "").unwrap();
    let (is_fit, findings) = doctor(&folder.path().join("file"));
    assert!(!is_fit && findings["sync time"]["status"] == "fail", "{findings:?}");
}
