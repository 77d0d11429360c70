//! Names and attributes.

use std::collections::BTreeSet;
use std::time::Duration;

use roundhouse_files::{Errno, NewInode, Rename};
use roundhouse_formats::config::Time;
use roundhouse_formats::fuse::Changes;
use roundhouse_formats::stored::volume::rows::{ROOT, Timestamp, kind};

use crate::rig::{Paths, Rig, SECOND, noise, on_disk};

const DIRECTORY: u32 = kind::DIRECTORY | 0o750;

#[test]
fn random_changes_to_names_keep_every_count_right() {
    for seed in 0..8 {
        let (mut rig, mut random) = (Rig::new(seed), fastrand::Rng::with_seed(seed));
        rig.settings.trash = Time(SECOND * 3600 * (seed % 2) as u32);
        rig.run(async |volume| {
            let (mut directories, mut done) = (vec![ROOT], [0; 6]);
            for _ in 0..3000 {
                let mut place =
                    || (directories[random.usize(..directories.len())], [random.u8(b'a'..b'e')]);
                let ((from, name), (to, new_name), step) = (place(), place(), random.usize(..6));
                let new = |mode| NewInode { mode, ..NewInode::default() };
                let how = [Rename::Replace, Rename::Refuse, Rename::Exchange][random.usize(..3)];
                let outcome = match step {
                    0 => volume
                        .make(from, Some(&name), new(DIRECTORY))
                        .await
                        .map(|it| directories.push(it.0)),
                    1 => volume.make(from, Some(&name), new(kind::FILE)).await.map(drop),
                    2 => volume.unlink(from, &name).await,
                    3 => volume.remove_directory(from, &name).await,
                    4 => volume.rename((from, &name), (to, &new_name), how).await,
                    _ => {
                        async {
                            volume
                                .link(volume.lookup(from, &name).await?.0, to, &new_name)
                                .await
                                .map(drop)
                        }
                        .await
                    }
                };
                done[step] += u32::from(outcome.is_ok());
                if directories.len() > 12 {
                    directories.remove(random.usize(1..13));
                }
            }
            assert!(done.iter().all(|&count| count > 10), "seed {seed}: {done:?}");
            volume.assert_sound().await;
            volume.restore_trash(b"/", None).await.unwrap();
            volume.collect().await.unwrap();
            volume.assert_sound().await;
        });
    }
}

#[test]
fn renaming_a_directory_touches_no_object_and_cannot_make_a_loop() {
    Rig::new(0).run(async |volume| {
        volume.create("a", DIRECTORY).await.unwrap();
        let inner = volume.create("a/b", DIRECTORY).await.unwrap();
        volume.put("a/b/file", b"text").await;
        volume.collect().await.unwrap();
        let before = volume.stats().await.bucket;
        assert_eq!(
            volume.rename((ROOT, b"a"), (inner, b"c"), Rename::Replace).await,
            Err(Errno::EINVAL)
        );
        volume.rename((ROOT, b"a"), (ROOT, b"z"), Rename::Replace).await.unwrap();
        assert_eq!(volume.get("z/b/file").await.unwrap(), b"text");
        assert_eq!(volume.stats().await.bucket, before);
        assert_eq!(volume.remove("z").await, Err(Errno::ENOTEMPTY));
        assert_eq!(volume.create(&"n".repeat(256), kind::FILE).await, Err(Errno::ENAMETOOLONG));
    });
}

#[test]
fn a_listing_gives_each_name_once_while_others_are_removed() {
    Rig::new(0).run(async |volume| {
        for number in 0..1000 {
            volume.create(&format!("file-{number}"), kind::FILE).await.unwrap();
        }
        let (mut position, mut seen) = (0, BTreeSet::new());
        while let page @ [.., (last, _)] = &volume.list(ROOT, position, 37).await.unwrap()[..] {
            for (key, _) in page {
                assert!(seen.insert(key.entry_name().to_vec()));
                volume.unlink(ROOT, key.entry_name()).await.unwrap();
            }
            position = last.number();
        }
        assert_eq!(seen.len(), 1000);
    });
}

#[test]
fn a_lock_files_times_stay_equal_to_the_nanosecond() {
    let dir = tempfile::tempdir().unwrap();
    let noted = on_disk(
        dir.path(),
        |_| (),
        async |volume| {
            let (lock, old) = (
                volume.create("write.lock", kind::FILE).await.unwrap(),
                volume.put("old", b"").await,
            );
            volume.write(lock, 0, b"pid").await.unwrap();
            volume.write(old, 0, b"late").await.unwrap();
            let time = Some(Some(Timestamp(-1, 999_999_999)));
            volume.change(old, Changes { modified: time, ..Changes::default() }).await.unwrap();
            let noted =
                [volume.attributes(lock).await.unwrap(), volume.attributes(old).await.unwrap()];
            volume.sync(lock).await.unwrap();
            assert_eq!(volume.attributes(lock).await.unwrap(), noted[0]);
            noted
        },
    );
    assert_eq!(noted[1].modified, Timestamp(-1, 999_999_999));
    on_disk(
        dir.path(),
        |_| (),
        async |volume| {
            for (name, noted) in ["write.lock", "old"].iter().zip(noted) {
                assert_eq!(volume.lookup(ROOT, name.as_bytes()).await.unwrap().1, noted);
            }
        },
    );
}

