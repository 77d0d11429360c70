//! The machine's CPUs: who runs where, and what the hypervisor takes.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
use procfs::{CpuInfo, Current, CurrentSI, KernelStats, Meminfo};

const THIS_THREAD: Pid = Pid::from_raw(0);

/// A CPU for each shard of the server, and for each thread of the load.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub server: Vec<usize>,
    pub load: Vec<usize>,
}

impl Placement {
    /// Gives the load the last of the allowed CPUs that the server leaves, or shares if none is.
    pub fn new(allowed: &[usize], server: Vec<usize>, load_threads: usize) -> Self {
        let spare: Vec<_> = allowed.iter().copied().filter(|cpu| !server.contains(cpu)).collect();
        let usable = if spare.is_empty() { allowed } else { &spare };
        Self { server, load: usable.iter().rev().cycle().take(load_threads).copied().collect() }
    }

    /// Whether a single thread of the load has this CPU to itself.
    pub fn is_dedicated(&self, cpu: usize) -> bool {
        self.server.iter().chain(&self.load).filter(|used| **used == cpu).count() == 1
    }
}

pub fn list(cpus: &[usize]) -> String {
    cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")
}

pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(THIS_THREAD)?;
    Ok((0..CpuSet::count()).filter(|cpu| set.is_set(*cpu) == Ok(true)).collect())
}

/// Threads and processes that this thread starts inherit the CPUs.
pub fn pin_thread(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|cpu| set.set(*cpu))?;
    sched_setaffinity(THIS_THREAD, &set).with_context(|| format!("cannot use CPU {}", list(cpus)))
}

/// Returns the new limit, which the servers inherit.
pub fn raise_open_file_limit() -> Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(hard)
}

/// The time that the hypervisor has withheld since boot, in seconds per CPU.
pub fn stolen_seconds() -> Result<f64> {
    let stats = KernelStats::current()?;
    Ok(stats.total.steal_ms().unwrap_or(0) as f64 / 1e3 / stats.cpu_time.len() as f64)
}

pub fn memory_bytes() -> Result<u64> {
    Ok(Meminfo::current()?.mem_total)
}

pub fn describe() -> Result<String> {
    let cpus = CpuInfo::current()?;
    Ok(format!(
        "{} x {}, {:.0} GiB, Linux {}",
        cpus.num_cores(),
        cpus.model_name(0).unwrap_or(std::env::consts::ARCH),
        memory_bytes()? as f64 / f64::from(1 << 30),
        nix::sys::utsname::uname()?.release().to_string_lossy()
    ))
}

/// Runs `work` while freeing, on `cpus` and a piece at a time, memory that was touched before.
///
/// On a virtual machine the first touch of a huge page can cost the hypervisor 5 ms, and free pages
/// soon go back to it. This way a server that grows gets pages that cost what they do on bare metal.
pub fn with_warm_memory<T>(cpus: &[usize], work: impl FnOnce() -> Result<T>) -> Result<T> {
    const PIECE_BYTES: usize = 4 << 20;
    let touched = |_| {
        let mut piece = memmap2::MmapMut::map_anon(PIECE_BYTES)?;
        // A kernel without huge pages refuses, and its server uses none either.
        let _ = piece.advise(memmap2::Advice::HugePage);
        piece.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
        Ok(piece)
    };
    let mut pieces = (0..256).map(touched).collect::<Result<Vec<_>>>()?;
    pieces.truncate(pieces.len() - 16);
    let (running, over) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let feeder = scope.spawn(move || {
            pin_thread(cpus)?;
            while over.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
                pieces.pop();
            }
            anyhow::Ok(pieces)
        });
        let output = work();
        drop(running);
        feeder.join().expect("it does not panic")?;
        output
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_load_keeps_off_the_servers_cpus_while_it_can() {
        let apart = Placement::new(&[0, 1, 2, 3], vec![0, 3], 2);
        assert_eq!(apart.load, [2, 1]);
        assert!(apart.is_dedicated(2));
        let crowded = Placement::new(&[0, 1], vec![0, 1], 1);
        assert_eq!(crowded.load, [1]);
        assert!(!crowded.is_dedicated(1));
    }
}
