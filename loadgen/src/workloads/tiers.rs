//! The logs' tiers: searching cold logs, and ingest while logs are moved.

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use roundhouse_perf::report::{Metric, Section, Unit};
use serde_json::Value;

use super::metrics::{self, RATE};
use super::steady::{LONGEST_SLICE, note_longest_slice};
use super::{Plan, Workload, logs};
use crate::disk::{self, SyncedFile};
use crate::files::Minio;
use crate::logs::{Flood, LINE_BYTES, Lines, category_name};
use crate::options::name_of;
use crate::process::{Process, Program};
use crate::session::Session;
use crate::{interrupt, machine, server};

const RARE_WORD: Metric = Metric::result("rare_word", Unit::Seconds);
const FULL_SCAN: Metric = Metric::result("full_scan", Unit::Seconds);
const SIZE: Metric = Metric::result("size", Unit::Bytes);
const DOWNLOADED: Metric = Metric::context("rare_word_downloads", Unit::Share);
const MOVED: Metric = Metric::context("moved", Unit::BytesPerSecond);
const NEEDLE: &str = "quasar7731";
const PIPE: &str = "zstd -dc | grep -F";

fn output_of(command: &mut Command) -> Result<(String, f64)> {
    let start = Instant::now();
    let output = command.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok((String::from_utf8(output.stdout)?, start.elapsed().as_secs_f64()))
}

fn finish(mut child: Child) -> Result<()> {
    drop(child.stdin.take());
    ensure!(child.wait()?.success(), "the lines could not be stored");
    Ok(())
}

/// Gives the server and `zstd -3` the same lines, none of them twice. Returns the one with the needle.
fn fill(process: &Process, compressed: &Path, count: usize) -> Result<String> {
    let mut zstd = Command::new("zstd");
    zstd.args(["-3", "-q", "-o"]).arg(compressed).stdin(Stdio::piped());
    let mut takers = [
        zstd.spawn().context("cannot run `zstd`: install it")?,
        process.client(&["log", "send", "bench"]).stdin(Stdio::piped()).spawn()?,
    ];
    let (needle, mut sent) =
        (format!("2026-03-09T14:05:00Z ERROR checksum mismatch in {NEEDLE}\n"), 0);
    while sent < count {
        interrupt::check()?;
        let lines = Lines::from_seed(sent as u64);
        let lines = &lines.all()[..lines.all().len().min(count - sent)];
        let has_needle = (sent..sent + lines.len()).contains(&(count / 2));
        let text =
            [&lines.join(&b'\n')[..], b"\n", if has_needle { needle.as_bytes() } else { b"" }]
                .concat();
        takers
            .iter_mut()
            .try_for_each(|it| it.stdin.as_ref().expect("it was piped").write_all(&text))?;
        sent += lines.len();
    }
    takers.into_iter().try_for_each(finish).map(|()| needle)
}

