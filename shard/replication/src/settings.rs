//! What a member is given.

use std::time::Duration;

use roundhouse_io::etcd::Etcd;
use roundhouse_io::tls::ClientTls;

/// How a member calls the others.
#[derive(Clone)]
pub struct Login {
    pub user: String,
    pub password: Option<String>,
    pub tls: Option<ClientTls>,
}

#[derive(Clone)]
pub struct Settings {
    /// Where an empty folder is copied from. Later the set itself says who leads.
    pub replica_of: Option<String>,
    pub is_async: bool,
    pub login: Login,
    /// By default, the first address that IPROTO listens on.
    pub advertise: Option<String>,
    pub etcd: Option<Etcd>,
    /// The set's name in etcd.
    pub name: String,
    pub lease: Duration,
    pub min_in_sync: usize,
    pub timeout: Duration,
    pub kept_bytes: u64,
    /// Why this server cannot be in a set, such as a volume that cannot be replicated.
    pub obstacle: Option<String>,
}
