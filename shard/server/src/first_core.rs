//! The first core's thread. It begins with only fibers, and becomes a core when Lua opens the store.

use std::cell::{Cell, OnceCell, RefCell};
use std::convert::Infallible;
use std::future::{pending, poll_fn};

use std::path::PathBuf;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use futures::channel::oneshot;
use futures::future::{join_all, select};
use roundhouse_cores::{Address as MailAddress, Fibers, Mailbox};
use roundhouse_formats::config::{Address, WalMode};
use roundhouse_formats::msgpack::Value;
use roundhouse_formats::stored::membership::Membership;
use roundhouse_formats::{Code, Result};
use roundhouse_io::log::Durability;
use roundhouse_io::ring::{Ring, Sockets};
use roundhouse_io::{Fault, folder, process};
use roundhouse_logs::Logs;
use roundhouse_lua::runtime::{Host, Runtime, StoreOptions};
use roundhouse_replication::{Hub, MEMBERSHIP, prepare};
use roundhouse_store::{Core, Database, Settings, Shared};

use crate::listeners::{self, Bound, Listeners};
use crate::logs::login::Logins;
use crate::monitor::{Guard, Monitor};
use crate::network::{Census, Control, Network};
use crate::procedures::Procedures;
use crate::replication::{self, Member};
use crate::serve::{announce, fail, start_core};
use crate::shard::instance_name;
use crate::{ADMIN_SOCKET, LogOptions, Options, Shard, http, log, logs, password};

/// Descriptors that connections leave for logs and snapshots, per core.
const RESERVED_FILES: u64 = 64;
/// Time for the kernel to deliver the last replies before exit resets the connections.
const LINGER: Duration = Duration::from_millis(20);
const SHUTDOWN_TRIGGERS_TIME_MAX: Duration = Duration::from_secs(3);

type Place = (roundhouse_replication::Settings, Option<Membership>);

/// What there is once the store is open.
struct Opened {
    procedures: Rc<Procedures>,
    control: Rc<Mailbox<Control>>,
    census: Arc<Census>,
    member: Option<Rc<Member>>,
    /// Each with the name of its protocol.
    http: Vec<(&'static str, Address)>,
    _lock: std::fs::File,
}

pub struct FirstCore {
    ring: Rc<Ring>,
    fibers: Rc<Fibers>,
    options: Options,

    lua: OnceCell<&'static Runtime>,
    /// Out of its cell during a turn.
    network: Cell<Option<Box<Network>>>,
    opened: OnceCell<Opened>,
    has_recovered: Arc<AtomicBool>,
    listeners: RefCell<Listeners>,
    program_has_ended: Cell<bool>,
    exit_status: Cell<Option<i32>>,
}

impl FirstCore {
    pub fn new(ring: Rc<Ring>, options: Options, has_recovered: Arc<AtomicBool>) -> Rc<Self> {
        Rc::new(Self {
            fibers: Fibers::new(Rc::new(ring.clone())),
            ring,
            options,

            lua: OnceCell::new(),
            network: Cell::new(None),
            opened: OnceCell::new(),
            has_recovered,
            listeners: RefCell::default(),
            program_has_ended: Cell::new(false),
            exit_status: Cell::new(None),
        })
    }

    pub async fn run(self: Rc<Self>, signal: oneshot::Receiver<()>) -> anyhow::Result<Infallible> {
        let lua = Runtime::new(self.fibers.clone(), self.clone())
            .map_err(|error| anyhow!("cannot start Lua: {error}"))?;
        let this = self.clone();
        self.lua.get_or_init(|| lua).run_program(self.options.program.clone(), move |result| {
            this.program_has_ended.set(true);
            match result {
                Ok(()) => this.announce(),
                Err(error) => {
                    drop(log::last_words(&error));
                    this.exit(1);
                }
            }
        });
        let mut ending = pin!(self.end(lua, signal));
        poll_fn(|context| {
            self.turn(context);
            ending.as_mut().poll(context)
        })
        .await
    }

    fn turn(&self, context: &mut Context<'_>) {
        if let Some(mut network) = self.network.take() {
            network.turn(context);
            return self.network.set(Some(network));
        }
        self.fibers.poll(context);
        if self.opened.get().is_some() {
            context.waker().wake_by_ref();
        }
    }

