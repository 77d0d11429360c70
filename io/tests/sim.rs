//! The simulated disk must be as unkind as it claims, or tests on it prove nothing.

use std::collections::BTreeSet;
use std::future::pending;
use std::path::Path;

use futures::FutureExt;
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_io::{Access, Blocks, Fault, File, Flush, Io};

const BYTES: usize = 8192;

async fn create(io: &Io, name: &str) -> File {
    let file = File::open(io, name.into(), Access::Create).await.unwrap();
    file.write(Blocks::zeroed(2 * BYTES), 0, Flush::Later).await.unwrap();
    file.sync().await.unwrap();
    file
}

/// How much of each half of the file holds ones: none, some or all.
async fn halves(io: &Io) -> [&'static str; 2] {
    let file = File::open(io, "f".into(), Access::Read).await.unwrap();
    let bytes = file.read(Blocks::zeroed(2 * BYTES), 0).await.unwrap();
    [&bytes[..BYTES], &bytes[BYTES..]].map(|half| {
        match half.iter().filter(|&&byte| byte == 1).count() {
            0 => "none",
            BYTES => "all",
            _ => "some",
        }
    })
}

/// What can be found after the halves were written in turn and `crash` followed.
fn outcomes(flushes: [Flush; 2], crash: fn(&Machine)) -> BTreeSet<[&'static str; 2]> {
    let outcome = |seed| {
        let machine = Machine::new(seed);
        let io = machine.io();
        machine.block_on(async {
            let file = create(&io, "f").await;
            io.sync_dir(Path::new(".")).await.unwrap();
            for (offset, flush) in [0, BYTES as u64].into_iter().zip(flushes) {
                file.write(Blocks::padded(&[1; BYTES]), offset, flush).await.unwrap();
            }
        });
        crash(&machine);
        machine.block_on(halves(&io))
    };
    (0..300).map(outcome).collect()
}

#[test]
fn a_power_cut_drops_tears_and_reorders_unsynced_writes() {
    assert_eq!(outcomes([Flush::Later; 2], Machine::cut_power).len(), 9);
}

#[test]
fn a_flushed_write_is_durable_alone() {
    let expected = [["all", "all"], ["none", "all"], ["some", "all"]];
    assert_eq!(outcomes([Flush::Later, Flush::Now], Machine::cut_power), expected.into());
}

#[test]
fn a_kill_keeps_the_cache() {
    assert_eq!(outcomes([Flush::Later; 2], Machine::kill), [["all", "all"]].into());
}

#[test]
fn a_power_cut_forgets_any_subset_of_unsynced_names() {
    let outcome = |seed| {
        let machine = Machine::new(seed);
        let (io, here) = (machine.io(), Path::new("."));
        machine.block_on(async {
            create(&io, "a").await;
            io.sync_dir(here).await.unwrap();
            io.rename(Path::new("a"), Path::new("b")).await.unwrap();
            create(&io, "c").await;
        });
        machine.cut_power();
        let names = machine.block_on(async { io.list(here).await.unwrap() });
        names.into_iter().map(|(name, _)| name).collect::<String>()
    };
    let found: BTreeSet<_> = (0..100).map(outcome).collect();
    assert_eq!(Vec::from_iter(found), ["a", "ac", "b", "bc"]);
}

#[test]
fn a_second_sync_does_not_bring_back_what_a_failed_one_dropped() {
    let lost = (0..50).filter(|&seed| {
        let machine = Machine::new(seed);
        let io = machine.io();
        let file = machine.block_on(create(&io, "f"));
        let write = async { file.write(Blocks::padded(&[1; BYTES]), 0, Flush::Later).await };
        machine.block_on(write).unwrap();
        let stop = machine.run(Plan::fail_at(0), vec![file.sync().boxed_local()]);
        assert!(matches!(stop, Stop::Failed(Fault::Io { action: "sync", .. })));
        machine.block_on(file.sync()).unwrap();
        machine.block_on(halves(&io))[0] != "all"
    });
    assert!(lost.count() > 0);
}

#[test]
fn a_root_that_nothing_wakes_is_reported() {
    let roots = vec![async { Ok::<(), ()>(()) }.boxed_local(), pending().boxed_local()];
    assert_eq!(Machine::new(0).run(Plan::default(), roots), Stop::Hung(vec![1]));
}
