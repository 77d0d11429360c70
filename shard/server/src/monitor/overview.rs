//! The first page: the whole server at a glance.

use roundhouse_perf::monitor::Query::{Level, Mean, Quantile, Rate};
use roundhouse_perf::monitor::{Figure, Page, Panel, Table};
use roundhouse_perf::report::Unit::{Bytes, Count, PerSecond, Seconds, Share};

use super::cores::{BUSY, ERRORS, LATENCY, REQUESTS};
use super::host::{CONNECTIONS, DISK_SHARE, MEMORY_USED};
use super::logs;
use super::spaces::MEMORY_SHARE;

pub const PAGE: Page = Page {
    title: "Overview",
    figures: &[
        Figure::new("Requests", PerSecond, Rate(&REQUESTS)),
        Figure::new("Errors", PerSecond, Rate(&ERRORS)),
        Figure::new("Latency, p50", Seconds, Quantile(&LATENCY, 0.5)),
        Figure::new("Latency, p99", Seconds, Quantile(&LATENCY, 0.99)),
        Figure::new("Connections", Count, Level(&CONNECTIONS)),
        Figure::new("Log messages", PerSecond, Rate(&logs::RECEIVED)),
        Figure::new("Memory of spaces", Bytes, Level(&MEMORY_USED)),
    ],
    panels: &[
        Panel::by("Requests", PerSecond, Rate(&REQUESTS), "operation", "Answered, by operation"),
        Panel::by(
            "Latency, p99",
            Seconds,
            Quantile(&LATENCY, 0.99),
            "operation",
            "Inside the server, the sync included",
        ),
        Panel::by(
            "Busy cores",
            Share,
            Rate(&BUSY),
            "core",
            "CPU time of each core, kernel included",
        ),
        Panel::by(
            "Errors",
            PerSecond,
            Rate(&ERRORS),
            "operation",
            "Any error that a client was sent",
        ),
        Panel::of("Connections", Count, &[("open", Level(&CONNECTIONS))], "On all cores"),
        Panel::of(
            "Capacity in use",
            Share,
            &[("memory", MEMORY_SHARE), ("disk", DISK_SHARE)],
            "Of the memory limit and the data folder's disk",
        ),
    ],
    table: Table {
        by: "operation",
        columns: &[
            Figure::new("Rate", PerSecond, Rate(&REQUESTS)),
            Figure::new("Errors", PerSecond, Rate(&ERRORS)),
            Figure::new("Mean", Seconds, Mean(&LATENCY)),
            Figure::new("p50", Seconds, Quantile(&LATENCY, 0.5)),
            Figure::new("p99", Seconds, Quantile(&LATENCY, 0.99)),
            Figure::new("p99.9", Seconds, Quantile(&LATENCY, 0.999)),
            Figure::new("Since the start", Count, Level(&REQUESTS)),
        ],
        when_empty: "No request has arrived yet.",
    },
};
