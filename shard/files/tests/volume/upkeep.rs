//! Compaction and collection.

use futures::future::join;
use roundhouse_formats::stored::volume::rows::{ROOT, kind};

use crate::bucket::{Fate, PROMPT};
use crate::rig::{MIB, Paths, Rig, SECOND, noise};

#[test]
fn overwriting_one_range_a_hundred_times_leaves_only_the_last_unasked() {
    let rig = Rig::new(0);
    rig.run(async |volume| {
        let number = volume.put("file", b"").await;
        for round in 0..100 {
            volume.write(number, 0, &noise(round, MIB)).await.unwrap();
            volume.sync(number).await.unwrap();
        }
        rig.sleep(15 * SECOND).await;
    });
    assert_eq!(rig.bucket.names("data/").len(), 1);
    rig.restored().run(async |volume| assert!(volume.get("file").await.unwrap() == noise(99, MIB)));
}

#[test]
fn what_a_crash_left_uncommitted_is_collected_and_a_slow_writers_is_not() {
    let (rig, data) = (Rig::new(0), noise(0, 16 * MIB));
    // The second object is uploaded at once, but its commit waits for the first.
    let write_slowly = async |volume: &roundhouse_files::Volume, name| {
        let mut is_first = true;
        rig.set_rule(move |method, name| {
            let is_slow =
                method == "PUT" && name.starts_with("data/") && std::mem::take(&mut is_first);
            if is_slow { Fate::After(30 * SECOND) } else { PROMPT }
        });
        let number = volume.create(name, kind::FILE).await.unwrap();
        volume.write(number, 0, &data).await.unwrap();
        rig.sleep(SECOND).await;
        number
    };
    rig.machine.block_on(rig.open(async |volume| write_slowly(volume, "killed").await)).unwrap();
    assert_eq!(rig.bucket.names("data/").len(), 1);
    rig.run(async |volume| {
        assert_eq!(volume.get("killed").await.unwrap(), b"");
        let number = write_slowly(volume, "slow").await;
        assert_eq!(volume.collect().await.unwrap().objects, 1);
        volume.sync(number).await.unwrap();
    });
    assert_eq!(rig.bucket.names("data/").len(), 2);
    rig.restored().run(async |volume| assert!(volume.get("slow").await.unwrap() == data));
}

#[test]
fn an_object_stays_until_the_change_that_freed_it_is_shipped() {
    let (rig, data) = (Rig::new(0), noise(0, MIB));
    let life = rig.open(async |volume| {
        volume.sync(volume.put("file", &data).await).await.unwrap();
        rig.set_rule(|_, name| if name.starts_with("shipments/") { Fate::Fails } else { PROMPT });
        volume.remove("file").await.unwrap();
        rig.sleep(70 * SECOND).await;
    });
    rig.machine.block_on(life).unwrap();
    rig.restored().run(async |volume| assert!(volume.get("file").await.unwrap() == data));
}

/// A file of 64 extents, which lie in objects that are mostly dead.
fn fragmented(rig: &Rig) -> (u64, Vec<u8>) {
    let data = noise(0, 64 * 4096);
    let number = rig.run(async |volume| {
        let number = volume.put("file", b"").await;
        for (at, page) in data.chunks(4096).enumerate() {
            volume.write(number, at as u64 * 4096, page).await.unwrap();
            volume.flush(number).await.unwrap();
            volume.put("filler", &noise(1, 200_000)).await;
            volume.remove("filler").await.unwrap();
        }
        number
    });
    rig.wipe_cache();
    (number, data)
}

#[test]
fn compaction_joins_fragments_and_frees_sparse_objects_unasked() {
    let rig = Rig::new(0);
    let (number, data) = fragmented(&rig);
    rig.run(async |volume| {
        let before = volume.attributes(number).await.unwrap();
        rig.sleep(75 * SECOND).await;
        assert_eq!(volume.attributes(number).await.unwrap(), before);
    });
    assert!(rig.bucket.data_bytes() < data.len() + 1000);
    rig.wipe_cache();
    rig.run(async |volume| {
        let before = volume.stats().await.bucket.get.count;
        assert!(volume.get("file").await.unwrap() == data);
        assert_eq!(volume.stats().await.bucket.get.count - before, 1);
    });
}

fn stall_first_download(rig: &Rig) {
    let mut is_first = true;
    rig.set_rule(move |method, name| {
        let stalls = method == "GET" && name.starts_with("data/") && std::mem::take(&mut is_first);
        if stalls { Fate::After(5 * SECOND) } else { PROMPT }
    });
}

#[test]
fn a_download_that_outlasts_its_object_gives_the_right_bytes() {
    let rig = Rig::new(0);
    let (number, data) = fragmented(&rig);
    rig.run(async |volume| {
        stall_first_download(&rig);
        // Compaction would share the stalled download, so that part is written anew instead.
        let meanwhile = async {
            volume.write(number, 0, &data[..2 * 4096]).await.unwrap();
            volume.flush(number).await.unwrap();
            let start = rig.machine.now();
            let stalled = rig.bucket.names("data/").remove(0);
            volume.collect().await.unwrap();
            assert!(!rig.bucket.names("data/").contains(&stalled));
            assert!(rig.machine.now() - start < 4 * SECOND);
        };
        assert_eq!(join(volume.bytes(number, 0, 4096), meanwhile).await.0.unwrap(), data[..4096]);
        assert_eq!(volume.stats().await.bucket_damaged, 0);
    });
}

#[test]
fn compaction_never_undoes_a_write() {
    let rig = Rig::new(0);
    let (number, mut data) = fragmented(&rig);
    rig.run(async |volume| {
        stall_first_download(&rig);
        let meanwhile = async {
            rig.sleep(SECOND).await;
            volume.write(number, 5000, b"new").await.unwrap();
            volume.flush(number).await.unwrap();
        };
        join(volume.collect(), meanwhile).await.0.unwrap();
        data[5000..5003].copy_from_slice(b"new");
        assert!(volume.get("file").await.unwrap() == data);
    });
}

#[test]
fn the_chain_of_shipments_is_cut_back_to_a_new_image() {
    let rig = Rig::new(0);
    rig.run(async |volume| {
        for number in 0..1500_u32 {
            volume.put(&number.to_string(), &number.to_le_bytes()).await;
            volume.sync(ROOT).await.unwrap();
        }
        volume.collect().await.unwrap();
    });
    assert!(rig.bucket.names("shipments/").len() < 600);
    assert_eq!(rig.bucket.names("images/").len(), 1);
    rig.restored().run(async |volume| {
        assert_eq!(volume.stats().await.files, 1501);
        volume.assert_sound().await;
    });
}
