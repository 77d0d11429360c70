//! The bytes of files, and what they cost in requests.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures::future::{join, join_all};
use roundhouse_files::{Allocation, Errno, ReadAhead, Setup};
use roundhouse_formats::config::{BucketUrl, Compression, Size};
use roundhouse_formats::fuse::Changes;
use roundhouse_formats::stored::volume::CHUNK_BYTES;
use roundhouse_formats::stored::volume::rows::{ROOT, kind};
use roundhouse_io::bucket;

use crate::bucket::{Fate, Faulty, PROMPT};
use crate::rig::{MIB, Paths, Rig, SECOND, noise, on_disk};

#[test]
fn random_writes_holes_and_truncations_match_a_model() {
    for seed in 0..6 {
        let (mut rig, mut random, mut model) =
            (Rig::new(seed), fastrand::Rng::with_seed(seed), Vec::new());
        rig.settings.cache_size = Size([0, 2 << 20, 64 << 20][seed as usize % 3]);
        let number = rig.run(async |volume| volume.put("file", b"").await);
        for life in 0..3 {
            rig.settings.compression =
                [Compression::None, Compression::Lz4][(seed + life) as usize % 2];
            rig.run(async |volume| {
                for step in 0..150 {
                    let len_max = [100, 70_000, 3 * MIB][random.usize(..7) / 3];
                    let (offset, len) = (random.usize(..10 * MIB), random.usize(1..len_max));
                    let within = offset.min(model.len())..(offset + len).min(model.len());
                    match random.u8(..20) {
                        0..9 => {
                            let data = if random.bool() {
                                noise(step, len)
                            } else {
                                vec![step as u8; len]
                            };
                            volume.write(number, offset as u64, &data).await.unwrap();
                            model.resize(model.len().max(offset + len), 0);
                            model[offset..][..len].copy_from_slice(&data);
                        }
                        9 => {
                            volume
                                .change(
                                    number,
                                    Changes { size: Some(offset as u64), ..Changes::default() },
                                )
                                .await
                                .unwrap();
                            model.resize(offset, 0);
                        }
                        10 => {
                            let punch = Allocation { zeroes: true, extends: false };
                            volume
                                .allocate(number, offset as u64..(offset + len) as u64, punch)
                                .await
                                .unwrap();
                            model[within].fill(0);
                        }
                        11 => volume.flush(number).await.unwrap(),
                        12 => volume.sync(number).await.unwrap(),
                        13 => drop(volume.collect().await.unwrap()),
                        _ => assert!(
                            volume.bytes(number, offset, len).await.unwrap() == model[within],
                            "seed {seed}"
                        ),
                    }
                    assert_eq!(volume.attributes(number).await.unwrap().size, model.len() as u64);
                }
                assert!(volume.get("file").await.unwrap() == model, "seed {seed}");
                volume.assert_sound().await;
            });
        }
        rig.restored()
            .run(async |volume| assert!(volume.get("file").await.unwrap() == model, "seed {seed}"));
    }
}

#[test]
fn holes_take_no_room_and_can_be_found() {
    Rig::new(0).run(async |volume| {
        let (number, far) = (volume.put("sparse", b"head").await, 1 << 50);
        volume.write(number, far, b"tail").await.unwrap();
        assert_eq!(volume.seek(number, 1, true).await, Ok(4));
        assert_eq!(volume.seek(number, 4, false).await, Ok(far));
        assert_eq!(volume.seek(number, far, true).await, Ok(far + 4));
        assert_eq!(volume.seek(number, far + 4, false).await, Err(Errno::ENXIO));
        assert_eq!(volume.attributes(number).await.unwrap().stored, 8);
        assert_eq!(volume.write(number, i64::MAX as u64, b"x").await, Err(Errno::EFBIG));
    });
}

