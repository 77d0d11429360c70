//! One invocation of the benchmark: its checks, its scratch folder, its progress and its report.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use roundhouse_perf::report::{Report, Section, Unit};
use tempfile::TempDir;

use crate::disk::{self, SyncedFile};
use crate::generator::Distribution;
use crate::interrupt;
use crate::machine::{self, Placement};
use crate::options::{Options, Peer, Protocol, name_of};
use crate::process::{self, Program};
use crate::server::{Endpoint, Server};
use crate::workloads::{self, Plan, Workload};

/// Descriptors that a server or the generator needs beside its connections.
const SPARE_FILES: usize = 200;

/// Runs the workloads, starting servers from the `roundhouse` binary. Each table goes to `text`
/// as soon as it is complete.
pub fn run(options: &Options, roundhouse: &Path, text: &mut dyn Write) -> Result<Report> {
    let allowed = machine::allowed_cpus()?;
    let placements = placements(options, &allowed)?;
    check(options)?;
    interrupt::watch()?;
    let mut session = Session::new(options, roundhouse, text)?;
    let rate = options.rate.map(f64::from);
    let result = placements.iter().try_for_each(|placement| {
        // What this thread does between and beside loads must not disturb the server.
        machine::pin_thread(&placement.load)?;
        options.indexes.iter().try_for_each(|&index| {
            workloads::run(&mut session, Plan { options, placement, index, rate })
        })
    });
    // Ctrl-C also reaches the servers, whose end would be reported instead.
    interrupt::check().and(result).map(|()| session.report)
}

fn placements(options: &Options, allowed: &[usize]) -> Result<Vec<Placement>> {
    let usable = machine::list(allowed);
    if let Some(cpu) = options.cores.iter().find(|cpu| !allowed.contains(cpu)) {
        bail!("--cores names CPU {cpu}, but this process may use only {usable}");
    }
    let place = |server: &[usize]| Placement::new(allowed, server.to_vec(), options.threads.into());
    if !options.cores.is_empty() {
        return Ok(vec![place(&options.cores)]);
    }
    let most = usize::from(options.sweep.unwrap_or(1));
    ensure!(most <= allowed.len(), "--sweep {most} needs more CPUs than these: {usable}");
    Ok((1..=most).map(|count| place(&allowed[..count])).collect())
}

/// Refuses at once what would fail or mislead minutes later.
fn check(options: &Options) -> Result<()> {
    let files_max = machine::raise_open_file_limit()?;
    for &workload in &options.workloads {
        let name = name_of(workload);
        ensure!(
            options.server.is_none() || !workload.needs_own_process(),
            "{name} starts its own server, so it cannot be used with --server"
        );
        if let Some(peer) = options.against.filter(|&peer| !workload.suits(peer)) {
            bail!("{name} cannot be measured against {}", name_of(peer));
        }
        let protocol = options.protocol();
        ensure!(
            workload.speaks(protocol),
            "{name} cannot be run in the {} protocol",
            name_of(protocol)
        );
        ensure!(
            options.against.is_none_or(|peer| peer.is_a_cache() == protocol.is_of_a_cache()),
            "this peer cannot be measured beside the {} protocol",
            name_of(protocol)
        );
        ensure!(
            options.server.is_none() || protocol == Protocol::Iproto,
            "--server is for IPROTO, so the peer cannot be a cache"
        );
        ensure!(
            options.rate.is_none() || workload.is_throughput() || workload.sends_calls(),
            "{name} sets its own pace, so it cannot be used with --rate"
        );
        ensure!(
            workload != Workload::Restart || options.wal_mode != "none",
            "restart needs a log, so it cannot be used with --wal-mode none"
        );
        ensure!(
            workload != Workload::LuaLoop || options.distribution == Distribution::Uniform,
            "lua-loop draws its keys uniformly, so it cannot be used with another --distribution"
        );
        for shape in workload.shapes(options) {
            let files = (shape.connections + SPARE_FILES) as u64;
            ensure!(
                files <= files_max,
                "{shape} needs {files} open files, but the hard limit (ulimit -Hn) is {files_max}"
            );
        }
    }
    Ok(())
}

pub struct Session<'a> {
    options: &'a Options,
    pub roundhouse: &'a Path,
    text: &'a mut dyn Write,
    progress: ProgressBar,
    report: Report,
    pub scratch: TempDir,
    /// As they were before this thread was pinned.
    pub allowed_cpus: Vec<usize>,
    /// The time of one durable write to the scratch folder's disk.
    pub sync_seconds: f64,
}

