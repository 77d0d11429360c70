//! This server's role in its replica set, and how far it or its replicas are behind.

use roundhouse_perf::monitor::Query::{Level, Rate};
use roundhouse_perf::monitor::{Family, Figure, Page, Panel, Readings, Rule, Severity, Table};
use roundhouse_perf::report::Unit::{Bytes, BytesPerSecond, Count, Seconds};
use roundhouse_replication::Hub;

const REPLICA: &[&str] = &["replica"];
/// The label under which a replica reports its own lag.
const OWN: &str = "this server";

const LEADER: Family =
    Family::gauge("roundhouse_leader", &[], "1 while this server is the one that takes writes.");
const TERM: Family =
    Family::gauge("roundhouse_replication_term", &[], "Grows with each election or promotion.");
const IN_SYNC: Family = Family::gauge(
    "roundhouse_replication_in_sync",
    &[],
    "Servers that have every acknowledged write, the leader included.",
);
const STOPPED: Family = Family::gauge(
    "roundhouse_replication_stopped",
    &[],
    "1 while a leader cannot commit, or a replica does not follow.",
);
const POSITION: Family = Family::counter(
    "roundhouse_replication_bytes_total",
    &[],
    "Bytes of the set's log that this server has written or applied.",
);
const LAG: Family = Family::gauge(
    "roundhouse_replication_lag_seconds",
    REPLICA,
    "Age of the oldest write that a replica lacks.",
);
const LAG_BYTES: Family =
    Family::gauge("roundhouse_replication_lag_bytes", REPLICA, "Log that a replica lacks.");

pub fn read(hub: &Hub, readings: &mut Readings) {
    let status = hub.status();
    let of_status = |read: fn(&_) -> f64, alone| status.as_ref().map_or(alone, read);
    readings.add(&LEADER, &[], u8::from(hub.is_leader()).into());
    readings.add(&TERM, &[], of_status(|it| it.term.into(), 0.0));
    readings.add(&IN_SYNC, &[], of_status(|it| it.in_sync as f64, 1.0));
    readings.add(&STOPPED, &[], of_status(|it| u8::from(!it.is_working).into(), 0.0));
    readings.add(&POSITION, &[], of_status(|it| it.position as f64, 0.0));
    readings.add(&LAG, &[OWN], of_status(|it| it.lag.as_secs_f64(), 0.0));
    readings.add(&LAG_BYTES, &[OWN], of_status(|it| it.lag_bytes as f64, 0.0));
    for replica in status.iter().flat_map(|status| &status.replicas) {
        readings.add(&LAG, &[&replica.address], replica.lag.as_secs_f64());
        readings.add(&LAG_BYTES, &[&replica.address], replica.lag_bytes as f64);
    }
}

pub const PAGE: Page = Page {
    title: "Replication",
    figures: &[
        Figure::new("Leads", Count, Level(&LEADER)),
        Figure::new("Term", Count, Level(&TERM)),
        Figure::new("In sync", Count, Level(&IN_SYNC)),
        Figure::new("Replicated", BytesPerSecond, Rate(&POSITION)),
    ],
    panels: &[
        Panel::by("Lag", Seconds, Level(&LAG), "replica", "Age of the oldest write that it lacks"),
        Panel::by(
            "Log behind",
            Bytes,
            Level(&LAG_BYTES),
            "replica",
            "Past replication.keep, it is copied anew",
        ),
        Panel::of(
            "Members",
            Count,
            &[("in sync", Level(&IN_SYNC)), ("stopped", Level(&STOPPED))],
            "With one in sync, no other can take over",
        ),
        Panel::of("Log", BytesPerSecond, &[("replicated", Rate(&POSITION))], "Written, or applied"),
    ],
    table: Table {
        by: "replica",
        columns: &[
            Figure::new("Lag", Seconds, Level(&LAG)),
            Figure::new("Log behind", Bytes, Level(&LAG_BYTES)),
        ],
        when_empty: "This server has no replicas. Start one with `roundhouse serve --replica-of`.",
    },
};

pub const LAGGING: Rule = Rule {
    alert: "RoundhouseReplicaLag",
    severity: Severity::Warning,
    watches: Figure::new("Replica lag", Seconds, Level(&LAG)),
    by: Some("replica"),
    limit: 30.0,
    minutes: 2,
    summary: "A replica is far behind its leader, and cannot take over without losing writes.",
};

pub const HALTED: Rule = Rule {
    alert: "RoundhouseReplicationStopped",
    severity: Severity::Critical,
    watches: Figure::new("Replication stopped", Count, Level(&STOPPED)),
    by: None,
    limit: 0.0,
    minutes: 1,
    summary: "A leader cannot commit, or a replica has no leader. `roundhouse status` says why.",
};
