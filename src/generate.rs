//! `roundhouse generate`

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;
use roundhouse_server::LAYOUT;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Write a man page for each command into a folder
    Man {
        /// Made if it is missing
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Print a shell's completions
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print a dashboard for Grafana to import
    Grafana,
    /// Print alert rules for Prometheus
    Alerts,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (mut command, mut text) = (crate::Command::command(), Vec::new());
    match args {
        Args::Man { folder } => std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(command, &folder))
            .with_context(|| format!("cannot write to {}", folder.display()))?,
        Args::Completions { shell } => {
            clap_complete::generate(shell, &mut command, "roundhouse", &mut text)
        }
        Args::Grafana => text = LAYOUT.grafana_json().into(),
        Args::Alerts => text = LAYOUT.rules_yaml().into(),
    }
    Ok(stdout().write_all(&text)?)
}
