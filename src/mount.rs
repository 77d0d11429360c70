//! `roundhouse mount`

use std::path::PathBuf;

use anyhow::Context;
use roundhouse_files::mount::{self, Ending};
use roundhouse_formats::config::{Address, BucketUrl, Compression, DatabaseUrl, Mount, Size, Time};
use roundhouse_io::process::{self, StopSignals};

use crate::fs::Which;

#[derive(clap::Args)]
pub struct Args {
    /// An existing folder
    mountpoint: PathBuf,
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    bucket: BucketArgs,
    /// Share the volume, with its metadata in roundhouse://USER@HOST:PORT or
    /// mysql://USER@HOST:PORT/DATABASE; the password may be in ROUNDHOUSE_META_PASSWORD
    #[arg(long, value_name = "URL", env = "ROUNDHOUSE_META", hide_env_values = true)]
    meta: Option<DatabaseUrl>,
    /// Speak TLS to --meta, whose certificate must come from these PEM authorities
    #[arg(long, value_name = "FILE", env = "ROUNDHOUSE_META_CA")]
    meta_ca: Option<PathBuf>,
    /// Show only this directory of the volume, which is made if it is missing
    #[arg(long, value_name = "PATH", env = "ROUNDHOUSE_SUBDIR")]
    subdir: Option<PathBuf>,
    /// The most that the cache takes on the local disk [default: 10GiB]
    #[arg(long, value_name = "SIZE", env = "ROUNDHOUSE_CACHE_SIZE")]
    cache_size: Option<Size>,
    /// Writers wait once this much is not uploaded [default: 128MiB]
    #[arg(long, value_name = "SIZE", env = "ROUNDHOUSE_BUFFER_SIZE")]
    buffer_size: Option<Size>,
    /// For new objects: none or lz4 [default: none]
    #[arg(long, value_name = "NAME", env = "ROUNDHOUSE_COMPRESSION")]
    compression: Option<Compression>,
    /// How long deleted files are kept; 0 or off turns the trash off [default: 1day]
    #[arg(long, value_name = "TIME", env = "ROUNDHOUSE_TRASH", value_parser = Mount::parse_trash)]
    trash: Option<Time>,
    /// The most bytes a second to upload [default: no limit]
    #[arg(long, value_name = "SIZE", env = "ROUNDHOUSE_UPLOAD_LIMIT")]
    upload_limit: Option<Size>,
    /// How long a call waits for a failing bucket or database before it gives EIO [default: 10m]
    #[arg(long, value_name = "TIME", env = "ROUNDHOUSE_BUCKET_TIMEOUT")]
    bucket_timeout: Option<Time>,
    /// How long other mounts wait after this one has died [default: 15s]
    #[arg(long, value_name = "TIME", env = "ROUNDHOUSE_LEASE")]
    lease: Option<Time>,
    /// Let other users in, as far as each file's permissions do
    #[arg(long, env = "ROUNDHOUSE_ALLOW_OTHER")]
    allow_other: bool,
    /// Change no file
    #[arg(long, env = "ROUNDHOUSE_READ_ONLY")]
    read_only: bool,
    /// Serve the volume's metrics at this address, under /metrics
    #[arg(long, value_name = "ADDR")]
    http: Option<Address>,
}

#[derive(clap::Args)]
pub struct BucketArgs {
    /// s3://BUCKET/PREFIX or file:///FOLDER [default: the volume's last, or a folder under DIR]
    #[arg(long, value_name = "URL", env = "ROUNDHOUSE_BUCKET")]
    bucket: Option<BucketUrl>,
    /// Without keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, ask the cloud for some
    #[arg(long, env = "ROUNDHOUSE_INSTANCE_CREDENTIALS")]
    instance_credentials: bool,
}

impl BucketArgs {
    pub fn into_settings(self) -> Mount {
        let Self { bucket, instance_credentials } = self;
        Mount { bucket, instance_credentials, ..Mount::default() }
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let usual = args.bucket.into_settings();
    let settings = Mount {
        path: args.mountpoint,
        volume: args.which.volume,
        meta: args.meta,
        meta_ca: args.meta_ca,
        subdir: args.subdir.unwrap_or_default(),
        cache_size: args.cache_size.unwrap_or(usual.cache_size),
        buffer_size: args.buffer_size.unwrap_or(usual.buffer_size),
        compression: args.compression.unwrap_or(usual.compression),
        trash: args.trash.unwrap_or(usual.trash),
        upload_limit: args.upload_limit.unwrap_or(usual.upload_limit),
        bucket_timeout: args.bucket_timeout.unwrap_or(usual.bucket_timeout),
        lease: args.lease.unwrap_or(usual.lease),
        allow_other: args.allow_other,
        read_only: args.read_only,
        ..usual
    };
    settings.check().map_err(anyhow::Error::msg)?;

    let signals = StopSignals::hold()?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        signals.wait().expect("these signals can be waited for");
        // Before the mount, and at a second signal, stopping is as harmless as a crash.
        if !mount::stats().is_empty() {
            tracing::info!("stopping");
            std::thread::spawn(mount::stop_all);
            signals.wait().expect("these signals can be waited for");
        }
        process::exit(0);
    })?;
    let mut listening = String::new();
    if let Some(address) = args.http {
        let bound = roundhouse_server::serve_volume_metrics(&address);
        let bound = bound.with_context(|| format!("cannot listen on {address}"))?;
        listening = format!("listening http {bound}\n");
    }
    let (ended, outcome) = std::sync::mpsc::channel();
    mount::start(&args.which.data, settings, move |result| drop(ended.send(result)))?;
    roundhouse_server::announce(&listening);
    Ok(outcome.recv()?.map_err(|(Ending::Unfinished(fault) | Ending::Fatal(fault))| fault)?)
}
