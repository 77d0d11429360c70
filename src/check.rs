//! `roundhouse check`

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use roundhouse_io::{Fault, Io, executor, folder};
use roundhouse_perf::report::Unit;
use roundhouse_store::offline::{self, Verdict};

use crate::serve::DEFAULT_DATA;

#[derive(clap::Args)]
pub struct Args {
    /// The data folder of a stopped server, or a backup; it is only read
    #[arg(long, value_name = "DIR", env = "ROUNDHOUSE_DATA", default_value = DEFAULT_DATA)]
    data: PathBuf,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let verdict = read_folder(&args.data, async |io| offline::check(io, &args.data).await)?;
    let report = if args.json { serde_json::to_string(&verdict)? } else { describe(&verdict) };
    let printed = writeln!(stdout(), "{report}");
    ensure!(verdict.damage.is_empty(), "{} is damaged", args.data.display());
    Ok(printed?)
}

fn describe(verdict: &Verdict) -> String {
    let Verdict { damage, starts, files, bytes, spaces, tuples } = verdict;
    let size = Unit::Bytes.show(*bytes as f64);
    let conclusion = match (damage.is_empty(), starts) {
        (true, _) => {
            format!("no damage in {files} files ({size}): {spaces} spaces, {tuples} tuples")
        }
        (false, true) => {
            "a server would start with all its data: only the fallback copy is damaged".into()
        }
        (false, false) => "a server would not start".into(),
    };
    damage.iter().map(|finding| format!("{finding}\n")).collect::<String>() + &conclusion
}

/// Runs `work` while no server can open `root`.
pub fn read_folder<T>(root: &Path, work: impl AsyncFnOnce(&Io) -> Result<T, Fault>) -> Result<T> {
    let _lock = folder::lock_for_reading(root).context("stop the server, or use a backup")?;
    Ok(executor::run(None, async |ring| work(&(Rc::new(ring) as Io)).await)??)
}

/// Locks the folder that `source` is to be copied to, unless it holds something.
pub fn claim_empty(target: &Path, source: &Path) -> Result<std::fs::File> {
    let names = std::fs::read_dir(target).into_iter().flatten().flatten();
    let taken =
        names.map(|entry| entry.file_name()).any(|name| name != "lock" && name != "lost+found");
    ensure!(!taken, "{} is not empty", target.display());
    ensure!(source.is_dir(), "{} is not a folder", source.display());
    ensure!(
        !std::path::absolute(target)?.starts_with(std::path::absolute(source)?),
        "{} is inside the folder that is read",
        target.display()
    );
    Ok(folder::lock(target)?)
}
