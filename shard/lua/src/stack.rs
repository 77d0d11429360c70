//! The stack of one Lua thread, and Rust functions that Lua calls with no `mlua` frame between.

use std::borrow::Cow;
use std::ffi::{CStr, c_int};

use mlua::ffi::{self, lua_State};
use roundhouse_formats::Error;
use roundhouse_formats::msgpack::Malformed;

/// What a [`Native`] raises.
#[derive(Debug)]
pub enum Failure {
    /// Raised as a `box.error` object.
    Object(Error),
    /// Raised as a string.
    Text(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Object(error)
    }
}

impl From<Malformed> for Failure {
    fn from(cause: Malformed) -> Self {
        Self::Object(cause.into())
    }
}

impl From<String> for Failure {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Failure {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Object(error) => error,
            Failure::Text(text) => roundhouse_formats::Code::PROC_LUA.because(text),
        }
    }
}

pub type Outcome<T = c_int> = Result<T, Failure>;

/// Finds its arguments from index 1, and returns how many results it pushed.
pub type Native = fn(Stack) -> Outcome;

#[derive(Clone, Copy)]
pub struct Stack(*mut lua_State);

/// Defines methods that are one call of the C API each.
macro_rules! forward {
    ($($(#[$doc:meta])* fn $name:ident($($arg:ident: $kind:ty),*) $(-> $out:ty)? = |$state:ident| $call:expr;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(self, $($arg: $kind),*) $(-> $out)? {
            let $state = self.0;
            // SAFETY: whoever made this `Stack` promised to keep the C API's rules.
            unsafe { $call }
        }
    )*};
}

impl Stack {
    /// # Safety
    /// `state` must outlive every copy of the result, whose users must keep the rules of Lua's C
    /// API: valid indexes, a table where one is needed, a protected call around whatever may raise,
    /// and borrowed bytes used only while Lua still refers to their owner.
    pub unsafe fn new(state: *mut lua_State) -> Self {
        Self(state)
    }

    pub fn raw(self) -> *mut lua_State {
        self.0
    }

    forward! {
        fn top() -> c_int = |l| ffi::lua_gettop(l);
        fn set_top(top: c_int) = |l| ffi::lua_settop(l, top);
        fn pop(count: c_int) = |l| ffi::lua_pop(l, count);
        /// One of `ffi::LUA_T*`.
        fn kind(at: c_int) -> c_int = |l| ffi::lua_type(l, at);
        fn is_nil(at: c_int) -> bool = |l| ffi::lua_type(l, at) <= ffi::LUA_TNIL;
        fn is_true(at: c_int) -> bool = |l| ffi::lua_toboolean(l, at) != 0;
        fn address(at: c_int) -> usize = |l| ffi::lua_topointer(l, at) as usize;
        fn len(at: c_int) -> usize = |l| ffi::lua_objlen(l, at);
        fn type_name(at: c_int) -> Cow<'static, str> =
            |l| CStr::from_ptr(ffi::luaL_typename(l, at)).to_string_lossy();
        fn number(at: c_int) -> Option<f64> =
            |l| (ffi::lua_type(l, at) == ffi::LUA_TNUMBER).then(|| ffi::lua_tonumber(l, at));
        fn push_nil() = |l| ffi::lua_pushnil(l);
        fn push_bool(value: bool) = |l| ffi::lua_pushboolean(l, value.into());
        fn push_number(value: f64) = |l| ffi::lua_pushnumber(l, value);
        fn push_copy(at: c_int) = |l| ffi::lua_pushvalue(l, at);
        fn push_table(items: usize, pairs: usize) =
            |l| ffi::lua_createtable(l, items as c_int, pairs as c_int);
        /// Pops the top value into `at`.
        fn replace(at: c_int) = |l| ffi::lua_replace(l, at);
        /// Moves the top value to `at`, shifting the others up.
        fn insert(at: c_int) = |l| ffi::lua_insert(l, at);
        /// Pushes the field and returns its kind.
        fn get_field(table: c_int, name: &CStr) -> c_int =
            |l| ffi::lua_getfield(l, table, name.as_ptr());
        fn set_field(table: c_int, name: &CStr) = |l| ffi::lua_setfield(l, table, name.as_ptr());
        fn get_item(table: c_int, item: c_int) = |l| ffi::lua_rawgeti_(l, table, item);
        fn set_item(table: c_int, item: c_int) = |l| ffi::lua_rawseti_(l, table, item);
        /// Replaces the key on top with its value.
        fn raw_get(table: c_int) = |l| ffi::lua_rawget_(l, table);
        /// Pops a value and the key under it.
        fn raw_set(table: c_int) = |l| ffi::lua_rawset(l, table);
        fn next(table: c_int) -> bool = |l| ffi::lua_next(l, table) != 0;
        fn set_metatable(at: c_int) = |l| _ = ffi::lua_setmetatable(l, at);
        /// Pushes a field of the value's metatable, if it has one.
        fn get_metafield(at: c_int, name: &CStr) -> bool =
            |l| ffi::luaL_getmetafield_(l, at, name.as_ptr()) != 0;
        fn push_registered(name: &CStr) =
            |l| _ = ffi::lua_getfield(l, ffi::LUA_REGISTRYINDEX, name.as_ptr());
        fn push_thread() = |l| _ = ffi::lua_pushthread(l);
        fn call(arguments: c_int, results: c_int) = |l| ffi::lua_call(l, arguments, results);
        /// On `false` the error is on top.
        fn try_call(arguments: c_int, results: c_int) -> bool =
            |l| ffi::lua_pcall(l, arguments, results, 0) == ffi::LUA_OK;
        /// Raises the value on top.
        fn raise() -> ! = |l| ffi::lua_error(l);
        /// Makes room for more values. A [`Native`] starts with room for 20.
        fn reserve(slots: usize) -> Outcome<()> = |l| {
            let fits = c_int::try_from(slots).is_ok_and(|slots| ffi::lua_checkstack(l, slots) != 0);
            if fits { Ok(()) } else { Err("too many values for the Lua stack".into()) }
        };
        /// Pushes a chunk as a function, or the reason why not.
        fn load(source: &[u8], name: &CStr) -> bool = |l| {
            let text = source.as_ptr().cast();
            ffi::luaL_loadbuffer(l, text, source.len(), name.as_ptr()) == ffi::LUA_OK
        };
        /// Sets a field of the table on top to an address, for `ffi.cast`.
        fn set_pointer(name: &CStr, pointer: *const ()) = |l| {
            ffi::lua_pushlightuserdata(l, pointer.cast_mut().cast());
            ffi::lua_setfield(l, -2, name.as_ptr())
        };
        fn push_native(function: Native) = |l| {
            ffi::lua_pushlightuserdata(l, function as *mut _);
            ffi::lua_pushcclosure(l, call_native, 1)
        };
    }

