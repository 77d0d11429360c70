//! Each core's time, its requests and its write-ahead log.

use std::time::Duration;

use roundhouse_io::log::LogMeters;
use roundhouse_io::process;
use roundhouse_perf::monitor::Query::{Level, Mean, Quantile, Rate};
use roundhouse_perf::monitor::{
    Family, Figure, Page, Panel, Readings, Resource, Rule, Severity, Table,
};
use roundhouse_perf::report::Unit::{Bytes, BytesPerSecond, Count, PerSecond, Seconds, Share};
use roundhouse_store::Core;
use roundhouse_store::meters::{Meters, OPERATIONS};

const CORE: &[&str] = &["core"];
const OPERATION: &[&str] = &["operation"];

pub const REQUESTS: Family = Family::counter(
    "roundhouse_requests_total",
    OPERATION,
    "Requests answered, with or without an error.",
);
pub const ERRORS: Family = Family::counter(
    "roundhouse_request_errors_total",
    OPERATION,
    "Requests answered with an error.",
);
pub const LATENCY: Family = Family::times(
    "roundhouse_request_duration_seconds",
    OPERATION,
    "Time from taking a request to releasing its reply, any sync included.",
);
pub const BUSY: Family = Family::counter(
    "roundhouse_core_busy_seconds_total",
    CORE,
    "CPU time of the core's thread, kernel included.",
);
const CPU_WAIT: Family = Family::counter(
    "roundhouse_core_cpu_wait_seconds_total",
    CORE,
    "Time in which the core had work while another thread had its CPU.",
);
const ANSWERED: Family = Family::counter(
    "roundhouse_core_replies_total",
    CORE,
    "Requests answered on the core's connections.",
);
const EXECUTED: Family = Family::counter(
    "roundhouse_core_space_requests_total",
    CORE,
    "Plain requests run on the core's spaces.",
);
const TURNS: Family = Family::times(
    "roundhouse_core_turn_duration_seconds",
    CORE,
    "Time between two looks at the ring, waiting aside.",
);
const STALLS: Family =
    Family::counter("roundhouse_core_stalls_total", CORE, "Turns of 10 ms or more.");
pub const SILENCE: Family = Family::gauge(
    "roundhouse_core_unresponsive_seconds",
    CORE,
    "How long the core has left a request for its counters unanswered.",
);
const BATCHES: Family = Family::sizes(
    "roundhouse_wal_batch_bytes",
    CORE,
    "Size of a batch of the spaces' log, before padding.",
);
pub const SYNC_TIMES: Family = Family::times(
    "roundhouse_wal_sync_duration_seconds",
    CORE,
    "Time to write and sync a batch of the spaces' log.",
);
const SYNCING: Family = Family::counter(
    "roundhouse_wal_syncing_seconds_total",
    CORE,
    "Time in which the spaces' log had a sync under way.",
);
const WRITTEN: Family = Family::counter(
    "roundhouse_wal_written_bytes_total",
    CORE,
    "Bytes written to the spaces' log, padding included.",
);
const FULL: Family =
    Family::gauge("roundhouse_wal_full", CORE, "1 while the spaces' log cannot grow.");

#[derive(Default)]
pub struct Sample {
    meters: Meters,
    wal: LogMeters,
    space_requests: u64,
    busy: Duration,
    cpu_wait: Option<Duration>,
}

impl Sample {
    pub fn take(core: &Core) -> Self {
        Self {
            meters: core.meters(),
            wal: core.wal_meters(),
            space_requests: core.space_requests(),
            busy: core.io.cpu_time(),
            cpu_wait: process::thread_cpu_wait(),
        }
    }

    pub fn read(&self, core: &str, readings: &mut Readings) {
        let (Self { meters, wal, .. }, core) = (self, &[core]);
        for (at, operation) in OPERATIONS.into_iter().enumerate() {
            let answered = meters.latencies[at].count() as f64;
            readings.add(&REQUESTS, &[operation], answered);
            readings.add(&ERRORS, &[operation], meters.errors[at] as f64);
            readings.add_all(&LATENCY, &[operation], &meters.latencies[at]);
            readings.add(&ANSWERED, core, answered);
        }
        readings.add(&BUSY, core, self.busy.as_secs_f64());
        if let Some(wait) = self.cpu_wait {
            readings.add(&CPU_WAIT, core, wait.as_secs_f64());
        }
        readings.add(&EXECUTED, core, self.space_requests as f64);
        readings.add_all(&TURNS, core, &meters.turns);
        readings.add(&STALLS, core, meters.stalls as f64);
        readings.add_all(&BATCHES, core, &wal.batch_bytes);
        readings.add_all(&SYNC_TIMES, core, &wal.sync_times);
        readings.add(&SYNCING, core, wal.syncing_time.as_secs_f64());
        readings.add(&WRITTEN, core, wal.written_bytes as f64);
        readings.add(&FULL, core, u8::from(wal.is_full).into());
    }
}

