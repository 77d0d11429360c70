//! The log collector's place in the server: its ports, its calls and its HTTP routes.

mod calls;
pub mod login;
mod routes;

use std::sync::{Arc, OnceLock};

pub(crate) use calls::call;
use roundhouse_formats::config::{self, Address, Networks};
use roundhouse_formats::scribe::Stores;
use roundhouse_io::tls::ServerTls;
use roundhouse_io::{Fault, Io};
use roundhouse_logs::{FOLDER, Host, Logs, Protocol, Seat, Settings};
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
        let (logs, seats) =
            Logs::open(io, Settings::new(root, cores, self.config.clone(), host)).await?;
        self.opened.get_or_init(|| logs);
        Ok(seats)
    }
}
