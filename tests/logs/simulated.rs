//! Power cuts, failed calls and a full disk, at every step.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use futures::future::{join, join_all, select};
use roundhouse_formats::config;
use roundhouse_formats::scribe::Stores;
use roundhouse_io::folder::Setback;
use roundhouse_io::plain::PlainFiles;
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_logs::{Logs, Query, Settings, Start, Verdict, offline};

use crate::machine::{self, read_all};
use crate::support::ledger::{CATEGORIES, KEPT, Ledger, SENDERS, scribe_conf};
use crate::support::scribe::unpack;
use crate::support::{OnFailure, seeds};

#[derive(Clone, Copy)]
struct Life {
    cores: usize,
    /// For each sender.
    calls: u64,
    reloads: bool,
    closes: bool,
}

const BUSY: Life = Life { cores: 2, calls: 40, reloads: true, closes: true };

struct Rig {
    machine: Machine,
    ledger: RefCell<Ledger>,
    /// The consumer's offset that was last acknowledged.
    consumed: Cell<u64>,
}

fn stores() -> Stores {
    Stores::parse_scribe_conf(&scribe_conf("/out")).unwrap()
}

fn settings(root: &str, cores: usize) -> Settings {
    let mut config = config::Logs::default();
    config.stores = stores();
    machine::settings(root, cores, config)
}

impl Rig {
    fn new(seed: u64) -> Self {
        let ledger = Ledger::new(seed, CATEGORIES).into();
        Self { machine: Machine::new(seed), ledger, consumed: Cell::new(0) }
    }

    async fn send(&self, logs: &Logs, sender: usize, calls: u64) {
        for _ in 0..calls {
            let (batch, mut call) = (self.ledger.borrow_mut().next_call(sender), logs.call(0));
            call.producer = batch.producer;
            for (category, message, number) in &batch.entries {
                call.push_numbered(category.as_bytes(), message, *number);
            }
            let verdict = logs.append(call).await;
            assert!(!matches!(verdict, Verdict::Refused(_)), "{verdict:?}");
            self.ledger.borrow_mut().hear(&batch, verdict == Verdict::Ok);
        }
    }

    /// Follows a category as a named consumer.
    async fn consume(&self, logs: &Logs) {
        let mut start = Start::Consumer(b"job".into());
        loop {
            let query = Query { category: b"kept".into(), start, wait: Duration::from_secs(1) };
            let Ok(page) = logs.read(query).await else { return std::future::pending().await };
            assert!(page.from >= self.consumed.get(), "the consumer went back");
            let mut messages = Vec::new();
            unpack(&page, &mut messages);
            for (offset, message) in (page.from..).zip(messages) {
                self.ledger.borrow_mut().show("kept", offset, &message);
            }
            if logs.commit(b"kept".into(), b"job".into(), Some(page.next)).await.is_ok() {
                self.consumed.set(page.next);
            }
            start = Start::Offset(page.next);
        }
    }

    /// Returns how many steps it took.
    fn live(&self, life: Life, plan: Plan) -> u64 {
        let clients = async |logs: &Logs| {
            let senders = join_all((0..SENDERS).map(|it| self.send(logs, it, life.calls)));
            let reload = async {
                self.machine.io().sleep(Duration::from_millis(6)).await;
                if life.reloads {
                    logs.use_stores(stores()).await;
                }
            };
            let busy = join(senders, reload);
            select(Box::pin(busy), Box::pin(self.consume(logs))).await;
            if life.closes { logs.close().await } else { Ok(()) }
        };
        match machine::run(&self.machine, plan, settings("/data/logs", life.cores), clients) {
            Stop::Finished | Stop::Interrupted => {}
            Stop::Failed(_) if plan.fail_at.is_some() => {}
            stop => panic!("{stop:?}"),
        }
        self.machine.steps()
    }

