//! The options with which a command reaches a running server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use roundhouse_formats::msgpack::Value;
use roundhouse_io::client::Client;
use roundhouse_io::tls::{self, Identity};
use roundhouse_loadgen::Endpoint;
use roundhouse_server::ADMIN_SOCKET;

use crate::serve::DEFAULT_DATA;

#[derive(clap::Args)]
pub struct Target {
    /// The data folder of a server on this machine [default: $ROUNDHOUSE_DATA, or ./roundhouse-data]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["server", "password_file", "tls_ca"])]
    data: Option<PathBuf>,
    /// Any other server; the password may be in ROUNDHOUSE_PASSWORD
    #[arg(long, value_name = "USER[:PASSWORD]@HOST:PORT")]
    server: Option<String>,
    /// A file whose first line is the password for --server
    #[arg(long, value_name = "FILE", requires = "server")]
    password_file: Option<PathBuf>,
    /// Speak TLS to --server, whose certificate must come from these PEM authorities
    #[arg(long, value_name = "FILE", requires = "server")]
    tls_ca: Option<PathBuf>,
    /// A PEM certificate chain to show the server
    #[arg(long, value_name = "FILE", requires_all = ["tls_ca", "tls_key"])]
    tls_certificate: Option<PathBuf>,
    /// That certificate's PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
}

impl Target {
    /// Whether the server shares this machine's files.
    pub fn is_local(&self) -> bool {
        self.server.is_none()
    }

    pub fn data(&self) -> PathBuf {
        let data = self.data.clone().or_else(|| Some(std::env::var_os("ROUNDHOUSE_DATA")?.into()));
        data.unwrap_or_else(|| DEFAULT_DATA.into())
    }

    /// A connection that is logged in.
    pub fn connect(&self) -> Result<Client> {
        if let Some(server) = &self.server {
            let password = password(self.password_file.as_deref(), "ROUNDHOUSE_PASSWORD")?;
            let endpoint = Endpoint::parse(server, &password);
            let Some(ca) = &self.tls_ca else { return endpoint.connect() };
            let identity = self.tls_certificate.as_deref().zip(self.tls_key.as_deref());
            let tls =
                tls::client(ca, identity.map(|(certificate, key)| Identity { certificate, key }))?;
            return endpoint.log_in(Client::connect_tls(&endpoint.address, tls));
        }
        let socket = self.data().join(ADMIN_SOCKET);
        Client::connect_unix(&socket).with_context(|| {
            format!(
                "no server answers at {} (name another with --data or --server)",
                socket.display()
            )
        })
    }

    /// Calls a function that returns one value.
    pub fn call(&self, function: &str, arguments: &Value) -> Result<Value> {
        self.connect()?.call(function, arguments)?.pop().context("the server's reply is empty")
    }
}

/// The first line of `file`, or else the value of `variable`.
pub fn password(file: Option<&Path>, variable: &str) -> Result<String> {
    let Some(path) = file else {
        return Ok(std::env::var(variable).unwrap_or_default());
    };
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let password = text.trim_start_matches('\u{feff}').lines().find(|line| !line.is_empty());
    Ok(password.with_context(|| format!("{} holds no password", path.display()))?.into())
}
