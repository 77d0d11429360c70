//! The volumes that this process has mounted, each served by a thread of its own.

mod requests;
mod session;
mod sharing;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use roundhouse_formats::config::Mount;
use roundhouse_io::fuse::{self, Device};
use roundhouse_io::socket::off_core;
use roundhouse_io::{At, Fault, cache, executor, folder};

use self::session::Session;
use crate::control::{Call, Listener, on_core};
use crate::tasks::unless;
use crate::{Errno, Setup, Stats, Volume, volume_dir};

const STATS_PERIOD: Duration = Duration::from_millis(500);
/// How long a mount that is told to stop lets the kernel write out mapped pages.
const WRITE_OUT_TIME: Duration = Duration::from_secs(20);
/// And how long it then serves programs that still have files open.
const LINGER: Duration = Duration::from_secs(1);

/// Why a mount did not end well.
#[derive(Debug)]
pub enum Ending {
    /// The local disk is sound, but the bucket lacks something.
    Unfinished(Fault),
    /// What the local disk holds is unknown, so the process must stop.
    Fatal(Fault),
}

struct Mounted {
    dir: PathBuf,
    name: String,
    stats: Stats,
    stop: Option<oneshot::Sender<()>>,
}

static MOUNTS: Mutex<Vec<Mounted>> = Mutex::new(Vec::new());
static UNMOUNTED: Condvar = Condvar::new();

fn mounts() -> MutexGuard<'static, Vec<Mounted>> {
    MOUNTS.lock().expect("no panic under this lock")
}

/// The name and the counters of each mounted volume, at most half a second old.
pub fn stats() -> Vec<(String, Stats)> {
    mounts().iter().map(|mounted| (mounted.name.clone(), mounted.stats)).collect()
}

/// Unmounts and closes every volume, and returns once each has had its `ended` called.
pub fn stop_all() {
    let mut mounts = mounts();
    mounts.iter_mut().for_each(|mounted| mounted.stop = None);
    drop(UNMOUNTED.wait_while(mounts, |mounts| !mounts.is_empty()));
}

/// Mounts a volume of the data folder, making it if need be, and returns once it is served. `ended`
/// is called when it is no longer. The stop signals must be held already.
pub fn start(
    data: &Path,
    settings: Mount,
    ended: impl FnOnce(Result<(), Ending>) + Send + 'static,
) -> Result<(), Fault> {
    start_boxed(data, settings, Box::new(ended))
}

/// Not generic, so that the whole volume is not compiled again for each caller.
fn start_boxed(
    data: &Path,
    mut settings: Mount,
    ended: Box<dyn FnOnce(Result<(), Ending>) + Send>,
) -> Result<(), Fault> {
    let (point, dir) = (settings.path.clone(), volume_dir(data, &settings.volume));
    fuse::unmount_dead(&point).at("clear the dead mount at", &point)?;
    settings.path = point.canonicalize().at("mount at", &point)?;
    std::fs::read_dir(&settings.path).at("mount at", &point)?;
    let hidden = || {
        Fault::Unusable(format!("a mount at {} would hide the volume's own files", point.display()))
    };
    let is_hidden =
        |path: &Path| path.canonicalize().is_ok_and(|it| it.starts_with(&settings.path));
    let bucket = match &settings.bucket {
        Some(roundhouse_formats::config::BucketUrl::Folder(folder)) => folder,
        _ => &dir,
    };
    if std::path::absolute(&dir).at("find", &dir)?.ancestors().chain([&**bucket]).any(is_hidden) {
        return Err(hidden());
    }
    let lock = folder::lock(&dir)?;
    let dir = dir.canonicalize().at("find", &dir)?;
    let cpus = executor::allowed_cpus().at("find the CPUs for", &dir)?;

    let (started, outcome) = std::sync::mpsc::channel();
    let thread = std::thread::Builder::new().name("volume".into()).spawn(move || {
        let mut started = Some(started);
        // A thread that a core starts has only that core's CPU.
        let result = executor::allow_cpus(&cpus).at("find the CPUs for", &dir).and_then(|()| {
            on_core(&dir, async |io| {
                let announce = || drop(started.take().map(|started| started.send(Ok(()))));
                let cpus = cpus.into_iter().take(cache::FILES).collect();
                let setup = Setup { cpus, ..Setup::new(io, &dir, settings) };
                setup
                    .run(async |volume| {
                        Ok(serve(&volume, &dir, announce).await.and(volume.close().await))
                    })
                    .await
            })
        });
        drop(lock);
        match started {
            Some(started) => drop(started.send(result.flatten())),
            None => {
                ended(result.map_err(Ending::Fatal).and_then(|it| it.map_err(Ending::Unfinished)))
            }
        }
        mounts().retain(|mounted| mounted.dir != dir);
        UNMOUNTED.notify_all();
    });
    thread.at("start a thread for", &point)?;
    outcome.recv().expect("the thread says how its start went")
}

async fn serve(volume: &Rc<Volume>, dir: &Path, announce: impl FnOnce()) -> Result<(), Fault> {
    let Mount { path: point, volume: name, allow_other, read_only, .. } = &volume.settings;
    let (_listener, calls) = Listener::bind(dir)?;
    let options = format!(
        "fsname={name},subtype=roundhouse,default_permissions,noatime,{}{}",
        if *read_only { "ro" } else { "rw" },
        if *allow_other { ",allow_other" } else { "" },
    );
    let root = volume
        .make_subdir()
        .await
        .map_err(|it| if it == Errno::EROFS { Errno::ENOENT } else { it });
    let root = root.map_err(std::io::Error::from).at("find the subdir", &volume.settings.subdir)?;
    let session =
        Session::new(volume.clone(), Device::mount(point, &options).at("mount at", point)?, root);
    let (stop, stopped) = oneshot::channel();
    let (name, stats) = (name.to_string(), volume.stats().await);
    mounts().push(Mounted { dir: dir.into(), name, stats, stop: Some(stop) });
    volume.tasks.spawn(publish_stats(volume.clone(), dir.into()));
    volume.tasks.spawn(session.clone().keep_forgetting());
    volume.tasks.spawn(answer_calls(session.clone(), calls));

    let stopping = async {
        // Only its being dropped is ever heard.
        match volume.mirror() {
            Some(mirror) => drop(unless(mirror.lost(), stopped).await),
            None => drop(stopped.await),
        }
        let (io, synced, unmounted) = (&volume.io, point.clone(), point.clone());
        unless(io.sleep(WRITE_OUT_TIME), off_core(move || fuse::write_out(&synced))).await;
        if let Err(error) = off_core(move || fuse::unmount(&unmounted)).await {
            tracing::warn!("cannot unmount {}: {error}", point.display());
        }
        io.sleep(LINGER).await;
    };
    let served = unless(stopping, session.serve(announce)).await;
    session.disconnect();
    served.unwrap_or(Ok(())).at("serve", point)
}

async fn publish_stats(volume: Rc<Volume>, dir: PathBuf) {
    loop {
        volume.io.sleep(STATS_PERIOD).await;
        let stats = volume.stats().await;
        mounts().iter_mut().filter(|it| it.dir == dir).for_each(|mounted| mounted.stats = stats);
    }
}

async fn answer_calls(session: Rc<Session>, calls: mpsc::UnboundedReceiver<Call>) {
    let answer = async |(request, caller): Call| {
        let mut changed = Vec::new();
        let answer = session.volume.answer(&request, &mut changed).await;
        session.invalidate(changed).await;
        drop(caller.send(answer));
    };
    calls.for_each_concurrent(None, answer).await;
}
