//! What Rust sees of the Lua state.

#![allow(unsafe_code)]

use std::time::Duration;

use roundhouse_formats::definition::{FieldDef, FieldType};
use roundhouse_formats::{Code, Error, error_stack, msgpack};
use roundhouse_lua::mlua::{self, Lua, ffi};
use roundhouse_lua::{Native, Stack, error, state, tuple};

/// Runs `source` with `native` as the global `native`.
fn run(native: Native, source: &str) {
    let lua = state::new().unwrap();
    // SAFETY: the call is protected, and pushes one value.
    let function: mlua::Function =
        unsafe { lua.exec_raw((), |state| Stack::new(state).push_native(native)) }.unwrap();
    lua.globals().set("native", function).unwrap();
    lua.load(source).exec().unwrap_or_else(|error| panic!("{error}"));
}

fn push_row(stack: Stack) -> roundhouse_lua::Outcome {
    let field = |name: &str| FieldDef::new(name, FieldType::Any, true);
    tuple::set_format(stack, 512, &["id", "name", "update", "tags"].map(field));
    let tags = roundhouse_formats::tuple!["a", "b"];
    tuple::push(stack, &msgpack::encode(&roundhouse_formats::tuple![7, "Ann", false, tags]), 512);
    Ok(1)
}

#[test]
fn a_hook_set_by_another_thread_stops_a_compiled_loop() {
    unsafe extern "C-unwind" fn stop(state: *mut ffi::lua_State, _: *mut ffi::lua_Debug) {
        // SAFETY: a hook may raise.
        let stack = unsafe {
            ffi::lua_sethook(state, None, 0, 0);
            Stack::new(state)
        };
        stack.push_bytes("stopped");
        stack.raise();
    }
    let lua: Lua = state::new().unwrap();
    let spin = "function spin(count) local n = 0 while n < count do n = n + 1 end end";
    lua.load(format!("{spin} spin(1000) assert(require('jit.util').traceinfo(1))")).exec().unwrap();
    let state = lua.state() as usize;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(100));
            // SAFETY: LuaJIT lets another thread set a hook, and the state outlives this one.
            unsafe { ffi::lua_sethook(state as *mut _, Some(stop), ffi::LUA_MASKCOUNT, 1) };
        });
        // Tens of seconds, so that a build without the flag fails instead of hanging.
        let error = lua.load("spin(3e10) finished = true").exec().unwrap_err();
        assert!(error.to_string().contains("stopped"), "{error}");
    });
}

#[test]
fn a_format_names_fields() {
    run(
        push_row,
        "local row = native()
        assert(row.id == 7 and row.name == 'Ann' and row['tags[2]'] == 'b' and row.other == nil)
        assert(row.update == false, 'a field hides a method')
        assert(box.tuple.update(row, {{'+', 'id', 1}}).id == 8)
        assert(row:tomap().name == 'Ann' and row:tomap()[1] == 7)
        assert(row:tomap({names_only = true})[1] == nil)
        assert(row == native() and row ~= nil and row ~= box.NULL and row ~= box.tuple.new(7))",
    );
}

#[test]
fn making_and_reading_a_tuple_is_compiled() {
    run(
        push_row,
        "local row, from_bytes = native(), require('internal.tuple').from_bytes
        local bytes, size, sum, loops = row.__bytes, row.__size, 0, 0
        jit.flush()
        for _ = 1, 10000 do
            local copy = from_bytes(bytes, size, 512)
            if copy ~= nil then sum = sum + copy[1] + #copy.name + #copy end
        end
        -- A trace closes on itself only if nothing in the loop leaves compiled code.
        for number = 1, 100 do
            local trace = require('jit.util').traceinfo(number)
            if trace and trace.linktype == 'loop' then loops = loops + 1 end
        end
        assert(sum == 140000 and loops > 0)",
    );
}

#[test]
fn an_error_keeps_its_type_and_causes_through_rust_and_the_wire() {
    run(
        |stack| {
            let (error, mut wire) = (error::to_error(stack, 1), Vec::new());
            error_stack::pack(&error, &mut wire);
            assert_eq!(error_stack::decode(&wire).as_ref(), Ok(&error));
            Err(error.into())
        },
        "local sent = box.error.new({type = 'Mine', reason = 'outer', code = 7})
        sent:set_prev(box.error.new(box.error.PROC_LUA, 'inner'))
        local _, got = pcall(native, sent)
        assert(got.type == 'Mine' and got.base_type == 'CustomError' and got.code == 7)
        assert(got.prev.message == 'inner' and got.prev.type == 'ClientError' and not got.prev.prev)
        assert(got.trace[1].line == 1 and box.error.last() == got)
        _, got = pcall(native, 'plain')
        assert(got.code == 32 and got.message == 'plain' and got.type == 'LuajitError')",
    );
    assert_eq!(size_of::<Error>(), size_of::<usize>());
    run(
        |_| Err(Code::UNKNOWN_AUTH_METHOD.because("").into()),
        "assert(select(2, pcall(native)).code == box.error.UNKNOWN_AUTH_METHOD)",
    );
}
