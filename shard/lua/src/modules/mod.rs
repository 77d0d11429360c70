//! The built-in modules that need neither data nor fibers.

use crate::Options;
use crate::state::Module;

mod datetime;
mod decimal;
mod digest;
mod fio;
mod json;
mod msgpack;
pub(crate) mod system;
mod text;
mod uuid;
pub(crate) mod yaml;
mod zones;

pub const ALL: &[Module] = &[
    Module::in_lua(c"buffer", include_str!("buffer.lua")),
    Module::in_lua(c"fun", include_str!("fun.lua")),
    Module {
        name: c"internal.serializer",
        source: include_str!("serializer.lua"),
        exports: |stack| {
            static DEFAULTS: Options = Options::DEFAULT;
            stack.set_pointer(c"defaults", (&raw const DEFAULTS).cast());
        },
    },
    Module::in_lua(c"internal.table", include_str!("table.lua")),
    Module::in_lua(c"msgpackffi", "return require('msgpack')"),
    Module::in_lua(c"strict", include_str!("strict.lua")),
    Module::in_lua(c"tap", include_str!("tap.lua")),
    Module::in_lua(c"uri", include_str!("uri.lua")),
    datetime::MODULE,
    decimal::MODULE,
    digest::MODULE,
    fio::MODULE,
    json::MODULE,
    msgpack::MODULE,
    system::CLOCK,
    system::ERRNO,
    system::LOG,
    system::OS,
    text::STRING,
    text::UTF8,
    uuid::MODULE,
    yaml::MODULE,
];
