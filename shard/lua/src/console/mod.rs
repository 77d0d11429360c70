//! The `console` module, and the line editor that it shares with `roundhouse console`.

pub mod editor;
mod terminal;

use crate::state::Module;

pub(crate) const MODULES: &[Module] = &[
    Module {
        name: c"console",
        source: include_str!("console.lua"),
        exports: |stack| stack.set_natives(terminal::NATIVES),
    },
    Module::in_lua(c"internal.console.complete", include_str!("complete.lua")),
    Module::in_lua(c"internal.console.evaluate", include_str!("evaluate.lua")),
    Module::in_lua(c"internal.console.output", include_str!("output.lua")),
    Module::in_lua(c"internal.console.tables", include_str!("tables.lua")),
];
