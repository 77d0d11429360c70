//! The built binary, as a server on a free loopback port or as a command.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use roundhouse_formats::tuple;
use roundhouse_io::client::Client;
use tempfile::{NamedTempFile, TempDir};

pub const PASSWORD: &str = "rig password";
/// Only a hang should take this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn scratch() -> TempDir {
    tempfile::tempdir().unwrap()
}

pub fn roundhouse() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_roundhouse"));
    command.env("ROUNDHOUSE_ADMIN_PASSWORD", PASSWORD).stdin(Stdio::null());
    command
}

/// Runs `roundhouse SUBCOMMAND --data DATA [FOLDER]`.
pub fn run(subcommand: &str, data: &Path, folder: Option<&Path>) -> Output {
    roundhouse().args([subcommand, "--data"]).arg(data).args(folder).output().unwrap()
}

#[track_caller]
pub fn assert_succeeds(output: Output) {
    assert!(output.status.success(), "{output:?}");
}

#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The files under `data` that hold the store, by their path within it.
pub fn stored_files(data: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let inner =
        ["wal", "snapshots"].into_iter().flat_map(|dir| fs::read_dir(data.join(dir)).unwrap());
    let paths = inner.map(|entry| entry.unwrap().path()).chain([data.join("manifest")]);
    let read =
        |path: PathBuf| Some((path.strip_prefix(data).unwrap().into(), fs::read(path).ok()?));
    paths.filter_map(read).collect()
}

/// A value for `--cores` that puts `count` shards on the CPUs that this process may use.
pub fn core_list(count: usize) -> String {
    let allowed = nix::sched::sched_getaffinity(Pid::this()).unwrap();
    let cpus = (0..nix::sched::CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap());
    cpus.cycle().take(count).map(|cpu| cpu.to_string()).collect::<Vec<_>>().join(",")
}

/// Killed when dropped.
pub struct Server {
    process: Child,
    log: NamedTempFile,
    pub address: String,
    pub tls_address: String,
    pub scribe: String,
    pub http: String,
    /// By protocol, as in the lines `listening PROTOCOL ADDRESS`.
    pub addresses: BTreeMap<String, String>,
}

impl Server {
    #[track_caller]
    pub fn start(data: &Path, cores: usize, options: &[&str]) -> Self {
        Self::try_start(data, cores, options).unwrap_or_else(|why| panic!("no start: {why}"))
    }

    /// Waits until the server is ready, or returns the log of a server that refused to start.
    pub fn try_start(data: &Path, cores: usize, options: &[&str]) -> Result<Self, String> {
        let mut command = roundhouse();
        command.args(["serve", "--data"]).arg(data).args(options);
        let defaults = [
            ["--cores", &core_list(cores)],
            ["--listen", "127.0.0.1:0"],
            ["--http", "off"],
            ["--scribe", "127.0.0.1:0"],
        ];
        Self::spawn(
            command.args(defaults.iter().filter(|[flag, _]| !options.contains(flag)).flatten()),
        )
    }

    /// The same for any command that says when it is ready.
    pub fn spawn(command: &mut Command) -> Result<Self, String> {
        let log = NamedTempFile::new().unwrap();
        let process = command.stdout(Stdio::piped()).stderr(log.reopen().unwrap()).spawn().unwrap();
        let mut server = Self {
            process,
            log,
            address: String::new(),
            tls_address: String::new(),
            scribe: String::new(),
            http: String::new(),
            addresses: BTreeMap::new(),
        };
        for line in BufReader::new(server.process.stdout.as_mut().unwrap()).lines() {
            let line = line.unwrap();
            let named = line.strip_prefix("listening ").and_then(|rest| rest.split_once(' '));
            server.addresses.extend(named.map(|(name, address)| (name.into(), address.into())));
            if let Some(address) = line.strip_prefix("listening iproto ") {
                server.address = address.into();
            } else if let Some(address) = line.strip_prefix("listening iproto+tls ") {
                server.tls_address = address.into();
            } else if let Some(address) = line.strip_prefix("listening scribe ") {
                server.scribe = address.into();
            } else if let Some(address) = line.strip_prefix("listening http ") {
                server.http = address.into();
            } else if line == "ready" {
                return Ok(server);
            }
        }
        let (status, log) = (server.wait(), server.log());
        assert!(matches!(status.code(), Some(1 | 2)) && !log.contains("panicked"), "{status}");
        Err(log.trim_end().into())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn guest(&self) -> Client {
        let client = Client::connect(&self.address).unwrap();
        client.set_timeout(Some(PATIENCE)).unwrap();
        client
    }

    pub fn admin(&self) -> Client {
        let mut client = self.guest();
        client.login("admin", PASSWORD).unwrap();
        client
    }

    pub fn snapshot(&self) {
        self.admin().call("box.snapshot", &tuple![]).unwrap();
    }

    pub fn resident_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }

    fn wait(&mut self) -> ExitStatus {
        wait_until("the server exits", || self.process.try_wait().unwrap().is_some());
        self.process.wait().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.id() as i32), signal).unwrap();
    }

    fn end(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.wait()
    }

    pub fn stop(mut self) {
        assert_eq!(self.end(Signal::SIGTERM).code(), Some(0));
    }

    pub fn kill(mut self) {
        let signal = std::os::unix::process::ExitStatusExt::signal(&self.end(Signal::SIGKILL));
        assert_eq!(signal, Some(Signal::SIGKILL as i32), "the server had died already");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}
