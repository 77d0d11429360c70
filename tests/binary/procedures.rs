//! CALL and EVAL, sessions, watchers, and the limits on Lua.

use roundhouse_formats::iproto::request::{self, NamedRequest};
use roundhouse_formats::iproto::{key, kind};
use roundhouse_formats::msgpack::{Pack, Value};
use roundhouse_formats::{Code, tuple};
use roundhouse_io::client::{Client, ClientError};
use tempfile::TempDir;

use crate::support::server::{Server, scratch, wait_until};

fn serve(app: &str) -> (Server, TempDir) {
    let folder = scratch();
    let file = folder.path().join("app.lua");
    // The flag beats this address, which could not be bound.
    let start = "box.cfg({listen = 'unix/:/nowhere/socket'})
        box.schema.space.create('s'):create_index('p')";
    std::fs::write(&file, format!("{start} {app}")).unwrap();
    (Server::start(&folder.path().join("data"), 2, &[file.to_str().unwrap()]), folder)
}

#[track_caller]
fn eval(client: &mut Client, lua: &str) -> Value {
    client.eval(lua, &tuple![]).unwrap().into()
}

#[track_caller]
fn code(result: Result<Vec<Value>, ClientError>) -> Code {
    match result {
        Err(ClientError::Refused(error)) => error.code(),
        other => panic!("no refusal: {other:?}"),
    }
}

fn named(request_kind: u64, name_key: u64, name: &str) -> Vec<u8> {
    let (mut frame, call) =
        (Vec::new(), NamedRequest { name: name.as_bytes(), arguments: &[0x90] });
    request::encode(request_kind, 1, &mut frame, |out| call.encode_body(name_key, out));
    frame
}

#[test]
fn calls_find_their_function_and_check_rights() {
    let (server, _folder) = serve(
        "app = {inner = {base = 10}}
        function app.inner:add(n) return self.base + n, 'more' end
        function rows() return {{1}, {2}} end
        function put() return box.space.s:replace({1}), box.session.user() end
        function unfinished() box.begin() box.space.s:replace({2}) end
        box.schema.func.create('put', {setuid = true})
        box.schema.func.create('stored', {body = 'function(n) return n * 2, os == nil end', is_sandboxed = true})
        box.schema.user.grant('guest', 'execute', 'function', 'put')",
    );
    let (mut admin, mut guest, none) = (server.admin(), server.guest(), tuple![]);
    assert_eq!(Value::from(admin.call("app.inner:add", &tuple![1]).unwrap()), tuple![11, "more"]);
    assert_eq!(Value::from(admin.call("stored", &tuple![4]).unwrap()), tuple![8, true]);
    assert_eq!(
        admin.exchange(&named(kind::CALL_16, key::FUNCTION, "rows")).unwrap(),
        [tuple![1], tuple![2]]
    );
    assert_eq!(code(admin.call("app.outer.add", &none)), Code::NO_SUCH_PROC);
    assert_eq!(code(admin.call("unfinished", &none)), Code::FUNCTION_TX_ACTIVE);
    assert_eq!(code(admin.eval("return +", &none)), Code::PROC_LUA);
    assert_eq!(code(admin.eval("box.error({code = 777, reason = 'mine'})", &none)), Code(777));
    assert_eq!(eval(&mut admin, "return box.error.last() == nil"), tuple![true]);
    assert_eq!(Value::from(guest.call("put", &none).unwrap()), tuple![tuple![1], "guest"]);
    assert_eq!(code(guest.call("rows", &none)), Code::ACCESS_DENIED);
    assert_eq!(code(guest.eval("return 1", &none)), Code::ACCESS_DENIED);
    assert_eq!(admin.select(512, 0, &none).unwrap(), [tuple![1]]);
}

