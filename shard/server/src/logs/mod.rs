//! The log collector's place in the server: its ports, its calls and its HTTP routes.

mod calls;
pub mod login;
mod routes;
mod search;

use std::rc::Rc;
use std::sync::{Arc, OnceLock};

pub(crate) use calls::{call, cost_table};
use roundhouse_formats::config::{self, Address, Networks};
use roundhouse_formats::scribe::Stores;
use roundhouse_io::bucket::{self, Objects};
use roundhouse_io::tls::ServerTls;
use roundhouse_io::{At, Fault, Io, executor};
use roundhouse_logs::{FOLDER, Host, Logs, Protocol, Seat, Settings, Surroundings};
use roundhouse_store::Shared;
pub(crate) use routes::{routes, segment};

/// A port that takes log messages with no login.
#[derive(Clone)]
pub struct LogPort {
    /// As in the line `listening NAME ADDRESS`.
    pub name: &'static str,
    pub address: Address,
    pub tls: Option<ServerTls>,
    pub allow: Networks,
    pub protocol: Arc<dyn Fn(Logs) -> Box<dyn Protocol> + Send + Sync>,
    /// What the same port takes by UDP.
    pub datagrams: Option<Arc<crate::LineInput>>,
}

impl LogPort {
    pub fn scribe(address: Address, allow: Networks) -> Self {
        let protocol = Arc::new(|logs| Box::new(roundhouse_logs::Scribe::new(logs)) as _);
        Self { name: "scribe", address, tls: None, allow, protocol, datagrams: None }
    }
}

pub type ReadStores = Arc<dyn Fn() -> Result<Stores, String> + Send + Sync>;

pub struct LogOptions {
    pub config: config::Logs,
    pub ports: Vec<LogPort>,
    /// Reads the stores' configuration again.
    pub read_stores: ReadStores,
    /// Set once the folder is open.
    pub opened: Arc<OnceLock<Logs>>,
}

struct Server {
    read_stores: ReadStores,
    store: Arc<Shared>,
}

impl Host for Server {
    fn stores(&self) -> Result<Stores, String> {
        (self.read_stores)()
    }

    fn spaces_bytes(&self) -> u64 {
        self.store.memory().used() as u64
    }

    fn stop(&self) {
        roundhouse_io::process::ask_to_stop();
    }
}

impl LogOptions {
    pub(crate) async fn open(&self, io: &Io, store: &Arc<Shared>) -> Result<Vec<Seat>, Fault> {
        let host = Arc::new(Server { read_stores: self.read_stores.clone(), store: store.clone() });
        let (root, cores) = (store.settings.data.join(FOLDER), store.settings.cores);
        let mut config = self.config.clone();
        if let Some(path) = &mut config.tiers.warm_path {
            *path = std::path::absolute(&path).at("use", path)?;
        }
        let tiers = config.tiers.clone();
        connect(&tiers)?;
        let (logs, seats) = Logs::open(io, Settings::new(root, cores, config, host)).await?;
        let (thread, own) = (std::thread::Builder::new().name("archive".into()), logs.clone());
        let archive =
            move || run_archive(&own, &tiers).unwrap_or_else(|it| crate::serve::fail(&it));
        thread
            .spawn(archive)
            .map_err(|error| Fault::Unusable(format!("cannot start a thread: {error}")))?;
        self.opened.get_or_init(|| logs);
        Ok(seats)
    }
}

/// Sends no request.
fn connect(tiers: &config::Tiers) -> Result<Option<Rc<dyn Objects>>, Fault> {
    let connect = |url| {
        bucket::connect(url, tiers.instance_credentials)
            .map_err(|cause| Fault::Unusable(format!("cannot use the logs' bucket {url}: {cause}")))
    };
    tiers.bucket.as_ref().map(connect).transpose()
}

fn run_archive(logs: &Logs, tiers: &config::Tiers) -> anyhow::Result<()> {
    executor::allow_cpus(&executor::allowed_cpus()?)?;
    let (clock, objects) = (Rc::new(roundhouse_io::plain::Threads), connect(tiers)?);
    let run = |ring| {
        logs.run_archive(Surroundings { io: Rc::new(ring), clock, objects, has_workers: true })
    };
    Ok(executor::run(None, run)??)
}