    fn verify(&self, cores: usize) {
        let (machine, io) = (&self.machine, self.machine.io());
        if machine.block_on(async { io.list(Path::new("/data")).await }).is_ok() {
            let verdict = machine.block_on(offline::check(&io, Path::new("/data"))).unwrap();
            assert!(verdict.damage.is_empty(), "{verdict:?}");
        }
        let check = async |logs: &Logs| {
            for category in KEPT {
                let (first, messages) = read_all(logs, category).await;
                assert_eq!(first, 0);
                self.ledger.borrow().check(category, &messages);
            }
            while logs.status().await.categories.iter().any(|it| it.backlog > 0) {
                io.sleep(Duration::from_millis(200)).await;
            }
            let consumers = logs.status().await.categories.into_iter().flat_map(|it| it.consumers);
            assert!(consumers.map(|(_, offset)| offset).sum::<u64>() >= self.consumed.get());
            logs.close().await
        };
        let stop = machine::run(machine, Plan::default(), settings("/data/logs", cores), check);
        assert!(matches!(stop, Stop::Finished), "{stop:?}");
        machine.cut_power();
        self.ledger.borrow().check_files(|folder| {
            let folder = Path::new("/out").join(folder);
            let read = |name| {
                machine.block_on(async { machine.read(folder.join(name), 0..u64::MAX).await })
            };
            let names = machine
                .block_on(async { PlainFiles::list(machine, folder.clone()).await })
                .unwrap();
            names.into_iter().map(|name| read(name).unwrap()).collect()
        });
    }
}

fn at_every_step(seed: u64, life: impl Fn(&Rig, u64) -> u64) {
    for step in 0.. {
        let _failure = OnFailure(format!("seed {seed}, step {step}"));
        let rig = Rig::new(seed);
        let steps = life(&rig, step);
        rig.machine.cut_power();
        rig.verify(1 + step as usize % 3);
        if step > steps {
            return assert!(step > 100, "the life is too short to show anything");
        }
    }
}

#[test]
fn a_power_cut_at_every_step_loses_and_repeats_nothing() {
    at_every_step(1, |rig, step| rig.live(BUSY, Plan::stop_at(step)));
}

#[test]
fn a_failure_of_every_call_loses_and_repeats_nothing() {
    at_every_step(2, |rig, step| rig.live(BUSY, Plan::fail_at(step)));
}

#[test]
fn a_power_cut_at_every_step_of_recovery_loses_and_repeats_nothing() {
    at_every_step(3, |rig, step| {
        rig.live(Life { cores: 3, calls: 1000, ..BUSY }, Plan::stop_at(260));
        rig.machine.kill();
        rig.live(Life { calls: 1, reloads: false, ..BUSY }, Plan::stop_at(step))
    });
}

#[test]
fn seeded_schedules_lose_and_repeat_nothing() {
    for seed in seeds(300) {
        let _failure = OnFailure(format!("RIG_SEED={seed} RIG_ROUNDS=1"));
        let (rig, mut random) = (Rig::new(seed), Rng::with_seed(seed));
        for _ in 0..4 {
            let (cores, calls) = (random.usize(1..=4), random.u64(..40));
            let life = Life { cores, calls, reloads: random.bool(), closes: random.bool() };
            let (step, fails) = (random.u64(..900), random.u8(..5) == 0);
            rig.live(life, if fails { Plan::fail_at(step) } else { Plan::stop_at(step) });
            // A failed sync takes as much as a power cut does.
            if fails || random.u8(..3) > 0 { rig.machine.cut_power() } else { rig.machine.kill() }
        }
        rig.verify(random.usize(1..=4));
    }
}

#[test]
fn a_full_disk_gets_try_later_and_every_ok_arrives() {
    for seed in 0..20 {
        let _failure = OnFailure(format!("seed {seed}"));
        let rig = &Rig::new(seed);
        let clients = async |logs: &Logs| {
            let send = |calls| join_all((0..SENDERS).map(move |it| rig.send(logs, it, calls)));
            send(5).await;
            rig.machine.set_capacity(rig.machine.used_bytes() + seed * 30_000);
            while rig.ledger.borrow().refused_calls < 20 {
                send(5).await;
            }
            assert!(logs.status().await.problem().is_some());
            let (_, kept) = read_all(logs, "kept").await;
            rig.ledger.borrow().check("kept", &kept);
            rig.machine.set_capacity(u64::MAX);
            rig.machine.io().sleep(Duration::from_secs(3)).await;
            let refused = rig.ledger.borrow().refused_calls;
            send(5).await;
            assert_eq!(rig.ledger.borrow().refused_calls, refused, "calls are still refused");
            Ok(())
        };
        let stop = machine::run(&rig.machine, Plan::default(), settings("/data/logs", 2), clients);
        assert!(matches!(stop, Stop::Finished), "{stop:?}");
        rig.machine.cut_power();
        rig.verify(3);
    }
}

