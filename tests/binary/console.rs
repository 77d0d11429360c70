//! `roundhouse console`, and the console of `roundhouse run`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::support::server::{Server, roundhouse, scratch, wait_until};

const USERS: &str = "\u{feff}users = box.schema.space.create('users', {\r
    format = {{'id', 'unsigned'}, {'name', 'string'}},\r
})\r
\r
_ = users:create_index('id')
_ = users:insert{1, '名前'}
_ = users:insert{10, 'a\\27[2J\\n\\255'}";

fn console(data: &Path) -> Command {
    let mut command = roundhouse();
    command.args(["console", "--data"]).arg(data);
    command
}

/// Returns the output, or the errors of a run that failed.
fn run(data: &Path, options: &[&str], input: &str) -> Result<String, String> {
    fs::write(data.join("input"), input).unwrap();
    let input = File::open(data.join("input")).unwrap();
    let output = console(data).args(options).stdin(input).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn scripts_run_and_stop_at_an_error() {
    let folder = scratch();
    let (data, _server) = (folder.path(), Server::start(folder.path(), 2, &[]));
    let shown = |options: &[&str], input| run(data, options, input).unwrap();
    assert_eq!(shown(&[], USERS), "");
    assert_eq!(
        shown(&["-e", "users:select()"], ""),
        "id  name\n--  ----------------\n1   名前\n10  a\\u{1b}[2J\\n\\xff\n(2 rows)\n"
    );
    assert_eq!(shown(&["--json"], "users:get(1), nil, false"), "[[1,\"名前\"],null,false]\n");
    assert_eq!(shown(&["-o", "yaml"], "{a = 1}"), "---\n- a: 1\n...\n");
    assert_eq!(shown(&[], "\\SET Language SQL\nSELECT ';'\nAS a; -- it's\n"), "A\n-\n;\n(1 row)\n");
    assert_eq!(shown(&[], "\\set delimiter !\n1\n+ 2!\n\\quit\nerror()"), "3\n");

    assert_eq!(
        run(data, &[], "1\nerror('no', 0)\nusers:drop()"),
        Err("error: line 2: no\n".into())
    );
    assert!(run(data, &["-l", "sql", "-e", "SELECT * FROM absent"], "").is_err());
    assert!(run(data, &[], "if true then").unwrap_err().contains("<eof>"));
    assert!(run(data, &[], &"x".repeat(17 << 20)).unwrap_err().contains("16 MiB"));
    assert!(run(data, &[], "box.begin()\nusers:delete(1)").unwrap_err().contains("rolled back"));
    assert_eq!(shown(&[], "box.begin()\n_ = users:delete(10)\nbox.commit()\nusers:len()"), "1\n");
}

#[test]
fn a_terminal_gets_completion_and_a_private_history() {
    let folder = scratch();
    let _server = Server::start(folder.path(), 1, &[]);
    let mut local = roundhouse();
    local.arg("run");
    for mut command in [console(folder.path()), local] {
        let (home, pty) = (scratch(), nix::pty::openpty(None, None).unwrap());
        let end = || Stdio::from(pty.slave.try_clone().unwrap());
        command.env("HOME", home.path()).env("TERM", "xterm").current_dir(&home);
        let mut child = command.stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
        drop((command, pty.slave));
        let (mut terminal, mut screen) = (File::from(pty.master), Vec::new());
        let mut step = |awaited: &str, keys: &str| {
            for awaited in [awaited, "> "] {
                while !screen.ends_with(awaited.as_bytes()) {
                    let mut byte = [0];
                    terminal.read_exact(&mut byte).unwrap();
                    screen.extend(byte);
                }
            }
            terminal.write_all(keys.as_bytes()).unwrap();
        };
        step("", "string.rev\t'ab'\r");
        step("\n", ")\r");
        step("ba", "#'password' * 111\r");
        step("888", "\x04");
        wait_until("the console ends", || child.try_wait().unwrap().is_some());
        assert!(child.wait().unwrap().success());
        let history = home.path().join(".roundhouse_history");
        assert_eq!(history.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_eq!(fs::read_to_string(history).unwrap(), "#V2\nstring.reverse('ab'\\n)\n");
    }
}
