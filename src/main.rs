//! The `roundhouse` command line. Each subcommand has a file, which only wires other crates.

mod bench;
mod serve;

use std::process::ExitCode;

use clap::Parser;

/// It keeps its memory in huge pages, which spares a lookup most of its TLB misses.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Run the server
    Serve(serve::Args),
    /// Measure a server, alone or against a peer
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let command = Command::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    // A core that went on beside a dead one could answer from half-changed state.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let result = match command {
        Command::Serve(args) => serve::run(args),
        Command::Bench(args) => bench::run(args),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
