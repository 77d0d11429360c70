//! The `roundhouse` command line. Each subcommand has a file, which only wires other crates.

mod alerts;
mod backup;
mod bench;
mod check;
mod connect;
mod console;
mod doctor;
mod fronts;
mod fs;
mod generate;
mod import;
mod inputs;
mod inspect;
mod log;
mod mount;
mod program;
mod promote;
mod replicas;
mod replication;
mod restore;
mod run;
mod scribe;
mod serve;
mod snapshot;
mod status;
mod table;
mod tail;
mod tls;

use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

/// It keeps its memory in huge pages, which spares a lookup most of its TLB misses.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Run the server
    Serve(Box<serve::Args>),
    /// Run a Lua program, as `tarantool` does
    Run(run::Args),
    /// Follow log files, and send their lines to Roundhouse or Scribe
    Tail(tail::Args),
    /// Mount a volume: a file system whose data lies in a bucket
    Mount(mount::Args),
    /// Measure a server, alone or against a peer
    Bench(bench::Args),
    /// Run Lua and SQL on a running server
    Console(console::Args),
    /// Send, read and list log messages
    #[command(subcommand)]
    Log(log::Args),
    /// Check, collect, warm and restore a volume, or see its counters and its trash
    Fs(fs::Args),
    /// Describe a running server
    Status(status::Args),
    /// Make a replica the leader, with no loss
    Promote(promote::Args),
    /// Change a leader's replicas
    #[command(subcommand)]
    Replicas(replicas::Args),
    /// Have a running server take a snapshot, and wait for it
    Snapshot(snapshot::Args),
    /// Have a running server copy its data into an empty folder
    Backup(backup::Args),
    /// Verify a backup and copy it into an empty data folder
    Restore(restore::Args),
    /// Verify the data of a stopped server, or a backup
    Check(check::Args),
    /// Copy a running Tarantool into a running server, and follow its changes
    Import(import::Args),
    /// Print the records of a data folder, or of one of its files, as JSON lines
    Inspect(inspect::Args),
    /// Check this machine's kernel, limits and disk, and say how to fix what is wrong
    Doctor(doctor::Args),
    /// Make man pages, shell completions, a Grafana dashboard or alert rules
    #[command(subcommand)]
    Generate(generate::Args),
}

fn main() -> ExitCode {
    let mut words = std::env::args_os();
    let command = if words.next().is_some_and(|name| Path::new(&name).ends_with("tarantool")) {
        Command::Run(run::Args { words: words.collect() })
    } else {
        Command::parse()
    };
    roundhouse_server::log::start();
    // A core that went on beside a dead one could answer from half-changed state.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let result = match command {
        Command::Serve(args) => serve::run(*args),
        Command::Run(args) => run::run(args),
        Command::Tail(args) => tail::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Console(args) => console::run(args),
        Command::Log(args) => log::run(args),
        Command::Mount(args) => mount::run(args),
        Command::Fs(args) => fs::run(args),
        Command::Status(args) => status::run(args),
        Command::Promote(args) => promote::run(args),
        Command::Replicas(args) => replicas::run(args),
        Command::Snapshot(args) => snapshot::run(args),
        Command::Backup(args) => backup::run(args),
        Command::Restore(args) => restore::run(args),
        Command::Check(args) => check::run(args),
        Command::Import(args) => import::run(args),
        Command::Inspect(args) => inspect::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Generate(args) => generate::run(args),
    };
    match result {
        Err(error) if !is_closed_pipe(&error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Whoever read the output, such as `head`, has had enough. A socket's error has another type.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|error| error.downcast_ref::<std::io::Error>());
    outermost.is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
}
