//! `roundhouse status`

use std::io::{Write, stdout};

use anyhow::Context;
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_perf::report::Unit;

use crate::connect::Target;
use crate::table::table;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let status = args.target.call("roundhouse.status", &tuple![])?;
    if args.json {
        return Ok(writeln!(stdout(), "{}", serde_json::to_string(&status)?)?);
    }
    let (lists, single): (Vec<_>, Vec<_>) = status
        .as_map()
        .context("the server's reply is not a map")?
        .iter()
        .partition(|(_, value)| value.is_array());
    let single = single.iter().map(|(name, value)| vec![heading(name), cell(name, value)]);
    let mut tables = vec![table(single.collect())];
    tables.extend(lists.iter().map(|(_, list)| rows(list)).filter(|rows| !rows.is_empty()));
    Ok(write!(stdout(), "{}", tables.join("\n"))?)
}

/// A table of maps that have the same keys.
pub fn rows(list: &Value) -> String {
    let rows: Vec<_> = list.as_array().into_iter().flatten().filter_map(Value::as_map).collect();
    let headings = rows.first().map(|first| first.iter().map(|(name, _)| heading(name)).collect());
    let cells = rows.iter().map(|row| row.iter().map(|(name, value)| cell(name, value)).collect());
    table(headings.into_iter().chain(cells).collect())
}

fn heading(name: &Value) -> String {
    name.as_str().unwrap_or_default().trim_end_matches("_us").replace('_', " ")
}

/// A value's name tells its unit.
fn cell(name: &Value, value: &Value) -> String {
    match (name.as_str().unwrap_or_default(), value.as_f64()) {
        (name, Some(bytes)) if name.ends_with("_bytes") || name.starts_with("memory_") => {
            Unit::Bytes.show(bytes)
        }
        (name, Some(micros)) if name.ends_with("_us") => Unit::Seconds.show(micros / 1e6),
        // Clients choose names, which must not steer the terminal.
        _ => value
            .as_str()
            .map_or_else(|| value.to_string(), String::from)
            .replace(char::is_control, "?"),
    }
}
