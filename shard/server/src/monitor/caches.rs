//! memcached's commands, and the tuples that expire or are evicted.

use roundhouse_formats::memcached::Op;
use roundhouse_perf::monitor::Query::{Level, Rate, Ratio, Sum};
use roundhouse_perf::monitor::{Family, Figure, Page, Panel, Query, Readings, Table};
use roundhouse_perf::report::Unit::{Bytes, PerSecond, Share};
use roundhouse_store::{ItemCounts, Verdict};

use super::host::{MEMORY_LIMIT, MEMORY_PINNED, MEMORY_USED};
use super::spaces::{EVICTED, EXPIRED};

const COMMAND: &[&str] = &["command"];

const HITS: Family = Family::counter(
    "roundhouse_memcached_hits_total",
    COMMAND,
    "Commands that found or stored their item. Each key of a retrieval counts.",
);
const MISSES: Family = Family::counter(
    "roundhouse_memcached_misses_total",
    COMMAND,
    "Commands whose item was missing, there already, or had another CAS value.",
);
const ERRORS: Family =
    Family::counter("roundhouse_memcached_errors_total", COMMAND, "Commands that got an error.");
const HIT_SHARE: Query = Ratio(&Rate(&HITS), &Sum(&Rate(&HITS), &Rate(&MISSES)));

const COMMANDS: [(&str, &[Op]); 8] = [
    ("get", &[Op::Get, Op::GetAndTouch]),
    ("set", &[Op::Set, Op::Discard]),
    ("add", &[Op::Add]),
    ("replace", &[Op::Replace, Op::Append, Op::Prepend]),
    ("cas", &[Op::Cas]),
    ("touch", &[Op::Touch]),
    ("delete", &[Op::Delete]),
    ("count", &[Op::Increment, Op::Decrement]),
];

/// A command that has never been given has no series.
pub fn read<'a>(by_core: impl Iterator<Item = &'a ItemCounts> + Clone, readings: &mut Readings) {
    for (command, ops) in COMMANDS {
        let all = by_core.clone().flat_map(|counts| ops.iter().map(|&op| counts[op as usize]));
        let count =
            |verdict: Verdict| all.clone().map(|of| of[verdict as usize]).sum::<u64>() as f64;
        if all.clone().flatten().any(|count| count > 0) {
            readings.add(&HITS, &[command], count(Verdict::Hit));
            readings.add(&MISSES, &[command], count(Verdict::Miss) + count(Verdict::Conflict));
            readings.add(&ERRORS, &[command], count(Verdict::Error));
        }
    }
}

pub const PAGE: Page = Page {
    title: "Caches",
    figures: &[
        Figure::new("Hits", PerSecond, Rate(&HITS)),
        Figure::new("Misses", PerSecond, Rate(&MISSES)),
        Figure::new("Expired", PerSecond, Rate(&EXPIRED)),
        Figure::new("Evicted", PerSecond, Rate(&EVICTED)),
    ],
    panels: &[
        Panel::by("Hits", PerSecond, Rate(&HITS), "command", "memcached's commands that succeeded"),
        Panel::by("Share of hits", Share, HIT_SHARE, "command", "The others found no item to use"),
        Panel::by("Expired", PerSecond, Rate(&EXPIRED), "space", "Removed after their deadline"),
        Panel::by("Evicted", PerSecond, Rate(&EVICTED), "space", "Removed for lack of memory"),
        Panel::of(
            "Memory",
            Bytes,
            &[
                ("limit", Level(&MEMORY_LIMIT)),
                ("used", Level(&MEMORY_USED)),
                ("not evictable", Level(&MEMORY_PINNED)),
            ],
            "Spaces that evict fill what the others leave",
        ),
    ],
    table: Table {
        by: "command",
        columns: &[
            Figure::new("Hits", PerSecond, Rate(&HITS)),
            Figure::new("Misses", PerSecond, Rate(&MISSES)),
            Figure::new("Errors", PerSecond, Rate(&ERRORS)),
        ],
        when_empty: "No memcached client has sent a command. `--memcached ADDR` opens their port.",
    },
};
