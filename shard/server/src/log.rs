//! Where the log goes: standard error, until a program names a file.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use tracing::{Level, Metadata};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

/// Levels as Tarantool numbers them.
const ERROR: u8 = 2;
const WARN: u8 = 4;
const INFO: u8 = 5;

static FILE: OnceLock<File> = OnceLock::new();
static LEVEL: AtomicU8 = AtomicU8::new(INFO);
static IS_HUSHED: AtomicBool = AtomicBool::new(false);
static IS_JSON: AtomicBool = AtomicBool::new(false);

pub fn start() {
    let output = || match FILE.get() {
        Some(file) => Box::new(file) as Box<dyn Write>,
        None => Box::new(io::stderr()),
    };
    // The format is known only once the configuration is read, so each has a layer.
    let only_if =
        |is_json| move |line: &Metadata<'_>| IS_JSON.load(Relaxed) == is_json && is_wanted(line);
    let layer = |is_json| {
        fmt::layer()
            .with_writer(output.with_filter(only_if(is_json)))
            .with_target(false)
            .log_internal_errors(false)
    };
    let json = layer(true).json().flatten_event(true).with_span_list(false).with_thread_names(true);
    tracing_subscriber::registry().with(layer(false).and_then(json)).with(LevelFilter::INFO).init();
}

/// From now on each line is a JSON object.
pub fn use_json() {
    IS_JSON.store(true, Relaxed);
}

fn is_wanted(line: &Metadata<'_>) -> bool {
    let level = match *line.level() {
        // Lua's `log` keeps a level of its own.
        _ if line.target() == "lua" => return true,
        Level::ERROR => ERROR,
        Level::WARN => WARN,
        _ if IS_HUSHED.load(Relaxed) && FILE.get().is_none() => return false,
        _ => INFO,
    };
    level <= LEVEL.load(Relaxed)
}

/// Keeps the server's routine lines off standard error.
pub(crate) fn hush() {
    IS_HUSHED.store(true, Relaxed);
}

pub(crate) fn set_level(level: u8) {
    LEVEL.store(level, Relaxed);
}

pub(crate) fn append_to(path: &Path) -> io::Result<()> {
    let file = File::options().create(true).append(true).open(path)?;
    FILE.set(file).map_err(|_| io::Error::other("the log has a file already"))
}

/// Reports why the process is ending, on standard error and in the log's file.
pub(crate) fn last_words(error: &dyn std::fmt::Display) -> io::StderrLock<'static> {
    let mut stderr = io::stderr().lock();
    if IS_JSON.load(Relaxed) {
        tracing::error!("{error}");
        if FILE.get().is_none() {
            return stderr;
        }
    }
    let _ = writeln!(stderr, "error: {error}");
    let _ = FILE
        .get()
        .filter(|_| !IS_JSON.load(Relaxed))
        .map(|mut file| writeln!(file, "error: {error}"));
    stderr
}
