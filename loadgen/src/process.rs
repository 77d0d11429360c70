//! A server that the benchmark starts itself, and what the kernel knows of it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::process::{ClearRefs, Status};
use tempfile::TempDir;

use crate::options::Peer;
use crate::{interrupt, machine};

/// An ordinary user's `PATH` does not have it.
const RSYSLOG: &str = "/usr/sbin/rsyslogd";
const VALKEY: &str = "valkey-server";
/// A server snapshots only when a workload asks it to.
const ROUNDHOUSE_CONFIG: &str = "[snapshot]\nwal_size = \"1TiB\"\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program<'a> {
    /// With `logs`, it has Scribe's and HTTP's ports and those further lines in its configuration.
    Roundhouse {
        binary: &'a Path,
        wal_mode: &'a str,
        logs: Option<&'a str>,
    },
    Tarantool {
        wal_mode: &'a str,
    },
    /// memcached with a worker for each core, or Valkey with a sync before each reply.
    Cache {
        peer: Peer,
        port: u16,
    },
    /// It follows `*.log` in its folder.
    Agent {
        binary: &'a Path,
        to: &'a str,
        category: &'a str,
    },
    /// `FOLDER` in its configuration is its own, where it must write its port to the file `port`.
    Rsyslog {
        config: &'a str,
    },
}

impl Program<'_> {
    /// Writes its configuration to `folder`, and returns the command that starts it there.
    fn command(self, folder: &Path, cpus: &[usize]) -> Result<Command> {
        let mut command;
        match self {
            Self::Rsyslog { config } => {
                let config = config.replace(
                    "FOLDER",
                    folder.to_str().context("the scratch folder's name is not UTF-8")?,
                );
                fs::write(folder.join("bench.conf"), config)?;
                command = Command::new(RSYSLOG);
                command.args(["-n", "-i", "NONE", "-f"]).arg(folder.join("bench.conf"));
            }
            Self::Roundhouse { binary, wal_mode, logs } => {
                fs::write(
                    folder.join("bench.toml"),
                    [ROUNDHOUSE_CONFIG, logs.unwrap_or("")].concat(),
                )?;
                command = Command::new(binary);
                command.args(["serve", "--data", "data", "--config", "bench.toml"]);
                let for_logs = logs.map_or("off", |_| "127.0.0.1:0");
                command.args(["--listen", "127.0.0.1:0", "--http", for_logs, "--scribe", for_logs]);
                command.args(["--cores", &machine::list(cpus), "--wal-mode", wal_mode]);
            }
            Self::Agent { binary, to, category } => {
                command = Command::new(binary);
                command.args([
                    "tail",
                    "*.log",
                    "--state",
                    "state",
                    "--to",
                    to,
                    "--category",
                    category,
                ]);
            }
            Self::Cache { peer: Peer::Valkey, port } => {
                command = Command::new(VALKEY);
                command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
                command.args(["--appendonly", "yes", "--appendfsync", "always"]);
                command.args(["--auto-aof-rewrite-percentage", "0", "--maxclients", "11000"]);
                command.args(["--logfile", "log"]);
            }
            Self::Cache { port, .. } => {
                let (megabytes, workers) = (machine::memory_bytes()? >> 21, cpus.len());
                command = Command::new("memcached");
                command.args([
                    "-l",
                    "127.0.0.1",
                    "-p",
                    &port.to_string(),
                    "-U",
                    "0",
                    "-c",
                    "11000",
                ]);
                command.args(["-m", &megabytes.to_string(), "-t", &workers.to_string()]);
                // By default it leaves a connection after 20 requests. The user counts only for root.
                command.args(["-R", "1000", "-u", "root"]);
            }
            Self::Tarantool { wal_mode } => {
                fs::write(folder.join("bench.lua"), include_str!("tarantool.lua"))?;
                fs::create_dir(folder.join("data"))?;
                command = Command::new("tarantool");
                command.args(["bench.lua", wal_mode, &(machine::memory_bytes()? / 2).to_string()]);
            }
        }
        Ok(command)
    }
}

pub fn version(peer: Peer) -> Result<String> {
    let (program, flag) = match peer {
        Peer::Tarantool => ("tarantool", "--version"),
        Peer::Rsyslog => (RSYSLOG, "-v"),
        Peer::Memcached => ("memcached", "-V"),
        Peer::Valkey => (VALKEY, "--version"),
        Peer::Mounts => {
            return Ok(
                [first_line("s3fs", "--version")?, first_line("rclone", "--version")?].join("; ")
            );
        }
    };
    first_line(program, flag)
}

fn first_line(program: &str, flag: &str) -> Result<String> {
    let output = Command::new(program).arg(flag).output();
    let output = output
        .with_context(|| format!("cannot run `{program}`: install it, or leave out --against"))?;
    Ok(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned())
}

/// Killed when dropped, and its files removed.
pub struct Process {
    command: Command,
    cpus: Vec<usize>,
    child: Option<Child>,
    /// Its lines `listening PROTOCOL ADDRESS`.
    announced: Vec<String>,
    folder: TempDir,
}

