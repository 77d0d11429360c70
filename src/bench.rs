//! `roundhouse bench`

use std::fs::File;
use std::io::{Write, stderr, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: roundhouse_loadgen::Options,
    /// Also write the report as JSON; with `-` it goes to standard output, and the tables to
    /// standard error
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    // The file is created first, so that a wrong path does not cost a whole run.
    let (mut text, mut json): (Box<dyn Write>, Box<dyn Write>) = match &args.json {
        None => (Box::new(stdout()), Box::new(std::io::sink())),
        Some(path) if path.as_os_str() == "-" => (Box::new(stderr()), Box::new(stdout())),
        Some(path) => {
            let file = File::create(path);
            let file = file.with_context(|| format!("cannot write {}", path.display()))?;
            (Box::new(stdout()), Box::new(file))
        }
    };
    let report = roundhouse_loadgen::run(&args.options, &std::env::current_exe()?, &mut text)?;
    Ok(writeln!(json, "{}", report.to_json())?)
}
