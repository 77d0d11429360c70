//! `roundhouse tail`: flags beat the file, and files named here come before the file's.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use roundhouse_agent::{Options, Waits};
use roundhouse_formats::config::{Addresses, Followed, Size, Tail, Time, Words};
use roundhouse_io::tls::{self, Identity};

#[derive(clap::Args)]
pub struct Args {
    /// The files to follow. Quote a pattern, so that it also matches files made later
    #[arg(value_name = "GLOB", required_unless_present = "config", requires = "category")]
    paths: Vec<String>,
    /// Roundhouse or Scribe servers, the preferred one first [default: 127.0.0.1:1463]
    #[arg(long, value_name = "ADDR[,ADDR...]", env = "ROUNDHOUSE_TAIL_TO")]
    to: Option<Addresses>,
    /// The category. {name} is a file's name without its extension, and {folder} its folder's
    #[arg(long, value_name = "NAME", requires = "paths")]
    category: Option<String>,
    /// The folder for the checkpoint
    #[arg(long, value_name = "DIR", env = "ROUNDHOUSE_TAIL_STATE")]
    state: Option<PathBuf>,
    /// A TOML file, which can give each group of files its own settings
    #[arg(long, value_name = "FILE", env = "ROUNDHOUSE_TAIL_CONFIG")]
    config: Option<PathBuf>,
    /// Leave out the files that this matches
    #[arg(long, value_name = "GLOB", requires = "paths")]
    exclude: Vec<String>,
    /// Where rotated files go, if not beside the live one, as logrotate's olddir
    #[arg(long, value_name = "DIR", requires = "paths")]
    rotated_in: Option<PathBuf>,
    /// A line that this matches starts a record, and any other continues one
    #[arg(long, value_name = "REGEX", requires = "paths", conflicts_with = "multiline_continue")]
    multiline_start: Option<String>,
    /// A line that this matches continues a record, and any other starts one
    #[arg(long, value_name = "REGEX", requires = "paths")]
    multiline_continue: Option<String>,
    /// Convert to UTF-8 from this, such as utf-16le or latin1 [default: bytes stay as they are]
    #[arg(long, value_name = "NAME", requires = "paths")]
    encoding: Option<String>,
    /// A longer line or record is sent in pieces [default: 1MiB]
    #[arg(long, value_name = "SIZE", requires = "paths")]
    max_record: Option<Size>,
    /// A file's last multi-line record is sent once the file is quiet for this long [default: 1s]
    #[arg(long, value_name = "TIME")]
    flush_after: Option<Time>,
    /// A rotated or deleted file is closed once it is quiet for this long [default: 5s]
    #[arg(long, value_name = "TIME")]
    rotate_wait: Option<Time>,
    /// Speak TLS to the servers, whose certificates must come from these PEM authorities
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// A PEM certificate chain, for servers that ask for one
    #[arg(long, value_name = "FILE")]
    tls_certificate: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Exit when what the files hold has been acknowledged
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    alerts: crate::alerts::Args,
}

pub fn run(args: Args) -> Result<()> {
    // A huge page for each thread would be most of the agent's memory. A sandbox may refuse this.
    let _ = nix::sys::prctl::set_thp_disable(true);
    let mut config = match &args.config {
        Some(path) => read_config(path).with_context(|| path.display().to_string())?,
        None => Tail::default(),
    };
    if let Some(category) = args.category {
        let files = Followed {
            paths: Words(args.paths),
            category,
            exclude: Words(args.exclude),
            rotated_in: args.rotated_in,
            multiline_start: args.multiline_start,
            multiline_continue: args.multiline_continue,
            encoding: args.encoding,
            max_record: args.max_record,
        };
        config.files.insert(0, files);
    }
    ensure!(!config.files.is_empty(), "no file is named to follow: add a [[files]] table");
    let (certificate, key) =
        (args.tls_certificate.or(config.tls.certificate), args.tls_key.or(config.tls.key));
    let tls = match (args.tls_ca.or(config.tls.ca), certificate.as_deref(), key.as_deref()) {
        (None, None, None) => None,
        (Some(ca), None, None) => Some(tls::client(&ca, None)?),
        (Some(ca), Some(certificate), Some(key)) => {
            Some(tls::client(&ca, Some(Identity { certificate, key }))?)
        }
        _ => bail!("a certificate of the agent's own needs its key, and the servers' CA"),
    };
    let servers = args.to.or(config.to).map_or_else(|| "1463".parse(), Ok);
    let or_seconds =
        |time: Option<Time>, seconds| time.map_or(Duration::from_secs(seconds), |time| time.0);
    roundhouse_agent::run(Options {
        servers: servers.map_err(anyhow::Error::msg)?.0,
        tls,
        state: args
            .state
            .or(config.state)
            .context("name a folder for the checkpoint with --state")?,
        files: config.files,
        waits: Waits {
            flush: or_seconds(args.flush_after.or(config.flush_after), 1),
            rotate: or_seconds(args.rotate_wait.or(config.rotate_wait), 5),
        },
        alerts: args.alerts.over(config.alerts),
        once: args.once,
    })
}

fn read_config(path: &Path) -> Result<Tail> {
    Ok(Tail::parse(&std::fs::read_to_string(path)?)?)
}
