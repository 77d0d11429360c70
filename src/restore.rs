//! `roundhouse restore`

use std::io::{Write, stdout};
use std::path::PathBuf;

use roundhouse_files::backup::{check_volumes, copy_volumes, holds_only_volumes};
use roundhouse_io::Fault;
use roundhouse_io::folder::fill;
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
        let (logs, (_, volumes)) =
            (logs::check(io, &folder).await?, check_volumes(io, &folder).await?);
        if let Some(damage) = logs.damage.first().or(volumes.first()) {
            return Err(Fault::Unusable(format!("{damage}; nothing was restored")));
        }
        let volumes = copy_volumes(&folder, &data);
        if holds_only_volumes(&folder) {
            return fill(io, &data, volumes).await;
        }
        let rest = async { Ok(logs::restore(io, &folder, &data).await? + volumes.await?) };
        offline::restore(io, &folder, &data, rest).await
    })?;
    Ok(writeln!(stdout(), "restored {} to {}", Unit::Bytes.show(bytes as f64), data.display())?)
}
