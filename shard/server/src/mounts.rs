//! The volumes that a server holds mounted.

use std::io;
use std::path::PathBuf;

use roundhouse_files::mount;
use roundhouse_formats::config::Mount;
use roundhouse_io::socket::off_core;

use crate::serve::fail;

/// Returns once all are mounted. If one cannot be, or later fails, the process ends.
pub async fn start(data: PathBuf, mounts: Vec<Mount>) {
    for settings in mounts {
        let (data, point) = (data.clone(), settings.path.clone());
        let ended = move |outcome| match outcome {
            Ok(()) => tracing::info!("{} is unmounted", point.display()),
            Err(mount::Ending::Unfinished(fault)) => tracing::error!("{fault}"),
            Err(mount::Ending::Fatal(fault)) => fail(&fault),
        };
        let started =
            off_core(move || mount::start(&data, settings, ended).map_err(io::Error::other));
        if let Err(error) = started.await {
            stop().await;
            fail(&error);
        }
    }
}

pub async fn stop() {
    let stop = || {
        mount::stop_all();
        Ok(())
    };
    if !mount::stats().is_empty()
        && let Err(error) = off_core(stop).await
    {
        tracing::error!("cannot unmount the volumes: {error}");
    }
}
