mod bench;

use clap::Parser;

#[derive(Parser)]
#[command(version, about)]
enum Command {
    /// Measure a server, alone or against a peer
    Bench(bench::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Bench(args) => bench::run(args),
    }
}
