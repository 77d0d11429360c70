//! The log and its folder on the simulated disk: crashes and failures at every step.

mod damage;
mod script;

use std::time::Duration;

use roundhouse_io::Fault;
use roundhouse_io::sim::{Machine, Plan, Stop};
use script::{Ledger, Script, recover};

fn assert_recovers(machine: &Machine, ledger: &Ledger) {
    machine.block_on(recover(&machine.io(), ledger)).expect("a crash never blocks recovery");
}

/// Calls `attempt` with each step in turn, until its first run ends before that step.
fn at_every_step(seeds: u64, attempt: impl Fn(u64, u64) -> u64) {
    for seed in 0..seeds {
        let steps = (0..).find(|&step| {
            println!("seed {seed}, step {step}");
            attempt(seed, step) < step
        });
        assert!(steps > Some(10));
    }
}

fn crash_at_every_step(script: Script) {
    at_every_step(3, |seed, step| {
        let (machine, ledger) = (Machine::new(seed), Ledger::default());
        let stop = script.run(&machine, Plan::stop_at(step), &ledger);
        assert!(matches!(stop, Stop::Interrupted | Stop::Finished), "{stop:?}");
        let steps = machine.steps();
        machine.kill();
        // What a restart found in the cache must outlive a later power cut.
        let (killed, after_kill) = (machine.fork(step), ledger.clone());
        assert_recovers(&killed, &after_kill);
        after_kill.cut_power(&killed);
        assert_recovers(&killed, &after_kill);

        ledger.cut_power(&machine);
        assert_recovers(&machine, &ledger);
        steps
    });
}

#[test]
fn synced_records_survive_a_crash_at_every_step() {
    crash_at_every_step(Script::SYNCED);
}

#[test]
fn written_records_survive_a_kill_and_once_synced_a_power_cut() {
    crash_at_every_step(Script::written(None));
    crash_at_every_step(Script::written(Some(Duration::from_micros(700))));
}

#[test]
fn a_crash_at_every_step_of_recovery_and_the_next_epoch_is_harmless() {
    at_every_step(8, |seed, step| {
        let (machine, ledger) = (Machine::new(seed), Ledger::default());
        let short = Script { records: 20, ..Script::SYNCED };
        short.run(&machine, Plan::stop_at(40 + 7 * seed), &ledger);
        if seed % 2 == 0 {
            ledger.cut_power(&machine);
        }
        let stop = Script { cores: 1, ..short }.run(&machine, Plan::stop_at(step), &ledger);
        assert!(matches!(stop, Stop::Interrupted | Stop::Finished), "{stop:?}");
        let steps = machine.steps();
        ledger.cut_power(&machine);
        assert_recovers(&machine, &ledger);
        steps
    });
}

#[test]
fn random_chains_of_kills_failures_and_power_cuts_lose_nothing() {
    for seed in 0..400 {
        println!("seed {seed}");
        let (machine, ledger) = (Machine::new(seed), Ledger::default());
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..5 {
            let script = if random.bool() { Script::SYNCED } else { Script::written(None) };
            let steps_max = if random.bool() { 30 } else { 300 };
            let plan = Plan {
                stop_at: Some(random.u64(..steps_max)),
                fail_at: Some(random.u64(..3 * steps_max)),
            };
            match (Script { cores: random.u32(1..4), ..script }).run(&machine, plan, &ledger) {
                Stop::Interrupted | Stop::Finished if random.bool() => machine.kill(),
                Stop::Interrupted | Stop::Finished | Stop::Failed(Fault::Io { .. }) => {
                    ledger.cut_power(&machine);
                }
                stop => panic!("{stop:?}"),
            }
        }
        assert_recovers(&machine, &ledger);
    }
}

#[test]
fn a_failed_call_stops_the_store_or_does_no_harm() {
    for script in [Script::SYNCED, Script::written(None)] {
        at_every_step(2, |seed, step| {
            let (machine, ledger) = (Machine::new(seed), Ledger::default());
            // The second run has a log to read, and must not take an error for its end.
            Script { records: 10, ..script }.run(&machine, Plan::default(), &ledger);
            let stop = script.run(&machine, Plan::fail_at(step), &ledger);
            assert!(matches!(stop, Stop::Finished | Stop::Failed(Fault::Io { .. })), "{stop:?}");
            let steps = machine.steps();
            ledger.cut_power(&machine);
            assert_recovers(&machine, &ledger);
            steps
        });
    }
}

#[test]
fn a_full_disk_refuses_appends_is_still_read_and_resumes() {
    for seed in 0..40 {
        println!("seed {seed}");
        let (machine, ledger) = (Machine::new(seed), Ledger::default());
        let script = Script { records: 300, trim_every: u32::MAX, ..Script::SYNCED };
        machine.set_capacity((200 + 24 * seed) << 10);
        let stop = script.run(&machine, Plan::stop_at(1500), &ledger);
        assert!(matches!(stop, Stop::Interrupted | Stop::Hung(_)), "{stop:?}");
        assert!(ledger.refusals.take() > 0);
        assert!(ledger.logs.borrow().values().all(|log| log.committed == log.appended));

        ledger.cut_power(&machine);
        machine.set_capacity(0);
        assert_recovers(&machine, &ledger);

        let stop = script.run_beside(&machine, Plan::default(), &ledger, async {
            machine.io().sleep(Duration::from_secs(2)).await;
            machine.set_capacity(u64::MAX);
        });
        assert!(matches!(stop, Stop::Finished), "{stop:?}");
        assert!(ledger.refusals.take() > 0);
        ledger.cut_power(&machine);
        assert_recovers(&machine, &ledger);
    }
}

#[test]
fn the_same_seed_gives_the_same_run() {
    let run = |seed| {
        let machine = Machine::new(seed);
        Script::SYNCED.run(&machine, Plan::default(), &Ledger::default());
        (machine.now(), machine.steps())
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}
