//! Several mounts of one volume, whose database is in memory and may misbehave.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join, join_all};
use roundhouse_files::{Errno, LockOwner, Rename, Volume};
use roundhouse_formats::config::Time;
use roundhouse_formats::fuse::Changes;
use roundhouse_formats::stored::volume::rows::{Lock, ROOT, kind};
use roundhouse_io::Io;
use roundhouse_io::bucket::{Attempt, Refusal};
use roundhouse_io::database::{Commit, Database, Outcome, Position, Row};

use crate::bucket::{Fate, PROMPT, Rule};
use crate::rig::{MIB, Paths, Rig, SECOND, noise};

#[derive(Default)]
pub struct Tables {
    rows: BTreeMap<Vec<u8>, Vec<u8>>,
    journal: Vec<(Position, Vec<u8>)>,
}

impl Tables {
    fn exchange(&mut self, seen: &Position, commit: Option<&Commit>) -> Outcome {
        let newest = self.journal.last().map(|(position, _)| position.clone()).unwrap_or_default();
        let Some(commit) = commit.filter(|_| newest == *seen) else {
            let following =
                self.journal.iter().skip(seen.number as usize).take(3).cloned().collect();
            return Outcome::Found { newest, following };
        };
        self.rows.extend(commit.puts.iter().cloned());
        commit.deletions.iter().for_each(|key| drop(self.rows.remove(key)));
        self.journal.push((
            Position { number: seen.number + 1, tag: commit.tag.clone() },
            commit.record.clone(),
        ));
        Outcome::Committed
    }
}

/// One mount's line to the tables. Its requests meet the same rule as those to the bucket.
pub struct Line(pub Io, pub Rc<RefCell<Tables>>, pub Rule);

impl Line {
    fn pass<T: 'static>(&self, request: impl FnOnce(&mut Tables) -> T + 'static) -> Attempt<T> {
        let (io, tables, fate) = (self.0.clone(), self.1.clone(), self.2.borrow_mut()("ASK", ""));
        async move {
            let delay = if let Fate::After(delay) = fate { delay / 2 } else { Duration::ZERO };
            io.sleep(delay).await;
            let answer = (!matches!(fate, Fate::Fails)).then(|| request(&mut tables.borrow_mut()));
            io.sleep(delay).await;
            answer
                .filter(|_| matches!(fate, Fate::After(_)))
                .ok_or(Refusal::Failed("no answer".into()))
        }
        .boxed_local()
    }
}

impl Database for Line {
    fn exchange(&self, seen: Position, commit: Option<Arc<Commit>>) -> Attempt<Outcome> {
        self.pass(move |tables| tables.exchange(&seen, commit.as_deref()))
    }

    fn rows_after(&self, key: Vec<u8>) -> Attempt<Vec<Row>> {
        self.pass(move |tables| {
            let later = tables.rows.range(key.clone()..).filter(|(other, _)| **other != key);
            later.take(5).map(|(key, value)| (key.clone(), value.clone())).collect()
        })
    }
}

fn pair(seed: u64) -> [Rig; 2] {
    let mut first = Rig::new(seed);
    first.settings.meta = Some("roundhouse://user@database".parse().unwrap());
    [first.neighbour("/second"), first]
}

fn with_both([a, b]: &[Rig; 2], work: impl AsyncFnOnce(&Volume, &Volume)) {
    let life = a.open(async |a| b.open(async |b| work(a, b).await).await.unwrap());
    a.machine.block_on(life).unwrap();
}

const WHOLE: Lock = Lock {
    member: 0,
    owner: 1,
    handle: 1,
    process: 1,
    is_flock: false,
    is_exclusive: true,
    first: 0,
    last: u64::MAX,
};

async fn lock(volume: &Volume, number: u64, waits: bool) -> Result<(), Errno> {
    volume.lock(number, WHOLE, || (!waits).then_some(Errno::EAGAIN)).await
}

