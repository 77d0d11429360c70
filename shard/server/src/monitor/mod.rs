//! Metrics and the dashboard. Each part of the server has a file here with its metrics, how they are
//! read, its page and its rules; the lists below put them together.

mod caches;
mod collector;
mod cores;
mod guard;
mod host;
mod logs;
mod overview;
mod replication;
mod routes;
mod spaces;
mod tiers;
mod volumes;

use roundhouse_perf::monitor::{Layout, Readings, Roster};
use roundhouse_store::Core;

pub(crate) use collector::Monitor;
pub(crate) use guard::Guard;
pub(crate) use host::note_backup;
pub(crate) use volumes::routes as volume_routes;

/// How many spaces, categories or volumes have series of their own.
const NAMES_MAX: usize = 100;

pub const LAYOUT: Layout = Layout {
    pages: &[
        &overview::PAGE,
        &cores::PAGE,
        &spaces::PAGE,
        &caches::PAGE,
        &logs::PAGE,
        &tiers::PAGE,
        &volumes::PAGE,
        &replication::PAGE,
    ],
    rules: &[
        cores::STUCK,
        spaces::MEMORY_FULL,
        host::DISK_FULL,
        cores::WAL_FULL,
        cores::SLOW_SYNCS,
        logs::BACKLOG_HIGH,
        logs::DESTINATION_DOWN,
        logs::REFUSED,
        volumes::BUCKET_ERRORS,
        replication::LAGGING,
        replication::HALTED,
        host::BACKUP_OLD,
    ],
    resources: &[
        spaces::MEMORY,
        host::DISK,
        cores::CPU,
        cores::SHARED_CPU,
        cores::SYNCS,
        logs::SYNCS,
    ],
};

fn rosters() -> Vec<Roster> {
    vec![
        Roster::new("space", spaces::WEIGHTS, NAMES_MAX),
        Roster::new("category", logs::WEIGHTS, NAMES_MAX),
        Roster::new("volume", volumes::WEIGHTS, NAMES_MAX),
    ]
}

/// A copy of one core's counters. The core only copies, and all other work is done off it.
#[derive(Default)]
struct Sample {
    core: cores::Sample,
    spaces: spaces::Sample,
    items: roundhouse_store::ItemCounts,
}

impl Sample {
    async fn take(core: &Core) -> Self {
        Self {
            core: cores::Sample::take(core),
            items: core.item_counts(),
            spaces: spaces::sample(core).await,
        }
    }

    /// `samples` has one for each core.
    fn read_all(samples: &[Self], readings: &mut Readings) {
        for (number, sample) in samples.iter().enumerate() {
            sample.core.read(&number.to_string(), readings);
        }
        caches::read(samples.iter().map(|sample| &sample.items), readings);
        spaces::read(samples.iter().map(|sample| &sample.spaces), readings);
    }
}