#[test]
fn a_growing_file_never_shrinks_or_shows_zeros_while_one_upload_is_delayed() {
    let (rig, data, is_over) = (Rig::new(0), noise(0, 30 * MIB), Cell::new(false));
    let mut uploads = 0;
    rig.set_rule(move |method, name| {
        uploads += u32::from(method == "PUT" && name.starts_with("data/"));
        if uploads == 2 {
            uploads += 1;
            Fate::After(3 * SECOND)
        } else {
            PROMPT
        }
    });
    rig.run(async |volume| {
        let number = volume.create("growing", kind::FILE).await.unwrap();
        let write = async {
            for (at, part) in data.chunks(100_000).enumerate() {
                volume.write(number, at as u64 * 100_000, part).await.unwrap();
                rig.sleep(Duration::from_millis(5)).await;
                if at > 200 && at % 7 == 0 {
                    volume.flush(number).await.unwrap();
                }
            }
            volume.sync(number).await.unwrap();
            is_over.set(true);
        };
        let follow = async {
            let (mut size, mut read) = (0, 0);
            while !is_over.get() {
                let seen = volume.lookup(ROOT, b"growing").await.unwrap().1.size;
                assert!(seen >= std::mem::replace(&mut size, seen));
                let more = volume.bytes(number, read, MIB).await.unwrap();
                assert!(
                    data[read..].starts_with(&more)
                        && (read + more.len()) as u64 >= size.min((read + MIB) as u64)
                );
                read += more.len();
                rig.sleep(Duration::from_millis(1)).await;
            }
            assert_eq!(read, data.len());
        };
        join(write, follow).await;
    });
}

#[test]
fn half_a_gibibyte_passes_through_a_small_cache_and_a_slow_bucket() {
    let (dir, objects) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (limit, delay, block) = (64 << 20, Duration::from_millis(50), noise(0, MIB + 512));
    let slow = |setup: &mut Setup| {
        let inner = bucket::connect(&BucketUrl::Folder(objects.path().into()), false).unwrap();
        let rule =
            move |method: &str, _: &str| if method == "PUT" { Fate::After(delay) } else { PROMPT };
        let faulty =
            Faulty { io: setup.io.clone(), inner, rule: Rc::new(RefCell::new(Box::new(rule))) };
        setup.objects = Some(Rc::new(faulty));
        (setup.settings.cache_size, setup.settings.buffer_size) = (Size(limit), Size(limit / 2));
    };
    on_disk(dir.path(), slow, async |volume| {
        let (number, reader) =
            (volume.create("large", kind::FILE).await.unwrap(), ReadAhead::default());
        for at in 0..512 {
            volume.write(number, (at * MIB) as u64, &block[at..][..MIB]).await.unwrap();
            let stats = volume.stats().await;
            assert!(stats.staged_bytes <= limit / 2 + 1024, "the buffer's limit holds");
            assert!(stats.written_bytes <= stats.bucket.put.bytes + limit / 2, "the writer waits");
        }
        for at in 0..512 {
            let read = volume.read(number, (at * MIB) as u64, MIB, &reader).await.unwrap();
            assert!(read.concat() == block[at..][..MIB]);
        }
        assert!(volume.stats().await.cache_evictions > 0);
    });
    let files = std::fs::read_dir(dir.path().join("cache")).unwrap();
    let on_disk: u64 = files.map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!((limit * 9 / 10..=limit).contains(&on_disk), "{on_disk}");
}

fn cold(bytes: usize) -> (Rig, u64, Vec<u8>) {
    let (rig, data) = (Rig::new(0), noise(0, bytes));
    let number = rig.run(async |volume| volume.put("file", &data).await);
    rig.wipe_cache();
    (rig, number, data)
}

#[test]
fn readers_that_miss_one_chunk_share_one_download() {
    let (rig, number, data) = cold(2 * MIB);
    rig.run(async |volume| {
        let before = volume.stats().await.bucket.get.count;
        let reads = join_all((0..32).map(|reader| volume.bytes(number, reader * 4096, 4096))).await;
        assert_eq!(reads.into_iter().flatten().flatten().collect::<Vec<_>>(), data[..32 * 4096]);
        assert_eq!(volume.stats().await.bucket.get.count - before, 1);
    });
}