    /// Waits for a reason to end the process, and ends it. It is polled after every turn.
    async fn end(
        &self,
        lua: &Runtime,
        signal: oneshot::Receiver<()>,
    ) -> anyhow::Result<Infallible> {
        let is_over = poll_fn(|_| {
            let is_idle = self.program_has_ended.get()
                && self.opened.get().is_none()
                && self.fibers.alive() == 0;
            let is_over = is_idle || self.exit_status.get().is_some();
            if is_over { Poll::Ready(()) } else { Poll::Pending }
        });
        select(pin!(is_over), signal).await;
        let (io, (sender, triggers)) = (self.fibers.io(), oneshot::channel());
        lua.shut_down(move |result| {
            result
                .unwrap_or_else(|error| tracing::error!("an on_shutdown trigger failed: {error}"));
            let _ = sender.send(());
        });
        select(triggers, io.sleep(SHUTDOWN_TRIGGERS_TIME_MAX)).await;
        let status = self.exit_status.get();
        let Some(opened) = self.opened.get().filter(|_| self.has_recovered.load(Ordering::SeqCst))
        else {
            roundhouse_io::process::exit(status.unwrap_or(0));
        };
        let (core, control) = (opened.procedures.core().clone(), opened.control.clone());
        let public = self.listeners.borrow_mut().take_others(&[]);
        let (logs, member) = (self.logs(), opened.member.clone());
        logs.iter().for_each(Logs::refuse_calls);
        opened.procedures.core().spawn(async move {
            // After `os.exit` a drain would wait for the request that called it.
            if status.is_none() {
                tell_all(&control, Control::Drain).await;
            }
            crate::mounts::stop().await;
            let closing = async {
                if let Some(logs) = logs {
                    logs.close().await?;
                }
                core.close().await
            };
            match member {
                Some(member) => member.hub.close(&core, closing).await?,
                None => closing.await?,
            }
            if status.is_none() {
                core.io.sleep(LINGER).await;
            }
            public.into_iter().for_each(Bound::close);
            roundhouse_io::process::exit(status.unwrap_or(0));
        });
        opened.procedures.core().wake();
        pending().await
    }

    fn member(&self) -> Option<&Rc<Member>> {
        self.opened.get()?.member.as_ref()
    }

    fn logs(&self) -> Option<Logs> {
        self.options.logs.as_ref()?.opened.get().cloned()
    }

    fn announce(&self) {
        let Some(opened) = self.opened.get().filter(|_| self.options.is_service) else { return };
        let [plain, secure] = [false, true].map(|tls| self.listeners.borrow().addresses(tls));
        let lines = |protocol, addresses: &[Address]| -> String {
            addresses.iter().map(|address| format!("listening {protocol} {address}\n")).collect()
        };
        let text = lines("iproto", &plain)
            + &lines("iproto+tls", &secure)
            + &String::from_iter(
                self.listeners
                    .borrow()
                    .without_login()
                    .map(|(name, address)| lines(name, std::slice::from_ref(address))),
            )
            + &String::from_iter(
                opened
                    .http
                    .iter()
                    .map(|(name, address)| lines(name, std::slice::from_ref(address))),
            );
        announce(&text);
        let Settings { data, cores, .. } = &opened.procedures.core().shared.settings;
        tracing::info!(version = env!("CARGO_PKG_VERSION"), cores, data = %data.display(), "ready");
    }

    fn settings(&self, store: &StoreOptions) -> anyhow::Result<Settings> {
        let durability = match (store.wal_mode, self.options.wal_fsync_delay) {
            (WalMode::Fsync, None) => Some(Durability::Synced),
            (WalMode::None, None) => None,
            (WalMode::None, _) => bail!("wal_fsync_delay has no meaning when wal_mode is none"),
            (_, sync_every) => Some(Durability::Written { sync_every }),
        };
        Ok(Settings {
            // A program may change its working directory.
            data: std::path::absolute(&store.data)?,
            cores: self.options.cpus.len(),
            durability,
            memory_bytes: store.memory_bytes,
            tuple_bytes_max: store.tuple_bytes_max,
            snapshot_log_bytes: self.options.snapshot_log_bytes,
            snapshot_interval: None,
            first_segment_bytes: Settings::FIRST_SEGMENT_BYTES,
        })
    }

    /// Copies or repairs the folder of a member of a replica set.
    fn find_place_in_set(&self, store: &Settings) -> anyhow::Result<Option<Place>> {
        let Some(options) = &self.options.replication else {
            let is_member = store.data.join(MEMBERSHIP).exists();
            ensure!(
                !is_member,
                "{} is in a replica set, so only `roundhouse serve` opens it",
                store.data.display()
            );
            return Ok(None);
        };
        let obstacle = replication::obstacle(store, &self.options.mounts);
        let settings = roundhouse_replication::Settings { obstacle, ..options.settings.clone() };
        let membership = self.fibers.block_on(prepare(self.fibers.io(), &settings, &store.data));
        Ok(Some((settings, membership.map_err(|fault| anyhow::Error::msg(fault.with_advice()))?)))
    }

