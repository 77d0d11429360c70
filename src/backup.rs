//! `roundhouse backup`

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Context;
use roundhouse_formats::tuple;
use roundhouse_perf::report::Unit;

use crate::connect::Target;

#[derive(clap::Args)]
pub struct Args {
    /// A new or empty folder; with --server, an absolute path on the server's machine
    folder: PathBuf,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let folder =
        if args.target.is_local() { std::path::absolute(&args.folder)? } else { args.folder };
    let name = folder.to_str().context("the folder's name is not UTF-8")?;
    let bytes = args.target.call("roundhouse.backup", &tuple![name])?;
    let size = Unit::Bytes.show(bytes.as_f64().context("the server's reply is not a size")?);
    Ok(writeln!(stdout(), "backed up {size} to {name}")?)
}
