//! The log collector on a real file system that loses power or fills up.

use std::fs;
use std::path::Path;

use roundhouse_formats::scribe::Verdict;
use roundhouse_formats::tuple;

use crate::ext4::{self, Mounted};
use crate::support::ledger::{CATEGORIES, Ledger, scribe_conf};
use crate::support::schema::create_space;
use crate::support::scribe::Sender;
use crate::support::server::{Server, scratch, wait_until};
use crate::support::{OnFailure, seeds};
use crate::volatile::VolatileDrive;

#[test]
fn a_power_cut_loses_and_repeats_no_message() {
    let (scratch, seeds) = (scratch(), seeds(10));
    let (platter, conf) = (scratch.path().join("platter"), scratch.path().join("conf"));
    ext4::format(&platter, 512 << 20);
    let mut ledger = Ledger::new(seeds.start, CATEGORIES);
    let mut random = fastrand::Rng::with_seed(seeds.start);
    // A write that was under way is undone by its path, which must not change.
    let place = scratch.path().join("place");
    for round in seeds.clone() {
        let _failure = OnFailure(format!("RIG_SEED={}, round {round}", seeds.start));
        let drive = VolatileDrive::new(&platter);
        let mounted = Mounted::new(&drive.image());
        let server = start_at(&mounted, &place, &conf, random.usize(1..4));
        ledger.during(&server.scribe.clone(), |traffic| {
            traffic.wait_for_oks(random.u64(1..300));
            drive.cut_power([0.0, 0.5, 0.9][round as usize % 3], &mut random, server);
        });
    }
    let mounted = Mounted::new(&platter);
    ledger.verify(&start_at(&mounted, &place, &conf, 2), &place.join("out"));
}

/// With the files under `place`, a link to wherever the disk is mounted.
fn start_at(mounted: &Mounted, place: &Path, conf: &Path, cores: usize) -> Server {
    let _ = fs::remove_file(place);
    std::os::unix::fs::symlink(mounted.path(""), place).unwrap();
    fs::write(conf, scribe_conf(place.join("out").to_str().unwrap())).unwrap();
    Server::start(&mounted.path("data"), cores, &["--scribe-conf", conf.to_str().unwrap()])
}

#[test]
fn a_flood_stops_short_of_a_full_disk_and_a_full_disk_loses_no_ok() {
    let scratch = scratch();
    let [image, place, conf] = ["image", "place", "conf"].map(|name| scratch.path().join(name));
    ext4::format(&image, 128 << 20);
    let mounted = Mounted::new(&image);
    let (server, mut ledger) = (start_at(&mounted, &place, &conf, 2), Ledger::new(1, CATEGORIES));
    ledger.during(&server.scribe, |traffic| {
        traffic.wait_for_oks(100);
        crate::full::fill(&mounted);
        wait_until("calls are refused", || traffic.refused_calls() > 50);
        fs::remove_file(mounted.path("filler")).unwrap();
        traffic.wait_for_oks(300);
    });
    ledger.verify(&server, &place.join("out"));

    let (mut sender, mut random, mut taken) = (Sender::to(&server), fastrand::Rng::with_seed(1), 0);
    let message = Vec::from_iter((0..200_000).map(|_| random.u8(..)));
    while sender.try_log(&[(b"flood", &message)]) == Verdict::Ok {
        taken += 1;
    }
    assert!(taken > 100, "only {taken} calls were taken");
    let mut admin = server.admin();
    create_space(&mut admin, 600, "tree");
    (0..1000).for_each(|key| drop(admin.insert(600, &tuple![key, "x".repeat(1000)]).unwrap()));
    server.snapshot();
    server.kill();
    assert_eq!(start_at(&mounted, &place, &conf, 1).messages("flood").len(), taken);
}
