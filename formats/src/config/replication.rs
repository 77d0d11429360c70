//! The `[replication]` table.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::{Size, Time};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [replication] table")]
pub struct Replication {
    /// `[USER[:PASSWORD]@]HOST:PORT`.
    pub replica_of: Option<String>,
    /// The leader never waits for this server, and so it is never elected.
    pub asynchronous: bool,
    /// The login with which this server calls the other members.
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
    /// With it, this server calls the others over TLS.
    pub tls_ca: Option<PathBuf>,
    /// Where the others reach this server.
    pub advertise: Option<String>,
    pub etcd: Vec<String>,
    /// For `https` in `etcd`.
    pub etcd_ca: Option<PathBuf>,
    /// The set's name in etcd.
    pub name: String,
    pub lease: Time,
    /// Counts the leader.
    pub min_in_sync: usize,
    /// How long a write waits for the in-sync set.
    pub timeout: Time,
    /// How much log stays for replicas that are away, of spaces and of categories each.
    pub keep: Size,
}

impl Default for Replication {
    fn default() -> Self {
        Self {
            replica_of: None,
            asynchronous: false,
            user: None,
            password_file: None,
            tls_ca: None,
            advertise: None,
            etcd: Vec::new(),
            etcd_ca: None,
            name: "default".into(),
            lease: Time(Duration::from_secs(3)),
            min_in_sync: 1,
            timeout: Time(Duration::from_secs(5)),
            keep: Size(1 << 30),
        }
    }
}