#[test]
fn after_ten_thousand_publications_the_new_name_is_always_there_and_the_old_never() {
    let rig = Rig::new(0);
    // In parts, since a simulated run has a time limit.
    for part in 0..4 {
        rig.run(async |volume| {
            for round in part * 2500..(part + 1) * 2500_u32 {
                let number = volume.put("pending", &round.to_le_bytes()).await;
                volume.sync(number).await.unwrap();
                volume
                    .rename((ROOT, b"pending"), (ROOT, b"segments"), Rename::Replace)
                    .await
                    .unwrap();
                volume.sync(ROOT).await.unwrap();
                assert_eq!(volume.get("segments").await.unwrap(), round.to_le_bytes());
                assert_eq!(volume.get("pending").await, Err(Errno::ENOENT));
            }
        });
    }
    rig.restored().run(async |volume| {
        assert_eq!(volume.get("segments").await.unwrap(), 9999_u32.to_le_bytes())
    });
}

#[test]
fn an_unlinked_file_lasts_while_it_is_held_and_no_longer() {
    let (rig, data) = (Rig::new(0), noise(0, 3 << 20));
    rig.run(async |volume| {
        let (held, crashed) = (volume.put("held", &data).await, volume.put("crashed", &data).await);
        for (number, name) in [(held, "held"), (crashed, "crashed")] {
            volume.hold(number);
            volume.remove(name).await.unwrap();
        }
        assert_eq!(volume.collect().await.unwrap().objects, 0);
        assert_eq!(volume.bytes(held, 0, data.len()).await.unwrap(), data);
        volume.let_go(held, 1);
        assert_eq!(volume.collect().await.unwrap().objects, 1);
    });
    rig.run(async |volume| assert_eq!(volume.collect().await.unwrap().objects, 1));
    assert_eq!(rig.bucket.data_bytes(), 0);
}

#[test]
fn extended_attributes_follow_their_flags_and_go_with_their_file() {
    Rig::new(0).run(async |volume| {
        let (number, (create, replace)) = (volume.put("file", b"").await, (1, 2));
        let set = async |name: &str, value, flags| {
            volume.set_extended(number, name.as_bytes(), value, flags).await
        };
        assert_eq!(set("user.a", Some(b"1"), replace).await, Err(Errno::ENODATA));
        assert_eq!(set("user.a", Some(b"1"), create).await, Ok(()));
        assert_eq!(set("user.a", Some(b"2"), create).await, Err(Errno::EEXIST));
        assert_eq!(set("user.b", None, 0).await, Err(Errno::ENODATA));
        assert_eq!(set("system.posix_acl_access", Some(b""), 0).await, Err(Errno::EOPNOTSUPP));
        assert_eq!(volume.extended(number, b"user.a").await.unwrap(), b"1");
        assert_eq!(volume.extended_names(number).await.unwrap(), [b"user.a"]);
        volume.remove("file").await.unwrap();
        volume.collect().await.unwrap();
        assert_eq!(volume.extended(number, b"user.a").await, Err(Errno::ENODATA));
    });
}

#[test]
fn the_trash_keeps_a_tree_and_puts_it_back() {
    let mut rig = Rig::new(0);
    rig.settings.trash = Time(Duration::from_secs(3600));
    rig.run(async |volume| {
        let folder = volume.create("index", DIRECTORY).await.unwrap();
        volume.put("index/a", b"first").await;
        volume.put("index/new", b"second").await;
        volume.put("index-b", b"other").await;
        volume.rename((folder, b"new"), (folder, b"a"), Rename::Replace).await.unwrap();
        for path in ["index/a", "index", "index-b"] {
            volume.remove(path).await.unwrap();
        }
        assert_eq!(volume.collect().await.unwrap().objects, 0);
    });
    rig.restored().run(async |volume| {
        let listed = volume.list_trash(b"index", None).await.unwrap();
        assert_eq!(
            Vec::from_iter(listed.iter().map(|it| &it.path)),
            ["/index/a", "/index/a", "/index"]
        );
        assert_eq!(
            volume.restore_trash(b"index/a", None).await.unwrap().paths,
            ["/index", "/index/a"]
        );
        assert_eq!(volume.lookup(ROOT, b"index").await.unwrap().1.mode, DIRECTORY);
        assert_eq!(volume.get("index/a").await.unwrap(), b"second");
        assert_eq!(volume.restore_trash(b"index", None).await.unwrap().skipped, ["/index/a"]);
        let beside = volume.restore_trash(b"index/a", None).await.unwrap().paths;
        assert_eq!(volume.get(&beside[0]).await.unwrap(), b"first");
        assert_eq!(volume.empty_trash(Duration::ZERO).await, Ok(1));
        volume.collect().await.unwrap();
        assert_eq!(volume.stats().await.file_bytes, 11);
        volume.assert_sound().await;
    });
}
