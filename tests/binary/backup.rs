//! Backups taken under load.

use crate::support::server::{Server, assert_succeeds, run, scratch, stored_files};
use crate::support::workload::Workload;
use crate::support::{OnFailure, seeds};

#[test]
fn a_backup_under_load_restores_to_one_moment_of_all_cores() {
    for seed in seeds(3) {
        let _failure = OnFailure(format!("RIG_SEED={seed}"));
        let scratch = scratch();
        let [data, backup, restored] = ["a", "b", "c"].map(|name| scratch.path().join(name));
        let mut workload = Workload::new(seed, 9);
        let (server, asked) = workload.during(Server::start(&data, 4, &[]), |server, load| {
            for _ in 0..seed % 3 {
                load.wait_for_replies(500);
                server.snapshot();
            }
            load.wait_for_replies(1000);
            let asked = load.workload().history.now();
            assert_succeeds(run("backup", &data, Some(&backup)));
            load.wait_for_replies(100);
            (server, asked)
        });
        assert_succeeds(run("restore", &restored, Some(&backup)));
        assert_succeeds(run("check", &restored, None));
        let copy = workload.read_all(&Server::start(&restored, 3, &[]));
        workload.history.copied(asked, &copy).unwrap();
        workload.verify(&server);
    }
}

#[test]
fn a_restore_refuses_to_overwrite_a_store_or_to_use_a_damaged_backup() {
    let scratch = scratch();
    let [data, backup, restored] = ["a", "b", "c"].map(|name| scratch.path().join(name));
    let server = Workload::new(0, 3).run(Server::start(&data, 2, &[]), 300);
    server.snapshot();
    assert_succeeds(run("backup", &data, Some(&backup)));
    server.stop();

    let before = stored_files(&data);
    assert!(!run("restore", &data, Some(&backup)).status.success());
    assert!(stored_files(&data) == before);

    let snapshot = |(path, _): &(std::path::PathBuf, _)| path.starts_with("snapshots");
    let (path, mut bytes) = stored_files(&backup).into_iter().rfind(snapshot).unwrap();
    bytes[20] ^= 1;
    std::fs::write(backup.join(&path), bytes).unwrap();
    let refusal = run("restore", &restored, Some(&backup));
    assert!(!refusal.status.success());
    assert!(String::from_utf8_lossy(&refusal.stderr).contains(path.to_str().unwrap()));
}
