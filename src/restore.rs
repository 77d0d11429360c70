//! `roundhouse restore`

use std::io::{Write, stdout};
use std::path::PathBuf;

use roundhouse_io::Fault;
use roundhouse_logs::offline as logs;
use roundhouse_perf::report::Unit;
use roundhouse_store::offline;

use crate::check::{claim_empty, read_folder};
use crate::serve::DEFAULT_DATA;

#[derive(clap::Args)]
pub struct Args {
    /// The backup, which is only read
    folder: PathBuf,
    /// The new or empty data folder to fill
    #[arg(long, value_name = "DIR", env = "ROUNDHOUSE_DATA", default_value = DEFAULT_DATA)]
    data: PathBuf,
}

pub fn run(Args { folder, data }: Args) -> anyhow::Result<()> {
    let _target = claim_empty(&data, &folder)?;
    let bytes = read_folder(&folder, async |io| {
        if let Some(damage) = logs::check(io, &folder).await?.damage.first() {
            return Err(Fault::Unusable(format!("{damage}; nothing was restored")));
        }
        offline::restore(io, &folder, &data, logs::restore(io, &folder, &data)).await
    })?;
    Ok(writeln!(stdout(), "restored {} to {}", Unit::Bytes.show(bytes as f64), data.display())?)
}
