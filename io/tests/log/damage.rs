//! Edits to the files of a stopped store. `recover` itself fails a test that loses a record.

use std::path::{Path, PathBuf};

use roundhouse_formats::stored::BLOCK_BYTES;
use roundhouse_io::folder::{Kind, listed_files};
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_io::{Access, Blocks, Fault, File, Flush};

use crate::script::{Ledger, ROOT, Script, recover};

const SHORT: Script = Script { records: 25, trim_every: u32::MAX, ..Script::SYNCED };

/// A store with logs of two epochs, so that some have a recorded end and some only a seal.
fn stopped_store(seed: u64) -> (Machine, Ledger, Vec<PathBuf>) {
    let (machine, ledger) = (Machine::new(seed), Ledger::default());
    for _ in 0..2 {
        assert!(matches!(SHORT.run(&machine, Plan::default(), &ledger), Stop::Finished));
    }
    let io = machine.io();
    let manifest =
        machine.block_on(async { recover(&io, &ledger).await.unwrap().manifest().await });
    let segments = listed_files(&manifest).map(|(kind, id, _)| kind.path(Path::new(ROOT), id));
    (machine, ledger, segments.chain([Path::new(ROOT).join("manifest")]).collect())
}

fn read(machine: &Machine, path: &Path) -> Vec<u8> {
    machine.block_on(async {
        let file = File::open(&machine.io(), path.into(), Access::Read).await.unwrap();
        file.read(Blocks::zeroed(file.bytes() as usize), 0).await.unwrap().to_vec()
    })
}

fn write(machine: &Machine, path: &Path, bytes: &[u8]) {
    machine.block_on(async {
        let file = File::open(&machine.io(), path.into(), Access::Create).await.unwrap();
        file.write(Blocks::padded(bytes), 0, Flush::Later).await.unwrap();
    });
}

/// The file and offset that recovery blames, if it refuses to start.
fn blamed(machine: &Machine, ledger: &Ledger) -> Option<(PathBuf, u64)> {
    let used = machine.used_bytes();
    match machine.block_on(recover(&machine.io(), &ledger.clone())) {
        Ok(_) => None,
        Err(Fault::Damaged { path, offset, .. }) => {
            assert_eq!(machine.used_bytes(), used, "a refused start deleted something");
            Some((path, offset))
        }
        Err(other) => panic!("{other}"),
    }
}

#[test]
fn a_flipped_byte_is_harmless_or_blamed_on_its_place() {
    let (machine, ledger, files) = stopped_store(1);
    let (mut random, mut refusals) = (fastrand::Rng::with_seed(1), 0);
    for path in &files {
        let sound = read(&machine, path);
        let blocks = sound.chunks(BLOCK_BYTES).enumerate();
        for (block, _) in blocks.filter(|(_, bytes)| bytes.iter().any(|&byte| byte != 0)) {
            for within in [random.usize(..96), random.usize(..BLOCK_BYTES)] {
                let (copy, mut bytes) = (machine.fork(0), sound.clone());
                let at = block * BLOCK_BYTES + within;
                bytes[at] ^= 1 << random.u8(..8);
                write(&copy, path, &bytes);
                if let Some((file, offset)) = blamed(&copy, &ledger) {
                    assert!(
                        file == *path && offset <= at as u64,
                        "{path:?} {at}: {file:?} {offset}"
                    );
                    refusals += 1;
                }
            }
        }
    }
    assert!(refusals > 100);
}

#[test]
fn a_missing_cut_or_swapped_file_stops_the_start() {
    let (machine, ledger, files) = stopped_store(2);
    for (path, other) in files.iter().zip(files.iter().cycle().skip(1)) {
        let sound = read(&machine, path);
        for replacement in [None, Some(&sound[BLOCK_BYTES..]), Some(&read(&machine, other))] {
            let copy = machine.fork(0);
            match replacement {
                Some(bytes) => write(&copy, path, bytes),
                None => copy.block_on(async { copy.io().remove(path).await.unwrap() }),
            }
            assert_eq!(blamed(&copy, &ledger).map(|(file, _)| file).as_ref(), Some(path));
        }
    }
}

#[test]
fn an_outdated_manifest_stops_the_start() {
    for seed in 0..20 {
        let (machine, ledger, files) = stopped_store(seed);
        let manifest = files.last().unwrap();
        let outdated = read(&machine, manifest);
        SHORT.run(&machine, Plan::default(), &ledger);
        write(&machine, manifest, &outdated);
        assert!(blamed(&machine, &ledger).is_some(), "seed {seed}");
    }
}

#[test]
fn trimmed_segments_are_reused_or_deleted() {
    let (machine, ledger) = (Machine::new(4), Ledger::default());
    let script = Script { cores: 1, records: 12_000, trim_every: 100, ..Script::SYNCED };
    assert!(matches!(script.run(&machine, Plan::default(), &ledger), Stop::Finished));
    let wal = Kind::Segment.dir(Path::new(ROOT));
    assert!(machine.block_on(async { machine.io().list(&wal).await.unwrap() }).len() <= 4);
    assert_eq!(blamed(&machine, &ledger), None);
}
