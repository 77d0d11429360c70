//! The replication flags of `roundhouse serve`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use roundhouse_formats::config::{Address, Replication};
use roundhouse_io::etcd::Etcd;
use roundhouse_io::process::Beginning;
use roundhouse_io::tls::{self, Identity};
use roundhouse_replication::{Login, Settings};
use roundhouse_server::ReplicationOptions;

const PASSWORD: &str = "ROUNDHOUSE_REPLICATION_PASSWORD";
const LEASE_MIN: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[group(id = "replication")]
pub struct Args {
    /// Copy this server and follow it; the password may be in ROUNDHOUSE_REPLICATION_PASSWORD
    #[arg(
        long,
        value_name = "[USER[:PASSWORD]@]HOST:PORT",
        env = "ROUNDHOUSE_REPLICA_OF",
        hide_env_values = true
    )]
    replica_of: Option<String>,
    /// Be a replica that the leader never waits for
    #[arg(long = "async", env = "ROUNDHOUSE_ASYNC")]
    asynchronous: bool,
    /// Fail over automatically, with etcd at these addresses deciding who leads
    #[arg(long, value_name = "URLS", env = "ROUNDHOUSE_ETCD", value_delimiter = ',')]
    etcd: Vec<String>,
    /// Where the other members reach this server [default: its first IPROTO address]
    #[arg(long, value_name = "HOST:PORT", env = "ROUNDHOUSE_ADVERTISE")]
    advertise: Option<String>,
}

fn address(text: &str, option: &str) -> Result<String> {
    let address = text.parse::<Address>().map_err(|cause| anyhow!("{option}: {cause}"))?;
    Ok(address.to_string())
}

impl Args {
    /// `identity` is the server's own certificate, which it also shows to the other members.
    pub fn resolve(
        self,
        file: Replication,
        identity: Option<Identity<'_>>,
    ) -> Result<ReplicationOptions> {
        let (mut user, mut password) = (file.user, None);
        let source = self.replica_of.or(file.replica_of);
        let source = source.as_deref().map(|text| text.trim().trim_start_matches("tcp://"));
        let (login, source) = match source.and_then(|text| text.rsplit_once('@')) {
            Some((login, source)) => (Some(login), Some(source)),
            None => (None, source),
        };
        if let Some(login) = login {
            let (name, given) = login.split_once(':').map_or((login, None), |(a, b)| (a, Some(b)));
            (user, password) = (Some(name.into()), given.map(String::from));
        }
        let user = user.unwrap_or_else(|| "admin".into());
        let known = crate::connect::password(file.password_file.as_deref(), PASSWORD)?;
        let admins = || std::env::var("ROUNDHOUSE_ADMIN_PASSWORD").ok().filter(|_| user == "admin");
        let password = password.or(Some(known).filter(|it| !it.is_empty())).or_else(admins);

        let members = if self.etcd.is_empty() { file.etcd } else { self.etcd };
        let is_async = self.asynchronous || file.asynchronous;
        let is_member = source.is_some() || !members.is_empty();
        ensure!(
            !is_member || password.is_some(),
            "a member of a replica set needs the password of {user}: set {PASSWORD}"
        );
        ensure!(is_member || !is_async, "--async needs --replica-of or --etcd");
        ensure!(
            file.min_in_sync > 0,
            "replication.min_in_sync counts the leader, so it is at least 1"
        );
        ensure!(!file.timeout.0.is_zero(), "replication.timeout must be above 0");
        ensure!(
            file.lease.0 >= LEASE_MIN && file.lease.0.subsec_nanos() == 0,
            "replication.lease is whole seconds, at least 2"
        );
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-._".contains(letter);
        ensure!(
            !file.name.is_empty() && file.name.chars().all(is_allowed),
            "replication.name takes letters, digits, `-`, `.` and `_`"
        );
        let client = |ca: Option<&Path>| ca.map(|ca| tls::client(ca, identity)).transpose();
        let etcd_tls = client(file.etcd_ca.as_deref())?;
        let etcd = (!members.is_empty()).then(|| Etcd::new(&members, etcd_tls));
        let advertise = self.advertise.or(file.advertise);
        let settings = Settings {
            replica_of: source.map(|text| address(text, "--replica-of")).transpose()?,
            is_async,
            login: Login { user, password, tls: client(file.tls_ca.as_deref())? },
            advertise: advertise.map(|text| address(&text, "--advertise")).transpose()?,
            etcd: etcd.transpose().map_err(|cause| anyhow!("--etcd: {cause}"))?,
            name: file.name,
            lease: file.lease.0,
            min_in_sync: file.min_in_sync,
            timeout: file.timeout.0,
            kept_bytes: file.keep.0,
            obstacle: None,
        };
        let beginning =
            Beginning::note().context("cannot find this program or its working folder")?;
        Ok(ReplicationOptions { settings, beginning })
    }
}