    /// Claims the folder and the ports, and starts the cores.
    fn start_cores(&self, store: &StoreOptions) -> anyhow::Result<Opened> {
        let (options, settings) = (&self.options, self.settings(store)?);
        let files_left = process::raise_file_limit()?
            .saturating_sub(RESERVED_FILES * (options.cpus.len() as u64 + 1));
        let open_max = options.connections_max.min(files_left.max(1) as usize);
        let _lock = folder::lock(&settings.data)?;
        let place = self.find_place_in_set(&settings)?;
        self.listeners.borrow_mut().add(&store.listen)?;
        for (address, tls) in &options.listen_tls {
            self.listeners.borrow_mut().add_secure(address, tls)?;
        }
        for port in &options.fronts {
            self.listeners.borrow_mut().add_front(port)?;
        }
        let mut datagrams = Vec::new();
        for port in options.logs.iter().flat_map(|logs| &logs.ports) {
            datagrams.extend(self.listeners.borrow_mut().add_log_port(port)?);
        }
        let plain = options.http.iter().map(|address| (address, None));
        let secure = options.http_tls.iter().map(|(address, tls)| (address, Some(tls.clone())));
        let bind = |(address, tls)| Ok((listeners::bind(address)?, tls));
        let http = plain.chain(secure).map(bind).collect::<anyhow::Result<Vec<_>>>()?;
        let io = self.fibers.io();
        let shared = (self.fibers.block_on(Shared::open(io, settings)))
            .map_err(|fault| anyhow::Error::msg(fault.with_advice()))?;
        let open_logs = |logs: &LogOptions| self.fibers.block_on(logs.open(io, &shared));
        let log_seats = options
            .logs
            .as_ref()
            .map(open_logs)
            .transpose()
            .map_err(|fault| anyhow::Error::msg(fault.with_advice()))?;
        let mut log_seats = log_seats.into_iter().flatten();
        let hub = place.zip(self.logs()).map(|((settings, membership), logs)| {
            Hub::new(settings, membership, shared.clone(), logs)
        });
        if options.is_service {
            self.listeners.borrow_mut().add_owners(&shared.settings.data.join(ADMIN_SOCKET))?;
        }
        let name = |is_secure| if is_secure { "http+tls" } else { "http" };
        let http_addresses =
            http.iter().map(|((_, address), tls)| (name(tls.is_some()), address.clone())).collect();
        if let Some(logs) = self.logs() {
            datagrams.into_iter().for_each(|datagrams| datagrams.start(logs.clone()));
            crate::alerts::start(&options.alerts, &shared.settings.data, logs)?;
        }

        let census = Arc::new(Census { accepted: 0.into(), open: 0.into(), open_max });
        let (monitor, probes) =
            Monitor::new(shared.clone(), census.clone(), self.logs(), hub.clone());

        let mut probes = probes.into_iter();
        let mut seats = shared.seats().into_iter().zip(MailAddress::for_cores(options.cpus.len()));
        let (seat, address) = seats.next().expect("there is a first core");
        let (first_probe, first_logs) =
            (probes.next().expect("each core has one"), log_seats.next());
        for (number, (seat, address)) in (1..).zip(seats) {
            let (census, probe) = (census.clone(), probes.next().expect("each core has one"));
            let (logs, hub) = (log_seats.next(), hub.clone());
            start_core(number, options.cpus[number], async move |ring| {
                let shard = Shard::new(Core::new(seat, Rc::new(ring.clone())));
                probe.attach(&shard.core);
                let control = Rc::new(address.open());
                let mut network =
                    Network::new(shard, logs, Sockets::new(ring)?, control, census, hub);
                poll_fn(|context| {
                    network.turn(context);
                    Poll::Pending
                })
                .await
            })?;
        }
        let (core, control) = (Core::new(seat, io.clone()), Rc::new(address.open()));
        first_probe.attach(&core);
        let log_routes =
            self.logs().map(|it| logs::routes(it, Logins::new(&core))).unwrap_or_default();
        let leader_route = hub.clone().map(|hub| replication::routes(hub, shared.clone()));
        let log_routes = log_routes.merge(leader_route.unwrap_or_default());
        http::start(
            http,
            &shared,
            monitor,
            &Guard::new(&options.http_hosts, &options.http),
            log_routes,
        )?;
        let procedures = Procedures::start(&core, self.fibers.clone(), self.lua.get().copied());
        procedures.logs.replace(self.logs());
        procedures.hub.replace(hub.clone());
        let lua = *self.lua.get().expect("Lua opens the store");
        let member = hub.clone().map(|hub| Rc::new(Member::new(hub, core.clone(), lua, options)));
        let (shard, sockets) = (Shard::beside_procedures(core), Sockets::new(self.ring.clone())?);
        let network =
            Network::new(shard, first_logs, sockets, control.clone(), census.clone(), hub.clone());
        self.network.set(Some(Box::new(network)));
        Ok(Opened { procedures, control, census, member, http: http_addresses, _lock })
    }

