//! Every way in which a file is turned over.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::server::wait_until;
use crate::site::{Site, numbered, text};

/// The agent has sent lines 0 to 99 of `app.log`, and still runs.
fn under_way(options: &[&str]) -> Site {
    let mut site = Site::new(options);
    site.append("app.log", text(0..100));
    site.start();
    site.await_count(100);
    site
}

fn stopped(options: &[&str]) -> Site {
    let mut site = under_way(options);
    site.stop();
    site
}

#[test]
fn a_writer_goes_on_with_the_old_descriptor() {
    let mut site = under_way(&["app.log"]);
    let mut old = site.open("app.log");
    site.rename("app.log", "app.log.1");
    site.append("app.log", "");
    for step in 0..3 {
        old.write_all(text(100 + step..101 + step).as_bytes()).unwrap();
        // Longer than the wait after which a rotated file is closed.
        std::thread::sleep(Duration::from_millis(700));
    }
    site.append("app.log", text(103..200));
    site.finish_with(&numbered(0..200));
}

#[test]
fn a_rename_within_the_pattern_sends_nothing_again() {
    for name in ["app.1.log", "other.log"] {
        let mut site = under_way(&["*.log"]);
        site.rename("app.log", name);
        site.append(name, text(100..110));
        site.await_count(110);
        site.stop();
        site.rename(name, "third.log");
        site.append("third.log", text(110..120));
        site.finish_with(&numbered(0..120));
    }
}

#[test]
fn two_rotations_while_stopped_are_finished_oldest_first() {
    let mut site = stopped(&["app.log"]);
    site.append("app.log", text(100..200));
    site.rename("app.log", "app.log.1");
    site.append("app.log", text(200..300));
    site.rename("app.log.1", "app.log.2");
    site.rename("app.log", "app.log.1");
    site.append("app.log", text(300..400));
    site.finish_with(&numbered(0..400));
    assert_eq!(site.webhook.heard(), [""; 0]);
}

#[test]
fn after_copytruncate_the_rest_comes_from_the_copy() {
    for (pattern, copy) in
        [("app.log", "app.log.1"), ("*", "app.log.1"), ("app.log", "app.log.bak")]
    {
        let mut site = under_way(&[pattern]);
        site.signal(Signal::SIGSTOP);
        site.append("app.log", text(100..200));
        site.copy_and_truncate("app.log", copy);
        site.append("app.log", text(200..500));
        site.signal(Signal::SIGCONT);
        site.finish_with(&numbered(0..500));
    }
}

#[test]
fn a_copy_that_lacks_lines_already_sent_is_not_sent() {
    let mut site = under_way(&["app.log"]);
    fs::copy(site.path("app.log"), site.path("app.log.1")).unwrap();
    site.append("app.log", text(100..110));
    site.await_count(110);
    site.kill();
    fs::write(site.path("app.log"), text(110..120)).unwrap();
    site.gzip("app.log.1");
    site.finish_with(&numbered(0..120));
}

#[test]
fn the_hole_under_a_writer_that_does_not_append_is_skipped() {
    let mut site = Site::new(&["app.log"]);
    let mut writer = File::create(site.path("app.log")).unwrap();
    site.start();
    for round in 0..3 {
        writer.write_all(text(1000 * round..1000 * (round + 1)).as_bytes()).unwrap();
        site.await_count(1000 * round + 1);
        site.copy_and_truncate("app.log", &format!("app.log-2024010{round}"));
    }
    site.finish_with(&numbered(0..3000));
}

#[test]
fn other_content_on_the_same_inode_is_read_from_its_start() {
    let mut site = stopped(&["app.log"]);
    fs::write(site.path("app.log"), text(100..400)).unwrap();
    site.finish_with(&numbered(0..400));
}

#[test]
fn a_new_file_with_the_same_content_is_sent_too() {
    let mut site = stopped(&["app.log"]);
    for name in ["app.log.2", "app.log.1"] {
        site.rename("app.log", name);
        site.append("app.log", text(0..100));
        // Files that are born in one tick of the kernel's clock cannot be put in order.
        std::thread::sleep(Duration::from_millis(20));
    }
    site.remove("app.log");
    site.append("app.log", text(0..100));
    site.finish_with(&[(); 3].map(|()| numbered(0..100)).concat());
}

