//! `roundhouse promote`

use std::io::{Write, stdout};

use roundhouse_formats::tuple;

use crate::connect::Target;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Promote it even if it may lack acknowledged writes, which are then lost
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let status = args.target.call("roundhouse.replication.promote", &tuple![args.force])?;
    let (term, in_sync) = (&status["term"], &status["in_sync"]);
    Ok(writeln!(stdout(), "it leads term {term}, with {in_sync} in sync")?)
}