#[test]
fn racing_mounts_lose_no_append_and_break_no_tree_whatever_answers_are_lost() {
    for seed in 0..12 {
        let (rigs, mut random) = (pair(seed), fastrand::Rng::with_seed(seed));
        with_both(&rigs, async |a, b| {
            let log = a.put("log", b"").await;
            let mut folders = vec![ROOT];
            for name in ["0", "1", "2", "3"] {
                folders.push(a.create(name, kind::DIRECTORY).await.unwrap());
            }
            for (rig, mut random) in rigs.iter().map(|rig| (rig, random.fork())) {
                rig.set_rule(move |_, _| match random.u8(..30) {
                    0 => Fate::Fails,
                    1 => Fate::LosesAnswer,
                    _ => Fate::After(Duration::from_micros(1 << random.u8(6..13))),
                });
            }
            let append = async |volume: &Volume, own: u8| {
                for _ in 0..20 {
                    lock(volume, log, true).await.unwrap();
                    volume
                        .write(log, volume.attributes(log).await.unwrap().size, &[own])
                        .await
                        .unwrap();
                    volume.unlock(log, WHOLE).await.unwrap();
                }
            };
            let shuffle = async |volume: &Volume, mut random: fastrand::Rng| {
                for _ in 0..200 {
                    let ([from, to], name) =
                        ([(); 2].map(|()| folders[random.usize(..5)]), [random.u8(b'0'..b'4')]);
                    let moved = volume.rename((from, &name), (to, &name), Rename::Replace).await;
                    assert!(matches!(moved, Ok(()) | Err(Errno::ENOENT | Errno::EINVAL)));
                }
            };
            let publish = async |writer: &Volume, reader: &Volume, name: &str| {
                for round in 0..10 {
                    let (data, draft) =
                        (noise(round, [10, 70_000][round as usize % 2]), format!("{name}.new"));
                    writer.put(&draft, &data).await;
                    writer
                        .rename((ROOT, draft.as_bytes()), (ROOT, name.as_bytes()), Rename::Replace)
                        .await
                        .unwrap();
                    reader.refresh().await.unwrap();
                    assert!(reader.get(name).await.unwrap() == data, "seed {seed}");
                    reader.collect().await.unwrap();
                }
            };
            let shuffles = join(shuffle(a, random.fork()), shuffle(b, random.fork()));
            join(
                join(join(append(a, 0), append(b, 1)), shuffles),
                join(publish(a, b, "a"), publish(b, a, "b")),
            )
            .await;

            a.refresh().await.unwrap();
            let appended = a.get("log").await.unwrap();
            assert_eq!((appended.len(), appended.iter().sum::<u8>()), (40, 20), "seed {seed}");
            for mut folder in folders.iter().copied() {
                for _ in 0..4 {
                    folder = a.attributes(folder).await.unwrap().parent;
                }
                assert_eq!(folder, ROOT, "seed {seed}: a loop");
            }
            join(a.assert_sound(), b.assert_sound()).await;
        });
    }
}

#[test]
fn a_mount_that_never_pauses_does_not_starve_a_slower_one() {
    let (rigs, is_over) = (pair(0), Cell::new(false));
    with_both(&rigs, async |busy, slow| {
        rigs[1].set_rule(|_, _| Fate::After(Duration::from_millis(3)));
        let hammer = async |writer: u32| {
            rigs[0].sleep(Duration::from_micros(300) * writer).await;
            while !is_over.get() {
                busy.change(ROOT, Changes::default()).await.unwrap();
            }
        };
        let patient = async {
            let start = rigs[1].machine.now();
            for name in ["a", "b", "c"] {
                slow.create(name, kind::FILE).await.unwrap();
            }
            is_over.set(true);
            assert!(rigs[1].machine.now() - start < 3 * SECOND);
        };
        join(join_all((0..4).map(hammer)), patient).await;
    });
}

#[test]
fn a_silent_mounts_locks_and_open_files_last_for_its_lease_and_then_it_can_do_nothing() {
    let (rigs, data) = (pair(0), noise(0, 2 * MIB));
    with_both(&rigs, async |a, silent| {
        let (locked, open) = (a.put("locked", b"").await, a.put("open", &data).await);
        silent.open(open).await.unwrap();
        lock(silent, locked, false).await.unwrap();
        a.remove("open").await.unwrap();
        rigs[0].sleep(30 * SECOND).await;
        assert!(silent.bytes(open, 0, data.len()).await.unwrap() == data);
        assert_eq!(lock(a, locked, false).await, Err(Errno::EAGAIN));

        rigs[1].set_rule(|_, _| Fate::Fails);
        let start = rigs[0].machine.now();
        lock(a, locked, true).await.unwrap();
        assert!((10 * SECOND..25 * SECOND).contains(&(rigs[0].machine.now() - start)));
        a.collect().await.unwrap();
        assert_eq!(rigs[0].bucket.data_bytes(), 0);

        silent.write(locked, 0, b"late").await.unwrap();
        rigs[1].set_rule(|_, _| PROMPT);
        assert_eq!(silent.flush(locked).await, Err(Errno::EIO));
        assert!(silent.close().await.unwrap_err().to_string().contains("longer than its lease"));
        a.refresh().await.unwrap();
        assert_eq!(a.get("locked").await.unwrap(), b"");
    });
}

