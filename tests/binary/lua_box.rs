//! Runs the files in `tests/lua_box/`. `test_lua_modules.py` runs them under Tarantool too.

use crate::support::server::{core_list, roundhouse, scratch};

fn passes(name: &str) {
    let file = format!("{}/tests/lua_box/{name}.lua", env!("CARGO_MANIFEST_DIR"));
    for shards in [1, 4] {
        let (folder, mut command) = (scratch(), roundhouse());
        command.current_dir(folder.path()).env("ROUNDHOUSE_CORES", core_list(shards));
        let output = command.args(["run", &file]).output().unwrap();
        let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && report.contains("\nok - "), "{shards} shards: {report}");
    }
}

#[test]
fn data() {
    passes("data");
}

#[test]
fn schema() {
    passes("schema");
}

#[test]
fn users() {
    passes("users");
}

#[test]
fn transactions() {
    passes("transactions");
}

#[test]
fn beyond_the_oracle() {
    passes("beyond_the_oracle");
}
