//! `roundhouse replicas`

use std::io::{Write, stdout};

use roundhouse_formats::tuple;

use crate::connect::Target;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Have the leader go on without a replica, which joins again once it has caught up
    Remove {
        /// Its address or its id, as `roundhouse status` shows them
        replica: String,
        #[command(flatten)]
        target: Target,
    },
}

pub fn run(Args::Remove { replica, target }: Args) -> anyhow::Result<()> {
    let status = target.call("roundhouse.replication.remove", &tuple![replica.as_str()])?;
    Ok(writeln!(stdout(), "the leader goes on with {} in sync", status["in_sync"])?)
}
