//! What belongs to no core: the process, its connections, its disk and its backups.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{SystemTime, UNIX_EPOCH};

use roundhouse_io::{Access, process};
use roundhouse_perf::monitor::Query::{Level, Ratio};
use roundhouse_perf::monitor::{Family, Figure, Query, Readings, Resource, Rule, Severity};
use roundhouse_perf::report::Unit::{Seconds, Share};
use roundhouse_store::Core;

use super::Monitor;

/// An empty file in the data folder, touched by each backup.
const BACKUP_MARK: &str = "last-backup";

const READY: Family = Family::gauge("roundhouse_ready", &[], "1 once recovery is over.");
const BUILD: Family = Family::gauge("roundhouse_build_info", &["version"], "Always 1.");
const STARTED: Family =
    Family::gauge("process_start_time_seconds", &[], "When the server started, in Unix time.");
pub const RESIDENT: Family =
    Family::gauge("process_resident_memory_bytes", &[], "Resident memory of the process.");
pub const MEMORY_USED: Family =
    Family::gauge("roundhouse_memory_used_bytes", &[], "Memory of all tuples and indexes.");
pub const MEMORY_PINNED: Family =
    Family::gauge("roundhouse_memory_pinned_bytes", &[], "Memory of the spaces that do not evict.");
pub const MEMORY_LIMIT: Family =
    Family::gauge("roundhouse_memory_limit_bytes", &[], "The limit for tuples and indexes.");
pub const CONNECTIONS: Family = Family::gauge("roundhouse_connections", &[], "Open connections.");
const ACCEPTED: Family =
    Family::counter("roundhouse_connections_accepted_total", &[], "Connections accepted.");
const DISK_USED: Family = Family::gauge(
    "roundhouse_disk_used_bytes",
    &[],
    "Bytes in use on the data folder's file system.",
);
const DISK_SIZE: Family = Family::gauge(
    "roundhouse_disk_size_bytes",
    &[],
    "Bytes in use there or available to the server.",
);
const BACKUP_AGE: Family = Family::gauge(
    "roundhouse_backup_age_seconds",
    &[],
    "Time since the last backup, or since the data folder was first served.",
);

pub const DISK_SHARE: Query = Ratio(&Level(&DISK_USED), &Level(&DISK_SIZE));

pub async fn read(monitor: &Monitor, readings: &mut Readings) {
    let Monitor { shared, census, started: (_, started), .. } = monitor;
    readings.add(&BUILD, &[env!("CARGO_PKG_VERSION")], 1.0);
    let data = shared.settings.data.clone();
    let on_disk =
        tokio::task::spawn_blocking(move || (process::disk_bytes(&data).ok(), last_backup(&data)));
    let (disk, backup) = on_disk.await.unwrap_or_default();
    let known = [
        (&READY, Some(u64::from(shared.progress().is_none()))),
        (&STARTED, started.duration_since(UNIX_EPOCH).ok().map(|since| since.as_secs())),
        (&RESIDENT, process::resident_bytes()),
        (&MEMORY_USED, Some(shared.memory().used() as u64)),
        (
            &MEMORY_PINNED,
            Some(shared.memory().used().saturating_sub(shared.memory().evictable()) as u64),
        ),
        (&MEMORY_LIMIT, Some(shared.memory().limit() as u64)),
        (&CONNECTIONS, Some(census.open.load(Relaxed) as u64)),
        (&ACCEPTED, Some(census.accepted.load(Relaxed) as u64)),
        (&DISK_USED, disk.map(|(used, _)| used)),
        (&DISK_SIZE, disk.map(|(used, available)| used + available)),
        (&BACKUP_AGE, backup.map(|time| time.elapsed().unwrap_or_default().as_secs())),
    ];
    for (family, value) in known {
        value.inspect(|&value| readings.add(family, &[], value as f64));
    }
}

fn last_backup(data: &Path) -> Option<SystemTime> {
    // The lock file is made at the first start, and never written.
    [BACKUP_MARK, "lock"].iter().find_map(|name| data.join(name).metadata().ok()?.modified().ok())
}

pub async fn note_backup(core: &Core) {
    let mark = core.shared.settings.data.join(BACKUP_MARK);
    if let Err(error) = core.io.open(&mark, Access::Create).await {
        tracing::warn!(file = %mark.display(), %error, "cannot note the time of the backup");
    }
}

pub const DISK_FULL: Rule = Rule {
    alert: "RoundhouseDiskNearlyFull",
    severity: Severity::Warning,
    watches: Figure::new("Disk in use", Share, DISK_SHARE),
    by: None,
    limit: 0.9,
    minutes: 5,
    summary: "The data folder's disk is nearly full. Once it is, writes are refused.",
};

pub const BACKUP_OLD: Rule = Rule {
    alert: "RoundhouseBackupOld",
    severity: Severity::Warning,
    watches: Figure::new("Time without a backup", Seconds, Level(&BACKUP_AGE)),
    by: None,
    // A daily backup may be two hours late.
    limit: 26.0 * 3600.0,
    minutes: 15,
    summary: "No backup has been taken for more than a day.",
};

pub const DISK: Resource = Resource {
    title: "Disk space",
    used: DISK_SHARE,
    by: None,
    limit: 0.95,
    advice: "On a full disk writes are refused. Free some space, or grow the file system.",
};
