//! The built-in modules that need neither data nor fibers.

use crate::state::Module;

mod msgpack;

pub const ALL: &[Module] = &[
    Module::in_lua(c"internal.serializer", include_str!("serializer.lua")),
    Module::in_lua(c"fun", include_str!("fun.lua")),
    Module::in_lua(c"tap", include_str!("tap.lua")),
    Module::in_lua(c"msgpackffi", "return require('msgpack')"),
    msgpack::MODULE,
];
