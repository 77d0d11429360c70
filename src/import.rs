//! `roundhouse import`.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use roundhouse_formats::config::Address;
use roundhouse_import::{Copied, CutOver, Import, Options};
use roundhouse_loadgen::Endpoint;
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::connect::{Target, password};

#[derive(clap::Args)]
pub struct Args {
    /// The Tarantool, as [USER[:PASSWORD]@]HOST:PORT; the password may be in ROUNDHOUSE_FROM_PASSWORD
    #[arg(long, value_name = "URL")]
    from: String,
    /// A file whose first line is the password for --from
    #[arg(long, value_name = "FILE")]
    from_password_file: Option<PathBuf>,
    /// After the copy, apply the source's changes until SIGINT or SIGTERM, then drain the rest
    #[arg(long)]
    follow: bool,
    /// Follow, and cut over without a signal on catching up
    #[arg(long)]
    until_caught_up: bool,
    /// Copy vinyl spaces into memory
    #[arg(long)]
    vinyl_as_memtx: bool,
    /// Leave out, and name, what Roundhouse cannot hold
    #[arg(long)]
    skip_unsupported: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: Args) -> Result<()> {
    let password = password(args.from_password_file.as_deref(), "ROUNDHOUSE_FROM_PASSWORD")?;
    let source = Endpoint::parse(args.from.trim_start_matches("tarantool://"), &password);
    // The text is not repeated: where the host was left out, it holds the password.
    ensure!(
        source.address.parse::<Address>().is_ok(),
        "--from must end in HOST:PORT or unix/:PATH"
    );
    let connect = || source.connect().context("cannot reach the source");
    let options =
        Options { vinyl_as_memtx: args.vinyl_as_memtx, skip_unsupported: args.skip_unsupported };
    let (follows, stop) = (args.follow || args.until_caught_up, Arc::new(AtomicBool::new(false)));
    for signal in [SIGINT, SIGTERM].into_iter().filter(|_| follows) {
        // The first signal asks for the cut-over, and a second gives up.
        signal_hook::flag::register_conditional_default(signal, stop.clone())?;
        signal_hook::flag::register(signal, stop.clone())?;
    }

    let mut import = Import::new(&connect, args.target.connect()?, options);
    let copied = import.copy()?;
    let Copied { spaces, tuples, vclock, .. } = &copied;
    // A closed pipe must not end the following, which would then look complete.
    let _ = writeln!(stdout(), "copied {tuples} tuples in {spaces} spaces, as of vclock {vclock}");
    if follows {
        let CutOver { changes, vclock, missed } =
            import.follow(copied, &stop, args.until_caught_up)?;
        let verdict = match missed {
            Some(0) => "the target has all that the source has".into(),
            Some(missed) => format!(
                "the source is still written to, and the target lacks {missed} later changes"
            ),
            None => "the source no longer answers".into(),
        };
        writeln!(stdout(), "cut over at vclock {vclock} after {changes} changes: {verdict}")?;
    }
    Ok(())
}
