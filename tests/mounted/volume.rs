//! A mount whose data folder loses its power.

use std::fs;
use std::path::Path;
use std::sync::Mutex;

use crate::ext4::{self, Mounted};
use crate::support::server::{Server, assert_succeeds, roundhouse, scratch, wait_until};
use crate::support::{OnFailure, seeds};
use crate::volatile::VolatileDrive;

fn content(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let len_max = [100, 100, 50_000, 50_000, 2 << 20][random.usize(..5)];
    let mut bytes = vec![0; random.usize(..len_max)];
    random.fill(&mut bytes);
    bytes
}

/// Unlike dropping a file, this says whether the close succeeded.
fn write_and_close(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let mut file = fs::File::create(path)?;
    std::io::Write::write_all(&mut file, bytes)?;
    Ok(nix::unistd::close(file)?)
}

#[test]
fn a_power_cut_loses_no_closed_file() {
    let (scratch, seeds) = (scratch(), seeds(6));
    let [platter, point, folder] = ["platter", "point", "bucket"].map(|it| scratch.path().join(it));
    ext4::format(&platter, 512 << 20);
    [&point, &folder].into_iter().try_for_each(fs::create_dir).unwrap();
    let bucket = std::env::var("RIG_BUCKET").unwrap_or(format!("file://{}", folder.display()));
    let mount = |data: &Path| {
        let mut command = roundhouse();
        // The cap keeps the bucket behind, so that only the local disk has the newest files.
        command.args(["mount", "--bucket", &bucket, "--lease", "1s", "--upload-limit", "4MiB"]);
        Server::spawn(command.arg(&point).arg("--data").arg(data)).unwrap()
    };
    let (closed, mut random) = (Mutex::new(Vec::new()), fastrand::Rng::with_seed(seeds.start));
    let verify = || {
        for &seed in closed.lock().unwrap().iter() {
            assert!(
                fs::read(point.join(u64::to_string(&seed))).unwrap() == content(seed),
                "{seed}"
            );
        }
    };
    for round in seeds.clone() {
        let _failure = OnFailure(format!("RIG_SEED={}, round {round}", seeds.start));
        let drive = VolatileDrive::new(&platter);
        let disk = Mounted::new(&drive.image());
        let process = mount(&disk.path("data"));
        verify();
        let goal = closed.lock().unwrap().len() + random.usize(1..30);
        let write = |writer: u64| {
            for seed in (round << 32 | writer << 24).. {
                write_and_close(&point.join(seed.to_string()), &content(seed)).ok()?;
                closed.lock().unwrap().push(seed);
            }
            Some(())
        };
        std::thread::scope(|scope| {
            (0..3).for_each(|writer| drop(scope.spawn(move || write(writer))));
            wait_until("files are closed", || closed.lock().unwrap().len() >= goal);
            drive.cut_power([0.0, 0.5, 0.9][round as usize % 3], &mut random, process);
        });
    }
    let disk = Mounted::new(&platter);
    let process = mount(&disk.path("data"));
    verify();
    let check = ["fs", "check", "--read-data", "--data"];
    assert_succeeds(roundhouse().args(check).arg(disk.path("data")).output().unwrap());
    process.stop();
}