#[test]
fn a_last_line_without_its_end_is_sent_once_after_rotation() {
    let mut site = under_way(&["app.log"]);
    site.append("app.log", "line 000100");
    site.rename("app.log", "app.log.1");
    site.append("app.log", text(101..200));
    site.await_count(200);
    site.gzip("app.log.1");
    site.finish_with(&numbered(0..200));
}

#[test]
fn files_that_share_a_long_first_line_all_arrive_whole() {
    let banner = "#".repeat(20_000);
    let mut site = Site::new(&["*.log"]);
    ["a.log", "b.log"].iter().for_each(|name| site.append(name, format!("{banner}\n")));
    site.run_once();
    site.append("a.log", text(0..1));
    site.copy_and_truncate("a.log", "a.log.1");
    site.append("a.log", format!("{banner}\n{}", text(1..2)));
    site.run_once();
    site.append("b.log", text(2..3));
    site.rename("b.log", "b.log.1");
    site.append("b.log", format!("{banner}\n{}", text(3..4)));
    let lines = numbered(0..4);
    site.finish_with(&[
        &banner, &banner, &lines[0], &banner, &lines[1], &lines[2], &banner, &lines[3],
    ]);
}

#[test]
fn only_the_unsent_half_of_a_gzipped_file_is_sent() {
    let mut site = Site::new(&["app.log"]);
    site.append("app.log", text(0..50_000));
    site.run_once();
    site.append("app.log", text(50_000..100_000));
    site.rename("app.log", "app.log.1");
    site.gzip("app.log.1");
    site.finish_with(&numbered(0..100_000));
}

#[test]
fn a_deleted_file_is_drained_and_then_closed() {
    let mut site = under_way(&["app.log"]);
    let mut writer = site.open("app.log");
    site.collector.state().is_down = true;
    // More than the agent holds in memory.
    writer.write_all(text(100..400_000).as_bytes()).unwrap();
    site.remove("app.log");
    writer.write_all(text(400_000..400_100).as_bytes()).unwrap();
    wait_until("the outage is noticed", || !site.webhook.heard().is_empty());
    site.collector.state().is_down = false;
    site.await_count(400_100);
    wait_until("the file is closed", || {
        let open = fs::read_dir(format!("/proc/{}/fd", site.pid())).unwrap().flatten();
        !open
            .flat_map(|fd| fd.path().read_link())
            .any(|to| to.to_string_lossy().contains("app.log"))
    });
    site.finish_with(&numbered(0..400_100));
    assert!(!site.webhook.heard().contains(&"file_lost happened".into()));
}

#[test]
fn a_file_that_is_renamed_out_of_sight_is_finished() {
    let mut site = stopped(&["app.log"]);
    site.append("app.log", text(100..200));
    site.rename("app.log", "saved.txt");
    site.append("app.log", text(200..300));
    site.finish_with(&numbered(0..300));
}

#[test]
fn rotated_files_are_found_in_another_folder() {
    let mut site = stopped(&["app.log", "--rotated-in", "old"]);
    site.append("app.log", text(100..200));
    site.append("old/app.log.1", text(200..300));
    site.rename("app.log", "old/app.log.2");
    site.gzip("old/app.log.2");
    site.append("app.log", text(300..400));
    site.finish_with(&numbered(0..400));
}

#[test]
fn a_file_that_goes_unsent_is_reported_once() {
    let mut site = stopped(&["app.log"]);
    site.append("app.log", text(100..200));
    site.remove("app.log");
    site.finish_with(&numbered(0..100));
    assert_eq!(site.webhook.heard(), ["file_lost happened"]);
}

#[test]
fn a_damaged_gzip_is_sent_as_far_as_it_goes_and_reported() {
    let mut site = Site::new(&["app.log"]);
    site.append("app.log.1", text(0..100));
    site.gzip("app.log.1");
    let packed = site.open("app.log.1.gz");
    packed.set_len(packed.metadata().unwrap().len() - 4).unwrap();
    site.append("app.log", text(100..200));
    site.finish_with(&numbered(0..200));
    assert_eq!(site.webhook.heard(), ["file_lost happened"]);
}
