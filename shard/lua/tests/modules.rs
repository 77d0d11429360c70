//! Runs the files in `lua/`. `tests/clients/test_lua_modules.py` runs them under Tarantool too.

use std::io::{Read, Seek};
use std::path::Path;

use roundhouse_lua::state;

/// One after another, since they change the environment.
#[test]
fn every_lua_file_passes() {
    let pattern = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/lua/*.lua");
    let files = Vec::from_iter(glob::glob(pattern.to_str().unwrap()).unwrap().map(Result::unwrap));
    assert!(!files.is_empty());
    for file in files {
        let lua = state::new().unwrap();
        let capture =
            "report = {} function io.write(...) table.insert(report, table.concat({...})) end";
        lua.load(capture).exec().unwrap();
        if let Err(error) = lua.load(file.as_path()).exec() {
            let report: String = lua.load("table.concat(report)").eval().unwrap();
            panic!("{}: {error}\n{report}", file.display());
        }
    }
}

#[test]
fn log_writes_what_its_level_allows() {
    let mut file = tempfile::tempfile().unwrap();
    let subscriber =
        tracing_subscriber::fmt().without_time().with_writer(file.try_clone().unwrap());
    let program = "local log = require('log')
        log.warn('%d left', 1) log.debug('hidden') log.info({a = 1}) log.level(7) log.debug('100%')";
    tracing::subscriber::with_default(subscriber.finish(), || {
        state::new().unwrap().load(program).exec().unwrap();
    });
    let mut written = String::new();
    file.rewind().unwrap();
    file.read_to_string(&mut written).unwrap();
    assert_eq!(written, " WARN lua: 1 left\n INFO lua: {\"a\":1}\n INFO lua: 100%\n");
}
