//! What the server asks of the kernel as a process: limits, signals and its end.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::sockopt::AcceptConn;
use nix::sys::socket::{Shutdown, getsockopt, shutdown};
use nix::time::{ClockId, clock_gettime};

use crate::executor::{allow_cpus, allowed_cpus};

/// The machine's memory, or the tightest limit of this process's cgroup and those above it.
pub fn memory_bytes() -> io::Result<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit_files =
        groups.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => Some((format!("/sys/fs/cgroup{group}"), "memory.max")),
            [_, "memory", group] => {
                Some((format!("/sys/fs/cgroup/memory{group}"), "memory.limit_in_bytes"))
            }
            _ => None,
        });
    let limits = limit_files.flat_map(|(group, file)| {
        let limit_of =
            |dir: &Path| std::fs::read_to_string(dir.join(file)).ok()?.trim().parse().ok();
        Path::new(&group).ancestors().filter_map(limit_of).collect::<Vec<u64>>()
    });
    Ok(limits.fold(nix::sys::sysinfo::sysinfo()?.ram_total(), u64::min))
}

/// A number from a file of /proc that holds only numbers.
fn proc_field(path: &str, position: usize) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.split_whitespace().nth(position)?.parse().ok()
}

pub fn resident_bytes() -> Option<u64> {
    let page_bytes = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok()??;
    Some(proc_field("/proc/self/statm", 1)? * page_bytes as u64)
}

/// How long this thread has been ready to run without a CPU, if the kernel keeps count.
pub fn thread_cpu_wait() -> Option<Duration> {
    proc_field("/proc/thread-self/schedstat", 1).map(Duration::from_nanos)
}

/// The bytes in use on the file system of `path`, and those still available to an ordinary user.
pub fn disk_bytes(path: &Path) -> io::Result<(u64, u64)> {
    let disk = nix::sys::statvfs::statvfs(path)?;
    let used = disk.blocks().saturating_sub(disk.blocks_free());
    Ok((used * disk.fragment_size(), disk.blocks_available() * disk.fragment_size()))
}

/// Raises the limit on open files as far as is allowed, and returns it.
pub fn raise_file_limit() -> io::Result<u64> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    Ok(hard)
}

/// SIGTERM and SIGINT, held back for whoever waits for them.
pub struct StopSignals(SigSet);

impl StopSignals {
    /// Must be called before any other thread starts, since threads inherit the mask.
    pub fn hold() -> io::Result<Self> {
        let signals = Signal::SIGTERM | Signal::SIGINT;
        signals.thread_block()?;
        Ok(Self(signals))
    }

    /// Holds SIGHUP too.
    pub fn with_reload(self) -> io::Result<Self> {
        let signals = self.0 | Signal::SIGHUP;
        signals.thread_block()?;
        Ok(Self(signals))
    }

    pub fn wait(&self) -> io::Result<()> {
        self.wait_reloading(|| ())
    }

    /// Calls `reload` at each SIGHUP meanwhile.
    pub fn wait_reloading(&self, reload: impl Fn()) -> io::Result<()> {
        while self.0.wait()? == Signal::SIGHUP {
            reload();
        }
        Ok(())
    }
}

/// As SIGTERM from outside.
pub fn ask_to_stop() {
    nix::sys::signal::kill(nix::unistd::Pid::this(), Signal::SIGTERM)
        .expect("a process may signal itself");
}

/// Ends the process. A ring holds a dead process's sockets for a moment, so listeners are stopped
/// first: a client that looks for the next server must not reach this one.
pub fn exit(status: i32) -> ! {
    stop_listening();
    std::process::exit(status)
}

/// How this process was started, so that it can start over under the same pid.
#[derive(Clone)]
pub struct Beginning {
    program: PathBuf,
    folder: PathBuf,
}

impl Beginning {
    /// Call it before anything changes the working folder.
    pub fn note() -> io::Result<Self> {
        Ok(Self { program: std::env::current_exe()?, folder: std::env::current_dir()? })
    }

    /// To the data folder and to clients, this is a crash and a start. Returns only on failure.
    pub fn start_over(&self) -> io::Error {
        stop_listening();
        // The new process gets the CPUs of the thread that makes it.
        if let Err(error) = allowed_cpus().and_then(|cpus| allow_cpus(&cpus)) {
            return error;
        }
        let (mut command, mut words) = (Command::new(&self.program), std::env::args_os());
        command.arg0(words.next().unwrap_or_default()).args(words).current_dir(&self.folder).exec()
    }
}

/// A clock for leases. It is the same on every thread, and runs on while the machine is suspended.
#[inline]
pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into()
}

#[allow(unsafe_code)]
fn stop_listening() {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for fd in open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        // SAFETY: if another thread has closed it, the call fails or asks about its successor.
        if getsockopt(&unsafe { BorrowedFd::borrow_raw(fd) }, AcceptConn) == Ok(true) {
            let _ = shutdown(fd, Shutdown::Read);
        }
    }
}