/// Both sides, and the bucket, share all the CPUs.
pub fn search(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let mut cpus = [&plan.placement.server[..], &plan.placement.load].concat();
    cpus.sort_unstable();
    cpus.dedup();
    machine::pin_thread(&cpus)?;
    let minio = Minio::start(session.scratch.path())?;
    let (bucket, _folder) = minio.new_bucket()?;
    let settings = format!("[logs.tiers]\nbucket = 's3://{bucket}'\n");
    let program = Program::Roundhouse {
        binary: session.roundhouse,
        wal_mode: "fsync",
        logs: Some(&settings),
    };
    let mut process = Process::new(program, session.scratch.path(), &cpus, "bench")?;
    process.set_variables(&minio.variables());
    process.start()?;
    let (count, compressed) =
        (Workload::LogSearch.keys(plan.options), process.folder().join("lines.zst"));
    let needle = fill(&process, &compressed, count as usize)?;
    let (_, move_seconds) = output_of(&mut process.client(&["log", "move", "--to", "cold"]))?;
    let cold_bytes = minio.stored_bytes(&bucket)? as f64;

    let runs = Workload::LogSearch.runs(plan.options);
    let section = Section::new(name_of(Workload::LogSearch))
        .with("lines", count)
        .with("line_bytes", LINE_BYTES);
    let section = section.with("cores", machine::list(&cpus)).with("runs", runs);
    let run = |_: &Session<'_>, section: &mut Section, _| {
        // A part of a word has no term in an index, so every block is read.
        for (metric, query) in [(RARE_WORD, &[NEEDLE][..]), (FULL_SCAN, &["--regex", &NEEDLE[1..]])]
        {
            process.kill();
            std::fs::remove_dir_all(process.data_folder().join("logs/cache"))?;
            nix::unistd::sync();
            process.start()?;
            let command =
                [&["log", "search", "bench", "--last", "9", "--count", "--json"], query].concat();
            let (text, seconds) = output_of(&mut process.client(&command))?;
            let found =
                text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
            ensure!(
                found.len() == 2 && found[0]["message"] == needle.trim_end(),
                "the search found {text}"
            );
            section.record("roundhouse", metric, seconds);
            if query == [NEEDLE] {
                let downloaded =
                    found[1]["downloaded_bytes"].as_f64().context("no downloads are given")?;
                section.record("roundhouse", DOWNLOADED, downloaded / cold_bytes);
            }
        }
        section.record("roundhouse", SIZE, cold_bytes);
        section.record("roundhouse", MOVED, f64::from(count) * LINE_BYTES as f64 / move_seconds);
        let mut pipe = Command::new("sh");
        pipe.args(["-c", r#"zstd -dc "$0" | grep -F "$1""#])
            .arg(&compressed)
            .arg(NEEDLE)
            .env("LC_ALL", "C");
        let (text, seconds) = output_of(&mut pipe)?;
        ensure!(text == needle, "grep found {text}");
        [RARE_WORD, FULL_SCAN].into_iter().for_each(|metric| section.record(PIPE, metric, seconds));
        section.record(PIPE, SIZE, compressed.metadata()?.len() as f64);
        Ok(())
    };
    session.measure(runs, section, run, |_| {})?;
    machine::pin_thread(&plan.placement.load)
}

/// Calls at half their peak rate while older logs go cold, then beside the same disk traffic alone.
pub fn moves(session: &mut Session<'_>, plan: Plan<'_>) -> Result<()> {
    let (workload, lines) = (Workload::LogMoves, &Lines::generate());
    let (shape, duration) = (workload.shapes(plan.options)[0], workload.duration(plan.options));
    let run = |session: &Session<'_>, section: &mut Section, _| {
        let bucket = tempfile::tempdir_in(session.scratch.path())?;
        let settings =
            format!("[logs.tiers]\nbucket = {:?}\n", format!("file://{}", bucket.path().display()));
        let server = session.collector(plan.placement, &settings)?;
        let (process, per_call) = (server.process(), plan.options.lines_per_call.into());
        let mut flood = Flood::new(process.address("scribe")?, shape, lines, per_call, 1)?;
        let rate = flood.run(duration / 8)?.rate() / 2.0;
        let mut admin = server.endpoint.connect()?;

        server::longest_slice(&mut admin)?;
        let move_and_send = || {
            let mut mover =
                process.client(&["log", "move", &category_name(0), "--to", "cold"]).spawn()?;
            let outcome = flood.run_at(rate, || !matches!(mover.try_wait(), Ok(None)))?;
            ensure!(mover.wait()?.success(), "the move failed: {}", process.log_tail());
            Ok(outcome)
        };
        let moving = machine::with_warm_memory(process.cpus(), move_and_send)?;
        section.record("during a move", RATE, moving.rate());
        metrics::record_quantiles(section, "during a move", &moving.latencies);
        section.record(
            "during a move",
            LONGEST_SLICE,
            server::longest_slice(&mut admin)?.as_secs_f64(),
        );

        // Each byte was written as a warm file, and then as an object.
        let sizes = disk::files_under(bucket.path()).flat_map(|file| file.metadata());
        let (written, file) =
            (2 * sizes.map(|it| it.len()).sum::<u64>(), SyncedFile::create_in(bucket.path())?);
        let control = machine::with_warm_memory(process.cpus(), || {
            std::thread::scope(|scope| {
                let writer = scope.spawn(|| file.write_paced(written, moving.elapsed));
                let outcome = flood.run_at(rate, || writer.is_finished())?;
                writer.join().expect("it does not panic").map(|()| outcome)
            })
        })?;
        section.record("control", RATE, control.rate());
        metrics::record_quantiles(section, "control", &control.latencies);
        logs::check_store(process, 1, flood.tally)
    };
    let section = logs::section(plan, workload).with("shape", shape);
    session.measure(workload.runs(plan.options), section, run, note_longest_slice)
}
