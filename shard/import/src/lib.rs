//! Copies a running Tarantool into a running Roundhouse. To the source this is an anonymous replica,
//! and to the target an ordinary client.

mod changes;
mod filter;
mod follow;
mod plan;
mod progress;
mod snapshot;
mod source;
mod target;

use std::sync::atomic::AtomicBool;

use anyhow::Result;
use roundhouse_io::client::Client;

pub use follow::CutOver;
pub use snapshot::Copied;

#[derive(Clone, Copy)]
pub struct Options {
    pub vinyl_as_memtx: bool,
    /// Leave out what the target cannot hold, instead of stopping.
    pub skip_unsupported: bool,
}

/// Makes a new connection to the source, logged in.
pub type Connect<'a> = &'a dyn Fn() -> Result<Client>;

pub struct Import<'a> {
    connect: Connect<'a>,
    target: target::Target,
    filter: filter::Filter,
}

impl<'a> Import<'a> {
    pub fn new(source: Connect<'a>, target: Client, options: Options) -> Self {
        let (target, filter) = (target::Target::new(target), filter::Filter::new(options));
        Self { connect: source, target, filter }
    }

    pub fn copy(&mut self) -> Result<Copied> {
        snapshot::copy(self)
    }

    /// Applies the changes since `copied`, until `stop` is set or, if asked, it has caught up.
    /// Then it drains what the source has at that moment.
    pub fn follow(
        self,
        copied: Copied,
        stop: &AtomicBool,
        until_caught_up: bool,
    ) -> Result<CutOver> {
        follow::run(self, copied, stop, until_caught_up)
    }
}
