//! The life of the server process: claim the folder and the ports, start the cores, recover, serve
//! until a signal, drain and close.

use std::future::poll_fn;
use std::io::Write;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::channel::oneshot;
use futures::future::join_all;
use roundhouse_cores::{Address as MailAddress, Mailbox};
use roundhouse_formats::config::{Address, Declarations};
use roundhouse_io::process::{self, StopSignals};
use roundhouse_io::ring::Sockets;
use roundhouse_io::tls::ServerTls;
use roundhouse_io::{Fault, Io, executor, folder, listener};
use roundhouse_spaces::schema::ids;
use roundhouse_store::{Core, Seat, Settings, Shared};

use crate::network::{Census, Control, Listener, Network};
use crate::{Shard, http, password};

/// In the data folder. Whoever can open it is `admin`.
pub const ADMIN_SOCKET: &str = "admin.sock";
/// Descriptors that connections leave for logs and snapshots, per core.
const RESERVED_FILES: u64 = 64;
/// Time for the kernel to deliver the last replies before exit resets the connections.
const LINGER: Duration = Duration::from_millis(20);

pub struct Options {
    pub store: Settings,
    /// The CPU of each core.
    pub cpus: Vec<usize>,
    pub listen: Vec<Address>,
    pub listen_tls: Vec<(Address, ServerTls)>,
    pub http: Vec<Address>,
    pub connections_max: usize,
    pub declarations: Declarations,
    pub admin_password: Option<String>,
}

/// What only the first core needs.
struct Lead {
    declarations: Declarations,
    admin_password: Option<String>,
    /// For each core, its copies of the listening sockets.
    listeners: Vec<Vec<Listener>>,
    announcement: String,
    stop: oneshot::Receiver<()>,
}

/// Returns only if the server cannot start. Otherwise a core ends the process.
pub fn serve(options: Options) -> anyhow::Result<()> {
    let allowed = executor::allowed_cpus()?;
    if let Some(cpu) = options.cpus.iter().find(|cpu| !allowed.contains(cpu)) {
        bail!("CPU {cpu} is not among those that this process may use: {allowed:?}");
    }
    let signals = StopSignals::hold()?;
    let files_left = process::raise_file_limit()?
        .saturating_sub(RESERVED_FILES * (options.cpus.len() as u64 + 1));
    let open_max = options.connections_max.min(files_left.max(1) as usize);
    let _lock = folder::lock(&options.store.data)?;
    let bind = |address: &Address| {
        listener::bind(address).with_context(|| format!("cannot listen on {address}"))
    };
    let iproto = options.listen.iter().map(bind).collect::<anyhow::Result<Vec<_>>>()?;
    let secure = options.listen_tls.iter().map(|(address, tls)| Ok((bind(address)?, tls)));
    let secure = secure.collect::<anyhow::Result<Vec<_>>>()?;
    let http = options.http.iter().map(bind).collect::<anyhow::Result<Vec<_>>>()?;
    let shared = executor::run(None, async |ring| {
        Shared::open(&(Rc::new(ring) as Io), options.store).await
    })?
    .map_err(|fault| anyhow::Error::msg(fault.with_advice()))?;
    let admin_path = shared.settings.data.join(ADMIN_SOCKET);
    let admin = listener::bind_private(&admin_path)
        .with_context(|| format!("cannot listen on {}", admin_path.display()))?;

    let named = iproto
        .iter()
        .map(|(_, address)| ("iproto", address))
        .chain(secure.iter().map(|((_, address), _)| ("iproto+tls", address)))
        .chain(http.iter().map(|(_, address)| ("http", address)));
    let announcement = named
        .map(|(protocol, address)| format!("listening {protocol} {address}\n"))
        .collect::<String>()
        + "ready\n";
    let sockets = || {
        iproto
            .iter()
            .map(|(socket, _)| (socket, ids::GUEST, None))
            .chain(secure.iter().map(|((socket, _), tls)| (socket, ids::GUEST, Some(*tls))))
            .chain([(&admin, ids::ADMIN, None)])
    };
    let copies = |_| {
        sockets()
            .map(|(socket, user, tls)| {
                Ok(Listener { socket: socket.try_clone()?, user, tls: tls.cloned() })
            })
            .collect()
    };
    let listeners = options.cpus.iter().map(copies).collect::<std::io::Result<_>>()?;
    http::start(http, &shared)?;

    let (stop_sender, stop) = oneshot::channel();
    let mut lead = Some(Lead {
        declarations: options.declarations,
        admin_password: options.admin_password,
        listeners,
        announcement,
        stop,
    });
    let census = Arc::new(Census { accepted: 0.into(), open: 0.into(), open_max });
    let seats = shared.seats().into_iter().zip(MailAddress::for_cores(options.cpus.len()));
    for (number, ((seat, address), cpu)) in seats.zip(options.cpus).enumerate() {
        let (lead, census) = (lead.take(), census.clone());
        std::thread::Builder::new().name(format!("core-{number}")).spawn(move || {
            let Err(error) = run_core(cpu, seat, address, census, lead);
            fail(&error);
        })?;
    }

    signals.wait()?;
    // Stopping during recovery is as harmless as a crash there. A second signal stops at once.
    if shared.progress().is_none() && stop_sender.send(()).is_ok() {
        tracing::info!("stopping");
        signals.wait()?;
    }
    std::process::exit(0);
}

fn fail(error: &dyn std::fmt::Display) -> ! {
    // Holding standard error keeps other cores from reporting the same failure.
    let mut stderr = std::io::stderr().lock();
    let _ = writeln!(stderr, "error: {error}");
    std::process::exit(1);
}

fn run_core(
    cpu: usize,
    seat: Seat,
    address: MailAddress<Control>,
    census: Arc<Census>,
    lead: Option<Lead>,
) -> std::io::Result<std::convert::Infallible> {
    executor::run(Some(cpu), async |ring| {
        let (core, control) = (Core::new(seat, Rc::new(ring.clone())), Rc::new(address.open()));
        if let Some(lead) = lead {
            core.spawn(lead.run(core.clone(), control.clone()));
        }
        let mut network = Network::new(Shard::new(core), Sockets::new(ring)?, control, census);
        poll_fn(|context| {
            network.turn(context).unwrap_or_else(|fault| fail(&fault.with_advice()));
            Poll::Pending
        })
        .await
    })?
}

impl Lead {
    async fn run(self, core: Rc<Core>, control: Rc<Mailbox<Control>>) -> Result<(), Fault> {
        let generated = || password::generate(&core.shared.settings.data, core.io.random());
        core.start(&self.declarations, || self.admin_password.clone().map_or_else(generated, Ok))
            .await?;
        if self
            .admin_password
            .is_some_and(|given| !password::is_admins(&core.catalog().schema, &given))
        {
            tracing::warn!(
                "ROUNDHOUSE_ADMIN_PASSWORD is not the password of admin; it counts only on the first start"
            );
        }
        self.listeners
            .into_iter()
            .enumerate()
            .for_each(|(number, listeners)| control.send(number, Control::Listen(listeners)));
        // No one may be reading, which is no reason to stop.
        let _ = std::io::stdout().write_all(self.announcement.as_bytes());

        let _ = self.stop.await;
        join_all((0..control.cores()).map(|number| {
            let (done, drained) = oneshot::channel();
            control.send(number, Control::Drain(done));
            drained
        }))
        .await;
        core.close().await?;
        core.io.sleep(LINGER).await;
        std::process::exit(0);
    }
}
