//! `clock`, `errno`, `log` and the additions to `os`.

use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;
use std::{env, io};

use nix::errno::Errno;
use nix::libc;
use nix::time::ClockId;

use crate::state::Module;
use crate::{Outcome, Stack};

pub const CLOCK: Module = Module {
    name: c"clock",
    source: include_str!("clock.lua"),
    exports: |stack| {
        stack.set_pointer(c"nanoseconds", nanoseconds as *const ());
        stack.set_number(c"realtime", libc::CLOCK_REALTIME);
        stack.set_number(c"monotonic", libc::CLOCK_MONOTONIC);
        stack.set_number(c"proc", libc::CLOCK_PROCESS_CPUTIME_ID);
        stack.set_number(c"thread", libc::CLOCK_THREAD_CPUTIME_ID);
    },
};

extern "C" fn nanoseconds(clock: c_int) -> i64 {
    Duration::from(ClockId::from_raw(clock).now().expect("Linux has this clock")).as_nanos() as i64
}

pub const ERRNO: Module = Module {
    name: c"errno",
    source: "local errno, ffi = ..., require('ffi')
        local describe = errno.strerror
        function errno.strerror(number) return describe(number or ffi.errno()) end
        return setmetatable(errno, {__call = function(_, number)
            if number then ffi.errno(number) end
            return ffi.errno()
        end})",
    exports: |stack| {
        for errno in (1..256).map(Errno::from_raw).filter(|errno| *errno != Errno::UnknownErrno) {
            stack.push_bytes(format!("{errno:?}"));
            stack.push_number((errno as i32).into());
            stack.raw_set(-3);
        }
        stack.set_number(c"EWOULDBLOCK", libc::EWOULDBLOCK);
        stack.set_number(c"ENOTSUP", libc::ENOTSUP);
        stack.set_natives(&[(c"strerror", |stack| {
            let number = stack.number_argument(1)? as i32;
            stack.return_bytes(describe(&io::Error::from_raw_os_error(number)))
        })]);
    },
};

/// The C library's text for an error, without the number that Rust adds.
pub fn describe(error: &io::Error) -> String {
    error.to_string().split(" (os error").next().unwrap_or_default().into()
}

pub const LOG: Module = Module {
    name: c"log",
    source: include_str!("log.lua"),
    exports: |stack| {
        stack.set_number(c"pid", std::process::id());
        stack.set_natives(&[(c"write", write_log)]);
    },
};

fn write_log(stack: Stack) -> Outcome {
    let message = String::from_utf8_lossy(stack.bytes_argument(2)?);
    // `log` has filtered by its own level, so what is finer than info must still come through.
    match stack.number_argument(1)? as u8 {
        ..=3 => tracing::error!(target: "lua", "{message}"),
        4 => tracing::warn!(target: "lua", "{message}"),
        _ => tracing::info!(target: "lua", "{message}"),
    }
    Ok(0)
}

pub const OS: Module = Module {
    name: c"internal.os",
    source: "local native = ... os.environ, os.setenv = native.environ, native.setenv",
    exports: |stack| stack.set_natives(&[(c"environ", environ), (c"setenv", set_variable)]),
};

fn environ(stack: Stack) -> Outcome {
    stack.push_table(0, 0);
    for (name, value) in env::vars_os() {
        stack.push_bytes(name.as_bytes());
        stack.push_bytes(value.as_bytes());
        stack.raw_set(-3);
    }
    Ok(1)
}

fn set_variable(stack: Stack) -> Outcome {
    let name = stack.bytes_argument(1)?;
    let value = if stack.is_nil(2) { None } else { Some(stack.bytes_argument(2)?) };
    if name.is_empty()
        || name.contains(&b'=')
        || [name, value.unwrap_or(name)].concat().contains(&0)
    {
        return Err("a variable needs a name without '=', and can hold no zero byte".into());
    }
    // SAFETY: Rust's readers take the same lock. C code on another thread does not, which is a risk
    // that a program takes in Tarantool too.
    unsafe {
        match value {
            Some(value) => env::set_var(OsStr::from_bytes(name), OsStr::from_bytes(value)),
            None => env::remove_var(OsStr::from_bytes(name)),
        }
    }
    Ok(0)
}