impl Process {
    pub fn new(
        program: Program<'_>,
        scratch: &Path,
        cpus: &[usize],
        password: &str,
    ) -> Result<Self> {
        let folder = TempDir::with_prefix_in("server-", scratch)?;
        let mut command = program.command(folder.path(), cpus)?;
        command.current_dir(folder.path()).env("ROUNDHOUSE_ADMIN_PASSWORD", password);
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        command.stderr(File::create(folder.path().join("log"))?);
        Ok(Self { command, cpus: cpus.to_vec(), child: None, announced: Vec::new(), folder })
    }

    pub fn set_variables(&mut self, variables: &[(&str, &str)]) {
        self.command.envs(variables.iter().copied());
    }

    pub fn add_arguments(&mut self, arguments: &[&str]) {
        self.command.args(arguments);
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid()), signal)?)
    }

    pub fn spawn(&mut self) -> Result<()> {
        let own_cpus = machine::allowed_cpus()?;
        machine::pin_thread(&self.cpus)?;
        self.child = Some(self.command.spawn().context("cannot start the server")?);
        machine::pin_thread(&own_cpus)
    }

    /// Returns the address on which it serves IPROTO, or else its only one, once it has recovered.
    pub fn start(&mut self) -> Result<String> {
        self.spawn()?;
        if self.command.get_program() == RSYSLOG {
            return self.wait_for_port();
        }
        let stdout =
            self.child.as_mut().and_then(|child| child.stdout.as_mut()).expect("it was piped");
        self.announced.clear();
        for line in BufReader::new(stdout).lines() {
            match line? {
                line if line == "ready" => return self.address("iproto").map(String::from),
                line => self.announced.push(line),
            }
        }
        Err(self.no_start())
    }

    /// Starts a server that announces nothing, and returns its address once it takes connections.
    pub fn start_on(&mut self, port: u16) -> Result<String> {
        self.spawn()?;
        let address = format!("127.0.0.1:{port}");
        for _ in 0..1000 {
            interrupt::sleep(Duration::from_millis(10))?;
            // One that has ended may have lost the port to another program.
            if self.child.as_mut().is_none_or(|child| !matches!(child.try_wait(), Ok(None))) {
                break;
            }
            if std::net::TcpStream::connect(&address).is_ok() {
                return Ok(address);
            }
        }
        Err(self.no_start())
    }

    fn no_start(&self) -> anyhow::Error {
        anyhow!("{} did not start: {}", self.command.get_program().display(), self.log_tail())
    }

    fn wait_for_port(&self) -> Result<String> {
        for _ in 0..1000 {
            let port = fs::read_to_string(self.folder().join("port")).unwrap_or_default();
            if !port.trim().is_empty() {
                return Ok(format!("127.0.0.1:{}", port.trim()));
            }
            interrupt::sleep(Duration::from_millis(10))?;
        }
        Err(self.no_start())
    }

    pub fn address(&self, protocol: &str) -> Result<&str> {
        let start = format!("listening {protocol} ");
        let found = self.announced.iter().find_map(|line| line.strip_prefix(&start));
        found.with_context(|| format!("the server does not listen for {protocol}"))
    }

    pub fn binary(&self) -> &Path {
        self.command.get_program().as_ref()
    }

    /// One of Roundhouse's own commands, aimed at this server, with its output piped.
    pub fn client(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.command.get_program());
        command.args(arguments).arg("--data").arg(self.data_folder());
        command.stdin(Stdio::null()).stdout(Stdio::piped());
        command
    }

    /// Without warning, so that it does no work at shutdown to shorten its next start.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            // It may have ended by itself.
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    pub fn log_tail(&self) -> String {
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        let lines: Vec<_> = log.lines().filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(3)..].join(" | ")
    }

    pub fn cpus(&self) -> &[usize] {
        &self.cpus
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// What it has sent to the disk.
    pub fn written_bytes(&self) -> Result<u64> {
        Ok(procfs::process::Process::new(self.pid())?.io()?.write_bytes)
    }

    pub fn data_folder(&self) -> PathBuf {
        self.folder.path().join("data")
    }

    fn pid(&self) -> i32 {
        self.child.as_ref().expect("the server is running").id() as i32
    }

    /// Of all its threads, in user space and in the kernel.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(ClockId::pid_cpu_clock_id(Pid::from_raw(self.pid()))?.now()?.into())
    }

    fn status_bytes(&self, kibibytes: fn(Status) -> Option<u64>) -> Result<f64> {
        let status = procfs::process::Process::new(self.pid())?.status()?;
        Ok(kibibytes(status).context("the server has ended")? as f64 * 1024.0)
    }

    pub fn resident_bytes(&self) -> Result<f64> {
        self.status_bytes(|status| status.vmrss)
    }

    /// The most that was resident since [`Process::forget_peak`].
    pub fn peak_resident_bytes(&self) -> Result<f64> {
        self.status_bytes(|status| status.vmhwm)
    }

    pub fn forget_peak(&self) -> Result<()> {
        Ok(procfs::process::Process::new(self.pid())?.clear_refs(ClearRefs::PeakRSS)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
