//! A new Lua state, and its built-in modules.

use std::ffi::{CStr, CString, c_int};

use mlua::{Lua, ffi};

use crate::{Stack, boxes, cdata, console, error, modules, net, tuple};

#[derive(Clone, Copy)]
pub struct Module {
    /// What `require` takes.
    pub name: &'static CStr,
    /// Lua that returns the module. Its `...` is the table that `exports` filled.
    pub source: &'static str,
    /// Sets fields of the table on top.
    pub exports: fn(Stack),
}

impl Module {
    pub const fn in_lua(name: &'static CStr, source: &'static str) -> Self {
        Self { name, source, exports: |_| {} }
    }
}

const CORE: &[Module] = &[
    Module {
        name: c"internal.types",
        source: include_str!("types.lua"),
        exports: |stack| stack.set_natives(&[(c"learn_ids", cdata::learn_ids)]),
    },
    Module::in_lua(c"internal.search", include_str!("search.lua")),
    Module::in_lua(c"internal.start", include_str!("start.lua")),
    error::MODULE,
    tuple::MODULE,
];

/// A state with LuaJIT's libraries, the built-in modules, and `box.NULL`, `box.error` and
/// `box.tuple`.
pub fn new() -> mlua::Result<Lua> {
    // SAFETY: programs get `ffi` and `debug`, as in Tarantool, and so are trusted like the server.
    let lua = unsafe { Lua::unsafe_new() };
    for module in CORE
        .iter()
        .chain(modules::ALL)
        .chain(boxes::ALL)
        .chain(net::MODULES)
        .chain(console::MODULES)
    {
        register(&lua, module)?;
    }
    lua.load("require('internal.start')").exec()?;
    Ok(lua)
}

/// Makes a module load when it is first required.
pub fn register(lua: &Lua, module: &'static Module) -> mlua::Result<()> {
    // SAFETY: `exec_raw` protects the call, and the module outlives the state.
    unsafe {
        lua.exec_raw((), |state| {
            let stack = Stack::new(state);
            stack.push_registered(c"_PRELOAD");
            ffi::lua_pushlightuserdata(state, std::ptr::from_ref(module).cast_mut().cast());
            ffi::lua_pushcclosure(state, load, 1);
            stack.set_field(-2, module.name);
            stack.pop(1);
        })
    }
}

unsafe extern "C-unwind" fn load(state: *mut ffi::lua_State) -> c_int {
    // SAFETY: Lua calls this closure, which `register` gave a module as its upvalue.
    let (stack, module) = unsafe {
        (Stack::new(state), *ffi::lua_touserdata(state, ffi::lua_upvalueindex(1)).cast::<Module>())
    };
    let chunk_name = CString::new([b"@builtin/", module.name.to_bytes(), b".lua"].concat());
    if !stack.load(module.source.as_bytes(), &chunk_name.expect("a C string holds no zero")) {
        stack.raise();
    }
    stack.push_table(0, 0);
    (module.exports)(stack);
    stack.call(1, 1);
    1
}
