//! Which files are followed, and under which category.

use std::os::unix::fs::symlink;
use std::process::Command;

use crate::site::{Site, numbered, text};

fn sorted(site: &Site) -> Vec<String> {
    let state = site.collector.state();
    let show = |(category, text): &(String, Vec<u8>)| format!("{category} {}", text.escape_ascii());
    let mut messages = Vec::from_iter(state.messages.iter().map(show));
    messages.sort();
    messages
}

#[test]
fn what_was_there_before_is_collected_oldest_first() {
    let numbers = ["app.log.10", "app.log.9", "app.log.1", "app.log"];
    let dates = ["app.log-20231231", "app.log-20240101", "app.log-20240102", "app.log"];
    let infixes = ["app-2024-01-01.log", "app-2024-01-02.log", "app-2024-01-03.log", "app.log"];
    for (names, pattern) in
        [(numbers, "app.log"), (numbers, "app*"), (dates, "*.log"), (infixes, "*.log")]
    {
        let mut site = Site::new(&[pattern]);
        for (at, name) in names.iter().enumerate().rev() {
            site.append(name, text(100 * at..100 * (at + 1)));
        }
        names[..2].iter().for_each(|name| site.gzip(name));
        site.finish_with(&numbered(0..400));
    }
}

#[test]
fn new_files_and_folders_are_found_and_named() {
    let mut site = Site::new(&["**/*.log", "--category", "{folder}.{name}", "--exclude", "debug*"]);
    site.append("web.log", "a\n");
    site.start();
    site.await_count(1);
    site.append("shop/eu/debug.log", "excluded\n");
    site.append("shop/eu/notes.txt", "unmatched\n");
    site.append("shop/eu/worker.1.log", "b\nhalf");
    site.append("shop/eu/worker.2.log", "c\n");
    site.await_count(3);
    site.stop();
    site.run_once();
    assert_eq!(sorted(&site), ["eu.worker.1 b", "eu.worker.2 c", "logs.web a"]);
}

#[test]
fn a_file_gives_each_group_its_category_and_the_first_match_wins() {
    let mut site = Site::new(&["--config", "../tail.toml"]);
    let config = "[[files]]\npaths = 'java.log'\ncategory = 'java'\nmultiline_continue = '^ '\n\
        [[files]]\npaths = ['*.log', '*.txt']\ncategory = '{name}'\n";
    site.append("../tail.toml", config);
    ["java.log", "web.txt"].iter().for_each(|name| site.append(name, "a\n b\n"));
    site.run_once();
    assert_eq!(sorted(&site), ["java a\\n b", "web  b", "web a"]);
}

#[test]
fn a_link_is_followed_through_the_rotations_of_its_target() {
    let mut site = Site::new(&["links/*.log", "--category", "{name}"]);
    site.append("pod/0.log", text(0..100));
    site.append("links/.keep", "");
    ["links/shop.log", "links/twin.log"]
        .iter()
        .for_each(|link| symlink("../pod/0.log", site.path(link)).unwrap());
    site.start();
    site.await_count(100);
    site.stop();
    site.append("pod/0.log", text(100..200));
    site.rename("pod/0.log", "pod/0.log.20240131-101500");
    site.gzip("pod/0.log.20240131-101500");
    site.append("pod/0.log", text(200..300));
    site.finish_with(&numbered(0..300));
}

#[test]
fn a_folder_that_is_absent_for_one_run_is_not_sent_again() {
    let mut site = Site::new(&["disk/app.log"]);
    site.append("disk/app.log", text(0..100));
    site.run_once();
    site.rename("disk", "away");
    site.run_once();
    site.rename("away", "disk");
    site.append("disk/app.log", text(100..200));
    site.finish_with(&numbered(0..200));
}

#[test]
fn more_files_than_descriptors_are_followed() {
    let site = Site::new(&["*.log", "--once"]);
    (0..300).for_each(|file| site.append(&format!("f{file:03}.log"), text(file..file + 1)));
    let agent = site.command();
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 80 && exec \"$@\"", "sh"]).arg(agent.get_program());
    assert!(
        limited
            .args(agent.get_args())
            .current_dir(site.path(""))
            .output()
            .unwrap()
            .status
            .success()
    );
    let mut found = site.collector.texts();
    found.sort();
    assert_eq!(found, numbered(0..300));
}

#[test]
fn mistakes_are_named() {
    for (options, cause) in [
        (&["app.log", "--encoding", "ebcdic"][..], "`ebcdic` is not an encoding"),
        (&["app.log", "--multiline-start", "("], "not a regular expression"),
        (&["app.log", "--category", "{host}"], "may hold only {name} and {folder}"),
        (&["app.log", "--max-record", "1GiB"], "from 16 bytes to 16 MiB"),
        (&["app.log", "--alert-email", "a@b\nBcc: c@d"], "is not an email address"),
        (&["app.log", "--alert-webhook", "ftp://x"], "an http:// or https:// URL"),
        (&["app.log", "--state", "app.log.1"], "cannot use the state folder"),
        (&["app.log"], "compressed with zstd"),
        (&["[.log"], "is not a pattern"),
        (&["."], "is a folder"),
        (
            &["--config", "../tail.toml"],
            "line 2: unknown key `path`; the nearest known key here is `paths`",
        ),
    ] {
        let site = Site::new(options);
        site.append("app.log.1", b"\x28\xb5\x2f\xfd\n");
        site.append("../tail.toml", "[[files]]\npath = 'a'\n");
        assert_eq!(site.command().arg("--once").status().unwrap().code(), Some(1), "{options:?}");
        assert!(site.log().contains(cause) && site.collector.count() == 0, "{options:?}");
    }
}
