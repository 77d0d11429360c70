//! Each space's memory, traffic and place.

use std::collections::BTreeMap;

use roundhouse_io::yield_now;
use roundhouse_perf::monitor::Query::{Level, Rate, Ratio};
use roundhouse_perf::monitor::{
    Family, Figure, Page, Panel, Query, Readings, Resource, Rule, Severity, Table,
};
use roundhouse_perf::report::Unit::{Bytes, Count, PerSecond, Share};
use roundhouse_store::Core;
use roundhouse_store::meters::SpaceMeters;

use super::host::{MEMORY_LIMIT, MEMORY_PINNED, MEMORY_USED, RESIDENT};

const SPACES_PER_SLICE: usize = 256;
const SPACE: &[&str] = &["space"];

const BYTES: Family = Family::gauge(
    "roundhouse_space_memory_bytes",
    SPACE,
    "Memory of the space's tuples and indexes.",
);
const TUPLES: Family = Family::gauge("roundhouse_space_tuples", SPACE, "Tuples in the space.");
const REQUESTS: Family =
    Family::counter("roundhouse_space_requests_total", SPACE, "Plain requests run on the space.");
const CHANGES: Family = Family::counter(
    "roundhouse_space_changes_total",
    SPACE,
    "Changes logged since the space was made, Lua's and SQL's included.",
);
pub const EXPIRED: Family = Family::counter(
    "roundhouse_space_expired_total",
    SPACE,
    "Tuples removed after their deadline.",
);
pub const EVICTED: Family =
    Family::counter("roundhouse_space_evicted_total", SPACE, "Tuples removed for lack of memory.");
const CORE: Family =
    Family::attribute("roundhouse_space_core", SPACE, "The core that has the space now.");
const BORROWED: Family = Family::gauge(
    "roundhouse_space_borrowed",
    SPACE,
    "1 while the first core has the space for a procedure or a trigger.",
);

pub const WEIGHTS: &[&Family] = &[&BYTES, &REQUESTS];
/// Spaces that evict are meant to fill the rest.
pub const MEMORY_SHARE: Query = Ratio(&Level(&MEMORY_PINNED), &Level(&MEMORY_LIMIT));

pub type Sample = Vec<SpaceMeters>;

pub async fn sample(core: &Core) -> Sample {
    let mut spaces = Vec::new();
    for (slice, ids) in core.space_ids().chunks(SPACES_PER_SLICE).enumerate() {
        if slice > 0 {
            yield_now().await;
        }
        spaces.extend(ids.iter().filter_map(|&id| core.space_meters(id)));
    }
    spaces
}

/// `by_core` is in the order of the cores.
pub fn read<'a>(by_core: impl Iterator<Item = &'a Sample>, readings: &mut Readings) {
    // A space that moved between two cores' answers is in both.
    let mut once = BTreeMap::new();
    for (core, spaces) in by_core.enumerate() {
        once.extend(spaces.iter().map(|space| (&space.name, (core, space))));
    }
    for (name, (core, space)) in once {
        readings.add(&BYTES, &[name], space.memory_bytes as f64);
        readings.add(&TUPLES, &[name], space.tuples as f64);
        readings.add(&REQUESTS, &[name], space.requests as f64);
        readings.add(&CHANGES, &[name], space.changes as f64);
        readings.add(&EXPIRED, &[name], space.expired as f64);
        readings.add(&EVICTED, &[name], space.evicted as f64);
        readings.add(&CORE, &[name], core as f64);
        readings.add(&BORROWED, &[name], u8::from(space.is_borrowed).into());
    }
}

pub const PAGE: Page = Page {
    title: "Spaces",
    figures: &[
        Figure::new("Tuples", Count, Level(&TUPLES)),
        Figure::new("Memory used", Bytes, Level(&MEMORY_USED)),
        Figure::new("Memory limit", Bytes, Level(&MEMORY_LIMIT)),
        Figure::new("Borrowed by the first core", Count, Level(&BORROWED)),
    ],
    panels: &[
        Panel::by(
            "Requests",
            PerSecond,
            Rate(&REQUESTS),
            "space",
            "Plain requests; Lua's and SQL's are not among them",
        ),
        Panel::by(
            "Changes",
            PerSecond,
            Rate(&CHANGES),
            "space",
            "Logged changes, whoever made them",
        ),
        Panel::by("Memory", Bytes, Level(&BYTES), "space", "Tuples and indexes"),
        Panel::by("Tuples", Count, Level(&TUPLES), "space", "In each space"),
        Panel::of(
            "Share of the memory limit",
            Share,
            &[("used", MEMORY_SHARE)],
            "Without spaces that evict. At 100% writes are refused",
        ),
        Panel::of(
            "Process memory",
            Bytes,
            &[("resident", Level(&RESIDENT)), ("spaces", Level(&MEMORY_USED))],
            "The rest is buffers, caches and Lua",
        ),
    ],
    table: Table {
        by: "space",
        columns: &[
            Figure::new("Memory", Bytes, Level(&BYTES)),
            Figure::new("Tuples", Count, Level(&TUPLES)),
            Figure::new("Requests", PerSecond, Rate(&REQUESTS)),
            Figure::new("Changes", PerSecond, Rate(&CHANGES)),
            Figure::new("On core", Count, Level(&CORE)),
        ],
        when_empty: "There are no spaces yet. Declare one in the configuration file, or make one in `roundhouse console`.",
    },
};

pub const MEMORY_FULL: Rule = Rule {
    alert: "RoundhouseMemoryNearlyFull",
    severity: Severity::Warning,
    watches: Figure::new("Memory in use", Share, MEMORY_SHARE),
    by: None,
    limit: 0.9,
    minutes: 5,
    summary: "Spaces are near the memory limit, at which writes are refused.",
};

pub const MEMORY: Resource = Resource {
    title: "Memory",
    used: MEMORY_SHARE,
    by: None,
    limit: 0.95,
    advice: "At the limit writes are refused. Delete tuples, or raise `--memory`.",
};
