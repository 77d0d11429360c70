//! The real binary, killed or stopped under load.

use fastrand::Rng;

use crate::site::Site;
use crate::support::ledger::{CATEGORIES, Ledger, scribe_conf};
use crate::support::server::{assert_succeeds, run};
use crate::support::{OnFailure, seeds};

#[test]
fn sigkill_loses_and_repeats_no_message() {
    let (site, seeds) = (Site::with_scribe_conf(&scribe_conf("$OUT")), seeds(8));
    let (mut ledger, mut random) =
        (Ledger::new(seeds.start, CATEGORIES), Rng::with_seed(seeds.start));
    let _failure = OnFailure(format!("RIG_SEED={}", seeds.start));
    ledger.during(&site.address, |traffic| {
        for _ in seeds {
            let server = site.start(random.usize(1..=3));
            traffic.wait_for_oks(random.u64(1..150));
            server.kill();
        }
    });
    assert_succeeds(run("check", &site.path("data"), None));
    ledger.verify(&site.start(2), &site.out(""));
}

#[test]
fn a_stop_under_load_leaves_every_ok_in_the_files() {
    let (site, mut ledger) =
        (Site::with_scribe_conf(&scribe_conf("$OUT")), Ledger::new(1, CATEGORIES));
    ledger.during(&site.address, |traffic| {
        for cores in [2, 1, 3] {
            let server = site.start(cores);
            traffic.wait_for_oks(100);
            server.stop();
        }
    });
    ledger.verify(&site.start(2), &site.out(""));
}
