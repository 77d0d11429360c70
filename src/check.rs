//! `roundhouse check`

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use roundhouse_files::backup::{check_volumes, holds_only_volumes};
use roundhouse_io::{Fault, Io, executor, folder};
use roundhouse_logs::offline as logs;
use roundhouse_perf::report::Unit;
use roundhouse_store::offline::{self, Finding, Salvage, SpaceReport, Verdict};

use crate::serve::DEFAULT_DATA;

const SALVAGE_REPORT: &str = "salvage.json";

#[derive(clap::Args)]
pub struct Args {
    /// The data folder of a stopped server, or a backup; it is only read
    #[arg(long, value_name = "DIR", env = "ROUNDHOUSE_DATA", default_value = DEFAULT_DATA)]
    data: PathBuf,
    /// Write all that can be saved into this new or empty folder, and say what is lost
    #[arg(long, value_name = "NEWDIR")]
    salvage: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(to) = &args.salvage {
        return salvage(&args, to);
    }
    let (mut verdict, logs, (volumes, volume_damage)) = read_folder(&args.data, async |io| {
        let store = match holds_only_volumes(&args.data) {
            true => Verdict { starts: true, ..Verdict::default() },
            false => offline::check(io, &args.data).await?,
        };
        Ok((store, logs::check(io, &args.data).await?, check_volumes(io, &args.data).await?))
    })?;
    let has_volume_damage = !volume_damage.is_empty();
    verdict.damage.extend(volume_damage.into_iter().filter_map(Finding::of));
    (verdict.volumes, verdict.starts) = (volumes, verdict.starts && !has_volume_damage);
    let has_log_damage = !logs.damage.is_empty();
    verdict.damage.extend(logs.damage.into_iter().filter_map(Finding::of));
    verdict.starts &= logs.starts;
    (verdict.files, verdict.bytes) =
        (verdict.files + logs.files, verdict.bytes.saturating_add(logs.bytes));
    (verdict.log_categories, verdict.log_messages) = (logs.categories, logs.messages);
    let report = if args.json {
        serde_json::to_string(&verdict)?
    } else {
        describe(&verdict, has_log_damage)
    };
    let printed = writeln!(stdout(), "{report}");
    ensure!(
        !has_volume_damage,
        "a volume is damaged; `roundhouse fs restore` rebuilds it from its bucket"
    );
    ensure!(
        verdict.damage.is_empty(),
        "{} is damaged; `roundhouse check --salvage NEWDIR` copies what can be saved",
        args.data.display()
    );
    Ok(printed?)
}

fn describe(verdict: &Verdict, has_log_damage: bool) -> String {
    let Verdict {
        damage,
        starts,
        files,
        bytes,
        spaces,
        tuples,
        log_categories,
        log_messages,
        volumes,
    } = verdict;
    let size = Unit::Bytes.show(*bytes as f64);
    let conclusion = match (damage.is_empty(), starts) {
        (true, _) => {
            format!(
                "no damage in {files} files ({size}): {spaces} spaces, {tuples} tuples; {log_categories} log categories, {log_messages} messages; {volumes} volumes"
            )
        }
        (false, true) if has_log_damage => {
            "a server would start, but some log messages cannot be read".into()
        }
        (false, true) => {
            "a server would start with all its data: only the fallback copy is damaged".into()
        }
        (false, false) => "a server would not start".into(),
    };
    damage.iter().map(|finding| format!("{finding}\n")).collect::<String>() + &conclusion
}

fn salvage(args: &Args, to: &Path) -> Result<()> {
    let _target = claim_empty(to, &args.data)?;
    let salvage = read_folder(&args.data, async |io| {
        let mut salvage = offline::salvage(io, &args.data, to).await?;
        let losses = logs::salvage(io, &args.data, to).await?;
        salvage.complete &= losses.is_empty();
        salvage.notes.extend(losses);
        Ok(salvage)
    })?;
    let (json, path) = (serde_json::to_string(&salvage)?, to.join(SALVAGE_REPORT));
    std::fs::write(&path, &json).with_context(|| format!("cannot write {}", path.display()))?;
    let report = if args.json { json } else { describe_salvage(&salvage, &path) };
    Ok(writeln!(stdout(), "{report}")?)
}

fn describe_salvage(salvage: &Salvage, details: &Path) -> String {
    let mut lines = salvage.notes.clone();
    lines.extend(salvage.spaces.iter().map(describe_space));
    if salvage.ends_unknown {
        lines.push("any space may also lack changes after its last one above".into());
    }
    lines.push(if salvage.complete {
        "nothing is lost".into()
    } else {
        format!("data is or may be lost; {} has the details", details.display())
    });
    lines.join("\n")
}

fn describe_space(space: &SpaceReport) -> String {
    let SpaceReport { identity, name, tuples, last_change, unreadable_tuples, .. } = space;
    let name = name.clone().unwrap_or_else(|| format!("the undefined space {identity}"));
    let mut parts = vec![format!("{name}: saved {tuples} tuples, up to change {last_change}")];
    parts.extend(
        space.lost_changes.iter().map(|[first, last]| format!("lost changes {first} to {last}")),
    );
    if *unreadable_tuples > 0 {
        parts.push(format!("{unreadable_tuples} tuples of its snapshot cannot be read"));
    }
    if !space.set_aside.is_empty() {
        parts.push(format!("set aside {} tuples that do not fit", space.set_aside.len()));
    }
    parts.join("; ")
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
