//! Sends the same writes to system spaces to Tarantool and to the schema. Needs `tarantool`.

mod store;

use std::process::Command;

use roundhouse_formats::msgpack::{Value, encode};
use roundhouse_formats::{Code, Error, tuple};
use roundhouse_spaces::schema::ids::*;
use store::{Store, Write, random_writes};

const SCRIPT: &str = "
    box.cfg{feedback_enabled = false, wal_mode = 'none', log = 'log'}
    io.stdout:setvbuf('line')
    for _, write in ipairs((require('msgpack').decode(io.open('writes'):read('*a')))) do
        local space = box.space[write[2]]
        local method = write[3] and space.delete or space.replace
        local ok, refusal = pcall(box.session.su, write[1], method, space, write[4])
        print(ok and 0 or refusal.code)
    end
    os.exit(0)";

/// Tarantool 2.6 crashes when it denies a grant on all of a kind, or on what does not exist.
fn crashes_tarantool(store: &Store, write: &Write) -> bool {
    let type_at = if write.deletes { 1 } else { 2 };
    let source = match write.row[type_at].as_str() {
        Some("space") => SPACE,
        Some("sequence") => SEQUENCE,
        Some("function") => FUNC,
        Some("role") => USER,
        _ => return false,
    };
    let id = write.row[type_at + 1].clone();
    let is_missing = !store.rows.contains_key(&(source, encode(&tuple![id])));
    let is_denied = |error: Error| error.code() == Code::ACCESS_DENIED;
    write.space == PRIV && is_missing && store.clone().write(write).is_err_and(is_denied)
}

#[test]
fn error_codes_agree_with_tarantool() {
    let mut differences = Vec::new();
    for seed in 0..40 {
        let (mut store, folder) = (Store::new(), tempfile::tempdir().unwrap());
        let (mut writes, mut refusals) = (Vec::new(), Vec::new());
        for write in random_writes(seed, 1000) {
            if !crashes_tarantool(&store, &write) {
                refusals.push(store.write(&write).err());
                writes.push(write);
            }
        }
        let packed: Value =
            writes.iter().map(|it| tuple![it.user, it.space, it.deletes, it.row.clone()]).collect();
        std::fs::write(folder.path().join("writes"), encode(&packed)).unwrap();
        let peer = Command::new("tarantool").args(["-e", SCRIPT]).current_dir(&folder).output();
        let peer = peer.expect("tarantool is installed");
        let codes = String::from_utf8(peer.stdout).unwrap();

        let mut outcomes = writes.iter().zip(refusals).zip(codes.lines().chain(["no answer"]));
        differences.extend(outcomes.find_map(|((write, ours), theirs)| {
            let code = ours.as_ref().map_or(0, |error| error.code().0);
            let (user, space, row) = (write.user, write.space, write.row.to_string());
            (code.to_string() != theirs).then(|| {
                format!("seed {seed}, user {user}, space {space}, {row:.300}: {theirs}, {ours:?}")
            })
        }));
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