#[test]
fn sessions_have_triggers_storage_and_pushes() {
    let (server, _folder) = serve(
        "seen, session = {}, box.session
        session.on_connect(function() assert(not closed) session.storage.peer = session.peer() end)
        session.on_auth(function(name, ok) table.insert(seen, name .. ' ' .. tostring(ok)) end)
        session.on_disconnect(function() table.insert(seen, 'left ' .. session.user()) end)",
    );
    let (mut admin, mut other) = (server.admin(), server.guest());
    assert!(other.login("admin", "wrong").is_err());
    drop(other);
    let expected = tuple![tuple!["admin true", "admin false", "left guest"]];
    wait_until("the session has ended", || eval(&mut admin, "return seen") == expected);
    let about = "return session.storage.peer:match('.*:'), session.type()";
    assert_eq!(eval(&mut admin, about), tuple!["127.0.0.1:", "binary"]);

    admin.send(&named(kind::EVAL, key::EXPRESSION, "session.push(5) closed = true")).unwrap();
    let pushed = admin.receive().unwrap();
    assert_eq!(
        (pushed.header.kind, pushed.header.sync, pushed.data),
        (kind::PUSH, 1, &[0x91, 5][..])
    );
    assert_eq!(admin.receive().unwrap().header.kind, 0);
    let mut refused = server.guest();
    assert_eq!(refused.receive().unwrap().error().unwrap().code(), Code::PROC_LUA);
    assert!(refused.receive().is_err());

    eval(&mut admin, "session.su('guest')");
    assert_eq!(code(admin.select(512, 0, &tuple![])), Code::ACCESS_DENIED);
}

#[test]
fn a_watcher_hears_once_per_acknowledgement() {
    let (server, _folder) = serve("box.watch('key', function(_, value) heard = value end)");
    let (mut admin, mut watcher, mut watch) = (server.admin(), server.admin(), Vec::new());
    request::encode(kind::WATCH, 0, &mut watch, |out| {
        out.pack_map(1).pack_uint(key::EVENT_KEY).pack_str("key");
    });
    for _ in 0..2 {
        watcher.send(&watch).unwrap();
        assert_eq!(watcher.receive().unwrap().header.kind, kind::EVENT);
        eval(&mut admin, "box.broadcast('key', 1) box.broadcast('key', 2)");
        assert_eq!(
            eval(&mut watcher, "return 'no event came first'"),
            tuple!["no event came first"]
        );
    }
    wait_until("Lua has heard", || eval(&mut admin, "return heard") == tuple![2]);
}

#[test]
fn a_procedure_past_a_limit_is_stopped_and_rolled_back() {
    let (server, _folder) =
        serve("box.cfg({lua_time_limit = 0.1}) function spin() while true do end end");
    let mut admin = server.admin();
    let stopped = |admin: &mut Client, body: &str| {
        code(admin.eval(&format!("box.begin() box.space.s:insert({{1}}) {body}"), &tuple![]))
    };
    for body in [
        "spin()",
        "return pcall(spin)",
        "while true do xpcall(spin, spin) end",
        "while true do coroutine.resume(coroutine.create(spin)) end",
    ] {
        assert_eq!(stopped(&mut admin, body), Code::TIMEOUT, "{body}");
    }
    let background = "local f = require('fiber').new(spin) f:set_joinable(true) return (f:join())";
    assert_eq!(eval(&mut admin, background), tuple![false]);

    eval(&mut admin, "box.cfg({lua_time_limit = 0, lua_memory = 2 ^ 24})");
    for body in [
        "local all = {} while true do pcall(function() all = {all} end) end",
        "local text = 'x' while true do text = text .. text end",
        "hoard = {} while true do hoard = {hoard} end",
    ] {
        assert_eq!(stopped(&mut admin, body), Code::MEMORY_ISSUE, "{body}");
    }
    let garbage =
        "hoard = nil for n = 1, 1e5 do kept = ('x'):rep(1000) .. n end return box.space.s:len()";
    assert_eq!(eval(&mut admin, garbage), tuple![0]);
}
