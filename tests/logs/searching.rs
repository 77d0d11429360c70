//! `log search`, `export`, `move` and `attach`, the cost view and saved searches.

use std::fs;
use std::io::Read;

use serde_json::{Value, json};

use crate::site::{Site, as_bytes, noise};
use crate::support::scribe::{Sender, files_in};
use crate::support::server::{Server, assert_succeeds, roundhouse, run, scratch, wait_until};

fn with_bucket(bucket: &std::path::Path, more: &str) -> Site {
    Site::with_toml(&format!(
        "[logs.tiers]\nbucket = 'file://{}'\nlevel = 1\n{more}",
        bucket.display()
    ))
}

fn parsed(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Leaves a third of the lines in each tier, oldest in the coldest.
fn spread(site: &Site, server: &Server, category: &str, lines: &[String]) {
    for (part, tier) in lines.chunks(lines.len().div_ceil(3)).zip(["cold", "warm", ""]) {
        Sender::to(server).log(category, part);
        if !tier.is_empty() {
            site.log(&["move", category, "--to", tier]);
        }
    }
}

fn events(count: usize) -> Vec<String> {
    let event = |(at, noise): (usize, &String)| {
        let text = if at % 1000 == 7 { "Disk Full" } else { "disk is not full" };
        json!({ "n": at, "http": { "status": 200 + at % 5 }, "text": text, "noise": noise })
            .to_string()
    };
    noise(1, count).iter().enumerate().map(event).collect()
}

#[test]
fn a_search_finds_the_same_in_every_tier_and_downloads_little() {
    let (bucket, lines) = (scratch(), events(60_000));
    let site = with_bucket(bucket.path(), "cache_size = '0B'");
    let server = site.start(2);
    spread(&site, &server, "web", &lines);
    Sender::to(&server).log("worker", &["disk full on /var", "all is well"]);
    let search = |arguments: &[&str]| site.log(&[&["search"], arguments].concat());
    let every = |step| lines.iter().skip(7).step_by(step);

    assert!(search(&["web"]).lines().eq(&lines));
    assert!(search(&["web", "disk full"]).lines().eq(every(1000)));
    assert!(
        search(&["web", "--field", "http.status=202", "-e", r#""n":\d*007,"#])
            .lines()
            .eq(every(1000).skip(1))
    );
    assert!(search(&["web", "disk full", "--limit", "25"]).lines().eq(every(1000).take(25)));
    assert_eq!(
        search(&["w*", "disk full", "--last", "2"]),
        format!("web: {}\nworker: disk full on /var\n", lines[59_007])
    );
    assert_eq!(search(&["web", "--category", "worker", "disk", "full", "--count"]), "60001\n");
    assert_eq!(search(&["web", "--until", "1h", "--count"]), "0\n");

    let hit = parsed(&search(&["web", "--field", "n=40000", "--json"])).remove(0);
    assert_eq!((&hit["category"], &hit["offset"]), (&json!("web"), &json!(40_000)));
    let (time, counts) = (hit["time"].as_str().unwrap(), search(&["web", "--every", "1s"]));
    assert_eq!(search(&["web", "--until", time, "--count"]), "40000\n");
    assert_eq!(
        counts.lines().map(|it| it[25..].parse::<usize>().unwrap()).sum::<usize>(),
        lines.len()
    );

    let rare = parsed(&lines[9000]).remove(0)["noise"].as_str().unwrap().to_owned();
    let summary = parsed(&search(&["web", &rare, "--count", "--json"])).remove(0);
    let cold_bytes = server.categories()[0]["cold_bytes"].as_u64().unwrap();
    assert!(summary["matches"] == 1 && summary["skipped_blocks"].as_u64() > Some(4), "{summary}");
    assert!(summary["downloaded_bytes"].as_u64().unwrap() < cold_bytes / 2, "{summary}");

    for (arguments, cause) in
        [(&["none"][..], "no category"), (&["web", "-e", "("], "regular expression")]
    {
        let refusal = site.try_log(&[&["search"], arguments].concat());
        assert!(
            !refusal.status.success() && String::from_utf8_lossy(&refusal.stderr).contains(cause)
        );
    }
    let ask = |query: &str| server.request("GET", &format!("/search?{query}"), "");
    assert!(ask("category=web").1.lines().eq(&lines));
    let last = parsed(&ask("category=w*&word=disk+full&since=1h&every=1d&last=1&json=true").1);
    assert_eq!((&last[0]["category"], &last[1]["matches"]), (&json!("worker"), &json!(61)));
    assert_eq!(["category=none", "category=web&wrod=x", ""].map(|it| ask(it).0), [404, 400, 400]);
}

#[test]
fn an_export_writes_compressed_parts_and_a_consumer_goes_on_from_them() {
    let (bucket, lines) = (scratch(), noise(2, 60_000));
    let site = with_bucket(bucket.path(), "");
    let (server, to) = (site.start(1), site.out("").display().to_string());
    spread(&site, &server, "a/b", &lines);
    let export = ["export", "a*", "--to", &to, "--consumer", "job", "--part-size", "1MiB"];
    assert!(site.log(&export).lines().count() > 2);
    assert_eq!(site.log(&export), "");
    site.log(&["send", "a/b", "late"]);
    assert!(site.log(&export).ends_with("00000000000000060000.ndjson.zst\n"));
    let folder = fs::read_dir(site.out("")).unwrap().next().unwrap().unwrap().path();
    let text =
        String::from_utf8(zstd::decode_all(&files_in(&folder).concat()[..]).unwrap()).unwrap();
    let messages = parsed(&text).into_iter().map(|it| it["message"].as_str().unwrap().to_owned());
    assert!(messages.eq(lines.iter().cloned().chain(["late".into()])));

    site.log(&["send", "plain", "one", "two"]);
    site.log(&["export", "plain", "--to", &to, "--plain", "--compression", "gzip"]);
    let mut text = String::new();
    flate2::read::MultiGzDecoder::new(&files_in(&site.out("plain"))[0][..])
        .read_to_string(&mut text)
        .unwrap();
    assert_eq!(text, "one\ntwo\n");
}

#[test]
fn a_new_server_attaches_the_bucket_and_deletes_only_what_it_took_over() {
    let (bucket, lines) = (scratch(), noise(3, 3000));
    let objects = || {
        fs::read_dir(bucket.path())
            .unwrap()
            .map(|it| fs::read_dir(it.unwrap().path()).unwrap().count())
            .sum::<usize>()
    };
    let [old, new, heir] = [(); 3].map(|()| with_bucket(bucket.path(), ""));
    let server = old.start(1);
    for part in lines.chunks(1000) {
        Sender::to(&server).log("web", part);
        old.log(&["move", "--to", "cold"]);
    }
    old.log(&["trim", "web", "--before", "1000"]);
    wait_until("the trimmed object is deleted", || objects() == 2);
    server.kill();

    let server = new.start(2);
    assert_eq!(new.log(&["attach"]), "attached 2 packs with 2000 messages\n");
    assert_eq!(new.log(&["attach"]), "attached 0 packs with 0 messages\n");
    new.log(&["send", "web", "goes on"]);
    server.kill();
    let server = new.start(3);
    assert!(server.messages("web") == as_bytes(&[&lines[1000..], &["goes on".into()]].concat()));
    assert_eq!(parsed(&new.log(&["search", "web", "goes on", "--json"]))[0]["offset"], 3000);
    new.log(&["trim", "web", "--before", "end"]);
    new.log(&["move"]);
    assert_eq!(objects(), 2);

    let _server = heir.start(1);
    heir.log(&["send", "web", "its own"]);
    assert!(String::from_utf8_lossy(&heir.try_log(&["attach"]).stderr).contains("with a prefix"));
    heir.log(&["attach", "--prefix", "old-", "--take-over"]);
    assert!(heir.log(&["read", "old-web"]).lines().eq(&lines[1000..]));
    heir.log(&["trim", "old-web", "--before", "end"]);
    wait_until("the objects are deleted", || objects() == 0);
}

#[test]
fn backup_check_and_salvage_cover_packs() {
    let (bucket, far, lines) = (scratch(), scratch(), noise(4, 3000));
    let site = with_bucket(bucket.path(), &format!("warm_path = '{}'", far.path().display()));
    let (server, copy) = (site.start(2), with_bucket(bucket.path(), ""));
    spread(&site, &server, "web", &lines);
    assert_succeeds(run("backup", &site.path("data"), Some(&site.path("backup"))));
    assert_succeeds(run("restore", &copy.path("data"), Some(&site.path("backup"))));
    assert!(copy.start(1).messages("web") == as_bytes(&lines));
    server.stop();

    let first =
        |folder: &std::path::Path| fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    let (warm, catalog) = (first(&first(far.path())), site.path("data/logs/catalog"));
    for path in [&warm, &catalog] {
        fs::rename(path, site.path("aside")).unwrap();
        let refusal = site.try_start(1).err().unwrap();
        assert!(
            refusal.contains(path.to_str().unwrap()) && refusal.contains("missing"),
            "{refusal}"
        );
        assert!(!run("check", &site.path("data"), None).status.success());
        fs::rename(site.path("aside"), path).unwrap();
    }
    for path in [warm, first(&first(bucket.path()))] {
        let sound = fs::read(&path).unwrap();
        fs::write(&path, [&sound[..500], b"flip", &sound[504..]].concat()).unwrap();
        let _server = site.start(1);
        let refusal =
            String::from_utf8(site.try_log(&["search", "web", "--count"]).stderr).unwrap();
        assert!(refusal.contains(path.file_name().unwrap().to_str().unwrap()), "{refusal}");
        fs::write(&path, sound).unwrap();
        fs::remove_dir_all(site.path("data/logs/cache")).unwrap();
    }

    // The copy loses its catalog. Warm packs describe themselves, and cold ones are attached again.
    fs::remove_file(copy.path("data/logs/catalog")).unwrap();
    let (saved, mut salvage) = (with_bucket(bucket.path(), ""), roundhouse());
    salvage
        .args(["check", "--data"])
        .arg(copy.path("data"))
        .arg("--salvage")
        .arg(saved.path("data"));
    assert!(format!("{:?}", salvage.output().unwrap()).contains("log attach"));
    let server = saved.start(1);
    saved.log(&["attach"]);
    assert!(server.messages("web") == as_bytes(&lines));
}

#[test]
fn policies_move_logs_unaided_and_the_status_prices_each_tier() {
    let bucket = scratch();
    let policy = "[[logs.policy]]\ncategory = 'web'\nrollover_count = 500\ncold_after = '0s'\n";
    let site =
        with_bucket(bucket.path(), &format!("{policy}[logs.prices]\nssd = 8e6\nbucket = 1e6\n"));
    let (server, lines) = (site.start(1), noise(5, 1000));
    Sender::to(&server).log("web", &lines);
    wait_until("the logs are cold", || server.categories()[0]["cold_bytes"].as_u64() > Some(0));
    let status =
        roundhouse().args(["status", "--json", "--data"]).arg(site.path("data")).output().unwrap();
    let cold = serde_json::from_slice::<Value>(&status.stdout).unwrap()["log_tiers"][2].take();
    let [bytes, puts, price, on_ssd] =
        ["stored_bytes", "puts", "monthly_price", "on_ssd"].map(|it| cold[it].as_f64().unwrap());
    assert!(
        puts >= 1.0 && (price - bytes / 1e3).abs() < 0.1 && (on_ssd - bytes / 125.0).abs() < 0.1,
        "{cold}"
    );
    assert!(server.messages("web") == as_bytes(&lines));
}

#[test]
fn a_saved_search_alerts_above_its_count() {
    let hook = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let site = Site::with_toml(&format!(
        "[alerts]\nwebhook = 'http://{}/'\ndelay = '0s'\n\
         [[logs.search]]\nname = 'crashes'\ncategory = 'app*'\nwords = 'panic'\nevery = '1s'\nabove = 1\n",
        hook.local_addr().unwrap()
    ));
    let server = site.start(2);
    let saved = || parsed(&server.request("GET", "/search/saved", "").1).remove(0)[0].take();
    site.log(&["send", "app1", "PANIC: first", "calm"]);
    wait_until("one match is counted", || saved()["matches"] == 1);
    assert!(saved()["problem"].is_null());
    site.log(&["send", "app2", "panic again"]);
    let (mut alert, mut text) = (hook.accept().unwrap().0, Vec::new());
    wait_until("the alert is whole", || {
        let mut buffer = [0; 4096];
        let len = alert.read(&mut buffer).unwrap();
        text.extend(&buffer[..len]);
        String::from_utf8_lossy(&text).contains("2 matches in")
    });
    assert!(String::from_utf8_lossy(&text).contains("crashes"));
}
