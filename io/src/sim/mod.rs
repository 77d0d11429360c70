//! A machine whose disk, clock and order of events all follow from a seed.
//!
//! [`Machine::run`] is one life of a process. What it leaves unfinished is settled by
//! [`Machine::kill`] or [`Machine::cut_power`], and the next run finds what they spared.

mod calls;
mod disk;
mod file;
mod plain;
mod scheduler;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use roundhouse_formats::stored::BLOCK_BYTES;

use crate::Io;
use disk::Disk;
use scheduler::Agenda;
pub use scheduler::Stop;

/// What goes wrong in a run. A step is the completion of a disk call, counted from 0 in each run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plan {
    /// The run is interrupted just before this step.
    pub stop_at: Option<u64>,
    /// The call that completes at this step fails with `EIO`.
    pub fail_at: Option<u64>,
}

impl Plan {
    pub fn stop_at(step: u64) -> Self {
        Self { stop_at: Some(step), fail_at: None }
    }

    pub fn fail_at(step: u64) -> Self {
        Self { stop_at: None, fail_at: Some(step) }
    }
}

struct World {
    random: fastrand::Rng,
    disk: Disk,
    agenda: Agenda,
    steps: u64,
    cpu_time: Duration,
    skipped: Duration,
}

/// A handle: its clones are the same machine.
#[derive(Clone)]
pub struct Machine(Rc<RefCell<World>>);

impl Machine {
    /// A machine with an empty disk of unlimited size. The seed also picks the device's block size.
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let disk = Disk::new(if random.u8(..4) == 0 { 2 * BLOCK_BYTES } else { BLOCK_BYTES });
        Self::with_disk(disk, random)
    }

    fn with_disk(disk: Disk, random: fastrand::Rng) -> Self {
        let (agenda, cpu_time, skipped) = Default::default();
        Self(Rc::new(RefCell::new(World { random, disk, agenda, steps: 0, cpu_time, skipped })))
    }

    /// Another machine with a copy of this disk, its cache included.
    pub fn fork(&self, seed: u64) -> Self {
        Self::with_disk(self.0.borrow().disk.clone(), fastrand::Rng::with_seed(seed))
    }

    pub fn io(&self) -> Io {
        Rc::new(self.clone())
    }

    pub fn now(&self) -> Duration {
        self.0.borrow().agenda.now
    }

    /// Moves the time of day ahead. Timers do not notice.
    pub fn skip(&self, time: Duration) {
        self.0.borrow_mut().skipped += time;
    }

    /// How many steps the current or last run has taken.
    pub fn steps(&self) -> u64 {
        self.0.borrow().steps
    }

    pub fn used_bytes(&self) -> u64 {
        self.0.borrow().disk.used_bytes()
    }

    /// May be less than what is in use.
    pub fn set_capacity(&self, bytes: u64) {
        self.0.borrow_mut().disk.capacity_bytes = bytes;
    }

    /// Ends the process. Each call under way may or may not take effect, and the cache is kept.
    pub fn kill(&self) {
        let World { random, disk, agenda, .. } = &mut *self.0.borrow_mut();
        agenda.abandon(disk, random);
    }

    /// Ends the process, and keeps only a random part of what was not synced.
    pub fn cut_power(&self) {
        self.kill();
        let World { random, disk, .. } = &mut *self.0.borrow_mut();
        disk.cut_power(random);
    }
}
