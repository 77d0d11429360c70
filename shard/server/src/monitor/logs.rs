//! Each category's traffic and backlog, the stores' destinations, and each core's journal.

use roundhouse_logs::{CategoryStatus, Status};
use roundhouse_perf::monitor::Query::{Level, Mean, Quantile, Rate};
use roundhouse_perf::monitor::{
    Family, Figure, OTHER, Page, Panel, Readings, Resource, Rule, Severity, Table,
};
use roundhouse_perf::report::Unit::{Bytes, BytesPerSecond, Count, PerSecond, Seconds};

use super::NAMES_MAX;
use crate::inputs::dropped_datagrams;

const CATEGORY: &[&str] = &["category"];
const CORE: &[&str] = &["core"];

pub const RECEIVED: Family =
    Family::counter("roundhouse_log_messages_total", CATEGORY, "Messages taken, from any input.");
const RECEIVED_BYTES: Family =
    Family::counter("roundhouse_log_received_bytes_total", CATEGORY, "Bytes of those messages.");
const REPEATS: Family = Family::counter(
    "roundhouse_log_repeats_total",
    CATEGORY,
    "Messages that a sender repeated, and that were not stored again.",
);
const DEFERRED: Family = Family::counter(
    "roundhouse_log_deferred_calls_total",
    CATEGORY,
    "Calls told to try later because of the category's backlog.",
);
const RETRIES: Family = Family::counter(
    "roundhouse_log_store_failures_total",
    CATEGORY,
    "Failed attempts of the category's stores.",
);
const BACKLOG: Family = Family::gauge(
    "roundhouse_log_backlog_messages",
    CATEGORY,
    "Messages that the category's slowest store has yet to take.",
);
const BACKLOG_BYTES: Family =
    Family::gauge("roundhouse_log_backlog_bytes", CATEGORY, "Bytes of those messages.");
const STORED: Family = Family::gauge(
    "roundhouse_log_stored_bytes",
    CATEGORY,
    "Size of the category's segments on the local disk.",
);
const CATEGORIES: Family = Family::gauge("roundhouse_log_categories", &[], "Categories.");
const SENDERS: Family =
    Family::gauge("roundhouse_log_connections", &[], "Connections for Scribe, syslog and lines.");
const FAILING: Family = Family::gauge(
    "roundhouse_log_destinations_down",
    &[],
    "Folders and next hops that stores cannot write to.",
);
const REFUSING: Family = Family::gauge(
    "roundhouse_log_out_of_room",
    &[],
    "1 while all log messages are refused for lack of disk space.",
);
const DROPPED: Family = Family::counter(
    "roundhouse_log_dropped_datagrams_total",
    &[],
    "UDP datagrams that were not stored.",
);
const BATCHES: Family = Family::sizes(
    "roundhouse_journal_batch_bytes",
    CORE,
    "Size of a batch of the logs' journal, before padding.",
);
const SYNC_TIMES: Family = Family::times(
    "roundhouse_journal_sync_duration_seconds",
    CORE,
    "Time to write and sync a batch of the logs' journal.",
);
const SYNCING: Family = Family::counter(
    "roundhouse_journal_syncing_seconds_total",
    CORE,
    "Time in which the logs' journal had a sync under way.",
);

pub const WEIGHTS: &[&Family] = &[&RECEIVED_BYTES, &BACKLOG_BYTES];
const OF_A_CATEGORY: [&Family; 8] =
    [&RECEIVED, &RECEIVED_BYTES, &REPEATS, &DEFERRED, &RETRIES, &BACKLOG, &BACKLOG_BYTES, &STORED];

/// In the order of [`OF_A_CATEGORY`].
fn values(category: &CategoryStatus) -> [u64; OF_A_CATEGORY.len()] {
    let CategoryStatus { counters: counted, backlog, backlog_bytes, segment_bytes, .. } = *category;
    [
        counted.received,
        counted.received_bytes,
        counted.repeats,
        counted.denied,
        counted.retries,
        backlog,
        backlog_bytes,
        segment_bytes,
    ]
}

