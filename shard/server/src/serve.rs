//! The life of the process: the first core runs a Lua program, which opens the store and so starts
//! the other cores; all serve until a signal or `os.exit`, then drain and close.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::bail;
use futures::channel::oneshot;
use roundhouse_formats::config::{Address, Declarations};
use roundhouse_formats::msgpack::Value;
use roundhouse_io::executor;
use roundhouse_io::process::StopSignals;
use roundhouse_io::tls::ServerTls;

use sd_notify::NotifyState;

use crate::first_core::FirstCore;
use crate::log;

/// In the data folder. Whoever can open it is `admin`.
pub const ADMIN_SOCKET: &str = "admin.sock";

/// What is not an option of `box.cfg`.
pub struct Options {
    /// As `shard/lua/src/runtime/program.lua` describes it.
    pub program: Value,
    /// A service says when it is ready, logs its routine, and gives its owner a socket and a
    /// password. A script gets only what it asks for.
    pub is_service: bool,
    /// The CPU of each core.
    pub cpus: Vec<usize>,
    pub listen_tls: Vec<(Address, ServerTls)>,
    pub http: Vec<Address>,
    pub http_tls: Vec<(Address, ServerTls)>,
    /// The DNS names under which browsers reach it.
    pub http_hosts: Vec<String>,
    /// A script collects no logs.
    pub logs: Option<crate::LogOptions>,
    pub fronts: Vec<crate::FrontPort>,
    /// Given with `logs`, and only then.
    pub replication: Option<crate::ReplicationOptions>,
    pub alerts: roundhouse_formats::config::Alerts,
    pub mounts: Vec<roundhouse_formats::config::Mount>,
    pub connections_max: usize,
    pub wal_fsync_delay: Option<Duration>,
    pub snapshot_log_bytes: u64,
    pub declarations: Declarations,
    pub admin_password: Option<String>,
}

/// Returns only if the first core cannot start. Otherwise a core ends the process.
pub fn serve(options: Options) -> anyhow::Result<()> {
    let allowed = executor::allowed_cpus()?;
    if let Some(cpu) = options.cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        bail!("CPU {cpu} is not among those that this process may use: {allowed:?}");
    }
    if !options.is_service {
        log::hush();
    }
    let logs = options.logs.as_ref().map(|logs| logs.opened.clone());
    let signals = StopSignals::hold()?;
    let signals = if logs.is_some() { signals.with_reload()? } else { signals };
    let ((stop_sender, stop), is_open) = (oneshot::channel(), Arc::new(AtomicBool::new(false)));
    let open_flag = is_open.clone();
    start_core(0, options.cpus[0], move |ring| async move {
        FirstCore::new(ring, options, open_flag).run(stop).await
    })?;

    signals.wait_reloading(|| {
        if let Some(logs) = logs.as_ref().and_then(|logs| logs.get().cloned()) {
            drop(roundhouse_io::side::run(async move { logs.reload().await }));
        }
    })?;
    // Stopping during recovery is as harmless as a crash there. A second signal stops at once.
    if is_open.load(Ordering::SeqCst) && stop_sender.send(()).is_ok() {
        tracing::info!("stopping");
        tell_systemd(NotifyState::Stopping);
        signals.wait()?;
    }
    roundhouse_io::process::exit(0);
}

pub(crate) fn start_core<F: Future<Output = anyhow::Result<std::convert::Infallible>>>(
    number: usize,
    cpu: usize,
    run: impl FnOnce(Rc<roundhouse_io::ring::Ring>) -> F + Send + 'static,
) -> std::io::Result<()> {
    let thread = std::thread::Builder::new().name(format!("core-{number}"));
    let body = move || {
        let Err(error) = executor::run(Some(cpu), run).unwrap_or_else(|error| fail(&error));
        fail(&error);
    };
    thread.spawn(body).map(drop)
}

/// Prints `lines`, then says to whoever started the process that it is ready.
pub fn announce(lines: &str) {
    // No one may be reading, which is no reason to stop.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), format!("{lines}ready\n").as_bytes());
    tell_systemd(NotifyState::Ready);
}

/// Does nothing unless systemd started the process and waits to hear from it.
pub(crate) fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

pub(crate) fn fail(error: &dyn std::fmt::Display) -> ! {
    // Holding standard error keeps other cores from reporting the same failure.
    let _stderr = log::last_words(&format_args!("{error:#}"));
    std::process::exit(1);
}