impl<'a> Session<'a> {
    fn new(options: &'a Options, roundhouse: &'a Path, text: &'a mut dyn Write) -> Result<Self> {
        let scratch = disk::scratch_folder(&std::path::absolute(&options.scratch)?)?;
        let sync_seconds = SyncedFile::create_in(scratch.path())?.sync_seconds()?;
        let build = if cfg!(debug_assertions) { ", a slow debug build" } else { "" };
        let sync_time = Unit::Seconds.show(sync_seconds);
        let mut setting = vec![
            ("date", humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()),
            ("machine", machine::describe()?),
            ("disk", format!("{}, {sync_time} per synced write", options.scratch.display())),
            ("roundhouse", format!("{}{build}", env!("CARGO_PKG_VERSION"))),
        ];
        if let Some(peer) = options.against {
            setting.push(("peer", process::version(peer)?));
        }
        let mut report = Report::default();
        for (name, value) in setting {
            writeln!(text, "{name}: {value}")?;
            report.setting.get_or_insert_with(name, || value);
        }
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed:>4} {wide_msg}")?;
        let steps = workloads::runs_in_all(options) * u64::from(options.sweep.unwrap_or(1));
        let progress = ProgressBar::new(steps).with_style(style);
        let progress = progress.with_finish(ProgressFinish::AndClear);
        Ok(Self {
            options,
            roundhouse,
            text,
            progress,
            report,
            scratch,
            allowed_cpus: machine::allowed_cpus()?,
            sync_seconds,
        })
    }

    /// The server under test: a new Roundhouse, unless the user named another.
    pub fn subject(&self, placement: &Placement) -> Result<Server> {
        self.progress.set_message("starting servers and filling tables");
        if let Some(server) = &self.options.server {
            let password = std::env::var("ROUNDHOUSE_PASSWORD").unwrap_or_default();
            return Ok(Server::external(Endpoint::parse(server, &password), placement));
        }
        let protocol = self.options.protocol();
        if protocol != Protocol::Iproto {
            let table =
                if protocol == Protocol::Legacy { "legacy]\nuser = 'admin'" } else { "memcached]" };
            let settings = format!("[{table}\nlisten = '127.0.0.1:0'\n");
            return Ok(self.collector(placement, &settings)?.speaking(protocol));
        }
        let program = Program::Roundhouse {
            binary: self.roundhouse,
            wal_mode: &self.options.wal_mode,
            logs: None,
        };
        Server::start(program, self.scratch.path(), placement)
    }

    /// A new Roundhouse that takes logs, with these further lines in its configuration.
    pub fn collector(&self, placement: &Placement, settings: &str) -> Result<Server> {
        let (binary, wal_mode) = (self.roundhouse, &self.options.wal_mode);
        Server::start(
            Program::Roundhouse { binary, wal_mode, logs: Some(settings) },
            self.scratch.path(),
            placement,
        )
    }

    /// The subject, then the peer in each of these modes if there is one.
    pub fn servers(&self, placement: &Placement, peer_wal_modes: &[&str]) -> Result<Vec<Server>> {
        let mut servers = vec![self.subject(placement)?];
        if let Some(peer) = self.options.against.filter(|peer| peer.is_a_cache()) {
            let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            let protocol = if peer == Peer::Valkey { Protocol::Resp } else { servers[0].protocol };
            let program = Program::Cache { peer, port };
            servers
                .push(Server::start(program, self.scratch.path(), placement)?.speaking(protocol));
            return Ok(servers);
        }
        for wal_mode in peer_wal_modes.iter().filter(|_| self.options.against.is_some()) {
            let program = Program::Tarantool { wal_mode };
            servers.push(Server::start(program, self.scratch.path(), placement)?);
        }
        Ok(servers)
    }

    /// Fills `section` by calling `run` with the number of each run, and adds it to the report
    /// once `conclude` has had its say.
    pub fn measure(
        &mut self,
        runs: u32,
        mut section: Section,
        mut run: impl FnMut(&Self, &mut Section, u32) -> Result<()>,
        conclude: impl FnOnce(&mut Section),
    ) -> Result<()> {
        for number in 0..runs {
            self.progress.set_message(section.title());
            run(self, &mut section, number)?;
            self.progress.inc(1);
        }
        conclude(&mut section);
        self.progress.suspend(|| write!(self.text, "\n{section}"))?;
        self.report.sections.push(section);
        Ok(())
    }
}