pub const PAGE: Page = Page {
    title: "Cores",
    figures: &[],
    panels: &[
        Panel::by("Busy", Share, Rate(&BUSY), "core", "CPU time of each core, kernel included"),
        Panel::by(
            "Waiting for the CPU",
            Share,
            Rate(&CPU_WAIT),
            "core",
            "Time lost to other threads on the same CPU",
        ),
        Panel::by(
            "Requests run",
            PerSecond,
            Rate(&EXECUTED),
            "core",
            "Plain requests, on the core that holds their space",
        ),
        Panel::by(
            "Turn time, p99",
            Seconds,
            Quantile(&TURNS, 0.99),
            "core",
            "A new request waits for the turn under way",
        ),
        Panel::by("Stalls", PerSecond, Rate(&STALLS), "core", "Turns of 10 ms or more"),
        Panel::by(
            "Replies",
            PerSecond,
            Rate(&ANSWERED),
            "core",
            "On the core that holds the connection",
        ),
        Panel::by(
            "WAL sync time, p99",
            Seconds,
            Quantile(&SYNC_TIMES, 0.99),
            "core",
            "Every write waits for one",
        ),
        Panel::by(
            "WAL batch size",
            Bytes,
            Mean(&BATCHES),
            "core",
            "What one sync commits, on average",
        ),
        Panel::by("WAL written", BytesPerSecond, Rate(&WRITTEN), "core", "Padding included"),
    ],
    table: Table {
        by: "core",
        columns: &[
            Figure::new("Busy", Share, Rate(&BUSY)),
            Figure::new("CPU wait", Share, Rate(&CPU_WAIT)),
            Figure::new("Requests run", PerSecond, Rate(&EXECUTED)),
            Figure::new("Turn p99", Seconds, Quantile(&TURNS, 0.99)),
            Figure::new("Stalls so far", Count, Level(&STALLS)),
            Figure::new("Syncs", PerSecond, Rate(&SYNC_TIMES)),
            Figure::new("Sync p99", Seconds, Quantile(&SYNC_TIMES, 0.99)),
            Figure::new("Batch size", Bytes, Mean(&BATCHES)),
        ],
        when_empty: "The cores are starting.",
    },
};

pub const STUCK: Rule = Rule {
    alert: "RoundhouseCoreStuck",
    severity: Severity::Critical,
    watches: Figure::new("Time that a core is stuck", Seconds, Level(&SILENCE)),
    by: Some("core"),
    limit: 3.0,
    minutes: 1,
    summary: "A core is stuck in one turn, and its spaces and connections wait.",
};

pub const WAL_FULL: Rule = Rule {
    alert: "RoundhouseWalFull",
    severity: Severity::Critical,
    watches: Figure::new("WALs out of room", Count, Level(&FULL)),
    by: None,
    limit: 0.0,
    minutes: 1,
    summary: "A write-ahead log cannot grow, so writes are about to be refused.",
};

pub const SLOW_SYNCS: Rule = Rule {
    alert: "RoundhouseSlowSyncs",
    severity: Severity::Warning,
    watches: Figure::new("WAL sync time, p99", Seconds, Quantile(&SYNC_TIMES, 0.99)),
    by: Some("core"),
    limit: 0.05,
    minutes: 10,
    summary: "The disk is slow to sync, and every write waits for it.",
};

pub const CPU: Resource = Resource {
    title: "CPU",
    used: Rate(&BUSY),
    by: Some("core"),
    limit: 0.8,
    advice: "A space or a category lives on one core, and Lua and SQL on the first. Spread the load over more of them, or send more requests at a time.",
};

pub const SHARED_CPU: Resource = Resource {
    title: "Waiting for a CPU",
    used: Rate(&CPU_WAIT),
    by: Some("core"),
    limit: 0.3,
    advice: "Other threads run on this core's CPU. Give each core a CPU of its own with `--cores`, and keep other programs off it.",
};

pub const SYNCS: Resource = Resource {
    title: "WAL syncs",
    used: Rate(&SYNCING),
    by: Some("core"),
    limit: 0.8,
    advice: "Writes spend their time waiting for the disk. More of them in flight would share each sync; only a faster disk shortens the wait.",
};
