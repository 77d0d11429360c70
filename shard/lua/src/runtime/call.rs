//! CALL, CALL_16 and EVAL. Each runs inside [`Runtime::enter`], appends the values that it returns
//! and gives their number.

use std::ffi::c_int;

use mlua::ffi;
use roundhouse_formats::iproto::request::NamedRequest;
use roundhouse_formats::msgpack::{Pack, Reader};
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::{Function, Right, Schema};

use super::context::Context;
use super::{Runtime, push_function};
use crate::{Options, Outcome, Stack, decode, encode};

impl Runtime {
    #[inline]
    pub fn call(&self, schema: &Schema, call: &NamedRequest<'_>, out: &mut Vec<u8>) -> Result<u32> {
        let context = Context::current()?;
        let (access, name) = (context.access()?, String::from_utf8_lossy(call.name));
        let (caller, stored) = (access.user(), schema.function_named(&name));
        schema.check_function(caller, &name)?;
        let owner = stored.filter(|stored| stored.setuid).map(|stored| stored.owner);
        owner.inspect(|&owner| access.set_user(owner));
        let result = context.protect(|stack| {
            push_procedure(stack, stored, call.name)?;
            finish(context, stack, call.arguments, out)
        });
        owner.inspect(|_| access.set_user(caller));
        result
    }

    /// As [`call`](Self::call), with each result made a tuple.
    pub fn call_16(
        &self,
        schema: &Schema,
        call: &NamedRequest<'_>,
        out: &mut Vec<u8>,
    ) -> Result<u32> {
        let is_array = |bytes: &[u8]| Reader::new(bytes).array().is_ok();
        let mut results = Vec::new();
        let mut count = self.call(schema, call, &mut results)?;
        let (mut values, mut inner) = (Reader::new(&results), Reader::new(&results));
        // A lone list of tuples stands for those tuples.
        if let (1, Ok(items)) = (count, inner.array())
            && is_array(inner.rest())
        {
            (values, count) = (inner, items);
        }
        for _ in 0..count {
            let value = values.value()?;
            if is_array(value) { &mut *out } else { out.pack_array(1) }.pack_raw(value);
        }
        Ok(count)
    }

    pub fn eval(&self, schema: &Schema, eval: &NamedRequest<'_>, out: &mut Vec<u8>) -> Result<u32> {
        let context = Context::current()?;
        schema.check_universe(context.access()?.user(), Right::EXECUTE)?;
        // LuaJIT does not verify bytecode, so a damaged chunk could crash it.
        if eval.name.starts_with(b"\x1b") {
            refuse!(PROC_LUA, "EVAL takes source text, not bytecode");
        }
        context.protect(|stack| {
            if !stack.load(eval.name, c"=eval") {
                stack.raise();
            }
            finish(context, stack, eval.arguments, out)
        })
    }
}

/// Pushes, on an empty stack, the function that a call of `name` runs, and any object of a method.
#[inline]
pub fn push_procedure(stack: Stack, stored: Option<&Function>, name: &[u8]) -> Outcome<()> {
    match stored.filter(|stored| !stored.body.is_empty()) {
        Some(stored) => {
            push_function(stack, c"internal.call", c"stored");
            stack.push_bytes(&stored.name);
            stack.push_bytes(&stored.body);
            stack.push_bool(stored.is_sandboxed);
            stack.call(3, 1);
        }
        None => push_named(stack, name)?,
    }
    Ok(())
}

/// Pushes what a name such as `a.b` stands for. For `a.b:c` the object follows it.
#[inline]
fn push_named(stack: Stack, name: &[u8]) -> Outcome<()> {
    let is_object = |at| matches!(stack.kind(at), ffi::LUA_TTABLE | ffi::LUA_TUSERDATA);
    let descend = |key: &[u8]| {
        if !is_object(-1) {
            return stack.push_nil();
        }
        stack.push_bytes(key);
        // SAFETY: an object and a key are on top, and the caller is protected.
        unsafe { ffi::lua_gettable_(stack.raw(), -2) };
    };
    let mut halves = name.splitn(2, |&byte| byte == b':');
    stack.push_copy(ffi::LUA_GLOBALSINDEX);
    for key in halves.next().unwrap_or_default().split(|&byte| byte == b'.') {
        descend(key);
        stack.replace(1);
    }
    if let Some(method) = halves.next() {
        descend(method);
        stack.insert(1);
    }
    if stack.kind(1) != ffi::LUA_TFUNCTION {
        if !stack.get_metafield(1, c"__call") {
            let name = name[..name.len().min(256)].escape_ascii();
            refuse!(NO_SUCH_PROC, "Procedure '{name}' is not defined");
        }
        stack.pop(1);
    }
    Ok(())
}

/// Calls the function at the bottom of the stack with what is above it, and then `arguments`.
#[inline]
fn finish(context: &Context, stack: Stack, arguments: &[u8], out: &mut Vec<u8>) -> Outcome<u32> {
    decode::decode_items(stack, arguments, &Options::DEFAULT)?;
    stack.call(stack.top() - 1, ffi::LUA_MULTRET);
    stack.reserve(ffi::LUA_MINSTACK as usize)?;
    let error_as_extension = context.session().takes_error_objects.get();
    let options = Options { error_as_extension, ..Options::DEFAULT };
    let results: c_int = stack.top();
    (1..=results).try_for_each(|at| encode::encode(stack, at, &options, out))?;
    Ok(results as u32)
}