#[test]
fn an_outage_of_the_database_fails_calls_after_the_timeout_and_drops_no_member() {
    let mut rigs = pair(0);
    rigs[0].settings.bucket_timeout = Time(5 * SECOND);
    with_both(&rigs, async |a, b| {
        let number = a.put("file", b"").await;
        lock(b, number, false).await.unwrap();
        rigs.iter().for_each(|rig| rig.set_rule(|_, _| Fate::Fails));
        assert_eq!(a.refresh().await, Err(Errno::EIO));
        for (rig, seconds) in rigs.iter().zip([30, 8]) {
            rig.sleep(seconds * SECOND).await;
            rig.set_rule(|_, _| PROMPT);
        }
        rigs[0].sleep(20 * SECOND).await;
        assert_eq!(lock(a, number, false).await, Err(Errno::EAGAIN));
        b.unlock_all(number, LockOwner::Handle(WHOLE.handle)).await.unwrap();
        assert_eq!(lock(a, number, false).await, Ok(()));
    });
}

#[test]
fn no_mount_collects_what_another_has_yet_to_commit_until_that_one_is_gone() {
    let (rigs, data) = (pair(0), noise(0, 16 * MIB));
    with_both(&rigs, async |a, b| {
        let mut is_first = true;
        rigs[1].set_rule(move |method, _| {
            if method == "PUT" && std::mem::take(&mut is_first) {
                Fate::After(60 * SECOND)
            } else {
                PROMPT
            }
        });
        b.write(b.create("slow", kind::FILE).await.unwrap(), 0, &data).await.unwrap();
        rigs[0].sleep(SECOND).await;
        assert_eq!(rigs[0].bucket.names("data/").len(), 1);
        assert_eq!(a.collect().await.unwrap().objects, 0);
    });
    // A restart takes the place of its own last run at once.
    rigs[1].run(async |volume| assert_eq!(volume.collect().await.unwrap().objects, 1));
}

#[test]
fn small_files_that_are_closed_together_share_requests() {
    pair(0)[0].run(async |volume| {
        join_all(
            (0..200).map(async |number| volume.put(&number.to_string(), &noise(number, 100)).await),
        )
        .await;
        assert!(volume.stats().await.bucket.put.count < 6);
    });
}

#[test]
fn a_subdir_has_a_trash_of_its_own_and_a_read_only_mount_only_locks() {
    let mut rigs = pair(0);
    rigs[0].settings.trash = Time(3600 * SECOND);
    rigs[1].settings.subdir = "own".into();
    with_both(&rigs, async |whole, confined| {
        whole.create("own", kind::DIRECTORY).await.unwrap();
        for path in ["own/file", "other"] {
            whole.put(path, b"text").await;
            whole.remove(path).await.unwrap();
        }
        confined.refresh().await.unwrap();
        assert_eq!(confined.list_trash(b"/", None).await.unwrap()[0].path, "/file");
        assert_eq!(confined.restore_trash(b"../other", None).await.unwrap().paths, [""; 0]);
        assert_eq!(confined.empty_trash(Duration::ZERO).await, Ok(1));
        whole.refresh().await.unwrap();
        assert_eq!(whole.restore_trash(b"/", None).await.unwrap().paths, ["/other"]);
    });
    rigs[0].settings.read_only = true;
    rigs[0].run(async |volume| {
        assert_eq!(volume.remove("other").await, Err(Errno::EROFS));
        assert_eq!(lock(volume, volume.resolve(b"other").await.unwrap(), false).await, Ok(()));
    });
}

#[test]
fn a_database_or_bucket_of_another_volume_or_another_time_is_refused() {
    let refusal = |rig: &Rig| rig.machine.block_on(rig.open(async |_| ())).unwrap_err().to_string();
    let [mut rig, _] = pair(0);
    rig.run(async |volume| volume.put("file", b"text").await);
    let life = rig.open(async |volume| {
        let last = rig.tables.borrow_mut().journal.pop().unwrap();
        assert_eq!(volume.refresh().await, Err(Errno::EIO));
        assert!(volume.close().await.unwrap_err().to_string().contains("was restored"));
        rig.tables.borrow_mut().journal.push(last);
    });
    rig.machine.block_on(life).unwrap();

    assert!(
        refusal(&Rig { tables: Rc::default(), ..rig.neighbour("/other") })
            .contains("another volume")
    );
    assert!(
        refusal(&Rig { bucket: Rc::default(), ..rig.neighbour("/other") })
            .contains("does not hold")
    );
    rig.settings.meta = None;
    assert!(refusal(&rig).contains("--meta") && refusal(&rig.neighbour("/new")).contains("--meta"));
}
