//! `roundhouse serve`: flags beat variables, which beat the file.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use roundhouse_formats::config::{Address, Addresses, Config, CoreList, Size, Time, WalMode};
use roundhouse_io::log::Durability;
use roundhouse_io::{executor, process};
use roundhouse_server::Options;
use roundhouse_store::Settings;

pub const DEFAULT_DATA: &str = "roundhouse-data";

#[derive(clap::Args)]
pub struct Args {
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
    #[command(flatten)]
    tls: crate::tls::Args,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let config = match &args.config {
        Some(path) => read_config(path).with_context(|| path.display().to_string())?,
        None => Config::default(),
    };
    let cpus = match args.cores.or(config.cores) {
        Some(CoreList(cpus)) => cpus,
        None => executor::allowed_cpus()?,
    };
    let memory_bytes = match args.memory.or(config.memory) {
        Some(Size(bytes)) => bytes,
        None => process::memory_bytes()? / 4 * 3,
    };
    let delay = args
        .wal_fsync_delay
        .or(config.wal_fsync_delay)
        .map(|Time(delay)| delay)
        .filter(|delay| !delay.is_zero());
    let durability = match (args.wal_mode.or(config.wal_mode).unwrap_or(WalMode::Fsync), delay) {
        (WalMode::Fsync, None) => Some(Durability::Synced),
        (WalMode::None, None) => None,
        (WalMode::None, Some(_)) => bail!("wal_fsync_delay has no meaning when wal_mode is none"),
        (_, sync_every) => Some(Durability::Written { sync_every }),
    };
    let admin_password = std::env::var_os("ROUNDHOUSE_ADMIN_PASSWORD")
        .map(|password| password.into_string().unwrap_or_default());
    ensure!(
        admin_password.as_deref() != Some(""),
        "ROUNDHOUSE_ADMIN_PASSWORD is empty, or is not UTF-8"
    );
    let on_port = |given: Option<Addresses>, port: u16| {
        given.map_or_else(|| vec![Address::Tcp(format!("127.0.0.1:{port}"))], |given| given.0)
    };
    let mut listen = on_port(args.listen.or(config.listen), 3301);
    let listen_tls = args.tls.resolve(config.tls, &mut listen)?;

    roundhouse_server::serve(Options {
        store: Settings {
            data: args.data.or(config.data).unwrap_or_else(|| DEFAULT_DATA.into()),
            cores: cpus.len(),
            durability,
            memory_bytes: memory_bytes.try_into()?,
            tuple_bytes_max: config.max_tuple_size.0.try_into()?,
            snapshot_log_bytes: config.snapshot.wal_size.0,
            snapshot_interval: Some(config.snapshot.interval.0)
                .filter(|interval| !interval.is_zero()),
            first_segment_bytes: Settings::FIRST_SEGMENT_BYTES,
        },
        cpus,
        listen,
        listen_tls,
        http: on_port(args.http.or(config.http), 3380),
        connections_max: config.max_connections,
        declarations: config.declarations,
        admin_password,
    })
}

fn read_config(path: &std::path::Path) -> anyhow::Result<Config> {
    Ok(Config::parse(&std::fs::read_to_string(path)?)?)
}
