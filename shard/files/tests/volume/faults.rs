//! Damage, a failing bucket and a full disk.

use std::fs;
use std::path::Path;

use futures::future::join;
use roundhouse_files::Errno;
use roundhouse_formats::config::{Compression, Size, Time};
use roundhouse_formats::stored::volume::rows::kind;

use crate::bucket::{Fate, PROMPT};
use crate::rig::{MIB, Paths, Rig, SECOND, noise, on_disk};

fn flip(path: &Path, at: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_flipped_byte_in_the_cache_is_fetched_again_and_one_in_an_object_is_an_error() {
    let (dir, data) = (tempfile::tempdir().unwrap(), noise(0, 2 * MIB));
    let number = on_disk(dir.path(), |_| (), async |volume| volume.put("file", &data).await);
    flip(&dir.path().join("cache/chunks-1"), 10_000);
    on_disk(
        dir.path(),
        |_| (),
        async |volume| {
            assert!(volume.get("file").await.unwrap() == data);
            assert_eq!(volume.stats().await.cache_damaged, 1);
        },
    );

    let only = |dir: &Path| fs::read_dir(dir).unwrap().next().unwrap().unwrap().path();
    let object = only(&only(&dir.path().join("objects/data")));
    flip(&object, MIB + 1000);
    fs::remove_dir_all(dir.path().join("cache")).unwrap();
    on_disk(
        dir.path(),
        |_| (),
        async |volume| {
            assert_eq!(volume.bytes(number, MIB, 4096).await, Err(Errno::EIO));
            assert_eq!(volume.bytes(number, 0, 4096).await.unwrap(), data[..4096]);
            assert_eq!(volume.check(false).await.unwrap().problems, [""; 0]);
            assert_eq!(volume.check(true).await.unwrap().damaged_files, ["/file"]);
            fs::File::options().write(true).open(&object).unwrap().set_len(1000).unwrap();
            assert_eq!(volume.bytes(number, 2 * MIB - 1, 1).await, Err(Errno::EIO));
            assert_eq!(volume.check(false).await.unwrap().damaged_files, ["/file"]);
        },
    );
}

#[test]
fn no_change_to_an_object_gives_wrong_data() {
    for seed in 0..24 {
        let (mut rig, mut random) = (Rig::new(seed), fastrand::Rng::with_seed(seed));
        rig.settings.compression = [Compression::None, Compression::Lz4][seed as usize % 2];
        let data = noise(seed, 1000).repeat(1100);
        rig.run(async |volume| join(volume.put("a", &data), volume.put("b", &data[1..])).await);
        let names = rig.bucket.names("data/");
        let other = rig.bucket.0.borrow()[&names[1]].to_vec();
        rig.bucket.edit(&names[0], |bytes| match (seed / 2 % 4, random.usize(..bytes.len())) {
            (0, at) => bytes[at] ^= 1 << (at % 8),
            (1, at) => bytes[at % 40] ^= 1,
            (2, at) => bytes.truncate(at),
            _ => *bytes = other,
        });
        rig.wipe_cache();
        rig.run(async |volume| {
            assert_eq!(volume.get("a").await.err(), Some(Errno::EIO), "seed {seed}")
        });
    }
}

#[test]
fn with_half_of_all_requests_failing_everything_still_arrives() {
    for seed in 0..4 {
        let (rig, mut random) = (Rig::new(seed), fastrand::Rng::with_seed(seed));
        let size = |number: u64| [10, 300_000, 2 * MIB][number as usize % 3];
        rig.run(async |volume| {
            rig.set_rule(move |_, _| {
                [PROMPT, PROMPT, Fate::Fails, Fate::LosesAnswer][random.usize(..4)]
            });
            for number in 0..20 {
                volume
                    .sync(volume.put(&number.to_string(), &noise(number, size(number))).await)
                    .await
                    .unwrap();
            }
            volume.assert_sound().await;
            assert!(volume.stats().await.bucket.put.errors > 5);
        });
        rig.restored().run(async |volume| {
            for number in 0..20 {
                assert!(
                    volume.get(&number.to_string()).await.unwrap() == noise(number, size(number))
                );
            }
        });
    }
}

#[test]
fn a_bucket_that_stops_for_a_minute_holds_up_fsync_but_not_close() {
    let (rig, data) = (Rig::new(0), noise(0, 3 * MIB));
    let life = rig.open(async |volume| {
        let (machine, back_at) = (rig.machine.clone(), rig.machine.now() + 60 * SECOND);
        rig.set_rule(move |_, _| if machine.now() < back_at { Fate::Fails } else { PROMPT });
        let number = volume.put("file", &data).await;
        assert!(rig.machine.now() + 59 * SECOND < back_at);
        assert!(volume.get("file").await.unwrap() == data);
        volume.sync(number).await.unwrap();
        assert!((back_at..back_at + 10 * SECOND).contains(&rig.machine.now()));
        assert!(volume.stats().await.bucket.put.errors < 150, "it backs off");
    });
    rig.machine.block_on(life).unwrap();
    rig.restored().run(async |volume| assert!(volume.get("file").await.unwrap() == data));
}

#[test]
fn past_the_timeout_calls_fail_and_nothing_is_dropped() {
    let (mut rig, data) = (Rig::new(0), noise(0, 8 * MIB));
    (rig.settings.bucket_timeout, rig.settings.buffer_size) = (Time(5 * SECOND), Size(16 << 20));
    let life = rig.open(async |volume| {
        rig.set_rule(|_, _| Fate::Fails);
        let number = volume.put("file", &data).await;
        assert_eq!(volume.sync(number).await, Err(Errno::EIO));
        assert_eq!(volume.write(number, 0, &noise(1, 9 * MIB)).await, Err(Errno::EIO));
        volume.close().await.unwrap_err().to_string()
    });
    assert!(rig.machine.block_on(life).unwrap().contains("the next mount sends it"));
    rig.set_rule(|_, _| PROMPT);
    rig.run(async |_| ());
    rig.restored().run(async |volume| assert!(volume.get("file").await.unwrap() == data));
}

#[test]
fn a_full_disk_refuses_a_close_and_recovers_unaided() {
    let (rig, data) = (Rig::new(0), noise(0, 900_000));
    rig.run(async |volume| {
        volume.put("old", b"text").await;
        let number = volume.create("file", kind::FILE).await.unwrap();
        rig.machine.set_capacity(rig.machine.used_bytes());
        volume.write(number, 0, &data).await.unwrap();
        assert_eq!(volume.flush(number).await, Err(Errno::ENOSPC));
        assert_eq!(volume.get("old").await.unwrap(), b"text");
        rig.machine.set_capacity(u64::MAX);
        rig.sleep(SECOND).await;
        volume.flush(number).await.unwrap();
    });
    rig.run(async |volume| assert!(volume.get("file").await.unwrap() == data));
}

#[test]
fn damaged_metadata_in_the_bucket_is_named_and_restores_nothing() {
    let rig = Rig::new(0);
    rig.run(async |volume| {
        for name in ["a", "b", "c"] {
            volume.sync(volume.put(name, b"text").await).await.unwrap();
        }
    });
    let shipments = rig.bucket.names("shipments/");
    for name in [&rig.bucket.names("images/")[0], &shipments[shipments.len() - 2]] {
        let flip = || rig.bucket.edit(name, |bytes| bytes[30] ^= 1);
        flip();
        let refusal = rig.machine.block_on(rig.neighbour("/other").restore()).unwrap_err();
        assert!(refusal.to_string().contains(name), "{refusal}");
        flip();
    }
}