#[test]
fn a_small_cold_read_downloads_one_chunk_at_most() {
    let (mut rig, number, data) = cold(48 * MIB);
    rig.settings.cache_size = Size(MIB as u64);
    rig.run(async |volume| {
        let (before, reader) = (volume.stats().await.bucket.get, ReadAhead::default());
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..1000 {
            let offset = random.usize(..data.len() / 4096) * 4096;
            assert_eq!(
                volume.read(number, offset as u64, 4096, &reader).await.unwrap().concat(),
                data[offset..][..4096]
            );
        }
        let after = volume.stats().await.bucket.get;
        assert!(after.count - before.count <= 1000);
        assert!(after.bytes - before.bytes <= 1000 * (CHUNK_BYTES as u64 + 64));
    });
}

#[test]
fn a_sequential_read_uses_few_large_downloads_at_once() {
    let (rig, _, data) = cold(64 * MIB);
    rig.set_rule(|method, _| if method == "GET" { Fate::After(SECOND) } else { PROMPT });
    rig.run(async |volume| {
        let (before, start) = (volume.stats().await.bucket.get, rig.machine.now());
        assert!(volume.get("file").await.unwrap() == data);
        let after = volume.stats().await.bucket.get;
        assert!(
            after.count - before.count < 40 && after.bytes - before.bytes < 65 << 20,
            "{after:?}"
        );
        assert!(rig.machine.now() - start < 9 * SECOND);
    });
}

#[test]
fn warmed_files_are_still_cached_after_a_restart() {
    let (rig, _, data) = cold(20 * MIB);
    let warmed = rig.run(async |volume| volume.warm(b"/").await.unwrap());
    assert_eq!((warmed.files, warmed.downloaded_bytes, warmed.overflowed), (1, 20 << 20, false));
    rig.run(async |volume| {
        assert!(volume.get("file").await.unwrap() == data);
        let stats = volume.stats().await;
        assert_eq!((stats.cache_hits, stats.cache_misses), (160, 0));
    });
    let mut rig = rig;
    rig.settings.cache_size = Size(4 << 20);
    assert!(rig.run(async |volume| volume.warm(b"file").await.unwrap()).overflowed);
}

#[test]
fn small_files_share_objects_and_a_small_fsync_is_one_request() {
    Rig::new(0).run(async |volume| {
        for number in 0..2000 {
            volume.put(&format!("file-{number}"), &noise(number, 4096)).await;
        }
        volume.sync(ROOT).await.unwrap();
        let before = volume.stats().await.bucket.put.count;
        assert!(before < 12, "{before}");
        volume.sync(volume.put("translog", b"entry").await).await.unwrap();
        assert_eq!(volume.stats().await.bucket.put.count, before + 1);
    });
}

#[test]
fn compression_shrinks_objects() {
    let (mut rig, text) = (Rig::new(0), b"a line of a log\n".repeat(MIB));
    rig.settings.compression = Compression::Lz4;
    rig.run(async |volume| volume.put("log", &text).await);
    assert!(rig.bucket.data_bytes() < text.len() / 20);
    rig.restored().run(async |volume| assert!(volume.get("log").await.unwrap() == text));
}

#[test]
fn uploads_keep_to_their_cap() {
    let mut rig = Rig::new(0);
    rig.settings.upload_limit = Size(MIB as u64);
    rig.run(async |volume| {
        let (start, number) = (rig.machine.now(), volume.put("file", &noise(0, 10 * MIB)).await);
        assert!(rig.machine.now() - start < SECOND, "a close does not wait for the bucket");
        volume.sync(number).await.unwrap();
        assert!((10 * SECOND..11 * SECOND).contains(&(rig.machine.now() - start)));
    });
}
