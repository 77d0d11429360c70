//! `roundhouse run`, which is also what the binary does when it is called `tarantool`.

use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;

use anyhow::{Context, bail};
use roundhouse_formats::config::Config;

use crate::program::Program;

const USAGE: &str = "\
Usage: roundhouse run [OPTIONS] [SCRIPT [ARGUMENTS]]

  -e CODE        Run this Lua first
  -l NAME        Require this module into a global of its name
  -i             Enter the console after the script
  -V, --version  Print the version of Tarantool that is followed
  -              Read the script from standard input
";

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// As for `tarantool`: options, which run in their order, then a script and its arguments
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    pub words: Vec<OsString>,
}

pub fn run(Args { words }: Args) -> anyhow::Result<()> {
    let mut config = Config::default();
    let mut program = Program::new(&config)?;
    let (mut rest, mut is_interactive, mut has_code) = (words.iter(), false, false);
    let script = loop {
        let Some(word) = rest.next() else { break None };
        match word.to_str().unwrap_or_default() {
            "--" => break rest.next(),
            "-i" => is_interactive = true,
            "-h" | "--help" => return print(USAGE),
            "-V" | "-v" | "--version" => {
                return print(concat!(
                    "Tarantool 2.11.0\nRoundhouse ",
                    env!("CARGO_PKG_VERSION"),
                    "\n"
                ));
            }
            option if option.starts_with("-e") || option.starts_with("-l") => {
                let (flag, attached) = option.split_at(2);
                let value = Some(OsStr::new(attached)).filter(|attached| !attached.is_empty());
                let value = value.or_else(|| rest.next().map(OsString::as_os_str));
                let value = value.with_context(|| format!("{flag} needs a value"))?;
                has_code |= flag == "-e";
                program.add_step(if flag == "-e" { "eval" } else { "require" }, value);
            }
            option if option.starts_with('-') && option != "-" => {
                bail!("there is no option {option}; try --help")
            }
            _ => break Some(word),
        }
    };
    match script {
        Some(script) if script != "-" => program.add_step("file", script),
        None if is_interactive || std::io::stdin().is_terminal() => is_interactive |= !has_code,
        _ => program.add_step("stdin", ""),
    }
    if is_interactive {
        program.add_step("console", "");
    }
    if let Some(script) = script {
        program.set_arguments(script, rest.as_slice());
    }
    program.set_default("memtx_dir", ".");
    let cores = std::env::var("ROUNDHOUSE_CORES").ok().map(|list| list.parse()).transpose();
    config.cores = cores.map_err(anyhow::Error::msg).context("ROUNDHOUSE_CORES")?;
    roundhouse_server::serve(program.into_options(config)?)
}

fn print(text: &str) -> anyhow::Result<()> {
    Ok(std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes())?)
}
