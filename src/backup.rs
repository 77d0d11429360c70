//! `roundhouse backup`

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Context;
use roundhouse_files::backup::{copy_volumes, holds_only_volumes};
use roundhouse_formats::tuple;
use roundhouse_io::folder::fill;
use roundhouse_perf::report::Unit;

use crate::check::read_folder;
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
    let data = args.target.data();
    let bytes = if args.target.is_local() && holds_only_volumes(&data) {
        read_folder(&data, async |io| fill(io, &folder, copy_volumes(&data, &folder)).await)? as f64
    } else {
        let bytes = args.target.call("roundhouse.backup", &tuple![name])?;
        bytes.as_f64().context("the server's reply is not a size")?
    };
    let size = Unit::Bytes.show(bytes);
    Ok(writeln!(stdout(), "backed up {size} to {name}")?)
}
