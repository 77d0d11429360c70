//! One bucket has one writer.

use futures::future::join;
use roundhouse_files::Errno;
use roundhouse_formats::stored::volume::rows::kind;

use crate::bucket::{Fate, PROMPT};
use crate::rig::{MIB, Paths, Rig, SECOND, noise};

async fn refusal(rig: &Rig) -> String {
    rig.open(async |_| ()).await.unwrap_err().to_string()
}

#[test]
fn a_second_writer_is_refused_until_the_first_has_stopped() {
    let first = Rig::new(0);
    let second = first.neighbour("/second");
    first.run(async |volume| {
        volume.sync(volume.put("file", b"text").await).await.unwrap();
        assert!(refusal(&second).await.contains("takes no second writer"));
        second.restore().await.unwrap();
        assert!(refusal(&second).await.contains("has a writer already"));
    });
    let start = first.machine.now();
    second.run(async |volume| assert_eq!(volume.get("file").await.unwrap(), b"text"));
    assert!(first.machine.now() - start < SECOND, "a lease that was given up is not waited for");
    assert!(first.machine.block_on(refusal(&first)).contains("newer metadata"));
}

#[test]
fn a_writer_that_was_cut_off_and_replaced_acknowledges_and_deletes_nothing() {
    let first = Rig::new(0);
    let (second, data) = (first.neighbour("/second"), noise(0, MIB));
    let life = first.open(async |deposed| {
        deposed.sync(deposed.put("kept", &data).await).await.unwrap();
        first.set_rule(|_, _| Fate::Fails);
        deposed.remove("kept").await.unwrap();
        let lost = deposed.put("lost", b"text").await;
        let take_over = async {
            second.restore().await.unwrap();
            let life = second.open(async |volume| {
                volume.sync(volume.put("new", &data).await).await.unwrap();
                volume.collect().await.unwrap();
                first.set_rule(|_, _| PROMPT);
                second.sleep(70 * SECOND).await;
                volume.assert_sound().await;
            });
            life.await.unwrap();
        };
        assert_eq!(join(deposed.sync(lost), take_over).await.0, Err(Errno::EIO));
        assert_eq!(deposed.create("more", kind::FILE).await, Err(Errno::EROFS));
    });
    first.machine.block_on(life).unwrap();
    first.restored().run(async |volume| {
        assert!(
            volume.get("kept").await.unwrap() == data && volume.get("new").await.unwrap() == data
        );
        assert_eq!(volume.get("lost").await, Err(Errno::ENOENT));
    });
}

#[test]
fn an_outdated_copy_only_reads() {
    let rig = Rig::new(0);
    rig.run(async |volume| volume.put("old", b"text").await);
    let mut copy = Rig { machine: rig.machine.fork(1), ..rig.neighbour("/volume") };
    rig.run(async |volume| volume.put("new", b"text").await);
    let before = rig.bucket.0.borrow().clone();
    assert!(copy.machine.block_on(refusal(&copy)).contains("--read-only"));
    copy.settings.read_only = true;
    copy.run(async |volume| {
        assert_eq!(volume.get("old").await.unwrap(), b"text");
        assert_eq!(volume.remove("old").await, Err(Errno::EROFS));
        assert_eq!(volume.collect().await, Err(Errno::EROFS));
        copy.sleep(70 * SECOND).await;
    });
    assert!(*rig.bucket.0.borrow() == before);
}

#[test]
fn the_wrong_bucket_is_refused() {
    let (mut rig, other) = (Rig::new(0), Rig::new(1));
    rig.run(async |_| ());
    other.run(async |_| ());
    rig.bucket = other.bucket;
    assert!(rig.machine.block_on(refusal(&rig)).contains("another volume"));
    rig.bucket = Default::default();
    assert!(rig.machine.block_on(refusal(&rig)).contains("holds no volume"));
}

#[test]
fn replicas_take_turns_at_once_with_all_that_was_closed() {
    let mut first = Rig::new(0);
    first.settings.is_replicated = true;
    let servers = [first.neighbour("/second"), first];
    for turn in 0..5 {
        let (rig, start) = (&servers[turn % 2], servers[0].machine.now());
        let life = rig.open(async |volume| {
            for earlier in 0..turn {
                let expected = noise(earlier as u64, earlier * MIB + 10);
                assert!(volume.get(&earlier.to_string()).await.unwrap() == expected);
            }
            volume.assert_sound().await;
            volume.put(&turn.to_string(), &noise(turn as u64, turn * MIB + 10)).await;
        });
        rig.machine.block_on(life).unwrap();
        rig.machine.cut_power();
        assert!(rig.machine.now() - start < SECOND);
    }
}
