//! `socket` and `net.box`. Rust holds the sockets and speaks IPROTO; Lua keeps the state of a
//! connection, since that is made of fibers, triggers and tables.

mod codec;
mod socket;

use crate::state::Module;

pub const MODULES: &[Module] = &[
    Module {
        name: c"internal.socket",
        source: "local native, clock = ..., require('fiber').clock
            function native.deadline_after(timeout) return clock() + (timeout or math.huge) end
            return native",
        exports: |stack| stack.set_natives(socket::NATIVES),
    },
    Module::in_lua(c"socket", include_str!("socket.lua")),
    Module {
        name: c"internal.net.transport",
        source: include_str!("transport.lua"),
        exports: |stack| stack.set_natives(codec::NATIVES),
    },
    Module::in_lua(c"internal.net.future", include_str!("future.lua")),
    Module::in_lua(c"internal.net.requests", include_str!("requests.lua")),
    Module {
        name: c"internal.net.spaces",
        source: include_str!("spaces.lua"),
        exports: |stack| stack.set_natives(&[(c"format_of", codec::format_of)]),
    },
    Module::in_lua(c"net.box", include_str!("box.lua")),
];
