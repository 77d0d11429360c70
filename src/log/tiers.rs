//! `roundhouse log move` and `roundhouse log attach`

use std::ffi::OsString;
use std::io::{Write, stdout};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Result, ensure};
use roundhouse_formats::config::Time;
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_perf::report::Unit;

use super::call;
use crate::connect::Target;

#[derive(clap::Args)]
pub struct Move {
    /// Names, in which `*` stands for anything [default: all]
    categories: Vec<OsString>,
    /// Move messages to this tier, whatever the policies say [default: what the policies have due]
    #[arg(long, value_parser = ["warm", "cold"])]
    to: Option<String>,
    /// Only segments whose newest message is this old
    #[arg(long, value_name = "AGE", requires = "to")]
    older_than: Option<Time>,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub struct Attach {
    /// The other server's folder in the bucket, if there are several
    #[arg(value_parser = |text: &str| u64::from_str_radix(text, 16))]
    writer: Option<u64>,
    /// Put this before each category's name
    #[arg(long, value_name = "TEXT")]
    prefix: Option<OsString>,
    /// The other server is gone for good, so this one may delete its objects
    #[arg(long)]
    take_over: bool,
    #[command(flatten)]
    target: Target,
}

pub fn start_move(Move { categories, to, older_than, target }: Move) -> Result<()> {
    let categories = Value::from_iter(categories.into_iter().map(OsString::into_vec));
    let age = older_than.map_or(0, |age| age.0.as_millis() as u64);
    let arguments = tuple![categories, to.map_or(Value::Nil, Value::from), age];
    let moved = call(&mut target.connect()?, "move", &arguments)?;
    let uploaded = Unit::Bytes.show(moved[1].as_f64().unwrap_or_default());
    Ok(writeln!(
        stdout(),
        "packed {} messages, uploaded {uploaded}, deleted {} messages",
        moved[0],
        moved[2]
    )?)
}

pub fn attach(Attach { writer, prefix, take_over, target }: Attach) -> Result<()> {
    let writer = writer.map_or(Value::Nil, Value::from);
    let arguments = tuple![writer, prefix.unwrap_or_default().into_vec(), take_over];
    let done = call(&mut target.connect()?, "attach", &arguments)?;
    writeln!(stdout(), "attached {} packs with {} messages", done[0], done[1])?;
    let problems =
        Vec::from_iter(done[2].as_array().into_iter().flatten().filter_map(Value::as_str));
    ensure!(problems.is_empty(), "{}", problems.join("; "));
    Ok(())
}
