//! Raises the server's alerts from the collector's status and the disk.

use std::path::{Path, PathBuf};
use std::time::Duration;

use roundhouse_alerts::{Alerts, Kind, Problem};
use roundhouse_formats::config;
use roundhouse_io::{host, side};
use roundhouse_logs::{Logs, Status};

const LOOK_EVERY_MIN: Duration = Duration::from_millis(100);
const LOOK_EVERY_MAX: Duration = Duration::from_secs(5);
/// The part of the disk that is left to logs, by `logs.max_disk` and `logs.disk_reserve`.
const SHARE: &str = "the logs' share of the disk";

/// Does nothing unless someone is to be told.
pub fn start(settings: &config::Alerts, data: &Path, logs: Logs) -> anyhow::Result<()> {
    if settings.email.0.is_empty() && settings.webhook.0.is_empty() && settings.smtp.is_none() {
        return Ok(());
    }
    let alerts = Alerts::start(settings, "server")?;
    alerts.remember_in(data.join("alerts.json"));
    let period = (settings.delay.0 / 4).clamp(LOOK_EVERY_MIN, LOOK_EVERY_MAX);
    side::runtime().spawn(watch(alerts, data.into(), logs, period));
    Ok(())
}

async fn watch(alerts: Alerts, data: PathBuf, logs: Logs, period: Duration) {
    logs.ready().await;
    let mut lost_before = 0;
    loop {
        tokio::time::sleep(period).await;
        let status = logs.status().await;
        let loud = status.destinations.iter().filter(|destination| !destination.is_quiet);
        let down = loud.filter_map(|it| {
            Some(Problem::new(&it.name, it.problem.as_ref().or(it.detour.as_ref())?))
        });
        alerts.set(Kind::DestinationDown, down.collect());

        let spools = status.categories.iter().filter(|it| it.backlog_bytes > 0).filter_map(|it| {
            let name = format!("category {}", String::from_utf8_lossy(&it.name));
            alerts.nearly_full(
                Kind::SpoolNearlyFull,
                &name,
                it.backlog_bytes,
                status.backlog_bytes_max,
            )
        });
        alerts.set(Kind::SpoolNearlyFull, spools.collect());
        alerts.set(Kind::DiskNearlyFull, Vec::from_iter(disk_problem(&alerts, &data, &status)));

        let searches = status.searches.iter();
        let found = searches.filter_map(|it| Some(Problem::new(&it.search.name, it.problem()?)));
        alerts.set(Kind::SearchMatches, found.collect());

        let lost =
            status.spool_bytes_lost - std::mem::replace(&mut lost_before, status.spool_bytes_lost);
        if lost > 0 {
            let cause = format!("{lost} bytes could not be read; the server's log names the file");
            alerts.report(Kind::FileLost, Problem::new("a spool that Scribe left", cause));
        }
    }
}

/// One problem under one name, so that a disk that goes on filling gives one alert.
fn disk_problem(alerts: &Alerts, data: &Path, status: &Status) -> Option<Problem> {
    let name = data.display().to_string();
    let nearly_full = |(used, total)| alerts.nearly_full(Kind::DiskNearlyFull, &name, used, total);
    let share = (status.segment_bytes, status.segment_bytes + status.disk_left_bytes);
    (status
        .out_of_room
        .as_ref()
        .map(|cause| Problem::new(&name, format!("logs are refused: {cause}"))))
    .or_else(|| nearly_full(host::disk_use(data).ok()?))
    .or_else(|| nearly_full(share).map(|problem| problem.within(SHARE)))
}
