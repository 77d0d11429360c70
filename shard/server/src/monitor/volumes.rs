//! Each mounted volume's traffic, cache and bucket.

use axum::Router;
use axum::routing::get;
use roundhouse_perf::monitor::Query::{Level, Rate, Ratio, Sum};
use roundhouse_perf::monitor::{
    Family, Figure, Page, Panel, Query, Readings, Rule, Severity, Table,
};
use roundhouse_perf::report::Unit::{Bytes, BytesPerSecond, Count, PerSecond, Share};

const VOLUME: &[&str] = &["volume"];
const REQUEST: &[&str] = &["volume", "request"];

const FILES: Family = Family::gauge(
    "roundhouse_volume_files",
    VOLUME,
    "Files of every kind, with those in the trash.",
);
const BYTES: Family =
    Family::gauge("roundhouse_volume_file_bytes", VOLUME, "Their size, without holes.");
const READ: Family = Family::counter(
    "roundhouse_volume_read_bytes_total",
    VOLUME,
    "Bytes that the kernel has read.",
);
const WRITTEN: Family =
    Family::counter("roundhouse_volume_written_bytes_total", VOLUME, "Bytes that it has written.");
const HITS: Family = Family::counter(
    "roundhouse_volume_cache_hits_total",
    VOLUME,
    "Reads of a chunk that was here.",
);
const MISSES: Family = Family::counter(
    "roundhouse_volume_cache_misses_total",
    VOLUME,
    "Reads of a chunk that was downloaded.",
);
const CACHED: Family = Family::gauge("roundhouse_volume_cache_bytes", VOLUME, "Data in the cache.");
const CACHE_LIMIT: Family =
    Family::gauge("roundhouse_volume_cache_limit_bytes", VOLUME, "The cache's size.");
const STAGED: Family =
    Family::gauge("roundhouse_volume_staged_bytes", VOLUME, "Data that waits for its upload.");
const UNSHIPPED: Family =
    Family::gauge("roundhouse_volume_unshipped_commits", VOLUME, "Changes that the bucket lacks.");
const DAMAGED: Family = Family::counter(
    "roundhouse_volume_damaged_chunks_total",
    VOLUME,
    "Chunks that the bucket had lost or damaged.",
);
const REQUESTS: Family = Family::counter(
    "roundhouse_volume_bucket_requests_total",
    REQUEST,
    "Attempts at a request to the bucket.",
);
const ERRORS: Family =
    Family::counter("roundhouse_volume_bucket_errors_total", REQUEST, "Those that failed.");
const MOVED: Family = Family::counter(
    "roundhouse_volume_bucket_bytes_total",
    REQUEST,
    "Bytes uploaded and downloaded.",
);

pub const WEIGHTS: &[&Family] = &[&BYTES, &REQUESTS];
const HIT_RATE: Query = Ratio(&Rate(&HITS), &Sum(&Rate(&HITS), &Rate(&MISSES)));
const FAILURES: Query = Sum(&Rate(&ERRORS), &Rate(&DAMAGED));

pub fn read(readings: &mut Readings) {
    for (name, stats) in roundhouse_files::mount::stats() {
        let numbers = [
            (&FILES, stats.files),
            (&BYTES, stats.file_bytes),
            (&READ, stats.read_bytes),
            (&WRITTEN, stats.written_bytes),
            (&HITS, stats.cache_hits),
            (&MISSES, stats.cache_misses),
            (&CACHED, stats.cache_bytes),
            (&CACHE_LIMIT, stats.cache_limit_bytes),
            (&STAGED, stats.staged_bytes),
            (&UNSHIPPED, stats.unshipped_commits),
            (&DAMAGED, stats.bucket_damaged),
        ];
        numbers.into_iter().for_each(|(family, it)| readings.add(family, &[&name], it as f64));
        for (request, it) in stats.bucket.by_kind() {
            for (family, number) in
                [(&REQUESTS, it.count), (&ERRORS, it.errors), (&MOVED, it.bytes)]
            {
                readings.add(family, &[&name, request], number as f64);
            }
        }
    }
}

/// For a process that only mounts.
pub fn routes() -> Router {
    let metrics = async || {
        let mut readings = Readings::default();
        read(&mut readings);
        super::routes::exposition(&readings)
    };
    Router::new().route("/metrics", get(metrics))
}

pub const PAGE: Page = Page {
    title: "Volumes",
    figures: &[
        Figure::new("Files", Count, Level(&FILES)),
        Figure::new("Their size", Bytes, Level(&BYTES)),
        Figure::new("Cache hits", Share, HIT_RATE),
        Figure::new("Bucket requests", PerSecond, Rate(&REQUESTS)),
        Figure::new("Not uploaded", Bytes, Level(&STAGED)),
    ],
    panels: &[
        Panel::of(
            "Traffic",
            BytesPerSecond,
            &[("read", Rate(&READ)), ("written", Rate(&WRITTEN))],
            "What the page cache passes on",
        ),
        Panel::by("Cache hits", Share, HIT_RATE, "volume", "Reads that needed no download"),
        Panel::by("Bucket requests", PerSecond, Rate(&REQUESTS), "request", "What the bill counts"),
        Panel::by(
            "Bucket traffic",
            BytesPerSecond,
            Rate(&MOVED),
            "request",
            "Uploads and downloads",
        ),
        Panel::by(
            "Bucket errors",
            PerSecond,
            FAILURES,
            "volume",
            "Failed requests and damaged chunks",
        ),
        Panel::by(
            "Not uploaded",
            Bytes,
            Level(&STAGED),
            "volume",
            "Writers wait once this fills the buffer",
        ),
    ],
    table: Table {
        by: "volume",
        columns: &[
            Figure::new("Size", Bytes, Level(&BYTES)),
            Figure::new("Files", Count, Level(&FILES)),
            Figure::new("Cached", Bytes, Level(&CACHED)),
            Figure::new("Cache size", Bytes, Level(&CACHE_LIMIT)),
            Figure::new("Cache hits", Share, HIT_RATE),
            Figure::new("Requests", PerSecond, Rate(&REQUESTS)),
            Figure::new("Errors", PerSecond, FAILURES),
        ],
        when_empty: "This server holds no volume. Add a `[[mount]]` table to its configuration file.",
    },
};

pub const BUCKET_ERRORS: Rule = Rule {
    alert: "RoundhouseBucketErrors",
    severity: Severity::Warning,
    watches: Figure::new("Bucket errors", PerSecond, FAILURES),
    by: Some("volume"),
    // A healthy bucket fails a request now and then. One that hangs fails one in 90 s.
    limit: 0.01,
    minutes: 10,
    summary: "A volume's bucket keeps failing requests, or has damaged objects.",
};
