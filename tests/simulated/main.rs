//! The whole server on the simulated disk.

#[path = "../support/mod.rs"]
mod support;

mod caches;
mod fuzz;
mod lua;
mod process;
mod rig;
mod transactions;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use fastrand::Rng;
use rig::Chore::{Backup, Snapshot};
use rig::{Rig, Script};
use roundhouse_io::log::Durability;
use roundhouse_io::sim::Plan;
use support::{OnFailure, seeds};

/// Calls `attempt` with `first` and the numbers after it, on all CPUs, until one returns false or
/// panics.
fn count_up(first: u64, attempt: impl Fn(u64) -> bool + Sync) {
    let (next, over) = (AtomicU64::new(first), AtomicBool::new(false));
    let work = || {
        let _over = support::Raise(&over);
        let take = || (!over.load(Ordering::Relaxed)).then(|| next.fetch_add(1, Ordering::Relaxed));
        while take().is_some_and(&attempt) {}
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get())
            .for_each(|_| drop(scope.spawn(work)));
    });
}

/// Gives `life` each step in turn. It returns how many steps its planned run took.
fn at_every_step(seed: u64, life: impl Fn(&Rig, u64) -> u64 + Sync) {
    count_up(0, |step| {
        let _failure = OnFailure(format!("seed {seed}, step {step}"));
        let rig = Rig::new(seed);
        let steps = life(&rig, step);
        rig.cut_power();
        rig.verify(1 + step as usize % 3);
        step <= steps
    });
}

/// Three snapshots trim the log, and the writes after them reuse its segments. The workload's
/// schema changes hand spaces over between the cores.
fn busy_life() -> Script {
    let chores = vec![Snapshot, Snapshot, Backup, Snapshot];
    Script { requests: 400, chores, closes: true, ..Script::default() }
}

fn live_to(rig: &Rig, script: &Script, plan: Plan) -> u64 {
    rig.live(script, plan);
    rig.machine.steps()
}

/// Leaves snapshots, logs of two epochs and writes in flight for the next start to deal with.
fn leave_a_mess(rig: &Rig) {
    let script = Script { requests: 100, chores: vec![Snapshot], ..Script::default() };
    assert!(rig.live(&script, Plan::default()));
    rig.kill();
    assert!(
        !rig.live(&Script { cores: 3, requests: 10_000, ..Script::default() }, Plan::stop_at(170))
    );
    rig.kill();
}

#[test]
fn a_power_cut_at_every_step_loses_nothing() {
    at_every_step(1, |rig, step| live_to(rig, &busy_life(), Plan::stop_at(step)));
}

#[test]
fn a_failure_of_every_call_loses_nothing() {
    at_every_step(3, |rig, step| live_to(rig, &busy_life(), Plan::fail_at(step)));
}

#[test]
fn a_power_cut_or_a_failure_at_every_step_of_recovery_loses_nothing() {
    for plan in [Plan::stop_at, Plan::fail_at] {
        at_every_step(2, |rig, step| {
            leave_a_mess(rig);
            live_to(rig, &Script { requests: 20, ..Script::default() }, plan(step))
        });
    }
}

#[test]
fn a_full_disk_refuses_writes_cleanly_and_is_still_read() {
    for seed in 0..40 {
        let _failure = OnFailure(format!("seed {seed}"));
        let (rig, script) = (Rig::new(seed), Script { requests: 1000, ..busy_life() });
        assert!(rig.live(&Script { requests: 100, ..Script::default() }, Plan::default()));
        for room in [seed * 8192, 0, 1 << 40] {
            rig.machine.set_capacity(if room == 0 { 0 } else { rig.machine.used_bytes() + room });
            rig.workload.borrow_mut().refused = 0;
            assert!(rig.live(&script, Plan::default()));
            assert_eq!(rig.workload.borrow().refused == 0, room == 1 << 40);
            rig.cut_power();
        }
        rig.verify(3);
    }
}

#[test]
fn a_snapshot_that_ends_during_shutdown_loses_nothing() {
    count_up(0, |seed| {
        let _failure = OnFailure(format!("seed {seed}"));
        let (rig, requests) = (Rig::new(seed), 100 + seed % 100);
        let script = Script {
            cores: 1,
            requests,
            snapshot_log_bytes: 100_000,
            closes: true,
            ..Script::default()
        };
        assert!(rig.live(&script, Plan::default()));
        rig.verify(1);
        seed < 100
    });
}

fn random_script(random: &mut Rng) -> Script {
    let sync_every = random.bool().then_some(Duration::from_millis(2));
    Script {
        cores: random.usize(1..=4),
        durability: match random.u8(..8) {
            0 => None,
            1 => Some(Durability::Written { sync_every }),
            _ => Some(Durability::Synced),
        },
        requests: random.u64(..300),
        chores: (0..random.u8(..4))
            .map(|_| if random.u8(..4) == 0 { Backup } else { Snapshot })
            .collect(),
        snapshot_log_bytes: if random.bool() { u64::MAX } else { random.u64(30_000..200_000) },
        closes: random.bool(),
    }
}

#[test]
fn seeded_schedules_lose_nothing() {
    let seeds = seeds(2000);
    count_up(seeds.start, |seed| {
        if seed >= seeds.end {
            return false;
        }
        let _failure = OnFailure(format!("RIG_SEED={seed} RIG_ROUNDS=1"));
        let (rig, mut random) = (Rig::new(seed), Rng::with_seed(seed));
        for _ in 0..3 {
            let (script, step) = (random_script(&mut random), random.u64(..500));
            let fails = random.u8(..5) == 0;
            let refused = rig.workload.borrow().refused;
            rig.live(&script, if fails { Plan::fail_at(step) } else { Plan::stop_at(step) });
            assert!(fails || rig.workload.borrow().refused == refused, "a needless refusal");
            // A failed sync takes as much as a power cut does.
            if fails || random.u8(..3) > 0 { rig.cut_power() } else { rig.kill() }
        }
        rig.verify(random.usize(1..=4));
        true
    });
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let run = || {
        let rig = Rig::new(5);
        leave_a_mess(&rig);
        (live_to(&rig, &busy_life(), Plan::default()), rig.machine.now())
    };
    assert_eq!(run(), run());
}
