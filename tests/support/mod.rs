//! What the fault rigs share: one checker, one workload, and a way to start the built binary.

#![allow(dead_code, reason = "each test binary uses a part of this")]

pub mod fronts;
pub mod history;
pub mod http;
pub mod ledger;
pub mod load;
pub mod model;
pub mod schema;
pub mod scribe;
pub mod server;
pub mod wire;
pub mod workload;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().expect(name))
}

/// The seeds of a rig's rounds. `RIG_SEED` sets the first, and `RIG_ROUNDS` how many there are.
pub fn seeds(rounds: u64) -> Range<u64> {
    let first = setting("RIG_SEED").unwrap_or(0);
    first..first + setting("RIG_ROUNDS").unwrap_or(rounds)
}

/// Sets a flag when dropped, so that other threads stop even if this one panics.
pub struct Raise<'a>(pub &'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Says what reproduces a failure, if the thread panics while this lives.
pub struct OnFailure(pub String);

impl Drop for OnFailure {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed at: {}", self.0);
        }
    }
}