    /// An index that stays right when more is pushed.
    #[inline]
    pub fn absolute(self, at: c_int) -> c_int {
        if at < 0 { self.top() + 1 + at } else { at }
    }

    #[inline]
    pub fn push_bytes(self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        // SAFETY: Lua copies the bytes.
        unsafe { ffi::lua_pushlstring_(self.0, bytes.as_ptr().cast(), bytes.len()) }
    }

    /// The bytes of a string, which last as long as Lua refers to it.
    #[inline]
    pub fn bytes<'a>(self, at: c_int) -> Option<&'a [u8]> {
        let mut len = 0;
        // SAFETY: the value is a string, so it is not converted, and `len` is its length.
        (self.kind(at) == ffi::LUA_TSTRING).then(|| unsafe {
            let start = ffi::lua_tolstring(self.0, at, &mut len);
            std::slice::from_raw_parts(start.cast(), len)
        })
    }

    pub fn text(self, at: c_int) -> Option<String> {
        self.bytes(at).map(|bytes| String::from_utf8_lossy(bytes).into())
    }

    pub fn bytes_argument<'a>(self, at: c_int) -> Outcome<&'a [u8]> {
        self.bytes(at).ok_or_else(|| self.wrong_argument(at, "a string"))
    }

    pub fn number_argument(self, at: c_int) -> Outcome<f64> {
        self.number(at).ok_or_else(|| self.wrong_argument(at, "a number"))
    }

    #[cold]
    pub fn wrong_argument(self, at: c_int, wanted: &str) -> Failure {
        format!("argument {at} must be {wanted}, not {}", self.type_name(at)).into()
    }

    /// Reads a field of a table with `read`, which gets the field's index.
    pub fn field<T>(self, table: c_int, name: &CStr, read: impl FnOnce(Self, c_int) -> T) -> T {
        self.get_field(table, name);
        let value = read(self, self.top());
        self.pop(1);
        value
    }

    /// Sets a field of the table on top.
    pub fn set_bytes(self, name: &CStr, bytes: impl AsRef<[u8]>) {
        self.push_bytes(bytes);
        self.set_field(-2, name);
    }

    /// Sets a field of the table on top.
    pub fn set_number(self, name: &CStr, value: impl Into<f64>) {
        self.push_number(value.into());
        self.set_field(-2, name);
    }

    /// Sets fields of the table on top.
    pub fn set_natives(self, natives: &[(&CStr, Native)]) {
        for (name, function) in natives {
            self.push_native(*function);
            self.set_field(-2, name);
        }
    }

    /// Ends a [`Native`] with one string as its result.
    pub fn return_bytes(self, bytes: impl AsRef<[u8]>) -> Outcome {
        self.push_bytes(bytes);
        Ok(1)
    }

    /// Ends a [`Native`] with one number as its result.
    pub fn return_number(self, value: impl Into<f64>) -> Outcome {
        self.push_number(value.into());
        Ok(1)
    }
}

unsafe extern "C-unwind" fn call_native(state: *mut lua_State) -> c_int {
    // SAFETY: `push_native` made this closure, with a `Native` as its upvalue.
    let function: Native =
        unsafe { std::mem::transmute(ffi::lua_touserdata(state, ffi::lua_upvalueindex(1))) };
    let stack = Stack(state);
    match function(stack) {
        Ok(results) => return results,
        Err(Failure::Text(text)) => stack.push_bytes(text),
        Err(Failure::Object(error)) => {
            crate::error::push(stack, &error);
            crate::error::set_last(stack, -1);
        }
    }
    stack.raise()
}