pub fn read(status: &Status, readings: &mut Readings) {
    super::tiers::read(status, readings);
    let mut add = |name: &str, values: [u64; _]| {
        for (family, value) in OF_A_CATEGORY.into_iter().zip(values) {
            readings.add(family, &[name], value as f64);
        }
    };
    // Among thousands of categories, only those that the roster might choose are worth a label.
    let mut heavy = Vec::from_iter(&status.categories);
    heavy.sort_by_key(|it| std::cmp::Reverse(it.counters.received_bytes + it.backlog_bytes));
    let light = heavy.split_off(heavy.len().min(2 * NAMES_MAX)).into_iter().map(values);
    heavy.iter().for_each(|it| add(&String::from_utf8_lossy(&it.name), values(it)));
    if let Some(sums) = light.reduce(|a, b| std::array::from_fn(|at| a[at] + b[at])) {
        add(OTHER, sums);
    }

    let failing = status.destinations.iter().filter(|it| it.problem.is_some() && !it.is_quiet);
    readings.add(&CATEGORIES, &[], status.categories.len() as f64);
    readings.add(&SENDERS, &[], status.connections as f64);
    readings.add(&FAILING, &[], failing.count() as f64);
    readings.add(&REFUSING, &[], u8::from(status.out_of_room.is_some()).into());
    readings.add(&DROPPED, &[], dropped_datagrams() as f64);
    for (core, journal) in status.journals.iter().enumerate() {
        let core = &[&*core.to_string()];
        readings.add_all(&BATCHES, core, &journal.batch_bytes);
        readings.add_all(&SYNC_TIMES, core, &journal.sync_times);
        readings.add(&SYNCING, core, journal.syncing_time.as_secs_f64());
    }
}

pub const PAGE: Page = Page {
    title: "Logs",
    figures: &[
        Figure::new("Messages", PerSecond, Rate(&RECEIVED)),
        Figure::new("Received", BytesPerSecond, Rate(&RECEIVED_BYTES)),
        Figure::new("Backlog", Bytes, Level(&BACKLOG_BYTES)),
        Figure::new("In segments", Bytes, Level(&STORED)),
        Figure::new("Categories", Count, Level(&CATEGORIES)),
        Figure::new("Senders", Count, Level(&SENDERS)),
    ],
    panels: &[
        Panel::by("Messages", PerSecond, Rate(&RECEIVED), "category", "Taken, from any input"),
        Panel::by(
            "Backlog",
            Bytes,
            Level(&BACKLOG_BYTES),
            "category",
            "What the slowest store has yet to take",
        ),
        Panel::by("In segments", Bytes, Level(&STORED), "category", "The newest are not yet there"),
        Panel::of(
            "Setbacks",
            PerSecond,
            &[
                ("calls deferred", Rate(&DEFERRED)),
                ("store failures", Rate(&RETRIES)),
                ("datagrams dropped", Rate(&DROPPED)),
            ],
            "Only a dropped datagram is lost",
        ),
        Panel::by(
            "Journal sync time, p99",
            Seconds,
            Quantile(&SYNC_TIMES, 0.99),
            "core",
            "Every acknowledgement waits for one",
        ),
        Panel::by(
            "Journal batch size",
            Bytes,
            Mean(&BATCHES),
            "core",
            "What one sync commits, on average",
        ),
    ],
    table: Table {
        by: "category",
        columns: &[
            Figure::new("Messages", PerSecond, Rate(&RECEIVED)),
            Figure::new("Received", BytesPerSecond, Rate(&RECEIVED_BYTES)),
            Figure::new("Waiting", Count, Level(&BACKLOG)),
            Figure::new("Backlog", Bytes, Level(&BACKLOG_BYTES)),
            Figure::new("In segments", Bytes, Level(&STORED)),
            Figure::new("Since the start", Count, Level(&RECEIVED)),
        ],
        when_empty: "No log message has arrived yet. Try `roundhouse log send test hello`.",
    },
};

pub const BACKLOG_HIGH: Rule = Rule {
    alert: "RoundhouseLogBacklog",
    severity: Severity::Warning,
    watches: Figure::new("Log backlog", Bytes, Level(&BACKLOG_BYTES)),
    by: Some("category"),
    limit: (256 << 20) as f64,
    minutes: 10,
    summary: "A category's store is far behind. At its limit senders are told to try later.",
};

pub const DESTINATION_DOWN: Rule = Rule {
    alert: "RoundhouseLogDestinationDown",
    severity: Severity::Warning,
    watches: Figure::new("Log destinations down", Count, Level(&FAILING)),
    by: None,
    limit: 0.0,
    minutes: 5,
    summary: "A store cannot write to its folder or next hop, and its messages wait here.",
};

pub const REFUSED: Rule = Rule {
    alert: "RoundhouseLogsRefused",
    severity: Severity::Critical,
    watches: Figure::new("Logs out of room", Count, Level(&REFUSING)),
    by: None,
    limit: 0.0,
    minutes: 1,
    summary: "Logs have used their share of the disk, so all senders are told to try later.",
};

pub const SYNCS: Resource = Resource {
    title: "Journal syncs",
    used: Rate(&SYNCING),
    by: Some("core"),
    limit: 0.8,
    advice: "Log senders spend their time waiting for the disk. Larger calls, or more of them in flight, would share each sync.",
};
