//! `roundhouse inspect`

use std::io::{BufWriter, ErrorKind, Write, stdout};
use std::path::PathBuf;
use std::rc::Rc;

use roundhouse_io::{Fault, Io, executor};
use roundhouse_store::offline::{self, Passwords};

use crate::check::read_folder;
use crate::serve::DEFAULT_DATA;

#[derive(clap::Args)]
pub struct Args {
    /// One file of a data folder, or a folder, in place of --data
    path: Option<PathBuf>,
    /// The data folder of a stopped server, or a backup; it is only read
    #[arg(long, value_name = "DIR", env = "ROUNDHOUSE_DATA", default_value = DEFAULT_DATA)]
    data: PathBuf,
    /// Print users' password hashes too
    #[arg(long)]
    show_password_hashes: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let passwords = if args.show_password_hashes { Passwords::Shown } else { Passwords::Hidden };
    let (path, mut out) = (args.path.unwrap_or(args.data), BufWriter::new(stdout().lock()));
    let printed = if path.is_dir() {
        read_folder(&path, async |io| {
            Ok(offline::inspect_folder(io, &path, passwords, &mut out).await)
        })?
    } else {
        executor::run(None, async |ring| {
            offline::inspect_file(&(Rc::new(ring) as Io), &path, passwords, &mut out).await
        })?
    };
    match printed {
        Err(Fault::Io { cause, .. }) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
        printed => Ok(out.flush().map(|()| printed)??),
    }
}
