//! `roundhouse fs`

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use roundhouse_files::control::{self, Place, Request};
use roundhouse_files::{Collected, Restored, Stats, TrashItem, Verdict, Warmed, volume_dir};
use roundhouse_formats::config::{Time, VolumeName};
use roundhouse_perf::report::Unit;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::mount::BucketArgs;
use crate::serve::DEFAULT_DATA;

#[derive(clap::Args)]
pub struct Which {
    /// The data folder
    #[arg(long, global = true, value_name = "DIR", env = "ROUNDHOUSE_DATA", default_value = DEFAULT_DATA)]
    pub data: PathBuf,
    /// Which of its volumes
    #[arg(long, global = true, value_name = "NAME", env = "ROUNDHOUSE_VOLUME", default_value_t)]
    pub volume: VolumeName,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    which: Which,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Compare the metadata with the bucket
    Check {
        /// Also download every object and verify its checksums
        #[arg(long)]
        read_data: bool,
    },
    /// Compact, and delete unused objects, now
    Gc,
    /// Load files into the cache
    Warm {
        /// Files or directories, under the mount point or from the volume's root
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// Show hit rates, requests and bytes
    Stats,
    /// List, restore or give up deleted files
    #[command(subcommand)]
    Trash(Trash),
    /// Rebuild a volume from its bucket, with all that was fsynced
    Restore(BucketArgs),
}

#[derive(clap::Subcommand)]
enum Trash {
    /// List what was deleted at or below a path
    List {
        #[arg(default_value = "/")]
        path: PathBuf,
        #[command(flatten)]
        since: Since,
    },
    /// Put back the newest version of all that was deleted at or below a path
    Restore {
        path: PathBuf,
        #[command(flatten)]
        since: Since,
    },
    /// Give up everything in the trash
    Empty,
}

#[derive(clap::Args)]
struct Since {
    /// Only what was deleted within this time
    #[arg(long, value_name = "TIME")]
    since: Option<Time>,
}

struct Asker {
    dir: PathBuf,
    json: bool,
}

impl Asker {
    /// Prints the answer, and returns it.
    fn ask<T: DeserializeOwned + Serialize>(
        &self,
        request: Request,
        describe: impl FnOnce(&T) -> Vec<String>,
    ) -> Result<T> {
        let answer = control::ask(&self.dir, &request)?;
        let lines =
            if self.json { vec![serde_json::to_string(&answer)?] } else { describe(&answer) };
        let mut out = stdout().lock();
        // A file's name could otherwise start a line of its own, or steer the terminal.
        lines
            .iter()
            .try_for_each(|line| writeln!(out, "{}", line.replace(char::is_control, "?")))?;
        Ok(answer)
    }
}

fn size(bytes: u64) -> String {
    Unit::Bytes.show(bytes as f64)
}

pub fn run(Args { command, which, json }: Args) -> Result<()> {
    let asker = Asker { dir: volume_dir(&which.data, &which.volume), json };
    match command {
        Command::Check { read_data } => {
            let verdict = asker.ask(Request::Check { read_data }, describe_verdict)?;
            ensure!(verdict.problems.is_empty(), "the volume is damaged");
        }
        Command::Gc => drop(asker.ask(Request::Collect, |it: &Collected| {
            let (bytes, compacted) = (size(it.bytes), size(it.compacted_bytes));
            vec![format!("rewrote {compacted}, and deleted {} objects ({bytes})", it.objects)]
        })?),
        Command::Warm { paths } => {
            for path in paths {
                let warmed = asker.ask(Request::Warm(Place::new(&path)), |it: &Warmed| {
                    let (path, bytes, fetched) =
                        (path.display(), size(it.bytes), size(it.downloaded_bytes));
                    vec![format!("{path}: {} files ({bytes}), downloaded {fetched}", it.files)]
                })?;
                ensure!(!warmed.overflowed, "the cache is too small for {}", path.display());
            }
        }
        Command::Stats => drop(asker.ask(Request::Stats, describe_stats)?),
        Command::Trash(command) => trash(&asker, command)?,
        Command::Restore(bucket) => {
            control::restore(&asker.dir, bucket.into_settings())?;
            asker.ask(Request::Stats, |it: &Stats| {
                vec![format!(
                    "restored {} files ({}) to {}",
                    it.files,
                    size(it.file_bytes),
                    which.data.display()
                )]
            })?;
        }
    }
    Ok(())
}

fn trash(asker: &Asker, command: Trash) -> Result<()> {
    match command {
        Trash::List { path, since: Since { since } } => {
            let line = |item: &TrashItem| {
                let deleted = humantime::format_rfc3339(
                    UNIX_EPOCH + Duration::from_secs(item.deleted as u64),
                );
                let slash = if item.is_directory { "/" } else { "" };
                format!("{deleted}  {:>10}  {}{slash}", size(item.bytes), item.path)
            };
            let request = Request::ListTrash(Place::new(&path), since.map(|age| age.0));
            asker.ask(request, |items: &Vec<_>| items.iter().map(line).collect())?;
        }
        Trash::Restore { path, since: Since { since } } => {
            let request = Request::RestoreTrash(Place::new(&path), since.map(|age| age.0));
            let restored = asker.ask(request, |it: &Restored| {
                let skipped =
                    it.skipped.iter().map(|path| format!("skipped {path}: the name is taken"));
                it.paths.iter().map(|path| format!("restored {path}")).chain(skipped).collect()
            })?;
            ensure!(!restored.paths.is_empty(), "nothing at {} could be restored", path.display());
        }
        Trash::Empty => drop(
            asker.ask(Request::EmptyTrash, |count: &u64| vec![format!("gave up {count} items")])?,
        ),
    }
    Ok(())
}

fn describe_verdict(verdict: &Verdict) -> Vec<String> {
    let Verdict { problems, damaged_files, files, objects, object_bytes, unused_objects } = verdict;
    let summary = format!(
        "{} in {files} files and {objects} objects ({}); {unused_objects} unused objects",
        if problems.is_empty() { "no damage" } else { "damage" },
        size(*object_bytes),
    );
    let damaged = damaged_files.iter().map(|path| format!("damaged: {path}"));
    problems.iter().cloned().chain(damaged).chain([summary]).collect()
}

fn describe_stats(stats: &Stats) -> Vec<String> {
    let Stats { cache_hits: hits, cache_misses: misses, .. } = stats;
    let rate = 100.0 * *hits as f64 / (hits + misses).max(1) as f64;
    let mut rows = vec![
        ("files", format!("{} ({})", stats.files, size(stats.file_bytes))),
        ("read", size(stats.read_bytes)),
        ("written", size(stats.written_bytes)),
        ("hit rate", format!("{rate:.1}% ({hits} hits, {misses} misses)")),
        (
            "cache",
            format!(
                "{} of {}, {} evictions",
                size(stats.cache_bytes),
                size(stats.cache_limit_bytes),
                stats.cache_evictions
            ),
        ),
        (
            "damaged",
            format!(
                "{} chunks in the cache, {} in the bucket",
                stats.cache_damaged, stats.bucket_damaged
            ),
        ),
        (
            "not uploaded",
            format!("{} and {} commits", size(stats.staged_bytes), stats.unshipped_commits),
        ),
        ("collected", format!("{} objects", stats.collected_objects)),
        ("compacted", size(stats.compacted_bytes)),
    ];
    rows.extend(stats.bucket.by_kind().map(|(kind, it)| {
        (kind, format!("{} requests, {} errors, {}", it.count, it.errors, size(it.bytes)))
    }));
    rows.into_iter().map(|(name, value)| format!("{name:<14}{value}")).collect()
}
