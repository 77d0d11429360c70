//! `backup`, `restore` and `check`, and files that were edited while the server was stopped.

use std::fs;
use std::path::{Path, PathBuf};

use crate::site::{Site, as_bytes, noise};
use crate::support::scribe::Sender;
use crate::support::server::{Server, assert_succeeds, roundhouse, run};

fn largest_file(folder: &Path) -> PathBuf {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.max_by_key(|path| path.metadata().unwrap().len()).unwrap()
}

fn flip(path: &Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

/// A stopped server whose lines are all in segments.
fn stopped_site(lines: &[String]) -> Site {
    let site = Site::with_toml("");
    Sender::to(&site.start(2)).log("web", lines);
    let backup = site.path("backup");
    // Unlike a stop, a backup waits for its checkpoint however long that takes.
    let server = site.start(2);
    assert_succeeds(run("backup", &site.path("data"), Some(&backup)));
    server.stop();
    site
}

#[test]
fn a_backup_restores_messages_offsets_and_backlogs() {
    let (central, lines) = (Site::with_toml(""), noise(1, 9000));
    let forward = format!(
        "[[logs.store]]\ncategory = 'far'\ntype = 'network'\nservers = '{}'\n",
        central.address
    );
    let (site, copy) = (Site::with_toml(&forward), Site::with_toml(&forward));
    let server = site.start(2);
    ["web", "far"].iter().for_each(|name| Sender::to(&server).log(name, &lines));
    site.log(&["read", "web", "--consumer", "job", "--limit", "8999"]);
    assert_succeeds(run("backup", &site.path("data"), Some(&site.path("backup"))));
    server.kill();
    assert_succeeds(run("check", &site.path("backup"), None));
    assert_succeeds(run("restore", &copy.path("data"), Some(&site.path("backup"))));

    let (far, restored) = (central.start(1), copy.start(3));
    assert!(restored.messages("web") == as_bytes(&lines));
    assert_eq!(copy.log(&["read", "web", "--consumer", "job"]).trim_end(), lines[8999]);
    restored.wait_for_stores();
    assert!(far.messages("far") == as_bytes(&lines));
}

#[test]
fn a_damaged_block_is_named_never_shown_and_salvaged_around() {
    let lines = noise(2, 9000);
    let site = stopped_site(&lines);
    let segment = largest_file(&site.path("data/logs/segments"));
    flip(&segment, 300_000);
    let (check, name) = (run("check", &site.path("data"), None), segment.file_name().unwrap());
    assert!(!check.status.success());
    assert!(format!("{check:?}").contains(name.to_str().unwrap()), "{check:?}");

    let server = site.start(1);
    let read = site.try_log(&["read", "web"]);
    assert!(!read.status.success() && lines.join("\n").as_bytes().starts_with(&read.stdout));
    assert!(site.log(&["read", "web", "--from", "6000"]).lines().eq(&lines[6000..]));
    server.stop();

    let mut salvage = roundhouse();
    salvage.args(["check", "--data"]).arg(site.path("data")).arg("--salvage").arg(site.path("new"));
    assert!(format!("{:?}", salvage.output().unwrap()).contains("lost offsets"));
    let saved = Server::start(&site.path("new"), 2, &[]).messages("web");
    let number = |line: &Vec<u8>| {
        str::from_utf8(line).unwrap().split(' ').next().unwrap().parse::<usize>().unwrap()
    };
    assert!(saved.len() > 8000 && saved.iter().all(|line| *line == lines[number(line)].as_bytes()));
}

#[test]
fn a_start_is_refused_when_a_listed_file_is_missing_cut_or_damaged() {
    let site = stopped_site(&noise(3, 2000));
    let logs = site.path("data/logs");
    let (segment, checkpoint) =
        (largest_file(&logs.join("segments")), largest_file(&logs.join("snapshots")));
    let edits: [(&Path, fn(&Path)); 4] = [
        (&segment, |path| fs::remove_file(path).unwrap()),
        (&segment, |path| fs::write(path, &fs::read(path).unwrap()[..4096]).unwrap()),
        (&checkpoint, |path| flip(path, 30)),
        (&logs.join("manifest"), |path| fs::remove_file(path).unwrap()),
    ];
    for (path, edit) in edits {
        let sound = fs::read(path).unwrap();
        edit(path);
        let refusal = site.try_start(2).err().unwrap();
        assert!(refusal.contains(path.file_name().unwrap().to_str().unwrap()), "{refusal}");
        assert!(!run("check", &site.path("data"), None).status.success());
        fs::write(path, sound).unwrap();
    }
    assert_eq!(site.start(2).messages("web").len(), 2000);
}