    async fn recover(&self, core: Rc<Core>) -> Result<(), Fault> {
        let Options { declarations, admin_password, is_service, .. } = &self.options;
        let password = || match admin_password {
            Some(given) => Ok(given.clone()),
            None if *is_service => password::generate(&core.shared.settings.data, core.io.random()),
            // No one knows it, so only a program can let anyone in as `admin`.
            None => Ok(format!("{:032x}", core.io.random())),
        };
        if let Some(logs) = self.logs() {
            core.shared.set_progress(Some("recovering the logs".into()));
            logs.start(&core.io).await?;
        }
        core.start(declarations, password).await?;
        if admin_password
            .as_ref()
            .is_some_and(|given| !password::is_admins(&core.catalog().schema, given))
        {
            tracing::warn!(
                "ROUNDHOUSE_ADMIN_PASSWORD is not the password of admin; it counts only on the first start"
            );
        }
        Ok(())
    }
}

impl Host for FirstCore {
    fn open(self: Rc<Self>, store: StoreOptions) -> Rc<Database> {
        let opened = self.start_cores(&store).unwrap_or_else(|error| fail(&error));
        let database = self.opened.get_or_init(|| opened).procedures.database.clone();
        let this = self.clone();
        (database.run(async move |core| this.recover(core).await))
            .unwrap_or_else(|fault| fail(&fault.with_advice()));
        let (mounts, member) = (self.options.mounts.clone(), self.member().cloned());
        database.run(async |core| match member {
            Some(member) => member.start().await,
            None => crate::mounts::start(core.shared.settings.data.clone(), mounts).await,
        });
        self.has_recovered.store(true, Ordering::SeqCst);
        database
    }

    fn listen(&self, addresses: &[Address]) -> Result<Vec<Address>> {
        let Opened { control, procedures, .. } = self.opened.get().expect("the store comes first");
        let others = self.listeners.borrow_mut().take_others(addresses);
        for bound in others {
            if let Some(number) = bound.number {
                let (control, stop) =
                    (control.clone(), move |done| Control::Unlisten(number, done));
                procedures.database.run(async move |_| tell_all(&control, stop).await);
            }
            bound.close();
        }
        let mut listeners = self.listeners.borrow_mut();
        (listeners.add(addresses).and_then(|()| Ok(listeners.hand_out(control)?)))
            .map_err(|error| Code::CFG.because(format!("{error:#}")))?;
        procedures.core().wake();
        self.member().inspect(|member| member.note_addresses(&listeners));
        Ok(listeners.addresses(false))
    }

    fn is_leader(&self) -> bool {
        self.member().is_none_or(|member| member.hub.is_leader())
    }

    fn learn_role(&self) {
        self.member().inspect(|member| self.fibers.block_on(member.learn_role()));
    }

    fn describe_replication(&self) -> Value {
        let fields =
            self.member().into_iter().flat_map(|member| replication::describe(&member.hub));
        Value::Map(fields.map(|(name, value)| (name.into(), value)).collect())
    }

    fn log_to(&self, file: PathBuf) -> Result<()> {
        log::append_to(&file).map_err(|error| {
            Code::CFG.because(format!("cannot write the log to {}: {error}", file.display()))
        })
    }

    fn set_log_level(&self, level: u8) {
        log::set_level(level);
    }

    fn describe(&self) -> Value {
        let opened = self.opened.get();
        let requests = Procedures::counts(opened.map(|opened| &*opened.procedures));
        let mut pairs = vec![("requests".into(), requests)];
        if let Some(Opened { procedures, census, .. }) = opened {
            let count = |counter: &std::sync::atomic::AtomicUsize| counter.load(Ordering::Relaxed);
            let connections = vec![
                ("current".into(), count(&census.open).into()),
                ("total".into(), count(&census.accepted).into()),
            ];
            pairs.push(("connections".into(), Value::Map(connections)));
            pairs.push(("instance".into(), instance_name(procedures.core()).into()));
        }
        Value::Map(pairs)
    }

    fn exit(&self, status: i32) {
        self.exit_status.update(|first| first.or(Some(status)));
    }
}

/// Sends every core a message, and waits for their answers.
async fn tell_all(control: &Mailbox<Control>, message: impl Fn(oneshot::Sender<()>) -> Control) {
    let answers = (0..control.cores()).map(|core| {
        let (done, answer) = oneshot::channel();
        control.send(core, message(done));
        answer
    });
    join_all(answers).await;
}
