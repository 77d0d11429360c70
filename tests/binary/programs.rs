//! `roundhouse run`, and the binary under the name `tarantool`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::server::{roundhouse, scratch};

/// The exit code, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn run(folder: &Path, script: &str) -> (i32, String, String) {
    fs::write(folder.join("app.lua"), script).unwrap();
    outcome(roundhouse().current_dir(folder).args(["run", "app.lua", "one", "--two"]))
}

#[test]
fn every_program_passes() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for file in fs::read_dir(root.join("tests/programs")).unwrap() {
        let (folder, mut command) = (scratch(), roundhouse());
        command.env("LUA_PATH", root.join("shard/lua/tests/lua/?/init.lua")).current_dir(&folder);
        let (code, out, errors) = outcome(command.arg("run").arg(file.unwrap().path()));
        assert!(code == 0 && out.contains("\nok - "), "{out}{errors}");
    }
}

#[test]
fn a_script_ends_with_its_last_fiber_and_leaves_nothing() {
    let folder = scratch();
    let script = "#!/usr/bin/env tarantool
        local fiber = require('fiber')
        fiber.create(function() fiber.sleep(0.01) print('late') end)
        print(arg[0], ...)";
    assert_eq!(run(folder.path(), script), (0, "app.lua\tone\t--two\nlate\n".into(), "".into()));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn an_error_or_an_exit_keeps_what_was_written() {
    let folder = scratch();
    let script = "box.cfg({wal_mode = 'none'})
        box.schema.space.create('s'):create_index('p')
        box.ctl.on_shutdown(function() box.space.s:insert({2}) end)
        box.space.s:insert({1})
        error('enough')";
    assert_eq!(run(folder.path(), script), (1, "".into(), "error: app.lua:5: enough\n".into()));
    let script = "box.cfg() print(box.space.s:len()) os.exit(7)";
    assert_eq!(run(folder.path(), script), (7, "2\n".into(), "".into()));
}

#[test]
fn an_unsupported_option_is_refused_by_name_without_its_value() {
    let (code, _, errors) =
        run(scratch().path(), "box.cfg({replication = 'me:secret@127.0.0.1:1'})");
    assert_eq!((code, &*errors), (1, "error: The box.cfg option 'replication' is not supported\n"));
}

#[test]
fn a_link_named_tarantool_takes_its_options() {
    let folder = scratch();
    let (link, input) = (folder.path().join("tarantool"), folder.path().join("input"));
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_roundhouse"), &link).unwrap();
    assert!(outcome(Command::new(&link).arg("-V")).1.starts_with("Tarantool 2.11.0\n"));
    fs::write(&input, "print(text)").unwrap();
    let mut command = Command::new(&link);
    command.args(["-l", "json", "-e", "text = json.encode({1})"]);
    assert_eq!(outcome(command.stdin(fs::File::open(input).unwrap())).1, "[1]\n");
}
