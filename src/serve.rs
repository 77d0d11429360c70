//! `roundhouse serve`: flags beat variables, which beat `box.cfg`, which beats the file.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use roundhouse_formats::config::{
    Address, Addresses, Config, CoreList, LogFormat, Size, Time, WalMode,
};
use roundhouse_server::Options;

use crate::program::Program;

pub const DEFAULT_DATA: &str = "roundhouse-data";

#[derive(clap::Args)]
pub struct Args {
    /// A Lua program to run first
    #[arg(value_name = "APP.lua")]
    app: Option<OsString>,
    /// Its arguments
    #[arg(requires = "app")]
    arguments: Vec<OsString>,
    /// A TOML file of settings and declared spaces
    #[arg(long, value_name = "FILE", env = "ROUNDHOUSE_CONFIG")]
    config: Option<PathBuf>,
    /// The data folder [default: ./roundhouse-data]
    #[arg(long, value_name = "DIR", env = "ROUNDHOUSE_DATA")]
    data: Option<PathBuf>,
    /// The CPU of each core, such as 0-3 or 0,0,1,1 [default: every CPU]
    #[arg(long, value_name = "LIST", env = "ROUNDHOUSE_CORES")]
    cores: Option<CoreList>,
    /// The limit for tuples and indexes [default: 75% of the machine or cgroup]
    #[arg(long, value_name = "SIZE", env = "ROUNDHOUSE_MEMORY")]
    memory: Option<Size>,
    /// Where IPROTO listens: HOST:PORT, unix/:PATH or off [default: 127.0.0.1:3301]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_LISTEN")]
    listen: Option<Addresses>,
    /// Where HTTP listens [default: 127.0.0.1:3380]
    #[arg(long, value_name = "ADDR", env = "ROUNDHOUSE_HTTP")]
    http: Option<Addresses>,
    /// fsync, or write (a power cut loses writes), or none (so does a crash) [default: fsync]
    #[arg(long, value_name = "MODE", env = "ROUNDHOUSE_WAL_MODE")]
    wal_mode: Option<WalMode>,
    /// Answer before the sync, and sync this often; a power cut loses that much [default: 0]
    #[arg(long, value_name = "TIME", env = "ROUNDHOUSE_WAL_FSYNC_DELAY")]
    wal_fsync_delay: Option<Time>,
    /// The server's own log, on standard error: text or json [default: text]
    #[arg(long, value_name = "FORMAT", env = "ROUNDHOUSE_LOG_FORMAT")]
    log_format: Option<LogFormat>,
    #[command(flatten)]
    tls: crate::tls::Args,
    #[command(flatten)]
    replication: crate::replication::Args,
    #[command(flatten)]
    scribe: crate::scribe::Args,
    #[command(flatten)]
    inputs: crate::inputs::Args,
    #[command(flatten)]
    fronts: crate::fronts::Args,
    #[command(flatten)]
    alerts: crate::alerts::Args,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut config = match &args.config {
        Some(path) => read_config(path).with_context(|| path.display().to_string())?,
        None => Config::default(),
    };
    if args.log_format.or(config.log_format) == Some(LogFormat::Json) {
        roundhouse_server::log::use_json();
    }
    let flags = [
        ("memtx_dir", args.data.is_some()),
        ("listen", args.listen.is_some()),
        ("memtx_memory", args.memory.is_some()),
        ("wal_mode", args.wal_mode.is_some()),
    ];
    config.cores = args.cores.or(config.cores);
    config.memory = args.memory.or(config.memory);
    config.wal_mode = args.wal_mode.or(config.wal_mode);
    config.wal_fsync_delay = args.wal_fsync_delay.or(config.wal_fsync_delay);
    let on_port = |given: Option<Addresses>, port: u16| {
        given.map_or_else(|| vec![Address::Tcp(format!("127.0.0.1:{port}"))], |given| given.0)
    };
    let mut listen = on_port(args.listen.or(config.listen.take()), 3301);
    let replication =
        args.replication.resolve(config.replication.clone(), args.tls.identity(&config.tls))?;
    let (tls, listen_tls) = args.tls.resolve(std::mem::take(&mut config.tls), &mut listen)?;
    let http = on_port(args.http.or(config.http.take()), 3380);
    let data = args.data.or(config.data.take()).unwrap_or_else(|| DEFAULT_DATA.into());

    let mut logs = args.scribe.resolve(&mut config, args.config.as_deref())?;
    let http_tls = args.inputs.resolve(&config, tls.as_ref(), &mut logs.ports)?;
    let fronts = args.fronts.resolve(&mut config)?;
    let is_tls_used = !listen_tls.is_empty()
        || !http_tls.is_empty()
        || logs.ports.iter().any(|port| port.tls.is_some());
    ensure!(tls.is_none() || is_tls_used, "TLS has no TCP address to listen on");
    config.alerts = args.alerts.over(config.alerts);
    let mut program = Program::new(&config)?;
    flags.into_iter().filter(|(_, is_given)| *is_given).for_each(|(option, _)| program.fix(option));
    // Where all TCP is encrypted, a program's `listen` must not open a plain way in.
    if !listen_tls.is_empty() && listen.iter().all(|plain| matches!(plain, Address::Unix(_))) {
        program.fix("listen");
    }
    program.set_default("memtx_dir", std::path::absolute(data)?);
    program.set_default("listen", Vec::from_iter(listen.iter().map(Address::to_string)).join(","));
    if let Some(app) = &args.app {
        program.set_arguments(app, &args.arguments);
        program.add_step("file", app);
    }
    program.add_step("open", "");
    roundhouse_server::serve(Options {
        is_service: true,
        logs: Some(logs),
        replication: Some(replication),
        fronts,
        http_tls,
        listen_tls,
        http,
        ..program.into_options(config)?
    })
}

pub fn read_config(path: &std::path::Path) -> anyhow::Result<Config> {
    Ok(Config::parse(&std::fs::read_to_string(path)?)?)
}