#[test]
fn a_backup_under_load_has_all_that_was_acknowledged_before_it() {
    for seed in 0..30 {
        let _failure = OnFailure(format!("seed {seed}"));
        let (rig, mut ends) = (Rig::new(seed), Vec::new());
        let (machine, io) = (&rig.machine, rig.machine.io());
        let clients = async |logs: &Logs| {
            let backup = async {
                io.sleep(Duration::from_millis(seed * 3)).await;
                for category in KEPT {
                    ends.push(read_all(logs, category).await.1);
                }
                logs.backup(&io, Path::new("/backup/logs")).await
            };
            let senders = join_all((0..SENDERS).map(|it| rig.send(logs, it, 40)));
            let (done, _) = join(backup, senders).await;
            done.map(drop).map_err(Setback::into_fault)
        };
        let stop = machine::run(machine, Plan::default(), settings("/data/logs", 2), clients);
        assert!(matches!(stop, Stop::Finished), "{stop:?}");
        machine.cut_power();
        let check = async |logs: &Logs| {
            for (category, before) in KEPT.into_iter().zip(&ends) {
                let (_, restored) = read_all(logs, category).await;
                assert!(restored.starts_with(before));
                rig.ledger.borrow().check_part(category, &restored);
            }
            Ok(())
        };
        let stop = machine::run(machine, Plan::default(), settings("/backup/logs", 3), check);
        assert!(matches!(stop, Stop::Finished), "{stop:?}");
    }
}

#[test]
fn files_rotate_by_the_clock_under_the_names_that_scribe_gives() {
    let store = |name: &str, period: &str| {
        format!("<store> category={name} type=file file_path=/out/{name} {period} </store> ")
    };
    let text = "check_interval=20 ".to_owned()
        + &store("hourly", "rotate_period=hourly rotate_minute=1")
        + &store("daily", "rotate_period=daily rotate_hour=0 rotate_minute=5")
        + &store("often", "rotate_period=5h write_stats=yes");
    let mut config = config::Logs::default();
    config.stores = Stores::parse_scribe_conf(&crate::site::conf(&text)).unwrap();
    let machine = Machine::new(1);
    let clients = async |logs: &Logs| {
        // The machine starts at noon on 9 March 2010.
        for minutes in [0, 60 + 2, 11 * 60 + 1, 4] {
            machine.skip(Duration::from_secs(60 * minutes));
            machine.io().sleep(Duration::from_secs(21)).await;
            let mut call = logs.call(0);
            ["hourly", "daily", "often"].iter().for_each(|it| call.push(it.as_bytes(), b"x"));
            assert_eq!(logs.append(call).await, Verdict::Ok);
            machine.io().sleep(Duration::from_secs(2)).await;
        }
        Ok(())
    };
    let stop =
        machine::run(&machine, Plan::default(), machine::settings("/logs", 1, config), clients);
    assert!(matches!(stop, Stop::Finished), "{stop:?}");
    let listing = |folder: &str| {
        let folder = Path::new("/out").join(folder);
        let describe = |name: String| {
            let text = machine
                .block_on(async { machine.read(folder.join(&name), 0..1000).await })
                .unwrap();
            format!("{name}={}", String::from_utf8(text).unwrap())
        };
        let names =
            machine.block_on(async { PlainFiles::list(&machine, folder.clone()).await }).unwrap();
        Vec::from_iter(names.into_iter().map(describe)).join(" ")
    };
    assert_eq!(
        listing("hourly"),
        "hourly-2010-03-09_00012=x hourly-2010-03-09_00013=x hourly-2010-03-10_00000=xx \
         hourly_current=hourly-2010-03-10_00000"
    );
    assert_eq!(
        listing("daily"),
        "daily-2010-03-09_00000=xxx daily-2010-03-10_00000=x daily_current=daily-2010-03-10_00000"
    );
    assert_eq!(
        listing("often"),
        "often-2010-03-09_00000=xx often-2010-03-10_00000=xx often_current=often-2010-03-10_00000 \
         scribe_stats=2010-03-10-00:04 wrote <2> bytes in <2> events to file </out/often/often-2010-03-09_00000>\n"
    );
}
