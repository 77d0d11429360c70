//! `roundhouse bench`, and `bench compare`

use std::fs::File;
use std::io::{Write, stderr, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use roundhouse_perf::compare::Comparison;
use roundhouse_perf::report::Report;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: roundhouse_loadgen::Options,
    /// Also write the report as JSON; with `-` it goes to standard output, and the tables to
    /// standard error
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also write the report as one HTML file with charts; implies --curve
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write each run's latencies in HdrHistogram's log format
    #[arg(long, value_name = "FILE")]
    hlog: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show how two JSON reports differ, beside their noise; exit with 1 on a regression
    Compare(Compare),
}

#[derive(clap::Args)]
struct Compare {
    /// The earlier report
    #[arg(value_name = "A.json")]
    before: PathBuf,
    /// The later report
    #[arg(value_name = "B.json")]
    after: PathBuf,
    /// Smaller changes never count, however quiet the runs were
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = share)]
    threshold: f64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(mut args: Args) -> Result<()> {
    if let Some(Command::Compare(compare)) = args.command {
        // As `diff` does, so that a script can tell a regression from a missing file.
        std::process::exit(compare.run().map(i32::from).unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            2
        }));
    }
    let paths = [&args.json, &args.html, &args.hlog].map(Option::as_deref);
    let named = Vec::from_iter(paths.into_iter().flatten());
    let is_new = |at: usize| !named[..at].contains(&named[at]);
    ensure!(
        (0..named.len()).all(is_new),
        "--json, --html and --hlog each need a file of their own"
    );
    // A wrong path must not cost a whole run, nor a failed run the report that was there.
    for path in named.iter().filter(|path| !is_stdout(path)) {
        File::options().append(true).create(true).open(path).with_context(|| unwritable(path))?;
    }
    let mut text: Box<dyn Write> = if named.iter().any(|path| is_stdout(path)) {
        Box::new(stderr())
    } else {
        Box::new(stdout())
    };
    args.options.curve |= args.html.is_some();
    let mut report = roundhouse_loadgen::run(&args.options, &std::env::current_exe()?, &mut text)?;
    report.setting.get_or_insert_with("command", command_line);

    let [json, html, hlog] = paths;
    save(json, |out| writeln!(out, "{}", report.to_json()))?;
    save(html, |out| out.write_all(report.to_html().as_bytes()))?;
    save(hlog, |out| report.write_histogram_log(out))
}

fn is_stdout(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn save(
    path: Option<&Path>,
    write: impl FnOnce(&mut dyn Write) -> std::io::Result<()>,
) -> Result<()> {
    match path {
        None => Ok(()),
        Some(path) if is_stdout(path) => Ok(write(&mut stdout())?),
        Some(path) => File::create(path)
            .and_then(|mut file| write(&mut file))
            .with_context(|| unwritable(path)),
    }
}

/// Reports get passed around, so a login is left out.
fn command_line() -> String {
    let words = std::env::args_os().skip(1).map(|word| {
        let word = word.to_string_lossy();
        let flag = if word.starts_with("--server=") { "--server=" } else { "" };
        word.rsplit_once('@').map_or(word.to_string(), |(_, place)| format!("{flag}...@{place}"))
    });
    format!("roundhouse {}", Vec::from_iter(words).join(" "))
}

impl Compare {
    /// Returns whether anything is worse.
    fn run(self) -> Result<bool> {
        let read = |path: &Path| -> Result<Report> {
            let text = std::fs::read_to_string(path).map_err(anyhow::Error::new);
            let report = text.and_then(|text| Report::from_json(&text).map_err(anyhow::Error::msg));
            report.with_context(|| path.display().to_string())
        };
        let comparison = Comparison::new(&read(&self.before)?, &read(&self.after)?, self.threshold);
        let comparison = comparison.map_err(anyhow::Error::msg)?;
        let text = if self.json {
            serde_json::to_string(&comparison)? + "\n"
        } else {
            comparison.to_string()
        };
        stdout().write_all(text.as_bytes())?;
        Ok(comparison.regressions > 0)
    }
}

fn share(percent: &str) -> Result<f64, &'static str> {
    let number = percent.trim_end_matches('%').parse::<f64>().ok();
    let valid = number.filter(|number| number.is_finite() && *number >= 0.0);
    valid.map(|percent| percent / 100.0).ok_or("expected a percentage, such as 5 or 2.5")
}
