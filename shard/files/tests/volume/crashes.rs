//! Power cuts, kills and failed disk calls at any step, and the loss of the whole machine.

use std::cell::RefCell;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use roundhouse_files::{Errno, Rename, Volume};
use roundhouse_formats::stored::volume::rows::{ROOT, kind};
use roundhouse_io::sim::{Plan, Stop};

use crate::bucket::Fate;
use crate::rig::{MIB, Paths, Rig, noise};

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Promise {
    Nothing,
    Closed,
    Synced,
}

/// Files are named by their place here, which is also the seed of their bytes.
#[derive(Default)]
struct History(RefCell<Vec<(usize, Promise)>>);

impl History {
    async fn write_files(&self, volume: &Volume, seed: u64) -> Result<(), Errno> {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..5 {
            let len_max = [100, 100, 50_000, 50_000, 2 * MIB][random.usize(..5)];
            let (len, at) = (random.usize(..len_max), self.0.borrow().len());
            self.0.borrow_mut().push((len, Promise::Nothing));
            let (draft, data) = (format!("draft-{at}"), noise(at as u64, len));
            let number = volume.create(&draft, kind::FILE).await?;
            volume.write(number, 0, &data[..len / 3]).await?;
            if random.bool() {
                volume.flush(number).await?;
            }
            volume.write(number, len as u64 / 3, &data[len / 3..]).await?;
            volume.flush(number).await?;
            let renames = random.bool();
            if renames {
                volume
                    .rename(
                        (ROOT, draft.as_bytes()),
                        (ROOT, at.to_string().as_bytes()),
                        Rename::Refuse,
                    )
                    .await?;
            }
            self.0.borrow_mut()[at].1 = Promise::Closed;
            match random.u8(..6) {
                0 | 1 => {
                    volume.sync(number).await?;
                    self.0.borrow_mut()[at].1 = Promise::Synced;
                }
                2 if !renames => {
                    self.0.borrow_mut()[at].1 = Promise::Nothing;
                    volume.remove(&draft).await?;
                    volume.collect().await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Files with at least the promise `kept` are whole. Any other is absent, or a true prefix.
    async fn verify(&self, volume: &Volume, kept: Promise, context: &str) {
        for (at, (len, promise)) in self.0.clone().into_inner().into_iter().enumerate() {
            let found =
                volume.get(&at.to_string()).await.or(volume.get(&format!("draft-{at}")).await);
            match found {
                Ok(found) if found.len() == len || promise < kept => {
                    assert!(
                        noise(at as u64, len).starts_with(&found),
                        "{context}: file {at} is wrong"
                    );
                }
                other => assert!(
                    other == Err(Errno::ENOENT) && promise < kept,
                    "{context}: file {at} is lost"
                ),
            }
        }
        volume.assert_sound().await;
    }
}

#[test]
fn no_crash_loses_a_closed_file_and_no_lost_machine_a_synced_one() {
    let rounds = std::env::var("RIG_ROUNDS").map_or(100, |rounds| rounds.parse().unwrap());
    for seed in 0..rounds {
        let (rig, history, mut random) =
            (Rig::new(seed), History::default(), fastrand::Rng::with_seed(seed));
        let mut delays = random.fork();
        rig.set_rule(move |_, _| Fate::After(Duration::from_micros(1 << delays.u8(6..16))));
        for life in 0..3 {
            let work = rig.open(async |volume| {
                let writers = (0..3)
                    .map(|writer| history.write_files(volume, seed << 8 | life << 4 | writer));
                join_all(writers).await;
                drop(volume.close().await);
            });
            let step = random.u64(..330);
            let plan =
                if random.u8(..5) == 0 { Plan::fail_at(step.max(1)) } else { Plan::stop_at(step) };
            let stop = rig.machine.run(plan, vec![work.boxed_local()]);
            assert!(!matches!(stop, Stop::Hung(_)), "seed {seed}, life {life}");
            if random.u8(..4) == 0 { rig.machine.kill() } else { rig.machine.cut_power() }
        }
        if !rig.bucket.names("shipments/").is_empty() {
            rig.restored().run(async |volume| {
                history.verify(volume, Promise::Synced, &format!("seed {seed}, restored")).await
            });
        }
        rig.run(async |volume| {
            history.verify(volume, Promise::Closed, &format!("seed {seed}")).await
        });
    }
}

#[test]
fn a_checkpoint_keeps_data_that_is_not_uploaded() {
    let (rig, data) = (Rig::new(0), noise(0, 5 * MIB));
    rig.run(async |_| ());
    let life = rig.open(async |volume| {
        rig.set_rule(|_, _| Fate::Fails);
        volume.put("large", &data).await;
        volume.put("small", &data[..100]).await;
        volume.close().await.unwrap_err();
    });
    rig.machine.block_on(life).unwrap();
    rig.machine.cut_power();
    let list = async { rig.machine.io().list("/volume/meta/snapshots".as_ref()).await };
    let images = rig.machine.block_on(list).unwrap();
    assert!(images.iter().any(|(_, bytes)| *bytes > data.len() as u64));
    rig.set_rule(|_, _| crate::bucket::PROMPT);
    rig.run(async |_| ());
    rig.restored().run(async |volume| {
        assert!(volume.get("large").await.unwrap() == data);
        assert_eq!(volume.get("small").await.unwrap(), data[..100]);
    });
}
