//! `roundhouse snapshot`

use std::io::{Write, stdout};

use roundhouse_formats::tuple;

use crate::connect::Target;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.target.call("box.snapshot", &tuple![])?;
    Ok(writeln!(stdout(), "the snapshot is on disk")?)
}
